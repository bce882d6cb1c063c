"""This module maps a rank's known objects to their numbers, and back."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from torchfoo._system.private import cpython

_MIN_SEARCHED = 10_000  # objects
_MAX_SEARCHES = 200  # which take about as long as building a dict


class ObjectTable:
    """A table has objects by number. A call may bring millions, and then uses few of them.

    A dict of so many takes as long to build as they take to unpickle. So the call's objects stay
    in a list, and an array of their ids is searched until there have been many lookups.

    `numbers` are in rising order. The objects in `unknown` are never found by id.
    """

    def __init__(self, numbers: list[int], objects: list[Any], unknown: Iterable[Any]) -> None:
        self._numbers = numbers
        self._objects = objects  # `None` stands for one that has been removed
        self._added: dict[int, Any] = {}
        self.unknown_ids = set(map(id, unknown))
        self._by_id: dict[int, int] | None = None
        self._ids: Any = None  # an array, in the order of `objects`
        self._searches = 0

    def _position_of(self, number: int) -> int | None:
        position = bisect.bisect_left(self._numbers, number)
        return position if self._numbers[position : position + 1] == [number] else None

    def get(self, number: int) -> Any:
        """Return the object with this number, or `None`."""
        position = self._position_of(number)
        return self._added.get(number) if position is None else self._objects[position]

    def put(self, number: int, obj: Any) -> None:
        """Give an object this number, in place of any other. `None` only removes that one."""
        if self._by_id is not None:
            self._by_id.pop(id(self.get(number)), None)
            if obj is not None:
                self._by_id.setdefault(id(obj), number)
        self._ids = None
        self._searches += 10  # making the array again costs as much as several searches
        position = self._position_of(number)
        if position is not None:
            self._objects[position] = obj
        elif obj is None:
            self._added.pop(number, None)
        else:
            self._added[number] = obj

    def numbers(self) -> Iterable[int]:
        """Return the numbers, in the order of `objects`."""
        return itertools.chain(self._numbers, self._added)

    def objects(self) -> list[Any]:
        """Return the objects, among which `None` stands for any that has been removed."""
        return [*self._objects, *self._added.values()] if self._added else self._objects

    def number_of(self, key: int) -> int | None:
        """Return the number of the object with this id, or `None`."""
        if self._by_id is not None:
            return self._by_id.get(key)
        self._searches += 1
        if self._searches > _MAX_SEARCHES or len(self._objects) < _MIN_SEARCHED:
            return self._index_by_id().get(key)
        if self._ids is None:
            self._ids = numpy.frombuffer(cpython.addresses(self.objects()), numpy.uintp)
        found = numpy.flatnonzero(self._ids == key)
        if not len(found) or key in self.unknown_ids or key == id(None):
            return None
        position, listed = int(found[0]), len(self._numbers)
        return self._numbers[position] if position < listed else [*self._added][position - listed]

    def _index_by_id(self) -> dict[int, int]:
        # A wrapper that unpickles as its module puts that in the memo twice. The first wins.
        ids = map(id, reversed(self.objects()))
        self._by_id = dict(zip(ids, reversed(list(self.numbers())), strict=True))
        for key in (*self.unknown_ids, id(None)):
            self._by_id.pop(key, None)
        return self._by_id

    def __contains__(self, key: Any) -> bool:
        return self.number_of(key) is not None

    def drop_temporaries(self) -> None:
        """Remove the objects that only unpickling needed, such as each instance's state dict."""
        # A tensor holds its gradient in C++, which Python's reference count doesn't show.
        grads = [self.get(n).grad for n in self.numbers_of_tensors() if self.get(n).is_leaf]
        cpython.drop_unreferenced(self._objects)
        del grads

    def numbers_of_tensors(self) -> Iterator[int]:
        """Yield the numbers of the tensors."""
        objects = self.objects()
        classes = {cls for cls in set(map(type, objects)) if issubclass(cls, torch.Tensor)}
        is_tensor = map(classes.__contains__, map(type, objects))
        if classes:
            yield from itertools.compress(self.numbers(), is_tensor)
