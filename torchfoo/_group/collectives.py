"""Collectives on plain values, which take CPU or GPU data under any backend."""

import io
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._group.helpers import current_device, get_rank
from torchfoo._group.process_group import is_distributed

T = TypeVar("T")

_ON_NUMBERS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "min": min,
    "max": max,
}


def carrier(device: torch.device) -> torch.device:
    """Where the group's backend needs a tensor that is now on `device`."""
    config = dist.get_backend_config()
    if device.type != "cpu" and device == current_device() and f"{device.type}:" in config:
        return device
    return torch.device("cpu") if "cpu:" in config else current_device()


def _dumps(obj: object) -> bytes:
    torch.save(obj, buffer := io.BytesIO(), pickle_protocol=5)
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        # Left alone, a tensor would land on the sender's GPU.
        return storage if location == "cpu" else storage.to(device=current_device())

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def barrier() -> None:
    """Wait until every rank has got here."""
    if is_distributed():
        device = carrier(torch.device("cpu"))
        dist.barrier(device_ids=None if device.type == "cpu" else [device.index])


def broadcast(obj: T, src: int = 0) -> T:
    """Give every rank the `obj` of rank `src`."""
    src = _checks.integer("src", src, 0, dist.get_world_size() - 1 if is_distributed() else 0)
    if not is_distributed():
        return obj
    box = [_dumps(obj) if get_rank() == src else b""]
    dist.broadcast_object_list(box, src)
    return obj if get_rank() == src else _loads(box[0])


def _gather(obj: object) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, obj)
    return gathered


def all_gather(obj: T) -> list[T]:
    """Give every rank the list of all ranks' `obj`, by rank."""
    return list(map(_loads, _gather(_dumps(obj)))) if is_distributed() else [obj]


@overload
def all_reduce(value: torch.Tensor, op: str = "mean") -> torch.Tensor: ...
@overload
def all_reduce(value: float, op: str = "mean") -> float: ...
def all_reduce(value: Any, op: str = "mean") -> Any:
    """The `"sum"`, `"mean"`, `"min"` or `"max"` of all ranks' number or tensor, as a new one."""
    op = _checks.choice("op", op, tuple(_ON_NUMBERS))
    if isinstance(value, numbers.Number):  # as objects: one rank's 0 may meet another's 0.5
        return _ON_NUMBERS[op](_gather(value) if is_distributed() else [value])
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"all_reduce takes a number or a tensor, not {type(value).__name__}")
    exact = not (value.is_floating_point() or value.is_complex())
    # Add up in a wide type: half precision overflows, and booleans saturate.
    wide = torch.int64 if exact else torch.promote_types(value.dtype, torch.float32)
    device = carrier(value.device) if is_distributed() else value.device
    total = value.detach().to(device, wide, copy=True, memory_format=torch.contiguous_format)
    if is_distributed():
        dist.all_reduce(total, getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper()))
    if op == "mean":
        total = total / (dist.get_world_size() if is_distributed() else 1)
    return total.to(value.device, total.dtype if exact and op in ("sum", "mean") else value.dtype)


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block, and then the others do."""
    if get_rank() != 0:
        barrier()
    yield
    if get_rank() == 0:
        barrier()
