"""These types describe how far a rank has come, and what it waits for."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MADE = "made"  # the counter that is 1 in every rank that has made a group
SPLITS = "groups begun"  # the default group's count of `new_group` calls, where all ranks take part
ON_GPU = "gpu"  # the tag of every send and receive under nccl
AVERAGING_TAG = 61  # the tag of the messages in which ranks agree on the gradients to average


def message_counter(direction: str, peer: int | str, tag: int | str) -> str:
    """Return the name under which a rank counts its sends "to", or its receives "from", a peer."""
    return f"{direction} {peer} {tag}"


class Wait(NamedTuple):
    """An unfinished operation needs each of `peers` to bring a counter up to `count`."""

    peers: Sequence[int]
    group: str
    counter: str
    count: int  # type: ignore[assignment]
    timeout: float  # torch's limit for it
    seconds: float = 0.0
    pooled: bool = False  # a receive from any source: the peers must reach `count` together
    awaited: bool = True  # False: it was left running, and holds nothing up yet

    @property
    def is_for_averaging(self) -> bool:
        """Return whether the wait is in a backward pass or optimizer step of a `make_ddp` model."""
        return self.counter.endswith(f" {AVERAGING_TAG}") and self.group != "0"

    @property
    def is_on_gpu(self) -> bool:
        """Return whether the wait is for an nccl operation."""
        return "nccl" in self.counter or self.counter.endswith(ON_GPU)


class Collective(NamedTuple):
    """All ranks' collectives in one `slot` must have the same `signature`."""

    slot: tuple[str, str, int]  # the group, the backend, and its number in their sequence
    signature: tuple[object, ...]
    text: str  # the description that error messages show
    is_done: bool  # nccl may finish one rank's part of a mismatch


class StepEnd(enum.Enum):
    """A step ends when the function returns or yields."""

    RETURNED = "returned"
    YIELDED = "yielded"


@dataclass
class Progress:
    """A rank reports its operation counts and its current waits in this snapshot."""

    rank: int
    # By group: the collectives entered (under the backend's name), sends and receives (by peer).
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    waits: tuple[Wait, ...] = ()
    blocked: bool = False  # it has waits, and its main thread has stood still for a second
    idle: bool = False  # it has done no work for `grace_period`
    finished: bool = False  # its function has ended, and has left no thread that might communicate
    awaits_gpu: StepEnd | None = None  # as `finished` for this step, but its GPU still has work
    taken_at: float = field(default=0.0, compare=False)  # by the rank's own clock
    is_stuck_on_gpu: bool = False  # it is `blocked`, and an nccl collective seems unfinished
    collectives: tuple[Collective, ...] = ()  # recent ones; nccl's only if it has been asked
    line: str = ""  # the line of the user's code at which it is blocked
    is_in_operation: bool = False  # it is `blocked`, with its main thread in a distributed call

    def counts_only(self) -> "Progress":
        """Return a copy that has only the rank, the counts and the timestamp."""
        return Progress(self.rank, self.counts, taken_at=self.taken_at)
