"""What the caller sends of its modules: edits of the user's own, and patches of installed ones."""

import importlib
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

from torchfoo._payload.mirror.outline import Global, Path
from torchfoo._payload.state.parts import Mark


class Twin(NamedTuple):
    """Names the object that a rank's own import has made."""

    path: Path
    class_name: str


Key = Twin | int


class Signal(Enum):
    AS_IMPORTED = "in place of a value: what the rank's own import had put there"
    CACHED = "in place of a step: the values in the one object that a cached function holds"


class Reference(NamedTuple):
    """In place of a value: the object that has this key."""

    key: Key


class ModuleEdit(NamedTuple):
    root: Global  # under which the object is
    key: Key
    step: Any
    value: Any
    as_imported: bool  # so that it yields to what the rank's import has worked out for itself


class Introduction(NamedTuple):
    """Gives an object that has come by value the number by which later edits name it."""

    number: int
    obj: Any


class ModuleValues(NamedTuple):
    """What a call says of the user's modules, beside the edits that are in its parcels."""

    plain: list[ModuleEdit]
    in_the_call: list[Global]  # those that depend on the call's own parcel
    in_others: list[list[Global]]  # likewise, for each of the other parcels
    used: list[Global]  # the user is told if a rank can't take one of these
    watched: list[Key]  # rank 0's changes to these objects come back
    forgotten: list[int]  # the numbers of objects that have left the modules


class Imports(NamedTuple):
    """What a rank imports, and what it must know to tell its own values from the caller's."""

    plug_ins: list[str]
    # Each module's name, its import's number, the caller's changes that it may have read, and the
    # variables that the caller has changed since.
    modules: list[tuple[str, int, dict[tuple[Path, Any], Any], list[str]]]
    differing: list[str]  # more variables that a rank doesn't share with the caller
    gpus: int


def name_of(path: Path) -> str:
    """As the user would write it."""
    name = path[0]
    for step in path[1:]:
        if type(step) is str:
            name += f".{step}"
        elif type(step) is tuple:
            name += f"[{step[0]!r}]"
        elif type(step) is int:
            name += f"[{step}]"
    return name


class Change(NamedTuple):
    """Of an installed module. Its steps are attributes' names, or `(key,)` for an item."""

    path: Path
    step: Any
    value: Any

    @property
    def name(self) -> str:
        return name_of((*self.path, self.step))


def find(path: Path) -> Any:
    obj = importlib.import_module(path[0])
    for step in path[1:]:
        obj = read(obj, step)
        if obj is Mark.ABSENT:
            raise LookupError(f"this rank has no {name_of(path)}")
    return obj


def read(owner: Any, step: Any) -> Any:
    with suppress(AttributeError, LookupError):
        if type(step) is tuple and isinstance(owner, set):
            if step[0] in owner:
                return True
            return Mark.ABSENT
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
    """Skips the owner's own `__setattr__`, which has run in the caller."""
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
