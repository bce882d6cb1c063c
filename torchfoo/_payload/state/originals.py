"""This module tracks the caller's objects of one call, and applies rank 0's changes to them."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchfoo._payload.pickling import payloads
from torchfoo._payload.pickling.pickler import Keys, Pickler
from torchfoo._payload.state import (
    agreement,
    loop_edits,
    names,
    object_numbers,
    parts,
    placement,
    stale,
    writing,
)
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.object_numbers import Numbering, Path
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import (
    Edit,
    Snapshot,
    as_sent,
    by_class,
    is_bare_instance,
    is_same,
    storage_of,
)
from torchfoo._payload.state.watch import SmallObjects
from torchfoo._payload.state.yielded import YieldedValue
from torchfoo._protocol.messages import Changes, EditDigests, Payload
from torchfoo._system.private import cpython

_MAX_NAMES = 8  # in one warning
_LARGE_PICKLE = 1 << 20  # bytes
_MAX_NEAREST = 100
_LEFT_OUT = "what rank 0 has put in {} can't come back, so the caller keeps what it had there"
_CONFLICT = "both rank 0 and the caller have changed {}; rank 0's change is kept"
_DISPUTED = (
    "the ranks have changed {} in different ways, and the caller gets only rank 0's value. Combine "
    "the ranks' values with all_reduce or all_concat, or make the change on rank 0 alone"
)
_DISPUTED_AND_REFUSED = (
    "the ranks have changed {} in different ways, and rank 0's value is only a part of the old "
    "one, so the caller keeps the old value. Combine the ranks' parts with all_concat, or keep a "
    "rank's share in a local variable"
)
_MISSED = (
    "the caller has changed {} while the generator was paused, but the ranks have missed that, "
    "since it is too large to compare at each yield. Give such a value to the generator's send()"
)


class Received(NamedTuple):
    """A payload of changes that has been unpickled but not yet applied."""

    changes: Changes
    unpacked: payloads.Unpacked

    @property
    def value(self) -> Any:
        """Return the value that was returned or yielded."""
        return self.unpacked.parts[0]

    @property
    def edits(self) -> list[Edit]:
        """Return the edits: first those of raw bytes, and then all others."""
        return [Edit(*each) for part in self.unpacked.parts[1:3] for each in part]

    @property
    def numbering(self) -> Numbering | None:
        """Return the new objects' numbering, which is sent only if more changes may follow."""
        rest = self.unpacked.parts[3:]
        return Numbering(*rest[0]) if rest else None


class Originals:
    """The caller's objects of one call, to which rank 0's edits are applied.

    The objects aren't listed until rank 0 refers to one, or the caller's own code runs in mid-call.

    `pickler` has made the call's payload, `sent`. `by_key` are the objects that the ranks already
    had. `roots` returns the call's arguments and the globals that it uses, each with its name.
    """

    def __init__(
        self,
        pickler: Pickler,
        sent: Payload,
        by_key: list[Any],
        has_state: bool,
        roots: Callable[[], list[tuple[str, Any]]],
    ) -> None:
        self._roots = roots
        self.has_state = has_state  # whether the user would expect any changes back
        # The numbers of the objects that have been edited since the call was sent.
        self._written: set[int] = set()
        self._pickler = pickler
        self._sent = sent
        self._by_key = {
            object_numbers.number(object_numbers.BY_KEY, i): obj for i, obj in enumerate(by_key)
        }
        self._table: dict[int, Any] | None = None
        self._nearest = _nearest(pickler, roots()) if pickler.file.tell() > _LARGE_PICKLE else {}
        self._paths: dict[int, Path] = {}
        self._warned_of: set[str] = set()
        # These are set once the caller's own code first runs in mid-call.
        self._snapshot: Snapshot | None = None
        self._numbers: dict[int, int] = {}  # by id
        self._optimizers: list[Any] = []
        self._stale: stale.StaleObjects | None = None
        self._small: SmallObjects | None = None
        self._globals: loop_edits.ScriptGlobals | None = None
        self._yielded: YieldedValue | None = None
        self._caller_numbers = itertools.count(object_numbers.FIRST_FROM_CALLER)

    def _objects(self) -> dict[int, Any]:
        if self._table is None:
            self._table = cpython.pickled_objects(self._pickler) | self._by_key
        return self._table

    def _find(self, number: int) -> Any:
        if number in self._nearest:
            return self._nearest[number]
        table = self._objects()
        if number < 0 and number not in table:
            table[number] = storage_of(table[~number])
        return table[number]

    def take_snapshot(self) -> None:
        """Take a snapshot before the caller's code runs, to tell its changes from rank 0's."""
        if self._snapshot:
            return
        self._snapshot = Snapshot(self._numbers)
        by_value = set(map(id, self._pickler.definitions))
        memo = self._objects()
        numbers, objects = object_numbers.numbered_objects(memo, memo.values(), by_value)
        table = dict(zip(numbers, objects, strict=True)) | self._by_key
        self._watch(table, SentBytes(self._sent, payloads.large_parts_of(self._pickler)))

    def _watch(self, table: dict[int, Any], sent: SentBytes | None) -> None:
        assert self._snapshot
        self._objects().update(table)
        self._numbers.update(zip(map(id, reversed(table.values())), reversed(table), strict=True))
        objects = by_class(table.values())
        for cls in list(objects):
            kind = parts.traits_of(cls).kind
            if kind in (Kind.FIXED, Kind.IMMUTABLE, Kind.FILE) or cls is pickle.PickleBuffer:
                del objects[cls]
            elif kind is Kind.TENSOR:
                for tensor in objects[cls]:
                    self._watch_storage(~self._numbers[id(tensor)], sent)
            elif issubclass(cls, torch.optim.Optimizer):
                self._optimizers += objects[cls]
        self._snapshot.add(objects, sent)

    def _watch_storage(self, number: int, sent: SentBytes | None) -> None:
        storage = self._find(number)
        if self._snapshot and storage is not None and not self._snapshot.handle_of(storage):
            self._snapshot.add({torch.UntypedStorage: [storage]}, sent)

    def note_arrival(self) -> None:
        """Record that the last changes have arrived, so no state is outstanding."""
        self.has_state = False

    def read(self, changes: Changes) -> Received:
        """Unpickle rank 0's changes without applying them."""
        return Received(changes, payloads.unpack(changes.payload, find=self._find))

    def apply(
        self, received: Received, digests: list[EditDigests | None], is_last: bool
    ) -> list[str]:
        """Apply rank 0's changes, and return the warnings that the user hasn't had yet.

        `digests` describe each rank's edits, rank 0's first. A rank that has failed has `None`.
        """
        changes, unpacked = received
        left_out = list(changes.left_out)
        if unpacked.error:
            left_out.append(f"all but the values of tensors and arrays ({unpacked.error!r})")
        # A small array's PickleBuffer unpickles as a bytearray, which only the rank has.
        edits = [edit for edit in received.edits if type(edit.target) is not pickle.PickleBuffer]
        edits, notes = self._settle_disputes(edits, digests)
        if is_last and self._stale and self._snapshot:
            notes += self._warning(self._missed(), _MISSED)
        if len(unpacked.parts) == 1 and not left_out:  # there is only the value
            return notes
        notes += self._warning(self._conflicts(edits), _CONFLICT)
        with torch.inference_mode(False), torch.no_grad():
            placement.follow_devices(edits)
            for edit, reason in writing.write_all(edits):
                left_out.append(f"{self._names([edit])[0]} ({reason})")
            placement.place_optimizer_state(self._all_optimizers(unpacked) if edits else [])
        if (numbering := received.numbering) is not None:
            self._accept(edits, numbering, received)
        return self._warning(left_out, _LEFT_OUT) + notes

    def _names(self, edits: list[Edit]) -> list[str]:
        return names.names_of([edit[:2] for edit in edits], self._roots()) if edits else []

    def _settle_disputes(
        self, edits: list[Edit], digests: list[EditDigests | None]
    ) -> tuple[list[Edit], list[str]]:
        """Return the edits to apply, and warnings about those on which the ranks disagree."""
        first, *others = digests or [None]
        if first is None or not others:
            return edits, []
        reported = [each for each in others if each is not None]
        disputed = agreement.disputed(first, reported)
        if len(reported) < len(others):  # a rank that has failed may have had another share
            disputed = {number: set(accessors) for number, accessors in first.items()}
        disputed = {
            n: s for n, s in disputed.items() if type(self._find(n)) is not pickle.PickleBuffer
        }
        if not disputed:
            return edits, []
        accessors_of = {id(self._find(number)): accessors for number, accessors in disputed.items()}
        suspect = [
            e for e in edits if agreement.key_of(e.accessor) in accessors_of.get(id(e.target), ())
        ]
        refused = list(filter(agreement.loses_data, suspect))
        notes = self._warning(self._names(refused), _DISPUTED_AND_REFUSED)
        if len(reported) == len(others):
            edited = {id(edit.target) for edit in suspect}
            others_alone = (obj for obj in map(self._find, disputed) if id(obj) not in edited)
            named = suspect + [Edit(obj, None, None) for obj in others_alone]
            notes += self._warning(self._names(named), _DISPUTED)
        left = set(map(id, refused))
        return [edit for edit in edits if id(edit) not in left], notes

    def _missed(self) -> list[str]:
        """Name the objects that the caller's loop has changed, but that the ranks never got."""
        assert self._snapshot and self._small
        snapshot = self._snapshot
        arrays = list(filter(snapshot.own_memory_test(), snapshot.storages_and_arrays()))
        found = snapshot.edits() + snapshot.memory_edits(arrays)
        unbatched = snapshot.unbatched()
        exempt = agreement.training_state_in(unbatched) | self._small.objects.keys()
        # An instance's `__dict__` has a number too, as its pickled state.
        exempt.update(
            map(id, (*loop_edits.groups_of(self._optimizers), *map(parts.attributes_of, unbatched)))
        )
        plain = (e for e in found if parts.kind_of(e.target) in (Kind.PLAIN, Kind.ARRAY))
        return self._names(
            [e for e in plain if id(e.target) not in exempt and agreement.is_compared(e.target)]
        )

    def _warning(self, names: list[str], text: str) -> list[str]:
        new = [name for name in dict.fromkeys(names) if name not in self._warned_of]
        self._warned_of.update(new)
        if len(new) > _MAX_NAMES:
            new[_MAX_NAMES:] = [f"{len(new) - _MAX_NAMES} more"]
        return [text.format(", ".join(new))] if new else []

    def _all_optimizers(self, unpacked: payloads.Unpacked) -> list[Any]:
        """Return the call's optimizers and those that have come back, except stale ones."""
        found = [*self._pickler.packing.optimizers, *self._optimizers]
        assert unpacked.unpickler
        for obj in (
            *self._by_key.values(),
            *cpython.unpickled_objects(unpacked.unpickler),
        ):
            if issubclass(type(obj), torch.optim.Optimizer):
                found.append(obj)
        return [each for each in found if not stale.is_stale(each)]

    def _conflicts(self, edits: list[Edit]) -> list[str]:
        """Name the edited parts that the caller has changed too.

        Without a snapshot only another thread can have done so, and only lengths are compared.
        """
        if not self._snapshot:
            replaced = (edit for edit in edits if type(edit.before) is int)
            return self._names(
                [e for e in replaced if len(parts.read(e.target)[Special.MEMBERS]) != e.before]
            )
        targets = list({id(edit.target): edit.target for edit in edits}.values())
        own_edits = self._snapshot.edits(targets) + self._snapshot.memory_edits(targets)
        ranks_values = {(id(edit.target), edit.accessor): edit.value for edit in edits}
        return self._names(
            [
                edit
                for edit in own_edits
                if edit.accessor is not Special.ORDER
                and not is_same(
                    edit.value, ranks_values.get((id(edit.target), edit.accessor), edit.value)
                )
            ]
        )

    def _accept(self, edits: list[Edit], numbering: Numbering, received: Received) -> None:
        """Make these edits the baseline for the changes that may follow."""
        assert received.unpacked.unpickler
        table = self._objects()
        arrived = cpython.unpickled_objects(received.unpacked.unpickler)
        for index in (*numbering.indexes, *numbering.storage_indexes):
            if parts.kind_of(arrived[index]) is Kind.TENSOR:
                table[~object_numbers.number(numbering.table, index)] = storage_of(arrived[index])
        new = numbering.new_objects(arrived)
        table.update(new)
        self._paths.update(numbering.paths)
        if self._snapshot:
            sent = SentBytes(received.changes.payload, received.unpacked.large)
            for index in numbering.storage_indexes:
                self._watch_storage(~object_numbers.number(numbering.table, index), sent)
            self._watch(new, sent)
            self._snapshot.accept(edits, sent)
            self._note_written(edits)
            if self._small:
                self._small.add(
                    edit.value for edit in edits if edit.accessor is not Special.APPENDED
                )
            if self._stale and self._stale.is_marked:
                self._stale.mark(list(filter(stale.can_be_stale, new.values())))
        self._forget(numbering.forgotten)

    def _note_written(self, edits: list[Edit]) -> None:
        ids = {id(edit.target) for edit in edits}
        self._written.update(self._numbers[key] for key in ids if key in self._numbers)
        if not ids <= self._numbers.keys():  # some are storages
            self._written.update(
                n for n, obj in self._objects().items() if n < 0 and id(obj) in ids
            )

    def _forget(self, numbers: list[int]) -> None:
        table = self._objects()
        for number in numbers:
            obj = table.pop(number, None)
            self._paths.pop(number, None)
            self._numbers.pop(id(obj), None)
            if self._snapshot and obj is not None:
                self._snapshot.forget(obj)
            if self._stale:
                self._stale.release(obj)
        if numbers and self._small:
            self._small.drop_forgotten()
        self._optimizers = [each for each in self._optimizers if id(each) in self._numbers]

    def restart(self) -> tuple[int, ...]:
        """Forget what new ranks won't know, and return the numbers of the objects to send again.

        New ranks know only what the call itself brings.
        """
        self.unmark()
        self._forget([n for n in self._objects() if not object_numbers.came_with_call(n)])
        self._paths.clear()
        if self._snapshot:  # or the holders of forgotten tensors would seem changed by the caller
            self._snapshot.accept(self._snapshot.edits(), None)
        return tuple(filter(object_numbers.came_with_call, self._written))

    @property
    def is_stale(self) -> bool:
        """Return whether the call's tensors, models and optimizers must be fetched before use."""
        return self._stale is not None and self._stale.is_marked

    def pause(self, yielded: Any, fetch: Callable[[], None]) -> None:
        """Prepare for the caller's loop to run. Its first use of a tensor will call `fetch`."""
        self.take_snapshot()
        assert self._snapshot
        if self._stale is None:
            self._stale = stale.StaleObjects(fetch)
            self._globals = loop_edits.ScriptGlobals(self._pickler)
            numbers = self._numbers
            self._small = SmallObjects(self._snapshot, lambda obj: id(obj) in numbers)
            roots = [obj for _, obj in self._roots()]
            self._small.add([*roots, *self._pickler.definitions, *self._by_key.values()])
        self._yielded = YieldedValue(yielded, self._numbers)
        if not self._stale.is_marked:
            self._stale.mark(list(filter(stale.can_be_stale, self._snapshot.unbatched())))

    def unmark(self) -> None:
        """Stop fetching state when the objects are used."""
        if self._stale:
            self._stale.unmark()

    def edits_for_ranks(self, new_pickler: Callable[[Keys], Pickler]) -> Payload | None:
        """Pack what the caller's loop has changed in small objects, and in what it has fetched."""
        if not (self._snapshot and self._stale and self._globals and self._small):
            return None
        small = self._small.take_changed()
        plain = self._snapshot.edits(small) + self._snapshot.memory_edits(small)
        plain += self._globals.take_edits()
        edits = self._snapshot.edits(loop_edits.groups_of(self._optimizers))
        rewritten: list[Edit] = []
        if not self._stale.is_marked:
            unbatched = self._snapshot.unbatched()
            edits = loop_edits.of_models_and_optimizers(self._snapshot, unbatched)
            rewritten = loop_edits.of_memory(self._snapshot, unbatched, edits)
        assignments = self._yielded.assignments() if self._yielded else []
        self._yielded = None
        if not (plain or edits or rewritten or assignments):
            return None
        pickler = new_pickler(loop_edits.Paths(self._numbers, self._paths))
        edits, plain = _sendable(edits, pickler), _sendable(plain, pickler)
        sent = edits + loop_edits.as_tensor_edits(self._snapshot, rewritten)
        pickler.dump([edit[:3] for edit in sent])
        pickler.dump([as_sent(edit)[:3] for edit in plain])
        new = self._number_new_objects(plain, pickler)
        pickler.dump(new)
        pickler.dump(assignments)
        self._watch(new, None)
        tied = loop_edits.of_shared_arrays(self._snapshot, rewritten)
        self._snapshot.accept(edits + plain + rewritten + tied, None)
        self._small.add(edit.value for edit in plain)
        self._note_written(sent + plain)
        return payloads.pack(pickler)

    def _number_new_objects(self, edits: list[Edit], pickler: Pickler) -> dict[int, Any]:
        """Assign numbers to the objects in these edits, so that later changes to them travel."""
        pickled = set(map(id, cpython.pickled_objects(pickler).values()))
        holders = [((), edit.target) for edit in edits]
        found = object_numbers.walk(holders, lambda obj: id(obj) in pickled)
        new = [obj for _, obj in found if id(obj) not in self._numbers and type(obj) is not tuple]
        return {next(self._caller_numbers): obj for obj in new}


def _nearest(pickler: Pickler, roots: list[tuple[str, Any]]) -> dict[int, Any]:
    """Return the containers that are closest to the arguments, by number.

    Edits of these can then be applied without listing a large pickle's memo, which is slow.
    """

    def is_pickled(obj: Any) -> bool:
        is_plain = type(obj) in (list, dict) or is_bare_instance(type(obj))
        return is_plain and not (pickler.keys and pickler.keys.for_probe().key_of(obj) is not None)

    found = [obj for name, obj in roots if "." not in name and is_pickled(obj)]
    for obj in itertools.islice(found, _MAX_NEAREST):  # the list grows during the loop
        if type(obj) not in (list, dict) or len(obj) <= _MAX_NEAREST:
            found += [each for _, each in parts.children(obj) if is_pickled(each)]
    indexes = ((cpython.index_in_memo(pickler, obj), obj) for obj in found[:_MAX_NEAREST])
    return {number: obj for number, obj in indexes if number is not None}


def _sendable(edits: list[Edit], pickler: Pickler) -> list[Edit]:
    """Leave out what can't be pickled, like a hook that writes to the caller's log."""
    if pickler.can_pickle([as_sent(edit)[:3] for edit in edits]):
        return edits
    return [edit for edit in edits if pickler.can_pickle(as_sent(edit)[:3])]
