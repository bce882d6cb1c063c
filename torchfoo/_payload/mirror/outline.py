"""In the caller: a walk over the objects in the user's modules, and how each reaches a rank.

The import hook walks too, in programs that may never make a call. So this runs none of the user's
code: objects are read through their built-in bases.
"""

import gc
import itertools
import logging
import os
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torchfoo._payload.pickling import reducers, scripts
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Mark, Members, Traits
from torchfoo._system.private import cpython

Global = tuple[str, str]  # a module's name, and a name in it
Path = tuple[Any, ...]  # a module's name, and then steps, or positions among members

MOST_MEMBERS = 1000  # of a container that is entered
_MOST_OBJECTS = 20_000  # that are entered under one global
_DEEPEST = 50
_PLAIN_CLASSES = (dict, OrderedDict, defaultdict, list, set, deque, SimpleNamespace, Namespace)
_PLAIN_IDS = frozenset(map(id, (*_PLAIN_CLASSES, object, tuple, frozenset)))
_PER_PROCESS = (logging.Logger, logging.Handler, cpython.LAZY_IMPORT)


class Role(Enum):
    """What a rank does with its own import's copy of an object."""

    ENTERED = auto()  # it sets its parts, one by one
    LARGE = auto()  # it replaces all of its members at once
    DATA = auto()  # it overwrites the tensor or array
    CACHE = auto()  # it sets the values in the one object that the cached function holds
    OPAQUE = auto()  # it replaces it with a copy of the caller's, if that can be pickled
    TUPLE = auto()  # it replaces it too, and the objects in it have roles of their own
    KEPT = auto()  # it keeps it: a descriptor, a logger or an open file, say
    NAMED = auto()  # likewise, and pickle finds it by name: a library's function, say


IN_PLACE = (Role.ENTERED, Role.LARGE, Role.DATA, Role.CACHE)


class Node:
    """One object, where the walk first met it."""

    __slots__ = ("birthmark", "obj", "parts", "path", "role", "within")

    def __init__(self, obj: Any, role: Role, path: Path, within: Any) -> None:
        self.obj = obj
        self.role = role
        self.path = path
        self.within = within  # the outermost instance of a library's class around it, or itself
        self.parts: dict[Any, Any] = {}
        self.birthmark: Any = None  # in a survey, if an import has made the object

    @property
    def root(self) -> Global:
        return self.path[0], self.path[1]


def read(obj: Any) -> dict[Any, Any]:
    """The parts of an object that is entered. One whose class has changed counts as another."""
    reading = parts.read(obj)
    reading.pop("__class__", None)
    return reading


def children(reading: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for step, value in reading.items():
        if type(value) is Members:
            yield from enumerate(value)
        else:
            yield step, value


def members_of(container: Any) -> Iterator[Any]:
    """Of a dict, its keys and values by turns."""
    base = parts.traits_of(type(container)).base
    if base is None:
        return iter(parts.plain_view(container).flat)
    if not issubclass(base, dict):
        return base.__iter__(container)
    # An `OrderedDict` hashes its keys as it lists them, which may run their code.
    first_keys = itertools.islice(dict.keys(container), MOST_MEMBERS)
    if all(map(is_atom, first_keys)):
        ordered = base
    else:
        ordered = dict
    return itertools.chain.from_iterable(ordered.items(container))


def child(obj: Any, hop: Any) -> Any:
    """`Mark.ABSENT` if there is none."""
    traits = parts.traits_of(type(obj))
    if type(hop) is str and hop in parts.attributes_of(obj):
        return parts.attributes_of(obj)[hop]
    if type(hop) is tuple:
        is_mapping = traits.base in (dict, OrderedDict)
        if is_mapping:
            return dict.get(obj, hop[0], Mark.ABSENT)
        return Mark.ABSENT
    if type(hop) is int:
        members = members_of(obj) if traits.base else iter(())
        return next(itertools.islice(members, hop, None), Mark.ABSENT)
    if traits.base in (dict, OrderedDict) or traits.kind is Kind.MODULE:
        return Mark.ABSENT
    return read(obj).get(hop, Mark.ABSENT)


def follow(path: Path) -> Any:
    obj = sys.modules.get(path[0], Mark.ABSENT)
    for hop in path[1:]:
        if obj is not Mark.ABSENT:
            obj = child(obj, hop)
    return obj


class Walker:
    """For one walk. It meets each object once, and holds what it learns only for that long.

    It passes over the objects that `is_elsewhere`. Only one that `is_imported` is entered against
    its own way of pickling, since a rank has nothing else to make one from.
    """

    def __init__(
        self, is_elsewhere: Callable[[Any], bool], is_imported: Callable[[Any], bool]
    ) -> None:
        self.nodes: dict[int, Node] = {}  # by id
        self._is_elsewhere = is_elsewhere
        self._is_imported = is_imported
        self._own_modules: dict[object, bool] = {}
        self._scripts: dict[str, bool] = {}
        self._singletons: dict[str, set[int]] = {}
        self._roles: dict[int, Role] = {}  # by the id of a class

    def walk(self, root: Global, value: Any) -> tuple[list[Node], list[Any]]:
        """The new nodes under one global, and the objects there that are NAMED or were met before.

        It goes breadth first, so that each object gets its shortest path.
        """
        new: list[Node] = []
        others = []
        pending: deque[tuple[Path, Any, Any]] = deque([(root, value, None)])
        while pending:
            path, obj, within = pending.popleft()
            if is_atom(obj) or (type(obj) is tuple and all(map(is_atom, obj))):
                continue
            if id(obj) in self.nodes or self._is_elsewhere(obj):
                others.append(obj)
                continue
            has_room = len(new) + len(pending) < _MOST_OBJECTS and len(path) < _DEEPEST
            role = self._role_of(obj, has_room)
            if role is Role.NAMED:
                others.append(obj)
                continue
            if within is None and role is Role.ENTERED and self._is_librarys_instance(obj):
                within = obj
            node = Node(obj, role, path, within)
            self.nodes[id(obj)] = node
            new.append(node)
            if role is Role.ENTERED or role is Role.TUPLE:
                node.parts = read(obj)
                pending += [((*path, hop), each, within) for hop, each in children(node.parts)]
        return new, others

    def _role_of(self, obj: Any, has_room: bool) -> Role:
        cls = type(obj)
        traits = parts.traits_of(cls)
        if traits.kind is Kind.FUNCTION or traits.kind is Kind.CLASS:
            if self._is_own_definition(obj):
                return Role.ENTERED
            return Role.NAMED
        if traits.kind is Kind.MODULE:
            return Role.NAMED
        if id(cls) not in self._roles:
            self._roles[id(cls)] = self._role_by_class(cls, traits)
        role = self._roles[id(cls)]
        if role is Role.OPAQUE and traits.is_hashed_by_value:
            return role
        if self._is_singleton(obj):
            return Role.KEPT
        if traits.kind is Kind.ARRAY:
            return _role_of_array(obj)
        if role is Role.ENTERED and traits.kind is not Kind.PLAIN and not self._is_imported(obj):
            return Role.OPAQUE
        if role in (Role.ENTERED, Role.TUPLE) and not (has_room and is_small_and_plain(obj)):
            if role is Role.ENTERED and traits.base:
                return Role.LARGE
            return Role.OPAQUE
        return role

    def _role_by_class(self, cls: type, traits: Traits) -> Role:
        is_own = self._is_own_class(cls)
        if traits.kind in (Kind.TENSOR, Kind.ARRAY):
            return Role.DATA
        if traits.kind is Kind.IMMUTABLE:
            return Role.TUPLE
        if cls is reducers.LRU_CACHE:
            return Role.CACHE
        if traits.kind is Kind.FILE or reducers.is_per_process(cls):
            return Role.KEPT
        if issubclass(cls, (Enum, *_PER_PROCESS)) or _module_of(cls) in ("typing", "__future__"):
            return Role.KEPT
        if not is_own and _is_descriptor(cls):
            return Role.KEPT
        # A UUID is one. OmegaConf's nodes are hashed by value too, but change.
        is_a_value = traits.is_hashed_by_value and not (is_own or traits.namespace)
        if traits.has_state_in_c or is_a_value or (traits.has_own_reduce and not is_own):
            return Role.OPAQUE
        return Role.ENTERED

    def _is_own_module(self, name: object) -> bool:
        if type(name) is not str:
            return False
        if name not in self._own_modules:
            self._own_modules[name] = scripts.is_own_module(name, finished=True)
        return self._own_modules[name]

    def _is_own_class(self, cls: type) -> bool:
        module = _module_of(cls)
        if module not in self._scripts:
            self._scripts[module] = scripts.is_script(module)
        return self._scripts[module] or self._is_own_module(module)

    def _is_own_definition(self, obj: Any) -> bool:
        """Of an own module. A script's goes by value, with its globals."""
        if type(obj) is not FunctionType:
            return self._is_own_module(_module_of(obj))
        home = obj.__globals__.get("__name__", "")
        if self._is_own_module(home):
            return True
        # A library's decorator gives its wrapper the module of the user's function.
        return self._is_own_module(obj.__module__) and not scripts.is_script(home)

    def _is_librarys_instance(self, obj: Any) -> bool:
        is_instance = parts.kind_of(obj) not in (Kind.FUNCTION, Kind.CLASS)
        return is_instance and id(type(obj)) not in _PLAIN_IDS and not self._is_own_class(type(obj))

    def _is_singleton(self, obj: object) -> bool:
        """Like `sys.argv`. Those belong to their library, and each process has its own."""
        name = _module_of(type(obj))
        if name not in self._singletons:
            modules = [sys, os, sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
            tables = [vars(module) for module in modules if type(module) is ModuleType]
            is_own = self._is_own_class(type(obj))
            if is_own:
                self._singletons[name] = set()
            else:
                self._singletons[name] = set(map(id, gc.get_referents(*tables)))
            if name == "builtins":  # an interactive session keeps its last result there
                self._singletons[name].discard(id(tables[-1].get("_")))
        return id(obj) in self._singletons[name]


def _module_of(cls: type) -> str:
    name = parts.class_dict(cls).get("__module__")
    if type(name) is str:
        return name
    return "builtins"


def _is_descriptor(cls: type) -> bool:
    has_get = any("__get__" in parts.class_dict(ancestor) for ancestor in parts.mro(cls))
    return has_get and not issubclass(cls, partial)  # that is one since Python 3.13


def _role_of_array(array: Any) -> Role:
    if parts.holds_objects(array):
        return Role.LARGE
    if parts.plain_view(array).flags.writeable:
        return Role.DATA
    return Role.OPAQUE


def is_small_and_plain(obj: Any) -> bool:
    """No path leads to a key, or to a member of a set, whose order differs in a rank."""
    traits = parts.traits_of(type(obj))
    if traits.base is None:
        return True
    if traits.base.__len__(obj) > MOST_MEMBERS:
        return False
    if traits.base in (dict, OrderedDict):
        return all(map(is_atom, dict.keys(obj)))
    return traits.base not in (set, frozenset) or all(map(is_atom, traits.base.__iter__(obj)))
