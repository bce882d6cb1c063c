"""This module lists the objects in the user's modules, in the caller.

Each mutable object that a module's globals lead to is a node. Its fingerprints show whether it has
changed since the last call, and whether a rank's import has produced the same value.
"""

import dataclasses
import functools
import itertools
import logging
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from torchfoo._payload.mirror import inspection
from torchfoo._payload.mirror.inspection import Global, Path, Role
from torchfoo._payload.pickling import reducers, scripts
from torchfoo._payload.pickling.pickler import can_pickle
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.memory import MappedFiles
from torchfoo._payload.state.parts import MAX_MEMBERS, Kind
from torchfoo._payload.state.snapshot import storage_of
from torchfoo._payload.state.watch import Watch
from torchfoo._system.private import cpython

_SMALL = 1 << 16  # bytes
_OBJECT_SIZE = 64  # bytes that each object counts for
_MAX_OBJECTS = 20_000  # under one global. Those beyond are compared by their holders' digests.
_CONSTANT = Kind.FIXED, Kind.FUNCTION, Kind.CLASS, Kind.MODULE
_numbers = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A node tracks one object, and what the ranks' copy of it holds."""

    obj: Any
    role: Role
    path: Path = ()  # where the graph has first found it
    holder: "tuple[Node, Any] | None" = None  # the object and the accessor that it was found at
    number: int = dataclasses.field(default_factory=_numbers.__next__)
    signature: object = None
    parts: dict[Any, Any] = dataclasses.field(default_factory=dict)
    fingerprints: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The accessors whose values hold objects that have no node, or definitions of a script.
    untracked: frozenset[Any] = frozenset()
    from_script: frozenset[Any] = frozenset()
    # `module_sync.py` maintains the remaining fields.
    is_compared: bool = False
    is_in_ranks: bool = False
    # The ranks' copy has these fingerprints, or `RANK_VALUE`, by accessor.
    sent: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # These are the fingerprints of the parts that differ by rank.
    per_rank: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def root(self) -> Global:
        """Return the global that leads to the object."""
        return self.path[0], self.path[1]


@dataclasses.dataclass(eq=False)
class Group:
    """A group has the objects that one global leads to."""

    module: Node
    name: str
    nodes: list[Node] = dataclasses.field(default_factory=list)
    others: list[Any] = dataclasses.field(default_factory=list)  # tracked elsewhere, or not at all
    digested: list[Any] = dataclasses.field(default_factory=list)  # definitions, within digests
    is_large: bool = False
    has_digests: bool = False  # of values that can change unseen by a `Watch`
    version: int = -1  # the graph's, when its fingerprints were made
    watch: Watch | None = None


class ModuleGraph:
    """The graph serves one set of ranks. An object keeps its node for as long as it is tracked."""

    def __init__(self) -> None:
        self.modules: dict[str, Node] = {}
        self.nodes: dict[int, Node] = {}  # by id
        self.groups: dict[Global, Group] = {}
        self.dropped: list[int] = []  # the numbers that no longer stand for an object
        self.version = 0  # it changes whenever fingerprints that hold numbers may be out of date
        self.change_count = 0  # it grows whenever an object or a fingerprint changes
        self._specs: dict[str, Any] = {}
        self._open_caches: set[Global] = set()
        self._watch: Watch | None = None
        self._with_digests: list[Group] = []  # the small ones

    def refresh(self, specs: dict[str, Any]) -> list[Group]:
        """Bring the small groups up to date, and return those whose fingerprints may have changed.

        `specs` has the `__spec__` of each module, by name.
        """
        if specs is self._specs and self._watch and self._watch.is_unchanged():
            return self._fingerprint(self._with_digests)
        return self._walk(specs)

    def refresh_reached(self, names: Iterable[Global]) -> list[Group]:
        """Bring the large groups among these up to date, including their `lru_cache` results."""
        groups = [self.groups[name] for name in names]
        if not groups:
            return []
        caches = {
            node.root
            for group in groups
            if (group.module.path[0], group.name) not in self._open_caches
            for node in group.nodes
            if type(node.obj) is reducers.LRU_CACHE
        }
        self._open_caches |= caches
        large = [group for group in groups if group.is_large]
        if caches or not all(group.watch and group.watch.is_unchanged() for group in large):
            for group in large:
                group.is_large = False
            return self._walk(self._specs)
        return self._fingerprint([g for g in large if g.has_digests or g.version != self.version])

    def _walk(self, specs: dict[str, Any]) -> list[Group]:
        old_nodes, old_modules, old_groups = self.nodes, self.modules, self.groups
        self.nodes, self.modules, self.groups = {}, {}, {}
        walker = _Walker(self.nodes, old_nodes)
        for name, spec in specs.items():
            module = old_modules.get(name)
            if module is None or spec is not self._specs[name]:  # a reload makes a new spec
                module = Node(sys.modules[name], Role.BY_PART, (name,))
            self.modules[name] = module
            before, module.parts = module.parts, inspection.read(module.obj, Role.BY_PART)
            for accessor in {**module.parts, **module.sent}:
                group = self.groups[name, accessor] = Group(module, accessor)
                walker.walk(group, opens_caches=(name, accessor) in self._open_caches)
                old = old_groups.get((name, accessor))
                if old and old.is_large and before.get(accessor) is module.parts.get(accessor):
                    group.is_large = group.has_digests = True
                    group.digested = old.digested
        self.dropped += [n.number for key, n in old_nodes.items() if self.nodes.get(key) is not n]
        self._specs = specs
        self.version += 1
        self.change_count += 1
        refreshed = self._fingerprint(
            [group for group in self.groups.values() if not group.is_large]
        )
        small = [group for group in self.groups.values() if not group.is_large]
        for group in self.groups.values():
            group.watch = _watch_of(group.nodes) if group.is_large else None
        self._watch = _watch_of([*self.modules.values(), *(n for g in small for n in g.nodes)])
        self._with_digests = [group for group in small if group.has_digests]
        return refreshed

    def _fingerprint(self, groups: list[Group]) -> list[Group]:
        """Fingerprint these groups and any that depend on them, and return them all."""
        if not groups:
            return []
        fingerprinter = _Fingerprinter(self.nodes)
        renumbered = [
            n for group in groups for n in group.nodes if not fingerprinter.keeps_signature(n)
        ]
        for node in renumbered:  # the ranks' copies can't be edited, so they are replaced
            self.dropped.append(node.number)
            node.number = next(_numbers)
            node.is_in_ranks, node.sent, node.per_rank = False, {}, {}
        if renumbered:
            self.version += 1
            groups = list({*groups, *(g for g in self.groups.values() if not g.is_large)})
        for group in groups:
            before = _fingerprints_in(group)
            fingerprinter.fingerprint(group)
            self.change_count += bool(renumbered) or before != _fingerprints_in(group)
            group.version = self.version
        return groups


def _fingerprints_in(group: Group) -> list[Any]:
    return [group.module.fingerprints.get(group.name), *(n.fingerprints for n in group.nodes)]


def _watch_of(nodes: list[Node]) -> Watch:
    by_part = [node.obj for node in nodes if node.role is Role.BY_PART]
    caches = [obj for obj in by_part if type(obj) is reducers.LRU_CACHE]
    others = [obj for obj in by_part if type(obj) is not reducers.LRU_CACHE]
    return Watch([*others, *map(cpython.table_of_cache, caches)])


class _Fingerprinter:
    """This makes the signatures and the fingerprints of nodes, for one call."""

    def __init__(self, nodes: dict[int, Node]) -> None:
        self._nodes = nodes
        self._files = MappedFiles()
        self._replaced: dict[Node, Digest] = {}
        self._constants: dict[int, Digest] = {}  # by id

    def keeps_signature(self, node: Node) -> bool:
        """Update the node's signature, and return whether the ranks' copy still fits it."""
        before = node.signature
        if node.role is Role.REPLACED:
            self._replaced[node] = Digest(node.obj, self._files)
            node.signature = self._replaced[node].value
        else:
            node.signature = inspection.signature_of(node.obj, node.role, self._files)
        return before == node.signature or (before is None and not node.is_in_ranks)

    def fingerprint(self, group: Group) -> None:
        """Make the fingerprints of the global itself, and of all objects under it."""
        digests = [self._replaced[node] for node in group.nodes if node in self._replaced]
        module = group.module
        module.fingerprints.pop(group.name, None)
        module.untracked -= {group.name}
        module.from_script -= {group.name}
        if group.name in module.parts:
            digests += self._fingerprint_part(module, group.name, module.parts[group.name])
        for node in group.nodes:
            if node.role is not Role.BY_PART:
                node.parts = inspection.read(node.obj, node.role)
            node.fingerprints, node.untracked, node.from_script = {}, frozenset(), frozenset()
            for accessor, value in node.parts.items():
                digests += self._fingerprint_part(node, accessor, value)
        group.digested = [each for digest in digests for each in digest.definitions]
        group.has_digests = any(digest.mutables for digest in digests)
        size = sum(digest.size for digest in digests) + _OBJECT_SIZE * len(group.nodes)
        group.is_large = size > _SMALL

    def _fingerprint_part(self, node: Node, accessor: Any, value: Any) -> list[Digest]:
        digests: list[Digest] = []
        node.fingerprints[accessor] = self._fingerprint_of(value, digests)
        for digest in digests:
            # A large container's members are read into a list, which doesn't count.
            if (
                digest.mutables > (accessor is parts.Special.MEMBERS)
                and accessor is not parts.Special.MEMORY
            ):
                node.untracked |= {accessor}
            if any(map(is_from_script, digest.definitions)):
                node.from_script |= {accessor}
        return digests

    def _fingerprint_of(self, value: Any, digests: list[Digest]) -> Any:
        fingerprint = inspection.fingerprint_of_atom(value)
        if fingerprint:
            return fingerprint
        if id(value) in self._nodes:
            return self._nodes[id(value)].number
        items = parts.items_of(value)
        if items is not None:
            return type(value).__name__, *(self._fingerprint_of(each, digests) for each in items)
        digest = self._constants.get(id(value)) or Digest(value, self._files)
        if parts.kind_of(value) in _CONSTANT or issubclass(type(value), logging.Logger):
            digest.mutables = 0
            self._constants[id(value)] = digest
        digests.append(digest)
        return digest.value


def is_from_script(definition: Any) -> bool:
    """Return whether this is a function or a class of a script, rather than a module."""
    return not issubclass(type(definition), ModuleType) and scripts.is_from_script(definition)


class _Walker:
    """This fills `nodes`, visiting each object once. It reuses the `old` nodes where it can."""

    def __init__(self, nodes: dict[int, Node], old: dict[int, Node]) -> None:
        self._nodes = nodes
        self._old = old
        self._is_users = functools.cache(scripts.is_users)

    def walk(self, group: Group, opens_caches: bool) -> None:
        """Find the objects under one global. Breadth first, each gets its shortest path."""
        module, name = group.module, group.name
        pending = deque([((*module.path, name), module.parts.get(name), (module, name))])
        while pending:
            path, obj, holder = pending.popleft()
            if is_atom(obj):
                continue
            items = parts.items_of(obj)
            if items is not None:
                pending += [((*path, at), each, holder) for at, each in enumerate(items)]
                continue
            has_room = len(group.nodes) < _MAX_OBJECTS and id(obj) not in self._nodes
            role = self._role_of(obj) if has_room else None
            if role is None:
                group.others.append(obj)
                continue
            node = self._old.get(id(obj))
            if node is None or node.role is not role:
                node = Node(obj, role)
            node.path, node.holder = path, holder
            self._nodes[id(obj)] = node
            group.nodes.append(node)
            if role is Role.BY_PART:
                node.parts = inspection.read(obj, role)
                if opens_caches and type(obj) is reducers.LRU_CACHE:
                    node.parts |= {call: call.result(obj) for call in inspection.cached_calls(obj)}
                    if any(
                        accessor not in node.sent for accessor in node.parts
                    ):  # compare it again
                        node.is_compared = node.is_in_ranks = False
                pending += [((*path, at), each, (node, at)) for at, each in node.parts.items()]

    def _role_of(self, obj: Any) -> Role | None:
        """Return the object's role, or `None` if it can't change or pickle finds it by name."""
        cls = type(obj)
        traits = parts.traits_of(cls)
        if traits.kind in (Kind.FUNCTION, Kind.CLASS) or cls is reducers.LRU_CACHE:
            is_imported = self._is_users(obj.__module__) and not scripts.is_from_script(obj)
            return Role.BY_PART if is_imported or _is_in_user_module(obj) else None
        is_constant = traits.kind in (Kind.MODULE, Kind.IMMUTABLE) or cls is CodeType
        if is_constant or is_atom(obj) or issubclass(cls, logging.Logger):
            return None
        if issubclass(cls, Enum):
            return Role.BY_PART if scripts.is_user_module(cls.__module__) else None
        old = self._old.get(id(obj))
        if old and old.role in (Role.PER_PROCESS, Role.REPLACED):
            return old.role
        if traits.kind is Kind.FILE or reducers.is_per_process(cls):
            return None if cls is BuiltinFunctionType else Role.PER_PROCESS
        if issubclass(cls, logging.Handler) or (old is None and _libraries.hold(obj)):
            return Role.PER_PROCESS
        if traits.kind in (Kind.TENSOR, Kind.ARRAY):
            return _role_of_data(obj)
        is_users = self._is_users(parts.class_dict(cls).get("__module__"))
        # A library's object that can't be pickled, like a TensorBoard writer, is left alone.
        is_from_library = not (is_users or cls is traits.base or issubclass(cls, _ALWAYS_BY_PART))
        if (is_from_library or traits.has_state_in_c) and old is None and not can_pickle(obj):
            return Role.PER_PROCESS
        if traits.has_state_in_c or (traits.has_custom_reduce and not is_users):
            return None if traits.kind is Kind.FIXED else Role.REPLACED
        if traits.is_hashed_by_value and not (is_users or traits.namespace):  # like a UUID
            return None
        return Role.BY_MEMBERS if _is_large(obj, traits.base) else Role.BY_PART


_ALWAYS_BY_PART = torch.nn.Module, torch.optim.Optimizer, SimpleNamespace, Namespace, defaultdict


def _is_in_user_module(obj: Any) -> bool:
    return type(obj) is FunctionType and scripts.is_user_module(obj.__globals__.get("__name__", ""))


def _role_of_data(obj: Any) -> Role:
    if issubclass(type(obj), torch.Tensor):
        is_plain = storage_of(obj) is not None and not reducers.data_of(obj).is_meta
        return Role.DATA if is_plain else Role.REPLACED
    if parts.holds_objects(obj):
        return Role.BY_MEMBERS
    if issubclass(type(obj), bytearray):  # it can't grow while a view of it is held
        return Role.REPLACED
    view = parts.plain_view(obj)
    return Role.DATA if view.flags.writeable and not view.dtype.hasobject else Role.REPLACED


def _is_large(container: Any, base: Any) -> bool:
    """Return whether a container has many members, or keys that aren't numbers or strings."""
    if base is None:
        return False
    if base.__len__(container) > MAX_MEMBERS:
        return True
    keys = dict.keys(container) if issubclass(base, dict) else container if base is set else ()
    return not all(map(is_atom, keys))


class _LibraryGlobals:
    """This tells which objects are globals of installed modules, like `sys.path`."""

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, Any]] = {}  # by the id of a value in them
        self._seen: set[str] = set()

    def hold(self, obj: object) -> bool:
        """Return whether an installed module has the object as a global."""
        if len(self._seen) != len(sys.modules):
            for name in sys.modules.keys() - self._seen - {"builtins"}:  # it has a notebook's `_`
                if scripts.origin(name) == "installed" or name in sys.builtin_module_names:
                    namespace = parts.attributes_of(sys.modules.get(name))
                    ids = map(id, list(namespace.values()))
                    self._namespaces.update(dict.fromkeys(ids, namespace))
            self._seen = set(sys.modules)
        return any(each is obj for each in list(self._namespaces.get(id(obj), {}).values()))


_libraries = _LibraryGlobals()
