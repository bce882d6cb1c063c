"""This module splits data between the ranks, and joins their results."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch.utils.data import IterableDataset, Subset

from torchfoo._system.devices import CPU
from torchfoo._train import containers, per_rank, training_state
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.basic import all_gather, all_reduce
from torchfoo._train.current_rank import current_device, get_rank, get_world_size

T = TypeVar("T")


def shard(data: Any) -> Any:
    """Return this rank's contiguous share of some data. This is not a collective.

    Nothing is padded or dropped, so sizes differ by at most one, and a share may be empty.

    Args:
        data: A sequence, tensor, array or map-style data set.

    Returns:
        A slice of a built-in sequence, tensor, array or pandas object, and otherwise a `Subset`.

    Raises:
        TypeError: If `data` has no length, or can't be indexed by position.

    Example:
        >>> list(tfoo.launch(tfoo.shard, ([0, 1, 2, 3, 4],), world_size=2))
        [[0, 1, 2], [3, 4]]
    """
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not indexed or isinstance(data, Mapping | IterableDataset) or getattr(data, "ndim", 1) == 0:
        raise TypeError(
            "shard takes a sequence, tensor, array or map-style data set, whose items have "
            f"positions; this {type(data).__name__} has none"
        )
    positions = share_of(range(len(data)), get_rank(), get_world_size())
    share = _cut(data, positions)
    per_rank.note_share(data, share)
    return share


def _cut(data: Any, positions: range) -> Any:
    if isinstance(data, list | tuple | range | str | bytes | torch.Tensor | numpy.ndarray):
        return data[positions.start : positions.stop]
    if hasattr(data, "iloc"):  # pandas indexes by label
        return data.iloc[positions.start : positions.stop]
    return Subset(data, positions)


def share_of(positions: range, rank: int, world_size: int) -> range:
    """Return the rank's contiguous part of `positions`. The first ranks get the extra items."""
    size, extra = divmod(len(positions), world_size)
    start = rank * size + min(rank, extra)
    return positions[start : start + size + (rank < extra)]


class _ValueInfo(NamedTuple):
    """This holds what the other ranks need to know of one rank's value in `all_concat`."""

    kind: str  # "tensor", "array", "list", "tuple", or what it is instead
    length: int | None = None  # None if it can't be joined
    dtype: Any = None
    item_shape: tuple[int, ...] = ()
    on_gpu: bool = False
    needs_grad: bool = False


def all_concat(value: T) -> T:
    """Join all ranks' values along their first dimension, in rank order.

    This is a collective. Gradients flow back to each rank's tensor, in another collective.

    Args:
        value: A tensor, array or list, or a dict of these. Its length may differ between ranks.

    Returns:
        The joined value, on every rank. For a dict, each entry is joined.

    Raises:
        TypeError: If a rank gives anything else, such as a scalar or a sparse tensor.
        ValueError: If the ranks differ in keys, types, dtypes or the shape of an item.

    Example:
        >>> @tfoo.parallelize(2)
        ... def squares():
        ...     return tfoo.all_concat([x * x for x in tfoo.shard(range(5))])
        >>> squares()
        [0, 1, 4, 9, 16]
    """
    own = containers.leaves(value, is_leaf=lambda item: not isinstance(item, Mapping))
    by_rank = transfer.gather_small(
        {path: tuple(_describe(leaf)) for path, leaf in own.items()}, "all_concat"
    )
    containers.require_same_paths("all_concat", by_rank)
    results = {
        path: _join(
            containers.label("value", path), own[path], [_ValueInfo(*of[path]) for of in by_rank]
        )
        for path in by_rank[0]
    }
    return containers.replaced(value, results)


def _describe(leaf: Any) -> _ValueInfo:
    if isinstance(leaf, list | tuple):
        return _ValueInfo("list" if isinstance(leaf, list) else "tuple", len(leaf))
    if not isinstance(leaf, torch.Tensor | numpy.ndarray) or containers.is_dtensor(leaf):
        return _ValueInfo(type(leaf).__name__)
    if leaf.ndim == 0:
        return _ValueInfo("scalar, with no first dimension")
    if isinstance(leaf, numpy.ndarray):
        dtype = "text" if leaf.dtype.kind in "SU" else str(leaf.dtype)  # of any width
        return _ValueInfo("array", len(leaf), dtype, leaf.shape[1:])
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
        return _ValueInfo("sparse, nested or quantized tensor")
    needs_grad = leaf.requires_grad and torch.is_grad_enabled()
    shape = tuple(leaf.shape[1:])
    return _ValueInfo("tensor", len(leaf), leaf.dtype, shape, not leaf.is_cpu, needs_grad)


def _join(label: str, own: Any, shares: list[_ValueInfo]) -> Any:
    for rank, share in enumerate(shares):
        if share.length is None:
            raise TypeError(
                "all_concat takes a tensor, array or list, or a dict of these, but on rank "
                f"{rank} {label} is a {share.kind}. all_gather takes any value"
            )
    # An empty share fits any other, since a rank with no items can't know their shape.
    filled = {rank: share for rank, share in enumerate(shares) if share.length} or {0: shares[0]}
    for what, field in ("type", "kind"), ("dtype", "dtype"), ("items' shape", "item_shape"):
        found = {rank: getattr(share, field) for rank, share in filled.items()}
        containers.require_same("all_concat", f"the {what} of {label}", found)
    template = next(iter(filled.values()))
    if template.kind == "tensor":
        return _join_tensors(own, template, shares)
    parts = [part for rank, part in enumerate(all_gather(own)) if rank in filled]
    if template.kind == "array":
        return numpy.concatenate(parts)
    return (list if template.kind == "list" else tuple)(itertools.chain(*parts))


def _join_tensors(own: Any, template: _ValueInfo, shares: list[_ValueInfo]) -> torch.Tensor:
    rank, size = transfer.rank_and_size()
    lengths = [share.length or 0 for share in shares]
    device = current_device() if template.on_gpu else CPU  # the same on all ranks, for the backend
    result = torch.empty(sum(lengths), *template.item_shape, dtype=template.dtype, device=device)
    parts = result.split(lengths)
    if len(own):
        parts[rank].copy_(own.detach())
    if size > 1 and result.numel():
        transfer.gather_in_place([part.view(-1).view(torch.uint8) for part in parts])
    result = result.to(own.device if len(own) else device)
    differentiable = result.is_floating_point() or result.is_complex()
    if not (differentiable and any(share.needs_grad for share in shares)):
        return result
    if not shares[rank].needs_grad:  # this rank must still join the backward pass
        own = parts[rank].detach().requires_grad_()
    start = sum(lengths[:rank])
    return _PassGradientBack.apply(own, [result], slice(start, start + lengths[rank]))


class _PassGradientBack(torch.autograd.Function):
    """A share's gradient is the sum of what all ranks' losses give it.

    Averaging then divides by the number of ranks, which leaves the gradient of their mean loss.
    """

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, boxed: list[torch.Tensor], rows: slice) -> Any:
        """Return the joined tensor, which `boxed` holds."""
        ctx.rows = rows
        ctx.shape = own.shape
        ctx.device = own.device
        averager = training_state.current().averager
        if averager:
            averager.collectives_in_backward.add(ctx)
        return boxed[0]  # were it an input itself, autograd would forbid changing it in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """Sum the gradient over all ranks, and return this rank's rows of it."""
        training = training_state.current()
        training.iterations.note_gathered_loss()
        if training.averager:
            training.averager.collectives_in_backward.discard(ctx)
        share = all_reduce(gradient, "sum")[ctx.rows]
        return share.reshape(ctx.shape).to(ctx.device, copy=True), None, None
