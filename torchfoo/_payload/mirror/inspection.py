"""The caller, the ranks and the control process read a module's objects in the same way.

An object's *parts* are the values that it holds, each under an *accessor* such as an attribute's
name. A part's *fingerprint* stands for its value in a comparison. It is the `repr` of a number or a
short string, the number of a tracked object, a tuple of the fingerprints of several values, or a
digest.
"""

import itertools
import sys
from collections import deque
from enum import Enum, EnumMeta, auto
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._payload.pickling import reducers, views
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import digests, memory, parts, stale
from torchfoo._payload.state.parts import Kind, Members, Special
from torchfoo._payload.state.snapshot import keys_in, layout_of, storage_of
from torchfoo._system.private import cpython

Global = tuple[str, str]  # a module's name, and a name in it
Path = tuple[Any, ...]  # a module's name, and then accessors, or positions among members

_MAX_RESULTS = 100  # in a cache whose results are compared
DEVICE = "the type of its device"  # an accessor of a tensor


class Role(Enum):
    """The role of an object says how a rank's copy of it gets the caller's values."""

    BY_PART = auto()  # its parts are set one by one, and the objects in it have roles too
    BY_MEMBERS = auto()  # all of its members are replaced at once
    DATA = auto()  # the tensor or array is overwritten
    REPLACED = auto()  # it can't be changed in place, so it is replaced
    PER_PROCESS = auto()  # it belongs to its process, like a lock or an open file


class CachedCall(NamedTuple):
    """This accessor leads from an `lru_cache` to the result that it holds for these arguments."""

    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def result(self, func: Any) -> Any:
        """Call the cached function."""
        return func(*self.args, **dict(self.kwargs))


class Default(NamedTuple):
    """This accessor leads from a function to the default value of one of its arguments."""

    position: int


def read(obj: Any, role: Role) -> dict[Any, Any]:
    """Return the object's parts, by accessor."""
    if role is Role.REPLACED or role is Role.PER_PROCESS:
        return {}
    if role is Role.BY_MEMBERS:
        return {Special.MEMBERS: _members_of(obj), **parts.attributes_of(obj)}
    if type(obj) is reducers.LRU_CACHE:
        return {"__wrapped__": obj.__wrapped__}
    stale.refresh(obj)
    part_values = parts.read(obj)
    if type(obj) in (dict, list):
        del part_values["__class__"]
    if type(obj) is FunctionType:  # the file may have been edited since the caller's import
        part_values["__code__"] = obj.__code__
        defaults = part_values.pop("__defaults__", ())  # one may be the rank, and the next a UUID
        part_values.update({Default(position): each for position, each in enumerate(defaults)})
    elif issubclass(type(obj), dict):
        part_values[Special.ORDER] = Members(keys_in(part_values))
    elif issubclass(type(obj), set):  # its order depends on the process's hash seed
        part_values[Special.MEMBERS].sort(key=repr)
    elif issubclass(type(obj), torch.Tensor):
        data = reducers.data_of(obj)
        part_values = {Special.MEMORY: data, DEVICE: data.device.type, **part_values}
    elif role is Role.DATA:
        part_values[Special.MEMORY] = parts.plain_view(obj)
    return part_values


def _members_of(container: Any) -> Any:
    """Return a container's members, or a dict's keys and values by turns."""
    base = parts.traits_of(type(container)).base
    if base is None:
        return list(parts.plain_view(container).flat)
    if base is set:
        return set.copy(container)
    if issubclass(base, dict):
        return list(itertools.chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def fingerprint_of_atom(value: Any) -> str | None:
    """Return the fingerprint of a number or a short string, and `None` for anything else."""
    return repr(value) if is_atom(value) and sys.getsizeof(value) < 300 else None


def signature_of(obj: Any, role: Role, files: memory.MappedFiles) -> object:
    """Describe what no edit can change. Only an object with the same signature can be a copy."""
    if role is Role.REPLACED:
        return digests.Digest(obj, files).value
    kind = parts.kind_of(obj)
    if kind is Kind.FUNCTION:
        code = obj.__code__
        names = obj.__globals__.get("__name__"), obj.__qualname__, code.co_name
        return *names, code.co_freevars, len(obj.__defaults__ or ())
    if kind is Kind.CLASS:
        fields = parts.class_dict(obj).get("__dataclass_fields__", ())
        members = obj.__members__ if type(obj) is EnumMeta else ()
        return *map(digests.name_of, parts.mro(obj)), *fields, *members
    name = digests.name_of(stale.real_class(obj))
    if type(obj) is reducers.LRU_CACHE:
        return name, obj.__qualname__
    if issubclass(type(obj), Enum):
        return name, obj.name, repr(obj.value) if issubclass(type(obj), int | str) else None
    if kind is Kind.TENSOR and role is Role.DATA:
        return name, *map(str, layout_of(obj, None))
    if kind is Kind.ARRAY:
        view = parts.plain_view(obj)
        owner = views.owner_of(obj)
        offset = view.ctypes.data - owner.ctypes.data if type(owner) is numpy.ndarray else None
        return name, view.shape, view.strides, str(view.dtype), offset
    return name, obj.maxlen if type(obj) is deque else None


def memory_of(obj: Any) -> int:
    """Identify the memory of a tensor or an array. Its views give the same number."""
    return id(storage_of(obj)) if issubclass(type(obj), torch.Tensor) else id(views.owner_of(obj))


def cached_calls(func: Any) -> list[CachedCall]:
    """List the calls with plain arguments whose results an `lru_cache` holds."""
    if func.cache_info().currsize > _MAX_RESULTS:  # it memoizes a computation, not a setting
        return []
    calls = [CachedCall(*each) for each in cpython.cached_arguments(func)]
    return [c for c in calls if all(map(is_atom, (*c.args, *dict(c.kwargs).values())))]


def follow(path: Path) -> Any:
    """Return the object at this path among this process's modules."""
    obj: Any = sys.modules[path[0]]
    for child_key in path[1:]:
        if type(child_key) is CachedCall:
            obj = child_key.result(obj)
        elif type(child_key) is Default:
            obj = obj.__defaults__[child_key.position]
        elif type(child_key) is int:
            obj = parts.items_of(obj)[child_key]
        elif type(child_key) is str and child_key in parts.attributes_of(obj):
            obj = parts.attributes_of(obj)[child_key]
        else:
            obj = parts.read(obj)[child_key]
    return obj
