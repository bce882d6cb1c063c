"""A change that the caller made to an imported object, and how a rank makes it too."""

import importlib
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torchfoo._mirror import contents
from torchfoo._pickling.reducers import is_atom

# A path is a module's name, and then steps. A step is an attribute's name, `(key,)` for an item,
# or a position among a container's `members`.
Path = tuple[Any, ...]
_CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque)
# A metaclass can't get in the way of these.
mro, class_dict, class_flags, weakref_offset = (
    vars(type)[f"__{name}__"].__get__ for name in ("mro", "dict", "flags", "weakrefoffset")
)


class Mark(Enum):
    ABSENT = "in place of a value: there is no such attribute or item"
    CONTENTS = "in place of a step: all that a list, a tensor or the like holds"


class Change(NamedTuple):
    path: Path
    step: Any
    value: Any

    @property
    def name(self) -> str:
        """As the user would write it."""
        steps = [step for step in (*self.path[1:], self.step) if step is not Mark.CONTENTS]
        words = (
            f".{s}" if type(s) is str else f"[{s[0] if type(s) is tuple else s!r}]" for s in steps
        )
        return self.path[0] + "".join(words)


def container_base(kind: type) -> Any:
    """Its built-in base. Going through that runs none of a subclass's code."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def members(container: Any, base: Any) -> list[Any]:
    """Of a dict, its keys and values by turns."""
    if issubclass(base, dict):
        # An `OrderedDict` hashes its keys as it lists them, which may run their code.
        base = base if all(map(is_atom, dict.keys(container))) else dict
        return list(itertools.chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def follow(obj: Any, steps: Path, take_step: Callable[[Any, Any], Any]) -> Any:
    for step in steps:
        if (obj := take_step(obj, step)) is Mark.ABSENT:
            break
    return obj


def find(path: Path, *default: Any) -> Any:
    """In a rank: the object that its own import made."""
    try:
        if (obj := follow(importlib.import_module(path[0]), path[1:], read)) is Mark.ABSENT:
            raise ImportError(f"this rank's import made no {Change(path, Mark.CONTENTS, 0).name}")
    except ImportError:
        if not default:
            raise
        return default[0]
    return obj


def read(owner: Any, step: Any) -> Any:
    kind = type(owner)
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if type(step) is str:
            if issubclass(kind, type):
                return vars(owner)[step]
            get = getattr if issubclass(kind, ModuleType) else object.__getattribute__
            return get(owner, step)
        base = container_base(kind)
        if step is Mark.CONTENTS:
            found = contents.of(kind)
            return found.read(owner) if found else members(owner, base)
        if type(step) is int:
            is_indexed = base in (list, tuple, deque)
            return base.__getitem__(owner, step) if is_indexed else members(owner, base)[step]
        if base is set:
            return True if step[0] in owner else Mark.ABSENT
        return dict.get(owner, step[0], Mark.ABSENT) if base else owner[step[0]]
    return Mark.ABSENT


def peek(owner: Any, step: Any) -> Any:
    """`read`, but it runs none of the user's code. Even `inspect.getattr_static` may run some."""
    if type(step) is not str:
        return read(owner, step) if container_base(type(owner)) else Mark.ABSENT
    if issubclass(type(owner), type):
        return class_dict(owner).get(step, Mark.ABSENT)
    namespace = _read_slot(owner, "__dict__")
    if issubclass(type(namespace), dict) and dict.__contains__(namespace, step):
        return dict.__getitem__(namespace, step)
    return _read_slot(owner, step)


def _read_slot(owner: Any, name: str) -> Any:
    for cls in mro(type(owner)):
        slot = class_dict(cls).get(name)
        if type(slot) is GetSetDescriptorType or type(slot) is MemberDescriptorType:
            with suppress(AttributeError, ValueError):  # it is empty
                return slot.__get__(owner)
    return Mark.ABSENT


def write(owner: Any, step: Any, value: Any) -> None:
    """Skips the owner's own `__setattr__` and `__setitem__`: they have run in the caller."""
    remove, base = value is Mark.ABSENT, container_base(type(owner))
    if remove and read(owner, step) is Mark.ABSENT:
        return
    if step is Mark.CONTENTS:
        _write_contents(owner, base, value)
    elif type(step) is str:
        base = type if isinstance(owner, type) else object
        if isinstance(owner, ModuleType):  # torch's configuration keeps its values elsewhere
            base = type(owner)
        base.__delattr__(owner, step) if remove else base.__setattr__(owner, step, value)
    elif base is set:
        owner.remove(step[0]) if remove else owner.add(step[0])
    else:
        base.__delitem__(owner, step[0]) if remove else base.__setitem__(owner, step[0], value)


def _write_contents(owner: Any, base: Any, value: Any) -> None:
    if found := contents.of(type(owner)):
        found.write(owner, value)
        return
    base.clear(owner)
    if issubclass(base, dict):
        for key, item in zip(value[::2], value[1::2], strict=True):
            base.__setitem__(owner, key, item)
    else:
        (set.update if base is set else base.extend)(owner, value)
