"""This module keeps numpy arrays and tensors that share memory sharing it after pickling."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy
import torch

from torchfoo._system.devices import as_tensor
from torchfoo._system.private import pytorch

Span = tuple[int, int]  # addresses: of the first byte, and past the last


def span_of(array: Any) -> Span:
    """Return the address range of the array's memory."""
    extents = [stride * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(extent for extent in extents if extent < 0)
    return start, start + sum(map(abs, extents)) + array.itemsize


def can_be_view(array: Any) -> bool:
    """Return whether the array can be rebuilt as a view: plain, nonempty, and free of objects."""
    return type(array) is numpy.ndarray and array.size > 0 and not array.dtype.hasobject


def reduce_view(array: Any, base_array: Any) -> tuple[Any, ...]:
    """Reduce `array` as a view of `base_array`, which is contiguous and covers it."""
    offset = array.ctypes.data - base_array.ctypes.data
    return _new_view, (
        base_array,
        array.shape,
        array.dtype,
        offset,
        array.strides,
        array.flags.writeable,
    )


def _new_view(
    base_array: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> Any:
    view = numpy.ndarray(shape, dtype, base_array.reshape(-1, order="A"), offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def storage_in(base_array: Any, offset: int, size: int) -> torch.UntypedStorage:
    """Return a storage on `size` bytes of a contiguous array."""
    view = _new_view(base_array, (size,), numpy.uint8, offset, (1,), writeable=True)
    return torch.from_numpy(view).untyped_storage()


def base_arrays_of(arrays: list[Any], storages: Collection[Any] = ()) -> dict[int, Any]:
    """Map each array and storage that shares its memory to a contiguous array that covers it.

    `storages` are those of the tensors that may share theirs, as after `torch.from_numpy`. The key
    of an array is its id, and that of a storage its `storage_identity`.
    """
    # They go first, so that a storage becomes the base of an array that has the same bytes.
    candidates = [_view_of(storage) for storage in storages if storage.nbytes()]
    if not candidates:
        arrays = _with_a_common_owner(arrays)
    candidates += filter(can_be_view, arrays)
    base_arrays = {}
    for group in _overlapping(candidates):
        base_array = _array_around(group)
        base_arrays.update({_key_of(each): base_array for each in group if each is not base_array})
    return base_arrays


def _key_of(array: Any) -> int:
    return pytorch.storage_identity(array.storage) if type(array) is _StorageView else id(array)


class _StorageView(numpy.ndarray):
    """This array views all of a storage's bytes. It unpickles as an array on the storage's copy."""

    storage: Any

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return _array_on, (as_tensor(self.storage),)


def _view_of(storage: Any) -> _StorageView:
    view = _array_on(as_tensor(storage)).view(_StorageView)
    view.storage = storage
    return view


def _array_on(tensor: Any) -> Any:
    return tensor.numpy()


def _with_a_common_owner(arrays: list[Any]) -> list[Any]:
    """Return the arrays that share an owner, which is much quicker than comparing addresses."""
    by_owner = defaultdict(list)
    for array in arrays:
        by_owner[id(owner_of(array))].append(array)
    return [array for family in by_owner.values() if len(family) > 1 for array in family]


def _overlapping(arrays: list[Any]) -> list[list[Any]]:
    """Return the groups of two or more overlapping arrays. A group's memory has no gap."""
    spans = sorted((span_of(each), index, each) for index, each in enumerate(arrays))
    groups: list[list[Any]] = []
    end_of_group = 0
    for (start, end), _, array in spans:
        if start >= end_of_group:
            groups.append([])
        groups[-1].append(array)
        end_of_group = max(end, end_of_group)
    return [group for group in groups if len(group) > 1]


def owner_of(array: Any) -> Any:
    """Return the object that owns the array's memory."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _array_around(group: list[Any]) -> Any:
    starts, ends = zip(*map(span_of, group), strict=True)
    span = min(starts), max(ends)
    for array in group:
        if array.flags.forc and array.flags.writeable and span_of(array) == span:
            return array
    return numpy.asarray(_Memory(span, group))


class _Memory:
    """This exposes bytes that belong to `owners`, so that numpy can make a view of them."""

    def __init__(self, span: Span, owners: list[Any]) -> None:
        self.owners = owners
        start, end = span
        self.__array_interface__ = {
            "version": 3,
            "shape": (end - start,),
            "typestr": "u1",
            "data": (start, False),
        }
