"""This module defines the numbers by which the caller and a rank refer to a call's objects.

An object's number combines its index in a pickle's memo with the number of that pickle, its
*table*. A storage has the number `~n`, where `n` is the number of a tensor that came with it.

Only rank 0 numbers the objects that it sends back. The other ranks find their counterparts by a
*path*: a number that all ranks know, followed by the keys that lead from one object to the next.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfoo._payload.pickling.reducers import ATOMS, is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Special

Path = tuple[Any, ...]
_MEMO_SIZE = 1 << 40  # the numbers reserved for each pickle
# The call's pickle is table 0. Table 1 has the objects that the ranks already had, which the call
# refers to by key. Rank 0's pickles follow.
BY_KEY = 1
FIRST_NEW = (BY_KEY + 1) * _MEMO_SIZE
FIRST_FROM_CALLER = 1 << 80  # objects that the caller sends to a paused generator start here
DEFINITIONS = (Kind.FUNCTION, Kind.CLASS, Kind.MODULE)
_NOT_NUMBERED = ATOMS | set(map(id, (tuple, torch.UntypedStorage, torch.TypedStorage)))
_IF_BY_VALUE = 2


def number(table: int, index: int) -> int:
    """Return the number of the object at `index` in the memo of pickle number `table`."""
    return table * _MEMO_SIZE + index


def came_with_call(number: int) -> bool:
    """Return whether the object came with the call, so that all ranks know it by this number."""
    return max(number, ~number) < FIRST_NEW


def numbered_objects(
    indexes: Iterable[int], objects: Collection[Any], by_value: Container[int]
) -> tuple[list[int], list[Any]]:
    """Return the indexes of those objects of a memo that get a number, and those objects.

    A function, class or module gets one only if it was pickled by value, so that its id is in
    `by_value`. A memo may have millions of entries, so the loops use `map` and `compress`.
    """
    marks = bytearray(map(_Marks().__getitem__, map(type, objects)))
    listed = objects if type(objects) is list else list(objects)
    for found in re.finditer(bytes([_IF_BY_VALUE]), bytes(marks)):
        marks[found.start()] = id(listed[found.start()]) in by_value
    return list(itertools.compress(indexes, marks)), list(itertools.compress(listed, marks))


class _Marks(dict[type, int]):
    """This maps a class to 1 if its instances get a number, 0 if not, or `_IF_BY_VALUE`."""

    def __missing__(self, cls: type) -> int:
        is_definition = parts.traits_of(cls).kind in DEFINITIONS
        self[cls] = _IF_BY_VALUE if is_definition else id(cls) not in _NOT_NUMBERED
        return self[cls]


def walk(
    starts: Iterable[tuple[Path, Any]], may_enter: Callable[[Any], bool]
) -> Iterator[tuple[Path, Any]]:
    """Yield each object that `starts` lead to, once, with its shortest path.

    The walk passes only through objects that `may_enter` accepts, and never through a definition.
    """
    pending = deque(starts)
    seen: dict[int, Any] = {}
    while pending:
        path, holder = pending.popleft()
        for child_key, obj in parts.children(_unwrapped(holder)):
            if is_atom(obj):
                continue
            obj = _unwrapped(obj)
            if id(obj) in seen or parts.kind_of(obj) in DEFINITIONS or not may_enter(obj):
                continue
            seen[id(obj)] = obj
            yield (*path, child_key), obj
            pending.append(((*path, child_key), obj))


def _unwrapped(obj: Any) -> Any:
    """Return the object as the caller has it, without a DDP wrapper."""
    return obj.module if issubclass(type(obj), DistributedDataParallel) else obj


class Finder:
    """A finder follows paths. It caches what it reads, so objects must not change during use."""

    def __init__(self, find_number: Callable[[int], Any]) -> None:
        self._find_number = find_number
        self._children: dict[Path, dict[Any, Any]] = {}

    def find(self, path: Path) -> Any:
        """Return the object at this path, or `Special.ABSENT` if this process has none."""
        if len(path) == 1:
            return self._find_number(path[0])
        if path[:-1] not in self._children:
            self._children[path[:-1]] = dict(parts.children(self.find(path[:-1])))
        return _unwrapped(self._children[path[:-1]].get(path[-1], Special.ABSENT))


class Numbering(NamedTuple):
    """The objects that become known, or are forgotten, with a payload that isn't a call's last."""

    table: int  # the payload's number
    indexes: list[int]  # the memo indexes of the objects that are known from now on
    storage_indexes: list[int]  # likewise, of the tensors whose storages are known from now on
    forgotten: list[int]  # the numbers of the objects that are no longer known
    paths: dict[int, Path]  # by number, so that the caller's edits can reach every rank

    def new_objects(self, memo: dict[int, Any] | list[Any]) -> dict[int, Any]:
        """Return the newly known objects by number, given the payload's memo."""
        return {number(self.table, index): memo[index] for index in self.indexes}
