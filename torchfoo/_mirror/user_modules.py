"""In the caller: the user's own modules, each with a snapshot from the end of its import.

A rank imports them itself, so only what has changed since then needs to travel.
"""

import dataclasses
import itertools
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torchfoo._mirror import contents
from torchfoo._mirror.changes import Change
from torchfoo._mirror.snapshot import Node, Snapshot
from torchfoo._pickling import scripts
from torchfoo._private import cpython, importing

# Each import starts with a check of the other modules for changes. To keep hundreds of imports
# quick, only the script's first few check them all, and the rest check the latest.
_THOROUGH_IMPORTS, _LATEST_MODULES = 32, 16


@dataclasses.dataclass
class Import:
    number: int  # a reload gets a new one
    preceded_by: list[Change]  # plain values that the caller had changed, which it may have read
    module: ModuleType | None = None
    snapshot: Snapshot | None = None
    late: bool = False  # the import had ended before torchfoo saw it


imports: dict[str, Import] = {}  # in the order that they started
nodes: dict[int, Node] = {}  # every snapshot's, by the id of the object
_numbers, _outermost = itertools.count(), itertools.count()
_running: set[str] = set()  # the imports that are under way
_untouched: list[str] = []  # modules that only those imports can have changed
_seen: set[str] = set()  # the modules that `catch_up` has looked at
_seen_count = 0  # the size of `sys.modules` then


class _Finder:
    """Finds what `PathFinder`, which comes next, would find. It only arranges to be told."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target)
        if not (spec and scripts.is_own_file(spec.origin)):
            return spec
        if target is None:
            importing.report_import(spec, _report)
            return spec

        def reload(module: ModuleType) -> None:
            del spec.loader.exec_module
            _started(name)
            try:
                spec.loader.exec_module(module)
            finally:
                _ended(name)

        spec.loader.exec_module = reload
        return spec


def _report(name: str, running: bool) -> None:
    if running:
        _started(name)
    else:
        _ended(name)


def _started(name: str) -> None:
    """Note what the caller has changed so far, since this import may read it."""
    _forget(name)
    others = [(other, record.snapshot) for other, record in list(imports.items())]
    if _running or next(_outermost) >= _THOROUGH_IMPORTS:
        others = others[-_LATEST_MODULES:]
    changed = {n: [change for _, change in s.changes()] for n, s in others if s}
    if not _running:
        _untouched[:] = [n for n in changed if not changed[n]]
    _running.add(name)
    plain = filter(is_plain, itertools.chain(*changed.values()))
    imports[name] = Import(next(_numbers), list(plain))


def _ended(name: str) -> None:
    _running.discard(name)
    if name in imports and scripts.is_own_module(name, finished=True):
        imports[name].module = sys.modules[name]
        _take_snapshot(name)
        if _running:
            _untouched.append(name)
    else:  # the import failed
        _forget(name)
    # What one import did to other modules, such as filling a registry, a rank's does too.
    while _untouched and not _running:
        record = imports.get(other := _untouched.pop())
        if record and record.snapshot and any(record.snapshot.changes()):
            _take_snapshot(other)


def _take_snapshot(name: str) -> None:
    record = imports[name]
    _drop_nodes(record)
    record.snapshot = Snapshot(name, record.module, nodes)
    nodes.update(record.snapshot.nodes)


def is_plain(change: Change) -> bool:
    """Whether it needs no import to be unpickled, and so can be made ahead of one."""
    keys = [step[0] if type(step) is tuple else step for step in (*change.path, change.step)]
    return set(map(type, [*keys, change.value])) <= contents.ATOMS


def _forget(name: str) -> None:
    if record := imports.pop(name, None):
        _drop_nodes(record)


def _drop_nodes(record: Import) -> None:
    for key in record.snapshot.nodes if record.snapshot else ():
        nodes.pop(key, None)


def catch_up() -> None:
    """Take in the modules that were imported before torchfoo, or not through `_Finder`."""
    global _seen_count
    for name, record in list(imports.items()):
        if record.module and sys.modules.get(name) is not record.module:
            _forget(name)
            _seen.discard(name)
            _seen_count = 0
    if _seen_count == len(sys.modules):
        return
    _seen_count = len(sys.modules)
    new = [name for name in list(sys.modules) if name not in _seen and name not in imports]
    _seen.update(new)
    for name in [name for name in new if scripts.is_own_module(name)]:
        imports[name] = Import(next(_numbers), [], sys.modules[name], late=True)
        _take_snapshot(name)
    for name in new:
        module: Any = sys.modules.get(name)
        if scripts.is_own_module(name, finished=True) and cpython.is_importing(module):
            imports[name] = Import(next(_numbers), [])
            _running.add(name)
            importing.report_import(module.__spec__, _report)


def stop_watching() -> None:
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
catch_up()
