"""The caller finds out here which globals of the user's modules a call can reach.

It follows names: from the call's code to the globals that it mentions, to the functions in those,
and so on. Such a global is *used*, and the user is told if it can't travel.

Names can't show everything, as when a library builds a class that a YAML file names. So the other
globals travel too. But on live ranks a large one is checked for changes only when it is reached.
"""

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from torchfoo._payload.mirror.inspection import Global, Role
from torchfoo._payload.mirror.module_graph import ModuleGraph, is_from_script
from torchfoo._payload.pickling import scripts

# Code that mentions one of these may read any global of a module that it has.
_LOOKUPS = {"eval", "exec", "getattr", "vars", "__dict__", "getmembers", "attrgetter"}


class Reach:
    """This collects the globals that a call can reach.

    Pass the call's objects to `follow`, until `take_script_definitions` returns no more.
    """

    def __init__(self, graph: ModuleGraph) -> None:
        self.used: set[Global] = set()
        self.reached: dict[Global, None] = {}  # also those that a lookup may find
        self._graph = graph
        self._held_modules: set[str] = set()  # those that the call has or names
        self._words: set[str] = set()
        self._followed: dict[int, Any] = {}
        self._pending: dict[Global, None] = {}

    def add_words(self, words: Iterable[str]) -> None:
        """Add strings that may name a global or a module."""
        self._words.update(words)

    def reach(self, name: Global) -> None:
        """Record that the call may reach this global."""
        if name in self._graph.groups and name not in self.reached:
            self._pending[name] = None

    def use(self, name: Global) -> None:
        """Record that the call's code names this global, or holds an object under it."""
        self.used.add(name)
        self.reach(name)

    def follow(self, obj: Any, layers: int = 2) -> None:
        """Follow an object of the call: a function, a class, a module, or what may wrap one."""
        if id(obj) in self._followed:
            return
        self._followed[id(obj)] = obj
        kind = type(obj)
        node = self._graph.nodes.get(id(obj))
        if node:
            self.use(node.root)
        if issubclass(kind, ModuleType):
            self._held_modules.add(object.__getattribute__(obj, "__dict__").get("__name__"))
        elif kind is FunctionType:
            self._follow_function(obj)
        elif issubclass(kind, type):
            for base in obj.__bases__:
                self.follow(base)
        elif node and node.role in (Role.BY_PART, Role.BY_MEMBERS, Role.DATA):
            self.follow(kind)
        elif layers:
            for part in gc.get_referents(obj):  # of a property or a bound method, say
                self.follow(part, layers - 1)

    def _follow_function(self, func: FunctionType) -> None:
        module = func.__globals__.get("__name__", "")
        if module not in self._graph.modules and not scripts.is_users(module):
            return
        self._words |= scripts.words_in(func.__code__)
        names = scripts.global_names(func.__code__)
        if not scripts.FINDS_GLOBALS.isdisjoint(names):
            for name in list(func.__globals__):
                self.reach((module, name))
        for name in names:
            self.use((module, name))
        for name in scripts.assigned_globals(func.__code__):
            self.reach((module, name))

    def take_script_definitions(self) -> list[Any]:
        """Follow all that is reached. Return the scripts' definitions that are newly found."""
        found: list[Any] = []
        while pending := self._take_pending():
            self.reached.update(pending)
            for group in map(self._graph.groups.__getitem__, pending):
                for obj in (*(node.obj for node in group.nodes), *group.others, *group.digested):
                    self.follow(obj)
                found += filter(is_from_script, group.digested)
        return found

    def _take_pending(self) -> dict[Global, None]:
        modules = self._graph.modules
        if self._words:
            self._held_modules.update(n for n in modules if n.rpartition(".")[2] in self._words)
        has_lookups = not _LOOKUPS.isdisjoint(self._words)
        for module in self._held_modules.intersection(modules):
            for root in modules[module].parts:
                if root in self._words:
                    self.use((module, root))
                elif has_lookups:
                    self.reach((module, root))
        pending = {name: None for name in self._pending if name not in self.reached}
        self._pending = {}
        return pending
