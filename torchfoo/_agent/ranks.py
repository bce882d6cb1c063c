"""Starting, watching, stopping and reaping the ranks of one host."""

import enum
import fcntl
import itertools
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
from torchfoo._cluster.clock import Clock
from torchfoo._protocol import messages
from torchfoo._protocol.channel import PACKETS, Channel, scratch_file, send_packet
from torchfoo._protocol.messages import File, Outcome, Output, RankSetup, Running
from torchfoo._protocol.requests import Reply, Request
from torchfoo._rank import calls
from torchfoo._rank.main import main as rank_main
from torchfoo._rank.process import STACK_SIGNAL

_CHUNK = 1 << 16
_BATCH = 256  # packets that are read from one rank before the others get their turn


class State(enum.Enum):
    OPENING = enum.auto()  # starting, or unpacking a call: it can't take a signal well
    IN_CALL = enum.auto()
    IDLE = enum.auto()


@dataclass
class RankProcess:
    """The agent's hold on one rank."""

    setup: RankSetup
    pid: int
    channel: Channel
    process: Any = None  # multiprocessing's, unless torchrun is the parent
    state: State = State.OPENING
    dump: File = field(default_factory=scratch_file)
    pipes: dict[int, str] = field(default_factory=dict)  # each descriptor's stream
    files: list[File] = field(default_factory=list)  # both ends of those, held open
    deadline: float = math.inf


class RankProcesses:
    """Passes commands down to the ranks, and all that they say or print up to the caller.

    - No method waits for a rank, but for a moment when `stop` asks for stacks.
    - What a rank printed reaches the caller ahead of its next message.
    - After `stop` or `close`, every rank has a deadline at which it is killed.
    - Each rank's last message is `Exited`. By then its process group is dead too.
    """

    def __init__(self, start: messages.Start, caller: Channel, listener: File | None) -> None:
        self.start_message, self.caller, self._listener = start, caller, listener
        self.alive: list[RankProcess] = []
        self.reaped: list[RankProcess] = []
        self.stopping = False
        self.clock = Clock()
        self._askers: dict[int, File] = {}  # by request number, the socket for the reply
        self._numbers = itertools.count()

    @property
    def done(self) -> bool:
        return not self.alive

    @property
    def has_deadline(self) -> bool:
        return any(rank.deadline < math.inf for rank in self.alive)

    def start(self, fork: bool) -> None:
        for setup in self.start_message.ranks:
            ours, theirs = socket.socketpair(type=PACKETS)
            channel = Channel(fd := ours.detach(), fd, local=True)
            # One at a time, so that each gets only its own socket, and its own environment.
            with theirs:
                if fork:
                    context = torch.multiprocessing.start_processes(
                        rank_main, (theirs,), join=False, start_method="fork"
                    )
                else:
                    with environment.patched({**setup.env, "PYTHONUNBUFFERED": "1"}):
                        context = torch.multiprocessing.spawn(rank_main, (theirs,), join=False)
            process = context.processes[0]
            self.alive.append(RankProcess(setup, process.pid, channel, process))
        for rank in self.alive:
            self.attach(rank)

    def attach(self, rank: RankProcess) -> None:
        first, outputs = rank.setup.rank == 0, []
        for stream, size in self.start_message.terminals.items():
            ours, theirs = map(File, _terminal(size) if size and first else os.pipe())
            os.set_blocking(ours.fd, False)
            rank.pipes[ours.fd] = stream
            rank.files += [ours, theirs]
            outputs.append(theirs)
        stdout, stderr = outputs[0], outputs[-1]  # one, if the caller's are one
        listener = self._listener if first else None
        rank.channel.send(messages.Attach(rank.setup, stdout, stderr, rank.dump, listener))

    def readers(self) -> list[int]:
        channels = [rank.channel.read_fd for rank in self.alive if not rank.channel.closed]
        return channels + [fd for rank in self.alive for fd in rank.pipes]

    def writers(self) -> list[int]:
        return [rank.channel.write_fd for rank in self.alive if rank.channel.writing]

    def step(self, ready: set[int], child_ended: bool) -> None:
        now = self.clock.now()
        for rank in list(self.alive):
            rank.channel.flush()
            for fd in ready.intersection(rank.pipes):
                self._relay_output(rank, fd)
            if rank.channel.read_fd in ready:
                self._relay_messages(rank)
            if now > rank.deadline:
                self.caller.send(messages.Overstayed(rank.setup.rank))
                rank.deadline = math.inf
                _kill(rank)
            if (code := self.exit_code(rank, child_ended)) is not None:
                self.reap(rank, code)

    def exit_code(self, rank: RankProcess, child_ended: bool) -> int | None:
        return rank.process.exitcode if child_ended else None

    def _relay_output(self, rank: RankProcess, fd: int) -> bool:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return False
        self.caller.send(Output(rank.setup.rank, rank.pipes[fd], data))
        return True

    def _drain_output(self, rank: RankProcess) -> None:
        for fd in rank.pipes:
            for _ in range(32):  # bounded, as the rank's children may write on and on
                if not self._relay_output(rank, fd):
                    break

    def _relay_messages(self, rank: RankProcess) -> bool:
        """Returns whether there may be more."""
        received: list[Any] = []
        try:
            while not rank.channel.closed and len(received) < _BATCH:
                if not (more := rank.channel.receive()):
                    break
                received += more
        except EOFError:
            rank.channel.close()
        self._drain_output(rank)
        onward = []
        for message in received:
            if isinstance(message, Running):
                rank.state = State.IN_CALL
            elif isinstance(message, Outcome):
                rank.state = State.IDLE
            elif isinstance(message, Request):
                if message.question is None or self.stopping:
                    continue  # dropping the asker's socket answers it with None
                assert isinstance(message.reply_to, File)
                self._askers[number := next(self._numbers)] = message.reply_to
                message = Request(message.question, number)
            onward.append(message)
        if onward:
            self.caller.send(*onward)
        return len(received) >= _BATCH

    def submit(self, submit: messages.Submit) -> None:
        for rank in self.alive:
            rank.state = State.OPENING
            rank.channel.send(submit)

    def reply(self, reply: Reply) -> None:
        if asker := self._askers.pop(reply.number, None):
            with suppress(ConnectionError), socket.socket(fileno=os.dup(asker.fd)) as line:
                send_packet(line, reply.value)

    def forward(self, number: int) -> None:
        for rank in self._in_call():
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def _in_call(self) -> list[RankProcess]:
        return [rank for rank in self.alive if rank.state is State.IN_CALL]

    def close(self) -> None:
        """A rank cuts its own exit short when that is idle, so here it only has to be bounded."""
        for rank in self.alive:
            self._dismiss(rank, max(rank.setup.timeout, rank.setup.grace_period + 3), False)

    def _dismiss(self, rank: RankProcess, patience: float, after_failure: bool) -> None:
        """A rank that is still in its call reads `Exit` when that ends."""
        rank.channel.send(messages.Exit(after_failure))
        rank.deadline = min(rank.deadline, self.clock.now() + patience)

    def stop(self, number: int, stacks: bool = False) -> None:
        if self.stopping and number != signal.SIGKILL:
            return
        self.stopping = True
        if stacks:
            self._dump_stacks()
        self.forward(number)
        self._askers.clear()
        for rank in self.alive:
            if number == signal.SIGKILL or rank.state is State.OPENING:
                _kill(rank)
            elif rank.state is State.IDLE:  # even `grace_period=0` leaves time for a plain exit
                self._dismiss(rank, max(rank.setup.grace_period, 1) + 1, True)
            else:
                self._dismiss(rank, rank.setup.grace_period, True)

    def _dump_stacks(self) -> None:
        self.forward(STACK_SIGNAL)
        for _ in range(25):
            begun = all(os.fstat(rank.dump.fd).st_size for rank in self._in_call())
            time.sleep(0.02)  # also lets a dump that has begun finish
            if begun:
                break

    def reap(self, rank: RankProcess, code: int) -> None:
        _kill(rank)  # its children
        while self._relay_messages(rank):
            pass
        dump = os.pread(rank.dump.fd, 1 << 20, 0).decode("unicode_escape", "replace")
        self.caller.send(messages.Exited(rank.setup.rank, code, dump, calls.__file__))
        self.alive.remove(rank)
        self.reaped.append(rank)
        rank.channel.close()
        if rank.process:
            rank.process.close()

    def clean_up(self) -> None:
        """Called last, when every rank has been reaped."""


def _kill(rank: RankProcess) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(rank.pid, signal.SIGKILL)
    if rank.process:  # it may not lead a group yet
        rank.process.kill()


def _terminal(size: tuple[int, int]) -> tuple[int, int]:
    """A terminal like the caller's, so that progress bars draw as they would there."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    return ours, theirs
