"""`make_loader`, and the loader's place in its data: the seed, the epoch and the position."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchfoo import _checks
from torchfoo._train import containers, seeds, training_state
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.shares import all_concat
from torchfoo._train.data import orders, same_data, streams
from torchfoo._train.data.batches import Batch, Batches, Source
from torchfoo._train.data.cuts import Cut
from torchfoo._train.data.indexed import IndexedReader, IndexedSource
from torchfoo._train.data.orders import Orders
from torchfoo._train.data.same_weights import ModulesRun
from torchfoo._train.data.steps import Step
from torchfoo._train.data.streams import Progress, StreamReader, StreamSource
from torchfoo._train.data.workers import Workers
from torchfoo._train.iterations import Iteration, LocalBatch
from torchfoo._train.place import get_rank, get_world_size

_AFRESH = 'To start the epoch afresh, load {**state, "position": 0} into the loader'


def make_loader(
    data: Any,
    batch_size: int | None = None,
    *,
    micro_batch_size: int | None = None,
    count: Callable[[Any], Any] | None = None,
    presplit: bool = False,
    shuffle: bool = False,
    seed: int | None = None,
    **loader_options: Any,
) -> "Loader":
    """A `DataLoader` that gives each rank its share of the same batches, at any world size.

    Every rank must iterate it, and each iteration is a new epoch. Multiply a mean loss by its
    `loss_weight`. Put it in a checkpoint's state, and go on from its `epoch`. While it is iterated,
    it seeds the random generators, so that no two ranks draw the same dropout or noise.

    data: A map-style data set or a stream, the same in every rank.
    batch_size: The items in a batch, of all ranks together.
    micro_batch_size: The items in a forward pass. The loader then gives steps, each with its
        `micro_batches(model)`, and dropout and BatchNorm are the same at any world size.
    count: Gives what a collated piece counts for, if the loss is a mean over tokens or the like.
    presplit: Whether each rank's stream is already its own.
    shuffle: Whether each epoch has a new random order.
    seed: Decides that order and the random numbers. By default it is drawn from torch's generator,
        and rank 0's counts.
    loader_options: Those of `DataLoader`. A `sampler` or `batch_sampler` is for all ranks together.
    """
    sampler = loader_options.pop("sampler", None)
    batch_sampler = loader_options.pop("batch_sampler", None)
    generator = loader_options.pop("generator", None)
    shuffle = shuffle is not None and _checks.flag("shuffle", shuffle)
    drop_last = _checks.flag("drop_last", loader_options.pop("drop_last", False))
    presplit = _checks.flag("presplit", presplit)
    if _is_stream(data):
        _refuse_an_order(shuffle, sampler, batch_sampler)
    elif presplit:
        raise ValueError("presplit is for a stream. Give every rank all of a map-style data set")
    if batch_sampler is None:
        _check_sampler(sampler, shuffle)
        if batch_size is None:
            raise TypeError("make_loader needs a batch_size, or a batch_sampler")
        batch_size = _checks.integer("batch_size", batch_size, 1)
    elif batch_size is not None or sampler is not None or shuffle or drop_last:
        raise ValueError(
            "the batch_sampler makes the batches, so leave out batch_size, shuffle, sampler and "
            "drop_last"
        )
    else:
        _check_sampler(getattr(batch_sampler, "sampler", None), shuffle=False, needs_length=False)
    if micro_batch_size is not None:
        micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1)
    if not (count is None or callable(count)):
        raise TypeError(f"count must be a function of a collated piece, not {count!r}")
    if not loader_options.get("in_order", True):
        raise ValueError("all ranks must take the batches in one order, so leave in_order out")
    if seed is None:
        seed = seeds.draw(generator)
    seed = _checks.integer("seed", seed, 0)
    gives_batches = batch_sampler is not None
    order = Orders(shuffle, batch_sampler if gives_batches else sampler, gives_batches)
    settings = _Settings(batch_size, micro_batch_size, drop_last, presplit, count)
    return Loader(data, settings, order, seed, loader_options)


def _is_stream(data: Any) -> bool:
    if isinstance(data, IterableDataset):
        return True
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        return False
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise TypeError(
            "make_loader takes a map-style data set, or a stream that can be iterated anew for "
            f"each epoch, and this {type(data).__name__} is neither. Wrap it in an IterableDataset"
        )
    return True


def _refuse_an_order(shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
    if shuffle or sampler is not None or batch_sampler is not None:
        raise ValueError(
            "a stream decides its own order, so leave out shuffle, sampler and batch_sampler"
        )


def _check_sampler(sampler: Any, shuffle: bool, needs_length: bool = True) -> None:
    if isinstance(sampler, DistributedSampler):
        raise ValueError(
            "make_loader splits each batch itself. Leave the DistributedSampler out, and pass "
            "shuffle=True"
        )
    if sampler is not None and needs_length and not isinstance(sampler, Sized):
        raise TypeError("make_loader needs a sampler that has a length: that of one epoch")
    if sampler is not None and shuffle:
        raise ValueError("the sampler decides the order, so leave shuffle out")


class _Settings(NamedTuple):
    batch_size: int | None
    micro_batch_size: int | None
    drop_last: bool
    presplit: bool
    count_of: Callable[[Any], Any] | None


class _Place(NamedTuple):
    epoch: int
    position: int = 0  # the items of this epoch that all ranks together have been given
    streams: list[Progress] | None = None  # each rank's if presplit, or else the one


class _NotToBeRebuilt:
    """accelerate builds a new loader from a loader's parts. Ours would lose all that it adds."""

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size or 1
        self.drop_last = False

    def __call__(self, *_: object) -> NoReturn:
        raise TypeError(
            "make_loader's loader splits the data itself, and can't be rebuilt from its parts, as "
            "accelerate's prepare does. Iterate it as it is, or hand over a plain DataLoader"
        )

    __iter__ = __len__ = __call__


class _Local:
    """What a loader has in this process alone. It stays behind when the loader travels."""

    def __init__(self) -> None:
        self.workers: Workers | None = None  # if they are persistent
        self.piece: LocalBatch | None = None  # the last one that was given
        self.has_compared_data = False
        self.has_compared_weights = False
        self.modules_run: ModulesRun | None = None


_locals = weakref.WeakKeyDictionary["Loader", _Local]()


class Loader(DataLoader[Any]):
    """What `make_loader` gives."""

    def __init__(
        self, data: Any, settings: _Settings, order: Orders, seed: int, options: dict[str, Any]
    ) -> None:
        # torch checks the options, and fills in their defaults.
        super().__init__([], **options)  # type: ignore[arg-type]
        refusal = _NotToBeRebuilt(settings.batch_size)
        vars(self).update(  # torch forbids setting these
            dataset=data,
            batch_size=settings.batch_size,
            drop_last=settings.drop_last,
            sampler=refusal,
            batch_sampler=refusal,
        )
        self._is_stream = _is_stream(data)
        self._collate = self.collate_fn
        if self._is_stream:  # a new loader for a stream would take no sampler
            self.collate_fn = refusal
        self._settings = settings
        self._orders = order
        self._seed = seed
        self._place = _Place(0)
        self._weight = 1.0
        self._iterations = 0
        self._is_under_way = False  # the newest iteration hasn't ended. Only it moves the place.
        self._may_be_a_peek = True
        self._before_peek: _Place | None = None  # while the first iteration looks like one
        self._is_peek_left = False

    @property
    def _local(self) -> _Local:
        return _locals.get(self) or _locals.setdefault(self, _Local())

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or of the next if the last one has ended."""
        return self._place.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._place = self._place._replace(epoch=_checks.integer("epoch", epoch, 0))

    @property
    def loss_weight(self) -> float:
        """For the last piece: what it counts for times the world size, over its whole batch."""
        piece = self._local.piece
        if piece:
            piece.is_weight_used = True
        return self._weight

    def gather(self, value: Any) -> Any:
        """`all_concat` for the last piece's results: in the data's order, and with no repeat."""
        if self.loss_weight != 0:
            return all_concat(value)
        leaves = containers.leaves(value, is_leaf=lambda item: not isinstance(item, Mapping))
        return all_concat(containers.replaced(value, {p: _none_of(v) for p, v in leaves.items()}))

    def __len__(self) -> int:
        batch_size, _, drop_last, presplit, _ = self._settings
        if batch_size is None:
            return len(self._orders.sampler)
        if presplit or not isinstance(self.dataset, Sized):
            raise TypeError("the loader of a stream has a length only if the whole stream has one")
        count = len(self.dataset if self._orders.sampler is None else self._orders.sampler)
        return len(orders.stops_of_batches(count, 0, batch_size, drop_last))

    def _length(self) -> int | None:
        return None if self._is_stream else len(self.dataset)  # type: ignore[arg-type]

    def _place_that_counts(self) -> _Place:
        if self._before_peek and self._is_peek_left:
            return self._before_peek
        return self._place

    def state_dict(self) -> dict[str, Any]:
        """Where it is, in plain values. They fit any world size, unless the stream is presplit."""
        epoch, position, progress = self._place_that_counts()
        state: dict[str, Any] = {"seed": self._seed, "epoch": epoch, "position": position}
        if not self._is_stream:
            state["length"] = self._length()
        else:
            # torch.distributed.checkpoint loads only the keys that a fresh loader has. It takes a
            # tuple for one value, and a list of dicts for many.
            if position and progress:
                state["streams"] = tuple(progress)
            else:
                state["streams"] = ()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from `state`, and gives none of the items before it."""
        names = "seed", "epoch", "position"
        if not (isinstance(state, Mapping) and all(name in state for name in names)):
            raise ValueError(f"this is no state of make_loader's, which has {', '.join(names)}")
        seed, epoch, position = (_checks.integer(name, state[name], 0) for name in names)
        if position and self._is_stream != ("streams" in state):
            raise ValueError(f"of this loader and that state, only one is a stream's. {_AFRESH}")
        saved_length = state.get("length")
        length = self._length()
        if position and saved_length not in (None, length):
            if position < saved_length:
                raise ValueError(
                    f"the loader's state is from the middle of an epoch over {saved_length} items, "
                    f"and the data now has {length}, so some would be given twice. {_AFRESH}"
                )
            position = max(position, length or 0)  # that epoch had given all of its items
        self._seed = seed
        self._place = _Place(epoch, position, state.get("streams") if position else None)
        self._is_under_way = False
        self._may_be_a_peek = True
        self._before_peek = None

    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """So the batch was for training, and no peek."""
        self._before_peek = None
        training_state.current().step_observers.discard(self)

    def __iter__(self) -> Any:
        cut = Cut(get_rank(), get_world_size(), self._settings.micro_batch_size)
        if self._settings.batch_size is not None:
            cut.check_batch_size(self._settings.batch_size)
        if self._before_peek:
            self._place = self._before_peek
            self._before_peek = None
        elif self._is_under_way:  # the last iteration was left early
            self._place = _Place(self.epoch + 1)
        self._is_under_way = False
        is_seeded = self._agree_with_other_ranks()
        local = self._local
        has_others = transfer.rank_and_size()[1] > 1
        checks_data = has_others and not (local.has_compared_data or self._settings.presplit)
        local.has_compared_data = True
        local.has_compared_weights |= is_seeded or not has_others
        if self._is_stream:
            source = self._stream_source(cut, checks_data)
        else:
            source = self._indexed_source(cut, checks_data)
        self._iterations += 1
        self._is_under_way = True
        return _Iterator(
            self, Batches(source, cut, self._settings.count_of, self._place.position), cut
        )

    def _agree_with_other_ranks(self) -> bool:
        """All take rank 0's seed and place. Returns whether the program has seeded torch."""
        sampler = self._orders.sampler
        has_sampler = sampler is not None and not self._orders.gives_batches
        facts = {
            "the data's length": self._length(),
            "the sampler's length": len(sampler) if has_sampler else None,
            "batch_size": self._settings.batch_size,
            "micro_batch_size": self._settings.micro_batch_size,
            "drop_last": self._settings.drop_last,
            "presplit": self._settings.presplit,
            "whether there is a count": self._settings.count_of is not None,
        }
        if self._local.has_compared_data:
            indices = []
        else:
            indices = same_data.indices_of(self.dataset)
        is_seeded = seeds.is_chosen(training_state.current().iterations.programs_torch_seed())
        own = self._seed, tuple(self._place), list(facts.values()), indices, is_seeded
        all_seeds, places, all_facts, all_indices, are_seeded = zip(
            *transfer.gather_small(own, "make_loader"), strict=True
        )
        for name, values in zip(facts, zip(*all_facts, strict=True), strict=True):
            containers.require_same("make_loader", name, dict(enumerate(values)))
        if any(each != all_indices[0] for each in all_indices):
            raise ValueError(same_data.DIFFERS.format("the Subset's choice of items"))
        self._seed = all_seeds[0]
        self._place = _Place(*places[0])
        return any(are_seeded)

    def _workers(self, **changes: Any) -> Workers:
        """With `changes`, they are for one use."""
        if self._local.workers and not changes:
            return self._local.workers
        if self._is_stream:
            workers = Workers(StreamReader(self.dataset, self._collate), self, **changes)
        else:
            workers = Workers(IndexedReader(self.dataset, self.collate_fn), self, **changes)
        if self.persistent_workers and not changes:
            self._local.workers = workers
        return workers

    def _indexed_source(self, cut: Cut, checks_data: bool) -> Source:
        batch_size, _, drop_last, _, _ = self._settings
        order = self._orders.of(self._seed, self.epoch, self._length() or 0)
        epoch = orders.rest_of(order, self._place.position, batch_size, drop_last)
        spare_worker = None
        if checks_data:
            one = {"num_workers": min(self.num_workers, 1), "persistent_workers": False}
            spare_worker = functools.partial(self._workers, **one)
        return IndexedSource(self._workers(), epoch, cut, (self._seed, self.epoch), spare_worker)

    def _stream_source(self, cut: Cut, checks_data: bool) -> Source:
        batch_size, _, drop_last, presplit, _ = self._settings
        assert batch_size
        count = cut.world_size if presplit else 1
        streams.set_epoch(self.dataset, self.epoch)
        if self._place.streams is None:
            # A stream with a state may go on from where it is, so a peek has to put that back.
            is_read_here = self._may_be_a_peek and not self.num_workers and not presplit
            state = None
            if is_read_here:
                state = streams.state_of(self.dataset)
            fresh = streams.fresh_progress(self.num_workers, state)
            self._place = self._place._replace(streams=[fresh] * count)
        saved = self._place.streams
        assert saved
        if len(saved) != count:
            raise ValueError(
                f"the state is that of {len(saved)} ranks' own streams, and now there are {count}. "
                f"With presplit, a checkpoint depends on the world size. {_AFRESH}"
            )
        progress = saved[cut.rank if presplit else 0]
        if len(progress["workers"]) != max(self.num_workers, 1):
            raise ValueError(
                f"the stream's state is that of {len(progress['workers'])} workers, and "
                f"num_workers is now {self.num_workers}, which gives other batches. {_AFRESH}"
            )
        plan = streams.Plan(self._seed, self.epoch, cut, batch_size, drop_last, presplit)
        return StreamSource(self._workers(), plan, progress, self._place.position, checks_data)

    def _is_newest(self, iteration: int) -> bool:
        return self._is_under_way and iteration == self._iterations

    def note_batch(self, iteration: int, batch: Batch) -> None:
        if not self._is_newest(iteration):
            return
        state = vars(self)  # a DataLoader's `__setattr__` is slow
        if self._may_be_a_peek:
            state["_before_peek"] = self._place
            self._may_be_a_peek = False
            self._is_peek_left = False
            training_state.current().step_observers.add(self)
        else:
            state["_before_peek"] = None
        state["_place"] = _Place(self._place.epoch, batch.stop, batch.progress)

    def _note_end(self, iteration: int) -> None:
        if self._is_newest(iteration):
            self._place = _Place(self.epoch + 1)
            self._is_under_way = False
            self._may_be_a_peek = False
            self._before_peek = None

    def note_left(self, iteration: int, source: Source) -> bool:
        """Its iterator has been dropped. Returns whether that was a peek, as far as is known."""
        if not self._is_newest(iteration):
            return False
        if self._before_peek:
            self._is_peek_left = True
        elif source.is_at_end(self._place.position):  # `zip` and `islice` never ask for one more
            self._note_end(iteration)
        return self._before_peek is not None

    def _note_piece(self, piece: LocalBatch) -> None:
        self._local.piece = piece
        vars(self)["_weight"] = piece.weight


def _none_of(value: Any) -> Any:
    """For a tensor, an array or a list. `all_concat` refuses anything else, in every rank."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    if is_sequence:
        return value[:0]
    return value


class _Iterator:
    """torch's workers read ahead. The loader's place follows what the user has got."""

    def __init__(self, loader: Loader, batches: Batches, cut: Cut) -> None:
        self._loader = loader
        self._local = loader._local
        self._number = loader._iterations
        self._key = loader._seed, loader.epoch
        self._batches: Batches | None = batches
        self._source = batches.source
        self._cut = cut
        self._iteration = Iteration()
        self._iterations = training_state.current().iterations
        self._given = 0

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        is_a_peek = self._loader.note_left(self._number, self._source)
        self._stop_noting_modules()
        self._iterations.close(self._iteration, self._given == 1 and not is_a_peek)

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        training_state.current().install_hooks()
        self._iterations = training_state.current().iterations
        if self._iteration.batch:
            self._iterations.end_batch(self._iteration.batch)
        if self._given == 1 and self._local.modules_run:
            self._compare_modules()
        self._iterations.open(self._iteration)
        batch = self._batches.next()
        if batch is None:
            self._batches = None
            self._loader._note_end(self._number)
            self._iterations.close(self._iteration)
            raise StopIteration
        self._given += 1
        self._loader.note_batch(self._number, batch)
        if self._given == 1 and not self._local.has_compared_weights:
            self._local.modules_run = ModulesRun()
        key = *self._key, batch.start
        if self._cut.micro_batch_size is not None:
            self._iterations.begin_batch(
                self._iteration, LocalBatch(key, None, 1.0, is_micro=False)
            )
            return Step(batch, key, self._cut, self._iteration, self._loader._note_piece)
        piece = LocalBatch(key, (self._cut.rank,), batch.weights.own[0], is_micro=False)
        self._loader._note_piece(piece)
        self._iterations.begin_batch(self._iteration, piece)
        return batch.pieces[0]

    def _compare_modules(self) -> None:
        modules_run = self._local.modules_run
        self._local.modules_run = None
        self._local.has_compared_weights = True
        assert modules_run
        modules_run.compare()

    def _stop_noting_modules(self) -> None:
        """After a peek, the next iteration's first batch counts."""
        if self._given == 1 and self._local.modules_run:
            self._local.modules_run.stop()
            self._local.modules_run = None
