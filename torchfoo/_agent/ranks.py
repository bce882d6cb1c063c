"""This module starts, watches, stops and reaps the ranks of one host."""

import enum
import fcntl
import itertools
import math
import os
import signal
import socket
import struct
import tempfile
import termios
import time
import tty
from contextlib import suppress
from typing import Any

import torch.multiprocessing

from torchfoo._agent.items import ItemQueue
from torchfoo._protocol import messages
from torchfoo._protocol.channel import (
    PACKETS,
    Channel,
    Sealed,
    send_packet,
    send_to_all,
    type_of,
    wait,
)
from torchfoo._protocol.messages import (
    Attach,
    Outcome,
    Output,
    RankSetup,
    Reply,
    Request,
    Running,
    Stack,
)
from torchfoo._rank import invocation
from torchfoo._rank.main import main as rank_main
from torchfoo._rank.process import STACK_SIGNAL
from torchfoo._system import environment
from torchfoo._system.clock import Clock
from torchfoo._system.files import File, scratch_file

_CHUNK = 1 << 16
HOLD_TIME = 0.001  # seconds for which results wait for others, to wake the caller once for all
_BATCH = 256  # packets that are read from one rank before the others get their turn


class State(enum.Enum):
    """A rank is starting, in a call or idle, as far as its agent knows."""

    STARTING = enum.auto()  # until its first function is about to be called
    IN_CALL = enum.auto()
    IDLE = enum.auto()


class RankProcess:
    """This handle owns a rank's channel, pipes and stack dump file. No method blocks."""

    def __init__(self, setup: RankSetup, pid: int, channel: Channel, process: Any = None) -> None:
        self.setup = setup
        self.pid = pid
        self.channel = channel
        self.process = process  # multiprocessing's, unless torchrun is the parent
        self.state = State.STARTING
        self.deadline = math.inf
        self.pipes: dict[int, str] = {}  # each descriptor's stream
        self._dump = scratch_file()
        self._files: list[File] = []  # both ends of the pipes, held open

    def attach(self, terminals: dict[str, tuple[int, int] | None], listener: File | None) -> None:
        """Create the rank's pipes, and send them to it with its setup in `Attach`."""
        first = self.setup.rank == 0
        outputs = []
        for stream, size in terminals.items():
            ends = _terminal(size) if size and first else os.pipe()  # only rank 0 draws bars
            ours, theirs = map(File, ends)
            os.set_blocking(ours.fd, False)
            self.pipes[ours.fd] = stream
            self._files += [ours, theirs]
            outputs.append(theirs)
        stdout = outputs[0]
        stderr = outputs[-1]  # the same, if the caller's are one
        commands, self._commands = map(File, os.pipe())
        os.set_blocking(self._commands.fd, False)
        listener = listener if first else None
        self.channel.send(Attach(self.setup, stdout, stderr, self._dump, commands, listener))

    def note_step_begun(self) -> None:
        """Mark the rank as being in a call."""
        self.state = State.IN_CALL

    def note_step_ended(self) -> None:
        """Mark the rank as idle."""
        self.state = State.IDLE

    def request_exit(self, deadline: float, after_failure: bool) -> None:
        """Tell the rank to exit, and set the time at which it is killed if it hasn't.

        A rank that is still in its call reads `Exit` when the call ends.
        """
        self.channel.send(messages.Exit(after_failure))
        self.deadline = min(self.deadline, deadline)

    def kill_for_deadline(self) -> None:
        """Kill the rank for missing its deadline, and clear the deadline."""
        self.deadline = math.inf
        self.kill()

    def readers(self) -> list[int]:
        """Return the descriptors of the rank's output pipes, and of its channel if that is open."""
        return [*self.pipes] if self.channel.closed else [self.channel.read_fd, *self.pipes]

    def read_output(self, limit: int = 32) -> list[Output]:
        """Return what the rank has printed, in at most `limit` reads of each stream.

        The limit is needed because the rank's children may never stop writing.
        """
        found = []
        for fd, stream in self.pipes.items():
            with suppress(BlockingIOError):
                for _ in range(limit):
                    found.append(Output(self.setup.rank, stream, os.read(fd, _CHUNK)))
        return found

    @property
    def has_stack(self) -> bool:
        """Return whether faulthandler has written a stack dump."""
        return self._dump.size() > 0

    def take_stack(self) -> Stack:
        """Return the stack dump, and empty its file."""
        dump = self._dump.read().decode("unicode_escape", "replace")
        os.ftruncate(self._dump.fd, 0)
        os.lseek(self._dump.fd, 0, os.SEEK_SET)
        return Stack(self.setup.rank, dump, invocation.__file__)

    def signal(self, number: int) -> None:
        """Send a signal to the rank, if it still exists."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def tell_watch_thread(self, command: bytes) -> None:
        """Send a one-byte command to the rank's watch thread, without blocking."""
        with suppress(BrokenPipeError, BlockingIOError):  # it is gone, or can't get the GIL
            os.write(self._commands.fd, command)

    def kill(self) -> None:
        """Kill the rank and its process group."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.process:  # it may not lead a group yet
            self.process.kill()


def _terminal(size: tuple[int, int]) -> tuple[int, int]:
    """Open a terminal like the caller's, so that progress bars draw as they would there."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    return ours, theirs


def _weight_of(answer: Any) -> int:
    """Return the size of a map's result, as it counts towards `MAX_BYTES`.

    A small result, which is `Sealed`, counts as 0: the caller bounds their number.
    """
    if type(answer) is Sealed or not isinstance(answer.value, messages.Payload):
        return 0
    return answer.value.weight()


class RankProcesses:
    """This class relays commands to a host's ranks, and their messages and output to the caller.

    - No method waits for a rank, except for a moment when `stop` asks for stacks.
    - What a rank printed reaches the caller ahead of its next message.
    - After `stop` or `close`, every rank has a deadline at which it is killed.
    - Each rank's last message is `Exited`. By then its process group is dead too.
    """

    def __init__(self, start: messages.Start, caller: Channel, listener: File | None) -> None:
        self.start_message = start
        self.caller = caller
        self._listener = listener
        self.alive: list[RankProcess] = []
        self.reaped: list[RankProcess] = []
        self.stopping = False
        self.imported: messages.Imported | None = None
        self.clock = Clock()
        self._reply_sockets: dict[int, File] = {}  # by request number, the socket for the reply
        self._numbers = itertools.count()
        self._items = ItemQueue(len(start.ranks))
        self._held_at = 0.0

    @property
    def done(self) -> bool:
        """Return whether every rank has been reaped."""
        return not self.alive

    @property
    def has_deadline(self) -> bool:
        """Return whether any rank has a deadline at which it is killed."""
        return any(rank.deadline < math.inf for rank in self.alive)

    def start(self, fork: bool) -> None:
        """Fork or spawn the ranks, and send each its `Attach`."""
        tempfile.tempdir = None  # torch names a file there, and the last call's folder may be gone
        for setup in self.start_message.ranks:
            ours, theirs = socket.socketpair(type=PACKETS)
            fd = ours.detach()
            channel = Channel(fd, fd, local=True, relays=True)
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
        """Send a rank its setup and its streams."""
        rank.attach(self.start_message.terminals, self._listener)

    def readers(self) -> list[int]:
        """Return the descriptors of the ranks' open channels and output pipes."""
        return [fd for rank in self.alive for fd in rank.readers()]

    def writers(self) -> list[int]:
        """Return the descriptors of the channels that have data queued."""
        return [rank.channel.write_fd for rank in self.alive if rank.channel.writing]

    def handle_events(self, ready: set[int], child_ended: bool) -> None:
        """Relay messages and output, enforce deadlines, and reap the ranks that have exited."""
        now = self.clock.now()
        for rank in list(self.alive):
            if rank.channel.writing:
                rank.channel.flush()
            if rank.channel.read_fd in ready:
                self._relay_messages(rank)
            elif not ready.isdisjoint(rank.pipes):
                self.caller.send(*rank.read_output(limit=1))
            if now > rank.deadline:
                self.caller.send(messages.ExitTimedOut(rank.setup.rank))
                rank.kill_for_deadline()
            code = self.exit_code(rank, child_ended)
            if code is not None:
                self.reap(rank, code)
        if self.caller.held and (now - self._held_at >= HOLD_TIME or not self._in_call()):
            self.caller.release()

    def exit_code(self, rank: RankProcess, child_ended: bool) -> int | None:
        """Return the rank's exit code, or `None` if it isn't known to have exited.

        `TorchrunProcesses` overrides this, since its ranks aren't the agent's children.
        """
        return rank.process.exitcode if child_ended else None

    def _relay_messages(self, rank: RankProcess) -> bool:
        """Pass a rank's output and messages to the caller, and return whether more may wait."""
        received: list[Any] = []
        while True:
            try:
                received += () if rank.channel.closed else rank.channel.receive()
            except EOFError:
                rank.channel.close()
            ready = wait(rank.readers(), (), 0)
            if rank.channel.closed or rank.channel.read_fd not in ready or len(received) >= _BATCH:
                break
        outgoing: list[Any] = []
        if not ready.isdisjoint(rank.pipes):  # what it has printed goes ahead of its messages
            outgoing += rank.read_output()
        for message in received:
            kind = type_of(message)
            if kind is messages.Answer:
                self._items.note_answer(rank, _weight_of(message))
            elif issubclass(kind, Outcome):
                rank.note_step_ended()
                outgoing += self._unanswered(rank)
            elif isinstance(message, messages.ReturnItems):
                self._items.take_back(rank)
                self._give_items(*self.alive)
                continue
            elif isinstance(message, Running):
                rank.note_step_begun()
            elif isinstance(message, messages.Imported):
                self.imported = message
                continue
            elif isinstance(message, Request):
                if message.question is None or self.stopping:
                    continue  # dropping the asker's socket answers it with None
                assert isinstance(message.reply_to, File)
                number = next(self._numbers)
                self._reply_sockets[number] = message.reply_to
                message = Request(message.question, number)
            outgoing.append(message)
        self._give_items(rank)
        # Small results and log records wait for HOLD_TIME, to go together.
        if set(map(type, outgoing)) <= {Sealed}:
            if not self.caller.held:
                self._held_at = self.clock.now()
            self.caller.hold(outgoing)
        else:
            self.caller.send(*outgoing)
        return len(received) >= _BATCH

    def add_items(self, items: messages.Items) -> None:
        """Queue a map's items, and hand them to the ranks that are free."""
        self._items.add(items)
        self._give_items(*self.alive)

    def _give_items(self, *ranks: RankProcess) -> None:
        for rank in ranks:
            listens = rank.state is State.IN_CALL and not (self.stopping or rank.channel.closed)
            items = self._items.take(rank) if listens else None
            if items:
                rank.channel.send(items)

    def _unanswered(self, rank: RankProcess) -> list[messages.Unanswered]:
        item = self._items.note_leaving(rank)
        return [] if item is None else [messages.Unanswered(rank.setup.rank, item)]

    def relay_step(self, command: object) -> None:
        """Send a `Submit` or `Resume` to all ranks, and mark the idle ones as in a call.

        A rank that is still starting keeps its state, until it sends `Running`.
        """
        for rank in self.alive:
            if rank.state is State.IDLE:
                rank.note_step_begun()
        self.send(command)

    def send(self, command: object) -> None:
        """Send a command to all live ranks."""
        send_to_all((rank.channel for rank in self.alive), command)
        self._items.note_command(command)
        self._give_items(*self.alive)

    def reply(self, reply: Reply) -> None:
        """Pass the caller's reply to the process that made the request."""
        reply_socket = self._reply_sockets.pop(reply.number, None)
        if reply_socket:
            with suppress(ConnectionError), socket.socket(fileno=os.dup(reply_socket.fd)) as sock:
                send_packet(sock, reply.value)

    def forward(self, number: int) -> None:
        """Send a signal to the ranks that are in a call."""
        for rank in self._in_call():
            rank.signal(number)

    def interrupt(self, stacks: bool) -> None:
        """Interrupt the running call with SIGINT, after dumping the ranks' stacks if asked."""
        if stacks:
            self._dump_stacks()
        self.send(messages.Interrupt(stacks))
        self.forward(signal.SIGINT)
        self._reply_sockets.clear()

    def abort(self) -> None:
        """Tell the ranks that are in a call to abort their distributed operations."""
        for rank in self._in_call():
            rank.tell_watch_thread(messages.ABORT_BYTE)

    def describe(self) -> None:
        """Tell every rank to report its nccl collectives."""
        for rank in self.alive:
            rank.tell_watch_thread(messages.DESCRIBE_BYTE)

    def _in_call(self) -> list[RankProcess]:
        return [rank for rank in self.alive if rank.state is State.IN_CALL]

    def close(self) -> None:
        """Tell the ranks to exit normally.

        A rank cuts its own exit short when that is idle, so the deadline here is only an upper
        bound.
        """
        for rank in self.alive:
            self._request_exit(rank, max(rank.setup.timeout, rank.setup.grace_period + 3), False)

    def _request_exit(self, rank: RankProcess, wait_limit: float, after_failure: bool) -> None:
        rank.request_exit(self.clock.now() + wait_limit, after_failure)

    def stop(self, number: int, stacks: bool = False, spare_idle: bool = False) -> None:
        """Signal the ranks that are in a call, and make every rank exit or be killed."""
        if self.stopping and number != signal.SIGKILL:
            return
        self.stopping = True
        if stacks:
            self._dump_stacks()
        self.forward(number)
        self._reply_sockets.clear()
        for rank in self.alive:
            spared = spare_idle and rank.state is State.IDLE
            if (number == signal.SIGKILL and not spared) or rank.state is State.STARTING:
                rank.kill()
            elif rank.state is State.IDLE:  # even `grace_period=0` leaves time for a plain exit
                self._request_exit(rank, max(rank.setup.grace_period, 1) + 1, True)
            else:
                self._request_exit(rank, rank.setup.grace_period, True)

    def _dump_stacks(self) -> None:
        self.forward(STACK_SIGNAL)
        for _ in range(25):
            begun = all(rank.has_stack for rank in self._in_call())
            time.sleep(0.02)  # also lets a dump that has begun finish
            if begun:
                break
        self.caller.send(*(rank.take_stack() for rank in self.alive if rank.has_stack))

    def reap(self, rank: RankProcess, code: int) -> None:
        """Relay an exited rank's last messages, report `Exited`, and release its resources."""
        rank.kill()  # its children
        while self._relay_messages(rank):
            pass
        if rank.has_stack:
            self.caller.send(rank.take_stack())
        self.caller.send(*self._unanswered(rank), messages.Exited(rank.setup.rank, code))
        self.alive.remove(rank)
        self.reaped.append(rank)
        rank.channel.close()
        if rank.process:
            rank.process.close()

    def clean_up(self) -> None:
        """Release what is left once every rank is reaped, such as torchrun's folder."""
