"""In the caller: packing the calls of one set of ranks, and opening their answers.

Each packed call is whole. It relies on no earlier one, so fresh ranks can open it, and one that
fails spoils no other.
"""

import inspect
import multiprocessing
import pickle
from types import FunctionType, ModuleType
from typing import Any

from torchfoo import _imports
from torchfoo._errors import LaunchError, debug, warn
from torchfoo._mirror import patches, random_state, settings, spares
from torchfoo._mirror.changes import Change, Mark
from torchfoo._mirror.mirror import MIRROR, Import
from torchfoo._mirror.reach import Global, Reach
from torchfoo._mirror.records import Depth, Found
from torchfoo._pickling import checks, definitions, parcel, scripts
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import Deferred, Purpose
from torchfoo._protocol.messages import PackedCall, Parcel
from torchfoo._world.invocation import Call, Kept

_CLASSES_HELD = 1000
_FIX = "Create it inside the function, or call it through tfoo.on_caller."


class CallPacker:
    """`same_host` says that all ranks are on this machine, and `alone` that there is only one."""

    def __init__(self, same_host: bool, alone: bool = False) -> None:
        self._same_host, self._alone = same_host, alone
        self._main: dict[str, Any] | None = None
        self.streams = random_state.Streams(MIRROR.cuda)
        self._settings = settings.Capturer()
        # Answers refer to definitions by token, so they must stay alive: the present call's, and
        # the classes that ranks may keep instances of.
        self.definitions: set[Any] = set()
        self._classes: dict[type, None] = {}
        self._spares: dict[str, spares.Spares] = {}
        self._script_globals: dict[Global, int] = {}  # their ids, as they were last sent
        self._ever_compared: set[Global] = set()  # a kept object may lead to any of these

    def pack_call(self, call: Call) -> PackedCall:
        checks.check_arguments(call)
        with MIRROR.lock:
            namespaces = MIRROR.code.read_stack()
            self._main, imports = namespaces[0], MIRROR.imports_for_call()
            pickler = self._new_pickler()
            sent = self._dump_call(call, pickler)
            patched = self._dump_patches(pickler, namespaces)
            reach, changed = self._dump_reached(call, pickler, imports)
            checks.check_optimizers(pickler, (sent, patched, changed), MIRROR.homes.of)
            others = [self._pack_apart(found) for found in reach.other_changes() if found]
            for name in reach.only_seem_changed:  # so that the quick check does next time
                MIRROR.record(name)
            self._update_spares(pickler)
            plug_ins = [(name, 0, list[Change]()) for name in MIRROR.code.side_effect_imports()]
            packed = PackedCall(
                parcel.pack(pickler),
                list(filter(None, others)),
                [each.name for each in changed if (*each.path, each.step)[:2] in reach.used],
                {script: each.packed for script, each in self._spares.items()},
                pickler.finds_globals or "__subclasses__" in MIRROR.code.words,
                pickle.dumps(plug_ins + [(n, e.number, e.preceded_by) for n, e in imports.items()]),
                pickle.dumps(reach.texts()),
                self._settings.capture(),
                *self.streams.capture(),
                bytes(multiprocessing.current_process().authkey) if self._same_host else None,
            )
        debug(
            "packed %s: %d bytes, with %d definitions, %d imports of yours, %d patches and the "
            "changes %s",
            getattr(call.func, "__name__", "a call"),
            sum(map(parcel.size, [packed.parcel, *packed.other_changes])),
            *map(len, (self.definitions, imports, patched)),
            packed.used_changes,
        )
        return packed

    def _new_pickler(self) -> Pickler:
        imported = MIRROR.homes.stand_in_for
        return Pickler(Purpose.CALL, (), self._same_host, self._main, imported, self._alone)

    def _dump_call(self, call: Call, pickler: Pickler) -> object:
        """The parcel's first part. One pickler makes all, so that an optimizer keeps its model."""
        pickler.words = {a for a in (*call.args, *call.kwargs.values()) if type(a) is str}
        args = tuple(map(pickler.as_imported, call.args))
        kwargs = {name: pickler.as_imported(value) for name, value in call.kwargs.items()}
        # The script is there because unpickling it makes its stand-in.
        first = pickler.script_of(self._main or {}), call.func, args, kwargs
        with checks.naming_failure(checks.labelled(call), pickler):
            pickler.dump(first)
        checks.check_graphs(pickler.packing)
        pickler.dump(rebound := self._rebound(pickler))
        return first, rebound

    def _rebound(self, pickler: Pickler) -> list[Deferred]:
        """Globals of earlier calls that have a new value. Objects that ranks keep may use them."""
        found = []
        for (script, name), sent in self._script_globals.items():
            namespace = pickler.namespace(script)
            if name in namespace and id(value := namespace[name]) != sent:
                if pickler.can_pickle(value) and (stand_in := pickler.script_of(namespace)):
                    values = {name: pickler.as_imported(value)}
                    found.append(Deferred(definitions.define, stand_in, values))
                self._script_globals[script, name] = id(value)
        return found

    def _dump_patches(self, pickler: Pickler, namespaces: list[dict[str, Any]]) -> list[Change]:
        found = [*MIRROR.patches(namespaces), *patches.library_settings()]
        if found and not pickler.can_pickle(found):
            for change in [change for change in found if not pickler.can_pickle(change)]:
                _warn_of(change)
                found = [other for other in found if other is not change]
        return _dump_changes([Found(change, None, True) for change in found], pickler)

    def _dump_reached(
        self, call: Call, pickler: Pickler, imports: dict[str, Import]
    ) -> tuple[Reach, list[Change]]:
        """The changes that the call can reach. Their values may lead it to more."""
        func = inspect.unwrap(call.func) if type(call.func) is FunctionType else None
        module = scripts.home(func) if type(func) is FunctionType else None
        records = {name: entry.record for name, entry in imports.items() if entry.record}
        reach, changed = Reach(records, MIRROR.homes, module.__name__ if module else None), []
        reach.add_words(pickler.words)
        for argument in (*call.args, *call.kwargs.values()):  # it gets the caller's values
            if path := MIRROR.homes.of(argument):
                reach.use(path[:2], Depth.WHOLE if callable(argument) else Depth.TAKE_VALUES)
        while True:
            for obj in (*pickler.definitions, *pickler.named):
                reach.follow(obj)
            for name in list(pickler.imported):  # an import may have drawn its data at random
                reach.use(name, Depth.TAKE_DATA)
            for name in self._ever_compared if Kept in pickler.classes else ():
                reach.compare(name, Depth.WHOLE)
            if not (new := reach.new_changes()):
                break
            for name, found in new.items():
                sendable, missed = _sort_by_pickling(found, pickler)
                for change in missed if name in reach.used else ():
                    if module and change.path == (module.__name__,):
                        raise LaunchError(f"{_cannot_pickle(change)}. {_FIX}")
                    _warn_of(change)
                changed += _dump_changes(sendable, pickler)
        self._ever_compared.update(reach.compared)
        for name in pickler.globals:
            self._script_globals[name] = id(pickler.namespace(name[0]).get(name[1]))
        self.definitions = set()
        self._hold(pickler.definitions)
        return reach, changed

    def _pack_apart(self, found: list[Found]) -> Parcel | None:
        """Changes that the call doesn't reach. If one won't unpickle, nothing else fails."""
        pickler = self._new_pickler()
        if not _dump_changes(_sort_by_pickling(found, pickler)[0], pickler):
            return None
        self._hold(pickler.definitions)
        return parcel.pack(pickler)

    def _update_spares(self, pickler: Pickler) -> None:
        for script in {"__main__", *self._spares, *(script for script, _ in pickler.globals)}:
            namespace = pickler.namespace(script)
            if not (namespace and scripts.is_script(script)):
                continue
            current = MIRROR.spares.get(script)
            if not (current and current.are_current(namespace)):
                with _imports.paused_gc():
                    current = spares.Spares(namespace, self._main, MIRROR.homes)
                MIRROR.spares[script] = current
            if current is not self._spares.get(script):
                self._spares[script] = current
                self._hold_classes(current.definitions)

    def _hold(self, sent: list[Any]) -> None:
        self.definitions.update(sent)
        self._hold_classes(sent)

    def _hold_classes(self, sent: list[Any]) -> None:
        for cls in filter(inspect.isclass, sent):
            self._classes.pop(cls, None)
            self._classes[cls] = None
            if len(self._classes) > _CLASSES_HELD:
                del self._classes[next(iter(self._classes))]

    def pack(self, value: Any, label: str = "the value") -> Parcel:
        """A value for the ranks, in mid-call."""
        return parcel.pack_if_plain(value) or self._pack(value, label, self.definitions, False)

    def pack_item(self, item: Any, known: set[Any]) -> Parcel:
        """For a map, whose call has sent the `known` definitions."""
        return parcel.pack_if_plain(item) or self._pack(item, "the item", known, cuts_views=True)

    def _pack(self, value: Any, label: str, known: set[Any], cuts_views: bool) -> Parcel:
        pickler = Pickler(Purpose.VALUE, known, self._same_host, self._main)
        pickler.packing.cuts_views = cuts_views
        with checks.naming_failure([(label, value)], pickler):
            pickler.dump(value)
        self._hold_classes(pickler.definitions)
        return parcel.pack(pickler)

    def unpack(self, answer: Parcel) -> Any:
        return parcel.unpack(answer).parts[0]


def _sort_by_pickling(found: list[Found], pickler: Pickler) -> tuple[list[Found], list[Change]]:
    """Those that can travel, and those that can't and that the user must be told of."""
    sendable, missed, can_copy = [], [], {id(None): True}
    all_can = pickler.can_pickle([each.change for each in found])
    for each in found:
        change, value = each.change, each.change.value
        if type(value) is ModuleType and value.__name__ == f"{change.path[0]}.{change.step}":
            continue  # a submodule's import put it there
        # A library's object that can't be pickled, a writer say, stays the rank's own.
        if id(each.within) not in can_copy:
            can_copy[id(each.within)] = can_pickle(each.within)
        if can_copy[id(each.within)] and (all_can or pickler.can_pickle(change)):
            sendable.append(each)
        elif each.is_certain and each.within is None and not each.is_of_same_class:
            missed.append(change)
    return sendable, missed


def _dump_changes(found: list[Found], pickler: Pickler) -> list[Change]:
    """Add them to the parcel as one part, each with whether the next call must undo it."""
    changes, dumped = [each.change for each in found], []
    for (path, step, value), each in zip(changes, found, strict=True):
        if type(value) is FunctionType and value.__name__ == step and scripts.is_own_code(value):
            pickler.by_value.add(id(value))  # `functools.wraps` gave it the old one's name
        if step is Mark.CONTENTS and type(value) is list:
            value = list(map(pickler.as_imported, value))
        else:
            value = pickler.as_imported(value)
        dumped.append((Change(path, step, value), each.is_certain))
    if dumped:
        pickler.dump(dumped)
    return changes


def _warn_of(change: Change) -> None:
    warn(f"{_cannot_pickle(change)}, so ranks have what their own imports make. {_FIX}")


def _cannot_pickle(change: Change) -> str:
    return f"{change.name} is a {type(change.value).__name__}, which can't be pickled"
