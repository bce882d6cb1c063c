"""Turn what a rank has read into as many local batches as every other rank has, with weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torchfoo._train.collectives import host
from torchfoo._train.data.splits import Split, Weights, weigh


class ReadResult(NamedTuple):
    """What this rank has read for one global batch.

    Attributes:
        local_batches: The collated local batches.
        size: The number of items in the global batch, or for a presplit stream in this rank.
        start: The batch's position in the epoch. It is `None` for a presplit stream.
        own_sizes: The sizes of a presplit stream's local batches.
        progress: What the other ranks need to know of a presplit stream's progress.
    """

    local_batches: list[Any]
    size: int
    start: int | None
    own_sizes: list[int] | None = None
    progress: Any = None


class Source:
    """Reads one epoch of a data set.

    Attributes:
        progress: For a stream, where its readers are after the last `ReadResult`.
    """

    progress: list[Any] | None = None

    def next(self) -> ReadResult | None:
        """Read the next batch, or return `None` at the end. A presplit stream never ends."""
        raise NotImplementedError

    def note_progress(self, by_rank: list[Any]) -> None:
        """Take note of each rank's `ReadResult.progress`."""

    def progress_after_epoch(self) -> list[Any] | None:
        """Return where a stream's readers begin the next epoch, if that has to be saved."""
        return None

    def is_at_end(self, position: int) -> bool:
        """Return whether the epoch is known to end at this position, without reading on."""
        return False

    def __len__(self) -> int:
        raise TypeError("an iteration over a stream has no length")


class Batch(NamedTuple):
    """This rank's part of one global batch, whose items are from `start` to `stop` in the epoch."""

    start: int
    stop: int
    local_batches: list[Any]  # one for each forward pass
    weights: Weights


class Batches:
    """Gives an epoch's batches, and skips any whose count is 0."""

    def __init__(
        self, source: Source, split: Split, count: Callable[[Any], Any] | None, position: int
    ) -> None:
        self.source = source
        self._split = split
        self._count = count
        self._position = position

    def next(self) -> Batch | None:
        """Return the next batch, or `None` at the end of the epoch."""
        while read := self.source.next():
            if read.start is not None and self._count is None:
                return self._weigh_by_sizes(read, read.start)
            own = self._counts_of(read), read.size, read.progress
            counts, sizes, progress = zip(*host.gather(own), strict=True)
            start, size = read.start, read.size
            if start is None:  # a presplit stream
                start, size = self._position, sum(sizes)
                self.source.note_progress(list(progress))
            if size == 0:  # every rank's stream has ended
                return None
            self._position = start + size
            weights = weigh(list(counts), self._split)
            if weights is None:
                continue
            borrowed = self._batch_from_other_rank(read.local_batches, weights)
            return Batch(start, start + size, _fill(read.local_batches, weights, borrowed), weights)
        return None

    def _weigh_by_sizes(self, read: ReadResult, start: int) -> Batch:
        weights = _weights_by_size(self._split, read.size)
        local_batches = read.local_batches
        if len(local_batches) < len(weights.own):
            local_batches = _fill(local_batches, weights, local_batches[0])
        return Batch(start, start + read.size, local_batches, weights)

    def _counts_of(self, read: ReadResult) -> list[Any]:
        has_own = read.start is None or self._split.parts_of(self._split.rank, read.size)
        if self._count and has_own:
            return [_checked_count(self._count(each)) for each in read.local_batches]
        return read.own_sizes or []

    def _batch_from_other_rank(self, own: list[Any], weights: Weights) -> Any:
        """Return another rank's local batch, if some rank has none of its own to repeat."""
        if not weights.has_empty_rank:
            return None
        index, owner = weights.first
        return host.gather(own[index] if owner == self._split.rank else None)[owner]


@functools.lru_cache(maxsize=1024)
def _weights_by_size(split: Split, size: int) -> Weights:
    weights = weigh(split.sizes_by_rank(size), split)
    assert weights
    return weights


def _checked_count(count: Any) -> float:
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"make_loader's count must give one number, not {count!r}") from None
    if not 0 <= number < float("inf"):
        raise ValueError(f"make_loader's count must give a number of at least 0, not {number}")
    return number


def _fill(own: list[Any], weights: Weights, borrowed: Any) -> list[Any]:
    """Return a local batch for each pass. One that counts 0 would give NaN, so it is replaced."""
    counting = [batch for batch, weight in zip(own, weights.own, strict=False) if weight]
    original = counting[0] if counting else borrowed
    # These are copies, since the user may change a batch, as by popping its labels.
    return [
        own[index] if weight else copy.deepcopy(original)
        for index, weight in enumerate(weights.own)
    ]
