"""Objects whose state isn't in attributes or items: how to see it change, read it and write it."""

import collections
import functools
import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._private import pytorch

COLLECTIONS = (list, set, collections.deque)
ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})
LRU_CACHE = type(functools.cache(len))


class Kind(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    digest: Callable[[Any], Any] | None = None  # left out, the pickle of `read` serves


def as_array(storage: Any) -> Any:
    # Through a slice, since `numpy()` forbids resizing the storage that it is called on.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage[:]).numpy()


def _checksum(array: Any, samples: int) -> int:
    stride = (array.size // samples) | 1  # odd, so that it meets every byte of a number
    return zlib.crc32((array if stride == 1 else array.flat[::stride]).tobytes())


def _digest_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_leaf:
        raise RuntimeError("a part of a graph can't be overwritten")
    storage = tensor.untyped_storage()
    # A write through `.data` leaves the version as it was.
    sample = _checksum(as_array(storage), 2048) if tensor.is_cpu else None
    hooks = [list(group) for group in pytorch.hooks(tensor).values()]
    return pytorch.version(tensor), storage.data_ptr(), tensor.requires_grad, sample, hooks


def _read_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    hooks = pytorch.hooks(tensor)
    return {"data": tensor.detach(), "requires_grad": tensor.requires_grad, **hooks}


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)


def _write_array(array: Any, sent: Any) -> None:
    if array.flags.writeable and array.shape == sent.shape:  # else it is the rank's own shard
        array[...] = sent


def _read_cached(func: Any) -> dict[str, Any]:
    """The plain values in the one object that a function like a cached `get_config()` holds."""
    code = getattr(func.__wrapped__, "__code__", None)
    if not code or code.co_argcount or code.co_kwonlyargcount or func.cache_info().currsize != 1:
        return {}
    held = func()
    values = held if type(held) is dict else getattr(held, "__dict__", {})
    return dict(values) if set(map(type, values.values())) <= ATOMS else {}


def _write_cached(func: Any, values: dict[str, Any]) -> None:
    if values:
        (held if type(held := func()) is dict else vars(held)).update(values)


_TENSOR = Kind(_read_tensor, set_attributes, _digest_tensor)
KINDS: dict[type, Kind] = {
    torch.Tensor: _TENSOR,
    torch.nn.Parameter: _TENSOR,
    numpy.ndarray: Kind(numpy.ndarray.view, _write_array, lambda a: _checksum(a, 1 << 17)),
    random.Random: Kind(random.Random.getstate, random.Random.setstate),
    torch.Generator: Kind(
        torch.Generator.get_state, torch.Generator.set_state, lambda g: g.get_state().tolist()
    ),
    numpy.random.RandomState: Kind(lambda r: r.get_state(), lambda r, state: r.set_state(state)),
    numpy.random.Generator: Kind(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)
    ),
    LRU_CACHE: Kind(_read_cached, _write_cached),
}


def digest(obj: object) -> Any:
    kind = KINDS[type(obj)]
    return kind.digest(obj) if kind.digest else pickle.dumps(kind.read(obj))


def write(obj: Any, value: Any) -> None:
    if isinstance(obj, COLLECTIONS):
        obj.clear()
        add = obj.update if isinstance(obj, set) else obj.extend
        add(value)
    else:
        KINDS[type(obj)].write(obj, value)
