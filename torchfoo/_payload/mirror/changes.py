"""These records describe and edit the user's own modules, and patch installed ones."""

import importlib
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

from torchfoo._payload.mirror.inspection import CachedCall, Global, Path, Role
from torchfoo._payload.state.parts import Special

Key = int | Path  # names an object that the ranks have: by its number, or by where it is
Location = tuple[int, Any]  # an object's number, and an accessor
_RANKS_KEEP_THEIRS = ", so ranks have what their own imports make"


class ObjectSummary(NamedTuple):
    """This describes one of the caller's objects, so that another process can compare its own."""

    module: str  # the module in which the graph has found it
    role: Role
    signature: object
    fingerprints: dict[Any, Any]
    name: tuple[str, ...] | None  # of a module, a class or a function, to look it up by
    memory: int | None  # tensors and arrays that share their memory have the same number
    is_new: bool  # it hasn't been compared before


class ImportRequest(NamedTuple):
    """This asks a process to import the user's modules, and to compare them with the caller's."""

    modules: dict[str, int]  # their numbers by name, in order. A reloaded one has a new number.
    seed: int  # for the random numbers that the imports draw
    summaries: dict[int, ObjectSummary]  # by number
    may_fail: bool  # an import that fails is tried again, once the caller's edits are made


class Comparison(NamedTuple):
    """This says how one process's modules differ from the caller's."""

    # For each location that differs: a digest of each item of this process's value, or of all of
    # it.
    differing: dict[Location, tuple[bytes, ...]]
    unmatched: set[int]  # the objects of which it has no copy
    failed: dict[str, str]  # the modules that it couldn't import, each with the error


class ModuleEdit(NamedTuple):
    """This sets one part of one object. The value `RANK_VALUE` restores the rank's own."""

    root: Global  # the global that leads to the object
    number: int
    accessor: Any
    value: Any
    # If true, the rank must keep its own value, since the caller may undo the change.
    replaces_rank_value: bool


class RankValue(Enum):
    """This stands for the value that a rank's own import has made."""

    RANK_VALUE = "the rank's value"


RANK_VALUE = RankValue.RANK_VALUE


class NumberAssignment(NamedTuple):
    """This gives an object that has come by value the number by which later edits name it."""

    number: int
    obj: Any


class ModuleValues(NamedTuple):
    """This describes the edits of the user's modules that are sent with a call."""

    plain: list[ModuleEdit]  # the edits whose values are numbers or strings
    in_call: list[Global]  # for each list of edits in the call's payload, its global
    in_other_payloads: list[list[Global]]  # the same, for each of the other payloads
    used: list[Global]  # the user is told if a rank can't take one of these
    watched: list[int]  # rank 0's changes to these objects come back
    per_rank: dict[int, list[Any]]  # the accessors of per-rank values, which don't come back
    forgotten: list[int]  # the objects that have left the modules


def name_of(path: Path) -> str:
    """Return the path as the user would write it."""
    name = path[0]
    for accessor in path[1:]:
        if type(accessor) is str:
            name += f".{accessor}"
        elif type(accessor) is tuple:
            name += f"[{accessor[0]!r}]"
        elif type(accessor) is int:
            name += f"[{accessor}]"
        elif type(accessor) is CachedCall:
            name += f"({', '.join(map(repr, accessor.args))})"
    return name


def cannot_pickle(name: str, value: Any, outcome: str = _RANKS_KEEP_THEIRS) -> str:
    """Return the message for a value that can't be pickled."""
    return (
        f"{name} is a {type(value).__name__}, which can't be pickled{outcome}. Create it inside "
        "the function, or call it through tfoo.on_caller."
    )


class Change(NamedTuple):
    """A change patches an installed module. An accessor is an attribute name, or `(key,)`."""

    path: Path
    accessor: Any
    value: Any

    @property
    def name(self) -> str:
        """Return the patched part's name, as the user would write it."""
        return name_of((*self.path, self.accessor))


def are_same(first: list[Change], second: list[Change]) -> bool:
    """Return whether two lists of patches set the same parts to the very same objects."""
    return len(first) == len(second) and all(
        a.value is b.value and a[:2] == b[:2] for a, b in zip(first, second, strict=True)
    )


def find(path: Path) -> Any:
    """Import the path's module, and return the object at the path."""
    obj = importlib.import_module(path[0])
    for accessor in path[1:]:
        obj = read(obj, accessor)
        if obj is Special.ABSENT:
            raise LookupError(f"this rank has no {name_of(path)}")
    return obj


def read(owner: Any, accessor: Any) -> Any:
    """Return an attribute or an item of `owner`, or `Special.ABSENT` if it has none."""
    with suppress(AttributeError, LookupError):
        if type(accessor) is tuple and isinstance(owner, set):
            return True if accessor[0] in owner else Special.ABSENT
        if type(accessor) is tuple:
            return owner.get(accessor[0], Special.ABSENT)
        if isinstance(owner, type):
            return vars(owner)[accessor]
        if type(owner) is ModuleType:  # its `__getattr__` may do much
            return vars(owner)[accessor]
        if isinstance(owner, ModuleType):
            return getattr(owner, accessor)
        return object.__getattribute__(owner, accessor)
    return Special.ABSENT


def write(owner: Any, accessor: Any, value: Any) -> None:
    """Set or remove an attribute or an item of `owner`.

    Unless the owner is a module, this skips its own `__setattr__`, which has run in the caller.
    """
    remove = value is Special.ABSENT
    if remove and read(owner, accessor) is Special.ABSENT:
        return
    if type(accessor) is str:
        base: Any = type if isinstance(owner, type) else object
        if isinstance(owner, ModuleType):  # torch's configuration keeps its values elsewhere
            base = type(owner)
        if remove:
            base.__delattr__(owner, accessor)
        else:
            base.__setattr__(owner, accessor, value)
    elif isinstance(owner, set) and remove:
        owner.remove(accessor[0])
    elif isinstance(owner, set):
        owner.add(accessor[0])
    elif remove:
        del owner[accessor[0]]
    else:
        owner[accessor[0]] = value
