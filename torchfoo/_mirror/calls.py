"""Packing calls in the caller, and opening them in a rank.

One packer and its openers serve any number of calls in a row. Each packed call is whole: it
relies on no earlier one, so fresh ranks can open it, and one that fails spoils no other.
"""

import importlib
import inspect
import multiprocessing
import pickle
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from torchfoo._mirror import (
    bytecode,
    changes,
    log_records,
    module_state,
    random_state,
    settings,
    user_modules,
)
from torchfoo._pickling import checks, definitions, scripts, spares
from torchfoo._pickling.checks import check_arguments, labelled, naming_failure
from torchfoo._pickling.parcel import pack, pack_result, unpack
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import Deferred, Purpose
from torchfoo._private import cpython
from torchfoo._protocol.messages import PackedCall, Parcel, Record
from torchfoo._world.invocation import Call

_CLASSES_HELD = 1000


class CallPacker:
    """The caller's half: it packs the calls of one set of ranks, and opens their answers."""

    def __init__(self, same_host: bool) -> None:
        self._same_host = same_host
        self._main: dict[str, Any] | None = None
        self.streams = random_state.Streams()
        # Answers refer to definitions by token, so they must stay alive: the present call's, and
        # the classes that ranks may keep instances of.
        self._definitions: set[Any] = set()
        self._classes: dict[type, None] = {}
        self._spares: dict[str, spares.Spares] = {}
        self._globals: dict[tuple[str, str], int] = {}  # ids of scripts' globals, as last sent

    def pack_call(self, call: Call) -> PackedCall:
        check_arguments(call)
        namespaces = bytecode.read_stack()
        self._main = main = namespaces[0]
        imports = module_state.imports()
        pickler = Pickler(Purpose.CALL, share=self._same_host, main=main)
        parcel = self._pack(call, pickler, namespaces)
        self._definitions = set(pickler.definitions)
        self._hold_classes(pickler.definitions)
        for script, name in pickler.globals:
            self._globals[script, name] = id(pickler.namespace(script).get(name))
        self._update_spares(pickler, main)
        return PackedCall(
            parcel,
            {script: each.packed for script, each in self._spares.items()},
            pickler.finds_globals or "__subclasses__" in bytecode.words,
            pickle.dumps(imports),
            settings.capture(),
            *self.streams.capture(),
            bytes(multiprocessing.current_process().authkey) if self._same_host else None,
        )

    def _pack(self, call: Call, pickler: Pickler, namespaces: list[dict[str, Any]]) -> Parcel:
        """Three parts: the call, the changes to modules, and the modules' data that those name.

        One pickler makes them all, so that an optimizer keeps its model.
        """
        arguments = [*call.args, *call.kwargs.values()]
        pickler.words = {argument for argument in arguments if type(argument) is str}
        args = tuple(map(pickler.rejoined, call.args))
        kwargs = {name: pickler.rejoined(value) for name, value in call.kwargs.items()}
        # The script and the rebound globals are there for what unpickling them does.
        first = pickler.script_of(namespaces[0]), call.func, args, kwargs, self._rebound(pickler)
        with naming_failure(labelled(call), Purpose.CALL):
            pickler.dump(first)
        checks.check_graphs(pickler.packing)
        found = module_state.changes(call.func, namespaces, pickler)
        changed = [change._replace(value=pickler.rejoined(change.value)) for change in found]
        pickler.dump(changed)
        checks.check_optimizers(pickler.packing, (first, changed), namespaces[0])
        with naming_failure(labelled(call), Purpose.CALL):
            return pack(module_state.data(pickler.reached, arguments), pickler)

    def _update_spares(self, pickler: Pickler, main: dict[str, Any]) -> None:
        for script in {"__main__", *self._spares, *(script for script, _ in pickler.globals)}:
            namespace = pickler.namespace(script)
            if not (namespace and scripts.is_script(script)):
                continue
            if (current := spares.of(namespace, main)) is not self._spares.get(script):
                self._spares[script] = current
                self._hold_classes(current.definitions)

    def _rebound(self, pickler: Pickler) -> list[Deferred]:
        """Globals of earlier calls that have a new value. Objects that ranks keep may use them."""
        found = []
        for (script, name), sent in self._globals.items():
            namespace = pickler.namespace(script)
            if name in namespace and id(value := namespace[name]) != sent:
                if can_pickle(value, Purpose.CALL) and (home := pickler.script_of(namespace)):
                    values = {name: pickler.rejoined(value)}
                    found.append(Deferred(definitions.define, home, values))
                pickler.globals.add((script, name))
        return found

    def _hold_classes(self, sent: list[Any]) -> None:
        for cls in filter(inspect.isclass, sent):
            self._classes.pop(cls, None)
            self._classes[cls] = None
            if len(self._classes) > _CLASSES_HELD:
                del self._classes[next(iter(self._classes))]

    def pack(self, value: Any) -> Parcel:
        """A value for the ranks, in mid-call."""
        pickler = Pickler(Purpose.VALUE, self._definitions, self._same_host, self._main)
        with naming_failure([("the value", value)], Purpose.VALUE):
            parcel = pack(value, pickler)
        self._hold_classes(pickler.definitions)
        return parcel

    def unpack(self, parcel: Parcel) -> Any:
        return unpack(parcel)[0]


class CallOpener:
    """A rank's half: it takes on the caller's state, opens each call, and packs the answers."""

    def __init__(self, rank: int, send: Callable[[Record], object]) -> None:
        self._settings = settings.Follower()
        self._changes = changes.Applied()
        self._imports, self._import_numbers = b"", dict[str, int]()
        self._shelves: dict[str, spares.Shelf] = {}
        self._random_number: int | None = None
        # What the caller has too, and gets back by token: its classes, and this call's functions.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._definitions: list[Any] = []
        scripts.enter_rank()
        user_modules.stop_watching()
        log_records.connect(rank, send)
        cpython.hand_to_children("torchfoo", spares.ForChildren())

    def prepare(self, packed: PackedCall, imports_first: bool) -> None:
        """Do what must come before the group is made. An import may register its backend."""
        if packed.authkey:
            multiprocessing.current_process().authkey = packed.authkey
        self._changes.undo()
        self._settings.before_imports(packed.settings)
        if imports_first:
            self._import(packed)

    def open(self, packed: PackedCall, device: torch.device) -> Call:
        self._import(packed)
        with cpython.log_files_closed(self._settings.values["log files"]):
            for script, spare in packed.spares.items():
                if script in self._shelves or packed.needs_spares:
                    self._shelf(script, device).restock(spare, packed.needs_spares)
            (first, changed, data), sent = unpack(packed.parcel, device, refill=True, parts=3)
            self._changes.apply([*changed, *data])
        for script, spare in packed.spares.items():
            self._shelf(script, device).restock(spare, needed=False)
        self._known.difference_update([d for d in self._definitions if type(d) is FunctionType])
        self._known.update(sent)
        self._definitions = sent
        self._settings.after_imports()
        if packed.random_number != self._random_number:
            random_state.start_from(packed.random)
            self._random_number = packed.random_number
        _, func, args, kwargs, _ = first
        return Call(func, args, kwargs)

    def _shelf(self, script: str, device: torch.device) -> spares.Shelf:
        if script not in self._shelves:
            self._shelves[script] = spares.Shelf(script, device, self._note_classes)
        return self._shelves[script]

    def _note_classes(self, sent: list[Any]) -> None:
        self._known.update(filter(inspect.isclass, sent))

    def _import(self, packed: PackedCall) -> None:
        if packed.imports == self._imports:
            return
        importlib.invalidate_caches()
        with cpython.log_files_closed(self._settings.values["log files"]):
            for name, number, preceded_by in pickle.loads(packed.imports):
                known = self._import_numbers.get(name)
                if known != number:
                    self._changes.apply(changes.Change(*each) for each in preceded_by)
                    _import(name, again=known is not None)
                    self._import_numbers[name] = number
        self._changes.undo()  # those that still hold come with the call
        self._settings.note_imports()
        self._imports = packed.imports

    def pack(self, value: Any) -> Parcel:
        return pack_result(value, self._known)

    def unpack(self, parcel: Parcel, device: torch.device) -> Any:
        """A value from `CallPacker.pack`."""
        value, sent = unpack(parcel, device)
        self._note_classes(sent)
        return value


def _import(name: str, again: bool) -> None:
    try:
        module = importlib.import_module(name)
        if again:
            importlib.reload(module)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # if the call needs it, it will say so
            raise
