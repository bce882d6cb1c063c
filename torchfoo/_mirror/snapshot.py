"""A record of the objects in a namespace, to tell later what has changed in them.

It holds references, not copies, and compares by identity. `gc.get_referents` lists what every
object holds in one C call, so finding that nothing has changed takes some 30 ns a reference.
"""

import functools
import gc
import itertools
import logging
import operator
import os
import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from contextlib import suppress
from enum import Enum, EnumMeta
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torchfoo._mirror import contents
from torchfoo._mirror.changes import Change, Mark, Path
from torchfoo._pickling import scripts

_MOST_OBJECTS = 20_000  # under one global name
_CONTAINERS = (dict, tuple, *contents.COLLECTIONS)
_PLAIN = (*_CONTAINERS, SimpleNamespace, Namespace, CellType, FunctionType, type)
_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
_NOTHING: dict[Any, Any] = {}


class Node(NamedTuple):
    """One object, and what it held when it was recorded."""

    obj: Any
    path: Path
    inside: Any  # the outermost instance of a library's class that it is part of, or None
    attributes: dict[str, Any]
    items: dict[Any, Any]
    members: list[Any]


def _own_dict(obj: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        found = object.__getattribute__(obj, "__dict__")
        return found if isinstance(found, dict) else gc.get_referents(found)[0]  # a class's
    return _NOTHING


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    classes = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [name for c in classes for name, v in c.items() if type(v) is MemberDescriptorType]


def _record(obj: Any, path: Path, inside: Any) -> Node:
    kind: Any = type(obj)
    # Python keeps books of its own under such names: `__warningregistry__`, `__slotnames__`.
    attributes = {k: v for k, v in _own_dict(obj).items() if str(k)[:2] != "__" or callable(v)}
    slots = ["cell_contents"] if kind is CellType else _slots(kind)
    if kind is FunctionType and scripts.is_own(obj.__globals__.get("__name__")):
        slots = [*_FUNCTION]
    for name in slots:
        with suppress(AttributeError, ValueError):  # it is empty
            attributes[name] = object.__getattribute__(obj, name)
    if not issubclass(kind, type | ModuleType):
        attributes["__class__"] = kind
    base = OrderedDict if issubclass(kind, OrderedDict) else dict
    items = dict(base.items(obj)) if issubclass(kind, dict) else _NOTHING
    members = list(obj) if issubclass(kind, (*contents.COLLECTIONS, tuple)) else []
    return Node(obj, path, inside, attributes, items, members)


def _children(node: Node) -> Iterator[tuple[Any, Any]]:
    """Each with the step that leads to it. A container of numbers and strings alone has none."""
    yield from node.attributes.items()
    if not contents.ATOMS.issuperset(map(type, [*node.items.values(), *node.members])):
        indexed = () if issubclass(type(node.obj), set) else enumerate(node.members)
        yield from (((key,), value) for key, value in itertools.chain(node.items.items(), indexed))


@functools.cache
def _globals_of(package: str) -> dict[int, Any]:
    modules = (sys, os, sys.modules.get(package, sys))
    return {id(value): value for module in modules for value in vars(module).values()}


def _is_watched(obj: Any) -> bool:
    """False for what can't change, and for what belongs to a library or travels by other means."""
    kind: Any = type(obj)
    if issubclass(kind, type):
        return scripts.is_own(obj.__module__)
    if kind is FunctionType:
        return scripts.is_own(obj.__globals__.get("__name__")) or scripts.is_own(obj.__module__)
    if issubclass(kind, tuple) or kind is contents.LRU_CACHE:
        return True
    if issubclass(kind, ModuleType | logging.Logger | logging.Handler):
        return False
    if scripts.is_own(kind.__module__):
        return not issubclass(kind, int | str | float)
    if id(obj) in _globals_of(str(kind.__module__).partition(".")[0]):
        return False
    hashed_by_value = kind.__hash__ not in (None, object.__hash__) and kind not in contents.KINDS
    if hasattr(kind, "__get__") or issubclass(kind, Enum):
        return False
    return not hashed_by_value or _own_dict(obj) is not _NOTHING


def _is_transparent(kind: Any) -> bool:
    """Whether all of an instance's state is in its attributes and items, and none in C."""
    in_python = (
        isinstance(c.__new__, FunctionType) or c.__new__ is object.__new__ for c in kind.__mro__
    )
    return issubclass(kind, _PLAIN) or all(in_python)


def same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


class Snapshot:
    def __init__(self, name: str, top: object, taken: Container[int] = ()) -> None:
        """Record `top`, a module or the like, less the objects whose ids are `taken`."""
        self.nodes = {id(top): _record(top, (name,), None)}
        self.partial: set[str] = set()  # global names under which a change may go unseen
        self._digests: dict[int, Any] = {}
        for root, value in self.nodes[id(top)].attributes.items():
            if type(value) not in contents.ATOMS:
                self._walk(value, (name, root), taken)
        # For the quick check: everything that holds references, and what it holds now.
        objects = [n.obj for key, n in self.nodes.items() if key not in self._digests]
        objects = [obj for obj in objects if _is_transparent(type(obj)) or obj is top]
        self._dicts = [d for d in map(_own_dict, objects) if d is not _NOTHING]
        self._dicts += [obj for obj in objects if issubclass(type(obj), dict)]
        self._sized = [obj for obj in objects if type(obj) in contents.COLLECTIONS] + self._dicts
        self._holders = [o for o in objects if not issubclass(type(o), dict | type)] + self._dicts
        self._held, self._sizes = self._references(), list(map(len, self._sized))

    def _walk(self, root: Any, root_path: Path, taken: Container[int]) -> None:
        """Record all that one global leads to, each object under its shortest path."""
        pending, limit = deque([(root, root_path, None)]), len(self.nodes) + _MOST_OBJECTS
        while pending:
            obj, path, inside = pending.popleft()
            kind = type(obj)
            if id(obj) in self.nodes or id(obj) in taken or not _is_watched(obj):
                continue
            if kind in contents.KINDS or not _is_transparent(kind):
                self.nodes[id(obj)] = Node(obj, path, inside, _NOTHING, _NOTHING, [])
                try:
                    self._digests[id(obj)] = contents.digest(obj)
                except (KeyError, RuntimeError):  # an unknown kind, or a tensor in a graph
                    self.partial.add(path[1])
                continue
            is_librarys = not (issubclass(kind, _PLAIN) or scripts.is_own(kind.__module__))
            if inside is None and is_librarys:
                inside = obj
            node = self.nodes[id(obj)] = _record(obj, path, inside)
            for step, child in _children(node):
                if len(self.nodes) + len(pending) > limit:
                    self.partial.add(path[1])
                    break
                if type(child) not in contents.ATOMS:
                    pending.append((child, (*path, step), inside))

    def _references(self) -> list[Any]:
        return [*gc.get_referents(*self._holders), *itertools.chain.from_iterable(self._dicts)]

    def changes(self) -> Iterator[tuple[Node, Change]]:
        """What differs now, each change with the record of the object that it is in."""
        for key, before in self._digests.items():
            if contents.digest(self.nodes[key].obj) != before:
                yield self.nodes[key], _contents_of(self.nodes[key])
        if self._sizes == list(map(len, self._sized)) and same(self._held, self._references()):
            return
        for key, old in self.nodes.items():
            if key in self._digests or (len(old.path) > 1 and not _is_transparent(type(old.obj))):
                continue
            new = _record(old.obj, old.path, None)
            for name, value in _differences(old.attributes, new.attributes):
                yield old, Change(old.path, name, value)
            for item, value in _differences(old.items, new.items, ordered=True):
                yield old, Change(old.path, (item,), value)
            if not same(old.members, new.members):
                yield old, Change(old.path, Mark.CONTENTS, new.members)

    def correct(self, owner: Any, step: Any, original: Any) -> Iterator[Change]:
        """Note that the import made `original`, so that what differs from it counts as changed."""
        if not (node := self.nodes.get(id(owner))) or issubclass(type(owner), EnumMeta):
            return
        table, key = (node.attributes, step) if type(step) is str else (node.items, step[0])
        value = table.get(key, Mark.ABSENT)
        if type(value) is type(original) and (inner := self.nodes.get(id(value))):
            made = _record(original, inner.path, None)
            for name in {*made.attributes, *inner.attributes}:
                yield from self.correct(value, name, made.attributes.get(name, Mark.ABSENT))
            for item in {*made.items, *inner.items}:
                yield from self.correct(value, (item,), made.items.get(item, Mark.ABSENT))
            if _alike(made.members, inner.members):
                return
        elif value is Mark.ABSENT or hasattr(value, "__get__") or _alike(original, value):
            return
        table[key], self._sizes = object(), []  # unlike any value, and with no quick check
        yield Change(node.path, step, value)

    def data_under(self, root: str, plain_values: bool) -> Iterator[Change]:
        """The tensors and arrays under a global name, changed or not; or its plain values too."""
        for key, old in self.nodes.items():
            if old.path[1:2] != (root,) or issubclass(type(old.obj), type | FunctionType | tuple):
                continue
            if key in self._digests:
                yield _contents_of(old)
            elif plain_values and _is_transparent(type(old.obj)):
                new = _record(old.obj, old.path, None)
                steps = [*new.attributes.items(), *(((k,), v) for k, v in new.items.items())]
                yield from (Change(old.path, s, v) for s, v in steps if type(v) in contents.ATOMS)
                if new.members:
                    yield Change(old.path, Mark.CONTENTS, new.members)


def _contents_of(node: Node) -> Change:
    return Change(node.path, Mark.CONTENTS, contents.KINDS[type(node.obj)].read(node.obj))


def _differences(
    old: dict[Any, Any], new: dict[Any, Any], ordered: bool = False
) -> Iterator[tuple[Any, Any]]:
    if same([*old, *old.values()], [*new, *new.values()]):  # quicker, for a large dict
        return
    places = {key: place for place, key in enumerate(new)}
    kept = [places[key] for key in old if key in places]
    if ordered and kept != list(range(len(kept))):  # only adding all anew can give this order
        yield from ((key, Mark.ABSENT) for key in old)
        old = {}
    yield from ((key, Mark.ABSENT) for key in old if key not in new)
    yield from ((k, value) for k, value in new.items() if old.get(k, Mark.ABSENT) is not value)


def _alike(literal: Any, value: Any) -> bool:
    with suppress(Exception):  # an array's `==` gives an array
        return type(literal) is type(value) and bool(literal == value)
    return False
