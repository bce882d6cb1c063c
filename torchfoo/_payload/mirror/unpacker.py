"""A rank applies the caller's state, unpacks each call, and packs the answers here."""

import dataclasses
import inspect
import multiprocessing
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo import _imports
from torchfoo._errors import debug, summarize
from torchfoo._payload.call import Call
from torchfoo._payload.mirror import changes, log_records, random_state, settings, unreferenced
from torchfoo._payload.mirror.changes import (
    Change,
    ImportRequest,
    ModuleEdit,
    ModuleValues,
    NumberAssignment,
    name_of,
)
from torchfoo._payload.mirror.importer import Importer, import_if_present
from torchfoo._payload.mirror.inspection import Global
from torchfoo._payload.mirror.replicas import Replicas
from torchfoo._payload.pickling import payloads, scripts
from torchfoo._payload.state import known, object_numbers, parts
from torchfoo._payload.state.copies import Copies
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.parts import Special
from torchfoo._payload.state.snapshot import changed_accessors
from torchfoo._payload.state.table import ObjectTable
from torchfoo._protocol.messages import PackedCall, Payload, RankWarning
from torchfoo._system.private import cpython
from torchfoo._train import per_rank

Slot = tuple[Any, Any, Any]  # an object, an accessor into it, and a value for that location


class _Arrived(NamedTuple):
    """This keeps what is needed of a call's payload to tell what the function changes."""

    table: ObjectTable
    namespaces: list[dict[str, Any]]
    values: ModuleValues
    sent: SentBytes
    roots: list[Any]


@dataclasses.dataclass
class _Unpickled:
    """This is the rank's copy of a stored payload, which the next call uses if it has that slot."""

    slot: int
    func: Any
    functions: list[Any]  # all that came by value
    patches: list[Change]
    notes: payloads.Notes
    script_globals: list[tuple[dict[str, Any], str, Any]]
    objects: known.KnownObjects | None = None  # if the call's changes come back


class UnpackOptions(NamedTuple):
    """These options say what a rank needs of a call beyond running it."""

    may_pause: bool = False
    in_place: bool = False
    keeps_globals: bool = False  # changes to modules' globals don't come back


class CallState:
    """This saves a paused call's globals and modes while other calls run."""

    def __init__(self, unpacked: payloads.Unpacked) -> None:
        names = (*unpacked.notes.globals, *unpacked.notes.assigned)
        self.globals = [(scripts.stand_ins[script], name) for script, name in names]
        self.definitions = unpacked.definitions  # another call fills them with its own copies
        self.slots: list[Slot] = []
        self.parts_by_object: list[dict[Any, Any]] = []  # of the definitions
        self.modes: settings.Modes | None = None


class UnpackedCall(NamedTuple):
    """This is an unpickled call, with the state that the rank tracks for it."""

    call: Call
    state: CallState | None
    copies: Copies | None
    missed: tuple[Global, ...]  # the modules' globals that this rank couldn't take


class CallUnpacker:
    """This class owns the caller's state that this rank has applied. `send` reaches the caller."""

    def __init__(self, rank: int, send: Callable[[Any], object]) -> None:
        self._send = send
        self._settings = settings.SettingsApplier(log_records.Forwarding(rank, send))
        # Each call brings all of its patches, so the last call's are undone first.
        self._undo: list[Slot] = []
        self._current: CallState | None = None
        self._importer = Importer()
        self._replicas = Replicas()
        self._definitions_by_script: dict[str, unreferenced.LazyDefinitions] = {}
        self._random_number: int | None = None
        self._stored: dict[int, tuple[Payload, bytes]] = {}  # by slot; see `stored_calls.py`
        self._unpickled: _Unpickled | None = None
        # What the caller has too, and gets back by token: its classes, and this call's functions.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._definitions: list[Any] = []
        scripts.enter_rank()
        cpython.send_to_children("torchfoo", unreferenced.ForChildren())

    def prepare(self, packed: PackedCall, imports_first: bool) -> None:
        """Do what must come before the group is made. An import may register its backend."""
        if packed.authkey:
            multiprocessing.current_process().authkey = packed.authkey
        self._leave_call()
        self._settings.before_imports(packed.settings)
        if imports_first:
            self._import(packed)

    def _import(self, packed: PackedCall) -> dict[str, Exception]:
        """Make the imports that are due. Return the errors of the user's modules that fail."""
        if not (packed.plug_ins or packed.import_request):
            return {}
        self._settings.note_imports()
        with cpython.log_files_closed(self._settings.log_files):
            for name in packed.plug_ins:
                import_if_present(name)
            if packed.import_request:
                return self._importer.import_modules(pickle.loads(packed.import_request))
        return {}

    def compare(self, packed: PackedCall, device: torch.device, may_raise: bool = True) -> bytes:
        """Answer an import request, with the pickled `Comparison` of this process's modules."""
        assert packed.import_request
        request: ImportRequest = pickle.loads(packed.import_request)
        values = ModuleValues(*pickle.loads(packed.modules))
        self._replicas.forget(values.forgotten)
        edits, _ = self._unpack_others(packed.other_values, values, device)
        self._replicas.apply([*values.plain, *edits], device)
        errors = self._import(packed)
        with _imports.without_collections():
            found = self._replicas.compare(request.summaries, self._importer.missing | errors)
        if errors and may_raise and not (request.may_fail and found.differing):
            raise next(iter(errors.values()))
        failed = {name: summarize(error) for name, error in errors.items()}
        if not may_raise:  # in the control process, a missing module counts as not reproduced
            found = found._replace(
                unmatched=request.summaries.keys() - self._replicas.objects.keys()
            )
        return pickle.dumps(found._replace(failed=failed))

    def open(
        self, packed: PackedCall, device: torch.device, options: UnpackOptions
    ) -> UnpackedCall:
        """Unpickle a call, and apply all of the caller's state that has come with it."""
        self._import(packed)
        last, self._unpickled = self._unpickled, None
        if packed.slot is not None and packed.modules:
            self._stored[packed.slot] = packed.payload, packed.modules
        elif packed.slot is not None:
            reopened = self._reopen(last, packed) if last and not options.may_pause else None
            if reopened:
                return reopened
            payload, modules = self._stored[packed.slot]
            packed = packed._replace(payload=payload, modules=modules)
        del last
        # A large call may bring millions of objects, and no garbage.
        is_large = payloads.size(packed.payload) > 1 << 20
        with _imports.paused_gc() if is_large else _imports.without_collections():
            opened, arrived = self._apply_call(packed, device, options)
            if arrived is None:
                return opened
            # Only now has the unpickler let go of its objects.
            arrived.table.drop_temporaries()
            return opened._replace(copies=self._copies_of(arrived))

    def _reopen(self, last: _Unpickled, packed: PackedCall) -> UnpackedCall | None:
        """Give the last call's function new arguments, if unpickling it would give the same."""
        if last.slot != packed.slot or packed.unreferenced or packed.needs_unreferenced:
            return None
        # A kept object's code may have changed the globals, or given a function an attribute.
        for namespace, name, value in last.script_globals:
            namespace[name] = value
        if last.objects:
            _drop_unsent_globals(last.notes)
            if not last.objects.is_unchanged():
                return None
        elif any(map(vars, last.functions)):
            return None
        self._apply_patches(last.patches)
        self._apply_settings(packed)
        self._unpickled = last
        assert packed.arguments
        copies = Copies(last.objects, self._known) if last.objects else None
        return UnpackedCall(Call(last.func, *pickle.loads(packed.arguments)), None, copies, ())

    def _apply_settings(self, packed: PackedCall) -> None:
        self._settings.after_imports()
        if packed.random_number != self._random_number:
            random_state.start_from(packed.random)
            self._random_number = packed.random_number

    def _apply_call(
        self, packed: PackedCall, device: torch.device, options: UnpackOptions
    ) -> tuple[UnpackedCall, _Arrived | None]:
        values = ModuleValues(*pickle.loads(packed.modules))
        self._replicas.forget(values.forgotten)
        with cpython.log_files_closed(self._settings.log_files):
            for script in {
                *self._definitions_by_script,
                *(packed.unreferenced if packed.needs_unreferenced else ()),
            }:
                self._lazy_definitions(script, device).update(
                    packed.unreferenced.get(script), packed.needs_unreferenced
                )
            self._known.difference_update([d for d in self._definitions if type(d) is FunctionType])
            self._definitions = []
            # These come first, so that the call's own copies of the script's globals win.
            edits, missed = self._unpack_others(packed.other_values, values, device)
            unpacked = self._unpack_values(packed.payload, device)
            # After the call and its extras, each part is a list whose items have one class.
            extras = unpacked.parts[1] if len(unpacked.parts) > 1 else [[]]
            lists = unpacked.parts[2:]
            edits += self._edits_in(lists)
            if unpacked.error:
                missed |= self._lost_in(lists, values, unpacked.error)
            self._apply_patches(_items_in(lists, Change))
            missed |= self._replicas.apply([*values.plain, *edits], device)
        self._warn_of_missed(missed, values.used)
        for script, definitions in packed.unreferenced.items():
            self._lazy_definitions(script, device).update(definitions, needed=False)
        self._apply_settings(packed)
        _, func, args, kwargs = unpacked.parts[0]
        if packed.arguments:
            args, kwargs = pickle.loads(packed.arguments)
        is_simple = not (options.may_pause or packed.needs_unreferenced or unpacked.error)
        if packed.slot is not None and packed.may_stay_unpickled and is_simple:
            names = ((vars(scripts.stand_ins[s]), name) for s, name in unpacked.notes.globals)
            found = [(namespace, name, namespace[name]) for namespace, name in names]
            patches = _items_in(lists, Change)
            self._unpickled = _Unpickled(
                packed.slot, func, unpacked.definitions, patches, unpacked.notes, found
            )
        if options.may_pause:
            self._current = CallState(unpacked)
        else:
            self._current = None
        opened = UnpackedCall(Call(func, args, dict(kwargs)), self._current, None, tuple(missed))
        for module in extras[0]:
            per_rank.note_averaged(module)
        if not options.in_place:
            return opened, None
        _drop_unsent_globals(unpacked.notes)
        sent = SentBytes(packed.payload, unpacked.large)
        for edit in edits:
            is_array = edit.accessor is Special.MEMORY and type(edit.value) is numpy.ndarray
            if is_array and edit.root not in missed:
                sent.note_copy(self._replicas.find(edit.number), edit.value)
        roots = []
        if self._current:
            used = [namespace.__dict__.get(name) for namespace, name in self._current.globals]
            roots = [*args, *dict(kwargs).values(), func, *used, *unpacked.definitions]
        before = extras if options.keeps_globals else None
        table = known.unpickled(unpacked, before=before)
        namespaces = known.namespaces_of(unpacked)
        return opened, _Arrived(table, namespaces, values, sent, roots)

    def _copies_of(self, arrived: _Arrived) -> Copies:
        per_rank_accessors = {}
        for index, key in enumerate(arrived.values.watched):
            number = object_numbers.number(object_numbers.BY_KEY, index)
            if key in self._replicas.objects:
                arrived.table.put(number, self._replicas.objects[key])
            if key in arrived.values.per_rank:
                per_rank_accessors[number] = arrived.values.per_rank[key]
        objects = known.KnownObjects(arrived.table, arrived.namespaces, arrived.sent)
        objects.per_rank_accessors = per_rank_accessors
        if self._unpickled:
            self._unpickled.objects = objects
        copies = Copies(objects, self._known)
        if arrived.roots:
            watched = map(self._replicas.objects.get, arrived.values.watched)
            copies.follow_small_objects([*arrived.roots, *watched])
        return copies

    def _unpack_values(self, sent: Payload, device: torch.device) -> payloads.Unpacked:
        unpacked = payloads.unpack(sent, device, refill=True, find=self._replicas.find)
        self._definitions += unpacked.definitions
        self._known.update(unpacked.definitions)
        return unpacked

    def _unpack_others(
        self, payloads: list[Payload], values: ModuleValues, device: torch.device
    ) -> tuple[list[ModuleEdit], dict[Global, Exception]]:
        edits = []
        missed = {}
        for sent, roots in zip(payloads, values.in_other_payloads, strict=True):
            try:
                unpacked = self._unpack_values(sent, device)
                edits += self._edits_in(unpacked.parts)
            except Exception as error:
                debug("can't unpickle a global that the call doesn't use", exc_info=True)
                missed.update(dict.fromkeys(roots, error))
        return edits, missed

    def _edits_in(self, lists: list[list[Any]]) -> list[ModuleEdit]:
        self._replicas.objects.update(_items_in(lists, NumberAssignment))
        return _items_in(lists, ModuleEdit)

    def _lost_in(
        self, lists: list[list[Any]], values: ModuleValues, error: Exception
    ) -> dict[Global, Exception]:
        """Return the globals whose edits were in, or after, the part that couldn't be unpickled."""
        arrived = sum(type(each[0]) is ModuleEdit for each in lists)
        lost = values.in_call[arrived:]
        if not lists and set(lost).isdisjoint(values.used):  # patches come first, if there are any
            self._warn("patches", error)
        return dict.fromkeys(lost, error)

    def _apply_patches(self, patches: list[Change]) -> None:
        for change in patches:
            try:
                owner = changes.find(change.path)
                own = changes.read(owner, change.accessor)
                are_functions = type(own) is type(change.value) is FunctionType
                # The rank's own imports may have made the same patch.
                if not (are_functions and own.__code__ == change.value.__code__):
                    self._write(owner, change.accessor, change.value)
            except Exception:
                debug("can't set %s", change.name, exc_info=True)

    def _warn_of_missed(self, missed: dict[Global, Exception], used: list[Global]) -> None:
        for root in missed.keys() & used:
            self._warn(name_of(root), missed[root])

    def _warn(self, name: str, error: Exception) -> None:
        text = f"a rank can't take the caller's {name}, and keeps its own"
        self._send(RankWarning(f"{text}: {summarize(error)}"))

    def resume(self, state: CallState | None) -> None:
        """Restore a paused generator's globals and modes, if other calls have run."""
        if not (state and state is not self._current and state.modes):
            return
        self._leave_call()
        self._unpickled = None
        for definition, part_values in zip(state.definitions, state.parts_by_object, strict=True):
            for accessor in changed_accessors(parts.read(definition), part_values):
                parts.write(definition, accessor, part_values.get(accessor, Special.ABSENT))
        for owner, accessor, value in state.slots:
            self._write(owner, accessor, value)
        self._settings.set_modes(state.modes)
        self._current = state
        state.slots = []
        state.parts_by_object = []

    def _leave_call(self) -> None:
        state = self._current
        if state:
            owners = {(id(each[0]), each[1]): each[0] for each in (*self._undo, *state.globals)}
            state.slots = [
                (owner, accessor, changes.read(owner, accessor))
                for (_, accessor), owner in owners.items()
            ]
            state.parts_by_object = list(map(parts.read, state.definitions))
            state.modes = settings.get_modes()
            self._current = None
        self._settings.set_modes(settings.PLAIN_MODES)  # or arguments might be inference tensors
        while self._undo:
            with suppress(Exception):
                changes.write(*self._undo.pop())

    def _write(self, owner: Any, accessor: Any, value: Any) -> None:
        before = changes.read(owner, accessor)
        changes.write(owner, accessor, value)
        self._undo.append((owner, accessor, before))

    def _lazy_definitions(self, script: str, device: torch.device) -> unreferenced.LazyDefinitions:
        def unpack(sent: Payload, refill: bool) -> None:
            self._note_classes(
                payloads.unpack(sent, device, refill, self._replicas.find).definitions
            )

        if script not in self._definitions_by_script:
            self._definitions_by_script[script] = unreferenced.LazyDefinitions(script, unpack)
        return self._definitions_by_script[script]

    def _note_classes(self, sent: list[Any]) -> None:
        self._known.update(filter(inspect.isclass, sent))

    def close(self) -> None:
        """Let go of the user's objects, so that they are finalized as the rank exits."""
        self._leave_call()
        self._replicas = Replicas()
        self._definitions = []
        self._unpickled = None

    def take_changed_settings(self) -> bytes | None:
        """Return torch's settings that the function has changed, pickled."""
        return self._settings.take_changed()

    def pack(self, value: Any, copies_small_views: bool = False) -> Payload:
        """Pack a value for the caller."""
        return payloads.pack_result(value, self._known, copies_small_views)

    def unpack(self, sent: Payload, device: torch.device) -> Any:
        """Load a value from `CallPacker.pack`."""
        unpacked = payloads.unpack(sent, device)
        self._note_classes(unpacked.definitions)
        return unpacked.parts[0]


def _items_in(lists: list[list[Any]], cls: type) -> list[Any]:
    return [item for each in lists if type(each[0]) is cls for item in each]


def _drop_unsent_globals(notes: payloads.Notes) -> None:
    """Remove the script globals that the call may assign, but that haven't come with it.

    An earlier call's value would hide a change.
    """
    for script, name in set(notes.assigned) - set(notes.globals):
        vars(scripts.stand_ins[script]).pop(name, None)
