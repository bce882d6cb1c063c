"""Read a stream. Every rank reads all of it and collates its own items, unless it is presplit.

As in torch, each worker has an iterator of its own, and the batches come from the workers in turn.

A stream's own state may be large, as with a shuffle buffer, so it isn't copied at every step. Where
the loader's process reads it, the state is taken when a checkpoint asks for it. Workers and
presplit streams take a snapshot now and then, and a resume reads past the items given since.
"""

import copy
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from torchfoo._system.private import libraries
from torchfoo._train import seeds
from torchfoo._train.collectives import host
from torchfoo._train.data import same_data
from torchfoo._train.data.batches import ReadResult, Source
from torchfoo._train.data.splits import Split
from torchfoo._train.data.workers import Reader, Workers

# Checkpoints hold these two kinds of dict, so their keys must stay.
# Where one rank is in its stream: "next" is the worker whose turn it is, and "workers" has a
# `WorkerProgress` for each.
Progress = dict[str, Any]
# Where one worker is: the number of "items" that it has given in this epoch, whether its iterator
# has "ended", the stream's own "state" or `None`, and the number of items given "since" that state.
WorkerProgress = dict[str, Any]

_SNAPSHOT_TIME_FRACTION = 0.02  # of a reader's time, which copying the stream's state may take


def fresh_progress(states: list[Any]) -> Progress:
    """Return the progress at the start of an epoch, with one state or `None` for each worker."""
    return {"next": 0, "workers": [{"items": 0, "state": each, "ended": False} for each in states]}


def is_fresh(progress: Progress) -> bool:
    """Return whether this progress is from the start of an epoch."""
    return not any(
        worker_progress["items"] or worker_progress["ended"]
        for worker_progress in progress["workers"]
    )


def with_live_state(progress: Progress, stream: Any) -> Progress:
    """Fill in the state of a stream that this process reads, which is where the progress says."""
    (worker_progress, *_) = progress["workers"]
    if not worker_progress.get("is_live"):
        return progress
    worker_progress = {
        "items": worker_progress["items"],
        "ended": worker_progress["ended"],
        "state": state_of(stream),
    }
    return {**progress, "workers": [worker_progress]}


def state_of(stream: Any) -> Any:
    """Return a copy of the stream's own state, or `None` if it has none to resume from."""
    return copy.deepcopy(stream.state_dict()) if _has_state(stream) else None


def _has_state(stream: Any) -> bool:
    has_methods = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return has_methods and not libraries.has_shuffle_buffer(stream)


def set_epoch(stream: Any, epoch: int) -> None:
    """Call the stream's `set_epoch`, if it has one."""
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)


class Plan(NamedTuple):
    """The settings of one iteration over a stream."""

    seed: int
    epoch: int
    split: Split
    batch_size: int
    drop_last: bool
    presplit: bool

    def items_to_read(self) -> int:
        """Return how many items this rank reads for a full batch."""
        if not self.presplit:
            return self.batch_size
        parts = self.split.parts_of(self.split.rank, self.batch_size)
        return sum(len(positions) for _, positions in parts)

    def parts_among(self, size: int) -> list[tuple[int, range]]:
        """Return this rank's local batches among the `size` items that it has read."""
        if not self.presplit:
            return self.split.parts_to_read(size)
        return Split(0, 1, self.split.micro_batch_size).parts_of(0, size)


class _Request(NamedTuple):
    """Asks a worker for its next batch. Its first request of an iteration has a `start`."""

    plan: Plan
    worker: int
    start: WorkerProgress | None
    summarizes: bool


class _BatchInfo:
    """Describes a batch that has been read. It isn't a tuple, which torch would search.

    Attributes:
        size: The number of items. It is 0 once the worker's iterator has ended.
        changes: The changed entries of the `WorkerProgress`. After the end it is just
            the "state" with which the worker would begin its next epoch.
        summaries: Summaries of the items, if the ranks are to compare them.
    """

    def __init__(
        self, worker: int, size: int, changes: WorkerProgress, summaries: Any = None
    ) -> None:
        self.worker = worker
        self.size = size
        self.changes = changes
        self.summaries = summaries


class StreamReader(Reader):
    """Reads batches from a stream, in a worker or in the loader's own process."""

    _items: Iterator[Any]
    _count: int  # of the items that this worker has given in this epoch
    _count_at_snapshot: int
    _next_snapshot = 0.0  # by the clock
    _has_reported_end: bool

    def __getitem__(self, request: _Request | None) -> Any:
        if request is None:  # it only skips this worker's turn
            return [], None
        plan, worker, start, summarizes = request
        key = plan.seed, plan.epoch, worker, plan.split.rank if plan.presplit else None
        if start is not None:
            self._begin(plan, key, start)
        is_live = not plan.presplit and get_worker_info() is None
        batch_key = *key, self._count
        items = self._take(key, plan.items_to_read())
        if not items or (plan.drop_last and len(items) < plan.items_to_read()):
            needs_state = not (is_live or self._has_reported_end)
            self._has_reported_end = True
            return [], _BatchInfo(worker, 0, {"state": state_of(self.data)} if needs_state else {})
        summaries = same_data.summarize_batch(items) if summarizes else None
        changes = {"items": self._count, "ended": len(items) < plan.items_to_read()}
        changes |= {"is_live": True} if is_live else self._snapshot(force=bool(changes["ended"]))
        local_batches = []
        for index, positions in plan.parts_among(len(items)):
            seeds.seed_from((batch_key, index, "collate"))
            local_batches.append(self.collate(items[positions.start : positions.stop]))
        return local_batches, _BatchInfo(worker, len(items), changes, summaries)

    def _snapshot(self, force: bool) -> WorkerProgress:
        """Return the stream's state if it is time to copy it again, or else that state's age."""
        now = time.monotonic()
        if now < self._next_snapshot and not force:
            return {"since": self._count - self._count_at_snapshot}
        state = state_of(self.data)
        self._next_snapshot = now + (time.monotonic() - now) / _SNAPSHOT_TIME_FRACTION
        self._count_at_snapshot = self._count
        return {"state": state, "since": 0}

    def _begin(self, plan: Plan, key: tuple[Any, ...], start: WorkerProgress) -> None:
        set_epoch(self.data, plan.epoch)
        has_state = start["state"] is not None
        if has_state:
            self.data.load_state_dict(copy.deepcopy(start["state"]))
        seeds.seed_from((key, "begin"))
        self._items = iter(() if start["ended"] else self.data)
        if _has_state(self.data) and not (start["items"] or start["ended"]):
            self._items = _restart_if_empty(self._items, self.data)
        self._count = start["items"] - start.get("since", 0) if has_state or start["ended"] else 0
        self._next_snapshot = 0.0
        self._has_reported_end = False
        while self._count < start["items"]:  # with the same seeds as when they were given
            if not self._take(key, min(plan.items_to_read(), start["items"] - self._count)):
                raise ValueError(
                    f"the stream has ended after {self._count} items, but the loaded state is at "
                    f"{start['items']}. To restart the epoch, load it with a position of 0"
                )

    def _take(self, key: tuple[Any, ...], count: int) -> list[Any]:
        seeds.seed_from((key, self._count, "read"))
        items = list(itertools.islice(self._items, count))
        self._count += len(items)
        if len(items) < count:  # some iterators would start again
            self._items = iter(())
        return items


def _restart_if_empty(items: Iterator[Any], stream: Any) -> Iterator[Any]:
    """Yield the items, or if there are none, those of a new iteration.

    Given the state from the end of an epoch, some streams begin the next. Others first finish that
    one, with no items.
    """
    first = list(itertools.islice(items, 1))
    yield from itertools.chain(first, items) if first else stream


class StreamSource(Source):
    """Reads one epoch of a stream, from `progress` on. That has an entry for each stream.

    Unless it `is_loaded`, the readers are there already, and needn't load its states.
    """

    progress: list[Progress]

    def __init__(
        self,
        workers: Workers,
        plan: Plan,
        progress: list[Progress],
        position: int,
        is_loaded: bool,
        checks: bool,
    ) -> None:
        self._plan = plan
        self.progress = list(progress)
        self._position = position
        self._checks_data = checks
        self._keeps_state = workers.are_persistent
        own = progress[plan.split.rank if plan.presplit else 0]
        self._worker_count = len(own["workers"])
        own = own if is_loaded else fresh_progress([None] * self._worker_count)
        self._ended: set[int] = set()  # this rank's workers
        self._states_at_end = [[None] * self._worker_count for _ in progress]
        seed = seeds.mixed(plan.seed, plan.epoch, plan.split.rank if plan.presplit else 0)
        self._answers = workers.read(_requests(plan, own, checks), seed)

    def next(self) -> ReadResult | None:
        local_batches, infos = self._next_batch()
        size = infos[-1].size if infos else 0
        if self._checks_data:
            self._checks_data = False
            if same_data.do_batches_differ(host.gather(infos[-1].summaries if size else None)):
                raise ValueError(same_data.STREAM_DIFFERS)
        if self._plan.presplit:
            sizes = [len(positions) for _, positions in self._plan.parts_among(size)]
            return ReadResult(local_batches, size, None, sizes, infos)
        self.note_progress([infos])
        self._position += size
        return ReadResult(local_batches, size, self._position - size) if size else None

    def _next_batch(self) -> tuple[list[Any], list[_BatchInfo]]:
        """Return the next local batches, and the `_BatchInfo` of each answer up to theirs."""
        infos = []
        while len(self._ended) < self._worker_count:
            local_batches, info = next(self._answers)
            if info is None or info.worker in self._ended:
                continue
            infos.append(info)
            if info.size:
                return local_batches, infos
            self._ended.add(info.worker)
        self._answers = iter(())  # which ends the workers
        return [], infos

    def note_progress(self, by_rank: list[list[_BatchInfo]]) -> None:
        self.progress = list(self.progress)
        for rank, infos in enumerate(by_rank):
            for info in infos:
                if not info.size:
                    self._states_at_end[rank][info.worker] = info.changes.get("state")
                    continue
                by_worker = list(self.progress[rank]["workers"])
                by_worker[info.worker] = by_worker[info.worker] | info.changes
                self.progress[rank] = {
                    "next": (info.worker + 1) % len(by_worker),
                    "workers": by_worker,
                }

    def progress_after_epoch(self) -> list[Progress] | None:
        has_states = any(each is not None for states in self._states_at_end for each in states)
        if not (has_states and self._keeps_state):
            return None
        return list(map(fresh_progress, self._states_at_end))


def _requests(plan: Plan, progress: Progress, summarizes: bool) -> Iterator[_Request | None]:
    by_worker = progress["workers"]
    yield from [None] * progress["next"]
    for number in itertools.count():
        worker = (progress["next"] + number) % len(by_worker)
        is_first = number < len(by_worker)
        yield _Request(
            plan, worker, by_worker[worker] if is_first else None, summarizes and is_first
        )
