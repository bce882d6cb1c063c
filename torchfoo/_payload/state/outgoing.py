"""This module pickles rank 0's value and edits for the caller, and omits what can't be sent."""

import pickle
from collections.abc import Container, Mapping
from enum import Enum, auto
from types import FunctionType
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from torchfoo._payload.pickling import payloads, reducers, scripts, views
from torchfoo._payload.pickling.pickler import KeyedPickler
from torchfoo._payload.state import object_numbers, parts
from torchfoo._payload.state.known import KnownObjects
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, Snapshot, WholeData
from torchfoo._system import devices
from torchfoo._system.private import cpython, pytorch
from torchfoo._train import per_rank
from torchfoo._train.current_rank import current_device, device_marker


class Obstacle(Enum):
    """The reason why an edit can't be sent."""

    SHARD = auto()  # the edit holds a sharded tensor that hasn't been gathered
    RANK_LOCAL = auto()  # the edit holds per-rank data, so the caller keeps its own
    UNPICKLABLE = auto()


class _Blocked(pickle.PicklingError):
    """The error that stops pickling at an `Obstacle`."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Numbers:
    """Pickle keys that refer to known objects by number. `met` records the objects referred to."""

    def __init__(self, known: KnownObjects) -> None:
        self._known = known
        self._table = known.table
        self._ids_with_handles = known.snapshot.ids_with_handles()
        self.number_of = known.number_of
        self.array_around = known.array_around
        self.met: dict[int, Any] = {}
        self.shares: per_rank.ShardResults | None = None  # per-rank data, which must not be pickled
        # The numbers of objects that differ by rank. A result holds rank 0's copy of these.
        self.copied: Container[int] = known.per_rank_accessors

    def key_of(self, obj: Any) -> int | None:
        """Return a known object's number, or `None`. Raise if the object is per-rank data."""
        if self._table.number_of(id(obj)) is not None or id(obj) in self._ids_with_handles:
            found = self.number_of(obj)
            if found is not None and found not in self.copied:
                self.met[found] = obj
                return found
        if self.shares and id(obj) in self.shares.ids and self.shares.is_share(obj):
            raise _Blocked(Obstacle.RANK_LOCAL)
        return None

    def for_probe(self) -> "Numbers":
        """Return a copy for a trial pickle, which gives the same keys but has its own `met`."""
        numbers = Numbers(self._known)
        numbers.shares = self.shares
        numbers.copied = self.copied
        return numbers


class StatePickler(KeyedPickler):
    """A pickler that dumps the call's value first, and the edits after `start_edits`."""

    keys: Numbers
    gathered: Mapping[int, torch.Tensor] = {}  # whole tensors, by the ids of their shards
    unsharded: Container[int] = ()  # ids of the parameters that FSDP2 has gathered for a pass
    ties_views = True
    _is_at_edits = False

    def start_edits(self, shares: per_rank.ShardResults) -> None:
        """Switch to pickling edits, which must not hold the per-rank data in `shares`."""
        self._is_at_edits = True
        self.keys.shares = shares if shares.ids else None
        self.keys.copied = ()

    def probe(self, kind: Any) -> Any:
        """Return an empty pickler that works like this one, for a trial pickle."""
        probe = super().probe(kind)
        if isinstance(probe, StatePickler):
            probe.gathered = self.gathered
            probe.unsharded = self.unsharded
            probe._is_at_edits = self._is_at_edits
        return probe

    def reducer_override(self, obj: Any) -> Any:
        """Reduce views of known memory, shards, and objects that belong to this rank."""
        kind = type(obj)
        if issubclass(kind, numpy.ndarray) and not self.ties_views:
            return NotImplemented
        if kind is numpy.ndarray:
            return self._reduce_view(obj) or super().reducer_override(obj)
        if kind is torch.TypedStorage:
            storage, dtype = pytorch.untyped(obj)
            if self.keys.number_of(storage) is not None:
                return pytorch.typed, (storage, dtype)
        if not self._is_at_edits:
            if id(obj) in self.unsharded:
                reducers.refuse_sharded(obj, self.packing)
            return super().reducer_override(obj)
        if kind is torch.device and _is_own_device(obj):
            return _own_device, ()
        if issubclass(kind, DistributedDataParallel):
            return per_rank.note_averaged, (obj.module,)
        if kind is WholeData:
            return reducers.data_of, (self._whole(obj.tensor),)
        if id(obj) in self.unsharded or reducers.is_sharded(kind):
            return self._reduce_shard(obj)
        if pytorch.is_iterator_of_persistent_workers(obj):  # its loader will make a new one
            return type(None), ()
        if issubclass(kind, DistributedSampler):
            raise _Blocked(Obstacle.RANK_LOCAL)
        return super().reducer_override(obj)

    def _reduce_view(self, array: Any) -> Any:
        """Reduce a new view of a known array, so that it becomes a view of the caller's array."""
        base_array = self.keys.array_around(array)
        return None if base_array is None else views.reduce_view(array, base_array)

    def _whole(self, shard: Any) -> torch.Tensor:
        if id(shard) not in self.gathered:
            raise _Blocked(Obstacle.SHARD)
        return self.gathered[id(shard)]

    def _reduce_shard(self, shard: Any) -> Any:
        full_tensor = self._whole(shard)
        kind = torch.nn.Parameter if isinstance(shard, torch.nn.Parameter) else torch.Tensor
        return pytorch.new_leaf, (kind, full_tensor, shard.requires_grad)


def with_averaged_modules(edits: list[Any], pickler: StatePickler) -> Any:
    """Wrap `edits`, so that unpickling also records which modules had their gradients averaged."""
    modules = pickler.packing.once_averaged  # pickling the edits appends the new modules
    averaged = per_rank.once_averaged.values()
    modules += [each for each in averaged if pickler.keys.number_of(each) is not None]
    return reducers.Deferred(_note_averaged, edits, modules)


def _note_averaged(edits: list[Any], modules: list[torch.nn.Module]) -> list[Any]:
    for module in modules:
        per_rank.note_averaged(module)
    return edits


def _is_own_device(device: torch.device) -> bool:
    """Return whether this is the rank's own device, and not one that the user has chosen.

    On the CPU, only identity tells the two apart.
    """
    own = current_device()
    return device is own or (own.type != "cpu" and device == own)


def _own_device() -> torch.device:
    return device_marker(devices.CPU)


def is_rank_local(edit: Edit) -> bool:
    """Return whether the edit makes sense only in this rank, even if it could be sent."""
    target, accessor, value, _ = edit
    if parts.kind_of(target) is Kind.CLASS:
        # torch patches the classes of optimizers and of compiled modules, in each process.
        return type(value) is FunctionType and not scripts.is_users(
            value.__globals__.get("__name__")
        )
    if (
        issubclass(type(target), torch.nn.Module)
        and type(accessor) is str
        and accessor != "__class__"
    ):
        # `__getstate__` may omit the attribute, as with an RNN's weak references or a trainer.
        is_set = value is not Special.ABSENT and value is not None
        return is_set and _pickled_attributes(target).get(accessor) is None
    return False


def _pickled_attributes(module: torch.nn.Module) -> dict[str, Any]:
    try:
        state = module.__getstate__()
    except Exception:  # a parametrized module refuses to be pickled
        return vars(module)
    return state if type(state) is dict else vars(module)


class EditFilter:
    """A filter for the edits that can be sent. It may keep just part of a list or a state dict."""

    def __init__(self, pickler: StatePickler, snapshot: Snapshot) -> None:
        self._pickler = pickler
        self._snapshot = snapshot
        self.has_shards = False
        self.left_out: list[str] = []  # the names of what can't be sent, each with the reason

    def sendable(self, edit: Edit) -> Edit | None:
        """Return the edit, the part of it that can be sent, or `None`."""
        failure = self._failure((edit.accessor, edit.value))
        if failure is None:
            return edit
        obstacle, _ = failure
        if obstacle is Obstacle.UNPICKLABLE:
            if edit.accessor is Special.MEMBERS and parts.kind_of(edit.target) is Kind.PLAIN:
                kept = [each for each in edit.value if self._can_send(edit, edit.accessor, each)]
                return edit._replace(value=kept)
            if edit.accessor is Special.STATE and type(edit.value) is dict:
                return edit._replace(value=self._sendable_state(edit))
        self._note(edit.target, edit.accessor, failure)
        return None

    def _sendable_state(self, edit: Edit) -> dict[str, Any]:
        state = dict(edit.value)
        for name, value in state.items():
            if not self._can_send(edit, name, value):
                state[name] = Special.ABSENT
        return state

    def _can_send(self, edit: Edit, accessor: Any, value: Any) -> bool:
        failure = None if reducers.is_atom(value) else self._failure(value)
        if failure:
            self._note(edit.target, accessor, failure)
        return failure is None

    def _failure(self, value: Any) -> tuple[Obstacle, str] | None:
        probe = self._pickler.probe(StatePickler)
        try:
            probe.dump(value)
            check_loading(probe)
        except _Blocked as blocked:
            return blocked.obstacle, ""
        except Exception as error:
            return Obstacle.UNPICKLABLE, str(error)
        return None

    def _note(self, target: Any, accessor: Any, failure: tuple[Obstacle, str]) -> None:
        obstacle, reason = failure
        if obstacle is Obstacle.SHARD:
            self.has_shards = True
        elif obstacle is Obstacle.UNPICKLABLE:
            self.left_out.append(f"{_name_of(target, accessor, self._snapshot)} ({reason})")


_known_to_load: set[type] = set()


def check_loading(pickler: StatePickler) -> None:
    """Raise if a dumped object wouldn't unpickle. Each class is tried once."""
    untested = {cls for cls in pickler.classes - _known_to_load if _may_fail_to_load(cls)}
    if not untested:
        return
    for obj in cpython.pickled_objects(pickler).values():
        if type(obj) in untested:
            untested.remove(type(obj))
            probe = pickler.probe(StatePickler)
            probe.dump(obj)
            payloads.unpack(payloads.pack(probe), find=probe.keys.met.__getitem__)
            _known_to_load.add(type(obj))


def _may_fail_to_load(cls: type) -> bool:
    """Return whether this is a user's class with custom pickling, which may be untested."""
    traits = parts.traits_of(cls)
    has_custom_pickling = traits.kind is Kind.CUSTOM_PICKLE or traits.has_custom_reduce
    is_torch_class = issubclass(cls, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)
    return has_custom_pickling and not is_torch_class and scripts.is_users(cls.__module__)


def _name_of(target: Any, accessor: Any, snapshot: Snapshot, depth: int = 3) -> str:
    """Return the name of an object's part, as near as possible to how the user would write it."""
    if type(accessor) is parts.Variable and accessor.scope is not parts.Scope.HOOKS:
        return f"the variable {accessor.name}"
    owner = type(target).__name__
    if parts.kind_of(target) in object_numbers.DEFINITIONS:
        owner = target.__name__
    elif type(target).__module__ in ("builtins", "collections") and depth:
        # An instance gives a better name than the dict of its state.
        holders = sorted(snapshot.holders(target), key=lambda each: type(each[0]) is dict)
        for holder, holders_step in holders[:1]:
            owner = _name_of(holder, holders_step, snapshot, depth - 1)
    if type(accessor) is str:
        return f"{owner}.{accessor}"
    if type(accessor) is tuple and reducers.is_atom(accessor[0]):
        return f"{owner}[{accessor[0]!r}]"
    if accessor is Special.MEMORY or accessor is Special.DATA:
        return "the values of a tensor or an array"
    if type(accessor) is parts.Variable:
        return f"a hook of a {owner}"
    if accessor is Special.MEMBERS or type(accessor) is tuple:
        return f"{owner}[...]"
    return owner
