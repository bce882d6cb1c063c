"""This module defines `make_loader`, and the `DataLoader` that it returns."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from torchfoo import _checks
from torchfoo._system import devices
from torchfoo._system.private import torch_apis
from torchfoo._train import containers, seeds, training_state
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.shares import all_concat
from torchfoo._train.current_rank import get_rank, get_world_size
from torchfoo._train.data import options, orders, same_data, streams
from torchfoo._train.data.batches import Batches, Source
from torchfoo._train.data.indexed import IndexedReader, IndexedSource
from torchfoo._train.data.iterator import LoaderIterator
from torchfoo._train.data.labels import LabelsCheck
from torchfoo._train.data.options import Settings
from torchfoo._train.data.orders import Orders
from torchfoo._train.data.position import Cursor, Position
from torchfoo._train.data.process_state import ProcessState
from torchfoo._train.data.splits import Split
from torchfoo._train.data.streams import Progress, StreamReader, StreamSource
from torchfoo._train.data.workers import Workers

_RESTART_HINT = 'To restart the epoch, load {**state, "position": 0} into the loader'


def make_loader(
    data: Any,
    batch_size: int | None = None,
    *,
    micro_batch_size: int | None = None,
    count: Callable[[Any], Any] | None = None,
    reduction: str = "mean",
    presplit: bool = False,
    shuffle: bool = False,
    seed: int | None = None,
    **loader_options: Any,
) -> "Loader":
    """Make a `DataLoader` that gives each rank its share of the same batches, at any world size.

    Multiply the loss by the loader's `loss_weight`. Each iteration is a new epoch, and is a
    collective. Meanwhile the loader seeds the random generators, so that no two ranks draw the same
    dropout or noise. To resume, put it in a checkpoint's state, and go on from its `epoch`.

    Args:
        data: A map-style data set or a stream, which is the same in every rank.
        batch_size: The number of items in a batch, for all ranks together.
        micro_batch_size: The number of items in a forward pass. The loader then gives steps, each
            with its `micro_batches(model)`, and dropout and BatchNorm are the same at any world
            size.
        count: A function that gives the number of tokens in a collated batch, or of whatever else
            the loss is a mean over. By default the loss is taken for a mean over the items.
        reduction: Pass `"sum"` if the loss is summed over the batch.
        presplit: Whether each rank reads a stream of its own.
        shuffle: Whether each epoch has a new random order.
        seed: Decides that order and the random numbers. By default it is drawn from torch's
            generator, and all ranks take rank 0's.
        **loader_options: Options of `DataLoader`. A `sampler` or `batch_sampler` gives the order
            for all ranks together.

    Returns:
        A `DataLoader` that also has `loss_weight`, `gather`, `epoch`, `state_dict` and
        `load_state_dict`.

    Raises:
        TypeError: If `data` is an iterator, which can't be read again for each epoch.
        ValueError: If options contradict each other, or a `DistributedSampler` is among them.

    Example:
        >>> @tfoo.parallelize(2)
        ... def batches():
        ...     loader = tfoo.make_loader(range(7), batch_size=4)
        ...     return [(batch.tolist(), round(loader.loss_weight, 2)) for batch in loader]
        >>> batches()  # rank 0's shares, of which the last is two of three items
        [([0, 1], 1.0), ([4, 5], 1.33)]
    """
    sampler = loader_options.pop("sampler", None)
    batch_sampler = loader_options.pop("batch_sampler", None)
    generator = loader_options.pop("generator", None)
    drop_last = loader_options.pop("drop_last", False)
    settings = Settings(batch_size, micro_batch_size, drop_last, presplit, count, reduction)
    settings = settings.checked()
    torch_apis.require("make_loader")
    shuffle = shuffle is not None and _checks.flag("shuffle", shuffle)
    options.check_order(data, settings, shuffle, sampler, batch_sampler)
    if not loader_options.get("in_order", True):
        raise ValueError("all ranks must take the batches in one order, so leave in_order out")
    seed = _checks.integer("seed", seeds.draw(generator) if seed is None else seed, 0)
    gives_batches = batch_sampler is not None
    order = Orders(shuffle, batch_sampler if gives_batches else sampler, gives_batches)
    training_state.current().seed_compiled_code()
    return Loader(data, settings, order, seed, loader_options)


class _UnusableSampler:
    """This placeholder raises an error if accelerate tries to rebuild the loader from it."""

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size or 1
        self.drop_last = False

    def __call__(self, *_: object) -> NoReturn:
        raise TypeError(
            "make_loader's loader splits the data itself, and can't be rebuilt from its parts, as "
            "accelerate's prepare does. Iterate it as it is, or hand over a plain DataLoader"
        )

    __iter__ = __len__ = __call__


_process_states = weakref.WeakKeyDictionary["Loader", ProcessState]()


class Loader(DataLoader[Any]):
    """A `DataLoader` that gives each rank its share of every batch. `make_loader` makes one."""

    def __init__(
        self,
        data: Any,
        settings: Settings,
        order: Orders,
        seed: int,
        loader_options: dict[str, Any],
    ) -> None:
        # torch checks its options, and fills in their defaults.
        super().__init__([], **loader_options)  # type: ignore[arg-type]
        refusal = _UnusableSampler(settings.batch_size)
        vars(self).update(  # torch forbids setting these
            dataset=data,
            batch_size=settings.batch_size,
            drop_last=settings.drop_last,
            sampler=refusal,
            batch_sampler=refusal,
        )
        self._is_stream = options.is_stream(data)
        self._collate = self.collate_fn
        if self._is_stream:  # a new loader for a stream would take no sampler
            self.collate_fn = refusal
        self._settings = settings
        self._orders = order
        self._seed = seed
        self._cursor = Cursor(Position(0))

    @property
    def _local(self) -> ProcessState:
        return _process_states.get(self) or _process_states.setdefault(self, ProcessState())

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or of the next if the last one has ended."""
        return self._cursor.position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        number = _checks.integer("epoch", epoch, 0)
        self._cursor.position = self._cursor.position._replace(epoch=number)

    @property
    def loss_weight(self) -> float:
        """The factor for the current batch's loss: `local_count * world_size / global_count`.

        With `reduction="sum"` it is the world size. It is 0 for a batch that only repeats items.
        """
        return self._local.use_weight()

    def gather(self, value: Any) -> Any:
        """Join the ranks' results for the current batch, in the data's order and with no repeats.

        This is a collective. `value` and the result are as for `all_concat`.
        """
        if self.loss_weight != 0:
            return all_concat(value)
        leaves = containers.leaves(value, is_leaf=lambda item: not isinstance(item, Mapping))
        return all_concat(containers.replaced(value, {p: _emptied(v) for p, v in leaves.items()}))

    def __len__(self) -> int:
        settings = self._settings
        if settings.batch_size is None:
            return len(self._orders.sampler)
        if settings.presplit or not isinstance(self.dataset, Sized):
            raise TypeError("the loader of a stream has a length only if the whole stream has one")
        count = len(self.dataset if self._orders.sampler is None else self._orders.sampler)
        return len(orders.stops_of_batches(count, 0, settings.batch_size, settings.drop_last))

    def _length(self) -> int | None:
        return None if self._is_stream else len(self.dataset)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position. It fits any world size, unless the stream is presplit."""
        with self._local.lock:
            epoch, items, progress, _ = self._cursor.position_to_save()
            state: dict[str, Any] = {"seed": self._seed, "epoch": epoch, "position": items}
            if not self._is_stream:
                return state | {"length": self._length()}
            if progress is None and not self._settings.presplit:  # between two epochs
                own = streams.state_of(self.dataset)
                progress = None if own is None else [streams.fresh_progress([own])]
            # torch.distributed.checkpoint loads only the keys that a fresh loader has. It takes a
            # tuple for one value, and a list of dicts for many.
            filled = (streams.with_live_state(each, self.dataset) for each in progress or ())
            return state | {"streams": tuple(filled)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from `state`, with none of the items before it."""
        names = "seed", "epoch", "position"
        if not (isinstance(state, Mapping) and all(name in state for name in names)):
            raise ValueError(
                f"this isn't the state of a loader, which has the keys {', '.join(names)}"
            )
        seed, epoch, items = (_checks.integer(name, state[name], 0) for name in names)
        if items and self._is_stream != ("streams" in state):
            raise ValueError(
                f"the state is for another kind of data: a stream or map-style. {_RESTART_HINT}"
            )
        saved_length = state.get("length")
        length = self._length()
        if items and saved_length not in (None, length):
            if items < saved_length:
                raise ValueError(
                    f"the loader's state is from the middle of an epoch over {saved_length} items, "
                    f"and the data now has {length}, so some would be given twice. {_RESTART_HINT}"
                )
            items = max(items, length or 0)  # that epoch had given all of its items
        progress = list(state.get("streams") or ())
        is_usable = progress and (items or all(map(streams.is_fresh, progress)))
        self._seed = seed
        self._cursor = Cursor(Position(epoch, items, progress if is_usable else None, True))

    def __iter__(self) -> Any:
        settings = self._settings
        is_summed = settings.reduction == "sum"
        split = Split(get_rank(), get_world_size(), settings.micro_batch_size, is_summed)
        if settings.batch_size is not None:
            split.check_batch_size(settings.batch_size)
        training = training_state.current()
        training.seed_compiled_code()
        if not self.num_workers:  # only then can the data set's first GPU numbers be seeded
            devices.start_if_usable()
        self._cursor.leave_iteration()
        local = self._local
        has_others = transfer.rank_and_size()[1] > 1
        checks_data = has_others and not (local.has_compared_data or settings.presplit)
        if has_others and split.rank == 0 and not local.has_compared_data:
            local.labels_check = None if settings.count_of or is_summed else LabelsCheck()
        with training.ungathered.not_counting():
            is_seeded = self._agree_with_other_ranks()
            local.has_compared_data = True
            local.has_compared_weights |= is_seeded or not has_others
            read = self._read_stream if self._is_stream else self._read_indexed
            source = read(split, checks_data)
        batches = Batches(source, split, settings.count_of, self._cursor.position.items)
        return LoaderIterator(self._cursor, local, batches, split, self._seed)

    def _agree_with_other_ranks(self) -> bool:
        """Take rank 0's seed and position. Return whether the program has seeded torch."""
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
            "reduction": self._settings.reduction,
        }
        indices = [] if self._local.has_compared_data else same_data.indices_of(self.dataset)
        training = training_state.current()
        is_seeded = seeds.is_user_seed(training.iterations.user_torch_seed())
        position = tuple(self._cursor.position) if get_rank() == 0 else None
        own = self._seed, position, list(facts.values()), indices, is_seeded
        all_seeds, positions, all_facts, all_indices, are_seeded, samples = zip(
            *transfer.gather_small((*own, training.unaveraged.take_samples()), "make_loader"),
            strict=True,
        )
        if get_rank() == 0:
            training.unaveraged.compare(samples)
        for name, values in zip(facts, zip(*all_facts, strict=True), strict=True):
            containers.require_same("make_loader", name, dict(enumerate(values)))
        if any(each != all_indices[0] for each in all_indices):
            raise ValueError(same_data.DIFFERS.format("the Subset's choice of items"))
        self._seed = all_seeds[0]
        if positions[0]:  # with no group yet, a launcher's other ranks have only their own
            self._cursor.position = Position(*positions[0])
        return any(are_seeded)

    def _workers(self, **changes: Any) -> Workers:
        """Return the loader's workers, or with `changes` to their options, some for one use."""
        if self._local.workers and not changes:
            return self._local.workers
        if self._is_stream:
            workers = Workers(StreamReader(self.dataset, self._collate), self, **changes)
        else:
            workers = Workers(IndexedReader(self.dataset, self.collate_fn), self, **changes)
        if self.persistent_workers and not changes:
            self._local.workers = workers
        return workers

    def _read_indexed(self, split: Split, checks_data: bool) -> Source:
        order = self._orders.of(self._seed, self.epoch, self._length() or 0)
        items = self._cursor.position.items
        epoch = orders.rest_of(order, items, self._settings.batch_size, self._settings.drop_last)
        one = {"num_workers": min(self.num_workers, 1), "persistent_workers": False}
        extra_worker = functools.partial(self._workers, **one) if checks_data else None
        return IndexedSource(self._workers(), epoch, split, (self._seed, self.epoch), extra_worker)

    def _read_stream(self, split: Split, checks_data: bool) -> Source:
        batch_size, _, drop_last, presplit, *_ = self._settings
        assert batch_size
        streams.set_epoch(self.dataset, self.epoch)
        _, items, _, is_loaded = self._cursor.position
        progress = self._progress_to_start_from(split.world_size if presplit else 1)
        plan = streams.Plan(self._seed, self.epoch, split, batch_size, drop_last, presplit)
        return StreamSource(self._workers(), plan, progress, items, is_loaded, checks_data)

    def _progress_to_start_from(self, stream_count: int) -> list[Progress]:
        """Return where each stream's workers begin this iteration."""
        position = self._cursor.position
        saved = position.streams or []
        worker_count = max(self.num_workers, 1)
        saved_count = len(saved[0]["workers"]) if saved else worker_count
        fresh = [streams.fresh_progress([None] * worker_count)] * stream_count
        if position.items and saved:
            _require_same_readers((len(saved), saved_count), stream_count, self.num_workers)
            return saved
        if not saved:
            # A stream with a state may go on from where it is, so a peek has to put that back.
            if self._cursor.may_peek and not (self.num_workers or self._settings.presplit):
                before = [streams.fresh_progress([streams.state_of(self.dataset)])]
                self._cursor.position = position._replace(streams=before, is_loaded=True)
            return fresh
        # Between two epochs, a state that no longer fits is dropped, so the readers may change.
        if len(saved) != stream_count or saved_count not in (1, worker_count):
            return fresh
        if saved_count == worker_count and (self.persistent_workers or not self.num_workers):
            return saved
        states = [each["workers"][0]["state"] for each in saved]
        # Workers that last for one epoch start from copies of this process's stream.
        if states[0] is not None:
            self.dataset.load_state_dict(states[get_rank() % stream_count])  # type: ignore[attr-defined]
        return [streams.fresh_progress([state] * worker_count) for state in states]


def _require_same_readers(saved: tuple[int, int], stream_count: int, num_workers: int) -> None:
    """Raise an error unless a stream's state from mid-epoch fits these readers."""
    saved_streams, saved_workers = saved
    if saved_streams != stream_count:
        raise ValueError(
            f"the state is that of {saved_streams} ranks' own streams, and now there are "
            f"{stream_count}. With presplit, a checkpoint depends on the world size. "
            + _RESTART_HINT
        )
    if saved_workers != max(num_workers, 1):
        raise ValueError(
            f"the stream's state is that of {saved_workers} workers, and num_workers is now "
            f"{num_workers}, which gives other batches. {_RESTART_HINT}"
        )


def _emptied(value: Any) -> Any:
    """Return a tensor, array or list with no items. `all_concat` refuses any other value."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[:0] if is_sequence else value
