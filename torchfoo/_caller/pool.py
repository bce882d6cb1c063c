"""Getting an agent for a host, and keeping warm ones between calls."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

from torchfoo._caller.connection import AgentConnection, State, close_all
from torchfoo._caller.hosts import Host
from torchfoo._cluster import cpu_cores, environment
from torchfoo._options import Options


class _Key(NamedTuple):
    """All that a process takes in as it starts. A warm agent serves only calls with its own key."""

    host: Host
    preload: tuple[str, ...]
    path: tuple[str, ...]
    variables: frozenset[tuple[str, str]]
    umask: str
    cores: frozenset[int]


_idle: list[AgentConnection] = []
_lock = threading.Lock()


def acquire(host: Host, options: Options, fresh: bool = False) -> AgentConnection:
    """A warm agent that was started just as this one would be, or else a new one."""
    variables = host.variables(options)
    warm = options.start_method == "forkserver" and options.launcher != "torchrun"
    key = _key(host, options.preload, variables) if warm else None
    connection = _take(key) if key and not fresh else None
    if connection is None:
        connection = AgentConnection(host, _agent_environment(host, variables), key)
    connection.prepare(options.preload if warm else None, variables)
    return connection


def _key(host: Host, preload: tuple[str, ...], variables: dict[str, str]) -> _Key:
    fixed = environment.fixed_at_start(variables, bool(preload) or host.via != "local")
    path = tuple(host.search_path()) if preload else ()
    return _Key(host, preload, path, fixed, _umask(), cpu_cores.affinity())


def _umask() -> str:
    """`os.umask` reads it only by changing it, which other threads would see."""
    with suppress(OSError), open("/proc/self/status") as status:
        return next((line for line in status if line.startswith("Umask")), "")
    return ""


def _agent_environment(host: Host, variables: dict[str, str]) -> dict[str, str]:
    env = dict(variables)
    for name, default in (("OMP_NUM_THREADS", "1"), ("PYTHONOPTIMIZE", str(sys.flags.optimize))):
        env[name] = env.get(name) or default
    return env | {"PYTHONPATH": os.pathsep.join(host.search_path()), "PYTHONUNBUFFERED": "1"}


def _take(key: _Key) -> AgentConnection | None:
    """If none fits, the host's idle agents are out of date, and are ended."""
    with _lock:
        for connection in _idle:
            if connection.key == key:
                _idle.remove(connection)
                return connection
        unfit = [connection for connection in _idle if connection.host == key.host]
        _idle[:] = [connection for connection in _idle if connection.host != key.host]
    close_all(unfit, patience=5)
    return None


def release(connections: list[AgentConnection], grace_period: float) -> None:
    """Keep the warm agents whose ranks are all gone, and end all others."""
    kept = [each for each in connections if each.key and each.state is State.DONE]
    with _lock:
        _idle.extend(kept)
    close_all([each for each in connections if each not in kept], grace_period + 5)


def shutdown() -> None:
    """End the warm process of `start_method="forkserver"`. The next such call starts another."""
    with _lock:
        connections = list(_idle)
        _idle.clear()
    close_all(connections, patience=5)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()


atexit.register(shutdown)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
