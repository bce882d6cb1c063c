"""In the caller: all that it knows of its own process, and the import hook that feeds it."""

import dataclasses
import itertools
import os
import re
import sys
import threading
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torchfoo._errors import debug, warn
from torchfoo._payload.mirror.birthmarks import Birthmarks, mark_of
from torchfoo._payload.mirror.changes import Change
from torchfoo._payload.mirror.outline import Path
from torchfoo._payload.mirror.patches import Patches, RunningCode
from torchfoo._payload.mirror.random_state import CudaState
from torchfoo._payload.mirror.spares import Spares
from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._system.private import cpython


@dataclasses.dataclass
class Import:
    """One of the user's own modules."""

    number: int  # a reload gets a new one
    environment: dict[Any, Any]  # as it began
    named: list[str]  # the earlier modules of the user's that its source names
    libraries: list[str]  # the other modules that it imports names from
    # Plain values that the caller had changed in the named modules, and that it may have read.
    preceded_by: dict[tuple[Path, Any], Any]
    module_id: int | None = None  # the rest is set as the import ends
    foreign: set[str] = dataclasses.field(default_factory=set)  # globals that are libraries'
    new_code: list[CodeType] | None = None  # its functions', until a call has looked for patches
    is_marked: bool = False
    is_new: bool = True  # no call has been packed since


class Mirror:
    """There is one, `MIRROR`. A thread holds `lock` for as long as it packs a call.

    The import hook takes no lock, since a thread that packs may be waiting for that very import.
    It only adds and replaces whole entries, and a call works on a copy of `imports`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.imports: dict[str, Import] = {}  # in the order that they started
        self.birthmarks = Birthmarks()
        self.code = RunningCode()
        self.cuda = CudaState()
        self.spares: dict[str, Spares] = {}  # by script
        self._patches: Patches | None = None
        self._numbers = itertools.count()
        self._environment: dict[Any, Any] = {}  # at the last import. Most imports share it.
        self._by_last_name: dict[str, set[str]] = {}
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

    def _on_import(self, spec: ModuleSpec, is_starting: bool) -> None:
        try:
            if is_starting:
                self._start(spec)
            else:
                self._end(spec.name)
        except Exception:  # the import must go on as it would without torchfoo
            debug("can't mark the module %s", spec.name, exc_info=True)

    def _start(self, spec: ModuleSpec) -> None:
        self._forget(spec.name)
        entry = self._new_entry(spec)
        for name in entry.named:
            for birthmark, step, value in self.birthmarks.changes_near_the_top(name):
                # Of other values only the fact is kept, so that nothing stays alive.
                if is_atom(value):
                    entry.preceded_by[birthmark.path, step] = value
                else:
                    entry.preceded_by[birthmark.path, step] = ...

    def _new_entry(self, spec: ModuleSpec) -> Import:
        source = ""
        with suppress(OSError, AttributeError):
            source = spec.loader.get_data(spec.origin).decode("latin-1")  # type: ignore[union-attr]
        words = self._by_last_name.keys() & re.findall(r"\w+", source)
        named = [name for word in words for name in self._by_last_name[word]]
        libraries = re.findall(r"\bfrom +([\w.]+) +import\b", source)
        environment = cpython.raw_environment()
        if environment != self._environment:
            self._environment = environment
        entry = Import(next(self._numbers), self._environment, named, libraries, {})
        self.imports[spec.name] = entry
        self._by_last_name.setdefault(spec.name.rpartition(".")[2], set()).add(spec.name)
        return entry

    def _end(self, name: str) -> None:
        if name not in self.imports or not scripts.is_own_module(name, finished=True):
            self._forget(name)  # the import has failed
            return
        entry = self.imports[name]
        self._mark(entry, sys.modules[name])
        # What this import has done to other modules, a rank's does too.
        for other in self._named_at_the_end(entry, sys.modules[name]):
            for birthmark, step, value in self.birthmarks.changes_near_the_top(other):
                before = entry.preceded_by.get((birthmark.path, step), entry)
                if before is not ... and mark_of(before) != mark_of(value):
                    birthmark.marks[step] = mark_of(value)

    def _named_at_the_end(self, entry: Import, module: ModuleType) -> set[str]:
        """With those that its own import has brought in."""
        held = {value.__name__ for value in vars(module).values() if type(value) is ModuleType}
        return {*entry.named, *entry.libraries, *held} & self.imports.keys() - {module.__name__}

    def _mark(self, entry: Import, module: ModuleType) -> None:
        entry.module_id = id(module)
        for name in entry.libraries:
            if scripts.origin(name) != "user" and name in sys.modules:
                theirs = getattr(sys.modules[name], "__dict__", {})
                entry.foreign.update(
                    key for key, value in vars(module).items() if theirs.get(key, entry) is value
                )
        nodes = self.birthmarks.take(module, entry.foreign)
        entry.new_code = [node.obj.__code__ for node in nodes if type(node.obj) is FunctionType]
        entry.is_marked = True

    def _forget(self, name: str) -> None:
        self.imports.pop(name, None)
        self.birthmarks.forget(name)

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
            spec = sys.modules[name].__spec__
            assert spec
            self._new_entry(spec)
            if cpython.is_importing(sys.modules[name]):
                cpython.report_import(spec, self._on_import, is_reload=False)
            else:
                self._on_import(spec, is_starting=False)

    def imports_for_call(self) -> dict[str, Import]:
        """The finished imports, brought up to date."""
        self._catch_up()
        imports = {name: entry for name, entry in self.imports.copy().items() if entry.module_id}
        for name, entry in imports.items():
            if not entry.is_new:
                continue
            entry.is_new = False
            if not entry.is_marked:
                warn(f"the ranks miss any change to the module {name}, which couldn't be read")
            self.code.read_functions(entry.new_code or [])  # one of them may have made a patch
            entry.new_code = None
        return imports

    def patches(self, namespaces: list[dict[str, Any]]) -> list[Change]:
        if not (self._patches and self._patches.still_hold()):
            own = [vars(sys.modules[name]) for name in self.imports.copy() if name in sys.modules]
            self._patches = Patches(self.code, namespaces + own)
        return self._patches.found


MIRROR = Mirror()
MIRROR.start_watching()
