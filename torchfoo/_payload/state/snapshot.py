"""This module takes shallow snapshots of many objects, and finds what has changed since."""

import bisect
import functools
import itertools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._payload.pickling import reducers, scripts, views
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import fingerprints, memory, parts
from torchfoo._payload.state.fingerprints import Fingerprint
from torchfoo._payload.state.memory import Baseline, SentBytes
from torchfoo._payload.state.parts import Kind, Members, Special
from torchfoo._system.private import cpython, pytorch
from torchfoo._train.containers import is_dtensor, is_wrapper_subclass

_BATCH_SIZE = 1024
_MAPPINGS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, set, deque)
_flatten = itertools.chain.from_iterable


class Edit(NamedTuple):
    """An edit sets the part `accessor` of the object `target` to `value`."""

    target: Any
    accessor: Any
    value: Any
    before: Any = None  # the snapshot's value. Only a container's old length is sent.


class Handle:
    """A reference to a tensor or a storage that can follow it to another device. See moves.py."""

    has_moved = False

    def __init__(self, obj: Any, may_be_weak: bool) -> None:
        self._may_be_weak = may_be_weak
        self.predecessors: list[weakref.ref[Any]] = []
        self._point_at(obj)

    def hand_over(self, successor: Any) -> None:
        """Point at `successor`, but remember the old object, which others may still hold."""
        if self.get() is not None:
            self.predecessors.append(weakref.ref(self.get()))
        self._point_at(successor)
        self.has_moved = True

    def stands_for(self, obj: object) -> bool:
        """Return whether this handle refers to the object, or did before."""
        return self.get() is obj or any(each() is obj for each in self.predecessors)

    def _point_at(self, obj: Any) -> None:
        with pytorch.without_modes():
            self.device: torch.device = obj.device
        # Sharding moves each parameter to the GPU, and relies on the original being freed.
        may_fill_a_gpu = self.device.type != "cpu" or isinstance(obj, torch.nn.Parameter)
        self._strong = None if self._may_be_weak and may_fill_a_gpu else obj
        self._weak: weakref.ref[Any] | None = weakref.ref(obj) if self._strong is None else None

    def get(self) -> Any:
        """Return the object, or `None` if it has been freed."""
        return self._weak() if self._weak else self._strong

    def hold_strongly(self) -> None:
        """Replace the weak reference to the object with a strong one."""
        self._strong = self.get()
        self._weak = None


class Layout(NamedTuple):
    """A layout describes a tensor's data. The bytes of a known storage are compared separately."""

    storage: object  # the storage's `Handle`, or a unique object if the storage isn't known
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dtype: torch.dtype | None = None


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the tensor's storage, or `None` unless the tensor is a plain view of one."""
    plain: Any = super(torch.Tensor, tensor)
    with pytorch.without_modes():
        is_special = plain.layout != torch.strided or plain.is_nested or plain.is_quantized
        return None if is_special or is_wrapper_subclass(tensor) else plain.untyped_storage()


def layout_of(tensor: torch.Tensor, storage: object) -> Layout:
    """Return the tensor's layout, with `storage` standing for its storage."""
    plain: Any = super(torch.Tensor, tensor)
    with pytorch.without_modes():
        shape = tuple(plain.shape)
        return Layout(storage, plain.storage_offset(), shape, plain.stride(), plain.dtype)


def is_same(before: Any, now: Any) -> bool:
    """Return whether a part is unchanged, without running a user's `__eq__`."""
    if before is now:
        return True
    kind = type(before)
    if kind is Handle and type(now) is not Handle:
        return now is not None and before.get() is now
    if kind is not type(now):
        return False
    if kind is Members:
        return len(before) == len(now) and starts_with(now, before)
    return (is_atom(before) or kind is Fingerprint or kind is Layout) and before == now


def starts_with(members: list[Any], first: list[Any]) -> bool:
    """Return whether `members` starts with the members of `first`."""
    if len(members) < len(first):
        return False
    are_identical = cpython.addresses(members).startswith(cpython.addresses(first))
    return are_identical or all(map(is_same, first, members))


def as_sent(edit: Edit) -> Edit:
    """Return the edit as it is sent. If a list has only grown, just the new members are sent."""
    target, accessor, value, before = edit
    if accessor is not Special.MEMBERS or type(before) is not Members:
        return Edit(target, accessor, value)
    if issubclass(type(target), list) and starts_with(value, before):
        return Edit(target, Special.APPENDED, value[len(before) :])
    return Edit(target, accessor, value, len(before))


def changed_accessors(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    """Return the accessors that differ between two results of `parts.read` for one object."""
    accessors = [accessor for accessor in before if accessor not in now]
    for accessor, value in now.items():
        if accessor not in before or not is_same(before[accessor], value):
            accessors.append(accessor)
    # Setting the items one by one leaves the old ones in their order, and the new ones last.
    kept = [accessor[0] for accessor in before if type(accessor) is tuple and accessor in now]
    if not all(map(is_same, kept, keys_in(now))):
        accessors.append(Special.ORDER)
    return accessors


def keys_in(part_values: dict[Any, Any]) -> list[Any]:
    """Return the dict keys in a result of `parts.read`, in order."""
    return [accessor[0] for accessor in part_values if type(accessor) is tuple]


def value_to_send(obj: Any, accessor: Any, part_values: dict[Any, Any]) -> Any:
    """Return the value to write in order to reproduce a part, given `parts.read(obj)`."""
    if accessor is Special.ORDER:
        return keys_in(part_values)
    if accessor is Special.DATA:
        return WholeData(obj) if is_dtensor(obj) else reducers.data_of(obj)
    if accessor is Special.STATE:
        return parts.reduce(obj)[2]
    if accessor is Special.REBUILT:
        return reducers.Copy(obj)
    if accessor is Special.POSITION:
        return reducers.position_in(obj)
    value = part_values.get(accessor, Special.ABSENT)
    return list(value) if type(value) is Members else value


class WholeData:
    """A placeholder in an edit for a sharded tensor's data, once gathered from all ranks."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _Batch:
    """Simple objects of one class, which are read and compared together in C loops, for speed."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self._class = type(objects[0])
        self._is_instance = self._class not in (*_MAPPINGS, *_SEQUENCES)
        self._sizes, self._keys, self._values = self._read()

    def _read(self) -> tuple[list[int], list[Any], list[Any]]:
        """Return the objects' sizes, and flattened keys and values. A sequence has no keys."""
        contents: Any = list(map(vars, self.objects)) if self._is_instance else self.objects
        sizes = list(map(len, contents))
        if self._class in _SEQUENCES:
            return sizes, [], list(_flatten(contents))
        keys = list(_flatten(contents))
        values_of: Any = OrderedDict.values if self._class is OrderedDict else dict.values
        return sizes, keys, list(_flatten(map(values_of, contents)))

    def holds_any(self, ids: Any) -> bool:
        """Return whether any of the objects held a value with one of these ids."""
        return not ids.isdisjoint(map(id, self._values))

    def is_unchanged(self) -> bool:
        """Return whether every object still refers to the same objects."""
        if self._is_instance and set(map(type, self.objects)) != {self._class}:
            return False
        sizes, keys, values = self._read()
        if sizes != self._sizes or cpython.addresses(keys) != cpython.addresses(self._keys):
            return False
        return cpython.addresses(values) == cpython.addresses(self._values)

    def parts_by_object(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """Yield each object with its parts as they were."""
        keys = iter(self._keys)
        values = iter(self._values)
        for obj, size in zip(self.objects, self._sizes, strict=True):
            contents: Any = list(itertools.islice(values, size))
            if self._class not in _SEQUENCES:
                contents = dict(zip(itertools.islice(keys, size), contents, strict=True))
            if self._is_instance:
                yield obj, parts.read_plain(self._class, contents, None)
            else:
                yield obj, parts.read_plain(self._class, {}, contents)


def _fits_a_batch(cls: type) -> bool:
    return any(cls is each for each in (*_MAPPINGS, *_SEQUENCES)) or is_bare_instance(cls)


def is_bare_instance(cls: type) -> bool:
    """Return whether the class's instances hold only a `__dict__`, with default pickling."""
    if issubclass(cls, torch.nn.Module | torch.optim.Optimizer):  # `unbatched` must list these
        return False
    traits = parts.traits_of(cls)
    is_bare = traits.kind is Kind.PLAIN and traits.namespace and not (traits.base or traits.slots)
    return bool(is_bare) and not any(map(_hides_attributes, parts.mro(cls)))


def _hides_attributes(cls: type) -> bool:
    """Return whether `vars` would run this class's code."""
    own = parts.class_dict(cls)
    return (
        type(own.get("__getattribute__")) is FunctionType or type(own.get("__dict__")) is property
    )


class Snapshot:
    """A snapshot holds objects' parts, as they were when added or last accepted.

    `known_ids` are the ids of the objects that the other side has too. With `weak`, the snapshot
    keeps no tensor alive that may use GPU memory.
    """

    def __init__(self, known_ids: Container[int], weak: bool = False) -> None:
        self._known_ids = known_ids
        self._weak = weak
        self._batches: dict[_Batch, None] = {}
        self._batch_of: dict[int, _Batch] | None = None  # by id, built on first use
        # These three are keyed by id, or by handle for tensors and storages.
        self._objects: dict[Any, Any] = {}
        self._parts_by_object: dict[Any, dict[Any, Any]] = {}
        self._baselines: dict[Any, Baseline] = {}
        self._handles: dict[int, Handle] = {}

    def handle_of(self, obj: object) -> Handle | None:
        """Return the handle of a tensor or a storage, or `None` if it has none."""
        handle = self._handles.get(id(obj))
        return handle if handle and handle.stands_for(obj) else None

    def _is_known(self, obj: object) -> bool:
        return id(obj) in self._known_ids or self.handle_of(obj) is not None

    def new_handle(self, obj: object) -> Handle:
        """Return the handle for a tensor or a storage about to be added, creating it if needed."""
        handle = self.handle_of(obj) or Handle(obj, self._weak)
        self._handles[id(obj)] = handle
        return handle

    def hand_over(self, handle: Handle, successor: Any) -> None:
        """Make the handle refer to `successor`."""
        handle.hand_over(successor)
        self._handles[id(successor)] = handle

    def add(self, by_class: dict[type, list[Any]], sent: SentBytes | None = None) -> None:
        """Record the objects' current parts. `sent` has their bytes as they were sent."""
        for cls, objects in by_class.items():
            if parts.traits_of(cls).kind in (Kind.TENSOR, Kind.STORAGE):
                for obj in objects:
                    self.new_handle(obj)
        for cls, objects in by_class.items():
            if _fits_a_batch(cls):
                self._add_batches(objects)
            else:
                for obj in objects:
                    self._add_one(obj, sent)

    def _add_batches(self, objects: list[Any]) -> None:
        self._batch_of = None
        for start in range(0, len(objects), _BATCH_SIZE):
            batch = _Batch(objects[start : start + _BATCH_SIZE])
            self._batches[batch] = None
            if self._handles and batch.holds_any(self._handles.keys()):
                self._unbatch(batch)

    def _unbatch(self, batch: _Batch) -> None:
        del self._batches[batch]
        for obj, part_values in batch.parts_by_object():
            self._objects[id(obj)] = obj
            self._parts_by_object[id(obj)] = self._with_handles(part_values)

    def _add_one(self, obj: Any, sent: SentBytes | None) -> None:
        key = self._key(obj)
        if type(key) is not Handle:
            self._objects[key] = obj
        self._parts_by_object[key] = self._read(obj)
        if parts.kind_of(obj) in (Kind.STORAGE, Kind.ARRAY) and not memory.is_shared(obj):
            self._baselines[key] = Baseline(obj, sent)

    def forget(self, entry: Any) -> None:
        """Drop an object or a handle from the snapshot."""
        key = entry if type(entry) is Handle else self._unbatched_key(entry)
        for table in (self._objects, self._parts_by_object, self._baselines):
            table.pop(key, None)
        if type(key) is Handle and self.handle_of(key.get()):
            del self._handles[id(key.get())]

    def _key(self, obj: object) -> Any:
        return self.handle_of(obj) or id(obj)

    def _unbatched_key(self, obj: object) -> Any:
        """Take the object out of its batch, if it is in one, and return its key."""
        key = self._key(obj)
        if key in self._parts_by_object:
            return key
        if self._batch_of is None:
            self._batch_of = {id(each): batch for batch in self._batches for each in batch.objects}
        batch = self._batch_of.get(key)
        if batch in self._batches:
            self._unbatch(batch)
        return key

    def _object(self, key: Any) -> Any:
        return key.get() if type(key) is Handle else self._objects[key]

    def _read(self, obj: Any) -> dict[Any, Any]:
        kind = parts.kind_of(obj)
        if kind is Kind.STORAGE:
            return {}
        if kind is Kind.CUSTOM_PICKLE:
            return self._read_pickled(obj)
        if kind is Kind.FILE:
            with suppress(OSError, ValueError):  # it is closed, or a pipe
                return {Special.POSITION: reducers.position_in(obj)}
            return {}
        part_values = self._with_handles(parts.read(obj))
        if kind is Kind.TENSOR:
            part_values[Special.DATA] = self._read_data(obj)
        return part_values

    def _read_pickled(self, obj: Any) -> dict[Any, Any]:
        attributes = parts.attributes_of(obj)  # first, as it gives a `StringIO` a dict to pickle
        try:
            _, arguments, state = parts.reduce(obj)
        except Exception:  # it can't be pickled, so its changes stay in this process
            return {}
        if parts.traits_of(type(obj)).base:  # a container's pickled state omits its items
            arguments = arguments, parts.read(obj)
        # A user's `__setstate__` may derive attributes that the state leaves out.
        may_derive = hasattr(type(obj), "__setstate__") and scripts.is_users(type(obj).__module__)
        derived = list(attributes.values()) if may_derive else []
        return {
            Special.REBUILT: fingerprints.of(arguments, self._is_known),
            Special.STATE: fingerprints.of_each([state, *derived], self._is_known),
        }

    def _read_data(self, tensor: torch.Tensor) -> object:
        if is_dtensor(tensor):
            return object()  # always count as changed, since other ranks' shards may be
        if is_wrapper_subclass(tensor):
            return None
        storage = storage_of(tensor)
        if storage is None:
            return fingerprints.of(reducers.data_of(tensor), lambda _: False)
        return layout_of(tensor, self.handle_of(storage) or object())

    def _with_handles(self, part_values: dict[Any, Any]) -> dict[Any, Any]:
        if not self._handles:
            return part_values
        for accessor, value in part_values.items():
            if type(value) is not Members:
                part_values[accessor] = self.handle_of(value) or value
            elif not self._handles.keys().isdisjoint(map(id, value)):
                part_values[accessor] = Members(self.handle_of(each) or each for each in value)
        return part_values

    def _keys_to_compare(self, only: Iterable[Any] | None) -> list[Any]:
        if only is not None:
            return [key for key in map(self._unbatched_key, only) if key in self._parts_by_object]
        for batch in [batch for batch in self._batches if not batch.is_unchanged()]:
            self._unbatch(batch)
        return list(self._parts_by_object)

    def edits(self, only: Iterable[Any] | None = None) -> list[Edit]:
        """Return the edits of all objects, or `only` of these, except for their bytes."""
        found = []
        for key in self._keys_to_compare(only):
            obj = self._object(key)
            if obj is None:
                continue
            before = self._parts_by_object[key]
            now = self._read(obj)
            if not now and parts.kind_of(obj) in (Kind.FILE, Kind.CUSTOM_PICKLE):
                # It has been closed.
                continue
            accessors = changed_accessors(before, now)
            if is_dtensor(obj):  # it may have taken a plain tensor's place, and lacks other parts
                accessors = [accessor for accessor in accessors if accessor in now]
            if Special.REBUILT in accessors:
                accessors = [Special.REBUILT]
            part_values = parts.read(obj) if accessors else {}
            for accessor in accessors:
                value = value_to_send(obj, accessor, part_values)
                found.append(Edit(obj, accessor, value, before.get(accessor, Special.ABSENT)))
        return found

    def memory_edits(self, only: Iterable[Any] | None = None) -> list[Edit]:
        """Return an edit for each storage or array whose bytes changed, among `only` if given."""
        keys = list(self._baselines) if only is None else list(map(self._key, only))
        objects = (self._object(key) for key in keys if key in self._baselines)
        changed = (obj for obj in objects if obj is not None and not self.has_same_bytes(obj))
        return [Edit(obj, Special.MEMORY, memory.value_to_send(obj)) for obj in changed]

    def ids_held_before(self, obj: Any) -> list[int]:
        """Return the ids of the objects that this one held when the snapshot of it was taken."""
        pending = list(self._parts_by_object.get(self._key(obj), {}).values())
        found: list[int] = []
        for value in pending:  # the list grows during the loop
            if type(value) in (Members, tuple, Layout):
                pending += value
            elif type(value) is Fingerprint:
                found += value.known_ids
            else:
                found.append(id(value.get() if type(value) is Handle else value))
        return found

    def storages_and_arrays(self) -> list[Any]:
        """Return the storages and arrays whose bytes are compared."""
        return [obj for obj in map(self._object, self._baselines) if obj is not None]

    def own_memory_test(self) -> Callable[[Any], bool]:
        """Return a test for arrays that share no memory with a known base array or a tensor.

        The test lists the storages' addresses once, so use it only until user code runs again.
        """

        @functools.cache
        def storage_bounds() -> tuple[list[int], list[int]]:
            storages = (s for s in self.storages_and_arrays() if type(s) is torch.UntypedStorage)
            found = [s for s in storages if memory.may_back_an_array(s) and s.nbytes()]
            starts = sorted(s.data_ptr() for s in found)
            return starts, sorted(s.data_ptr() + s.nbytes() for s in found)

        def has_own_memory(obj: Any) -> bool:
            if type(obj) is not numpy.ndarray:
                return type(obj) is bytearray
            if type(obj.base) is numpy.ndarray and self._is_known(obj.base):
                return False
            starts, ends = storage_bounds()
            if not (starts and obj.nbytes):
                return True
            start, end = views.span_of(obj)
            # None overlaps if all that start before the array's end also end by its start.
            return bisect.bisect_left(starts, end) == bisect.bisect_right(ends, start)

        return has_own_memory

    def has_same_bytes(self, obj: Any, of: Handle | None = None) -> bool:
        """Return whether the object's bytes match its own baseline, or that of the storage `of`."""
        baseline = self._baselines.get(of or self._key(obj))
        return baseline is not None and baseline.matches(obj)

    def size_before(self, storage: Handle) -> int | None:
        """Return the storage's recorded size in bytes, or `None`."""
        baseline = self._baselines.get(storage)
        return baseline.metadata[0] if baseline and baseline.metadata else None

    def ids_with_handles(self) -> Container[int]:
        """Return the ids of the tensors and storages that have handles."""
        return self._handles

    def layout_before(self, tensor: Handle) -> object:
        """Return the tensor's recorded layout, or `None`."""
        return self._parts_by_object.get(tensor, {}).get(Special.DATA)

    def unbatched(self) -> list[Any]:
        """Return the objects that are compared one by one, and not in a `_Batch`.

        They include all modules, optimizers and tensors, and any object that holds a tensor or has
        changed.
        """
        return [obj for obj in map(self._object, self._parts_by_object) if obj is not None]

    def holders(self, obj: object) -> list[tuple[Any, Any]]:
        """Return the objects that hold `obj`, each with the accessor. This is slow."""
        objects = [*self._objects.values(), *_flatten(batch.objects for batch in self._batches)]
        found = []
        for holder in objects:
            if parts.kind_of(holder) is Kind.CUSTOM_PICKLE:
                found += [
                    (holder, accessor) for accessor in self._pickled_accessors_to(obj, holder)
                ]
                continue
            for accessor, value in parts.read(holder).items():
                members = value if type(value) is Members else [value]
                if any(member is obj for member in members):
                    found.append((holder, accessor))
        return found

    def _pickled_accessors_to(self, obj: object, holder: Any) -> list[Any]:
        try:
            _, arguments, state = parts.reduce(holder)
        except Exception:
            return []
        for accessor, value in ((Special.REBUILT, arguments), (Special.STATE, state)):
            if fingerprints.leads_to(obj, value, self._is_known):
                return [accessor]
        return []

    def accept(self, edits: list[Edit], sent: SentBytes | None) -> None:
        """Record that both sides now agree on the edited parts. `sent` is from their payload."""
        accessors_by_key = defaultdict(list)
        for edit in edits:
            key = self._unbatched_key(edit.target)
            if edit.accessor is Special.MEMORY and key in self._baselines:
                self._baselines[key] = Baseline(edit.target, sent, edit.value)
            elif key in self._parts_by_object:
                accessors_by_key[key].append(
                    Special.MEMBERS if edit.accessor is Special.APPENDED else edit.accessor
                )
        for key, accessors in accessors_by_key.items():
            self._parts_by_object[key] = _merged(
                self._parts_by_object[key], self._read(self._object(key)), accessors
            )

    def mark_changed(self, obj: Any, accessors: Iterable[Any] | None = None) -> None:
        """Count these parts, or all of the object's parts, as changed, whatever they hold."""
        key = self._unbatched_key(obj)
        if key in self._baselines:
            self._baselines[key].forget()
        part_values = self._parts_by_object.get(key, {})
        for accessor in list(part_values) if accessors is None else accessors:
            if accessor is not Special.REBUILT or Special.STATE not in part_values:
                part_values[accessor] = object()


def _merged(before: dict[Any, Any], now: dict[Any, Any], accessors: list[Any]) -> dict[Any, Any]:
    """Return `before`, with the parts at `accessors` as they are `now`."""
    if Special.REBUILT in accessors:
        return now
    merged = dict(before)
    for accessor in accessors:
        if accessor in now:
            merged[accessor] = now[accessor]
        else:
            merged.pop(accessor, None)
    if Special.ORDER in accessors:
        for accessor in [accessor for accessor in now if accessor in merged]:
            merged[accessor] = merged.pop(accessor)
    return merged


def by_class(objects: Collection[Any]) -> dict[type, list[Any]]:
    """Group objects by class. There may be millions, so the loop runs in C."""
    groups: dict[type, list[Any]] = defaultdict(list)
    deque(map(list.append, map(groups.__getitem__, map(type, objects)), objects), maxlen=0)
    return groups
