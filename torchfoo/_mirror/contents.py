"""Tensors, arrays and random generators: how to digest their state, read it and write it."""

import bisect
import ctypes
import functools
import hashlib
import math
import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._pickling.reducers import LRU_CACHE, is_atom
from torchfoo._private import pytorch

_SMALL = 1 << 16  # bytes; an array up to this size is compared at every call


class Unread(Enum):
    """In place of a digest."""

    MAY_CHANGE = "on a GPU, say, so it is sent with every call that reaches it"
    SAME_FILE = "a mapped file, which a rank sees as the caller does"


class MappedFiles:
    """Tells which memory is a mapped file. Reading that could take minutes."""

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int, Unread]]:
        spans = []
        with suppress(OSError):  # only Linux lists them
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, flags, _, _, inode = line.split()[:5]
                if inode != b"0":
                    start, end = (int(number, 16) for number in span.split(b"-"))
                    is_shared_file = b"s" in flags and not line.endswith(b"(deleted)")
                    same = is_shared_file or b"w" not in flags
                    spans.append((start, end, Unread.SAME_FILE if same else Unread.MAY_CHANGE))
        return spans

    def find(self, address: int) -> Unread | None:
        index = bisect.bisect(self._spans, (address, math.inf)) - 1
        return self._spans[index][2] if index >= 0 and address < self._spans[index][1] else None


def _digest_memory(
    address: int, shape: Sequence[int], strides: Sequence[int], width: int, maps: MappedFiles | None
) -> bytes | Unread:
    """Of every element. `strides` and `width` are in bytes."""
    if 0 in shape:
        return b""
    if maps and (unread := maps.find(address)):
        return unread
    extents = [stride * (size - 1) for size, stride in zip(shape, strides, strict=True)]
    below, span = -sum(e for e in extents if e < 0), sum(map(abs, extents)) + width
    memory: Any = (ctypes.c_char * span).from_address(address - below)
    if span > math.prod(shape) * width:  # a column, say: leave out what is between its elements
        memory = numpy.ndarray(shape, f"V{width}", memory, below, strides).tobytes()
    return hashlib.sha1(memory, usedforsecurity=False).digest()


def _plain(tensor: torch.Tensor) -> Any:
    """Its attributes and methods, past whatever a subclass has put in their place."""
    return super(torch.Tensor, tensor)


def _outline(tensor: torch.Tensor) -> tuple[Any, ...]:
    plain = _plain(tensor)
    hooks = [list(group or ()) for group in pytorch.hooks(plain).values()]
    shape = None if plain.is_nested else tuple(plain.shape)
    return shape, plain.dtype, plain.device, plain.requires_grad, plain.is_leaf, hooks


def _gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return _plain(tensor).grad if _plain(tensor).is_leaf else None


def _is_in_plain_memory(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    plain = _plain(tensor)
    return not (is_wrapper or plain.is_nested) and plain.is_cpu and plain.layout == torch.strided


def _glance_at_tensor(tensor: torch.Tensor) -> Any:
    if _is_in_plain_memory(tensor) and _plain(tensor).nbytes <= _SMALL:
        return None
    return _outline(tensor), pytorch.version(_plain(tensor)), _gradient(tensor) is None


def _digest_tensor(tensor: torch.Tensor, maps: MappedFiles | None) -> Any:
    digests: list[Any] = [_outline(tensor)]
    for part in (tensor, _gradient(tensor)):
        if part is None or (plain := _plain(part)).is_meta:
            continue
        if not _is_in_plain_memory(part):
            return Unread.MAY_CHANGE
        strides = [stride * plain.itemsize for stride in plain.stride()]
        digest = _digest_memory(plain.data_ptr(), plain.shape, strides, plain.itemsize, maps)
        if isinstance(digest, Unread):
            return digest
        digests.append((strides, digest))
    return digests


def _read_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    flags = {"requires_grad": tensor.requires_grad, "grad": _gradient(tensor)}
    return {"data": tensor.detach(), **flags, **pytorch.hooks(tensor)}


def _write_tensor(tensor: torch.Tensor, sent: dict[str, Any]) -> None:
    if not tensor.is_leaf:  # the rank's import has worked it out, and only its values can be set
        sent = {"data": sent["data"]}
    elif not sent["requires_grad"]:  # ahead of the data, which may be integers
        tensor.requires_grad = False
    for name, value in sent.items():
        if value is not None or getattr(tensor, name) is not None:
            setattr(tensor, name, value)


def _plain_view(array: Any) -> Any:
    return numpy.ndarray.view(array, numpy.ndarray)


def _glance_at_array(array: Any) -> Any:
    view = _plain_view(array)
    return None if view.nbytes <= _SMALL else (view.shape, view.dtype.str)


def _digest_array(array: Any, maps: MappedFiles | None) -> Any:
    view = _plain_view(array)
    if issubclass(type(array), numpy.memmap) and array.mode not in ("c", None):
        return Unread.SAME_FILE
    digest = _digest_memory(view.ctypes.data, view.shape, view.strides, view.itemsize, maps)
    return digest if isinstance(digest, Unread) else (view.shape, view.strides, view.dtype, digest)


def _write_array(array: Any, sent: Any) -> None:
    if (array.shape, array.dtype) != (sent.shape, sent.dtype):
        raise ValueError(f"the rank's own is {array.dtype} of shape {array.shape}")
    array[...] = sent


def _read_cached(func: Any) -> dict[str, Any]:
    """The plain values in the one object that a function like a cached `get_config()` holds."""
    code = getattr(func.__wrapped__, "__code__", None)
    if not code or code.co_argcount or code.co_kwonlyargcount or func.cache_info().currsize != 1:
        return {}
    values = held if type(held := func()) is dict else {}
    with suppress(AttributeError):
        values = object.__getattribute__(held, "__dict__")
    return dict(values) if all(map(is_atom, values.values())) else {}


def _write_cached(func: Any, values: dict[str, Any]) -> None:
    if values:
        (held if type(held := func()) is dict else vars(held)).update(values)


class Contents(NamedTuple):
    """For one class. `read` gives what `write` takes."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    digest: Callable[[Any, MappedFiles | None], Any]
    # A quick sign of a change, for a large one that a call doesn't reach. `None` if it is small.
    glance: Callable[[Any], Any] = lambda obj: None


def _small(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Contents:
    return Contents(read, write, lambda obj, _: pickle.dumps(read(obj)))


_BY_CLASS: dict[type, Contents] = {
    torch.Tensor: Contents(_read_tensor, _write_tensor, _digest_tensor, _glance_at_tensor),
    numpy.ndarray: Contents(_plain_view, _write_array, _digest_array, _glance_at_array),
    torch.Generator: Contents(
        torch.Generator.get_state,
        torch.Generator.set_state,
        lambda generator, _: _digest_tensor(torch.Generator.get_state(generator), None),
    ),
    random.Random: _small(random.Random.getstate, random.Random.setstate),
    numpy.random.RandomState: _small(
        numpy.random.RandomState.get_state, numpy.random.RandomState.set_state
    ),
    numpy.random.Generator: _small(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)
    ),
    LRU_CACHE: _small(_read_cached, _write_cached),
}


def of(kind: type) -> Contents | None:
    return next((found for cls, found in _BY_CLASS.items() if issubclass(kind, cls)), None)
