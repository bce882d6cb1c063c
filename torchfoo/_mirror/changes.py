"""A change that the caller made to an imported object, and how a rank makes it too."""

import collections
import importlib
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torchfoo._mirror import contents
from torchfoo._pickling import scripts

# A step is an attribute's name, or `(key,)` for an item. A path is a module's name, then steps.
Path = tuple[Any, ...]


class Mark(Enum):
    ABSENT = "no such attribute or item"
    CONTENTS = "in place of a step: all that a list, a tensor or the like holds"


class Change(NamedTuple):
    path: Path
    step: Any
    value: Any

    def __str__(self) -> str:
        steps = [step for step in (*self.path[1:], self.step) if step is not Mark.CONTENTS]
        return self.path[0] + "".join(f".{s}" if type(s) is str else f"[{s[0]!r}]" for s in steps)


def find(path: Path, *default: Any) -> Any:
    """In a rank: the object that its own import made."""
    try:
        obj = importlib.import_module(path[0])
        for step in path[1:]:
            if (obj := _read(obj, step)) is Mark.ABSENT:
                raise ImportError(f"this rank's import made no {Change(path[:-1], path[-1], None)}")
    except ImportError:
        if not default:
            raise
        return default[0]
    return obj


def _read(owner: Any, step: Any) -> Any:
    if step is Mark.CONTENTS:
        return list(owner) if isinstance(owner, contents.COLLECTIONS) else Mark.ABSENT
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if isinstance(step, str):
            if isinstance(owner, type):
                return vars(owner)[step]
            get = getattr if isinstance(owner, ModuleType) else object.__getattribute__
            return get(owner, step)
        if isinstance(owner, set):
            return True if step[0] in owner else Mark.ABSENT
        return dict.get(owner, step[0], Mark.ABSENT) if isinstance(owner, dict) else owner[step[0]]
    return Mark.ABSENT


def _write(owner: Any, step: Any, value: Any) -> None:
    """Goes round the owner's own `__setattr__` and `__setitem__`: they ran in the caller."""
    remove = value is Mark.ABSENT
    if remove and _read(owner, step) is Mark.ABSENT:
        return
    if step is Mark.CONTENTS:
        contents.write(owner, value)
    elif isinstance(step, str):
        base: Any = type if isinstance(owner, type) else object
        if isinstance(owner, ModuleType):  # torch's configuration keeps its values elsewhere
            base = type(owner)
        if remove:
            base.__delattr__(owner, step)
        else:
            base.__setattr__(owner, step, value)
    elif isinstance(owner, set):
        change = owner.remove if remove else owner.add
        change(step[0])
    elif isinstance(owner, dict):
        base = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        if remove:
            base.__delitem__(owner, step[0])
        else:
            base.__setitem__(owner, step[0], value)


class Applied:
    """In a rank: the changes in force. Each call brings them all, so the last call's are undone."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, Any, Any]] = []

    def apply(self, changes: Iterable[Change]) -> None:
        # Paths describe the modules as imported, so all are followed before anything changes.
        for owner, (path, step, value) in [(find(c.path, None), c) for c in changes]:
            if owner is None:  # another host may lack the module
                continue
            own = _read(owner, step)
            both_functions = type(own) is type(value) is FunctionType
            if both_functions and own.__code__ == value.__code__ and not scripts.is_own(path[0]):
                continue  # the rank's own imports made the same patch
            self._before.append((owner, step, own))
            _write(owner, step, value)

    def undo(self) -> None:
        while self._before:
            _write(*self._before.pop())
