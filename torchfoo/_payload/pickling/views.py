"""Keeping numpy arrays tied to the arrays and tensors whose memory they share."""

import bisect
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy

from torchfoo._system.devices import as_tensor

Span = tuple[int, int]  # addresses: of the first byte, and past the last


def span_of(array: Any) -> Span:
    extents = [stride * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(extent for extent in extents if extent < 0)
    return start, start + sum(map(abs, extents)) + array.itemsize


def can_be_tied(array: Any) -> bool:
    return type(array) is numpy.ndarray and array.size > 0 and not array.dtype.hasobject


def reduce_view(array: Any, whole: Any) -> tuple[Any, ...]:
    """`whole` is contiguous, and has all of `array`'s memory."""
    offset = array.ctypes.data - whole.ctypes.data
    return _new_view, (
        whole,
        array.shape,
        array.dtype,
        offset,
        array.strides,
        array.flags.writeable,
    )


def _new_view(
    whole: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> Any:
    view = numpy.ndarray(shape, dtype, whole.reshape(-1, order="A"), offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def wholes_of(arrays: list[Any], storages: Collection[Any] = ()) -> dict[int, Any]:
    """For each array that shares its memory, by id: a contiguous array around it.

    `storages` are those of the tensors that may share theirs, as after `torch.from_numpy`.
    """
    return _wholes_among(arrays) | _storages_around(arrays, storages)


def _storages_around(arrays: list[Any], storages: Collection[Any]) -> dict[int, Any]:
    if not arrays:
        return {}
    wholes = sorted(map(_view_of, storages), key=lambda each: each.ctypes.data)
    starts = [whole.ctypes.data for whole in wholes]
    found = {}
    for array in filter(can_be_tied, arrays if wholes else ()):
        start, end = span_of(array)
        index = bisect.bisect(starts, start) - 1
        if index >= 0 and end <= starts[index] + wholes[index].nbytes:
            found[id(array)] = wholes[index]
    return found


class _StorageView(numpy.ndarray):
    """All of a storage's bytes. It unpickles as an array on the storage's copy."""

    storage: Any

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return _array_on, (as_tensor(self.storage),)


def _view_of(storage: Any) -> _StorageView:
    view = _array_on(as_tensor(storage)).view(_StorageView)
    view.storage = storage
    return view


def _array_on(tensor: Any) -> Any:
    return tensor.numpy()


def _wholes_among(arrays: list[Any]) -> dict[int, Any]:
    by_owner = defaultdict(list)
    for array in arrays:
        by_owner[id(_owner_of(array))].append(array)
    related = [array for family in by_owner.values() if len(family) > 1 for array in family]
    related = list(filter(can_be_tied, related))
    spans = sorted((span_of(each), index, each) for index, each in enumerate(related))
    groups: list[list[Any]] = []
    end_of_group = 0
    for (start, end), _, array in spans:
        if start >= end_of_group:
            groups.append([])
        groups[-1].append(array)
        end_of_group = max(end, end_of_group)
    wholes: dict[int, Any] = {}
    for group in groups:
        if len(group) > 1:
            whole = _array_around(group)
            wholes.update((id(array), whole) for array in group if array is not whole)
    return wholes


def _owner_of(array: Any) -> Any:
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
    """Bytes that belong to `owners`, in the form that numpy makes a view of."""

    def __init__(self, span: Span, owners: list[Any]) -> None:
        self.owners = owners
        start, end = span
        self.__array_interface__ = {
            "version": 3,
            "shape": (end - start,),
            "typestr": "u1",
            "data": (start, False),
        }
