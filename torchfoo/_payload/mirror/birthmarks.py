"""In the caller: which objects a module's import has made, and small marks of what they held.

A rank takes the caller's values whether or not they have changed, so nothing here is compared in
depth. The marks serve three ends:

- An object that the import made has a twin in each rank, at the same path, to be updated in place.
- What an import worked out from the rank stays the rank's own, unless the caller has changed it.
- Large data that a call doesn't reach is sent only if it shows a change.

Marks keep nothing alive but numbers and short texts. No mapped file and no GPU tensor is read.
So a new object may get the id of one that has been freed, and pass for it. Its contents are then
written into the other's twin, which is why an identity includes all that can't be written.
"""

import hashlib
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._payload.mirror import outline
from torchfoo._payload.mirror.outline import Node, Path, Role, Walker
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.memory import MappedFiles, Mapping
from torchfoo._payload.state.parts import Kind, Mark, Members
from torchfoo._payload.state.snapshot import storage_of
from torchfoo._system.private import pytorch

SMALL = 1 << 16  # bytes
_SAMPLES = 4096  # from larger data
_LONGEST_TEXT = 1000
_FIRST_FEW = 100  # objects of a module, in which other modules' imports are watched


class Birthmark(NamedTuple):
    """Of one object, or of the module itself."""

    path: Path
    identity: object
    marks: dict[Any, object]  # of its parts, by step
    glance: object


def mark_of(value: Any) -> object:
    """Equal marks show the same object, or an equal number, text or tuple."""
    cls = type(value)
    if cls is str or cls is bytes:
        return cls, (value if len(value) <= _LONGEST_TEXT else hash(value))
    if is_atom(value):
        return cls, value
    if cls is Members or (cls is tuple and len(value) <= outline.MOST_MEMBERS):
        return tuple(map(mark_of, value))
    return identity_of(value)


def identity_of(obj: Any) -> tuple[object, ...]:
    """A weak reference would be surer, but `swap_tensors` and numpy's `resize` refuse those."""
    return id(obj), id(type(obj)), _fixed_at_birth(obj)


def _fixed_at_birth(obj: Any) -> object:
    """What a rank can't change in its twin of the object."""
    cls = type(obj)
    if cls is FunctionType:
        return id(obj.__code__)
    if issubclass(cls, numpy.ndarray):
        view = parts.plain_view(obj)
        address, is_read_only = view.__array_interface__["data"]  # the twin may view another array
        return view.shape, view.strides, view.dtype, address, is_read_only
    if issubclass(cls, deque):
        return vars(deque)["maxlen"].__get__(obj)
    return None


def has_class_of(mark: object, value: Any) -> bool:
    return type(mark) is tuple and mark[1:2] == (id(type(value)),)


def glance_at(node: Node, maps: MappedFiles) -> object:
    """A quick sign of a change in what isn't entered. Small data is read whole."""
    if node.role is Role.LARGE:
        first = itertools.islice(outline.members_of(node.obj), outline.MOST_MEMBERS)
        return size_of(node), hash(tuple(map(mark_of, first)))
    if node.role is not Role.DATA:
        return None
    if parts.kind_of(node.obj) is Kind.ARRAY:
        return memory.outline(node.obj), _sample(node.obj, maps)
    with pytorch.without_modes():
        plain: Any = super(torch.Tensor, node.obj)
        storage = storage_of(node.obj)
        is_readable = storage is not None and plain.is_cpu
        sample = None
        if is_readable:
            sample = _sample(storage, maps)
        has_grad = plain.is_leaf and plain.grad is not None
        return (
            plain.dtype,
            plain.device,
            plain.requires_grad,
            has_grad,
            pytorch.version(plain),
            sample,
        )


def _sample(data: Any, maps: MappedFiles) -> bytes | None:
    if maps.of(data) is not Mapping.NONE:
        return None
    is_storage = isinstance(data, torch.UntypedStorage)
    if is_storage:
        array = memory.bytes_of(data)
    else:
        array = parts.plain_view(data)
    if array.nbytes > SMALL:
        stride = array.size // _SAMPLES | 1  # odd, so as to meet each byte of a number
        array = array.flat[::stride]
    return hashlib.sha1(memory.bytes_of(array), usedforsecurity=False).digest()


def size_of(node: Node) -> int:
    """Of data, in bytes. For a large container, a guess."""
    kind = parts.kind_of(node.obj)
    if kind is Kind.ARRAY:
        return parts.plain_view(node.obj).nbytes
    if kind is Kind.TENSOR:
        storage = storage_of(node.obj)
        if storage is None:
            return SMALL
        return storage.nbytes()
    if node.role is Role.LARGE:
        length = parts.traits_of(type(node.obj)).base.__len__(node.obj)
        return length * SMALL // outline.MOST_MEMBERS
    return 0


class Birthmarks:
    """Of all modules."""

    def __init__(self) -> None:
        self._by_id: dict[int, Birthmark] = {}
        self._by_module: dict[str, dict[int, Birthmark]] = {}  # the module's own comes first
        self.version = 0

    def of(self, obj: object) -> Birthmark | None:
        found = self._by_id.get(id(obj))
        if found and found.identity == identity_of(obj):
            return found
        return None

    def take(self, module: ModuleType, foreign: set[str]) -> list[Node]:
        """As its import ends. The `foreign` globals are libraries' objects."""
        name = module.__name__
        self.forget(name)
        walker = Walker(self._is_in_its_place, is_imported=lambda obj: True)
        reading = outline.read(module)
        own = {id(module): Birthmark((name,), identity_of(module), _marks_of(reading), None)}
        maps = MappedFiles()
        for root in reading.keys() & foreign:
            del reading[root]
        for root, value in reading.items():
            walker.walk((name, root), value)
        nodes = list(walker.nodes.values())
        for node in sorted(nodes, key=lambda node: len(node.path)):
            marks = _marks_of(node.parts)
            own[id(node.obj)] = Birthmark(
                node.path, identity_of(node.obj), marks, glance_at(node, maps)
            )
        self._by_module[name] = own
        self._by_id.update(own)
        self.version += 1
        return nodes

    def _is_in_its_place(self, obj: object) -> bool:
        found = self.of(obj)
        return found is not None and len(found.path) > 1 and outline.follow(found.path) is obj

    def forget(self, module: str) -> None:
        for key, birthmark in self._by_module.pop(module, {}).items():
            if self._by_id.get(key) is birthmark:
                del self._by_id[key]
        self.version += 1

    def changes_near_the_top(self, module: str) -> Iterator[tuple[Birthmark, Any, Any]]:
        """Parts of its first few objects that differ from their marks, with step and value."""
        birthmarks = list(itertools.islice(self._by_module.get(module, {}).values(), _FIRST_FEW))
        for birthmark in birthmarks:
            if birthmark.path[1:]:
                obj = outline.follow(birthmark.path)
            else:
                obj = sys.modules.get(module)
            is_entered = birthmark.glance is None and parts.kind_of(obj) in _WITH_SETTINGS
            if not is_entered or identity_of(obj) != birthmark.identity:
                continue
            if parts.traits_of(type(obj)).base and not outline.is_small_and_plain(obj):
                continue
            for step, value in outline.read(obj).items():
                if birthmark.marks.get(step, Mark.ABSENT) != mark_of(value):
                    yield birthmark, step, value


_WITH_SETTINGS = (Kind.MODULE, Kind.CLASS, Kind.PLAIN)


def _marks_of(reading: dict[Any, Any]) -> dict[Any, object]:
    return {step: mark_of(value) for step, value in reading.items()}
