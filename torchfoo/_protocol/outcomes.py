"""How a step of a call has ended in one rank."""

from typing import Any, NamedTuple

from torchfoo._protocol.messages import Parcel
from torchfoo._protocol.progress import Progress


class Effects(NamedTuple):
    """What the caller takes in, however the step has ended."""

    random: dict[str, Any] | None = None
    states: Parcel | None = None  # for `in_place`
    callbacks: tuple[tuple[str, int], ...] = ()  # the `on_caller` wrappers that the rank holds
    saw_sigint: bool = False


class Returned(NamedTuple):
    rank: int
    progress: Progress
    effects: Effects
    value: Parcel | None
    yielded: bool  # a generator is paused, and the value is what it yielded


class Quit(NamedTuple):
    """The function called `sys.exit`."""

    rank: int
    progress: Progress
    effects: Effects
    code: int | str | None


class Raised(NamedTuple):
    rank: int
    progress: Progress
    effects: Effects
    stage: str  # "start", "call" or "result"
    summary: str
    traceback: str
    error: Parcel | None


class Raising(NamedTuple):
    """Comes ahead of `Raised` on a GPU, where packing the rest may wait for a stuck collective."""

    raised: Raised


Outcome = Returned | Quit | Raised
