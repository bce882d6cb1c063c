"""This module numbers a rank's *known* objects: those of one call that the caller has too."""

import bisect
import itertools
import math
from collections.abc import Container, Iterable
from types import FunctionType
from typing import Any

import numpy
import torch

from torchfoo._payload.pickling import payloads, scripts, views
from torchfoo._payload.state import object_numbers, parts
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, Handle, Snapshot, by_class, storage_of
from torchfoo._system.private import cpython


def unpickled(unpacked: payloads.Unpacked, before: object = None) -> dict[int, Any]:
    """Return a payload's objects by memo index, stopping at the object `before`."""
    if unpacked.unpickler is None:
        return {}
    memo = cpython.unpickled_objects(unpacked.unpickler)
    while before is not None and memo.popitem()[1] is not before:
        pass
    return object_numbers.numbered_objects(memo, set(map(id, unpacked.definitions)))


def namespaces_of(unpacked: payloads.Unpacked) -> list[dict[str, Any]]:
    """Return the globals of the payload's functions and of the scripts' stand-in modules.

    These dicts are in the rank's memo, but the caller's object at the same index isn't a dict.
    """
    functions = [each for each in unpacked.definitions if type(each) is FunctionType]
    return [*(each.__globals__ for each in functions), *map(vars, scripts.stand_ins.values())]


def drop_temporaries(table: dict[int, Any]) -> None:
    """Remove the objects that only unpickling needed, such as each instance's state dict."""
    # A tensor holds its gradient in C++, which Python's reference count doesn't show.
    grads = [table[index].grad for index in _keys_of_tensors(table) if table[index].is_leaf]
    cpython.drop_unreferenced(table)
    del grads


def _keys_of_tensors(table: dict[int, Any]) -> list[int]:
    classes = list(map(type, table.values()))
    of_tensors = {cls for cls in set(classes) if issubclass(cls, torch.Tensor)}
    if not of_tensors:
        return []
    return list(itertools.compress(table, map(of_tensors.__contains__, classes)))


def _is_pure_function(obj: Any) -> bool:
    if parts.kind_of(obj) is not Kind.FUNCTION:
        return False
    return not (obj.__closure__ or scripts.assigned_globals(obj.__code__))


class _Numbers:
    """A map from ids to numbers. It is built lazily, since that is slow for a million objects."""

    def __init__(self, entries: dict[int, Any], unknown: list[Any]) -> None:
        self._entries = entries
        self._unknown = unknown
        self._table: dict[int, int] | None = None

    def table(self) -> dict[int, int]:
        """Return the numbers by id, building the table on first use."""
        if self._table is None:
            self._table = {}
            self.add(self._entries)
            for obj in self._unknown:
                self._table.pop(id(obj), None)
        return self._table

    def add(self, entries: dict[int, Any]) -> None:
        """Add entries to the table, if it has been built."""
        if self._table is not None:
            # A wrapper that unpickles as its module puts that in the memo twice. The first wins.
            ids = map(id, reversed(entries.values()))
            self._table.update(zip(ids, reversed(entries), strict=True))

    def __contains__(self, key: object) -> bool:
        return key in self.table()


class KnownObjects:
    """A rank's known objects, which can be looked up and compared with a snapshot.

    `table` has the objects by number. `unknown` lists those in it that the caller doesn't have.
    `sent` has their bytes as they were sent.
    """

    def __init__(self, table: dict[int, Any], unknown: list[Any], sent: SentBytes | None) -> None:
        self._entries = table  # an object, or a tensor's or storage's handle
        self._numbers = _Numbers(table, unknown)
        self.snapshot = Snapshot(self._numbers, weak=True)
        # By object number: the accessors at which an import has stored a value that depends on
        # rank.
        self.per_rank_accessors: dict[int, list[Any]] = {}
        self._arrays: list[Any] = []
        self._array_spans: list[tuple[int, int, int]] | None = None  # built on first use
        self._register(table, sent)
        self._namespaces = unknown
        self._unknown_ids = set(map(id, unknown))

    def edits(self, only: Iterable[Any] | None = None) -> list[Edit]:
        """Return the edits of all known objects, or `only` of these, except for their bytes."""
        found = self.snapshot.edits(only)
        return [edit for edit in found if id(edit.target) not in self._unknown_ids]

    def is_from_own_import(self, edit: Edit) -> bool:
        """Return whether the edit would overwrite the caller's data with a per-rank import's."""
        if not self.per_rank_accessors:
            return False
        number = self.number_of(edit.target)
        accessors = None if number is None else self.per_rank_accessors.get(max(number, ~number))
        return accessors is not None and (
            edit.accessor in accessors
            or (edit.accessor is Special.DATA and Special.MEMORY in accessors)
        )

    def is_global(self, obj: object) -> bool:
        """Return whether the object is a global of one of the call's functions or scripts."""
        return any(each is obj for namespace in self._namespaces for each in namespace.values())

    def add(self, table: dict[int, Any], sent: SentBytes | None) -> None:
        """Add objects by number, and take a snapshot of them."""
        self._register(table, sent)
        self._entries.update(table)

    def _register(self, table: dict[int, Any], sent: SentBytes | None) -> None:
        objects = by_class(table.values())
        has_tensors = any(issubclass(cls, torch.Tensor) for cls in objects)
        for number in _keys_of_tensors(table) if has_tensors else ():
            self.add_storage_of(table[number], number, sent)
            table[number] = self.snapshot.new_handle(table[number])
        self._numbers.add(table)
        for cls in list(objects):
            kind = parts.traits_of(cls).kind
            if kind in (Kind.FIXED, Kind.IMMUTABLE):
                del objects[cls]
            elif kind is Kind.ARRAY:
                self._arrays += objects[cls]
                self._array_spans = None
        if numpy.ndarray in objects:  # a view's bytes are compared through its base array
            arrays = objects[numpy.ndarray]
            objects[numpy.ndarray] = [each for each in arrays if not self._is_view(each)]
        self.snapshot.add(objects, sent)

    def _is_view(self, array: Any) -> bool:
        base_array = self.array_around(array)
        return base_array is not None and base_array is not array

    def add_storage_of(self, tensor: torch.Tensor, number: int, sent: SentBytes | None) -> bool:
        """Add the storage of the tensor that has this `number`, and return whether it is new."""
        storage = storage_of(tensor)
        if storage is None or self.snapshot.handle_of(storage):
            return False
        self.snapshot.add({torch.UntypedStorage: [storage]}, sent)
        handle = self.snapshot.handle_of(storage)
        self._entries[~number] = handle
        self._numbers.add({~number: handle})
        return True

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop the objects with these numbers."""
        for number in numbers:
            entry = self._entries.pop(number)
            self._numbers.table().pop(id(entry), None)
            self.snapshot.forget(entry)
        self._arrays = [array for array in self._arrays if id(array) in self._numbers]
        self._array_spans = None

    def is_trivial(self) -> bool:
        """Return whether the objects can store nothing, except in attributes of functions."""
        return all(
            parts.kind_of(entry) is Kind.FIXED or _is_pure_function(entry)
            for entry in self._entries.values()
        )

    def ids(self) -> tuple[Container[int], Container[int]]:
        """Return two containers of ids. Each known object's id is in one of them."""
        return self._numbers.table(), self.snapshot.ids_with_handles()

    def number_of(self, obj: object) -> int | None:
        """Return the object's number, or `None` if it isn't known."""
        return self._numbers.table().get(id(self.snapshot.handle_of(obj) or obj))

    def is_known(self, obj: object) -> bool:
        """Return whether the caller has this object too."""
        return self.number_of(obj) is not None

    def find(self, number: int) -> Any:
        """Return the object with this number, or `Special.ABSENT` if it is unknown or freed."""
        entry = self._entries.get(number)
        obj = entry.get() if type(entry) is Handle else entry
        return Special.ABSENT if obj is None else obj

    def array_around(self, view: Any) -> Any:
        """Return a known contiguous array that covers all of the view's memory, or `None`."""
        if view.base is None or not views.can_be_view(view):
            return None
        if self._array_spans is None:
            self._array_spans = self._outermost_spans()
        start, end = views.span_of(view)
        index = bisect.bisect(self._array_spans, (start, math.inf)) - 1
        if index < 0 or self._array_spans[index][1] < end:
            return None
        return self._arrays[self._array_spans[index][2]]

    def _outermost_spans(self) -> list[tuple[int, int, int]]:
        """Return the outermost address ranges, in order, with their arrays' indexes."""
        spans = [
            (*views.span_of(array), index)
            for index, array in enumerate(self._arrays)
            if views.can_be_view(array) and array.flags.forc and array.flags.writeable
        ]
        outermost: list[tuple[int, int, int]] = []
        for span in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not outermost or span[1] > outermost[-1][1]:
                outermost.append(span)
        return outermost
