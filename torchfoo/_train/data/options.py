"""Check `make_loader`'s arguments."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, IterableDataset

from torchfoo import _checks


class Settings(NamedTuple):
    """The arguments of `make_loader` that decide its batches and their weights."""

    batch_size: int | None
    micro_batch_size: int | None
    drop_last: bool
    presplit: bool
    count_of: Callable[[Any], Any] | None
    reduction: str

    def checked(self) -> "Settings":
        """Return these settings in their clean form, or raise an error that names the bad one."""
        batch_size, micro_batch_size, drop_last, presplit, count, reduction = self
        if batch_size is not None:
            batch_size = _checks.integer("batch_size", batch_size, 1)
        if micro_batch_size is not None:
            micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1)
        if not (count is None or callable(count)):
            raise TypeError(f"count must be a function of a collated batch, not {count!r}")
        reduction = _checks.choice("reduction", reduction, ("mean", "sum"))
        if count and reduction == "sum":
            raise ValueError('count is for a loss that is a mean. With reduction="sum", omit it')
        drop_last = _checks.flag("drop_last", drop_last)
        presplit = _checks.flag("presplit", presplit)
        return Settings(batch_size, micro_batch_size, drop_last, presplit, count, reduction)


def is_stream(data: Any) -> bool:
    """Return whether `data` is a stream, and not a map-style data set. It must be one of them."""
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


def check_order(
    data: Any, settings: Settings, shuffle: bool, sampler: Any, batch_sampler: Any
) -> None:
    """Raise an error unless exactly one thing decides the items' order, and one their batches."""
    if not is_stream(data):
        if settings.presplit:
            raise ValueError(
                "presplit is for a stream. Give every rank all of a map-style data set"
            )
    elif shuffle or sampler is not None or batch_sampler is not None:
        raise ValueError(
            "a stream decides its own order, so leave out shuffle, sampler and batch_sampler"
        )
    if isinstance(getattr(batch_sampler, "sampler", sampler), DistributedSampler):
        raise ValueError(
            "make_loader splits each batch itself. Leave the DistributedSampler out, and pass "
            "shuffle=True"
        )
    if batch_sampler is not None:
        if settings.batch_size is not None or sampler is not None or shuffle or settings.drop_last:
            raise ValueError(
                "the batch_sampler makes the batches, so leave out batch_size, shuffle, sampler "
                "and drop_last"
            )
    elif sampler is not None and not isinstance(sampler, Sized):
        raise TypeError("make_loader needs a sampler that has a length: that of one epoch")
    elif sampler is not None and shuffle:
        raise ValueError("the sampler decides the order, so leave shuffle out")
    elif settings.batch_size is None:
        raise TypeError("make_loader needs a batch_size, or a batch_sampler")
