"""In the caller: a record of what a module holds, and how the module differs from it later.

A program may never make a call, so recording must do no harm:

- It runs none of the user's code. Objects are read through their built-in bases.
- It keeps nothing alive but small values, such as numbers. Of the rest it keeps ids and digests.
  It makes no weak reference to an array or a tensor, since `resize` and `swap_tensors` refuse one.
- It reads no mapped file and no GPU tensor, and nothing that an earlier record has covered.

A new object may get the id of one that has been freed. That is harmless, since what an object holds
is always compared too.
"""

import gc
import hashlib
import itertools
import logging
import math
import operator
import os
import pickle
import sys
import weakref
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._mirror import changes, contents
from torchfoo._mirror.changes import (
    Change,
    Mark,
    Path,
    class_dict,
    class_flags,
    mro,
    weakref_offset,
)
from torchfoo._mirror.contents import Contents, MappedFiles, Unread
from torchfoo._pickling import scripts
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import LRU_CACHE, Deferred, is_atom
from torchfoo._private import cpython, pytorch

# Past these, a part is recorded as one digest, and is sent whole if anything in it changes.
_MOST_OBJECTS, _DEEPEST = 20_000, 50  # under one global name
_MOST_ATOMS = 1000  # in a container of numbers and strings alone, and characters in a string
_FEW = 200

_PLAIN = (object, type, dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
_PLAIN_IDS = set(map(id, (*_PLAIN, SimpleNamespace, Namespace, CellType, FunctionType)))
_IDENTIFIED = (
    *(ModuleType, cpython.LAZY_IMPORT, logging.Logger, logging.Handler),
    *(MethodType, BuiltinFunctionType),
)
_SPECIAL_ATTRIBUTES = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    CellType: ("cell_contents",),
    type: ("__bases__",),
}
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class written in Python has


class _Role(Enum):
    VALUE = auto()  # it can't change, and is held
    IDENTITY = auto()  # only its replacement is noticed: a library's function, say
    PARTS = auto()  # its attributes, items and members are recorded one by one
    CONTENTS = auto()  # a tensor or the like, which can be rewritten in place
    DIGEST = auto()  # too large for PARTS
    HIDDEN = auto()  # it has state in C, of which a digest sees only the Python objects


class _Kind(NamedTuple):
    """How to read the instances of one class."""

    role: _Role
    package: str | None  # `None` for a class of the user's own
    is_librarys: bool  # and no plain container
    base: Any  # if it is a container
    descriptors: dict[str, Any]  # built-in ones: for `__dict__`, slots and special attributes
    contents: Contents | None
    takes_weak_references: bool


class Node:
    """One object as it was recorded. Small values have no node, and stand for themselves."""

    __slots__ = (
        *("id", "kind", "role", "reference", "is_alias", "is_changed_in_place"),
        *("parts", "glance", "digest"),
    )

    def __init__(self, obj: object, role: _Role) -> None:
        self.id, self.kind, self.role = id(obj), id(type(obj)), role
        self.reference: Any = None
        self.is_alias = False  # it is recorded in another place
        self.is_changed_in_place = False  # a rank changes its own copy, and doesn't replace it
        self.parts: dict[Any, Any] = {}  # by step
        self.glance: Any = None
        self.digest: Any = None

    def is_of(self, obj: object) -> bool:
        if self.reference:
            return self.reference() is obj
        return (self.id, self.kind) == (id(obj), id(type(obj)))

    @property
    def has_parts(self) -> bool:
        return self.role is _Role.PARTS and not self.is_alias


class Homes:
    """The path by which a rank finds its own copy of each recorded object."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Path, Node]] = {}

    def of(self, obj: object) -> Path | None:
        """`None` unless it is still where it was recorded."""
        if id(obj) not in self.by_id:
            return None
        path, node = self.by_id[id(obj)]
        is_there = changes.follow(sys.modules.get(path[0]), path[1:], changes.peek) is obj
        return path if is_there and node.is_of(obj) else None

    def stand_in_for(self, obj: Any, pickler: Pickler) -> Deferred | None:
        """What unpickles as the rank's own copy of `obj`, unless that has to go by value."""
        if not (path := self.of(obj)) or isinstance(obj, tuple | type | FunctionType | LRU_CACHE):
            return None
        if len(path) == 2 and type(obj) in (numpy.ndarray, torch.Tensor):
            return None  # plain data, which the rank's own would only be overwritten with
        if not self.by_id[id(obj)][1].is_changed_in_place and can_pickle(obj):
            return None
        pickler.imported.add(path[:2])
        if type(obj) in (dict, list, set) and not pickler.packing.share and can_pickle(obj):
            return Deferred(changes.find, path, obj.copy())  # another host may lack the module
        return Deferred(changes.find, path)


class Reader:
    """Reads objects for one pass over them, and holds what it learns only for that long."""

    def __init__(self, homes: Homes) -> None:
        self.homes, self.maps = homes, MappedFiles()
        self._kinds: dict[int, _Kind] = dict(_BUILT_IN_KINDS)
        self._own: dict[str, bool] = {}
        self._singletons: dict[str, set[int]] = {}

    def _is_own(self, module: object) -> bool:
        if type(module) is str and module not in self._own:
            self._own[module] = scripts.is_own(module)
        return type(module) is str and self._own[module]

    def kind(self, obj: object) -> _Kind:
        cls = type(obj)
        if id(cls) not in self._kinds:
            self._kinds[id(cls)] = _study(cls, self._is_own(class_dict(cls).get("__module__")))
        return self._kinds[id(cls)]

    def role(self, obj: Any) -> _Role:
        cls, kind = type(obj), self.kind(obj)
        if cls is str or cls is bytes:
            return _Role.VALUE if len(obj) <= _MOST_ATOMS else _Role.DIGEST
        if cls is tuple and len(obj) <= _MOST_ATOMS and all(map(is_atom, obj)):
            return _Role.VALUE
        if cls is FunctionType:
            is_own = self._is_own(obj.__globals__.get("__name__")) or self._is_own(obj.__module__)
            return _Role.PARTS if is_own else _Role.IDENTITY
        if issubclass(cls, type):
            is_own = self._is_own(class_dict(obj).get("__module__"))
            return _Role.PARTS if is_own else _Role.IDENTITY
        if kind.role is not _Role.VALUE and kind.package and self._is_singleton(obj, kind.package):
            return _Role.IDENTITY
        if cls is numpy.ndarray and obj.dtype.hasobject:
            return _Role.DIGEST
        return kind.role

    def _is_singleton(self, obj: object, package: str) -> bool:
        """Like `sys.argv`. Those belong to their library, and each process has its own."""
        if package not in self._singletons:
            modules = [m for m in (sys, os, sys.modules.get(package)) if type(m) is ModuleType]
            self._singletons[package] = set(map(id, gc.get_referents(*map(vars, modules))))
        return id(obj) in self._singletons[package]

    def namespace(self, obj: object) -> Any:
        if issubclass(type(obj), type):
            return gc.get_referents(class_dict(obj))[0]
        descriptor = self.kind(obj).descriptors.get("__dict__")
        return descriptor.__get__(obj) if descriptor else {}

    def parts(self, obj: Any) -> dict[Any, Any]:
        """By step."""
        kind, parts = self.kind(obj), dict[Any, Any]()
        for name, value in dict.copy(self.namespace(obj)).items():
            if type(name) is str and not _is_bookkeeping(name, value):
                parts[name] = value
        for name, descriptor in kind.descriptors.items():
            try:  # noqa: SIM105, since `suppress` is slow
                parts[name] = descriptor.__get__(obj)
            except (AttributeError, ValueError):  # it is empty
                pass
        parts.pop("__dict__", None)
        if kind.base in (dict, OrderedDict) and all(map(is_atom, dict.keys(obj))):
            parts.update(((key,), value) for key, value in list(kind.base.items(obj)))
        elif kind.base:
            parts.update(enumerate(changes.members(obj, kind.base)))
        return parts

    def is_large(self, obj: Any, room: int) -> bool:
        base = self.kind(obj).base
        if not base or (size := base.__len__(obj)) <= _MOST_ATOMS:
            return False
        return size > room or all(map(is_atom, changes.members(obj, base)))

    def digest(self, obj: object, seen: list[Any]) -> Any:
        """Of all that `obj` leads to. It stops at functions and the like, and lists them."""
        digester = _Digester(self, obj, seen)
        try:
            digester.dump(obj)
        except RecursionError:
            return None
        return Unread.MAY_CHANGE if digester.has_unread else digester.hash.digest()


def _is_bookkeeping(name: str, value: object) -> bool:
    """Whether Python itself sets this attribute, like `__warningregistry__` or `__file__`."""
    return name[:2] == "__" and not callable(value)


def _study(cls: type, is_own: bool) -> _Kind:
    classes = mro(cls)
    found: dict[str, Any] = {}  # the class's attributes
    for each in reversed(classes):
        found.update(class_dict(each))
    descriptors = {
        name: value
        for each in classes
        for name, value in class_dict(each).items()
        if (name == "__dict__" and type(value) in (GetSetDescriptorType, MemberDescriptorType))
        or (type(value) is MemberDescriptorType and "__slots__" in class_dict(each))
    }
    for special, names in _SPECIAL_ATTRIBUTES.items():
        if issubclass(cls, special):
            descriptors.update({name: vars(special)[name] for name in names})
    is_plain, base, known = id(cls) in _PLAIN_IDS, changes.container_base(cls), contents.of(cls)
    if not (is_plain or issubclass(cls, type | ModuleType)):
        descriptors["__class__"] = vars(object)["__class__"]
    has_state_in_c = any(
        id(each) not in _PLAIN_IDS
        and (
            class_flags(each) & _IMMUTABLE_TYPE
            or type(class_dict(each).get("__new__")) is type(len)
        )
        and each.__name__ != "Generic"
        for each in classes
    )
    is_hashed_by_value = found["__hash__"] not in (None, object.__hash__) and cls is not memoryview
    is_descriptor = "__get__" in found and not issubclass(cls, partial)  # one since Python 3.13
    is_part_of_a_class = is_descriptor or issubclass(cls, Enum)
    if known:
        role = _Role.CONTENTS
    elif issubclass(cls, _IDENTIFIED) or (is_part_of_a_class and not is_own):
        role = _Role.IDENTITY
    elif issubclass(cls, int | float | str | PurePath | CodeType | type(None)) or (
        is_hashed_by_value and not (is_own or base or "__dict__" in descriptors)
    ):
        role = _Role.VALUE
    else:
        role = _Role.HIDDEN if has_state_in_c else _Role.PARTS
    package = None if is_own else str(found.get("__module__", "builtins")).partition(".")[0]
    return _Kind(
        role, package, not (is_own or is_plain), base, descriptors, known, bool(weakref_offset(cls))
    )


_COMMON = (*_PLAIN, FunctionType, CellType, CodeType, ModuleType, str, int, float, bool, type(None))
_BUILT_IN_KINDS = {id(cls): _study(cls, is_own=False) for cls in _COMMON}


class _Digester(pickle.Pickler):
    """The C pickler goes through plain containers quickly, and asks only about other objects."""

    def __init__(self, reader: Reader, top: object, seen: list[Any]) -> None:
        self.hash, self.has_unread = hashlib.sha1(usedforsecurity=False), False
        super().__init__(SimpleNamespace(write=self.hash.update), protocol=5)
        self._reader, self._top, self._seen = reader, id(top), seen

    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if obj is int else (int, (), (id(type(obj)), self._state(obj)))

    def _state(self, obj: Any) -> object:
        reader, role, kind = self._reader, self._reader.role(obj), self._reader.kind(obj)
        is_code = issubclass(type(obj), type | FunctionType | FrameType)
        if role is _Role.VALUE:
            return id(obj)
        if role is _Role.IDENTITY or is_code or (id(obj) != self._top and reader.homes.of(obj)):
            self._seen.append(obj)
            return id(obj)
        if role is _Role.CONTENTS and kind.contents:
            digest = kind.contents.digest(obj, reader.maps)
            self.has_unread |= digest is Unread.MAY_CHANGE
            return repr(digest)
        if role is _Role.PARTS:
            return reader.parts(obj)
        return obj.tolist() if type(obj) is numpy.ndarray else gc.get_referents(obj)


class Record:
    """What a module, or another object with attributes, held at one time.

    With an `earlier` record of it, the digests are taken from that, and no data is read again.
    """

    def __init__(self, name: str, top: object, homes: Homes, earlier: "Record | None" = None):
        self.name, self.top = name, Node(top, _Role.PARTS)
        self.words: set[str] = set()  # the names in its functions' code
        self.with_data: set[str] = set()  # the globals in which `looks_unchanged` misses a change
        self.homes: dict[int, tuple[Path, Node]] = {}  # the objects that it was the first to see
        self._digested: dict[Path, Node] = {}
        reader, holders, data = Reader(homes), set[int](), list[tuple[Path, Node, Any]]()
        with pytorch.without_modes():
            for root, value in reader.parts(top).items():
                for path, node, obj in self._walk(reader, (name, root), value):
                    if node.role is _Role.PARTS:
                        holders.update((id(obj), id(reader.namespace(obj))))
                    else:
                        data.append((path, node, obj))
            if type(top) is ModuleType:
                homes.by_id.update(self.homes)  # first, since a digest stops at these
            for path, node, obj in data:
                self._digest(
                    reader, path, node, obj, earlier._digested.get(path) if earlier else None
                )
        self._addresses = _Addresses(reader.namespace(top), holders)

    def _walk(self, reader: Reader, path: Path, obj: Any) -> Iterator[tuple[Path, Node, Any]]:
        """Record one global, breadth first, so that each object gets its shortest path.

        Yields the objects that no record had before.
        """
        pending, limit = deque([(self.top, path, obj, False)]), len(self.homes) + _MOST_OBJECTS
        while pending:
            parent, path, obj, in_set = pending.popleft()
            if (role := reader.role(obj)) is _Role.VALUE:
                parent.parts[path[-1]] = obj
                self.words.update(obj.co_names if type(obj) is CodeType else ())
                continue
            # A rank's set has another order, so no path leads to a member.
            node = parent.parts[path[-1]] = Node(obj, _Role.IDENTITY if in_set else role)
            kind = reader.kind(obj)
            if kind.takes_weak_references and not kind.contents:
                node.reference = weakref.ref(obj)
            if node.role is _Role.IDENTITY:
                continue
            home = reader.homes.of(obj)
            node.is_alias = id(obj) in self.homes or bool(home and home[0] != self.name)
            if node.is_alias:
                continue
            self.homes[id(obj)] = path, node
            room = limit - len(self.homes) - len(pending) if len(path) < _DEEPEST else 0
            if role is _Role.PARTS and (room <= 0 or reader.is_large(obj, room)):
                node.role = _Role.DIGEST
            is_mutable = kind.base not in (None, tuple, frozenset)
            node.is_changed_in_place = is_mutable or node.role in (_Role.PARTS, _Role.CONTENTS)
            yield path, node, obj
            if node.role is _Role.PARTS:
                is_set = kind.base in (set, frozenset)
                pending += [(node, (*path, s), v, is_set) for s, v in reader.parts(obj).items()]

    def _digest(self, reader: Reader, path: Path, node: Node, obj: Any, old: Node | None) -> None:
        if old and (old.id, old.kind) == (node.id, node.kind):
            node.glance, node.digest = old.glance, old.digest
        elif node.role is _Role.CONTENTS and (known := reader.kind(obj).contents):
            node.glance, node.digest = known.glance(obj), known.digest(obj, reader.maps)
        else:
            node.glance, node.digest = _size(reader, obj), reader.digest(obj, [])
        if node.role is not _Role.HIDDEN:
            self.with_data.add(path[1])
        self._digested[path] = node

    def looks_unchanged(self, top: object, most_references: float = math.inf) -> bool | None:
        """Whether every object still holds the same objects. It is quick, since it loops in C.

        `None` if that holds as far as `most_references` go.
        """
        return self._addresses.match(vars(top), most_references)

    def mark_changed(self, node: Node, step: Any) -> None:
        """Have this part count as changed, whatever it holds."""
        node.parts[step], self._addresses.of_values = object(), b""


_END = (None,)  # follows each holder, so that no object can move on to the next one unseen


class _Addresses:
    """Of all that a namespace leads to, level by level, by way of the objects with `wanted` ids."""

    def __init__(self, namespace: dict[str, Any], wanted: set[int]) -> None:
        self._levels: list[
            tuple[int, Any]
        ] = []  # the count so far, and what picks the next holders
        found, dicts = [namespace, _END], [0, 0]  # an `itemgetter` of one item gives no tuple
        holders: Any = tuple(found)
        while holders:
            start = len(found)
            found += gc.get_referents(*holders)
            places = {
                key: n for n, key in enumerate(map(id, found[start:]), start) if key in wanted
            }
            wanted.difference_update(places)
            dicts += [n for n in places.values() if issubclass(type(found[n]), dict)]
            picked = [each for place in places.values() for each in (place, 1)]
            pick_holders: Any = operator.itemgetter(*picked) if picked else lambda _: ()
            self._levels.append((len(found), pick_holders))
            holders = pick_holders(found)
        self._pick_dicts = operator.itemgetter(*dicts)
        self.of_values, self._of_keys = cpython.addresses(tuple(found)), self._keys(found)

    def _keys(self, found: list[Any]) -> bytes:
        """The collector doesn't list a dict's keys if they are strings."""
        keys = itertools.chain.from_iterable(map(dict.keys, self._pick_dicts(found)[1:]))
        return cpython.addresses(tuple(keys))

    def match(self, namespace: dict[str, Any], most_references: float) -> bool | None:
        holders = found = [namespace, _END]
        for count, pick_holders in self._levels:
            if count > most_references:
                return None if self.of_values.startswith(cpython.addresses(tuple(found))) else False
            found += gc.get_referents(*holders)
            if len(found) != count:
                return False
            holders = pick_holders(found)
        same_values = cpython.addresses(tuple(found)) == self.of_values
        return same_values and self._keys(found) == self._of_keys


def _size(reader: Reader, obj: Any) -> int:
    return base.__len__(obj) if (base := reader.kind(obj).base) else 0


class Depth(IntEnum):
    """How closely a comparison looks at data."""

    NONE = auto()  # only at the first few objects, for an import
    GLANCE = auto()  # large data only if a quick sign shows a change
    WHOLE = auto()
    TAKE_HIDDEN = auto()  # and an object with state in C counts as changed
    TAKE_DATA = auto()  # and so does every tensor, array and random generator
    TAKE_VALUES = auto()  # and every small value


class Found(NamedTuple):
    change: Change
    within: Any  # the outermost object of a library's class that it is in, or `None`
    is_certain: bool  # False if it may be as the import made it
    is_of_same_class: bool = False  # as what it replaces


class Comparison:
    """How one global differs from its record."""

    def __init__(self, reader: Reader, record: Record, top: Any, root: str, depth: Depth) -> None:
        self.found: list[Found] = []
        self.seen: list[Any] = []  # the functions, modules and other globals' objects in it
        self.texts: list[Change] = []  # the unchanged strings and paths in it
        self._reader, self._depth, self._visits = reader, depth, 0
        then, now = record.top.parts.get(root, Mark.ABSENT), vars(top).get(root, Mark.ABSENT)
        if then is Mark.ABSENT and _is_bookkeeping(root, now):
            return
        self._compare_part((record.name,), root, then, now, None)

    def _compare_part(self, path: Path, step: Any, then: Any, now: Any, within: Any) -> bool | None:
        """For a member, which can't be set alone, this returns what `_differs` does."""
        differs = self._differs(then, now, (*path, step), within)
        if type(step) is int:
            return differs
        if differs is not None:
            is_of_same_class = type(then) is Node and then.kind == id(type(now))
            self.found.append(Found(Change(path, step, now), within, differs, is_of_same_class))
        elif within is None and issubclass(type(now), str | PurePath):
            self.texts.append(Change(path, step, now))
        return None

    def _differs(self, then: Any, now: Any, path: Path, within: Any) -> bool | None:
        """True if `now` has to be sent, False if it is sent to be safe, and `None` if it isn't."""
        if type(then) is not Node:
            if then is not now:
                return True
            is_taken = self._depth >= Depth.TAKE_VALUES and is_atom(now)
            return False if is_taken else None
        if not then.is_of(now):
            return True
        is_code = issubclass(type(now), type | FunctionType)
        if then.is_alias and not is_code and not self._reader.homes.of(now):
            return False  # it has left the place where it would be compared
        if then.is_alias or is_code or then.role in (_Role.IDENTITY, _Role.CONTENTS):
            self.seen.append(now)
        if then.is_alias or then.role is _Role.IDENTITY:
            return None
        if then.role is _Role.PARTS:
            return self._compare_parts(then, now, path, within)
        with pytorch.without_modes():
            differs = self._data_differs(then, now)
        if differs is None:
            return None
        if not then.is_changed_in_place:
            return differs and then.role is not _Role.HIDDEN
        self._rewrite(path, now, within, differs)
        return None

    def _rewrite(self, path: Path, now: Any, within: Any, is_certain: bool) -> None:
        change = Change(path, Mark.CONTENTS, changes.read(now, Mark.CONTENTS))
        self.found.append(Found(change, within, is_certain))

    def _data_differs(self, then: Node, now: Any) -> bool | None:
        if self._depth < Depth.GLANCE:
            return None
        known = self._reader.kind(now).contents if then.role is _Role.CONTENTS else None
        glance = known.glance(now) if known else _size(self._reader, now)
        if type(then.digest) is Unread:
            if glance != then.glance:
                return True
            is_taken = then.digest is Unread.MAY_CHANGE and self._depth >= Depth.WHOLE
            return False if is_taken else None
        if glance is not None and glance == then.glance and self._depth < Depth.WHOLE:
            return None
        digest = known.digest(now, None) if known else self._reader.digest(now, self.seen)
        if digest != then.digest:
            return True
        taken_from = Depth.TAKE_DATA if known else Depth.TAKE_VALUES
        if then.role is _Role.HIDDEN or digest is None:
            taken_from = Depth.TAKE_HIDDEN
        return False if self._depth >= taken_from else None

    def _compare_parts(self, then: Node, now: Any, path: Path, within: Any) -> bool | None:
        self._visits += 1
        if max(self._visits, len(then.parts)) > _FEW and self._depth < Depth.GLANCE:
            return None
        kind, old, new = self._reader.kind(now), then.parts, self._reader.parts(now)
        is_code = issubclass(type(now), type | FunctionType)
        if within is None and kind.is_librarys and not is_code:
            within = now
        depth = self._depth
        if is_code:  # an object's class isn't among its values
            self._depth = min(depth, Depth.WHOLE)
        items = [step for step in new if type(step) is tuple]
        kept = [step for step in old if type(step) is tuple and step in new]
        # Members are rewritten together, and so are items if only that gives them their order.
        verdicts: list[bool | None] = [True] if kept != items[: len(kept)] else []
        for step in {**old, **new}:
            before, after = old.get(step, Mark.ABSENT), new.get(step, Mark.ABSENT)
            verdicts.append(self._compare_part(path, step, before, after, within))
        self._depth = depth
        if all(verdict is None for verdict in verdicts):
            return None
        if kind.base in (tuple, frozenset):
            return any(verdicts)
        self._rewrite(path, now, within, any(verdicts))
        return None
