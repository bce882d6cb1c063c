"""A rank finds its own copy of each of the caller's objects, compares it, and edits it."""

import copy
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from torchfoo._errors import debug
from torchfoo._payload.mirror import reading
from torchfoo._payload.mirror.changes import OWN, Comparison, Key, ModuleEdit, ObjectSummary, Place
from torchfoo._payload.mirror.reading import DEVICE, CachedCall, Default, Global, Role
from torchfoo._payload.pickling.reducers import data_of
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.parts import Kind, Mark


class Replicas:
    """This has the rank's copies of the objects in the caller's modules, by number."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._lacking: dict[int, Exception] = {}  # the objects of modules that this host lacks
        self._own_values: dict[Place, Any] = {}  # those that edits have replaced

    def find(self, key: Key) -> Any:
        """Return the object that the key names."""
        if isinstance(key, tuple):
            return reading.follow(key)
        if key in self._lacking:
            raise self._lacking[key]
        return self.objects[key]

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop the objects that have left the caller's modules."""
        for number in numbers:
            self.objects.pop(number, None)

    def compare(
        self, summaries: dict[int, ObjectSummary], lacking: dict[str, Exception]
    ) -> Comparison:
        """Find the copies of the new objects, and return how they differ from the caller's.

        `lacking` has the modules that this process hasn't imported, each with the reason.
        """
        self.forget(number for number, each in summaries.items() if each.is_new)
        differing = _Matcher(summaries, self.objects).run(lacking)
        unmatched = summaries.keys() - self.objects.keys()
        self._lacking = {
            n: lacking[summaries[n].module] for n in unmatched if summaries[n].module in lacking
        }
        return Comparison(differing, unmatched - self._lacking.keys(), {})

    def apply(self, edits: Iterable[ModuleEdit], device: torch.device) -> dict[Global, Exception]:
        """Make the edits, and return why those of some globals have failed."""
        failures = {}
        for edit in edits:
            try:
                owner = self.find(edit.number)
                place = edit.number, edit.step
                if edit.replaces_own:
                    self._own_values[place] = _copy_of_part(owner, edit.step)
                if edit.value is not OWN:
                    _write(owner, edit.step, edit.value, device)
                elif place in self._own_values:
                    _write(owner, edit.step, self._own_values.pop(place), device)
            except Exception as error:
                debug("can't set a part of %s.%s", *edit.root, exc_info=True)
                failures[edit.root] = error
        return failures


def _copy_of_part(owner: Any, step: Any) -> Any:
    if type(step) is CachedCall:
        return step.result(owner)
    role = (
        Role.LARGE if step is Mark.MEMBERS else Role.DATA if step is Mark.MEMORY else Role.ENTERED
    )
    value = reading.read(owner, role).get(step, Mark.ABSENT)
    return copy.deepcopy(value) if step is Mark.MEMORY else value


def _write(owner: Any, step: Any, value: Any, device: torch.device) -> None:
    if type(step) is CachedCall:
        _replace_result(owner, step, value)
    elif type(step) is Default:
        before, after = owner.__defaults__[: step.position], owner.__defaults__[step.position + 1 :]
        owner.__defaults__ = *before, value, *after
    elif type(owner) is FunctionType and step == "__code__":
        owner.__code__ = value
    elif parts.kind_of(owner) is Kind.TENSOR and step == DEVICE:
        owner.data = data_of(owner).to(device if value == device.type else "cpu")
    elif parts.kind_of(owner) is Kind.TENSOR and step is Mark.MEMORY:
        data_of(owner).copy_(value)
    elif step is Mark.MEMORY:
        parts.plain_view(owner)[...] = value
    elif parts.kind_of(owner) is Kind.TENSOR and step == "grad" and value is not None:
        owner.grad = value.to(owner.device)
    else:
        parts.write(owner, step, value)


def _replace_result(cached: Any, call: CachedCall, value: Any) -> None:
    """Put a result in an `lru_cache`, which has no method for that.

    The cache is filled anew while its function has code that only gives back a default value.
    """
    results = {each: each.result(cached) for each in reading.cached_calls(cached)} | {call: value}
    func = cached.__wrapped__
    code, defaults = func.__code__, func.__kwdefaults__
    cached.cache_clear()
    try:
        func.__code__ = _give_result.__code__.replace(co_freevars=code.co_freevars)
        for each, result in results.items():
            func.__kwdefaults__ = {"_result": result}
            if result is not Mark.ABSENT:
                each.result(cached)
    finally:
        func.__code__, func.__kwdefaults__ = code, defaults


def _give_result(*_: Any, _result: Any = None, **__: Any) -> Any:
    return _result


class _Matcher:
    """This pairs the caller's objects with this process's, from the modules downwards.

    Two objects are a pair if they are at the same place and have the same signature, unless one of
    them is in another pair already. The pairs are added to `objects`.
    """

    def __init__(self, summaries: dict[int, ObjectSummary], objects: dict[int, Any]) -> None:
        self._summaries = summaries
        self._objects = objects
        self._taken = set(map(id, objects.values()))
        self._memories: dict[tuple[str, int | None], int | None] = {}  # pairs, in both directions
        self._pending: deque[int] = deque()
        self._files = memory.MappedFiles()

    def run(self, lacking: Collection[str]) -> dict[Place, tuple[bytes, ...]]:
        """Return the places that differ."""
        for number, summary in self._summaries.items():
            if summary.name and summary.module not in lacking and number not in self._objects:
                with suppress(LookupError):
                    self._pair(number, reading.follow(summary.name))
        differing = {}
        while self._pending:
            number = self._pending.popleft()
            marks = self._summaries[number].marks
            own = self._read(number)
            for step in {**marks, **own}:
                value = own.get(step, Mark.ABSENT)
                if step not in marks or not self._matches(marks[step], value):
                    differing[number, step] = self._digests(value, step)
        return differing

    def _digests(self, value: Any, step: Any) -> tuple[bytes, ...]:
        items = parts.items_of(value)
        if items is not None:
            return tuple(Digest(each, self._files).value for each in items)
        # A large container's length shows too, though there is only one digest.
        return (Digest(value, self._files).value,) * (len(value) if step is Mark.MEMBERS else 1)

    def _read(self, number: int) -> dict[Any, Any]:
        obj, summary = self._objects[number], self._summaries[number]
        own = reading.read(obj, summary.role)
        for step in summary.marks:
            if type(step) is CachedCall:
                with suppress(Exception):
                    own[step] = step.result(obj)
        return own

    def _matches(self, mark: Any, value: Any) -> bool:
        if type(mark) is str:
            return mark == reading.mark_of_atom(value)
        if type(mark) is bytes:
            return mark == Digest(value, self._files).value
        if type(mark) is int:
            return (
                self._objects[mark] is value if mark in self._objects else self._pair(mark, value)
            )
        items = parts.items_of(value)
        if items is None or (type(value).__name__, len(items)) != (mark[0], len(mark) - 1):
            return False
        return all(list(map(self._matches, mark[1:], items)))  # each may make a pair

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
            if reading.signature_of(obj, summary.role, self._files) != summary.signature:
                return False
        except Exception:  # it is another kind of thing
            return False
        if summary.memory is None:
            return True
        # Overwriting a view must change just what it would have changed in the caller.
        own = reading.memory_of(obj)
        is_its_pair = self._memories.setdefault(("caller's", summary.memory), own) == own
        return (
            is_its_pair
            and self._memories.setdefault(("own", own), summary.memory) == summary.memory
        )
