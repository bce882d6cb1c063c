"""A rank's line to its agent."""

import os
import signal
import socket
from typing import Any, NamedTuple, NoReturn

from torchfoo._packing.calls import CallOpener
from torchfoo._protocol.channel import PACKETS, send_packet, wait
from torchfoo._protocol.files import File
from torchfoo._protocol.frames import Inbox
from torchfoo._protocol.messages import RankSetup, Record
from torchfoo._protocol.requests import Request


class RankConnection:
    """Sends a rank's messages and requests, and receives its commands.

    - `send` and `ask` hold no lock, and each message is one write. So they work from any thread,
      from a fork such as a DataLoader worker, from a signal handler and from a finalizer.
    - Once `send` has returned, the message arrives even if this process crashes.
    - Each request has a socket of its own, so a reply can't reach another asker, and an
      interrupted request leaves nothing behind.
    - Only the main thread calls `next_command`, and only between calls.
    - If the agent is gone, the rank and its children are killed.
    """

    def __init__(self, line: socket.socket) -> None:
        line.set_inheritable(False)
        self._socket, self._commands = line, Inbox(line)
        self._records_in_flight = False

    def next_command(self) -> Any:
        try:
            return self._commands.next()
        except EOFError:
            _die()

    def is_interrupted(self) -> bool:
        """Only `Interrupt` or `Exit` can follow a call that has no outcome yet."""
        return bool(self._commands.waiting or wait([self._socket.fileno()], [], 0))

    def send(self, message: object) -> None:
        try:
            send_packet(self._socket, message)
        except ConnectionError:
            _die()

    def ask(self, question: object) -> Any:
        """The caller's reply, or `None` if the call is being stopped."""
        ours, theirs = socket.socketpair(type=PACKETS)
        with ours:
            with theirs:
                self.send(Request(question, File(theirs.fileno(), owner=theirs)))
            try:
                return Inbox(ours).next()
            except EOFError:
                return None

    def send_record(self, record: Record) -> None:
        self.send(record)
        self._records_in_flight = True

    def await_records(self) -> None:
        """Called before printing. Text goes by another pipe, and could overtake log records."""
        if self._records_in_flight:
            self._records_in_flight = False
            self.ask(None)


class Rank(NamedTuple):
    """What the parts of a rank share."""

    setup: RankSetup
    connection: RankConnection
    opener: CallOpener


def _die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
