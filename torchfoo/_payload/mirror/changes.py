"""These records describe and edit the user's own modules, and patch installed ones."""

import importlib
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

from torchfoo._payload.mirror.reading import CachedCall, Global, Path, Role
from torchfoo._payload.state.parts import Mark

Key = int | Path  # names an object that the ranks have: by its number, or by where it is
Place = tuple[int, Any]  # an object's number, and a step


class ObjectSummary(NamedTuple):
    """This describes one of the caller's objects, so that another process can compare its own."""

    module: str  # the module in which the survey has met it
    role: Role
    signature: object
    marks: dict[Any, Any]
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

    # For each place that differs: a digest of each item of this process's value, or of all of it.
    differing: dict[Place, tuple[bytes, ...]]
    unmatched: set[int]  # the objects of which it has no copy
    failed: dict[str, str]  # the modules that it couldn't import, each with the error


class ModuleEdit(NamedTuple):
    """This sets one part of one object. With `OWN` as its value, it restores the rank's own."""

    root: Global  # under which the object is
    number: int
    step: Any
    value: Any
    replaces_own: bool  # the rank must keep its own value, since the caller may undo the change


class Own(Enum):
    """This stands for the value that a rank's own import has made."""

    OWN = "own"


OWN = Own.OWN


class NumberAssignment(NamedTuple):
    """This gives an object that has come by value the number by which later edits name it."""

    number: int
    obj: Any


class ModuleValues(NamedTuple):
    """This is what a call says of the user's modules, beside the edits in its payloads."""

    plain: list[ModuleEdit]  # the edits whose values are numbers or strings
    in_the_call: list[Global]  # the global of each part of the call's own payload
    in_others: list[list[Global]]  # likewise, for each of the other payloads
    used: list[Global]  # the user is told if a rank can't take one of these
    watched: list[int]  # rank 0's changes to these objects come back
    own: dict[int, list[Any]]  # but not at these steps. Each key holds a value of the rank's own.
    forgotten: list[int]  # the objects that have left the modules


def name_of(path: Path) -> str:
    """Return the path as the user would write it."""
    name = path[0]
    for step in path[1:]:
        if type(step) is str:
            name += f".{step}"
        elif type(step) is tuple:
            name += f"[{step[0]!r}]"
        elif type(step) is int:
            name += f"[{step}]"
        elif type(step) is CachedCall:
            name += f"({', '.join(map(repr, step.args))})"
    return name


class Change(NamedTuple):
    """A change patches an installed module. A step is an attribute name, or an item's `(key,)`."""

    path: Path
    step: Any
    value: Any

    @property
    def name(self) -> str:
        """Return the patched part's name, as the user would write it."""
        return name_of((*self.path, self.step))


def find(path: Path) -> Any:
    """Import the path's module, and return the object at the path."""
    obj = importlib.import_module(path[0])
    for step in path[1:]:
        obj = read(obj, step)
        if obj is Mark.ABSENT:
            raise LookupError(f"this rank has no {name_of(path)}")
    return obj


def read(owner: Any, step: Any) -> Any:
    """Return an attribute or an item of `owner`, or `Mark.ABSENT` if it has none."""
    with suppress(AttributeError, LookupError):
        if type(step) is tuple and isinstance(owner, set):
            return True if step[0] in owner else Mark.ABSENT
        if type(step) is tuple:
            return owner.get(step[0], Mark.ABSENT)
        if isinstance(owner, type):
            return vars(owner)[step]
        if type(owner) is ModuleType:  # its `__getattr__` may do much
            return vars(owner)[step]
        if isinstance(owner, ModuleType):
            return getattr(owner, step)
        return object.__getattribute__(owner, step)
    return Mark.ABSENT


def write(owner: Any, step: Any, value: Any) -> None:
    """Set or remove an attribute or an item of `owner`.

    Unless the owner is a module, this skips its own `__setattr__`, which has run in the caller.
    """
    remove = value is Mark.ABSENT
    if remove and read(owner, step) is Mark.ABSENT:
        return
    if type(step) is str:
        base: Any = type if isinstance(owner, type) else object
        if isinstance(owner, ModuleType):  # torch's configuration keeps its values elsewhere
            base = type(owner)
        if remove:
            base.__delattr__(owner, step)
        else:
            base.__setattr__(owner, step, value)
    elif isinstance(owner, set) and remove:
        owner.remove(step[0])
    elif isinstance(owner, set):
        owner.add(step[0])
    elif remove:
        del owner[step[0]]
    else:
        owner[step[0]] = value
