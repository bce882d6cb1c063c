"""Reading a map-style data set: a rank reads only the items of its own pieces."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchfoo._train import seeds
from torchfoo._train.collectives import host
from torchfoo._train.data import same_data
from torchfoo._train.data.batches import Read, Source
from torchfoo._train.data.cuts import Cut
from torchfoo._train.data.orders import Epoch
from torchfoo._train.data.workers import Reader, Workers

_ITEMS_COMPARED = 4
_MORE_READS = 30


class _Pieces(NamedTuple):
    """A request for this rank's pieces of one batch."""

    step: tuple[int, ...]
    start: int
    stop: int
    pieces: list[tuple[int, list[Any]]]  # each one's index and keys


class _Summaries(NamedTuple):
    """A request for these items' summaries, all read under one seed."""

    keys: list[Any]


class _Steadiness(NamedTuple):
    """Asks whether one of these items stays as it is summarized here, however often it is read."""

    items: list[tuple[Any, same_data.Summary]]


class _Note:
    """Not a tuple, which torch would search for tensors to pin."""

    def __init__(self, value: Any) -> None:
        self.value = value


class IndexedReader(Reader):
    def __getitem__(self, request: _Pieces | _Summaries | _Steadiness) -> Any:
        if type(request) is _Summaries:
            return [], _Note(list(map(self._summarize, request.keys)))
        if type(request) is _Steadiness:
            return [], _Note([self._is_steady(*each) for each in request.items])
        assert type(request) is _Pieces
        pieces = []
        for index, keys in request.pieces:
            seeds.seed_from((request.step, index, "read"))
            pieces.append(self.collate(self._items(keys)))
        return pieces, request.start, request.stop

    def _items(self, keys: list[Any]) -> Any:
        if getattr(self.data, "__getitems__", None):
            return self.data.__getitems__(keys)
        return [self.data[key] for key in keys]

    def _summarize(self, key: Any) -> same_data.Summary:
        seeds.seed_from("the same in every rank")
        return same_data.summarize(self._items([key]))

    def _is_steady(self, key: Any, summary: same_data.Summary) -> bool:
        more = (self._summarize(key) for _ in range(_MORE_READS))
        return all(same_data.are_alike(summary, each) for each in more)


class IndexedSource(Source):
    """With `spare_worker`, it first checks that the ranks have the same data."""

    def __init__(
        self,
        workers: Workers,
        epoch: Epoch,
        cut: Cut,
        key: tuple[int, int],
        spare_worker: Callable[[], Workers] | None,
    ) -> None:
        self._length = len(epoch.stops)
        self._spare_worker = spare_worker
        self._compared: list[Any] = []
        if spare_worker and self._length:
            count = len(epoch.keys) - epoch.position
            places = {epoch.position + count * n // _ITEMS_COMPARED for n in range(_ITEMS_COMPARED)}
            self._compared = [epoch.keys_at(place, place + 1)[0] for place in sorted(places)]
        seed = seeds.mixed(*key, epoch.position, cut.rank + 1)
        self._answers = workers.read(_requests(epoch, cut, key, self._compared), seed)
        if self._length:
            self._end = min(epoch.stops[-1], len(epoch.keys))
        else:
            self._end = epoch.position

    def __len__(self) -> int:
        return self._length

    def is_at_end(self, position: int) -> bool:
        return self._length > 0 and position >= self._end

    def next(self) -> Read | None:
        if self._compared:
            keys = self._compared
            self._compared = []
            self._check_data(keys, next(self._answers)[1].value)
        answer = next(self._answers, None)
        if answer is None:
            return None
        pieces, start, stop = answer
        return Read(pieces, stop - start, start)

    def _check_data(self, keys: list[Any], own: list[same_data.Summary]) -> None:
        by_rank = host.gather(own)
        differing = [
            (key, own[index])
            for index, key in enumerate(keys)
            if not all(same_data.are_alike(by_rank[0][index], each[index]) for each in by_rank)
        ]
        if not differing:
            return
        # The data set may have a generator of its own. Then the item also differs from itself.
        assert self._spare_worker
        ((_, note),) = self._spare_worker().read([_Steadiness(differing)], seed=0)
        for (key, _), steady in zip(
            differing, zip(*host.gather(note.value), strict=True), strict=True
        ):
            if all(steady):
                raise ValueError(same_data.DIFFERS.format(f"item {key!r}"))


def _requests(
    epoch: Epoch, cut: Cut, key: tuple[int, int], compared: list[Any]
) -> Iterator[_Pieces | _Summaries]:
    if compared:
        yield _Summaries(compared)
    known_size = 0
    to_read = []
    for start, stop in epoch.spans():
        if stop - start != known_size:  # with a batch_size, only the last differs
            known_size = stop - start
            to_read = cut.pieces_to_read(known_size)
        pieces = [
            (index, epoch.keys_at(start + places.start, start + places.stop))
            for index, places in to_read
        ]
        yield _Pieces((*key, start), start, stop, pieces)
