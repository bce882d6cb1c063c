"""`make_loader`: one order of batches at every world size, and each rank's share of each batch."""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchfoo import _checks
from torchfoo._cluster.devices import CPU
from torchfoo._helpers import containers, seeds, transfer
from torchfoo._helpers.collectives import broadcast
from torchfoo._helpers.helpers import get_rank, get_world_size
from torchfoo._helpers.shares import share_of
from torchfoo._private import pytorch


def make_loader(
    data: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    **loader_options: Any,
) -> "Loader":
    """A `DataLoader` that gives each rank its share of the same batches, at any world size.

    Every rank must iterate it, and each iteration is a new epoch. Multiply a mean loss by its
    `loss_weight`. Put it in a checkpoint's state, and go on from its `epoch`.

    data: A map-style data set, the same in every rank.
    batch_size: The items in a batch, of all ranks together.
    shuffle: Whether each epoch has a new random order.
    seed: Decides that order. By default it is drawn from torch's generator, and rank 0's counts.
    loader_options: Those of `DataLoader`. A `sampler` gives the order for all ranks together.
    """
    sampler, generator = loader_options.pop("sampler", None), loader_options.pop("generator", None)
    shuffle = shuffle is not None and _checks.flag("shuffle", shuffle)
    _refuse_unfit(data, shuffle, sampler, loader_options)
    batch_size = _checks.integer("batch_size", batch_size, 1)
    drop_last = _checks.flag("drop_last", loader_options.pop("drop_last", False))
    seed = _checks.integer("seed", seeds.draw(generator) if seed is None else seed, 0)
    return Loader(data, batch_size, shuffle, seed, sampler, drop_last, loader_options)


def _refuse_unfit(data: Any, shuffle: bool, sampler: Any, options: dict[str, Any]) -> None:
    is_map_style = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if isinstance(data, IterableDataset) or not is_map_style:
        raise TypeError(
            f"make_loader takes a map-style data set, and this {type(data).__name__} isn't one. "
            "For an iterable data set, split it by get_rank() and use a plain DataLoader"
        )
    if isinstance(sampler, DistributedSampler):
        raise ValueError(
            "make_loader splits each batch itself. Leave the DistributedSampler out, and pass "
            "shuffle=True"
        )
    if options.pop("batch_sampler", None) is not None:
        raise ValueError(
            "make_loader makes the batches itself. In place of a batch_sampler, pass a sampler "
            "that gives the items in their order, or use a plain DataLoader"
        )
    if sampler is not None and not isinstance(sampler, Sized):
        raise TypeError("make_loader needs a sampler that has a length: that of one epoch")
    if sampler is not None and shuffle:
        raise ValueError("the sampler decides the order, so leave shuffle out")
    if not options.get("in_order", True):
        raise ValueError("all ranks must take the batches in one order, so leave in_order out")


class _Epoch(NamedTuple):
    """What is left of an epoch, for one rank."""

    order: Any  # every key into the data, as a range or an array
    starts: range  # of the whole batches, in `order`
    rank: int = 0
    world_size: int = 1

    def batches(self) -> Iterator[tuple[int, int, int, float]]:
        """This rank's start and stop in each, the whole batch's stop, and the loss's weight."""
        length, batch_size, known_size = len(self.order), self.starts.step, 0
        for start in self.starts:
            if (size := min(batch_size, length - start)) != known_size:  # only the last differs
                own, known_size = share_of(range(size), self.rank, self.world_size), size
                weight = len(own) * self.world_size / size
                own = own or range(1)  # repeat an item, so that all ranks take the same steps
            yield start + own.start, start + own.stop, start + size, weight

    def keys(self) -> Iterator[list[Any]]:
        order = self.order
        as_list: Any = list if isinstance(order, range) else numpy.ndarray.tolist
        return (as_list(order[start:stop]) for start, stop, _, _ in self.batches())


class _Shares:
    """A DataLoader's batch sampler can't be replaced, so each iteration sets this one's `epoch`."""

    def __init__(self) -> None:
        self.epoch = _Epoch(range(0), range(0))

    def __iter__(self) -> Iterator[list[Any]]:
        return self.epoch.keys()


class Loader(DataLoader[Any]):
    """What `make_loader` gives.

    epoch: The number of the epoch that is under way, or of the next if the last one has ended.
    loss_weight: For the last batch: this rank's items times the world size, over all its items.
    """

    batch_size: int

    def __init__(
        self,
        data: Any,
        batch_size: int,
        shuffle: bool,
        seed: int,
        sampler: Any,
        drop_last: bool,
        options: dict[str, Any],
    ) -> None:
        self._shares: Any = _Shares()
        # With a generator of its own, it leaves alone the random numbers that dropout uses.
        super().__init__(data, batch_sampler=self._shares, generator=torch.Generator(), **options)
        vars(self).update(batch_size=batch_size, drop_last=drop_last)  # torch forbids setting them
        self.epoch, self.loss_weight = 0, 1.0
        self._seed, self._shuffle, self._sampler = seed, shuffle, sampler
        self._position = 0  # the items of this epoch that all ranks together have been given
        # Identifies the newest unfinished iterator, by its `starts`. Only it moves the position.
        self._under_way: range | None = None
        self._sampled: dict[int, tuple[int, list[Any]]] = {}  # by epoch: the seed, and first keys
        self._last_sampled: tuple[tuple[int, int], Any] | None = None  # a seed and epoch, and order

    def __len__(self) -> int:
        return len(self._starts(0))

    def _count(self) -> int:
        return len(self.dataset if self._sampler is None else self._sampler)  # type: ignore[arg-type]

    def _starts(self, position: int) -> range:
        end = self._count() - (self.batch_size - 1 if self.drop_last else 0)
        return range(position, end, self.batch_size)

    def state_dict(self) -> dict[str, int]:
        """Where it is, in plain numbers that fit any world size."""
        return {"seed": self._seed, "epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration goes on from `state`, and reads none of the items before it."""
        names = self.state_dict().keys()
        if not (isinstance(state, Mapping) and names <= state.keys()):
            raise ValueError(f"this is no state of make_loader's, which has {', '.join(names)}")
        self._seed, self.epoch, self._position = (_checks.integer(n, state[n], 0) for n in names)
        self._under_way = None

    def __iter__(self) -> Any:
        rank, world_size = get_rank(), get_world_size()
        if self.batch_size < world_size:
            raise ValueError(
                f"make_loader's batch_size counts all ranks' items, so it must be at least the "
                f"world size, {world_size}, not {self.batch_size}"
            )
        if self._under_way is not None:  # the last iteration was left early
            self._end_epoch()
        self._take_rank_zeros_state()
        self._shares.epoch = _Epoch(range(0), range(0))  # frees the last order first
        epoch = _Epoch(self._order(), self._starts(self._position), rank, world_size)
        self._shares.epoch, self._under_way = epoch, epoch.starts
        self.generator.manual_seed(seeds.mixed(self._seed, self.epoch, self._position, rank + 1))
        # torch draws its workers' seed on the default device, which a CPU generator can't serve.
        with nullcontext() if pytorch.default_device_type() == "cpu" else CPU:
            return _Batches(self, epoch._replace(order=range(len(epoch.order))), super().__iter__())

    def _take_rank_zeros_state(self) -> None:
        lengths = len(self.dataset), self._count(), self.batch_size, self.drop_last  # type: ignore[arg-type]
        by_rank = transfer.gather_small((self.state_dict(), *lengths), "make_loader")
        names = "the data's length", "the sampler's length", "batch_size", "drop_last"
        for index, name in enumerate(names, 1):
            found = {rank: each[index] for rank, each in enumerate(by_rank)}
            containers.require_same("make_loader", name, found)
        self.load_state_dict(by_rank[0][0])

    def _order(self) -> Any:
        if self._sampler is not None:
            return broadcast(self._sampled_order())
        if not self._shuffle:
            return range(self._count())
        generator = torch.Generator().manual_seed(seeds.mixed(self._seed, self.epoch))
        return torch.randperm(self._count(), generator=generator, device=CPU).numpy()

    def _sampled_order(self) -> Any:
        """A sampler may have state, so after a load it is also asked for the epochs before."""
        if self._last_sampled and self._last_sampled[0] == (self._seed, self.epoch):
            return self._last_sampled[1]
        sampler, self._last_sampled = self._sampler, None
        first = min(max(self._sampled, default=-1) + 1, self.epoch)
        is_fixed = isinstance(sampler, Sequence | numpy.ndarray | torch.Tensor)
        if is_fixed or hasattr(sampler, "set_epoch"):
            first = self.epoch
        for epoch in range(first, self.epoch + 1):
            order = _draw(sampler, self._seed, epoch)
            now = self._seed, order[:16].tolist()
            if (before := self._sampled.setdefault(epoch, now))[0] == now[0] and before != now:
                raise ValueError(
                    f"the sampler has state of its own, and can't go back to epoch {epoch}. "
                    "Make a new sampler and loader, and load the state into that"
                )
        self._last_sampled = (self._seed, self.epoch), order
        return order

    def _end_epoch(self) -> None:
        self.epoch, self._position, self._under_way = self.epoch + 1, 0, None


class _Batches:
    """torch's iterator, which reads ahead. The loader's state follows what the user has got."""

    def __init__(self, loader: Loader, epoch: _Epoch, batches: Iterator[Any]) -> None:
        self._loader, self._epoch, self._batches = loader, epoch, batches
        self._places = epoch.batches()

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._epoch.starts)

    def __del__(self) -> None:
        """`zip` and `islice` may take every batch, and never ask for one more."""
        loader, starts = self._loader, self._epoch.starts
        if loader._under_way is starts and starts and loader._position > starts[-1]:
            loader._end_epoch()

    def __next__(self) -> Any:
        state = vars(self._loader)  # a DataLoader's `__setattr__` is slow
        is_latest = state["_under_way"] is self._epoch.starts
        if (place := next(self._places, None)) is None:
            next(self._batches, None)  # which ends its workers
            if is_latest:
                self._loader._end_epoch()
            raise StopIteration
        items = next(self._batches)
        _, _, position, state["loss_weight"] = place
        if is_latest:
            state["_position"] = position
        return items


def _draw(sampler: Any, seed: int, epoch: int) -> Any:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    with seeds.seeded(seeds.mixed(seed, epoch)):
        head = list(itertools.islice(keys := iter(sampler), 1))
        kind = numpy.int64 if head and hasattr(head[0], "__index__") else object
        order = numpy.fromiter(itertools.chain(head, keys), kind)
    if len(order) != len(sampler):
        raise ValueError(f"the sampler's length is {len(sampler)}, but it gave {len(order)} items")
    return order
