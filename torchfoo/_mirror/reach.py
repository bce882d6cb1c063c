"""In the caller: which globals of the user's modules a call can reach, and how they have changed.

It follows names: from the call's code to the globals that it mentions, to the functions in those,
and so on. Such a global is *used*. It is compared whole, and the user is told if it can't travel.

Names can't show everything, as when a library builds a class that a YAML file names. So every other
global is still checked, but quickly, and its changes travel only if they can.
"""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torchfoo._mirror.changes import Change
from torchfoo._mirror.records import Comparison, Depth, Found, Homes, Reader, Record
from torchfoo._pickling import scripts

Global = tuple[str, str]  # a module's name, and a name in it

# Code that mentions one of these may read any global of a module that it has.
_LOOKUPS = {*scripts.FINDS_GLOBALS, "getattr", "vars", "__dict__", "getmembers", "attrgetter"}


class Reach:
    """Give it what the call holds, and take `new_changes`, until there are no more."""

    def __init__(self, records: Mapping[str, Record], homes: Homes, own_module: str | None) -> None:
        """`own_module` is that of the called function."""
        self.used: set[Global] = set()
        self.compared: dict[Global, Depth] = {}
        self.only_seem_changed: list[str] = []  # as when Python gives a function a `__dict__`
        self._records, self._homes, self._own_module = records, homes, own_module
        self._reader = Reader(homes)
        self._words: set[str] = set()
        self._modules: set[str] = set()  # those that the call has, or names
        self._followed: dict[int, Any] = {}
        self._pending: dict[Global, Depth] = {}
        self._found: set[tuple[Any, Any]] = set()
        self._texts: dict[Global, list[Change]] = {}

    def add_words(self, words: Iterable[str]) -> None:
        self._words.update(words)

    def compare(self, name: Global, depth: Depth) -> None:
        done = (self.compared.get(name, Depth.NONE), self._pending.get(name, Depth.NONE))
        if name[0] in self._records and depth > max(done):
            self._pending[name] = depth

    def use(self, name: Global, depth: Depth = Depth.WHOLE) -> None:
        self.used.add(name)
        self.compare(name, depth)

    def follow(self, obj: Any, layers: int = 2) -> None:
        """A function, class or module that the call has, or what may wrap one."""
        if id(obj) in self._followed:
            return
        self._followed[id(obj)], kind = obj, type(obj)
        if home := self._homes.of(obj):
            self.use((home[0], home[1]))
        if issubclass(kind, ModuleType):
            self._modules.add(object.__getattribute__(obj, "__dict__").get("__name__"))
        elif kind is FunctionType and scripts.is_own(module := obj.__globals__.get("__name__")):
            self._words |= scripts.words_in(obj.__code__)
            names = scripts.global_names(obj.__code__)
            if not scripts.FINDS_GLOBALS.isdisjoint(names):
                self._modules.add(module)
            depth = Depth.TAKE_HIDDEN if module == self._own_module else Depth.WHOLE
            for name in names if module in self._records else ():
                self.use((module, name), depth)
        elif layers and kind is not FunctionType and not issubclass(kind, type):
            for part in gc.get_referents(obj):  # of a property or a bound method, say
                self.follow(part, layers - 1)

    def new_changes(self) -> dict[Global, list[Found]]:
        """Of the globals that have been reached since this was last called."""
        found: dict[Global, list[Found]] = {}
        while pending := self._take_pending():
            for name, depth in pending.items():
                self.compared[name] = depth
                comparison = self._comparison(name, depth)
                self._texts[name] = comparison.texts
                found.setdefault(name, []).extend(filter(self._is_new, comparison.found))
                for obj in comparison.seen:
                    self.follow(obj)
        return {name: each for name, each in found.items() if each}

    def _is_new(self, found: Found) -> bool:
        is_new = (place := found.change[:2]) not in self._found
        self._found.add(place)
        return is_new

    def _take_pending(self) -> dict[Global, Depth]:
        if self._words:
            self._modules.update(n for n in self._records if n.rpartition(".")[2] in self._words)
        for module in self._modules.intersection(self._records):
            for root in self._roots(module):
                if root in self._words:
                    self.use((module, root))
                elif not _LOOKUPS.isdisjoint(self._words):
                    self.compare((module, root), Depth.WHOLE)
        pending, self._pending = self._pending, {}
        return pending

    def _roots(self, module: str) -> Iterable[str]:
        return {**self._records[module].top.parts, **self._reader.parts(sys.modules[module])}

    def _comparison(self, name: Global, depth: Depth) -> Comparison:
        module, root = name
        return Comparison(self._reader, self._records[module], sys.modules[module], root, depth)

    def other_changes(self) -> Iterator[list[Found]]:
        """Of each global that hasn't been reached."""
        for module, record in self._records.items():
            unchanged = record.looks_unchanged(sys.modules[module])
            if unchanged and not record.with_data:
                continue
            roots = record.with_data if unchanged else self._roots(module)
            others = [(module, root) for root in roots if (module, root) not in self.compared]
            found = [self._comparison(name, Depth.GLANCE).found for name in others]
            if not (unchanged or any(found) or any(path[0] == module for path, _ in self._found)):
                self.only_seem_changed.append(module)
            yield from found

    def texts(self) -> list[Change]:
        """The strings and paths that the call mentions, and that are as the import made them."""
        texts = (text for name in self.used for text in self._texts.get(name, ()))
        return [
            text
            for text in texts
            if len(text.path) == 1 or not self._words.isdisjoint(_words_in(text.step))
        ]


def _words_in(step: str | tuple[Any]) -> tuple[Any]:
    return (step,) if isinstance(step, str) else step
