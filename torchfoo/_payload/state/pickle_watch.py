"""This module tells whether a pickle would come out the same again, without making it."""

import gc
import sys
from collections.abc import Iterable
from enum import EnumMeta
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from torchfoo._payload.pickling import reducers, scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.state import fingerprints, object_numbers, parts
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.watch import Watch
from torchfoo._system.private import cpython

_WATCHED = (Kind.PLAIN, Kind.IMMUTABLE, Kind.FUNCTION, Kind.CLASS)


class PickleWatch:
    """This notices a change in any object that a pickler has dumped, or in a global that it used.

    `others` are more globals to watch, each a namespace and a name. If the pickler `is_done`, its
    memo is cleared, which shows the objects that only pickling has made. Those aren't watched.

    Attributes:
        objects: The objects in the pickle, except numbers, strings and tuples.
    """

    def __init__(
        self,
        pickler: Pickler,
        others: Iterable[tuple[dict[str, Any], str]] = (),
        is_done: bool = False,
    ) -> None:
        memo = cpython.pickled_objects(pickler)
        by_value = set(map(id, pickler.definitions))
        _, self.objects = object_numbers.numbered_objects(memo, memo.values(), by_value)
        pickled = set(map(id, memo.values()))
        if is_done:
            memo.clear()
            pickler.clear_memo()
            cpython.drop_unreferenced(self.objects)
        self._modules = [each for each in pickler.named if issubclass(type(each), ModuleType)]
        watched: list[Any] = []
        self._hashed: list[Any] = []  # those that only pickle as a whole
        for obj in self.objects:
            if obj is None:
                continue
            if type(obj) is MappingProxyType:  # like the metadata of a dataclass's field
                watched += gc.get_referents(obj)
            elif parts.kind_of(obj) in _WATCHED or parts.items_of(obj) is not None:
                watched += [obj, *obj] if issubclass(type(obj), EnumMeta) else [obj]
            elif not _is_immutable(obj):
                self._hashed.append(obj)
        self._watch = Watch(watched)
        self._digest = self._hash()
        self._globals = [(pickler.namespace(script), name) for script, name in pickler.globals]
        for func in (each for each in pickler.definitions if type(each) is FunctionType):
            # The function's globals include those that the script has yet to define.
            names = *scripts.global_names(func.__code__), *scripts.assigned_globals(func.__code__)
            self._globals += [(func.__globals__, name) for name in names]
        self._globals += others
        values = self._read_globals()
        self._ids = list(map(id, values))
        # Hold the values, so that no new one gets their ids. Those not in the pickle may be large.
        self._held = [v for v in values if id(v) in pickled or type(v) in (int, float)]

    def _hash(self) -> bytes:
        return fingerprints.of(self._hashed, lambda obj: False) if self._hashed else b""

    def _read_globals(self) -> list[Any]:
        return [namespace.get(name, Special.ABSENT) for namespace, name in self._globals]

    def is_unchanged(self) -> bool:
        """Return whether the objects and the globals are as they were."""
        return (
            self._ids == list(map(id, self._read_globals()))
            and self._watch.is_unchanged()
            and self._digest == self._hash()
        )

    def sees_every_change(self) -> bool:
        """Return whether no change can escape this watch.

        A hash doesn't show that a list was replaced by an equal one. A module that goes by value is
        pickled as a copy of its globals. A value that moves to an empty slot looks unmoved.
        """
        return (
            all(map(_pickles_as_atoms, self._hashed))
            and all(map(_is_importable, self._modules))
            and not any(map(_has_empty_slot, self.objects))
        )


def _is_immutable(obj: Any) -> bool:
    """Return whether a library's object can't change. A writable `memoryview` has no hash."""
    if parts.kind_of(obj) is not Kind.FIXED or scripts.is_users(type(obj).__module__):
        return False
    try:
        hash(obj)
    except (TypeError, ValueError):
        return reducers.is_per_process(type(obj))  # like `os.environ`, which goes by name
    return True


def _pickles_as_atoms(obj: Any) -> bool:
    """Return whether the object's pickle has only numbers and strings, like that of a logger."""
    cls: Any = type(obj)
    if parts.traits_of(cls).base or reducers.rule_for(cls):
        return False
    try:
        _, arguments, state = parts.reduce(obj)
    except Exception:  # only cloudpickle takes it
        return False
    return state is None and all(map(reducers.is_atom, arguments))


def _is_importable(module: ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module and not scripts.is_script(module.__name__)


def _has_empty_slot(obj: Any) -> bool:
    slots = parts.traits_of(type(obj)).slots
    return parts.kind_of(obj) is Kind.PLAIN and bool(slots.keys() - parts.read(obj).keys())
