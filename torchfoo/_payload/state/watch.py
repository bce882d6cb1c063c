"""This module checks quickly whether any of many objects has changed."""

import gc
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch

from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind
from torchfoo._payload.state.snapshot import Snapshot
from torchfoo._system.private import cpython, pytorch

_MAX_OBJECTS = 1000  # the most objects to compare at each `yield`
_MAX_MEMBERS = 10_000  # the longest container to include, measured when it is first seen
_MAX_BYTES = 1 << 16  # the largest array to include
_OBJECTS_PER_WATCH = 16
_CONTAINERS = (dict, list, set, deque, OrderedDict, defaultdict)


class Watch:
    """A watch tells whether some objects still refer to the same objects. Its loops run in C."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._holders: list[Any] = []
        for obj in objects:
            if parts.kind_of(obj) is Kind.CLASS:  # skip what Python caches on the class itself
                self._holders += gc.get_referents(parts.class_dict(obj))
                continue
            self._holders += [obj, parts.attributes_of(obj)]
            if type(obj) is FunctionType:
                self._holders += [obj.__kwdefaults__, *(obj.__closure__ or ())]
        self._holders = list(
            {id(each): each for each in self._holders if each is not None}.values()
        )
        self._dicts = [each for each in self._holders if issubclass(type(each), dict)]
        self._sized = [each for each in self._holders if type(each) in _CONTAINERS]
        self._held, self._state = self._read()

    def _read(self) -> tuple[list[Any], object]:
        """Return the objects that are held, and their addresses with the containers' sizes."""
        held = gc.get_referents(*self._holders)
        # `get_referents` omits a dict's keys if all are strings. See `dict_traverse` in
        # https://github.com/python/cpython/blob/0023395cc467/Objects/dictobject.c
        held += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        return held, (cpython.addresses(held), list(map(len, self._sized)))

    def is_unchanged(self) -> bool:
        """Return whether each object still refers to the same objects."""
        return not self._holders or self._read()[1] == self._state

    def take_change(self) -> bool:
        """Return whether any object has changed, and from now on compare with what it holds now."""
        if self.is_unchanged():
            return False
        self._held, self._state = self._read()
        return True


class SmallObjects:
    """The plain objects of a paused generator that are compared at each `yield`.

    Those nearest to the call's arguments are chosen. Large containers and their contents are left
    out, and so are tensors, models and optimizers, which the caller fetches on first use.
    """

    def __init__(self, snapshot: Snapshot, is_known: Callable[[Any], bool]) -> None:
        self._snapshot = snapshot
        self._is_known = is_known
        self.objects: dict[int, Any] = {}
        self._watches: list[tuple[Watch, list[Any]]] = []
        self._unwatched: list[Any] = []  # objects whose changes a `Watch` can't see
        self._recheck: list[Any] = []  # objects whose `Watch` has been dropped

    def add(self, roots: Iterable[Any]) -> None:
        """Add the small objects that are reachable from `roots`, up to the limits."""
        new = []
        seen: dict[int, Any] = {}
        members = 0
        has_own_memory = self._snapshot.own_memory_test()
        pending = deque(roots)
        records: deque[Any] = deque()  # the members of long containers come last
        while (
            (pending or records)
            and len(self.objects) < _MAX_OBJECTS
            and len(seen) < 20 * _MAX_OBJECTS
        ):
            obj = (pending or records).popleft()
            if is_atom(obj) or id(obj) in seen or id(obj) in self.objects:
                continue
            seen[id(obj)] = obj
            size = _size_of(obj)
            if size > _MAX_MEMBERS or (size > 100 and members > _MAX_MEMBERS):
                continue
            members += size
            is_array = parts.kind_of(obj) is Kind.ARRAY
            if self._is_known(obj) and (has_own_memory(obj) if is_array else _is_plain(obj)):
                self.objects[id(obj)] = obj
                new.append(obj)
                (records if size > 100 else pending).extend(each for _, each in parts.children(obj))
            elif issubclass(type(obj), torch.nn.Module):
                pending += pytorch.users_attributes(obj)
            else:
                pending += parts.items_of(obj) or ()
        self._watch(new)

    def _watch(self, objects: list[Any]) -> None:
        watched: list[Any] = []
        for obj in objects:
            (watched if _can_be_watched(obj) else self._unwatched).append(obj)
        for start in range(0, len(watched), _OBJECTS_PER_WATCH):
            group = watched[start : start + _OBJECTS_PER_WATCH]
            self._watches.append((Watch(group), group))

    def drop_forgotten(self) -> None:
        """Drop the objects that the caller and the ranks no longer share."""
        if all(map(self._is_known, self.objects.values())):
            return
        self.objects = {key: obj for key, obj in self.objects.items() if self._is_known(obj)}
        self._unwatched = list(filter(self._is_known, self._unwatched))
        old, self._watches = self._watches, []
        for watch, group in old:
            if all(map(self._is_known, group)):
                self._watches.append((watch, group))
            else:
                self._recheck += filter(self._is_known, group)

    def take_changed(self) -> list[Any]:
        """Return the objects that may have changed since this was last called."""
        changed = [obj for watch, group in self._watches if watch.take_change() for obj in group]
        rewatched, self._recheck = self._recheck, []
        self._watch(rewatched)
        return list(filter(self._is_known, [*changed, *rewatched, *self._unwatched]))


def _is_plain(obj: Any) -> bool:
    traits = parts.traits_of(type(obj))
    if issubclass(type(obj), torch.nn.Module | torch.optim.Optimizer):
        return False
    if traits.kind is Kind.CUSTOM_PICKLE:
        return not traits.has_state_in_c
    return traits.kind in (Kind.PLAIN, Kind.FUNCTION, Kind.CLASS, Kind.MODULE)


def _size_of(obj: Any) -> int:
    """Return a container's length, or an array's size scaled so that the same limit applies."""
    traits = parts.traits_of(type(obj))
    if traits.kind is Kind.ARRAY:
        return parts.plain_view(obj).nbytes * _MAX_MEMBERS // _MAX_BYTES
    return traits.base.__len__(obj) if traits.base else 0


def _can_be_watched(obj: Any) -> bool:
    if type(obj) is FunctionType:  # the globals that it assigns count as its parts
        return not scripts.assigned_globals(obj.__code__)
    return parts.kind_of(obj) not in (Kind.ARRAY, Kind.CUSTOM_PICKLE)
