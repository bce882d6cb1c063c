"""Reading a stream. Every rank reads all of it and collates its own pieces, unless it is presplit.

As in torch, each worker has an iterator of its own, and the batches come from the workers in turn.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchfoo._system.private import libraries
from torchfoo._train import seeds
from torchfoo._train.collectives import host
from torchfoo._train.data import same_data
from torchfoo._train.data.batches import Read, Source
from torchfoo._train.data.cuts import Cut
from torchfoo._train.data.workers import Reader, Workers

# Where one rank is in its stream, in plain values for a checkpoint: "next" is the worker whose turn
# it is, and "workers" has a `Place` for each.
Progress = dict[str, Any]
# The "items" that the worker has given, the stream's own "state" or `None`, and whether its
# iterator has "ended". The state of one that has may already be that of the next epoch.
Place = dict[str, Any]


def fresh_progress(workers: int, state: Any = None) -> Progress:
    place = {"items": 0, "state": state, "ended": False}
    return {"next": 0, "workers": [place] * max(workers, 1)}


def state_of(stream: Any) -> Any:
    """`None` if a resume has to read past what has been given."""
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return None
    if libraries.has_shuffle_buffer(stream):
        return None
    return copy.deepcopy(stream.state_dict())


def set_epoch(stream: Any, epoch: int) -> None:
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)


class Plan(NamedTuple):
    """Of one iteration."""

    seed: int
    epoch: int
    cut: Cut
    batch_size: int
    drop_last: bool
    presplit: bool

    def items_to_read(self) -> int:
        if not self.presplit:
            return self.batch_size
        return sum(len(places) for _, places in self.cut.pieces_of(self.cut.rank, self.batch_size))

    def pieces_among(self, size: int) -> list[tuple[int, range]]:
        """Of the items that have been read."""
        if not self.presplit:
            return self.cut.pieces_to_read(size)
        return Cut(0, 1, self.cut.micro_batch_size).pieces_of(0, size)


class _Request(NamedTuple):
    plan: Plan
    worker: int
    start: Place | None  # in a worker's first request of an iteration
    summarizes: bool


class _Note:
    """Of a batch that has been read."""

    def __init__(self, worker: int, size: int, place: Place | None, summaries: Any) -> None:
        self.worker = worker
        self.size = size
        self.place = place  # `None` once this worker's iterator has ended
        self.summaries = summaries


class StreamReader(Reader):
    _items: Iterator[Any]
    _count: int  # of the items that this worker has given in this epoch

    def __getitem__(self, request: _Request | None) -> Any:
        if request is None:  # it only passes the turn on
            return [], None
        plan, worker, start, summarizes = request
        key = plan.seed, plan.epoch, worker, plan.cut.rank if plan.presplit else None
        if start is not None:
            self._begin(plan, key, start)
        batch_key = *key, self._count
        items = self._take(key, plan.items_to_read())
        if not items or (plan.drop_last and len(items) < plan.items_to_read()):
            return [], _Note(worker, 0, None, None)
        summaries = None
        if summarizes:
            summaries = same_data.summarize_batch(items)
        has_ended = len(items) < plan.items_to_read()
        place = {"items": self._count, "state": state_of(self.data), "ended": has_ended}
        pieces = []
        for index, places in plan.pieces_among(len(items)):
            seeds.seed_from((batch_key, index, "collate"))
            pieces.append(self.collate(items[places.start : places.stop]))
        return pieces, _Note(worker, len(items), place, summaries)

    def _begin(self, plan: Plan, key: tuple[Any, ...], start: Place) -> None:
        set_epoch(self.data, plan.epoch)
        if start["state"] is not None:
            self.data.load_state_dict(copy.deepcopy(start["state"]))
        seeds.seed_from((key, "begin"))
        self._items = iter(() if start["ended"] else self.data)
        is_in_place = start["ended"] or start["state"] is not None
        self._count = start["items"] if is_in_place else 0
        while self._count < start["items"]:  # with the same seeds as when they were given
            if not self._take(key, min(plan.items_to_read(), start["items"] - self._count)):
                raise ValueError(
                    f"the stream has ended after {self._count} items, but the loaded state is at "
                    f"{start['items']}. To start the epoch afresh, load it with a position of 0"
                )

    def _take(self, key: tuple[Any, ...], count: int) -> list[Any]:
        seeds.seed_from((key, self._count, "read"))
        items = list(itertools.islice(self._items, count))
        self._count += len(items)
        if len(items) < count:  # some iterators would start again
            self._items = iter(())
        return items


class StreamSource(Source):
    def __init__(
        self, workers: Workers, plan: Plan, progress: Progress, position: int, checks_data: bool
    ) -> None:
        self._plan = plan
        self._progress = progress
        self._position = position
        self._checks_data = checks_data
        self._ended: set[int] = set()  # workers
        seed = seeds.mixed(plan.seed, plan.epoch, plan.cut.rank if plan.presplit else 0)
        self._answers = workers.read(_requests(plan, progress, checks_data), seed)

    def next(self) -> Read | None:
        pieces, note = self._next_batch()
        if self._checks_data:
            self._checks_data = False
            if same_data.do_batches_differ(host.gather(note.summaries if note else None)):
                raise ValueError(same_data.STREAM_DIFFERS)
        if note is None and not self._plan.presplit:
            return None
        size = note.size if note else 0
        if not self._plan.presplit:
            self._position += size
            return Read(pieces, size, self._position - size, self._progress)
        sizes = [len(places) for _, places in self._plan.pieces_among(size)]
        return Read(pieces, size, None, self._progress, sizes)

    def _next_batch(self) -> tuple[list[Any], _Note | None]:
        count = len(self._progress["workers"])
        while len(self._ended) < count:
            pieces, note = next(self._answers)
            if note is None:
                continue
            if note.place is None:
                self._ended.add(note.worker)
                continue
            places = list(self._progress["workers"])
            places[note.worker] = note.place
            self._progress = {"next": (note.worker + 1) % count, "workers": places}
            return pieces, note
        self._answers = iter(())  # which ends the workers
        return [], None


def _requests(plan: Plan, progress: Progress, summarizes: bool) -> Iterator[_Request | None]:
    places = progress["workers"]
    yield from [None] * progress["next"]
    for number in itertools.count():
        worker = (progress["next"] + number) % len(places)
        is_first = number < len(places)
        yield _Request(plan, worker, places[worker] if is_first else None, summarizes and is_first)
