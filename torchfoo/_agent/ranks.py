"""In an agent: starting, watching, stopping and reaping the ranks of one job."""

import fcntl
import math
import os
import signal
import socket
import struct
import termios
import time
import tty
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch.multiprocessing

from torchfoo._cluster import environment
from torchfoo._protocol.channel import Channel, scratch_file
from torchfoo._protocol.messages import (
    Assignment,
    Compare,
    Exited,
    File,
    Heartbeat,
    Job,
    Outcome,
    Output,
    Prompt,
    Reply,
    Running,
)
from torchfoo._rank import main
from torchfoo._rank.process import STACK_SIGNAL

_CHUNK = 1 << 16


@dataclass
class RankProcess:
    """The agent's hold on one rank."""

    rank: int
    pid: int
    channel: Channel
    process: Any = None
    dump: File = field(default_factory=scratch_file)
    pipes: dict[int, str] = field(default_factory=dict)  # descriptor to stream
    handed: list[int] = field(default_factory=list)  # the rank's ends of those
    running: bool = False
    finished: bool = False
    waiting: bool = False  # for a reply
    deadline: float = math.inf
    overstayed: bool = False


class RankProcesses:
    def __init__(self, job: Job, caller: Channel, listener: File | None) -> None:
        self.job, self.caller, self.listener = job, caller, listener
        self.members: dict[int, RankProcess] = {}
        self.reaped: list[RankProcess] = []
        self.stopping = False

    @property
    def done(self) -> bool:
        return not self.members

    def start(self, fork: bool) -> None:
        for rank in self.job.ranks:
            ours, theirs = socket.socketpair()
            channel = Channel(fd := ours.detach(), fd, local=True)
            with theirs:
                # One at a time, so that each gets only its own socket, and its own environment.
                if fork:
                    context = torch.multiprocessing.start_processes(
                        main.main, (theirs,), join=False, start_method="fork"
                    )
                else:
                    with environment.patched({**self.env(rank), "PYTHONUNBUFFERED": "1"}):
                        context = torch.multiprocessing.spawn(main.main, (theirs,), join=False)
            process = context.processes[0]
            self.members[rank] = RankProcess(rank, process.pid, channel, process)
        for member in self.members.values():
            self.assign(member)

    def env(self, rank: int) -> dict[str, str]:
        return self.job.env | environment.rank_variables(rank, rank - self.job.ranks.start)

    def assign(self, member: RankProcess) -> None:
        for stream, size in self.job.terminals.items():
            ours, theirs = _terminal(size) if size and member.rank == 0 else os.pipe()
            os.set_blocking(ours, False)
            member.pipes[ours] = stream
            member.handed.append(theirs)
        out, err = File(member.handed[0], self), File(member.handed[-1], self)
        listener = self.listener if member.rank == 0 else None
        env = self.env(member.rank)
        member.channel.send(Assignment(self.job, member.rank, env, out, err, member.dump, listener))

    def readers(self) -> list[int]:
        channels = [m.channel.read_fd for m in self.members.values() if not m.channel.closed]
        return channels + [fd for member in self.members.values() for fd in member.pipes]

    def writers(self) -> list[int]:
        return [m.channel.write_fd for m in self.members.values() if m.channel.writing]

    def step(self, ready: set[int], child_ended: bool) -> None:
        now = time.monotonic()
        for member in list(self.members.values()):
            if member.channel.writing:
                member.channel.flush()
            for fd in ready.intersection(member.pipes):
                self._relay(member, fd)
            if member.channel.read_fd in ready:
                self._hear(member)
            if now > member.deadline:
                member.overstayed, member.deadline = member.finished, math.inf
                _kill(member)
            if (code := self.exit_code(member, child_ended)) is not None:
                self.reap(member, code)

    def exit_code(self, member: RankProcess, child_ended: bool) -> int | None:
        return member.process.exitcode if child_ended else None

    def _relay(self, member: RankProcess, fd: int) -> bool:
        with suppress(BlockingIOError):
            self.caller.send(Output(member.rank, member.pipes[fd], os.read(fd, _CHUNK)))
            return True
        return False

    def _drain(self, member: RankProcess) -> None:
        for fd in member.pipes:
            for _ in range(32):  # bounded, as the rank's children may write on and on
                if not self._relay(member, fd):
                    break

    def _hear(self, member: RankProcess) -> None:
        try:
            messages = [] if member.channel.closed else member.channel.receive()
        except EOFError:
            member.channel.close()
            return
        for message in messages:
            self._drain(member)  # what the rank printed before goes first
            self.caller.send(message)
            member.running |= isinstance(message, Running)
            member.finished |= isinstance(message, Outcome)
            if isinstance(message, Outcome | Prompt | Compare):
                member.waiting = True
                if self.stopping:
                    self._dismiss(member, abort=True)
            else:
                member.channel.send(Heartbeat())

    def reply(self, reply: Reply) -> None:
        if (member := self.members.get(reply.rank)) and member.waiting:
            member.waiting = False
            member.channel.send(reply)

    def _dismiss(self, member: RankProcess, abort: bool) -> None:
        self.reply(Reply(member.rank, abort if member.finished else None))
        patience = max(self.job.grace_period, 1) if member.finished else self.job.grace_period
        member.deadline = min(member.deadline, time.monotonic() + patience)

    def release(self) -> None:
        for member in self.members.values():
            self._dismiss(member, abort=False)

    def forward(self, number: int) -> None:
        for member in self._at_work():
            with suppress(ProcessLookupError):
                os.kill(member.pid, number)

    def _at_work(self) -> list[RankProcess]:
        return [m for m in self.members.values() if m.running and not m.finished]

    def stop(self, number: int, stacks: bool = False) -> None:
        if self.stopping and number != signal.SIGKILL:
            return
        self.stopping = True
        if stacks:
            self.forward(STACK_SIGNAL)
            for _ in range(25):
                written = all(os.fstat(m.dump.fd).st_size for m in self._at_work())
                time.sleep(0.02)
                if written:
                    break
        self.forward(number)
        for member in self.members.values():
            if number == signal.SIGKILL or not (member.running or member.finished):
                _kill(member)
            else:
                self._dismiss(member, abort=True)

    def reap(self, member: RankProcess, code: int) -> None:
        _kill(member)  # its children
        self._hear(member)
        self._drain(member)
        dump = os.pread(member.dump.fd, 1 << 20, 0).decode("unicode_escape", "replace")
        self.caller.send(Exited(member.rank, code, dump, member.overstayed))
        del self.members[member.rank]
        member.channel.close()
        for fd in (*member.pipes, *member.handed):
            os.close(fd)
        self.reaped.append(member)

    def close(self) -> None:
        """Close the ranks' files, once the caller has been sent them all."""
        for member in self.reaped:
            if member.process:
                member.process.close()


def _kill(member: RankProcess) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(member.pid, signal.SIGKILL)
    if member.process:  # it may not lead a group yet
        member.process.kill()


def _terminal(size: tuple[int, int]) -> tuple[int, int]:
    """A terminal like the caller's, so that progress bars draw as they would there."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    return ours, theirs
