"""Decide the order of a map-style data set's items in each epoch, and its batches."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._system.devices import CPU
from torchfoo._train import seeds
from torchfoo._train.collectives.basic import broadcast


class Order(NamedTuple):
    """The order of one epoch's items."""

    keys: Any  # into the data, as a range or an array
    stops: Any = None  # of the batches, if a batch sampler has made them


class Epoch(NamedTuple):
    """What is left of an epoch, from `position` on."""

    keys: Any
    position: int
    stops: Any  # of its batches, in `keys`

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of each batch."""
        start = self.position
        for stop in map(int, self.stops):
            yield start, min(stop, len(self.keys))
            start = stop

    def keys_at(self, start: int, stop: int) -> list[Any]:
        """Return the keys of the items from `start` to `stop`."""
        part = self.keys[start:stop]
        return list(part) if isinstance(part, range) else part.tolist()


def stops_of_batches(count: int, position: int, batch_size: int, drop_last: bool) -> range:
    """Return where each batch stops. The last stop is past the end if that batch is short."""
    end = count + 1 if drop_last else count + batch_size
    return range(position + batch_size, end, batch_size)


def rest_of(order: Order, position: int, batch_size: int | None, drop_last: bool) -> Epoch:
    """Return the batches of an epoch from `position` on."""
    if batch_size is None:
        return Epoch(order.keys, position, order.stops[bisect.bisect(order.stops, position) :])
    stops = stops_of_batches(len(order.keys), position, batch_size, drop_last)
    return Epoch(order.keys, position, stops)


class Orders:
    """Gives each epoch's order. With `gives_batches`, the sampler is a batch sampler."""

    def __init__(self, shuffle: bool, sampler: Any, gives_batches: bool) -> None:
        self.sampler = sampler
        self.gives_batches = gives_batches
        self._shuffle = shuffle
        self._sampled: dict[int, tuple[int, list[Any]]] = {}  # by epoch: the seed, and first keys
        self._last: tuple[tuple[int, int], Order] | None = None  # a seed and epoch, and the order

    def of(self, seed: int, epoch: int, length: int) -> Order:
        """Return the order of one epoch over `length` items. This is a collective."""
        if self.sampler is not None:
            return broadcast(self._sample(seed, epoch))
        if not self._shuffle:
            return Order(range(length))
        generator = torch.Generator().manual_seed(seeds.mixed(seed, epoch))
        return Order(torch.randperm(length, generator=generator, device=CPU).numpy())

    def _sample(self, seed: int, wanted: int) -> Order:
        """Run the sampler. It may have state, so after a load it runs the earlier epochs too."""
        if self._last and self._last[0] == (seed, wanted):
            return self._last[1]
        self._last = None
        first = min(max(self._sampled, default=-1) + 1, wanted)
        is_fixed = isinstance(self.sampler, Sequence | numpy.ndarray | torch.Tensor)
        if is_fixed or self._samplers_with_set_epoch():
            first = wanted
        for epoch in range(first, wanted + 1):
            order = self._draw(seed, epoch)
            now = seed, order.keys[:16].tolist()
            before = self._sampled.setdefault(epoch, now)
            if before[0] == seed and before != now:
                raise ValueError(
                    f"the sampler has state of its own, and can't go back to epoch {epoch}. "
                    "Make a new sampler and loader, and load the state into that"
                )
        self._last = (seed, wanted), order
        return order

    def _samplers_with_set_epoch(self) -> list[Any]:
        """Return the samplers to tell of the epoch, which `BatchSampler` doesn't pass on."""
        samplers = [self.sampler]
        if self.gives_batches and not hasattr(self.sampler, "set_epoch"):
            samplers = [getattr(self.sampler, "sampler", None)]
        return [each for each in samplers if hasattr(each, "set_epoch")]

    def _draw(self, seed: int, epoch: int) -> Order:
        for sampler in self._samplers_with_set_epoch():
            sampler.set_epoch(epoch)
        with seeds.seeded(seeds.mixed(seed, epoch)):
            if self.gives_batches:
                return _order_of_batches(self.sampler)
            keys = _as_array(iter(self.sampler))
        if len(keys) != len(self.sampler):
            raise ValueError(
                f"the sampler's length is {len(self.sampler)}, but it gave {len(keys)} items"
            )
        return Order(keys)


def _order_of_batches(batch_sampler: Any) -> Order:
    lengths = []

    def keys() -> Iterator[Any]:
        for batch in map(list, batch_sampler):
            if batch:
                lengths.append(len(batch))
            yield from batch

    return Order(_as_array(keys()), numpy.cumsum(lengths, dtype=numpy.int64))


def _as_array(keys: Iterator[Any]) -> Any:
    head = list(itertools.islice(keys, 1))
    kind: type = numpy.int64 if head and hasattr(head[0], "__index__") else object
    return numpy.fromiter(itertools.chain(head, keys), kind)
