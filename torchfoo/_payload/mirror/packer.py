"""The caller packs the calls of one set of ranks here, and unpacks their answers."""

import abc
import functools
import inspect
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torchfoo import _imports
from torchfoo._errors import debug, warn
from torchfoo._payload.call import Call, is_generator_function
from torchfoo._payload.kept import Kept
from torchfoo._payload.mirror import patches, random_state, settings, unreferenced
from torchfoo._payload.mirror.changes import Change, Comparison, ImportRequest, are_same
from torchfoo._payload.mirror.edit_packer import (
    FIX,
    EditPacker,
    ModuleObjectKeys,
    cannot_pickle,
    is_code,
    mentioned_by,
)
from torchfoo._payload.mirror.inspection import Global
from torchfoo._payload.mirror.mirror import MIRROR
from torchfoo._payload.mirror.module_graph import Node
from torchfoo._payload.mirror.module_sync import ModuleSync, Requirements, agrees_with_ranks
from torchfoo._payload.mirror.reach import Reach
from torchfoo._payload.mirror.repeats import Pickled, Repeats
from torchfoo._payload.pickling import checks, definitions, payloads, scripts, views
from torchfoo._payload.pickling.pickler import KeyedPickler, Keys, Pickler
from torchfoo._payload.pickling.reducers import Deferred, Purpose, is_atom
from torchfoo._payload.state import parts, stale
from torchfoo._payload.state.originals import Originals
from torchfoo._protocol.messages import PackedCall, Payload

_MAX_CLASSES_HELD = 1000
_MAX_PLAIN_SIZE = 1 << 14  # bytes
_NO_PAYLOAD = Payload(b"")


class Packed(NamedTuple):
    """This is the next thing to send to the ranks: an import request, or the call itself."""

    call: PackedCall
    originals: Originals | None = None  # the objects that rank 0's changes are for, if any


# After an import request, this takes each rank's pickled `Comparison`, and gives the next thing.
Packing = Generator[Packed, list[bytes], None]
# This has a new control process answer the requests in turn, and returns its last answer.
Control = Callable[[list[PackedCall]], bytes]


class _Draft(NamedTuple):
    """This is a call that has been pickled, but not yet the values of the user's modules."""

    pickler: Pickler
    first_part: object
    reach: Reach
    arguments: set[Global]  # the globals that are passed as arguments


class CallPacker:
    """The packer packs calls for one set of ranks, and remembers what they have been sent.

    Args:
        same_host: Whether all ranks are on this machine.
        is_single_rank: Whether there is only one rank.
        reusable: Whether the ranks may get more calls.
    """

    def __init__(
        self, same_host: bool, is_single_rank: bool = False, reusable: bool = True
    ) -> None:
        self._same_host = same_host
        self._is_single_rank = is_single_rank
        self._reusable = reusable
        self._main: dict[str, Any] | None = None
        self._namespaces: list[dict[str, Any]] = []
        self.random_state_sync = random_state.RandomStateSync(MIRROR.cuda)
        self.settings = settings.Capturer()
        self._sync = ModuleSync()
        self._unconfirmed: tuple[EditPacker | None, PackedCall] | None = None
        self._confirmed: PackedCall | None = None  # the last that live ranks have unpacked
        # Answers refer to definitions by token, so they must stay alive: the present call's, and
        # the classes that ranks may keep instances of.
        self.definitions: set[Any] = set()
        self._sources: dict[str, list[str]] = {}  # by file
        self._classes: dict[type, None] = {}
        self._unreferenced: dict[str, unreferenced.UnreferencedDefinitions] = {}
        self._script_globals: dict[Global, int] = {}  # their ids, as they were last sent
        self._ever_reached: set[Global] = set()  # a kept object may lead to any of these
        self._repeats = Repeats()

    def pack_call(self, call: Call, in_place: bool, control: Control) -> Packing:
        """Yield any import requests, and then the call. The first step already checks the call."""
        if self._unconfirmed:  # the ranks have failed to unpack it
            if edit_packer := self._unconfirmed[0]:
                self._sync.note_missed(edit_packer.edits, edit_packer.introduced)
            self._unconfirmed = self._confirmed = None
            self._repeats.clear()
        with MIRROR.lock, _imports.without_collections():
            self._namespaces = MIRROR.code.read_stack()
            self._main = self._namespaces[0]
            repeated = self._repeat(call, in_place)
        if repeated:
            yield repeated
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
        if self._unconfirmed is None:
            return
        edit_packer, packed = self._unconfirmed
        self._unconfirmed = None
        if self._reusable:
            self._confirmed = packed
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
            answer = _ask_control(control, sent, request, differing, ranks) if differing else None
            sync.resolve(ranks, answer)
            if not any(each.failed for each in ranks):
                return

    def _pack_request(self, request: ImportRequest, with_edits: bool = True) -> PackedCall:
        with MIRROR.lock, _imports.without_collections():
            edit_packer = EditPacker(self._sync, self._new_pickler)
            if with_edits:
                edit_packer.add_others(None)
            packed = self._packed_call(
                _NO_PAYLOAD, edit_packer.other_payloads, edit_packer.finish(None)
            )
        return packed._replace(import_request=pickle.dumps(request))

    def _new_pickler(self, as_arguments: Collection[Global] = ()) -> Pickler:
        kind = KeyedPickler if self._sync.graph.nodes else Pickler
        keys = ModuleObjectKeys(self._sync, as_arguments)
        pickler = kind(Purpose.CALL, (), self._same_host, self._main, keys, self._is_single_rank)
        pickler.by_value = keys.goes_by_value
        return pickler

    def _repeat(self, call: Call, in_place: bool) -> Packed | None:
        """Pack only the call's arguments, if the ranks have all else from an earlier call."""
        stored = self._repeats.find(call.func) if _has_plain_arguments(call) else None
        if stored is None:
            return None
        pickled, graph = stored.pickled, self._sync.graph
        changes = graph.changes
        refreshed = graph.refresh(MIRROR.user_modules())
        if graph.changes == changes and self._conditions(call, in_place) == stored.conditions:
            refreshed += graph.refresh_reached(pickled.reached)
        else:
            stored = None
        if stored is None or graph.changes != changes:
            self._sync.note_refreshed(refreshed)
            return None
        if self._rebound_names() or not are_same(self._all_patches(), pickled.patches):
            return None
        return self._packed(call, pickled, None, b"", stored.slot)

    def _conditions(self, call: Call, in_place: bool) -> object:
        """Return what a call's payload depends on, besides the objects in it."""
        graph = self._sync.graph
        arguments = (*call.args, *call.kwargs.values())
        # A string may name a global, and a kept object may lead to any that has been reached.
        words = graph.groups and [a for a in arguments if type(a) is str and a.isidentifier()]
        reachable = Kept in map(type, arguments) and len(self._ever_reached)
        signature = len(call.args), *call.kwargs
        process = len(sys.modules), abc.get_cache_token(), id(self._main)
        return in_place, signature, words or None, reachable, graph.changes, process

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
            if _has_plain_arguments(call):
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
        rebound = self._rebound(pickler)
        pickler.dump([pickler.packing.once_averaged, rebound])
        found = self._all_patches()
        patched = _sendable_patches(found, pickler)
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
        values = edit_packer.finish(pickler)
        self._note_definitions(pickler, edit_packer)
        self._leave_out_sent_sources(pickler)
        has_arguments = not _has_plain_arguments(call)
        has_data = has_arguments or _may_change_something(call, pickler)
        pickled = Pickled(
            pickler,
            payloads.pack(pickler),
            {*pickler.definitions, *edit_packer.other_definitions},
            list(reach.reached),
            found,
            not (has_data or edit_packer.edits) and all(_is_constant(each.value) for each in patched),
            by_key if in_place and (has_data or by_key) else None,
        )
        slot = None
        if edit_packer.has_changes:
            self._repeats.clear()  # the ranks' modules no longer fit those payloads
        elif self._reusable and not (has_arguments or rebound or len(patched) < len(found)):
            slot = self._repeats.add(call.func, pickled, self._conditions(call, in_place))
        packed = self._packed(call, pickled, edit_packer, values, slot)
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
        self,
        call: Call,
        pickled: Pickled,
        edits: EditPacker | None,
        values: bytes,
        slot: int | None,
    ) -> Packed:
        """Add the caller's state to a payload. Without `edits`, the ranks have that in `slot`."""
        pickler = pickled.pickler
        self.definitions = pickled.definitions
        self._update_unreferenced(pickler)
        state = self._packed_call(_NO_PAYLOAD, [], values)
        self._unconfirmed = edits, state
        is_plain = _has_plain_arguments(call)
        packed = state._replace(
            payload=pickled.payload if edits else _NO_PAYLOAD,
            other_values=edits.other_payloads if edits else [],
            needs_unreferenced=state.needs_unreferenced or pickler.finds_globals,
            arguments=pickle.dumps((call.args, call.kwargs)) if is_plain else None,
            slot=slot,
            is_only_code=pickled.is_only_code,
            **_unchanged(state, self._confirmed),
        )
        if pickled.by_key is None:
            return Packed(packed)
        has_state = not is_plain or bool(pickler.packing.in_models)
        roots = functools.partial(_roots_of, call, pickler, pickled.by_key)
        return Packed(packed, Originals(pickler, pickled.payload, pickled.by_key, has_state, roots))

    def _leave_out_sent_sources(self, pickler: Pickler) -> None:
        """Send a script's lines, which tracebacks show, to live ranks only once."""
        if self._confirmed is None:
            self._sources.clear()
        sent = self._sources
        pickler.sources = {k: lines for k, lines in pickler.sources.items() if sent.get(k) != lines}
        sent.update(pickler.sources)

    def _watched(self, in_call: list[Node], reach: Reach) -> list[Node]:
        """Return the modules' objects whose changes come back. Live ranks keep their globals."""
        graph = self._sync.graph
        if self._reusable:
            roots = dict.fromkeys(node.root for node in in_call if not is_code(node))
            return [n for root in roots for n in graph.groups[root].nodes if not is_code(n)]
        groups = [g for root, g in graph.groups.items() if root in reach.reached or not g.is_large]
        return [*graph.modules.values(), *(node for group in groups for node in group.nodes)]

    def _packed_call(self, call: Payload, others: list[Payload], values: bytes) -> PackedCall:
        random, random_number = self.random_state_sync.capture()
        return PackedCall(
            payload=call,
            other_values=others,
            modules=values,
            unreferenced={script: each.packed for script, each in self._unreferenced.items()},
            needs_unreferenced="__subclasses__" in MIRROR.code.words,
            plug_ins=MIRROR.code.side_effect_imports(),
            settings=self.settings.capture(),
            random=random,
            random_number=random_number,
            authkey=bytes(multiprocessing.current_process().authkey) if self._same_host else None,
        )

    def _rebound_names(self) -> list[Global]:
        """Return the globals that the script has rebound, since an earlier call sent them."""
        assert self._main is not None
        return [
            (script, name)
            for (script, name), sent in self._script_globals.items()
            if name in (namespace := scripts.namespace_of(script, self._main))
            and id(namespace[name]) != sent
        ]

    def _rebound(self, pickler: Pickler) -> list[Deferred]:
        """Return updates for earlier calls' rebound globals, which kept objects may use."""
        found = []
        for script, name in self._rebound_names():
            namespace = pickler.namespace(script)
            value = namespace[name]
            stand_in = pickler.script_of(namespace) if pickler.can_pickle(value) else None
            if stand_in:
                found.append(Deferred(definitions.define, stand_in, {name: value}))
                self._script_globals[script, name] = id(value)
        return found

    def _all_patches(self) -> list[Change]:
        return [*MIRROR.patches(self._namespaces), *patches.library_settings()]

    def _note_definitions(self, pickler: Pickler, edit_packer: EditPacker) -> None:
        for name in pickler.globals:
            self._script_globals[name] = id(pickler.namespace(name[0]).get(name[1]))
        self._hold_classes([*pickler.definitions, *edit_packer.other_definitions])

    def _update_unreferenced(self, pickler: Pickler) -> None:
        for script in {"__main__", *self._unreferenced, *(script for script, _ in pickler.globals)}:
            namespace = pickler.namespace(script)
            if not (namespace and scripts.is_script(script)):
                continue
            current = MIRROR.unreferenced.get(script)
            if not (current and current.are_current(namespace)):
                with _imports.paused_gc():
                    current = unreferenced.UnreferencedDefinitions(
                        namespace, self._main, unreferenced.Paths(self._sync.graph)
                    )
                MIRROR.unreferenced[script] = current
            if current is not self._unreferenced.get(script):
                self._unreferenced[script] = current
                self._hold_classes(current.definitions)

    def _hold_classes(self, sent: list[Any]) -> None:
        for cls in filter(inspect.isclass, sent):
            self._classes.pop(cls, None)
            self._classes[cls] = None
            if len(self._classes) > _MAX_CLASSES_HELD:
                del self._classes[next(iter(self._classes))]

    def pack(self, value: Any, label: str = "the value") -> Payload:
        """Pack a value for the ranks, in mid-call."""
        return payloads.pack_if_plain(value) or self._pack(value, label, self.definitions, False)

    def pickler_for_edits(self, keys: Keys) -> Pickler:
        """Return a pickler for what the caller changes while a generator is paused."""
        return KeyedPickler(Purpose.TO_RANKS, self.definitions, self._same_host, self._main, keys)

    def pack_item(self, item: Any, known: set[Any]) -> Payload:
        """Pack one item of a map, whose call has sent the `known` definitions."""
        return payloads.pack_if_plain(item) or self._pack(
            item, "the item", known, copies_small_views=True
        )

    def _pack(self, value: Any, label: str, known: set[Any], copies_small_views: bool) -> Payload:
        pickler = Pickler(Purpose.TO_RANKS, known, self._same_host, self._main)
        pickler.packing.copies_small_views = copies_small_views
        with checks.naming_failure([(label, value)], pickler):
            pickler.dump(value)
        self._hold_classes(pickler.definitions)
        return payloads.pack(pickler)

    def unpack(self, answer: Payload) -> Any:
        """Load the value in a rank's answer."""
        return payloads.unpack(answer).parts[0]


def _has_plain_arguments(call: Call) -> bool:
    """Return whether the arguments are all numbers, short strings or `Kept`, which can't change."""
    for each in (*call.args, *call.kwargs.values()):
        if not (type(each) is Kept or (is_atom(each) and sys.getsizeof(each) < _MAX_PLAIN_SIZE)):
            return False
    return True


def _ask_control(
    control: Control,
    sent: list[PackedCall],
    request: ImportRequest,
    differing: set[str],
    ranks: list[Comparison],
) -> Comparison:
    """Return what a fresh import gives in the caller's environment.

    Usually the caller has changed a small module of settings. Importing only the modules that
    differ is then enough, and spares the control process all the libraries that the others import.
    """
    if len(sent) == 1 and len(differing) < len(request.modules):
        some = {name: number for name, number in request.modules.items() if name in differing}
        shorter = pickle.dumps(request._replace(modules=some))
        answer = pickle.loads(control([sent[0]._replace(import_request=shorter, plug_ins=[])]))
        if agrees_with_ranks(answer, ranks) and not answer.failed:
            return answer
    answer = pickle.loads(control(sent))
    for name in answer.failed.keys() & differing:
        warn(
            f"torchfoo imports {name} once more, outside the ranks, to tell which of its values "
            f"depend on the rank. That has failed, so all are the caller's: {answer.failed[name]}"
        )
    return answer


def _unchanged(packed: PackedCall, last: PackedCall | None) -> dict[str, Any]:
    """Return the fields that leave out what live ranks have from the last call."""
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


def _roots_of(call: Call, pickler: Pickler, by_key: list[Any]) -> list[tuple[str, Any]]:
    """Return the objects from which the call reaches all others, each with its name."""
    *arguments, (_, func) = checks.labelled(call)
    roots = [(label.split("'")[1] if "'" in label else label, obj) for label, obj in arguments]
    roots += [("self", getattr(func, "__self__", None)), ("the function", func)]
    roots += [(name, pickler.namespace(script).get(name)) for script, name in pickler.globals]
    for module in (each for each in by_key if type(each) is ModuleType):
        roots.append((module.__name__, module))
        roots += [(f"{module.__name__}.{name}", obj) for name, obj in parts.read(module).items()]
    return roots


def _may_change_something(call: Call, pickler: Pickler) -> bool:
    """Return whether a call with plain arguments may change any of the caller's objects.

    A query to live ranks often holds nothing but code.
    """
    if type(call.func) is not FunctionType or pickler.assigned or pickler.finds_globals:
        return True
    if is_generator_function(call.func):  # the caller may rebind a global between two steps
        return True
    for func in pickler.definitions:
        if type(func) is not FunctionType or func.__closure__ or func.__kwdefaults__ or vars(func):
            return True
        if scripts.sets_attributes(func.__code__) or not all(map(is_atom, func.__defaults__ or ())):
            return True
    used = (pickler.namespace(script)[name] for script, name in pickler.globals)
    return not all(map(_is_constant, used))


def _is_constant(value: Any) -> bool:
    return is_atom(value) or type(value) in (FunctionType, ModuleType)


def _sendable_patches(found: list[Change], pickler: Pickler) -> list[Change]:
    if found and not pickler.can_pickle(found):
        found = [change for change in found if _can_travel(change, pickler)]
    # `functools.wraps` gives a patch the name of the function that a rank still has there.
    patch_ids = {id(each.value) for each in found if _has_name_of_patched(each)}
    is_new = pickler.by_value
    pickler.by_value = lambda key: key in patch_ids or is_new(key)
    return found


def _can_travel(change: Change, pickler: Pickler) -> bool:
    if pickler.can_pickle(change):
        return True
    text = cannot_pickle(change.name, change.value)
    warn(f"{text}, so ranks have what their own imports make. {FIX}")
    return False


def _has_name_of_patched(change: Change) -> bool:
    is_function = type(change.value) is FunctionType
    return (
        is_function
        and change.value.__name__ == change.accessor
        and scripts.is_user_code(change.value)
    )
