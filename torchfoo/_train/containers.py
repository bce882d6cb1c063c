"""These functions reach the values inside nested dicts, lists and tuples.

A path is the keys and indices that lead to one value.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Path = tuple[Any, ...]


def is_distributed_instance(value: object, package: str, name: str) -> bool:
    """Return `isinstance` for a class under `torch.distributed`, without its slow import."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{package}"), name, ()))


def is_plain_tensor(value: object) -> bool:
    """Return whether this is a dense tensor, and of no subclass."""
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested


def is_dtensor(value: object) -> bool:
    """Return whether this is a `DTensor`."""
    return is_distributed_instance(value, "tensor", "DTensor")


def is_dense(tensor: Any) -> bool:
    """Return whether this is a strided tensor that has all of its values in this rank."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or is_dtensor(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's class computes its values, as a quantized weight's does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def label(name: str, path: Path) -> str:
    """Return an expression like `name['key'][0]` for a path, for messages."""
    return name + "".join(f"[{key!r}]" for key in path)


def leaves(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    """Return the values inside nested containers, by path."""
    if not isinstance(value, Mapping | list | tuple) or (is_leaf and is_leaf(value)):
        return {(): value}
    if isinstance(value, Mapping):
        items: Iterable[tuple[Any, Any]] = value.items()
    else:
        items = enumerate(value)
    return {(k, *path): leaf for k, item in items for path, leaf in leaves(item, is_leaf).items()}


def replaced(value: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return a copy of `value` with `new` values at their paths."""
    if path in new:
        return new[path]
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            result[key] = replaced(item, new, (*path, key))
        return result
    if isinstance(value, list | tuple):
        items = [replaced(item, new, (*path, index)) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    return value


def require_same(function: str, what: str, by_rank: Mapping[int, Any]) -> None:
    """Raise a `ValueError` that names two ranks, unless all ranks' values are equal."""
    (first, expected), *others = by_rank.items()
    for rank, found in others:
        if found != expected:
            raise ValueError(
                f"{function}: the ranks differ in {what}: rank {first} has {expected}, "
                f"and rank {rank} has {found}"
            )


def require_same_paths(function: str, by_rank: list[dict[Path, Any]]) -> None:
    """Raise a `ValueError` unless all ranks' values have the same paths."""
    if any(paths.keys() != by_rank[0].keys() for paths in by_rank):
        labels = (sorted(label("value", path) for path in paths) for paths in by_rank)
        require_same(function, "their keys", dict(enumerate(labels)))
