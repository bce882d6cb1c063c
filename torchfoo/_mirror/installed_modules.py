"""In the caller: the user's patches of installed modules and classes, and libraries' settings.

Looking through everything that is installed would take 50 ms a call. So this looks only at the
attributes that can be reached with words from the user's code.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torchfoo._mirror import bytecode
from torchfoo._mirror.changes import Change, Path
from torchfoo._mirror.snapshot import same
from torchfoo._pickling import scripts
from torchfoo._private import libraries

# `sys` holds each process's own streams and hooks.
_LEFT_ALONE = ("sys", "torchfoo")


def library_settings() -> Iterator[Change]:
    for name, read in libraries.STATE.items():
        if name in sys.modules:
            for steps, step, value in read(sys.modules[name]):
                yield Change((name, *steps), step, value)


def is_own_code(value: Any) -> bool:
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return is_own_code(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return is_own_code(value.func)
    if kind is property:
        return is_own_code(value.fget)
    if kind is FunctionType and scripts.is_own(value.__globals__.get("__name__")):
        return True
    named = value if issubclass(kind, type | FunctionType) else kind
    return callable(value) and scripts.is_own(getattr(named, "__module__", None))


def _path_of(owner: Any) -> Path | None:
    """Of an installed module or class."""
    kind = type(owner)
    if issubclass(kind, ModuleType):
        path: Path = (object.__getattribute__(owner, "__dict__").get("__name__", ""),)
    elif issubclass(kind, type) and scripts.find_by_name(owner) is owner:
        path = (owner.__module__, *owner.__qualname__.split("."))
    else:
        return None
    name = path[0]
    if name not in sys.modules or name.partition(".")[0] in _LEFT_ALONE or scripts.is_own(name):
        return None
    return path


class Patches:
    """The result of one search, which holds until something that it looked at changes."""

    def __init__(self, namespaces: list[dict[str, Any]]) -> None:
        self.found: dict[tuple[Path, str], Change] = {}
        self._tables: list[Mapping[str, Any]] = []  # the namespaces that were searched
        self._slots: list[tuple[Mapping[str, Any], str]] = []  # and the names found in them
        pending = [item for namespace in namespaces for item in namespace.items()]
        pending += [(name, sys.modules[name]) for name in bytecode.words & sys.modules.keys()]
        seen = set()
        while pending:
            word, owner = pending.pop()
            if (word, id(owner)) in seen or not (path := _path_of(owner)):
                continue
            seen.add((word, id(owner)))
            self._tables.append(table := object.__getattribute__(owner, "__dict__"))
            for name in bytecode.words.intersection(table) - {"_"}:
                value = table[name]
                self._slots.append((table, name))
                pending.append((name, value))
                # An assignment in a function may never have run, so there only callables count.
                at_top_level = bytecode.assigned.get((word, name))
                assigned = at_top_level or (at_top_level is not None and callable(value))
                if assigned or is_own_code(value):
                    self.found[path, name] = Change(path, name, value)
        self._sizes, self._values = self._measure(), self._look()

    def _measure(self) -> list[int]:
        return list(map(len, (bytecode.words, bytecode.assigned, sys.modules, *self._tables)))

    def _look(self) -> list[Any]:
        return [table.get(name) for table, name in self._slots]

    def holds(self) -> bool:
        return self._sizes == self._measure() and same(self._values, self._look())


_last: Patches | None = None


def patches(namespaces: list[dict[str, Any]]) -> list[Change]:
    global _last
    if not (_last and _last.holds()):
        _last = Patches(namespaces)
    return list(_last.found.values())
