"""The caller packs the calls of one set of ranks here."""

import abc
import functools
import multiprocessing
import pickle
import sys
from collections.abc import Collection, Generator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from torchfoo import _imports
from torchfoo._errors import debug, warn
from torchfoo._payload.call import Call
from torchfoo._payload.kept import Kept
from torchfoo._payload.mirror import patches, random_state, settings
from torchfoo._payload.mirror.changes import ImportRequest, are_same
from torchfoo._payload.mirror.edit_packer import (
    EditPacker,
    ModuleObjectKeys,
    is_code,
    mentioned_by,
)
from torchfoo._payload.mirror.inspection import Global
from torchfoo._payload.mirror.mirror import MIRROR
from torchfoo._payload.mirror.module_graph import Node
from torchfoo._payload.mirror.module_sync import Control, ModuleSync, Requirements, ask_control
from torchfoo._payload.mirror.reach import Reach
from torchfoo._payload.mirror.sent_scripts import SentScripts
from torchfoo._payload.mirror.stored_calls import PickledCall, StoredCalls
from torchfoo._payload.pickling import checks, payloads, views
from torchfoo._payload.pickling.pickler import KeyedPickler, Pickler
from torchfoo._payload.pickling.reducers import Purpose, is_atom
from torchfoo._payload.pickling.values import ValuePacker
from torchfoo._payload.state import roots, stale
from torchfoo._payload.state.originals import Originals
from torchfoo._protocol.messages import PackedCall, Payload

_NO_PAYLOAD = Payload(b"")


class Packed(NamedTuple):
    """This is the next thing to send to the ranks: an import request, or the call itself."""

    call: PackedCall
    originals: Originals | None = None  # the objects that rank 0's changes are for, if any


# After an import request, this takes each rank's pickled `Comparison`, and gives the next thing.
Packing = Generator[Packed, list[bytes], None]


class _Draft(NamedTuple):
    """This is a call that has been pickled, but not yet the values of the user's modules."""

    pickler: Pickler
    first_part: object
    reach: Reach
    arguments: set[Global]  # the globals that are passed as arguments


class CallPacker(ValuePacker):
    """The packer packs calls for one set of ranks, and remembers what they have been sent.

    Args:
        same_host: Whether all ranks are on this machine.
        is_single_rank: Whether there is only one rank.
        reusable: Whether the ranks may get more calls.
    """

    def __init__(
        self, same_host: bool, is_single_rank: bool = False, reusable: bool = True
    ) -> None:
        super().__init__(same_host)
        self._is_single_rank = is_single_rank
        self._reusable = reusable
        self._namespaces: list[dict[str, Any]] = []
        self.random_state_sync = random_state.RandomStateSync(MIRROR.cuda)
        self.settings = settings.Capturer()
        self._sync = ModuleSync()
        self._unconfirmed: EditPacker | None = None  # of a call that the ranks may not have got
        self._sent: PackedCall | None = None  # the state of the process at the last call
        self._scripts = SentScripts()
        self._ever_reached: set[Global] = set()  # a kept object may lead to any of these
        self._stored_calls = StoredCalls()

    def pack_call(self, call: Call, in_place: bool, control: Control) -> Packing:
        """Yield any import requests, and then the call. The first step already checks the call."""
        if self._unconfirmed:  # the ranks have failed to unpack it
            self._sync.note_missed(self._unconfirmed.edits, self._unconfirmed.introduced)
            self._unconfirmed = self._sent = None
            self._scripts.forget_sources()
            self._stored_calls.clear()
        self._stored_calls.note_call(call.func)
        with MIRROR.lock, _imports.without_collections():
            self._namespaces = MIRROR.code.read_stack()
            self._main = self._namespaces[0]
            packed = self._pack_if_stored(call, in_place)
        if packed:
            yield packed
            return
        checks.check_arguments(call)
        with MIRROR.lock, _imports.without_collections():
            draft = self._draft(call)
        checks.check_graphs(draft.pickler.packing)
        if self._sync.needs_comparison(draft.reach.reached):
            yield from self._compare(control)
            with MIRROR.lock, _imports.without_collections():
                assert isinstance(draft.pickler.keys, ModuleObjectKeys)
                if not draft.pickler.keys.are_current():
                    draft = self._draft(call, refreshes=False)
        with MIRROR.lock, _imports.without_collections():
            packed = self._finish(call, draft, in_place)
        del draft
        yield packed

    def pack_again(self, packed: PackedCall, control: Control) -> Packing:
        """Bring restarted ranks up to date, and then yield the same call again."""
        if self._sync.graph.modules:
            self._sync.forget_ranks()
            yield from self._compare(control)
            yield Packed(self._pack_request(ImportRequest({}, 0, {}, False)))
            self._sync.warnings.clear()  # the first ranks have caused the same ones
        yield Packed(packed)

    def confirm(self, missed: Collection[Global]) -> None:
        """Note that all ranks have unpacked the last call, except for the `missed` globals."""
        edit_packer, self._unconfirmed = self._unconfirmed, None
        if missed and edit_packer:
            edits = [each for each in edit_packer.edits if each.edit.root in missed]
            self._sync.note_missed(edits, [n for n in edit_packer.introduced if n.root in missed])

    def _compare(self, control: Control) -> Packing:
        """Find out what the ranks' imports reproduce. An import may need the edits of others."""
        sync = self._sync
        new = [node for node in sync.graph.nodes.values() if not node.is_compared]
        MIRROR.code.read_functions([n.obj.__code__ for n in new if type(n.obj) is FunctionType])
        sent: list[PackedCall] = []
        for may_fail in (True, False):
            request = sync.import_request(may_fail)
            sent.append(self._pack_request(request, with_edits=not may_fail))
            ranks = list(map(pickle.loads, (yield Packed(sent[-1]))))
            differing = sync.modules_that_differ(ranks)
            answer = ask_control(control, sent, request, differing, ranks) if differing else None
            sync.resolve(ranks, answer)
            if not any(each.failed for each in ranks):
                return

    def _pack_request(self, request: ImportRequest, with_edits: bool = True) -> PackedCall:
        with MIRROR.lock, _imports.without_collections():
            edit_packer = EditPacker(self._sync, self._new_pickler)
            if with_edits:
                edit_packer.add_others(None)
            return self._process_state()._replace(
                other_values=edit_packer.other_payloads,
                modules=edit_packer.finish(None),
                import_request=pickle.dumps(request),
            )

    def _new_pickler(self, as_arguments: Collection[Global] = ()) -> Pickler:
        kind = KeyedPickler if self._sync.graph.nodes else Pickler
        keys = ModuleObjectKeys(self._sync, as_arguments)
        pickler = kind(Purpose.CALL, (), self._same_host, self._main, keys, self._is_single_rank)
        pickler.by_value = keys.goes_by_value
        return pickler

    def _pack_if_stored(self, call: Call, in_place: bool) -> Packed | None:
        """Pack only the call's arguments, if the ranks have all else from an earlier call."""
        stored = self._stored_calls.find(call.func) if roots.has_plain_arguments(call) else None
        if stored is None or self._conditions(call, in_place) != stored.conditions:
            return None
        pickled, graph = stored.pickled, self._sync.graph
        changes = graph.change_count
        refreshed = graph.refresh(MIRROR.user_modules())
        if graph.change_count == changes:
            refreshed += graph.refresh_reached(pickled.reached)
        if graph.change_count != changes:
            self._sync.note_refreshed(refreshed)
            return None
        patched = MIRROR.patches(self._namespaces)
        if self._scripts.rebound_names(self._main) or not are_same(patched, pickled.patches):
            return None
        self._unconfirmed = pickled.edit_packer
        return self._packed(call, pickled, stored.slot, is_stored=True)

    def _conditions(self, call: Call, in_place: bool) -> object:
        """Return what a call's payload depends on, besides the objects in it."""
        graph = self._sync.graph
        arguments = (*call.args, *call.kwargs.values())
        return (
            (type(call), len(call.args), *call.kwargs),  # which fit the function's signature
            in_place,
            graph.change_count,
            # A string may name a global, and a kept object may lead to any that has been reached.
            [a for a in arguments if type(a) is str and a.isidentifier()] if graph.groups else [],
            len(self._ever_reached) if Kept in map(type, arguments) else None,
            len(sys.modules),  # a function brings the submodules that it names
            abc.get_cache_token(),  # a class brings those that are registered with it
            id(self._main),
        )

    def _draft(self, call: Call, refreshes: bool = True) -> _Draft:
        """Pickle the call. One pickler makes all parts, so that an optimizer keeps its model."""
        sync, graph = self._sync, self._sync.graph
        arguments = (*call.args, *call.kwargs.values())
        base_arrays: dict[int, Any] = {}
        checked: set[Global] = set()
        while True:
            fetches = stale.count_fetches()
            if refreshes:
                sync.note_refreshed(graph.refresh(MIRROR.user_modules()))
            nodes = (graph.nodes.get(id(each)) for each in arguments if not callable(each))
            as_arguments = {node.root for node in nodes if node}
            pickler = self._new_pickler(as_arguments)
            pickler.packing.base_arrays = base_arrays
            pickler.words = {each for each in arguments if type(each) is str}
            # The script is there because unpickling it makes its stand-in.
            script = pickler.script_of(self._main or {})
            first = script, call.func, call.args, tuple(call.kwargs.items())
            if roots.has_plain_arguments(call):
                first = script, call.func, (), ()
            try:
                with checks.naming_failure(checks.labelled(call), pickler):
                    pickler.dump(first)
            except TypeError:
                if stale.count_fetches() == fetches:
                    raise
            reach = self._reach_of(pickler, Kept in (*pickler.classes, *map(type, arguments)))
            version = graph.version
            if refreshes and reach.reached:
                sync.note_refreshed(graph.refresh_reached(reach.reached.keys() - checked))
                checked.update(reach.reached)
            # Pickling may have fetched a paused generator's state, which changes objects.
            if stale.count_fetches() != fetches or graph.version != version:
                continue
            # Only now is it known which arrays share memory.
            if not base_arrays and (pickler.packing.arrays or pickler.packing.numpy_storages):
                base_arrays = views.base_arrays_of(
                    pickler.packing.arrays, pickler.packing.numpy_storages.values()
                )
                if base_arrays:
                    continue
            return _Draft(pickler, first, reach, as_arguments)

    def _reach_of(self, pickler: Pickler, has_kept: bool) -> Reach:
        reach = Reach(self._sync.graph)
        if not self._sync.graph.groups:
            return reach
        # A kept object may lead to any global that an earlier call has reached.
        for root in self._ever_reached if has_kept else ():
            reach.reach(root)
        reach.add_words(pickler.words)
        while True:
            mentioned = [node.obj for node in mentioned_by(pickler)]
            for obj in (*pickler.definitions, *pickler.named, *mentioned):
                reach.follow(obj)
            in_modules = reach.take_script_definitions()
            if not in_modules:
                return reach
            pickler = pickler.probe(type(pickler))  # their globals may lead to more
            with suppress(Exception):
                pickler.dump(in_modules)

    def _finish(self, call: Call, draft: _Draft, in_place: bool) -> Packed:
        """Add the other parts: the script's rebound globals, patches, and the modules' values."""
        pickler, first_part, reach, arguments = draft
        in_call = list(mentioned_by(pickler))
        rebound = self._scripts.rebound(pickler, self._main)
        pickler.dump([pickler.packing.once_averaged, rebound])
        found = MIRROR.patches(self._namespaces)
        patched = patches.sendable(found, pickler)
        if patched:
            pickler.dump(patched)
        edit_packer = EditPacker(self._sync, self._new_pickler)
        for root in reach.reached:
            is_written_back = in_place and (root in arguments or not self._reusable)
            required = Requirements(True, is_written_back, root in arguments)
            edit_packer.add_reached(
                root, required, pickler, call.func if root in reach.used else None
            )
        edit_packer.add_others(pickler)
        self._ever_reached.update(reach.reached)
        edit_packer.values.used.extend(reach.used & reach.reached.keys())
        by_key = edit_packer.watch(self._watched(in_call, reach) if in_place else ())
        self._unconfirmed = edit_packer
        values = edit_packer.finish(pickler)
        self._scripts.note_sent(pickler)
        sent = [*pickler.definitions, *edit_packer.other_definitions]
        self._hold_classes(sent)
        is_plain = roots.has_plain_arguments(call)
        is_only_code = is_plain and roots.is_only_code(call.func, pickler)
        # A kept object's code may change what the call's own code can't.
        has_kept = Kept in map(type, (*call.args, *call.kwargs.values()))
        is_tracked = in_place and (bool(by_key) or has_kept or not is_only_code)
        # The ranks don't look for changes in the values of patches and edits.
        is_constant = roots.is_constant if is_only_code else is_atom
        has_untracked = edit_packer.edits or not all(is_constant(c.value) for c in patched)
        pickled = PickledCall(
            pickler,
            edit_packer,
            payloads.pack(pickler),
            values,
            definitions=set(sent),
            reached=list(reach.reached),
            patches=found,
            watched=by_key,
            is_tracked=is_tracked,
            may_stay_unpickled=(is_only_code or is_tracked) and not has_untracked,
        )
        slot = None
        if edit_packer.has_changes:
            self._stored_calls.clear()  # the ranks' modules no longer fit those payloads
        elif self._reusable and is_plain and not rebound and len(patched) == len(found):
            slot = self._stored_calls.add(call.func, pickled, self._conditions(call, in_place))
        packed = self._packed(call, pickled, slot, is_stored=False)
        tracked = self._sync.graph.nodes
        checks.check_optimizers(pickler, (first_part, rebound, patched), lambda p: id(p) in tracked)
        while self._sync.warnings:
            warn(self._sync.warnings.pop(0))
        debug(
            "packed %s: %d bytes, with %d definitions, %d modules of yours, %d patches and the "
            "globals %s",
            getattr(call.func, "__name__", "a call"),
            sum(map(payloads.size, [pickled.payload, *edit_packer.other_payloads])),
            *map(len, (self.definitions, self._sync.graph.modules, patched)),
            pickled.reached,
        )
        return packed

    def _packed(
        self, call: Call, pickled: PickledCall, slot: int | None, is_stored: bool
    ) -> Packed:
        """Add the state of the caller's process to a payload, or to its slot if it `is_stored`."""
        pickler = pickled.pickler
        self.definitions = pickled.definitions
        self._hold_classes(self._scripts.update_unreferenced(pickler, self._main, self._sync.graph))
        state = self._process_state()
        is_plain = roots.has_plain_arguments(call)
        packed = state._replace(
            payload=_NO_PAYLOAD if is_stored else pickled.payload,
            other_values=pickled.edit_packer.other_payloads,
            modules=b"" if is_stored else pickled.values,
            needs_unreferenced=state.needs_unreferenced or pickler.finds_globals,
            arguments=pickle.dumps((call.args, call.kwargs)) if is_plain else None,
            slot=slot,
            may_stay_unpickled=pickled.may_stay_unpickled,
            **_without_unchanged(state, self._sent),
        )
        self._sent = state if self._reusable else None
        if not pickled.is_tracked:
            return Packed(packed)
        has_state = not is_plain or bool(pickler.packing.in_models)
        named = functools.partial(roots.roots_of, call, pickler, pickled.watched)
        return Packed(
            packed, Originals(pickler, pickled.payload, pickled.watched, has_state, named)
        )

    def _watched(self, in_call: list[Node], reach: Reach) -> list[Node]:
        """Return the modules' objects whose changes come back. Live ranks keep their globals."""
        graph = self._sync.graph
        if self._reusable:
            names = dict.fromkeys(node.root for node in in_call if not is_code(node))
            return [n for root in names for n in graph.groups[root].nodes if not is_code(n)]
        groups = [g for root, g in graph.groups.items() if root in reach.reached or not g.is_large]
        return [*graph.modules.values(), *(node for group in groups for node in group.nodes)]

    def _process_state(self) -> PackedCall:
        """Return a packed call that has only the state of the caller's process."""
        random, random_number = self.random_state_sync.capture()
        return PackedCall(
            payload=_NO_PAYLOAD,
            other_values=[],
            modules=b"",
            unreferenced=self._scripts.unreferenced,
            needs_unreferenced="__subclasses__" in MIRROR.code.words,
            plug_ins=MIRROR.code.side_effect_imports(),
            settings=self.settings.capture(),
            random=random,
            random_number=random_number,
            authkey=bytes(multiprocessing.current_process().authkey) if self._same_host else None,
        )


def _without_unchanged(packed: PackedCall, last: PackedCall | None) -> dict[str, Any]:
    """Return new values for the fields that live ranks have from the last call, to empty them."""
    if last is None:
        return {}
    is_same_seed = packed.random_number == last.random_number
    return {
        "unreferenced": {
            k: v for k, v in packed.unreferenced.items() if v is not last.unreferenced.get(k)
        },
        "plug_ins": [] if packed.plug_ins == last.plug_ins else packed.plug_ins,
        "settings": None if packed.settings is last.settings else packed.settings,
        "random": dict.fromkeys(packed.random) if is_same_seed else packed.random,
        "authkey": None if packed.authkey == last.authkey else packed.authkey,
    }
