"""These collectives work on plain values, and take CPU or GPU data under any backend."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy
import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._system import devices
from torchfoo._system.process_group import can_communicate
from torchfoo._train import containers
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.transfer import backend_device, rank_and_size

T = TypeVar("T")

_NUMBER = numbers.Number | numpy.bool_
_OPS = ("sum", "mean", "min", "max")
_TINY = 12  # elements
_SIGN_BIT = -(2**63)


def barrier() -> None:
    """Wait until every rank has called this. It is a collective, and does nothing with no group."""
    if can_communicate():
        device = backend_device(torch.device("cpu"))
        if device.type == "cpu":
            dist.barrier()
        else:
            dist.barrier(device_ids=[device.index])


def broadcast(obj: T, src: int = 0) -> T:
    """Give every rank the object of rank `src`. This is a collective.

    Args:
        obj: Anything picklable, except a sharded tensor. Only that of rank `src` is used.
        src: The rank that sends.

    Returns:
        `obj` itself on rank `src`, and a copy on the others. Copies pass no gradient back.

    Raises:
        TypeError: If `obj` holds a sharded tensor.
        ValueError: If there is no rank `src`.
    """
    rank, size = rank_and_size()
    src = _checks.integer("src", src, 0, size - 1)
    if not can_communicate():
        return obj
    # A leaf's copy is a leaf like the one that `src` gets back, so it loses no gradient.
    if rank == src:
        buffers, layout = transfer.to_buffers(obj, watch_leaves=False)
    else:
        buffers = []
        layout = []
    is_sharded = rank == src and _has_dtensors(obj)
    layout, is_sharded = transfer.gather_small((layout, is_sharded), "broadcast")[src]
    if is_sharded:
        raise TypeError(
            f"broadcast can't take a sharded tensor, since every rank would get rank {src}'s shard "
            "in the place of its own. Leave those out, or gather them with full_tensor()"
        )
    buffers = buffers or transfer.allocate(layout)
    transfer.broadcast_into(buffers, src)
    return obj if rank == src else transfer.from_buffers(buffers)


def _has_dtensors(obj: object) -> bool:
    if "torch.distributed.tensor" not in sys.modules:  # then a long list needn't be gone through
        return False
    return any(map(containers.is_dtensor, containers.leaves(obj).values()))


def all_gather(obj: T) -> list[T]:
    """Give every rank the list of all ranks' objects. This is a collective.

    Args:
        obj: This rank's object, which may be anything picklable.

    Returns:
        Copies of the objects, by rank, which pass no gradient back. With no group it is `[obj]`.
    """
    if not can_communicate():
        return [obj]
    own, layout = transfer.to_buffers(obj, watch_leaves=True)
    by_rank = list(map(transfer.allocate, transfer.gather_small(layout, "all_gather")))
    transfer.gather_into(by_rank, own)
    del own
    return list(map(transfer.from_buffers, by_rank))


@overload
def all_reduce(value: float, op: str = "mean") -> float: ...
@overload
def all_reduce(value: T, op: str = "mean") -> T: ...
def all_reduce(value: Any, op: str = "mean") -> Any:
    """Combine all ranks' values into a new one. This is a collective.

    Args:
        value: A number, a tensor or an array, or nested dicts, lists and tuples of these.
        op: `"sum"`, `"mean"`, `"min"` or `"max"`.

    Returns:
        What torch or numpy would give for the stacked values. It has the form of `value`, is on the
        same device, and has no gradient.

    Raises:
        TypeError: If `value` holds anything else.
        ValueError: If `op` is unknown, or, on every rank, if the ranks' values don't fit together.
            A lone GPU tensor isn't waited for, so its error may come later in the call.

    Example:
        >>> @tfoo.parallelize(2)
        ... def mean_loss():
        ...     return tfoo.all_reduce({"loss": 1.0 + tfoo.get_rank()})
        >>> mean_loss()
        {'loss': 1.5}
    """
    op = _checks.choice("op", op, _OPS)
    is_one_tensor = isinstance(value, torch.Tensor)
    if is_one_tensor and (torch.compiler.is_compiling() or devices.is_capturing()):
        return _reduce_tensor(value, op)  # a graph can hold no check
    own = containers.leaves(value)
    described = {path: _describe(leaf) for path, leaf in own.items()}
    if is_one_tensor and not value.is_cpu and can_communicate():
        transfer.gather_later((described, None), "all_reduce", _require_compatible_later)
        return _reduce_tensor(value, op)
    # A tiny tensor travels with its description, which saves a second collective.
    is_tiny = containers.is_plain_tensor(value) and value.is_cpu and 0 < value.numel() <= _TINY
    elements = value.tolist() if is_tiny and value.dtype.is_floating_point else None
    gathered = transfer.gather_small((described, elements), "all_reduce")
    by_rank, rows = zip(*gathered, strict=True)
    if None not in rows and by_rank.count(described) == len(by_rank):
        return value.new_tensor(_reduce_elements(rows, op))
    _require_compatible(by_rank)
    results = {}
    for path, first in by_rank[0].items():
        if isinstance(first, _NUMBER):
            results[path] = _reduce_numbers([each[path] for each in by_rank], op)
        elif isinstance(own[path], torch.Tensor):
            results[path] = _reduce_tensor(own[path], op)
        else:
            results[path] = _reduce_array(own[path], op)
    return containers.replaced(value, results)


def _require_compatible_later(by_rank: list[Any]) -> None:
    _require_compatible([described for described, _ in by_rank])


def _require_compatible(by_rank: Sequence[dict[containers.Path, Any]]) -> None:
    """Raise unless the ranks' values can be reduced together.

    Numbers needn't be of one type: one rank may have 0 and another 0.5.
    """
    for path, found in (item for each in by_rank for item in each.items()):
        if type(found) is list:
            raise TypeError(
                "all_reduce takes a number or a tensor, an array of numbers, or a dict, list or "
                f"tuple of these, but {containers.label('value', path)} is a {found[0]}"
            )
    containers.require_same_paths("all_reduce", list(by_rank))
    for path in by_rank[0]:
        found = {rank: each[path] for rank, each in enumerate(by_rank)}
        if str in map(type, found.values()):
            containers.require_same("all_reduce", containers.label("value", path), found)


def _describe(leaf: Any) -> Any:
    """Return a number as it is, and for any other value what must be the same on all ranks."""
    if isinstance(leaf, _NUMBER):
        return leaf
    if torch.is_tensor(leaf) or (isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biufc"):
        text = f"{leaf.dtype} of shape {tuple(leaf.shape)}"
        # With a backend for each type of device, a CPU tensor would never meet a GPU's.
        if isinstance(leaf, numpy.ndarray) or leaf.is_cpu:
            return text
        return f"{text} on a GPU" if can_communicate() and _has_own_backend(leaf.device) else text
    return [type(leaf).__name__]  # every rank must learn of it, and refuse it


def _has_own_backend(device: torch.device) -> bool:
    return backend_device(device) != backend_device(devices.CPU) and devices.uses_nccl(
        dist.get_backend_config()
    )


def _reduce_numbers(values: list[Any], op: str) -> Any:
    if any(isinstance(value, numpy.generic) for value in values):
        return getattr(numpy, op)(values)
    return _reduce_builtins(values, op)


def _reduce_elements(rows: Sequence[Any], op: str) -> Any:
    """Reduce numbers, or nested lists of them element by element."""
    if type(rows[0]) is list:
        return [_reduce_elements(column, op) for column in zip(*rows, strict=True)]
    return _reduce_builtins(rows, op)


def _reduce_builtins(values: Sequence[Any], op: str) -> Any:
    if op in ("sum", "mean"):
        return sum(values) if op == "sum" else sum(values) / len(values)
    nans = [value for value in values if value != value]
    return nans[0] if nans else (min if op == "min" else max)(values)


def _reduce_array(value: Any, op: str) -> Any:
    if op == "mean" and value.dtype.kind in "biu":
        value = value.astype(float)  # as numpy's own mean does
    native = numpy.array(value, value.dtype.newbyteorder("="))
    result = _reduce_tensor(torch.from_numpy(native), op).numpy()
    return result.view(numpy.uint64) if op == "sum" and value.dtype.kind == "u" else result


def _reduce_tensor(value: torch.Tensor, op: str) -> torch.Tensor:
    # Work in a wide type: half precision overflows, and booleans saturate.
    if value.is_floating_point() or value.is_complex():
        wide = torch.promote_types(value.dtype, torch.float32)
        dtype = value.dtype
    elif op == "mean":
        wide = torch.float64
        dtype = torch.get_default_dtype()
    else:
        wide = torch.int64
        dtype = torch.int64 if op == "sum" else value.dtype
    device = backend_device(value.device) if can_communicate() else value.device
    total = value.detach().to(device, wide, copy=True, memory_format=torch.contiguous_format)
    if can_communicate() and op in ("min", "max"):
        total = _extreme(total, op, is_unsigned=value.dtype == torch.uint64)
    elif can_communicate():
        dist.all_reduce(total)
    if op == "mean":
        _, world_size = rank_and_size()
        total = total / world_size
    return total.to(value.device, dtype)


def _extreme(own: torch.Tensor, op: str, is_unsigned: bool) -> torch.Tensor:
    backends_op = getattr(dist.ReduceOp, op.upper())
    if own.is_floating_point():  # backends may drop a NaN, so a flag goes along
        flag = 1 if op == "max" else -1
        both = torch.stack([own, own.isnan().to(own.dtype) * flag])
        dist.all_reduce(both, backends_op)
        return both[0].masked_fill(both[1] != 0, torch.nan)
    flip = _SIGN_BIT if is_unsigned else 0  # gives signed numbers in the same order
    own = own ^ flip
    dist.all_reduce(own, backends_op)
    return own ^ flip
