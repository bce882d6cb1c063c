"""The caller's hold on one agent, and the warm agents that wait between calls."""

import atexit
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from torchfoo._caller.hosts import PYTHON_MARK, Host
from torchfoo._cluster import cpu_cores, environment
from torchfoo._errors import LaunchError, describe_exit
from torchfoo._options import Options
from torchfoo._protocol.channel import Channel, wait
from torchfoo._protocol.messages import GREETING, VERSION, Heartbeat, Hello, Prepare

SILENCE = 30.0  # seconds without a word after which a link to another host is dead
IDLE = 300.0  # seconds for which a warm agent waits
_IMPORT_TIME = 300.0  # seconds that an agent may take to import torch and `preload`
_VERSIONS = [
    (PYTHON_MARK, "Python", "{}.{}".format(*sys.version_info)),
    (GREETING, "torchfoo", VERSION),
]

_idle: list["AgentConnection"] = []


class Gone(Exception):
    """The agent's stream ended or fell silent."""


class AgentConnection:
    def __init__(self, host: Host, env: dict[str, str], key: object) -> None:
        self.host, self.key = host, key
        self.hello: Hello | None = None
        self.reused = self.broken = False
        self.spent = False  # the attempt ran to its end, so the agent could take another
        self._banner: bytes | None = b""  # what came before the agent's greeting
        self._stderr = b""
        self._heard = time.monotonic()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                # In its own session, so that Ctrl-C reaches the caller alone.
                self.process = subprocess.Popen(
                    host.command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=host.command_environment(),
                    start_new_session=True,
                )
            except OSError as error:
                raise LaunchError(f"can't start an agent on {host.name}: {error}") from None
            with suppress(ConnectionError):
                ours.sendall(json.dumps(env).encode() + b"\n")
            self.channel = Channel(fd := ours.detach(), fd, local=host.via == "local")
        assert self.process.stderr
        self._stderr_fds = [self.process.stderr.fileno()]

    def readers(self) -> list[int]:
        return [] if self.broken else [self.channel.read_fd, *self._stderr_fds]

    def prepare(self, preload: tuple[str, ...] | None) -> None:
        self._request = Prepare(preload, SILENCE, IDLE)
        self.hello, self.spent, self._heard = None, False, time.monotonic()
        if self._banner is None:
            self.channel.send(self._request)

    def beat(self) -> None:
        if self.hello and not self.spent:
            self.channel.send(Heartbeat())

    def read(self, ready: set[int]) -> list[Any]:
        """The messages that have come. Raises `Gone`."""
        if ready.intersection(self._stderr_fds):
            self._read_stderr()
        try:
            if self.channel.read_fd in ready:
                self._heard = time.monotonic()
                return self.channel.receive() if self._banner is None else self._greet()
        except EOFError as error:
            self.broken = True
            self.close(patience=1)
            raise Gone(
                self._quote(str(error) or f"it ended ({describe_exit(self.process.returncode)})")
            ) from None
        importing = not self.hello and (self._banner is None or PYTHON_MARK in self._banner)
        limit = _IMPORT_TIME if importing and not self.reused else SILENCE
        if self.host.via != "local" and not self.spent and time.monotonic() - self._heard > limit:
            self.broken = True
            self.close(patience=0)
            raise Gone(self._quote(f"it has not answered for {limit:g} s"))
        return []

    def _greet(self) -> list[Any]:
        """Skip what the host's shell prints, and check both versions."""
        assert self._banner is not None
        with suppress(ConnectionError):
            if data := os.read(self.channel.read_fd, 1 << 16):
                self._banner = self._banner[-(1 << 16) :] + data
                for mark, what, own in _VERSIONS:
                    found = re.search(mark + rb"(\S+)\n", self._banner)
                    if found and found[1].decode() != own:
                        raise LaunchError(
                            f"{self.host.name} has {what} {found[1].decode()}, and the caller "
                            f"{own}. They must match; choose the interpreter with `python`"
                        )
                if found:
                    self._banner = None
                    self.channel.send(self._request)
                return []
        raise EOFError

    def _read_stderr(self) -> None:
        data = os.read(self._stderr_fds[0], 1 << 16)
        self._stderr = (self._stderr + data)[-4000:]
        if not data:
            self._stderr_fds = []

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def _quote(self, problem: str) -> str:
        return f"{problem}. Its stderr:\n{self.stderr}" if self.stderr else problem

    def close(self, patience: float) -> None:
        """End the stream, and with it the agent and its ranks. Wait for that, then insist."""
        self.channel.close()
        assert self.process.stderr
        if self.process.stderr.closed:
            return
        try:
            for number, seconds in ((0, patience), (signal.SIGTERM, 2)):
                self._signal(number)
                if self._await_end(seconds):
                    break
        finally:
            self._signal(signal.SIGKILL)
            self.process.wait()
            self.process.stderr.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def _await_end(self, seconds: float) -> bool:
        """The agent and each of its ranks hold the stderr pipe open for as long as they live."""
        end = time.monotonic() + seconds
        while self._stderr_fds and time.monotonic() < end:
            if wait(self._stderr_fds, [], 0.05):
                self._read_stderr()
            elif self.host.via != "local" and self.process.poll() is not None:
                return True  # what holds it is ssh's connection master
        with suppress(subprocess.TimeoutExpired):  # or SIGKILL might take its exit code's place
            self.process.wait(0 if self._stderr_fds else 1)
        return not self._stderr_fds


def acquire(host: Host, options: Options, fresh: bool = False) -> AgentConnection:
    """A warm agent that was started just as this one would be, or else a new one."""
    variables = host.variables() | options.env
    warm = options.start_method == "forkserver" and options.launcher != "torchrun"
    key = None
    if warm:
        umask = os.umask(0o077)
        os.umask(umask)
        fixed = environment.fixed_at_start(variables, bool(options.preload) or host.via != "local")
        path = tuple(host.search_path()) if options.preload else ()
        key = host, options.preload, path, fixed, umask, cpu_cores.affinity()
    link = None if fresh or not warm else _take(key)
    if link is None:
        own = {"OMP_NUM_THREADS": "1", "PYTHONOPTIMIZE": str(sys.flags.optimize)}
        own |= {name: value for name, value in variables.items() if value or name not in own}
        own |= {"PYTHONPATH": os.pathsep.join(host.search_path()), "PYTHONUNBUFFERED": "1"}
        link = AgentConnection(host, own, key)
    link.prepare(options.preload if warm else None)
    return link


def _take(key: object) -> AgentConnection | None:
    """Idle agents for the same host that no longer fit are ended."""
    with _lock:
        link = next((link for link in _idle if link.key == key), None)
        unfit = [] if link else [other for other in _idle if other.key[0] == key[0]]  # type: ignore[index]
        _idle[:] = [other for other in _idle if other is not link and other not in unfit]
    close_all(unfit, patience=5)
    return link


def release(links: list[AgentConnection], grace_period: float) -> None:
    """Keep the warm agents that finished their job, and end all others."""
    kept = [link for link in links if link.key and link.spent and not link.broken]
    for link in kept:
        link.reused = True
    with _lock:
        _idle.extend(kept)
    close_all([link for link in links if link not in kept], grace_period + 5)


def close_all(links: list[AgentConnection], patience: float) -> None:
    for link in links:  # all first, so that the hosts stop side by side
        link.channel.close()
    with ExitStack() as stack:
        for link in links:
            stack.callback(link.close, patience if link.hello else 0)


def shutdown() -> None:
    """End the warm process of `start_method="forkserver"`. The next such call starts another."""
    with _lock:
        links, _idle[:] = list(_idle), []
    close_all(links, patience=5)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()


_lock = threading.Lock()
atexit.register(shutdown)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
