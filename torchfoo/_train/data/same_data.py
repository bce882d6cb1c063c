"""Compare a few items between ranks, by small summaries of them."""

import dataclasses
import math
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import Subset

from torchfoo._system.devices import CPU

Summary = list[tuple[float, ...]]  # for each tensor, number or text in an item

DIFFERS = (
    "make_loader needs the same data in every rank, but {} differs between them, as after a "
    "random_split or a shuffle with no seed, or with a seed for each rank. Give all ranks the same "
    "seed ahead of it, or prepare the data in the caller"
)
STREAM_DIFFERS = (
    "make_loader has every rank read the whole stream, but its first batch differs between them. "
    "Give the stream the same seed in every rank. If each rank reads its own stream, pass "
    "presplit=True"
)
_MAX_LEAVES = 2000  # of an item
_MAX_NUMBERS = 1 << 16  # that are read of a tensor
_ITEMS_PER_BATCH = 16


def summarize(item: Any) -> Summary:
    """Return a few numbers for each tensor, number and text in the item."""
    summary = []
    for leaf in _leaves(item, depth=8):
        summary.append(leaf)
        if len(summary) == _MAX_LEAVES:
            break
    return summary


def _leaves(value: Any, depth: int) -> Iterator[tuple[float, ...]]:
    """Summarize each part, except for objects of unknown classes, which may rightly differ."""
    if isinstance(value, str | bytes):
        if not _is_path(value):
            data = value.encode(errors="replace") if isinstance(value, str) else value
            yield divmod(zlib.crc32(data), 1 << 12)  # small enough to be compared exactly
    elif isinstance(value, numbers.Integral):
        yield divmod(int(value) % (1 << 24), 1 << 12)
    elif isinstance(value, numbers.Real):
        yield (float(value),)
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            yield _of_tensor(value)
    elif hasattr(value, "__array_interface__"):  # an array, or an image
        array = numpy.asarray(value)
        if array.dtype.kind in "biuf":
            yield _of_numbers(array.flat[:: array.size // _MAX_NUMBERS | 1], array.size)
    elif depth:
        for part in _parts_of(value):
            yield from _leaves(part, depth - 1)


def _parts_of(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return value
    return ()


def _is_path(text: str | bytes) -> bool:
    """Return whether this names a file, which each host may keep in another place."""
    return len(text) < 4096 and (os.path.isabs(text) or os.path.exists(text))


def _of_tensor(tensor: torch.Tensor) -> tuple[float, ...]:
    sample = tensor.detach().flatten()[:: tensor.numel() // _MAX_NUMBERS | 1].to(CPU)
    if sample.is_quantized or sample.is_complex():
        return (tensor.numel(),)
    return _of_numbers(sample.double().numpy(), tensor.numel())


def _of_numbers(sample: Any, size: int) -> tuple[float, ...]:
    """Summarize numbers by sums of positive terms, in which a host's rounding can't show."""
    values = numpy.nan_to_num(numpy.asarray(sample, float), posinf=0, neginf=0)
    weights = 1 + numpy.arange(len(values)) % 7
    positive = values.clip(min=0)
    negative = -values.clip(max=0)
    spread = values.max(initial=0) - values.min(initial=0)
    return size, float(positive @ weights), float(negative @ weights), float(spread)


def are_close(first: Summary, second: Summary) -> bool:
    """Return whether two summaries agree except for rounding."""
    return len(first) == len(second) and all(map(_are_leaves_close, first, second))


def _are_leaves_close(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    if len(first) != len(second):
        return False
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-9) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )


def summarize_batch(items: list[Any]) -> list[Summary]:
    """Summarize the first few of these items."""
    return list(map(summarize, items[:_ITEMS_PER_BATCH]))


def do_batches_differ(by_rank: list[list[Summary] | None]) -> bool:
    """Return whether the ranks' first batches of a stream differ by more than noise.

    A stream can't be read twice, to see whether it adds noise with a generator of its own. So
    batches count as the same if a part that varies between their items, like a label, agrees.
    """
    first, *others = by_rank
    if first is None or None in others:
        return by_rank != [None] * len(by_rank)
    return not all(other is not None and _are_batches_close(first, other) for other in others)


def _are_batches_close(first: list[Summary], second: list[Summary]) -> bool:
    if len(first) != len(second):
        return False
    if all(map(are_close, first, second)):
        return True
    columns, other_columns = (list(map(list, zip(*each, strict=False))) for each in (first, second))
    # In a long list, like one of tokens, some position may agree by chance.
    needed = math.ceil(len(columns) / 4)
    agreeing = [
        column
        for column, other in zip(columns, other_columns, strict=False)
        if len(set(column)) > 1 and are_close(column, other)
    ]
    return len(agreeing) >= max(needed, 1)


def indices_of(data: Any) -> list[int]:
    """Return a digest of each `Subset`'s indices, which shows a split that differs."""
    digests = []
    while isinstance(data, Subset):
        indices = data.indices
        sample = indices[:: len(indices) // 1000 | 1]
        digests.append(zlib.crc32(repr(numpy.asarray(sample).tolist()).encode()))
        data = data.dataset
    return digests
