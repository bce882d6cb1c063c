"""A rank finds its own copy of each of the caller's objects, compares it, and edits it."""

import copy
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from torchfoo._errors import debug
from torchfoo._payload.mirror import inspection
from torchfoo._payload.mirror.changes import (
    RANK_VALUE,
    Comparison,
    Key,
    Location,
    ModuleEdit,
    ObjectSummary,
)
from torchfoo._payload.mirror.inspection import DEVICE, CachedCall, Default, Global, Role
from torchfoo._payload.pickling.reducers import data_of
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.parts import Kind, Special


class Replicas:
    """This has the rank's copies of the objects in the caller's modules, by number."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._missing: dict[int, Exception] = {}  # the objects of modules that this host lacks
        self._rank_values: dict[Location, Any] = {}  # those that edits have replaced

    def find(self, key: Key) -> Any:
        """Return the object that the key names."""
        if isinstance(key, tuple):
            return inspection.follow(key)
        if key in self._missing:
            raise self._missing[key]
        return self.objects[key]

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop the objects that have left the caller's modules."""
        for number in numbers:
            self.objects.pop(number, None)

    def compare(
        self, summaries: dict[int, ObjectSummary], missing: dict[str, Exception]
    ) -> Comparison:
        """Find the copies of the new objects, and return how they differ from the caller's.

        `missing` has the modules that this process hasn't imported, each with the reason.
        """
        self.forget(number for number, each in summaries.items() if each.is_new)
        differing = _Matcher(summaries, self.objects).run(missing)
        unmatched = summaries.keys() - self.objects.keys()
        self._missing = {
            n: missing[summaries[n].module] for n in unmatched if summaries[n].module in missing
        }
        return Comparison(differing, unmatched - self._missing.keys(), {})

    def apply(self, edits: Iterable[ModuleEdit], device: torch.device) -> dict[Global, Exception]:
        """Make the edits, and return why those of some globals have failed."""
        failures = {}
        for edit in edits:
            try:
                owner = self.find(edit.number)
                location = edit.number, edit.accessor
                if edit.replaces_rank_value:
                    self._rank_values[location] = _copy_of_part(owner, edit.accessor)
                if edit.value is not RANK_VALUE:
                    _write(owner, edit.accessor, edit.value, device)
                elif location in self._rank_values:
                    _write(owner, edit.accessor, self._rank_values.pop(location), device)
            except Exception as error:
                debug("can't set a part of %s.%s", *edit.root, exc_info=True)
                failures[edit.root] = error
        return failures


def _copy_of_part(owner: Any, accessor: Any) -> Any:
    if type(accessor) is CachedCall:
        return accessor.result(owner)
    role = (
        Role.BY_MEMBERS
        if accessor is Special.MEMBERS
        else Role.DATA
        if accessor is Special.MEMORY
        else Role.BY_PART
    )
    value = inspection.read(owner, role).get(accessor, Special.ABSENT)
    return copy.deepcopy(value) if accessor is Special.MEMORY else value


def _write(owner: Any, accessor: Any, value: Any, device: torch.device) -> None:
    if type(accessor) is CachedCall:
        _replace_result(owner, accessor, value)
    elif type(accessor) is Default:
        before, after = (
            owner.__defaults__[: accessor.position],
            owner.__defaults__[accessor.position + 1 :],
        )
        owner.__defaults__ = *before, value, *after
    elif type(owner) is FunctionType and accessor == "__code__":
        owner.__code__ = value
    elif parts.kind_of(owner) is Kind.TENSOR and accessor == DEVICE:
        owner.data = data_of(owner).to(device if value == device.type else "cpu")
    elif parts.kind_of(owner) is Kind.TENSOR and accessor is Special.MEMORY:
        data_of(owner).copy_(value)
    elif accessor is Special.MEMORY:
        parts.plain_view(owner)[...] = value
    elif parts.kind_of(owner) is Kind.TENSOR and accessor == "grad" and value is not None:
        owner.grad = value.to(owner.device)
    else:
        parts.write(owner, accessor, value)


def _replace_result(cached: Any, call: CachedCall, value: Any) -> None:
    """Put a result in an `lru_cache`, which has no method for that.

    The cache is filled again while its function has code that only gives back a default value.
    """
    results = {each: each.result(cached) for each in inspection.cached_calls(cached)} | {
        call: value
    }
    func = cached.__wrapped__
    code, defaults = func.__code__, func.__kwdefaults__
    cached.cache_clear()
    try:
        func.__code__ = _give_result.__code__.replace(co_freevars=code.co_freevars)
        for each, result in results.items():
            func.__kwdefaults__ = {"_result": result}
            if result is not Special.ABSENT:
                each.result(cached)
    finally:
        func.__code__, func.__kwdefaults__ = code, defaults


def _give_result(*_: Any, _result: Any = None, **__: Any) -> Any:
    return _result


class _Matcher:
    """This pairs the caller's objects with this process's, from the modules downwards.

    Two objects are a pair if they are at the same location and have the same signature, unless one
    of them is in another pair already. The pairs are added to `objects`.
    """

    def __init__(self, summaries: dict[int, ObjectSummary], objects: dict[int, Any]) -> None:
        self._summaries = summaries
        self._objects = objects
        self._taken = set(map(id, objects.values()))
        self._memories: dict[tuple[str, int | None], int | None] = {}  # pairs, in both directions
        self._pending: deque[int] = deque()
        self._files = memory.MappedFiles()

    def run(self, missing: Collection[str]) -> dict[Location, tuple[bytes, ...]]:
        """Return the locations that differ."""
        for number, summary in self._summaries.items():
            if summary.name and summary.module not in missing and number not in self._objects:
                with suppress(LookupError):
                    self._pair(number, inspection.follow(summary.name))
        differing = {}
        while self._pending:
            number = self._pending.popleft()
            fingerprints = self._summaries[number].fingerprints
            own = self._read(number)
            for accessor in {**fingerprints, **own}:
                value = own.get(accessor, Special.ABSENT)
                if accessor not in fingerprints or not self._matches(fingerprints[accessor], value):
                    differing[number, accessor] = self._digests(value, accessor)
        return differing

    def _digests(self, value: Any, accessor: Any) -> tuple[bytes, ...]:
        items = parts.items_of(value)
        if items is not None:
            return tuple(Digest(each, self._files).value for each in items)
        # A large container's length shows too, though there is only one digest.
        return (Digest(value, self._files).value,) * (
            len(value) if accessor is Special.MEMBERS else 1
        )

    def _read(self, number: int) -> dict[Any, Any]:
        obj, summary = self._objects[number], self._summaries[number]
        own = inspection.read(obj, summary.role)
        for accessor in summary.fingerprints:
            if type(accessor) is CachedCall:
                with suppress(Exception):
                    own[accessor] = accessor.result(obj)
        return own

    def _matches(self, fingerprint: Any, value: Any) -> bool:
        if type(fingerprint) is str:
            return fingerprint == inspection.fingerprint_of_atom(value)
        if type(fingerprint) is bytes:
            return fingerprint == Digest(value, self._files).value
        if type(fingerprint) is int:
            return (
                self._objects[fingerprint] is value
                if fingerprint in self._objects
                else self._pair(fingerprint, value)
            )
        items = parts.items_of(value)
        if items is None or (type(value).__name__, len(items)) != (
            fingerprint[0],
            len(fingerprint) - 1,
        ):
            return False
        return all(list(map(self._matches, fingerprint[1:], items)))  # each may make a pair

    def _pair(self, number: int, obj: Any) -> bool:
        summary = self._summaries[number]
        is_module = summary.name == (summary.module,)
        if not is_module and (id(obj) in self._taken or not self._fits(summary, obj)):
            return False
        self._objects[number] = obj
        self._taken.add(id(obj))
        self._pending.append(number)
        return True

    def _fits(self, summary: ObjectSummary, obj: Any) -> bool:
        try:
            if inspection.signature_of(obj, summary.role, self._files) != summary.signature:
                return False
        except Exception:  # the object is of another kind
            return False
        if summary.memory is None:
            return True
        # Overwriting a view must change just what it would have changed in the caller.
        own = inspection.memory_of(obj)
        is_its_pair = self._memories.setdefault(("caller's", summary.memory), own) == own
        return (
            is_its_pair
            and self._memories.setdefault(("own", own), summary.memory) == summary.memory
        )
