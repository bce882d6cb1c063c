"""The agent's hold on one rank."""

import enum
import fcntl
import math
import os
import signal
import struct
import termios
import tty
from contextlib import suppress
from typing import Any

from torchfoo._protocol.channel import Channel
from torchfoo._protocol.files import File, scratch_file
from torchfoo._protocol.messages import Attach, Output, RankSetup, Stack
from torchfoo._world import invocation

_CHUNK = 1 << 16


class State(enum.Enum):
    STARTING = enum.auto()  # until its first function is about to be called
    IN_CALL = enum.auto()
    IDLE = enum.auto()


class RankProcess:
    """Owns a rank's channel, pipes and dump file. No method blocks."""

    def __init__(self, setup: RankSetup, pid: int, channel: Channel, process: Any = None) -> None:
        self.setup, self.pid, self.channel = setup, pid, channel
        self.process = process  # multiprocessing's, unless torchrun is the parent
        self.state = State.STARTING
        self.deadline = math.inf
        self.pipes: dict[int, str] = {}  # each descriptor's stream
        self._dump = scratch_file()
        self._files: list[File] = []  # both ends of the pipes, held open

    def attach(self, terminals: dict[str, tuple[int, int] | None], listener: File | None) -> None:
        first, outputs = self.setup.rank == 0, []
        for stream, size in terminals.items():
            ours, theirs = map(File, _terminal(size) if size and first else os.pipe())
            os.set_blocking(ours.fd, False)
            self.pipes[ours.fd] = stream
            self._files += [ours, theirs]
            outputs.append(theirs)
        stdout, stderr = outputs[0], outputs[-1]  # one, if the caller's are one
        aborts, self._aborts = map(File, os.pipe())
        listener = listener if first else None
        self.channel.send(Attach(self.setup, stdout, stderr, self._dump, aborts, listener))

    def read_output(self, limit: int = 32) -> list[Output]:
        """Bounded, as the rank's children may write on and on."""
        found = []
        for fd, stream in self.pipes.items():
            with suppress(BlockingIOError):
                for _ in range(limit):
                    found.append(Output(self.setup.rank, stream, os.read(fd, _CHUNK)))
        return found

    @property
    def has_stack(self) -> bool:
        return self._dump.size() > 0

    def take_stack(self) -> Stack:
        dump = self._dump.read().decode("unicode_escape", "replace")
        os.ftruncate(self._dump.fd, 0)
        os.lseek(self._dump.fd, 0, os.SEEK_SET)
        return Stack(self.setup.rank, dump, invocation.__file__)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def abort_operations(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._aborts.fd, b"!")

    def kill(self) -> None:
        """Its children too."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.process:  # it may not lead a group yet
            self.process.kill()


def _terminal(size: tuple[int, int]) -> tuple[int, int]:
    """A terminal like the caller's, so that progress bars draw as they would there."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    return ours, theirs
