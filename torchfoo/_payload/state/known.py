"""This module numbers a rank's *known* objects: those of one call that the caller has too."""

import bisect
import itertools
import math
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy
import torch

from torchfoo._payload.pickling import payloads, scripts, views
from torchfoo._payload.state import object_numbers, parts
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, Handle, Snapshot, by_class, storage_of
from torchfoo._payload.state.table import ObjectTable
from torchfoo._system.private import cpython


def unpickled(unpacked: payloads.Unpacked, before: object = None) -> ObjectTable:
    """Return a payload's objects by memo index, stopping at the object `before`."""
    memo = cpython.unpickled_objects(unpacked.unpickler) if unpacked.unpickler else []
    while before is not None and memo.pop() is not before:
        pass
    by_value = set(map(id, unpacked.definitions))
    numbers, objects = object_numbers.numbered_objects(itertools.count(), memo, by_value)
    return ObjectTable(numbers, objects, namespaces_of(unpacked))


def namespaces_of(unpacked: payloads.Unpacked) -> list[dict[str, Any]]:
    """Return the globals of the payload's functions and of the scripts' stand-in modules.

    These dicts are in the rank's memo, but the caller's object at the same index isn't a dict.
    """
    functions = [each for each in unpacked.definitions if type(each) is FunctionType]
    return [*(each.__globals__ for each in functions), *map(vars, scripts.stand_ins.values())]


def _is_pure_function(obj: Any) -> bool:
    if parts.kind_of(obj) is not Kind.FUNCTION:
        return False
    return not (obj.__closure__ or scripts.assigned_globals(obj.__code__))


class KnownObjects:
    """A rank's known objects, which can be looked up and compared with a snapshot.

    `table` has the objects, and in it a tensor or a storage is replaced by its handle. `namespaces`
    are the call's globals. `sent` has the objects' bytes as they were sent.
    """

    def __init__(self, table: ObjectTable, namespaces: list[Any], sent: SentBytes | None) -> None:
        self.table = table
        self.snapshot = Snapshot(table, weak=True)
        # By object number: the accessors at which an import has stored a value that depends on
        # rank.
        self.per_rank_accessors: dict[int, list[Any]] = {}
        self._arrays: list[Any] = []
        self._array_spans: list[tuple[int, int, int]] | None = None  # built on first use
        self._register(by_class(table.objects()), table.numbers_of_tensors(), sent)
        self._namespaces = namespaces
        self._is_as_sent = True  # no object has been added or forgotten

    def edits(self, only: Iterable[Any] | None = None) -> list[Edit]:
        """Return the edits of all known objects, or `only` of these, except for their bytes."""
        found = self.snapshot.edits(only)
        return [edit for edit in found if id(edit.target) not in self.table.unknown_ids]

    def is_unchanged(self) -> bool:
        """Return whether all objects are still as the call has brought them."""
        return self._is_as_sent and not (self.edits() or self.snapshot.memory_edits())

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
        self._is_as_sent = False
        for number, obj in table.items():
            self.table.put(number, obj)
        tensors = [number for number, obj in table.items() if parts.kind_of(obj) is Kind.TENSOR]
        self._register(by_class(table.values()), tensors, sent)

    def _register(
        self,
        objects: dict[type, list[Any]],
        tensors: Iterable[int],
        sent: SentBytes | None,
    ) -> None:
        objects.pop(type(None), None)
        has_tensors = any(issubclass(cls, torch.Tensor) for cls in objects)
        for number in list(tensors) if has_tensors else ():
            tensor = self.table.get(number)
            self.add_storage_of(tensor, number, sent)
            self.table.put(number, self.snapshot.new_handle(tensor))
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
        self.table.put(~number, self.snapshot.handle_of(storage))
        return True

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop the objects with these numbers."""
        self._is_as_sent = False
        for number in numbers:
            entry = self.table.get(number)
            self.table.put(number, None)
            self.snapshot.forget(entry)
        self._arrays = [array for array in self._arrays if id(array) in self.table]
        self._array_spans = None

    def is_trivial(self) -> bool:
        """Return whether the objects can store nothing, except in attributes of functions."""
        return all(
            entry is None or parts.kind_of(entry) is Kind.FIXED or _is_pure_function(entry)
            for entry in self.table.objects()
        )

    def number_of(self, obj: object) -> int | None:
        """Return the object's number, or `None` if it isn't known."""
        return self.table.number_of(id(self.snapshot.handle_of(obj) or obj))

    def is_known(self, obj: object) -> bool:
        """Return whether the caller has this object too."""
        return self.number_of(obj) is not None

    def find(self, number: int) -> Any:
        """Return the object with this number, or `Special.ABSENT` if it is unknown or freed."""
        entry = self.table.get(number)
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
