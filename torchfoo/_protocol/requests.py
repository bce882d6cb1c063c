"""What a rank can ask of the caller in the middle of a call."""

from typing import Any, NamedTuple

from torchfoo._protocol.files import File
from torchfoo._protocol.messages import Parcel


class Request(NamedTuple):
    """The only message that a rank waits on. The agent swaps its socket for a number."""

    question: Any  # None: the agent itself replies, once it has passed earlier messages on
    reply_to: File | int


class Reply(NamedTuple):
    """Answers the `Request` with this number."""

    number: int
    value: Any


class Prompt(NamedTuple):
    """Asks for a line of the caller's input, and keeps the turn until `Resumed`."""

    rank: int
    text: str


class Resumed(NamedTuple):
    rank: int
    stepping: bool


class Compare(NamedTuple):
    """Asks the caller's pytest to explain a failed comparison."""

    operands: Parcel


class Callback(NamedTuple):
    """Asks the caller to run an `on_caller` function."""

    token: tuple[str, int]
    arguments: Parcel


class Display(NamedTuple):
    """Asks the caller's notebook to call a function of `IPython.display`."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
