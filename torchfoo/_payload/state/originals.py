"""In the caller: the objects that one call has reached, and making rank 0's changes in them."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchfoo._errors import summarize
from torchfoo._payload.pickling import parcel
from torchfoo._payload.pickling.pickler import Keys, Pickler
from torchfoo._payload.state import ledger, loop_edits, memory, parts, placement, stale
from torchfoo._payload.state.ledger import Numbering, Path
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.outgoing import name_of
from torchfoo._payload.state.parts import Kind, Mark
from torchfoo._payload.state.snapshot import Edit, Snapshot, by_class, is_same, storage_of
from torchfoo._protocol.messages import Changes, Parcel
from torchfoo._system.private import cpython

_MOST_NAMES = 8  # in one warning


class Received(NamedTuple):
    """A parcel of changes, unpickled but not yet applied."""

    changes: Changes
    unpacked: parcel.Unpacked

    @property
    def value(self) -> Any:
        return self.unpacked.parts[0]

    @property
    def edits(self) -> list[Edit]:
        """After the value come the edits of memory, and then all others."""
        return [Edit(*each) for part in self.unpacked.parts[1:3] for each in part]

    @property
    def numbering(self) -> Numbering | None:
        """Of the new objects. It comes last, if more changes may follow."""
        rest = self.unpacked.parts[3:]
        return Numbering(*rest[0]) if rest else None


class Originals:
    """It costs nothing until rank 0 names an object, or the caller's own code runs in mid-call.

    `pickler` has made the call's parcel, `sent`. `by_key` are the objects that ranks had before.
    """

    def __init__(self, pickler: Pickler, sent: Parcel, by_key: list[Any], has_state: bool) -> None:
        self.has_state = has_state  # there is something that a user would expect back
        # By number: those that differ from what the call has brought.
        self._written: set[int] = set()
        self._pickler = pickler
        self._sent = sent
        self._by_key = ledger.numbered(ledger.BY_KEY, dict(enumerate(by_key)))
        self._table: dict[int, Any] | None = None
        self._paths: dict[int, Path] = {}
        self._warned_of: set[str] = set()
        # These are there from the first time that the caller's own code runs.
        self._snapshot: Snapshot | None = None
        self._numbers: dict[int, int] = {}  # by id
        self._optimizers: list[Any] = []
        self._stale: stale.StaleObjects | None = None

    def _objects(self) -> dict[int, Any]:
        if self._table is None:
            self._table = cpython.pickled_objects(self._pickler) | self._by_key
        return self._table

    def _find(self, number: int) -> Any:
        table = self._objects()
        if number < 0 and number not in table:
            table[number] = storage_of(table[~number])
        return table[number]

    def take_snapshot(self) -> None:
        """Before the caller's own code runs, so that its changes can be told from rank 0's."""
        if self._snapshot:
            return
        self._snapshot = Snapshot(self._numbers)
        by_value = set(map(id, self._pickler.definitions))
        table = ledger.without_named(self._objects(), by_value) | self._by_key
        self._watch(table, SentBytes(self._sent, parcel.large_parts_of(self._pickler)))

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
        """The last changes have come, so the user misses nothing any more."""
        self.has_state = False

    def read(self, changes: Changes) -> Received:
        return Received(changes, parcel.unpack(changes.parcel, find=self._find))

    def apply(self, received: Received) -> list[str]:
        """Make rank 0's changes. Returns the warnings that the user hasn't had yet."""
        changes, unpacked = received
        left_out = list(changes.left_out)
        if unpacked.error:
            left_out.append(f"all but the values of tensors and arrays ({unpacked.error!r})")
        # A small array's bytes travel in a bytearray of their own, which only the rank has.
        edits = [edit for edit in received.edits if type(edit.target) is not pickle.PickleBuffer]
        is_value_alone = len(unpacked.parts) == 1
        if is_value_alone and not left_out:
            return []
        conflicts = self._conflicts(edits)
        with torch.inference_mode(False), torch.no_grad():
            placement.follow_devices(edits)
            left_out += _write(edits)
            placement.place_optimizer_state(self._all_optimizers(unpacked) if edits else [])
        numbering = received.numbering
        if numbering is not None:
            self._accept(edits, numbering, received)
        return [
            *self._warning(
                left_out,
                "what rank 0 has put in {} can't come back, so the caller keeps what it had there",
            ),
            *self._warning(
                conflicts, "both rank 0 and the caller have changed {}; rank 0's change is kept"
            ),
        ]

    def _warning(self, names: list[str], text: str) -> list[str]:
        new = [name for name in dict.fromkeys(names) if name not in self._warned_of]
        self._warned_of.update(new)
        if len(new) > _MOST_NAMES:
            new[_MOST_NAMES:] = [f"{len(new) - _MOST_NAMES} more"]
        if new:
            return [text.format(", ".join(new))]
        return []

    def _all_optimizers(self, unpacked: parcel.Unpacked) -> list[Any]:
        """Those of the call, and those that have come back."""
        found = [*self._pickler.packing.optimizers, *self._optimizers]
        assert unpacked.unpickler
        for obj in (
            *self._by_key.values(),
            *cpython.unpickled_objects(unpacked.unpickler).values(),
        ):
            if issubclass(type(obj), torch.optim.Optimizer):
                found.append(obj)
        return [each for each in found if not stale.is_stale(each)]

    def _conflicts(self, edits: list[Edit]) -> list[str]:
        if not (self._snapshot and edits):
            return []
        targets = list({id(edit.target): edit.target for edit in edits}.values())
        own_edits = self._snapshot.edits(targets) + self._snapshot.memory_edits(targets)
        ranks_values = {(id(edit.target), edit.step): edit.value for edit in edits}
        return [
            name_of(target, step, self._snapshot)
            for target, step, value, _ in own_edits
            if step is not Mark.ORDER
            and not is_same(value, ranks_values.get((id(target), step), value))
        ]

    def _accept(self, edits: list[Edit], numbering: Numbering, received: Received) -> None:
        """More changes may follow, which count from here."""
        assert received.unpacked.unpickler
        table = self._objects()
        arrived = cpython.unpickled_objects(received.unpacked.unpickler)
        for place in (*numbering.places, *numbering.storage_places):
            if parts.kind_of(arrived[place]) is Kind.TENSOR:
                table[~ledger.number(numbering.table, place)] = storage_of(arrived[place])
        new = ledger.numbered(
            numbering.table, {place: arrived[place] for place in numbering.places}
        )
        table.update(new)
        self._paths.update(numbering.paths)
        if self._snapshot:
            sent = SentBytes(received.changes.parcel, received.unpacked.large)
            for place in numbering.storage_places:
                self._watch_storage(~ledger.number(numbering.table, place), sent)
            self._watch(new, sent)
            self._snapshot.accept(edits, sent)
            self._note_written(edits)
            if self._stale and self._stale.is_marked:
                self._stale.mark(list(filter(stale.can_be_stale, new.values())))
        self._forget(numbering.forgotten)

    def _note_written(self, edits: list[Edit]) -> None:
        storages = {id(obj): n for n, obj in self._objects().items() if n < 0}
        for edit in edits:
            key = id(edit.target)
            self._written.add(self._numbers[key] if key in self._numbers else storages[key])

    def _forget(self, numbers: Iterable[int]) -> None:
        table = self._objects()
        for number in numbers:
            obj = table.pop(number, None)
            self._paths.pop(number, None)
            self._numbers.pop(id(obj), None)
            if self._snapshot and obj is not None:
                self._snapshot.forget(obj)
        self._optimizers = [each for each in self._optimizers if id(each) in self._numbers]

    def restart(self) -> tuple[int, ...]:
        """New ranks know only what the call brings. Returns those that they must send anew."""
        self.unmark()
        self._forget([n for n in self._objects() if max(n, ~n) >= ledger.FIRST_LATER])
        self._paths.clear()
        if self._snapshot:  # what holds a forgotten tensor would seem changed by the caller
            self._snapshot.accept(self._snapshot.edits(), None)
        return tuple(n for n in self._written if max(n, ~n) < ledger.FIRST_LATER)

    @property
    def is_stale(self) -> bool:
        return self._stale is not None and self._stale.is_marked

    def pause(self, fetch: Callable[[], None]) -> None:
        """The caller's loop is about to run. Its first use of a tensor calls `fetch`."""
        self.take_snapshot()
        assert self._snapshot
        self._stale = self._stale or stale.StaleObjects(fetch)
        if not self._stale.is_marked:
            self._stale.mark(list(filter(stale.can_be_stale, self._snapshot.compared_singly())))

    def unmark(self) -> None:
        """From now on, using the objects fetches nothing."""
        if self._stale:
            self._stale.unmark()

    def edits_for_ranks(self, new_pickler: Callable[[Keys], Pickler]) -> Parcel | None:
        """What the caller's loop has changed in optimizers' groups, and in what it has fetched."""
        if not (self._snapshot and self._stale):
            return None
        edits = self._snapshot.edits(loop_edits.groups_of(self._optimizers))
        rewritten: list[Edit] = []
        if not self._stale.is_marked:
            singly = self._snapshot.compared_singly()
            edits = loop_edits.of_models_and_optimizers(self._snapshot, singly)
            rewritten = loop_edits.of_memory(self._snapshot, singly, edits)
        if not (edits or rewritten):
            return None
        pickler = new_pickler(loop_edits.Paths(self._numbers, self._paths))
        # What can't travel, like a hook that writes to the caller's log, is the caller's own.
        if not pickler.can_pickle([edit[:3] for edit in edits]):
            edits = [edit for edit in edits if pickler.can_pickle(edit[:3])]
        sent = edits + loop_edits.as_tensors_values(self._snapshot, rewritten)
        pickler.dump([edit[:3] for edit in sent])
        tied = loop_edits.of_tied_arrays(self._snapshot, rewritten)
        self._snapshot.accept(edits + rewritten + tied, None)
        self._written.update(self._numbers[id(edit.target)] for edit in sent)
        return parcel.pack(pickler)


def _write(edits: list[Edit]) -> list[str]:
    """Returns those that have failed, by name."""
    failed = []
    for edit in sorted(edits, key=_order):
        try:
            if edit.step is Mark.MEMORY:
                memory.write(edit.target, edit.value)
            else:
                parts.write(edit.target, edit.step, edit.value)
        except Exception as error:
            failed.append(f"{name_of(edit.target, edit.step, None)} ({summarize(error)})")
    return failed


def _order(edit: Edit) -> int:
    """A gradient must fit its tensor's new data, and `__setstate__` may read what it is given."""
    if edit.step is Mark.MEMORY or edit.step is Mark.DATA:
        return 0
    if edit.step == "__class__":
        return 1
    if edit.step is Mark.STATE or edit.step is Mark.REBUILT:
        return 3
    return 2
