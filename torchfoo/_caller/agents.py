"""This module starts each host's agent, receives its messages, and keeps warm agents for reuse."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchfoo._caller.connection import AgentConnection, Gone, State, close_all
from torchfoo._caller.hosts import Host
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.sources import is_user_package
from torchfoo._errors import LaunchError, debug
from torchfoo._options import Options
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import Hello, Refused
from torchfoo._system import cpu_cores, devices, environment


class Agents:
    """This holds one agent connection for each host, in the hosts' order.

    - A warm agent that has died or is out of date is replaced silently.
    - Until the ranks are started, an agent's failure raises `LaunchError`, and a signal raises
      `Interrupted`. From then on `poll` reports a lost agent once, as `Gone`.
    """

    def __init__(self, options: Options, signals: Signals) -> None:
        self._options = options
        self._signals = signals
        self.connections: list[AgentConnection] = []

    def start(self, hosts: list[Host]) -> None:
        """Start an agent on each host, or reuse a warm one."""
        for host in hosts:
            self.connections.append(_acquire(host, self._options))

    def close(self) -> None:
        """Release the claimed GPUs, keep the reusable agents warm, and end the others."""
        connections = self.connections
        self.connections = []
        devices.release_claims(self)
        _release(connections, self._options.grace_period)

    @property
    def all_done(self) -> bool:
        """Return whether every agent has finished or been lost."""
        return all(each.state in (State.DONE, State.GONE) for each in self.connections)

    def send(self, message: object) -> None:
        """Send a message to every agent."""
        for connection in self.connections:
            connection.channel.send(message)

    def send_to(self, host: int, message: object) -> None:
        """Send a message to the agent of the host with this index."""
        self.connections[host].channel.send(message)

    def poll(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """Yield the host index and message (or `Gone`) for all that arrives within `timeout`."""
        readers = [fd for each in self.connections for fd in each.readers()]
        writers = [each.channel.write_fd for each in self.connections if each.channel.writing]
        ready = wait(readers, writers, timeout)
        for index, connection in enumerate(self.connections):
            for message in connection.exchange(ready):
                yield index, message

    def greet(self) -> list[Hello]:
        """Wait for every agent's `Hello`, check its torch version, and return them by host."""
        hellos: dict[int, Hello] = {}
        while len(hellos) < len(self.connections):
            for index, message in self._poll_early():
                connection = self.connections[index]
                unusable = isinstance(message, Gone) or (
                    isinstance(message, Hello) and message.stale
                )
                if unusable and connection.reused:
                    connection.close(wait_limit=5)
                    self.connections[index] = _acquire(connection.host, self._options, fresh=True)
                    continue
                _raise_if_failed(connection, message)
                if isinstance(message, Hello):
                    _check_torch(connection.host, message.torch)
                    hellos[index] = message
        return [hello for _, hello in sorted(hellos.items())]

    def ask_first(self, request: object, answer: type) -> Any:
        """Send a request to the first host's agent, and wait for a reply of type `answer`."""
        self.send_to(0, request)
        while True:
            for index, message in self._poll_early():
                _raise_if_failed(self.connections[index], message)
                if isinstance(message, answer):
                    return message

    def _poll_early(self) -> list[tuple[int, Any]]:
        if self._signals.interrupt or self._signals.terminated:
            raise Interrupted
        return list(self.poll(0.1))


def _raise_if_failed(connection: AgentConnection, message: object) -> None:
    if isinstance(message, Gone):
        raise LaunchError(f"can't start an agent on {connection.host.name}: {message.reason}")
    if isinstance(message, Refused):
        raise refusal(connection, message)


def refusal(connection: AgentConnection, message: Refused) -> LaunchError:
    """Build the error for an agent that has refused to start its ranks."""
    return LaunchError(f"can't start the ranks on {connection.host.name}: {message.reason}")


def _check_torch(host: Host, version: str) -> None:
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise LaunchError(
            f"{host.name} has torch {version}, and the caller {torch.__version__}. They must "
            "match; choose the interpreter with `python`"
        )


class _Key(NamedTuple):
    """A key holds all that is fixed at an agent's start.

    A warm agent serves only calls with the same key.
    """

    host: Host
    preload: tuple[str, ...]
    path: tuple[str, ...]
    variables: frozenset[tuple[str, str]]
    umask: str
    cores: frozenset[int]


_idle: list[AgentConnection] = []
_lock = threading.Lock()


def _acquire(host: Host, options: Options, fresh: bool = False) -> AgentConnection:
    """Return a warm agent that was started with the same settings, or else a new one."""
    variables = host.variables(options)
    warm = options.start_method == "forkserver" and options.launcher != "torchrun"
    # Another host's copy of the user's own code may be missing or old, so its ranks import that.
    preload = tuple(n for n in options.preload if host.is_local or not is_user_package(n))
    key = _key(host, preload, variables) if warm else None
    connection = _take(key) if key and not fresh else None
    debug("%s an agent on %s", "reusing" if connection else "starting", host.name)
    if connection is None:
        connection = AgentConnection(host, _agent_environment(host, variables), key)
    connection.prepare(preload if warm else None, variables)
    return connection


def _key(host: Host, preload: tuple[str, ...], variables: dict[str, str]) -> _Key:
    fixed = environment.fixed_at_start(variables, bool(preload) or not host.is_local)
    path = tuple(host.search_path()) if preload else ()
    return _Key(host, preload, path, fixed, _umask(), cpu_cores.affinity())


def _umask() -> str:
    """Read the umask from /proc, or return "" if it isn't there.

    `os.umask` reads it only by changing it, which other threads would see.
    """
    with suppress(OSError), open("/proc/self/status") as status:
        return next((line for line in status if line.startswith("Umask")), "")
    return ""


def _agent_environment(host: Host, variables: dict[str, str]) -> dict[str, str]:
    env = dict(variables)
    for name, default in (("OMP_NUM_THREADS", "1"), ("PYTHONOPTIMIZE", str(sys.flags.optimize))):
        env[name] = env.get(name) or default
    return env | {"PYTHONPATH": os.pathsep.join(host.search_path()), "PYTHONUNBUFFERED": "1"}


def _take(key: _Key) -> AgentConnection | None:
    """Take an idle agent with this key, or else end the host's idle agents as out of date."""
    with _lock:
        for connection in _idle:
            if connection.key == key:
                _idle.remove(connection)
                return connection
        unusable = [connection for connection in _idle if connection.host == key.host]
        _idle[:] = [connection for connection in _idle if connection.host != key.host]
    close_all(unusable, wait_limit=5)
    return None


def _release(connections: list[AgentConnection], grace_period: float) -> None:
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
    close_all(connections, wait_limit=5)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()


atexit.register(shutdown)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
