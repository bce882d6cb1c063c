"""This module tells whether a pickle would come out the same again, without making it."""

import gc
from collections.abc import Iterable
from enum import EnumMeta
from types import FunctionType, MappingProxyType
from typing import Any

from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.state import fingerprints, object_numbers, parts
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.watch import Watch
from torchfoo._system.private import cpython

_WATCHED = (Kind.PLAIN, Kind.IMMUTABLE, Kind.FUNCTION, Kind.CLASS)


class PickleWatch:
    """This notices a change in any object that a pickler has dumped, or in a global that it used.

    `others` are more globals to watch, each a namespace and a name.
    """

    def __init__(self, pickler: Pickler, others: Iterable[tuple[dict[str, Any], str]] = ()) -> None:
        by_value = set(map(id, pickler.definitions))
        memo = cpython.pickled_objects(pickler)
        watched: list[Any] = []
        self._hashed: list[Any] = []  # those that only pickle as a whole
        for obj in object_numbers.numbered_objects(memo, memo.values(), by_value)[1]:
            if type(obj) is MappingProxyType:  # like the metadata of a dataclass's field
                watched += gc.get_referents(obj)
            elif parts.kind_of(obj) in _WATCHED or parts.items_of(obj) is not None:
                watched += [obj, *obj] if issubclass(type(obj), EnumMeta) else [obj]
            elif parts.kind_of(obj) is not Kind.FIXED or scripts.is_users(type(obj).__module__):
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
        # A new value may get the id of one that is freed. One that wasn't pickled may be large.
        pickled = set(map(id, memo.values()))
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
