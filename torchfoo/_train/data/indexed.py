"""Read a map-style data set. A rank reads only the items of its own local batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from torchfoo._train import seeds
from torchfoo._train.collectives import host
from torchfoo._train.containers import is_plain_tensor
from torchfoo._train.data import same_data
from torchfoo._train.data.batches import ReadResult, Source
from torchfoo._train.data.orders import Epoch
from torchfoo._train.data.splits import Split
from torchfoo._train.data.workers import Reader, Workers

_ITEMS_COMPARED = 4
_REREADS = 30


class _BatchRequest(NamedTuple):
    """A request for this rank's part of one global batch."""

    step: tuple[int, ...]
    start: int
    stop: int
    parts: list[tuple[int, list[Any]]]  # each local batch's index, and its items' keys


class _SummaryRequest(NamedTuple):
    """A request for these items' summaries, all read under one seed."""

    keys: list[Any]


class _RereadRequest(NamedTuple):
    """A request to say whether each of these items keeps its summary when it is read again."""

    items: list[tuple[Any, same_data.Summary]]


class _Reply:
    """This wraps an answer. It isn't a tuple, which torch would search for tensors to pin."""

    def __init__(self, value: Any) -> None:
        self.value = value


class IndexedReader(Reader):
    """Reads items by their keys, in a worker or in the loader's own process."""

    def __getitem__(self, request: _BatchRequest | _SummaryRequest | _RereadRequest) -> Any:
        if type(request) is _SummaryRequest:
            return [], _Reply(list(map(self._summarize, request.keys)))
        if type(request) is _RereadRequest:
            return [], _Reply([self._is_deterministic(*each) for each in request.items])
        assert type(request) is _BatchRequest
        local_batches = []
        for index, keys in request.parts:
            batch = _rows_of(self.data, keys) if self.collate is default_collate else None
            if batch is None:
                seeds.seed_from((request.step, index, "read"))
                batch = self.collate(self._items(keys))
            local_batches.append(batch)
        return local_batches, request.start, request.stop

    def _items(self, keys: list[Any]) -> Any:
        if getattr(self.data, "__getitems__", None):
            return self.data.__getitems__(keys)
        return [self.data[key] for key in keys]

    def _summarize(self, key: Any) -> same_data.Summary:
        seeds.seed_from("the same in every rank")
        return same_data.summarize(self._items([key]))

    def _is_deterministic(self, key: Any, summary: same_data.Summary) -> bool:
        more = (self._summarize(key) for _ in range(_REREADS))
        return all(same_data.are_close(summary, each) for each in more)


def _rows_of(data: Any, keys: list[Any]) -> Any:
    """Return the collated items of a data set of tensors, by one index into each, or `None`."""
    if type(data) is Subset and type(data.dataset) in (Subset, TensorDataset):
        return _rows_of(data.dataset, [data.indices[key] for key in keys])
    tensors = data.tensors if type(data) is TensorDataset else (data,)
    if not (all(map(is_plain_tensor, tensors)) and keys and type(keys[0]) is int):
        return None
    rows = torch.from_numpy(numpy.array(keys))
    batch = [each[rows].contiguous() for each in tensors]
    return batch if type(data) is TensorDataset else batch[0]


class IndexedSource(Source):
    """Reads one epoch. With a `extra_worker`, it first checks that the ranks' data agree."""

    def __init__(
        self,
        workers: Workers,
        epoch: Epoch,
        split: Split,
        key: tuple[int, int],
        extra_worker: Callable[[], Workers] | None,
    ) -> None:
        self._length = len(epoch.stops)
        self._extra_worker = extra_worker
        self._compared: list[Any] = []
        if extra_worker and self._length:
            count = len(epoch.keys) - epoch.position
            positions = {
                epoch.position + count * n // _ITEMS_COMPARED for n in range(_ITEMS_COMPARED)
            }
            self._compared = [
                epoch.keys_at(position, position + 1)[0] for position in sorted(positions)
            ]
        seed = seeds.mixed(*key, epoch.position, split.rank + 1)
        self._answers = workers.read(_requests(epoch, split, key, self._compared), seed)
        if self._length:
            self._end = min(epoch.stops[-1], len(epoch.keys))
        else:
            self._end = epoch.position

    def __len__(self) -> int:
        return self._length

    def is_at_end(self, position: int) -> bool:
        return self._length > 0 and position >= self._end

    def next(self) -> ReadResult | None:
        if self._compared:
            keys = self._compared
            self._compared = []
            self._check_data(keys, next(self._answers)[1].value)
        answer = next(self._answers, None)
        if answer is None:
            return None
        local_batches, start, stop = answer
        return ReadResult(local_batches, stop - start, start)

    def _check_data(self, keys: list[Any], own: list[same_data.Summary]) -> None:
        by_rank = host.gather(own)
        differing = [
            (key, own[index])
            for index, key in enumerate(keys)
            if not all(same_data.are_close(by_rank[0][index], each[index]) for each in by_rank)
        ]
        if not differing:
            return
        # The data set may have a generator of its own. Then the item also differs from itself.
        assert self._extra_worker
        ((_, note),) = self._extra_worker().read([_RereadRequest(differing)], seed=0)
        for (key, _), are_deterministic in zip(
            differing, zip(*host.gather(note.value), strict=True), strict=True
        ):
            if all(are_deterministic):
                raise ValueError(same_data.DIFFERS.format(f"item {key!r}"))


def _requests(
    epoch: Epoch, split: Split, key: tuple[int, int], compared: list[Any]
) -> Iterator[_BatchRequest | _SummaryRequest]:
    if compared:
        yield _SummaryRequest(compared)
    known_size = 0
    to_read = []
    for start, stop in epoch.spans():
        if stop - start != known_size:  # with a batch_size, only the last differs
            known_size = stop - start
            to_read = split.parts_to_read(known_size)
        parts = [
            (index, epoch.keys_at(start + positions.start, start + positions.stop))
            for index, positions in to_read
        ]
        yield _BatchRequest((*key, start), start, stop, parts)
