"""In the caller: all that the user's modules hold at one call."""

import gc
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from torchfoo._payload.mirror import outline
from torchfoo._payload.mirror.birthmarks import Birthmarks, mark_of
from torchfoo._payload.mirror.outline import Global, Node, Role, Walker
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind
from torchfoo._system.private import cpython


class Watch:
    """Tells whether some objects still hold the same objects. It is quick, since it loops in C."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._holders: list[Any] = []
        for obj in objects:
            kind = parts.kind_of(obj)
            if kind is Kind.CLASS:  # the collector would also list what Python caches on it
                self._holders += gc.get_referents(parts.class_dict(obj))
                continue
            self._holders += [obj, parts.attributes_of(obj)]
            if type(obj) is FunctionType:
                self._holders += [obj.__kwdefaults__, *(obj.__closure__ or ())]
        self._holders = [each for each in self._holders if each is not None]
        self._dicts = [each for each in self._holders if issubclass(type(each), dict)]
        self._sized = [each for each in self._holders if type(each) in (dict, list, set)]
        self._held, self._sizes = self._look()

    def _look(self) -> tuple[tuple[Any, ...], list[int]]:
        held = gc.get_referents(*self._holders)
        # The collector doesn't list a dict's keys if they are strings.
        held += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        return tuple(held), list(map(len, self._sized))

    def is_unchanged(self) -> bool:
        held, sizes = self._look()
        return sizes == self._sizes and cpython.have_same_members(held, self._held)


class Survey:
    """`foreign` has each module's name, and those of its globals that are libraries' objects."""

    def __init__(self, foreign: Mapping[str, set[str]], birthmarks: Birthmarks) -> None:
        self.birthmarks = birthmarks
        self.modules: dict[str, Node] = {}
        self.nodes_of: dict[Global, list[Node]] = {}
        self.others_of: dict[Global, list[Any]] = {}  # what is NAMED, or is another global's
        self._version = birthmarks.version
        self._watch: Watch | None = None
        walker = Walker(lambda obj: False, lambda obj: birthmarks.of(obj) is not None)
        for name, foreign_names in foreign.items():
            self._walk_module(walker, name, foreign_names)
        self.nodes = walker.nodes
        for node in (*self.modules.values(), *self.nodes.values()):
            birthmark = birthmarks.of(node.obj)
            if birthmark and birthmark.path[0] in self.modules:
                node.birthmark = birthmark
        # By id: the functions and classes whose names a rank's import won't have.
        self.new_definitions = frozenset(
            key
            for key, node in self.nodes.items()
            if not node.birthmark and parts.kind_of(node.obj) in (Kind.FUNCTION, Kind.CLASS)
        )

    def _walk_module(self, walker: Walker, name: str, foreign: set[str]) -> None:
        module = Node(sys.modules[name], Role.ENTERED, (name,), None)
        module.parts = outline.read(module.obj)
        self.modules[name] = module
        birthmark = self.birthmarks.of(module.obj)
        marks = birthmark.marks if birthmark else {}
        for root in marks.keys() - module.parts.keys():  # the caller has deleted it
            self.nodes_of[name, root] = []
            self.others_of[name, root] = []
        for root, value in module.parts.items():
            if root in foreign and marks.get(root) == mark_of(value):
                self.nodes_of[name, root] = []
                self.others_of[name, root] = [value]
            else:
                self.nodes_of[name, root], self.others_of[name, root] = walker.walk(
                    (name, root), value
                )

    def start_watching(self) -> None:
        if self._watch is None:
            nodes = (*self.modules.values(), *self.nodes.values())
            self._watch = Watch(node.obj for node in nodes if node.role is Role.ENTERED)

    def is_current(self) -> bool:
        if self._watch is None or self._version != self.birthmarks.version:
            return False
        return self._watch.is_unchanged()
