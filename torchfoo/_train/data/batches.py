"""One iteration of a loader: from what has been read, to the pieces that the user gets."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torchfoo._train.collectives import host
from torchfoo._train.data.cuts import Cut, Weights, weigh


class Read(NamedTuple):
    """What this rank has read for one batch."""

    pieces: list[Any]
    size: int  # the items of the whole batch, or from a presplit stream this rank's
    start: int | None  # the batch's position in the epoch. For a presplit stream it isn't known.
    progress: Any = None  # in a stream
    own_sizes: list[int] | None = None  # of a presplit stream's pieces


class Source:
    def next(self) -> Read | None:
        """`None` at the end. A presplit stream that has run dry gives no pieces instead."""
        raise NotImplementedError

    def is_at_end(self, position: int) -> bool:
        """If that is known without reading on."""
        return False

    def __len__(self) -> int:
        raise TypeError("an iteration over a stream has no length")


class Batch(NamedTuple):
    """This rank's part of one step."""

    start: int
    stop: int
    progress: list[Any] | None  # in a stream: each rank's if it is presplit, or else the one
    pieces: list[Any]  # for each pass
    weights: Weights


class _Report(NamedTuple):
    """What a rank tells the others of a batch, where they can't work it out."""

    counts: list[float]
    size: int
    progress: Any


class Batches:
    """Gives the batches that count for something, each with as many passes in every rank."""

    def __init__(
        self, source: Source, cut: Cut, count: Callable[[Any], Any] | None, position: int
    ) -> None:
        self.source = source
        self._cut = cut
        self._count = count
        self._position = position

    def next(self) -> Batch | None:
        while read := self.source.next():
            if read.start is not None and self._count is None:
                return self._by_sizes(read, read.start)
            reports = self._exchange(read)
            if read.start is None:  # a presplit stream
                start = self._position
                size = sum(each.size for each in reports)
                progress: list[Any] | None = [each.progress for each in reports]
            else:
                start = read.start
                size = read.size
                progress = _one(read)
            if size == 0:  # every rank has run dry
                return None
            self._position = start + size
            weights = weigh([each.counts for each in reports], self._cut.rank)
            if weights is None:
                continue
            passes = _fill(read.pieces, weights, self._borrow(read.pieces, weights))
            return Batch(start, start + size, progress, passes, weights)
        return None

    def _by_sizes(self, read: Read, start: int) -> Batch:
        weights = _weights_by_size(self._cut, read.size)
        passes = read.pieces
        if len(passes) < len(weights.own):
            passes = _fill(read.pieces, weights, read.pieces[0])
        return Batch(start, start + read.size, _one(read), passes, weights)

    def _exchange(self, read: Read) -> list[_Report]:
        is_presplit = read.start is None
        counts: list[Any] = read.own_sizes or []
        has_own = is_presplit or self._cut.pieces_of(self._cut.rank, read.size)
        if self._count and has_own:
            counts = [_checked_count(self._count(piece)) for piece in read.pieces]
        progress = read.progress if is_presplit else None
        return host.gather(_Report(counts, read.size, progress))

    def _borrow(self, own: list[Any], weights: Weights) -> Any:
        """For the ranks that have no piece to repeat."""
        if not weights.is_a_rank_without:
            return None
        index, owner = weights.first
        return host.gather(own[index] if owner == self._cut.rank else None)[owner]


def _one(read: Read) -> list[Any] | None:
    if read.progress is None:
        return None
    return [read.progress]


@functools.lru_cache(maxsize=1024)
def _weights_by_size(cut: Cut, size: int) -> Weights:
    weights = weigh(cut.sizes_by_rank(size), cut.rank)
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


def _fill(own: list[Any], weights: Weights, spare: Any) -> list[Any]:
    """A piece for each pass. One that counts 0 would give NaN at any weight, so it is replaced."""
    counting = [piece for piece, weight in zip(own, weights.own, strict=False) if weight]
    original = counting[0] if counting else spare
    # These are copies, since the user may change a piece, as by popping its labels.
    return [
        own[index] if weight else copy.deepcopy(original)
        for index, weight in enumerate(weights.own)
    ]
