"""What the caller and an agent say before there are ranks."""

from typing import NamedTuple

VERSION = "0.2.0"

# An agent prints this line, and from there on its stream carries frames.
GREETING = b"torchfoo-agent "


class Prepare(NamedTuple):
    """Engages an agent. The answer is `Hello`."""

    preload: tuple[str, ...] | None  # None: spawn the ranks
    env: dict[str, str]  # the caller's variables for this host
    silence: float  # seconds without a word after which a link between hosts is dead
    idle: float  # seconds for which a warm agent waits for the next call


class Hello(NamedTuple):
    gpus: int
    cores: int
    torch: str
    caller_address: str | None  # where the ssh connection came from
    warning: str | None
    stale: bool = False  # a preloaded module was edited: start another agent


class Listen(NamedTuple):
    """Has the first host bind the ranks' meeting point. The answer is `Listening`."""

    address: str | None
    port: int
    one_host: bool
    insist: bool  # False: fall back to loopback if the address is another machine's


class Listening(NamedTuple):
    address: str
    port: int
