"""This module manages the caller's connection to one agent."""

import enum
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torchfoo._caller import heartbeat
from torchfoo._caller.hosts import PYTHON_MARK, Host, Route
from torchfoo._errors import LaunchError, describe_exit, log
from torchfoo._protocol.channel import HEADER, Channel, frame_of, wait
from torchfoo._protocol.messages import GREETING, VERSION, Done, Heartbeat, Hello, Prepare
from torchfoo._system import slurm
from torchfoo._system.clock import Clock

SILENCE = 30.0  # seconds without a message after which a link to another host is dead
IDLE = 300.0  # seconds for which a warm agent waits
_IMPORT_TIME = 300.0  # seconds that an agent may take to import torch and `preload`
_PROLOG_TIME = 1800.0  # seconds that Slurm may take to start it


class Gone(NamedTuple):
    """This stands in for a message when the agent's stream has ended or timed out."""

    reason: str


class State(enum.Enum):
    """An agent connection is in one of these states."""

    CONNECTING = enum.auto()  # until the agent's greeting
    PREPARING = enum.auto()  # until its `Hello`
    RESERVED = enum.auto()
    DONE = enum.auto()  # its ranks are gone, and it could start others
    GONE = enum.auto()


class AgentConnection:
    """A connection owns the process that leads to an agent: the agent itself, ssh or srun.

    - No message is sent before the Python and torchfoo versions have been checked.
    - A host that doesn't answer in time is `Gone`, and so is one whose stream ends.
    - Suspending the caller or the Slurm job doesn't count towards the timeout, at either end.
    - After `close` that process is gone. On this machine, so are the agent's ranks.
    """

    def __init__(self, host: Host, env: dict[str, str], key: object) -> None:
        self.host = host
        self.key = key
        self.state = State.CONNECTING
        self.reused = self._has_logged_wait = False
        self._banner = b""  # what came before the agent's greeting
        self._stderr = b""
        self._clock = Clock()
        self._last_message_at = 0.0
        self._asked_slurm_at = 0.0
        self._heartbeat: subprocess.Popen[bytes] | None = None
        ours, theirs = socket.socketpair()
        local = host.is_local
        # Between hosts, each direction has a socket of its own.
        ours_out, theirs_in = (ours, theirs) if local else socket.socketpair()
        with ours, theirs, ours_out, theirs_in:
            try:
                # In its own session, so that Ctrl-C reaches the caller alone.
                self.process = subprocess.Popen(
                    host.command,
                    stdin=theirs_in.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=host.command_environment(),
                    start_new_session=True,
                )
            except OSError as error:
                raise LaunchError(f"can't start an agent on {host.name}: {error}") from None
            with suppress(ConnectionError):
                ours_out.sendall(json.dumps(env).encode() + b"\n")
            write_fd = ours.fileno() if local else self._start_heartbeat(ours_out)
            self.channel = Channel(ours.detach(), write_fd, local=local)
        assert self.process.stderr
        self._stderr_fds = [self.process.stderr.fileno()]

    def _start_heartbeat(self, stream: socket.socket) -> int:
        """Start the heartbeat process, and return the descriptor to write frames to."""
        arguments = HEADER.format, frame_of(Heartbeat()).hex(), str(SILENCE / 10)
        source, sink = os.pipe()
        self._heartbeat = subprocess.Popen(
            [sys.executable, "-I", "-S", heartbeat.__file__, *arguments],
            stdin=source,
            stdout=stream.fileno(),
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(source)
        return sink

    def readers(self) -> list[int]:
        """Return the file descriptors to wait on for this agent's messages and stderr."""
        return [] if self.state is State.GONE else [self.channel.read_fd, *self._stderr_fds]

    def prepare(self, preload: tuple[str, ...] | None, env: dict[str, str]) -> None:
        """Set the `Prepare` request, which a warm agent gets now and a new one after it greets."""
        self._request = Prepare(preload, env, SILENCE, IDLE)
        self._last_message_at = self._clock.now()
        if self.state is State.DONE:
            self.state = State.PREPARING
            self.reused = True
            self.channel.send(self._request)

    def exchange(self, ready: set[int]) -> list[Any]:
        """Write what is queued, and return the messages that have come."""
        if self.state is State.GONE:
            return []
        self.channel.flush()
        if ready.intersection(self._stderr_fds):
            self._read_stderr()
        if self.channel.read_fd not in ready:
            return self._check_silence()
        self._last_message_at = self._clock.now()
        try:
            if self.state is State.CONNECTING:
                self._read_banner()
                return []
            received = self.channel.receive()
        except EOFError as error:
            expected = self.state is State.DONE
            self.close(wait_limit=1)
            problem = str(error) or f"it ended ({describe_exit(self.process.returncode)})"
            return [] if expected else [Gone(self._with_stderr(problem))]
        for message in received:
            if isinstance(message, Hello):
                self.state = State.RESERVED
            elif isinstance(message, Done):
                self.state = State.DONE
        return received

    def _check_silence(self) -> list[Gone]:
        """Give up on a remote host that has sent nothing for too long."""
        if self.host.is_local or self.state is State.DONE:
            return []
        importing = self.state is not State.RESERVED and PYTHON_MARK in self._banner
        limit = _IMPORT_TIME if importing and not self.reused else SILENCE
        now = self._clock.now()
        # A node's prolog holds up its first step, and nothing shows that. srun ends if it is down.
        if self.host.via is Route.SLURM and PYTHON_MARK not in self._banner:
            limit = _PROLOG_TIME
            if now - self._last_message_at > SILENCE and not self._has_logged_wait:
                self._has_logged_wait = True
                log.warning(
                    "Waiting for Slurm to start a step on %s, as after a prolog", self.host.name
                )
        if now - max(self._last_message_at, self._asked_slurm_at) > SILENCE / 3:
            self._asked_slurm_at = now
            if slurm.is_suspended(os.environ):  # suspends the agent, but not salloc's shell
                self._last_message_at = now
        if now - self._last_message_at <= limit:
            return []
        self.close(wait_limit=0)
        return [Gone(self._with_stderr(f"it has not answered for {limit:g} s"))]

    def _read_banner(self) -> None:
        """Skip what the host's shell prints, and check the Python and torchfoo versions."""
        data = b""
        with suppress(ConnectionError):
            data = os.read(self.channel.read_fd, 1 << 16)
        if not data:
            raise EOFError
        self._banner = self._banner[-(1 << 16) :] + data
        self._has_version(PYTHON_MARK, "Python", "{}.{}".format(*sys.version_info))
        if self._has_version(GREETING, "torchfoo", VERSION):
            self.state = State.PREPARING
            self.channel.send(self._request)

    def _has_version(self, mark: bytes, what: str, own: str) -> bool:
        found = re.search(mark + rb"(\S+)\n", self._banner)
        if found and found[1].decode() != own:
            raise LaunchError(
                f"{self.host.name} has {what} {found[1].decode()}, and the caller {own}. They "
                "must match; choose the interpreter with `python`"
            )
        return bool(found)

    def _read_stderr(self) -> None:
        data = os.read(self._stderr_fds[0], 1 << 16)
        self._stderr = (self._stderr + data)[-4000:]
        if not data:
            self._stderr_fds = []

    @property
    def stderr(self) -> str:
        """Return the last 4000 bytes of the process's stderr, as text."""
        return self._stderr.decode(errors="replace").strip()

    def _with_stderr(self, problem: str) -> str:
        return f"{problem}. Its stderr:\n{self.stderr}" if self.stderr else problem

    def close(self, wait_limit: float) -> None:
        """Close the stream, which ends the agent and its ranks.

        If they haven't ended after `wait_limit` seconds, send SIGTERM and then SIGKILL.
        """
        self.state = State.GONE
        self.channel.close()
        assert self.process.stderr
        if self.process.stderr.closed:
            return
        try:
            if not self._await_end(wait_limit):
                self._signal(signal.SIGTERM)
                self._await_end(2)
        finally:
            self._signal(signal.SIGKILL)
            self.process.wait()
            if self._heartbeat:
                self._heartbeat.kill()
                self._heartbeat.wait()
            self.process.stderr.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def _await_end(self, seconds: float) -> bool:
        """Wait up to `seconds` for the agent and its ranks to exit, and return whether they did.

        Each of them holds the stderr pipe open for as long as it lives.
        """
        end = time.monotonic() + seconds
        while self._stderr_fds and time.monotonic() < end:
            if wait(self._stderr_fds, [], 0.05):
                self._read_stderr()
            elif not self.host.is_local and self.process.poll() is not None:
                return True  # what holds it is ssh's connection master
        with suppress(subprocess.TimeoutExpired):  # or SIGKILL might take its exit code's place
            self.process.wait(0 if self._stderr_fds else 1)
        return not self._stderr_fds


def close_all(connections: list[AgentConnection], wait_limit: float) -> None:
    """Close several connections, letting their hosts shut down in parallel."""
    for connection in connections:  # all channels first, so that the hosts stop in parallel
        connection.channel.close()
    with ExitStack() as stack:  # goes on if one is interrupted
        for connection in connections:
            may_have_ranks = connection.state in (State.RESERVED, State.DONE)
            stack.callback(connection.close, wait_limit if may_have_ranks else 0)
