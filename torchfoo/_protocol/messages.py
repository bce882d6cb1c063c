"""What the caller, the agents and the ranks say to each other. `__init__` shows the order.

Messages hold built-in values only. Users' objects travel packed, so an agent never loads one.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torchfoo._protocol.progress import Progress


class File:
    """An open file. A channel passes on its descriptor or, between hosts, its content.

    It is closed with its last reference, unless it is borrowed from an `owner`.
    """

    def __init__(self, fd: int, owner: object = None) -> None:
        self.fd, self._owner = fd, owner

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        if self._owner is None:
            close(self.fd)


class Parcel(NamedTuple):
    """A packed object, and the shared memory that it refers to. A small one needs no file."""

    content: File | bytes
    shared: tuple[File, ...] = ()


class PackedCall(NamedTuple):
    """A function with its arguments, and all of the caller's state that it may depend on."""

    parcel: Parcel
    spares: dict[str, tuple[bytes, str, bytes]]  # by script: definitions that it doesn't mention
    needs_spares: bool  # its code looks definitions up in a way that a rank can't notice
    imports: bytes
    settings: bytes
    random: dict[str, Any] | None  # None if the caller never seeded torch
    random_number: int  # while it stays the same, ranks keep their own random streams
    authkey: bytes | None  # for Manager proxies, on the caller's own host


class Heartbeat(NamedTuple):
    """Shows, in either direction, that a link between hosts is alive."""


# Caller to agent


class RankSetup(NamedTuple):
    """What one rank needs to know before its first call."""

    rank: int
    local_rank: int
    world_size: int
    backend: str
    force: bool
    timeout: float  # the caller enforces it
    torch_timeout: float  # later, as a backstop
    subgroups_too: bool  # the user chose the timeout
    grace_period: float
    threads: int | None
    env: dict[str, str]
    own_host: bool  # the caller's machine: `env` is the whole environment
    path: list[str]


class Start(NamedTuple):
    """Starts one host's ranks."""

    ranks: list[RankSetup]
    terminals: dict[str, tuple[int, int] | None]  # by stream: the caller's rows and columns
    torchrun: list[str] | None  # options for the torchrun that starts the ranks, if one does


class Submit(NamedTuple):
    """Has every rank run a call. Each answers with one `Outcome`."""

    call: PackedCall
    gather: bool  # every rank sends its value, not rank 0 alone


class Close(NamedTuple):
    """Lets idle ranks exit."""


class Stop(NamedTuple):
    """Signals the ranks, and kills those that outlast the grace period."""

    signal: int
    stacks: bool = False


class Forward(NamedTuple):
    """Signals the ranks, and no more."""

    signal: int


# Agent to caller


class Refused(NamedTuple):
    """The agent can't do what it was asked."""

    reason: str


class Output(NamedTuple):
    rank: int
    stream: str
    data: bytes


class Exited(NamedTuple):
    """A rank's process is gone. Under torchrun a second one brings the exit code."""

    rank: int
    code: int
    dump: str = ""  # what faulthandler wrote
    call_file: str = ""  # in the dump, frames from this file outwards are ours
    stderr: str = ""  # the agent's, where a rank writes until it has streams of its own


class Terminated(NamedTuple):
    """The agent itself got SIGTERM, and is stopping its ranks."""


class Done(NamedTuple):
    """All of the ranks' processes are gone."""


class Lost(NamedTuple):
    """Made by the caller when an agent's stream ends or falls silent."""

    rank: int
    code: int
    reason: str


# Agent to rank


class Attach(NamedTuple):
    """A rank's first message."""

    setup: RankSetup
    stdout: File
    stderr: File
    dump: File  # for faulthandler
    listener: File | None  # for rank 0: the socket on which the ranks meet


class Exit(NamedTuple):
    """A rank's last message."""

    after_failure: bool


# Rank to caller, by way of the agent


class Running(NamedTuple):
    """The function is about to be called."""

    rank: int


class Overstayed(NamedTuple):
    """The rank's exit was idle for `grace_period`, and is being cut short."""

    rank: int


class Record(NamedTuple):
    """A log record for the handlers that the caller has on one logger."""

    rank: int
    logger: str | None  # None for loguru's sinks
    fields: dict[str, Any]
    extras: dict[str, tuple[bytes, str]]  # each one's pickle and repr
    handled: list[tuple[str, str]]  # handlers of the rank's own that took it


class Returned(NamedTuple):
    rank: int
    progress: Progress
    value: Parcel | None
    random: dict[str, Any] | None


class Quit(NamedTuple):
    """The function called `sys.exit`."""

    rank: int
    progress: Progress
    code: int | str | None


class Raised(NamedTuple):
    rank: int
    progress: Progress
    stage: str  # "start", "call" or "result"
    summary: str
    traceback: str
    error: Parcel | None


Outcome = Returned | Quit | Raised
