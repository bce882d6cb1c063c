"""This module tracks a rank's copies of the caller's objects, from a call's start to its end.

Rank 0 packs its changes to them. Every rank computes digests of its changes, applies the caller's
changes while a generator is paused, and helps to gather sharded tensors.
"""

import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchfoo._payload.pickling import payloads, views
from torchfoo._payload.pickling.checks import naming_failure
from torchfoo._payload.pickling.reducers import Purpose, data_of, is_atom
from torchfoo._payload.state import (
    agreement,
    moves,
    object_numbers,
    outgoing,
    parts,
    placement,
    stale,
    writing,
)
from torchfoo._payload.state.known import KnownObjects
from torchfoo._payload.state.memory import SentBytes
from torchfoo._payload.state.object_numbers import Finder, Numbering, Path
from torchfoo._payload.state.outgoing import EditFilter, Numbers, StatePickler
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, as_sent, storage_of, value_to_send
from torchfoo._payload.state.watch import SmallObjects
from torchfoo._payload.state.yielded import assign
from torchfoo._protocol.messages import Changes, EditDigests, Payload
from torchfoo._system.private import cpython, pytorch
from torchfoo._train import per_rank
from torchfoo._train.containers import is_dtensor


class Copies:
    """One rank's copies of a call's objects, and the changes that the rank has made to them.

    `definitions` are the functions and classes that the caller knows by token.
    """

    def __init__(self, known: KnownObjects, definitions: Container[Any]) -> None:
        self._known = known
        self._snapshot = known.snapshot
        self._definitions = definitions
        self._tables = object_numbers.BY_KEY + 1  # how many pickles have been numbered
        self._added: set[int] = set()  # the numbers given out since the call began
        self.arguments: set[int] = set()  # the ids of the call's arguments
        self.yielded: Any = None  # the last yielded value, while the generator is paused
        self.is_compared = False  # whether other ranks send digests of their edits too
        self.digests: EditDigests = {}  # the digests of the latest edits
        self._fetched: EditDigests = {}  # the parts that only rank 0 has reported, in a fetch
        self._small = SmallObjects(self._snapshot, known.is_known)
        self._in_all_ranks: set[int] = set()  # the ids of the small objects that all ranks have
        self._next_sweep = 0.0  # the earliest time to look for unused objects again
        self._paths: dict[int, Path] = {}  # by number, for objects that other ranks can't number
        self._shares = per_rank.ShardResults()
        unbatched = self._snapshot.unbatched()
        self._optimizers = [obj for obj in unbatched if isinstance(obj, torch.optim.Optimizer)]
        self._training_state = agreement.training_state_in(unbatched)
        self._came_with_meta = any(_is_meta_parameter(obj) for obj in unbatched)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record per-rank data and allow tensor swaps while one step of the function runs.

        `swap_tensors`, which `Module.to` may call, refuses a weakly referenced tensor. So it is
        patched to drop the snapshot's weak references to its arguments first. See
        https://github.com/pytorch/pytorch/blob/034b04885754/torch/utils/__init__.py
        """
        original = torch.utils.swap_tensors

        def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
            for handle in filter(None, map(self._snapshot.handle_of, (first, second))):
                handle.hold_strongly()
            original(first, second)

        torch.utils.swap_tensors = swap_tensors
        try:
            with self._shares.recording():
                yield
        finally:
            torch.utils.swap_tensors = original

    def follow_small_objects(self, roots: list[Any]) -> None:
        """Start comparing, at each `yield`, the small objects that are reachable from `roots`."""
        self._small.add(roots)
        self._in_all_ranks = set(self._small.objects)

    def describe(self, yielded: bool) -> None:
        """Set `digests` from this rank's edits, in a rank that doesn't send its changes."""
        only = None
        if yielded:
            only = [obj for obj in self._small.take_changed() if id(obj) in self._in_all_ranks]
        with pytorch.without_fsdp([] if yielded else pytorch.fsdp_modules()):
            edits = self._compared(self._known.edits(only))
            if moves.follow(self._snapshot, edits, follows_shards=False):
                edits = self._compared(self._known.edits(only))
        data = self._snapshot.storages_and_arrays() if only is None else only
        edits += self._snapshot.memory_edits(e for e in data if id(e) not in self._training_state)
        self._describe(edits)
        if yielded:
            self._snapshot.accept(edits, None)

    def _compared(self, edits: list[Edit]) -> list[Edit]:
        """Leave out the edits of parameters, buffers, gradients and optimizer state."""
        if any(parts.kind_of(edit.target) is Kind.TENSOR for edit in edits):  # they may have moved
            self._training_state |= agreement.training_state_in(self._snapshot.unbatched())
        edits = [edit for edit in edits if edit.accessor != pytorch.FSDP_MARK]
        return [edit for edit in edits if id(edit.target) not in self._training_state]

    def _note_fetched(self, edits: list[Edit]) -> None:
        """Note edits that rank 0 has sent early, so that the others' later digests are ignored."""
        for edit in edits:
            number = self._known.number_of(edit.target)
            if number is not None and object_numbers.came_with_call(number):
                self._fetched.setdefault(number, {})[agreement.key_of(edit.accessor)] = None

    def _describe(self, edits: list[Edit]) -> None:
        self.digests = agreement.describe(self._for_caller(edits), self._known, self._shares)
        for number, accessors in self._fetched.items():
            self.digests[number] = self.digests.get(number, {}) | accessors

    def _for_caller(self, edits: list[Edit]) -> list[Edit]:
        """Leave out the edits that make sense only in this rank."""
        edits = [edit for edit in edits if not outgoing.is_rank_local(edit)]
        return [edit for edit in edits if not self._known.is_from_own_import(edit)]

    def may_hold_shards(self) -> bool:
        """Return whether rank 0 may need this rank's help to gather shards after the call."""
        return "torch.distributed.tensor" in sys.modules and not self._known.is_trivial()

    def mark_changed(self, numbers: Iterable[int]) -> None:
        """Mark objects as changed, because the caller has their state from before a restart."""
        for obj in map(self._known.find, numbers):
            self._snapshot.mark_changed(obj)

    def pack_all(
        self, value: Any, is_last: bool, gathered: dict[int, torch.Tensor] | None = None
    ) -> Changes:
        """Pack a value and all changes. Sharded tensors are included only once `gathered`."""
        edits = self._known.edits()
        sharded = pytorch.fsdp_modules() if edits else []
        if not sharded:
            return self._pack_all(value, edits, is_last, gathered, ())
        # FSDP2's root module stays unsharded after a forward pass, perhaps in another dtype.
        unsharded = {id(each) for module in sharded for each in module.parameters()}
        with pytorch.without_fsdp(sharded):
            edits = self._known.edits()
            return self._pack_all(value, edits, is_last, gathered, () if gathered else unsharded)

    def _pack_all(
        self,
        value: Any,
        edits: list[Edit],
        is_last: bool,
        gathered: dict[int, torch.Tensor] | None,
        unsharded: Container[int],
    ) -> Changes:
        movable = [edit for edit in edits if id(edit.value) not in unsharded]
        if moves.follow(self._snapshot, movable, follows_shards=bool(gathered)):
            edits = self._known.edits()
        if self._added:  # skip added objects that have since been replaced, like old gradients
            in_use = {id(obj) for _, obj in self._all_new_objects()}
            edits = [e for e in edits if id(e.target) in in_use or not self._is_added(e.target)]
        edits += self._snapshot.memory_edits()
        if self.is_compared and is_last and not gathered:
            self._describe(self._compared(edits))
        elif not is_last:
            self._note_fetched(edits)
        plain = None if edits else payloads.pack_if_plain(value)
        if plain:
            return Changes(plain)
        pickler = self._start_payload(value, gathered or {}, unsharded)
        return self._finish_payload(pickler, value, edits, is_last, walks_all=True)

    def pack_yield(self, value: Any) -> Changes:
        """Pack a yielded value, with only the changes that the caller needs at once.

        Those are the changes to small plain objects, to `param_groups`, and to objects in the
        value.
        """
        small = self._small.take_changed()
        edits = self._known.edits(small)
        if moves.follow(self._snapshot, edits, follows_shards=False):
            edits = self._known.edits(small)
        edits += self._snapshot.memory_edits(small)
        if self.is_compared:
            self._describe([edit for edit in edits if id(edit.target) in self._in_all_ranks])
        others = self._edits_of_groups()
        plain = None if edits or others else payloads.pack_if_plain(value)
        if plain:
            return Changes(plain)
        pickler = self._start_payload(value, {}, ())
        if pickler.keys.met:
            needed = self._with_contents(list(pickler.keys.met.values()))
            others += self._known.edits(needed) + self._snapshot.memory_edits(needed)
        edits = list({(id(each.target), each.accessor): each for each in edits + others}.values())
        self._note_fetched([edit for edit in edits if id(edit.target) not in self._in_all_ranks])
        # Replaced objects must be freed. The search for them gets at most a tenth of the time.
        began = time.monotonic()
        sweeps = bool(self._added) and began > self._next_sweep
        changes = self._finish_payload(
            pickler, value, edits, is_last=False, walks_all=sweeps, is_yield=True
        )
        if sweeps:
            self._next_sweep = began + 10 * (time.monotonic() - began)
        return changes

    def _edits_of_groups(self) -> list[Edit]:
        edits = []
        for optimizer in self._optimizers:
            groups = vars(optimizer).get("param_groups", [])
            edits += self._known.edits([groups, *groups])
            # A scheduler in the caller's loop also looks at a flag that `step` sets.
            for edit in self._known.edits([optimizer]):
                if edit.accessor == "param_groups" or is_atom(edit.value):
                    edits.append(edit)
        return edits

    def _with_contents(self, objects: list[Any]) -> list[Any]:
        """Return the known objects reachable from these, except those that are fetched on use."""

        def is_needed(obj: Any) -> bool:
            return not (stale.can_be_stale(obj) and self._known.is_known(obj))

        needed = list(filter(is_needed, objects))
        starts = [((), obj) for obj in needed]
        needed += [obj for _, obj in object_numbers.walk(starts, is_needed)]
        needed += [storage_of(obj) for obj in needed if parts.kind_of(obj) is Kind.TENSOR]
        return list({id(obj): obj for obj in needed if self._known.is_known(obj)}.values())

    def _new_pickler(self, gathered: Mapping[int, Any], unsharded: Container[int]) -> StatePickler:
        pickler = StatePickler(Purpose.FROM_RANK, self._definitions, keys=Numbers(self._known))
        pickler.gathered = gathered
        pickler.unsharded = unsharded
        return pickler

    def _start_payload(
        self, value: Any, gathered: dict[int, torch.Tensor], unsharded: Container[int]
    ) -> StatePickler:
        """Pickle the value as the first part, so that it arrives even if later parts fail."""
        pickler = self._new_pickler(gathered, unsharded)
        with naming_failure([("the result", value)], pickler):
            pickler.dump(value)
        return pickler

    def _finish_payload(
        self,
        pickler: StatePickler,
        value: Any,
        edits: list[Edit],
        is_last: bool,
        walks_all: bool,
        is_yield: bool = False,
    ) -> Changes:
        edits, left_out = self._replace_rebuilt(edits)
        edits = [edit for edit in self._for_caller(edits) if edit.accessor != pytorch.FSDP_MARK]
        has_shards = False
        try:
            self._dump_edits(pickler, edits)
            if edits:
                outgoing.check_loading(pickler)
        except Exception:
            edit_filter = EditFilter(pickler, self._snapshot)
            edits = list(filter(None, map(edit_filter.sendable, edits)))
            left_out += edit_filter.left_out
            # A model that arrived on the meta device may not fit in one process, so don't gather.
            has_shards = edit_filter.has_shards and not self._came_with_meta
            pickler = self._dump_again(pickler, value, edits, {})
        base_arrays = views.base_arrays_of(pickler.packing.arrays)
        if base_arrays:
            pickler = self._dump_again(pickler, value, edits, base_arrays)
        if not edits:
            return Changes(payloads.pack(pickler), has_shards, tuple(left_out))
        if is_last and not has_shards:
            return Changes(payloads.pack(pickler, may_map=False), left_out=tuple(left_out))
        numbering, new = self._number_new_objects(
            pickler, edits, walks_all, forgets=walks_all and not has_shards, is_yield=is_yield
        )
        pickler.dump(tuple(numbering))
        packed = payloads.pack(pickler, may_map=False)
        self._accept(edits, numbering, new, SentBytes(packed, payloads.large_parts_of(pickler)))
        return Changes(packed, has_shards, tuple(left_out))

    def _dump_again(
        self, first: StatePickler, value: Any, edits: list[Edit], base_arrays: dict[int, Any]
    ) -> StatePickler:
        pickler = self._new_pickler(first.gathered, first.unsharded)
        pickler.packing.base_arrays = base_arrays
        pickler.dump(value)
        self._dump_edits(pickler, edits)
        return pickler

    def _dump_edits(self, pickler: StatePickler, edits: list[Edit]) -> None:
        """Pickle the edits. Raw bytes are dumped first and apart, since they always unpickle."""
        if not edits:
            return
        pickler.start_edits(self._shares)
        pickler.ties_views = False  # each value is a view of its own target, but must be copied
        pickler.dump([edit[:3] for edit in edits if edit.accessor is Special.MEMORY])
        pickler.ties_views = True
        others = [tuple(as_sent(edit)) for edit in edits if edit.accessor is not Special.MEMORY]
        pickler.dump(outgoing.with_averaged_modules(others, pickler))

    def _replace_rebuilt(self, edits: list[Edit]) -> tuple[list[Edit], list[str]]:
        """Replace objects that can't be updated in place, like an `itertools.count()`.

        An edit of such an object becomes an edit of each object that holds it. Return the resulting
        edits, and the names of the objects that have no holder.
        """
        pending = list(edits)
        replaced: set[int] = set()
        kept = {}
        left_out = []
        for edit in pending:  # the list grows, since a holder may have to be replaced too
            target = edit.target
            if edit.accessor is not Special.REBUILT or writing.can_be_rebuilt_in_place(target):
                kept[id(target), edit.accessor] = edit
                continue
            if id(target) in replaced:
                continue
            replaced.add(id(target))
            holders = self._snapshot.holders(target)
            # Without a holder, only an argument or a global is still in use, and needs a warning.
            if not holders and (id(target) in self.arguments or self._known.is_global(target)):
                left_out.append(f"{type(target).__name__} (it can't be changed in place)")
            number = self._known.number_of(target)
            assert number is not None
            self._known.forget([number])
            self._added.discard(number)
            for holder, accessor in holders:
                pending.append(
                    Edit(holder, accessor, value_to_send(holder, accessor, parts.read(holder)))
                )
        return [edit for edit in kept.values() if id(edit.target) not in replaced], left_out

    def _is_added(self, obj: Any) -> bool:
        return self._known.number_of(obj) in self._added

    def _is_new(self, obj: Any) -> bool:
        """Return whether the object is new or has moved since the call began."""
        number = self._known.number_of(obj)
        handle = self._snapshot.handle_of(obj)
        return (
            number is None
            or number >= object_numbers.FIRST_NEW
            or bool(handle and handle.has_moved)
        )

    def _walk_new_objects(self, starts: list[Any]) -> list[tuple[Path, Any]]:
        paths = []
        for obj in starts:
            number = self._known.number_of(obj)
            if number is not None and number >= 0:
                paths.append((self._paths.get(number, (number,)), obj))
        return list(object_numbers.walk(paths, self._is_new))

    def _all_new_objects(self) -> list[tuple[Path, Any]]:
        unbatched = self._snapshot.unbatched()
        # Moved parameters count as new, so that the walk enters them and finds new gradients.
        return self._walk_new_objects([obj for obj in unbatched if not self._is_new(obj)])

    def _number_new_objects(
        self,
        pickler: StatePickler,
        edits: list[Edit],
        walks_all: bool,
        forgets: bool,
        is_yield: bool,
    ) -> tuple[Numbering, dict[int, Any]]:
        """Return a numbering of the new objects, and the pickled objects by memo index."""
        edits = [edit for edit in edits if edit.accessor is not Special.MEMORY]
        found = self._all_new_objects() if walks_all else self._new_members(edits)
        numbering = Numbering(self._tables, [], [], [], {})
        self._tables += 1
        pickled = cpython.pickled_objects(pickler)
        index_of = dict(zip(map(id, pickled.values()), pickled, strict=True))
        in_use = set()
        for path, obj in found:
            number = self._known.number_of(obj)
            if number is None and id(obj) in index_of and type(obj) is not tuple:
                numbering.indexes.append(index_of[id(obj)])
                number = object_numbers.number(numbering.table, index_of[id(obj)])
            if number is not None:
                numbering.paths[number] = path
                in_use.add(number)
        for edit in edits:
            if edit.accessor is Special.DATA and parts.kind_of(edit.value) is Kind.TENSOR:
                numbering.storage_indexes.append(index_of[id(edit.value)])
        if forgets:
            unused = self._added - in_use - self._storages_in_use(found)
            numbering.forgotten.extend(self._not_held_by_caller(unused) if is_yield else unused)
        return numbering, pickled

    def _new_members(self, edits: list[Edit]) -> list[tuple[Path, Any]]:
        """Return the new objects that the edits lead to, skipping a grown list's old members."""
        changed = [edit for edit in edits if not is_atom(edit.value)]
        appended = [edit for edit in changed if as_sent(edit).accessor is Special.APPENDED]
        found = self._walk_new_objects(
            [edit.target for edit in changed if as_sent(edit).accessor is not Special.APPENDED]
        )
        for target, _, members, before in appended:
            number = self._known.number_of(target) or 0
            path = self._paths.get(number, (number,))
            new = enumerate(members[len(before) :], len(before))
            starts = [
                ((*path, at), each) for at, each in new if not is_atom(each) and self._is_new(each)
            ]
            found += [*starts, *object_numbers.walk(starts, self._is_new)]
        return found

    def _not_held_by_caller(self, unused: set[int]) -> set[int]:
        """Leave out the objects that the caller still holds, because of edits not yet sent."""
        by_id = {id(self._known.find(number)): number for number in unused}
        unbatched = self._snapshot.unbatched() if unused else []
        pending = [obj for obj in unbatched if id(obj) not in by_id]
        for holder in pending:  # the list grows during the loop
            held = by_id.keys() & self._snapshot.ids_held_before(holder)
            pending += [self._known.find(by_id.pop(key)) for key in held]
        return set(by_id.values())

    def _storages_in_use(self, new: list[tuple[Path, Any]]) -> set[int | None]:
        objects = [obj for _, obj in new]
        objects += [obj for obj in self._snapshot.unbatched() if not self._is_new(obj)]
        tensors = [obj for obj in objects if parts.kind_of(obj) is Kind.TENSOR]
        return {self._known.number_of(storage_of(tensor)) for tensor in tensors}

    def _accept(
        self, edits: list[Edit], numbering: Numbering, pickled: dict[int, Any], sent: SentBytes
    ) -> None:
        """Record that the caller now has these edits."""
        for index in (*numbering.storage_indexes, *numbering.indexes):
            number = object_numbers.number(numbering.table, index)
            is_tensor = parts.kind_of(pickled[index]) is Kind.TENSOR
            if is_tensor and self._known.add_storage_of(pickled[index], number, sent):
                self._added.add(~number)
        new = numbering.new_objects(pickled)
        self._added.update(new)
        self._optimizers += [obj for obj in new.values() if isinstance(obj, torch.optim.Optimizer)]
        self._known.add(new, sent)
        self._snapshot.accept(edits, sent)
        self._paths.update(numbering.paths)
        self._known.forget(numbering.forgotten)
        self._added.difference_update(numbering.forgotten)
        for number in numbering.forgotten:
            self._paths.pop(number, None)
        self._optimizers = list(filter(self._known.is_known, self._optimizers))
        if numbering.forgotten:
            self._small.drop_forgotten()
        self._small.add(each.value for each in edits if each.accessor is not Special.MEMBERS)

    def paths_to_shards(self) -> list[Path]:
        """Return the paths to the DTensors that are new since the call began."""
        return [path for path, obj in self._all_new_objects() if is_dtensor(obj)]

    def finder(self) -> Finder:
        """Return a `Finder` that follows paths among this rank's objects."""
        return Finder(self._known.find)

    def apply_caller_edits(self, sent: Payload, device: torch.device) -> None:
        """Apply the changes that the caller has made while the generator was paused."""
        finder = self.finder()
        unpacked = payloads.unpack(sent, device, find=finder.find)
        of_models, of_plain, new, assignments = unpacked.parts
        assign(assignments, self.yielded)
        self._take_plain([Edit(*each) for each in of_plain], new)
        edits = [Edit(*each) for each in of_models]
        edits = [edit for edit in edits if edit.target is not Special.ABSENT]
        placement.follow_devices([edit for edit in edits if edit.accessor is not Special.DATA])
        for target, accessor, value, _ in edits:
            if accessor is Special.DATA:
                _write_values(target, value)
                self._snapshot.mark_changed(storage_of(target), ())
            elif accessor == "grad" and value is not None:
                target.grad = _placed_like(target, value)
            else:
                parts.write(target, accessor, value)
            # The caller now differs from the snapshot, even if the function restores the old value.
            self._snapshot.mark_changed(target, [accessor])
        for target, accessor, _, _ in edits:
            if accessor == "state" and isinstance(target, torch.optim.Optimizer):
                _place_state(target)

    def _take_plain(self, edits: list[Edit], new: dict[int, Any]) -> None:
        """Apply edits of plain objects. `new` has the objects that came with them, by number."""
        edits = [edit for edit in edits if edit.target is not Special.ABSENT]
        writing.write_all(edits)
        self._added.update(new)
        self._known.add(new, None)
        self._snapshot.accept(edits, None)
        self._small.add(edit.value for edit in edits)


def _place_state(optimizer: torch.optim.Optimizer) -> None:
    """Shard and move the optimizer's state to fit its parameters, after a `load_state_dict`."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_like_it = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_dtensor(parameter) and is_like_it and not is_dtensor(value):
                state[name] = _placed_like(parameter, value)
    placement.place_optimizer_state([optimizer])


def _is_meta_parameter(obj: Any) -> bool:
    return issubclass(type(obj), torch.nn.Parameter) and data_of(obj).is_meta


def _placed_like(tensor: Any, full_tensor: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(tensor):
        return full_tensor.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor  # it is slow to import

    mesh = tensor.device_mesh
    placements = tensor.placements
    return distribute_tensor(full_tensor, mesh, placements, src_data_rank=None)


def _write_values(tensor: Any, values: torch.Tensor) -> None:
    """Write the values, in place if they fit, since DDP, FSDP2 or a CUDA graph may point there."""
    values = _placed_like(tensor, values)
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        tensor.detach().copy_(values)
    else:
        parts.write(tensor, Special.DATA, values)
