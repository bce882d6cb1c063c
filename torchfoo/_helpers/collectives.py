"""Collectives on plain values, which take CPU or GPU data under any backend."""

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import numpy
import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._group.process_group import can_communicate
from torchfoo._helpers import containers, transfer
from torchfoo._helpers.helpers import get_rank
from torchfoo._helpers.transfer import carrier, rank_and_size

T = TypeVar("T")

_NUMBER = numbers.Number | numpy.bool_
_ON_NUMBERS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "min": min,
    "max": max,
}


def barrier() -> None:
    """Wait until every rank has got here."""
    if can_communicate():
        device = carrier(torch.device("cpu"))
        dist.barrier(device_ids=None if device.type == "cpu" else [device.index])


def broadcast(obj: T, src: int = 0) -> T:
    """Give every rank the `obj` of rank `src`."""
    rank, size = rank_and_size()
    src = _checks.integer("src", src, 0, size - 1)
    if not can_communicate():
        return obj
    # A leaf's copy is a leaf like the one that `src` gets back, so it loses no gradient.
    pieces, layout = transfer.to_pieces(obj, watch_leaves=False) if rank == src else ([], [])
    layout = transfer.gather_small(layout)[src]
    pieces = pieces or transfer.allocate(layout)
    transfer.broadcast_into(pieces, src)
    return obj if rank == src else transfer.from_pieces(pieces)


def all_gather(obj: T) -> list[T]:
    """Give every rank the list of all ranks' `obj`, by rank."""
    if not can_communicate():
        return [obj]
    own, layout = transfer.to_pieces(obj, watch_leaves=True)
    by_rank = list(map(transfer.allocate, transfer.gather_small(layout)))
    transfer.gather_into(by_rank, own)
    del own
    return list(map(transfer.from_pieces, by_rank))


@overload
def all_reduce(value: float, op: str = "mean") -> float: ...
@overload
def all_reduce(value: T, op: str = "mean") -> T: ...
def all_reduce(value: Any, op: str = "mean") -> Any:
    """Combine all ranks' `value` into a new one. `op` is "sum", "mean", "min" or "max".

    Takes a number, a tensor or an array, or a dict, list or tuple of what it takes.
    """
    op = _checks.choice("op", op, tuple(_ON_NUMBERS))
    if isinstance(value, torch.Tensor):  # with no check, which would wait for the GPU
        return _reduce_tensor(value, op)
    own = containers.leaves(value)
    by_rank = transfer.gather_small({path: _describe(path, leaf) for path, leaf in own.items()})
    containers.require_same_paths("all_reduce", by_rank)
    results = {}
    for path in by_rank[0]:
        found = [described[path] for described in by_rank]
        if str not in map(type, found):  # numbers come as objects: a 0 may meet another's 0.5
            results[path] = _ON_NUMBERS[op](found)
            continue
        containers.require_same(
            "all_reduce", containers.label("value", path), dict(enumerate(found))
        )
        reduce: Any = _reduce_tensor if isinstance(own[path], torch.Tensor) else _reduce_array
        results[path] = reduce(own[path], op)
    return containers.replaced(value, results)


def _describe(path: containers.Path, leaf: Any) -> Any:
    """A number stands for itself. Of the rest, say what must be alike on all ranks."""
    if isinstance(leaf, _NUMBER):
        return leaf
    if torch.is_tensor(leaf) or (isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biufc"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    raise TypeError(
        "all_reduce takes a number or a tensor, an array of numbers, or a dict, list or tuple of "
        f"these, but {containers.label('value', path)} is a {type(leaf).__name__}"
    )


def _reduce_array(value: Any, op: str) -> Any:
    if op == "mean" and value.dtype.kind in "biu":
        value = value.astype(float)  # as numpy's own mean does
    native = numpy.array(value, value.dtype.newbyteorder("="))
    return _reduce_tensor(torch.from_numpy(native), op).numpy()


def _reduce_tensor(value: torch.Tensor, op: str) -> torch.Tensor:
    exact = not (value.is_floating_point() or value.is_complex())
    # Add up in a wide type: half precision overflows, and booleans saturate.
    wide = torch.int64 if exact else torch.promote_types(value.dtype, torch.float32)
    device = carrier(value.device) if can_communicate() else value.device
    total = value.detach().to(device, wide, copy=True, memory_format=torch.contiguous_format)
    if can_communicate():
        dist.all_reduce(total, getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper()))
    if op == "mean":
        total = total / rank_and_size()[1]
    return total.to(value.device, total.dtype if exact and op in ("sum", "mean") else value.dtype)


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block, and then the others do."""
    if get_rank() != 0:
        barrier()
    yield
    if get_rank() == 0:
        barrier()
