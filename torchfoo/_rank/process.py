"""This module sets up a rank's process: its connection to the agent, streams and environment."""

import faulthandler
import fcntl
import io
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch

from torchfoo._payload.mirror.unpacker import CallUnpacker
from torchfoo._payload.pickling import scripts
from torchfoo._protocol.channel import PACKETS, Inbox, send_packet, wait
from torchfoo._protocol.messages import (
    USER_SIGNALS,
    Attach,
    EnvironmentUpdate,
    Exit,
    Interrupt,
    RankSetup,
    Request,
)
from torchfoo._system import devices, environment, torch_output
from torchfoo._system.files import File

STACK_SIGNAL = signal.SIGURG  # harmless to a rank that has no handler yet


class RankConnection:
    """The connection sends a rank's messages and requests, and receives its commands.

    - `send` and `ask` hold no lock, and each message is one write. So they work from any thread,
      from a fork such as a DataLoader worker, from a signal handler and from a finalizer.
    - Once `send` has returned, the message arrives even if this process crashes.
    - Each request has a socket of its own, so a reply can't reach another asker, and an
      interrupted request leaves nothing behind.
    - Only the main thread reads commands, and never while the user's code runs.
    - If the agent is gone, the rank and its children are killed.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.set_inheritable(False)
        self._socket = sock
        self._commands = Inbox(sock)
        self._records_in_flight = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the connection for a spawned child, which may then `ask`."""
        return RankConnection, (self._socket,)

    def next_command(self) -> Any:
        """Wait for the agent's next command, and return it."""
        try:
            return self._commands.next()
        except EOFError:
            _die()

    def peek(self, seconds: float | None) -> Any:
        """Return the next command without consuming it, or `None` if none comes in `seconds`."""
        if not self._commands.waiting and self._has_more(seconds):
            self._commands.waiting.appendleft(self.next_command())
        return next(iter(self._commands.waiting), None)

    def _has_more(self, seconds: float | None) -> bool:
        return bool(wait([self._socket.fileno()], (), seconds))

    def is_interrupted(self) -> bool:
        """Return whether an `Interrupt` or `Exit` is among the commands that have arrived."""
        try:
            while self._has_more(0):
                self._commands.waiting += self._commands.read()
        except EOFError:
            _die()
        return any(isinstance(each, Interrupt | Exit) for each in self._commands.waiting)

    def send(self, message: object) -> None:
        """Send a message to the agent."""
        try:
            send_packet(self._socket, message)
        except ConnectionError:
            _die()

    def ask(self, question: object) -> Any:
        """Send a request and return the caller's reply, or `None` if the call is being stopped."""
        ours, theirs = socket.socketpair(type=PACKETS)
        with ours:
            with theirs:
                self.send(Request(question, File(theirs.fileno(), owner=theirs)))
            try:
                return Inbox(ours).next()
            except EOFError:
                return None

    def send_in_order(self, message: object) -> None:
        """Send a log record or a warning, which must reach the caller ahead of later prints."""
        self.send(message)
        self._records_in_flight = True

    def await_records(self) -> None:
        """Wait until the agent has passed on the log records that were sent.

        This is called before printing. Text goes by another pipe, and could overtake the records.
        """
        if self._records_in_flight:
            self._records_in_flight = False
            self.ask(None)


class Rank(NamedTuple):
    """This tuple holds the objects that the parts of a rank share."""

    setup: RankSetup
    connection: RankConnection
    unpacker: CallUnpacker


def _die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def tie_to_parent() -> None:
    """Lead a process group, which dies as a whole when the parent does."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in USER_SIGNALS:
        signal.signal(number, lambda *_: None)
    parent = multiprocessing.parent_process()
    if hasattr(fcntl, "F_SETSIG") and parent:  # Linux
        # The kernel sends the signal when the parent's end of this pipe closes. Unlike the
        # parent-death signal it reaches the rank's children, and unlike a thread it needs no GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


class _Stream(io.FileIO):
    """This output stream is unbuffered, so that a crash loses nothing."""

    def __init__(self, fd: int, connection: RankConnection) -> None:
        super().__init__(fd, "w", closefd=False)
        self._connection = connection

    def write(self, data: Any) -> int:
        self._connection.await_records()
        return super().write(data)


def redirect(attach: Attach, connection: RankConnection) -> None:
    """Point stdout, stderr and faulthandler at the files that the agent has sent."""
    os.dup(2)  # held open: the end of the agent's stderr tells the caller that no rank is left
    os.dup2(attach.stdout.fd, 1)
    os.dup2(attach.stderr.fd, 2)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        file = _Stream(fd, connection)
        encoding = "utf-8"  # for the caller to decode
        errors = "backslashreplace"
        if attach.setup.runs_script:  # whose bytes the command passes on as they are
            encoding = getattr(sys, name).encoding
            errors = getattr(sys, name).errors
        stream = io.TextIOWrapper(file, encoding, errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(attach.dump.fd)
    faulthandler.register(STACK_SIGNAL, attach.dump.fd, all_threads=False)


def take_environment(setup: RankSetup) -> None:
    """Apply the rank's environment variables, `sys.path`, thread count and visible GPUs."""
    unset = dict.fromkeys(os.environ) if setup.own_host else {}
    update_environment(EnvironmentUpdate({**unset, **setup.env}, setup.path, setup.threads))
    if setup.visible is not None:
        devices.show_only(setup.visible)


def update_environment(update: EnvironmentUpdate) -> None:
    """Apply the caller's changes to the environment variables, `sys.path` and thread count."""
    environment.update(update.env)
    installed = [entry for entry in sys.path if scripts.is_installed(entry)]
    sys.path[:] = dict.fromkeys(update.path + installed)
    for entry in set(sys.path) - set(installed):  # a warm agent may have found it missing
        sys.path_importer_cache.pop(entry, None)
    tempfile.tempdir = None
    if update.threads:
        torch.set_num_threads(update.threads)


@contextmanager
def without_torch_output() -> Iterator[None]:
    """Suppress routine output and warnings while the rank joins the process group."""
    with torch_output.dropped(1, 2), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the caller has already warned about placement
        warnings.filterwarnings("always", ".*CUDA can't start")  # only a rank learns of this
        yield


def flush() -> None:
    """Flush stdout and stderr, ignoring errors."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105, since `suppress` would take longer than the flush
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass
