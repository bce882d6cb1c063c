"""This module sends the settings that a loop assigns in a yielded value, like `state.stop = True`.

The objects that a generator has made and only yielded have no numbers, so each rank finds its own
by their paths in the value that it has yielded. Only numbers, strings, flags and `None` are sent.
Loops also sort, rename and extend results for their own use, and that mustn't replace a rank's own
data.
"""

import itertools
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import object_numbers, parts
from torchfoo._payload.state.object_numbers import Finder, Path
from torchfoo._payload.state.parts import Kind, Special

_MAX_OBJECTS = 1000
_MAX_MEMBERS = 100  # a longer container holds data, and not settings


class Assignment(NamedTuple):
    """An assignment sets an attribute or an item of the object at `path`."""

    path: Path
    accessor: Any
    before: Any  # rank 0's value, or `Special.ABSENT`
    value: Any


class YieldedValue:
    """This finds the caller's assignments in one yielded value, outside the known objects."""

    def __init__(self, value: Any, known_ids: Container[int]) -> None:
        def may_enter(obj: Any) -> bool:
            traits = parts.traits_of(type(obj))
            if id(obj) in known_ids or traits.kind not in (Kind.PLAIN, Kind.IMMUTABLE):
                return False
            is_large = traits.base and traits.base.__len__(obj) > _MAX_MEMBERS
            return not (is_large or issubclass(type(obj), torch.nn.Module))

        found = () if is_atom(value) else object_numbers.walk([((0,), [value])], may_enter)
        self._objects = [
            (path, obj, parts.read(obj)) for path, obj in itertools.islice(found, _MAX_OBJECTS)
        ]

    def assignments(self) -> list[Assignment]:
        """Return the assignments that the caller has made since the value arrived."""
        found = []
        for path, obj, old_parts in self._objects:
            for accessor, value in parts.read(obj).items():
                before = old_parts.get(accessor, Special.ABSENT)
                if value is not before and _is_setting(accessor, before, value):
                    found.append(Assignment(path, accessor, before, value))
        return found


def _is_setting(accessor: Any, before: Any, value: Any) -> bool:
    key = accessor[0] if type(accessor) is tuple else accessor
    return is_atom(key) and is_atom(value) and (is_atom(before) or before is Special.ABSENT)


def assign(assignments: list[Assignment], yielded: Any) -> None:
    """Make the assignments in what this rank has yielded, wherever it had rank 0's value."""
    finder = Finder(lambda _: [yielded])
    targets = [finder.find(each.path) for each in assignments]
    for target, (_, accessor, before, value) in zip(targets, assignments, strict=True):
        if parts.kind_of(target) is not Kind.PLAIN:
            continue
        own = parts.read(target).get(accessor, Special.ABSENT)
        if own is before or (is_atom(own) and repr(own) == repr(before)):  # NaN equals nothing
            with suppress(AttributeError, TypeError, IndexError):  # it is of another kind here
                parts.write(target, accessor, value)
