"""In the caller: packing the calls of one set of ranks, and opening their answers.

Only the values of the user's modules build on earlier calls, so fresh ranks can open the first.
"""

import inspect
import multiprocessing
import os
import pickle
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

from torchfoo import _imports
from torchfoo._errors import debug, warn
from torchfoo._payload.call import Call
from torchfoo._payload.kept import Kept
from torchfoo._payload.mirror import patches, random_state, settings, spares
from torchfoo._payload.mirror.changes import Change, Imports
from torchfoo._payload.mirror.delivery import Delivery, Mentions, OnlyTwins
from torchfoo._payload.mirror.mirror import MIRROR, Import
from torchfoo._payload.mirror.outline import Global
from torchfoo._payload.mirror.shipment import FIX, Shipment, cannot_pickle
from torchfoo._payload.pickling import checks, definitions, parcel, scripts, views
from torchfoo._payload.pickling.pickler import KeyedPickler, Keys, Pickler
from torchfoo._payload.pickling.reducers import Deferred, Purpose, is_atom
from torchfoo._payload.state import stale
from torchfoo._payload.state.originals import Originals
from torchfoo._protocol.messages import PackedCall, Parcel
from torchfoo._system import devices, environment
from torchfoo._system.private import cpython

_CLASSES_HELD = 1000


class CallPacker:
    """`same_host` says that all ranks are on this machine, and `alone` that there is only one.

    `reusable` ranks may get more calls. `own_variables` are those that the user sets for the ranks.
    """

    def __init__(
        self,
        same_host: bool,
        alone: bool = False,
        reusable: bool = True,
        own_variables: Collection[str] = (),
    ) -> None:
        self._same_host = same_host
        self._alone = alone
        self._reusable = reusable
        self._own_variables = list(own_variables)
        self._main: dict[str, Any] | None = None
        self.random_streams = random_state.Streams(MIRROR.cuda)
        self._settings = settings.Capturer()
        self._delivery = Delivery(reusable)
        self._is_confirmed = True  # the ranks have opened the last call
        self._imports: tuple[object, bytes] = None, b""  # what they were pickled from, and that
        # Answers refer to definitions by token, so they must stay alive: the present call's, and
        # the classes that ranks may keep instances of.
        self.definitions: set[Any] = set()
        self._classes: dict[type, None] = {}
        self._spares: dict[str, spares.Spares] = {}
        self._script_globals: dict[Global, int] = {}  # their ids, as they were last sent
        self._ever_reached: set[Global] = set()  # a kept object may lead to any of these

    def pack_call(self, call: Call, in_place: bool = False) -> tuple[PackedCall, Originals | None]:
        """With `in_place`, also the objects that rank 0's changes are for, if there can be any."""
        checks.check_arguments(call)
        with MIRROR.lock, _imports.without_collections():
            namespaces = MIRROR.code.read_stack()
            self._main = namespaces[0]
            imports = MIRROR.imports_for_call()
            # Ranks that failed to open the last call may lack its values.
            if not self._is_confirmed:
                self._delivery.start_afresh()
            # The parcel's parts are the call; the once averaged modules and the script's rebound
            # globals; the user's patches; and the modules' globals that the call reaches.
            pickler, call_part = self._dump_call(call, imports)
            shipment = Shipment(self._delivery, call, pickler, self._new_pickler)
            rebound = self._rebound(pickler)
            pickler.dump([pickler.packing.once_averaged, rebound])
            patched = self._patches(pickler, namespaces)
            if patched:
                pickler.dump(patched)
            self._is_confirmed = False
            # A kept object may lead to any global that an earlier call has reached.
            by_way_of_kept = self._ever_reached if Kept in pickler.classes else ()
            reached = shipment.add_reached(by_way_of_kept)
            self._ever_reached.update(reached)
            shipment.add_others()  # the globals that it doesn't reach get a parcel each
            modules, already_in_ranks = shipment.finish(in_place, with_globals=not self._reusable)
            everything = call_part, rebound, patched
            checks.check_optimizers(pickler, everything, self._delivery.is_in_modules)
            self._hold_definitions(pickler, shipment)
            self._update_spares(pickler)
            random, random_number = self.random_streams.capture()
            authkey = None
            if self._same_host:
                authkey = bytes(multiprocessing.current_process().authkey)
            packed = PackedCall(
                parcel=parcel.pack(pickler),
                other_values=shipment.other_parcels,
                modules=modules,
                spares={script: each.packed for script, each in self._spares.items()},
                needs_spares=pickler.finds_globals or "__subclasses__" in MIRROR.code.words,
                imports=self._pack_imports(imports),
                settings=self._settings.capture(),
                random=random,
                random_number=random_number,
                authkey=authkey,
            )
        debug(
            "packed %s: %d bytes, with %d definitions, %d imports of yours, %d patches and the "
            "globals %s",
            getattr(call.func, "__name__", "a call"),
            sum(map(parcel.size, [packed.parcel, *packed.other_values])),
            *map(len, (self.definitions, imports, patched)),
            reached,
        )
        has_arguments = not all(map(is_atom, (*call.args, *call.kwargs.values())))
        if not in_place or not (
            has_arguments or already_in_ranks or _may_change_something(call, pickler)
        ):
            return packed, None
        has_state = has_arguments or bool(pickler.packing.in_models)
        return packed, Originals(pickler, packed.parcel, already_in_ranks, has_state)

    def confirm(self, missed: Collection[Global]) -> None:
        """All ranks have opened the last call. Some couldn't take the `missed` globals."""
        self._is_confirmed = True
        self._delivery.note_missed(missed)

    def _new_pickler(self) -> Pickler:
        if self._delivery.survey.nodes:
            kind = KeyedPickler
        else:
            kind = Pickler
        keys = Mentions(self._delivery)
        pickler = kind(Purpose.CALL, (), self._same_host, self._main, keys, self._alone)
        pickler.by_value = self._delivery.survey.new_definitions
        return pickler

    def _dump_call(self, call: Call, imports: dict[str, Import]) -> tuple[Pickler, object]:
        """The parcel's first part. One pickler makes all, so that an optimizer keeps its model."""
        numbers = {name: entry.number for name, entry in imports.items()}
        foreign = {name: entry.foreign for name, entry in imports.items() if entry.is_marked}
        wholes: dict[int, Any] = {}
        while True:
            fetches = stale.count_fetches()
            self._delivery.start_call(numbers, foreign, MIRROR.birthmarks)
            pickler = self._new_pickler()
            pickler.packing.wholes = wholes
            pickler.words = {a for a in (*call.args, *call.kwargs.values()) if type(a) is str}
            # The script is there because unpickling it makes its stand-in.
            script = pickler.script_of(self._main or {})
            first = script, call.func, call.args, tuple(call.kwargs.items())
            try:
                with checks.naming_failure(checks.labelled(call), pickler):
                    pickler.dump(first)
            except TypeError:
                if stale.count_fetches() == fetches:
                    raise
            # If pickling has fetched a paused generator's state, objects have changed under it.
            if stale.count_fetches() != fetches:
                continue
            # Only now is it known which arrays share memory.
            if not wholes:
                wholes = views.wholes_of(pickler.packing.arrays, pickler.packing.lent.values())
                if wholes:
                    continue
            checks.check_graphs(pickler.packing)
            return pickler, first

    def _rebound(self, pickler: Pickler) -> list[Deferred]:
        """Globals of earlier calls that have a new value. Objects that ranks keep may use them."""
        found = []
        for (script, name), sent in self._script_globals.items():
            namespace = pickler.namespace(script)
            if name not in namespace or id(namespace[name]) == sent:
                continue
            value = namespace[name]
            stand_in = pickler.script_of(namespace) if pickler.can_pickle(value) else None
            if stand_in:
                found.append(Deferred(definitions.define, stand_in, {name: value}))
                self._script_globals[script, name] = id(value)
        return found

    def _patches(self, pickler: Pickler, namespaces: list[dict[str, Any]]) -> list[Change]:
        found = [*MIRROR.patches(namespaces), *patches.library_settings()]
        if found and not pickler.can_pickle(found):
            found = [change for change in found if _can_travel(change, pickler)]
        # `functools.wraps` gives a patch the name of the function that a rank still has there.
        named_so = {id(each.value) for each in found if _is_named_for_its_place(each)}
        pickler.by_value = pickler.by_value | named_so
        return found

    def _pack_imports(self, imports: dict[str, Import]) -> bytes:
        plug_ins = MIRROR.code.side_effect_imports()
        if imports:
            variables = cpython.raw_environment()
        else:
            variables = {}
        source = plug_ins, [entry.number for entry in imports.values()], variables
        if source != self._imports[0]:
            modules = []
            for name, entry in imports.items():
                preceded_by = {k: v for k, v in entry.preceded_by.items() if v is not ...}
                changed = environment.differences(entry.environment, variables)
                modules.append((name, entry.number, preceded_by, list(map(os.fsdecode, changed))))
            differing = list(self._own_variables)
            if not self._same_host:
                differing += os.environ.keys() - environment.for_other_hosts(os.environ).keys()
            packed = Imports(plug_ins, modules, differing, devices.count())
            self._imports = source, pickle.dumps(packed)
        return self._imports[1]

    def _hold_definitions(self, pickler: Pickler, shipment: Shipment) -> None:
        for name in pickler.globals:
            self._script_globals[name] = id(pickler.namespace(name[0]).get(name[1]))
        self.definitions = {*pickler.definitions, *shipment.other_definitions}
        self._hold_classes([*pickler.definitions, *shipment.other_definitions])

    def _update_spares(self, pickler: Pickler) -> None:
        for script in {"__main__", *self._spares, *(script for script, _ in pickler.globals)}:
            namespace = pickler.namespace(script)
            if not (namespace and scripts.is_script(script)):
                continue
            current = MIRROR.spares.get(script)
            if not (current and current.are_current(namespace)):
                with _imports.paused_gc():
                    current = spares.Spares(namespace, self._main, OnlyTwins(self._delivery))
                MIRROR.spares[script] = current
            if current is not self._spares.get(script):
                self._spares[script] = current
                self._hold_classes(current.definitions)

    def _hold_classes(self, sent: list[Any]) -> None:
        for cls in filter(inspect.isclass, sent):
            self._classes.pop(cls, None)
            self._classes[cls] = None
            if len(self._classes) > _CLASSES_HELD:
                del self._classes[next(iter(self._classes))]

    def pack(self, value: Any, label: str = "the value") -> Parcel:
        """A value for the ranks, in mid-call."""
        return parcel.pack_if_plain(value) or self._pack(value, label, self.definitions, False)

    def pickler_for_edits(self, keys: Keys) -> Pickler:
        """For what the caller changes while a generator is paused."""
        return KeyedPickler(Purpose.VALUE, self.definitions, self._same_host, self._main, keys)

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


def _may_change_something(call: Call, pickler: Pickler) -> bool:
    """Of a call with plain arguments. A question to live ranks often holds nothing but code."""
    if type(call.func) is not FunctionType or pickler.assigned or pickler.finds_globals:
        return True
    for func in pickler.definitions:
        if type(func) is not FunctionType or func.__closure__ or func.__kwdefaults__ or vars(func):
            return True
        if scripts.sets_attributes(func.__code__) or not all(map(is_atom, func.__defaults__ or ())):
            return True
    used = (pickler.namespace(script)[name] for script, name in pickler.globals)
    return not all(is_atom(each) or type(each) in (FunctionType, ModuleType) for each in used)


def _can_travel(change: Change, pickler: Pickler) -> bool:
    if pickler.can_pickle(change):
        return True
    text = cannot_pickle(change.name, change.value)
    warn(f"{text}, so ranks have what their own imports make. {FIX}")
    return False


def _is_named_for_its_place(change: Change) -> bool:
    is_function = type(change.value) is FunctionType
    return (
        is_function and change.value.__name__ == change.step and scripts.is_own_code(change.value)
    )
