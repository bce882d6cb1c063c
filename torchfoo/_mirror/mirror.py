"""In the caller: all that it knows of its own process, and the import hook that feeds it."""

import dataclasses
import itertools
import os
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torchfoo._errors import debug, warn
from torchfoo._mirror import literals
from torchfoo._mirror.changes import Change
from torchfoo._mirror.patches import Patches, RunningCode
from torchfoo._mirror.random_state import CudaState
from torchfoo._mirror.records import Comparison, Depth, Homes, Reader, Record
from torchfoo._mirror.spares import Spares
from torchfoo._pickling import scripts
from torchfoo._pickling.reducers import is_atom
from torchfoo._private import cpython

# An import starts with a look at the other modules, since it may read what the caller has changed
# in them. To keep that quick, it looks at only so many references in each. And only the script's
# first imports look at all modules; the rest look at the latest.
_MOST_REFERENCES, _THOROUGH_IMPORTS, _LATEST_MODULES = 5000, 32, 16


@dataclasses.dataclass
class Import:
    """One of the user's own modules."""

    number: int  # a reload gets a new one
    preceded_by: list[Change]  # plain values that the caller had changed, which it may have read
    module_id: int | None = None  # these two are set as the import ends
    record: Record | None = None
    is_late: bool = False  # it had ended before torchfoo saw it
    is_new: bool = True  # no call has been packed since


class Mirror:
    """There is one, `MIRROR`. A thread holds `lock` for as long as it packs a call.

    The import hook takes no lock, since a thread that packs may be waiting for that very import.
    It only adds and replaces whole entries, and a call works on a copy of `imports`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.imports: dict[str, Import] = {}  # in the order that they started
        self.homes, self.code, self.cuda = Homes(), RunningCode(), CudaState()
        self.spares: dict[str, Spares] = {}  # by script
        self._patches: Patches | None = None
        self._numbers, self._outermost = itertools.count(), itertools.count()
        self._running: set[str] = set()  # the imports that are under way
        self._untouched: list[str] = []  # modules that only those imports can have changed
        self._seen: set[str] = set()  # the modules that `_catch_up` has looked at
        self._seen_count = 0  # the size of `sys.modules` then

    def start_watching(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))
        self._catch_up()

    def stop_watching(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """The hook. It finds what `PathFinder`, which comes next, would find."""
        spec = PathFinder.find_spec(name, path, target)
        if spec and scripts.is_own_file(spec.origin):
            cpython.report_import(spec, self._on_import, is_reload=target is not None)
        return spec

    def _on_import(self, name: str, is_starting: bool) -> None:
        try:
            self._start(name) if is_starting else self._end(name)
        except Exception:  # the import must go on as it would without torchfoo
            debug("can't record the module %s", name, exc_info=True)

    def _start(self, name: str) -> None:
        self._forget(name)
        is_outermost, others = not self._running, list(self.imports)
        self._running.add(name)
        self.imports[name] = entry = Import(next(self._numbers), [])
        if not is_outermost or next(self._outermost) >= _THOROUGH_IMPORTS:
            others = others[-_LATEST_MODULES:]
        looks = {other: self._looks_unchanged(other) for other in others}
        if is_outermost:
            self._untouched = [other for other, unchanged in looks.items() if unchanged]
        for other, unchanged in looks.items():
            if unchanged is False:
                entry.preceded_by += self._plain_changes(other)

    def _end(self, name: str) -> None:
        self._running.discard(name)
        if name in self.imports and scripts.is_own_module(name, finished=True):
            self.record(name)
            self._untouched += [name] if self._running else []
        else:  # the import failed
            self._forget(name)
        # What one import does to other modules, such as filling a registry, a rank's does too.
        while self._untouched and not self._running:
            if self._looks_unchanged(other := self._untouched.pop()) is False:
                self.record(other)

    def _looks_unchanged(self, name: str) -> bool | None:
        entry, module = self.imports.get(name), sys.modules.get(name)
        if not (entry and entry.record and entry.module_id == id(module)):
            return None
        return entry.record.looks_unchanged(module, _MOST_REFERENCES)

    def _plain_changes(self, name: str) -> list[Change]:
        """Those that need no import to be unpickled, and so can be made ahead of one."""
        record: Any = self.imports[name].record
        reader, module = Reader(self.homes), sys.modules[name]
        roots = {**record.top.parts, **reader.parts(module)}
        found = (f for r in roots for f in Comparison(reader, record, module, r, Depth.NONE).found)
        return [each.change for each in found if is_atom(each.change.value)]

    def record(self, name: str) -> None:
        entry, module = self.imports[name], sys.modules[name]
        entry.module_id = id(module)
        entry.record = Record(name, module, self.homes, entry.record)

    def _forget(self, name: str) -> None:
        entry = self.imports.pop(name, None)
        for key in entry.record.homes if entry and entry.record else ():
            self.homes.by_id.pop(key, None)

    def _catch_up(self) -> None:
        """Take in the modules that were imported before torchfoo, or not through the hook."""
        for name, entry in self.imports.copy().items():
            if entry.module_id and entry.module_id != id(sys.modules.get(name)):
                self._forget(name)
                self._seen.discard(name)
                self._seen_count = 0
        if self._seen_count == len(sys.modules):
            return
        self._seen_count = len(sys.modules)
        new = [n for n in list(sys.modules) if n not in self._seen and n not in self.imports]
        self._seen.update(new)
        own = [name for name in new if scripts.is_own_module(name, finished=True)]
        for name in sorted(own, key=lambda name: cpython.is_importing(sys.modules[name])):
            is_running = cpython.is_importing(module := sys.modules[name])
            self.imports[name] = Import(next(self._numbers), [], is_late=not is_running)
            if is_running and module.__spec__:
                self._running.add(name)
                cpython.report_import(module.__spec__, self._on_import, is_reload=False)
            else:
                self._on_import(name, is_starting=False)
        self._untouched.clear()

    def imports_for_call(self) -> dict[str, Import]:
        """The finished imports, brought up to date."""
        self._catch_up()
        imports = {name: entry for name, entry in self.imports.copy().items() if entry.module_id}
        early: list[Change] = []
        for name, entry in imports.items():
            is_new, entry.is_new = entry.is_new, False
            if is_new and not entry.record:
                warn(f"the ranks miss any change to the module {name}, which couldn't be recorded")
            if not (is_new and entry.record):
                continue
            self.code.words |= entry.record.words  # one of its functions may have made a patch
            if entry.is_late:
                early += literals.mark_early_changes(entry.record, sys.modules[name], self.homes)
            else:
                entry.preceded_by += early
        return imports

    def patches(self, namespaces: list[dict[str, Any]]) -> list[Change]:
        if not (self._patches and self._patches.still_hold()):
            self._patches = Patches(self.code, namespaces)
        return self._patches.found


MIRROR = Mirror()
MIRROR.start_watching()
