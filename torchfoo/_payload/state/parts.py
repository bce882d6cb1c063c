"""This module reads and writes one object's parts, without entering the objects that it holds.

A *part* is an attribute, an item, or anything else that an object holds. An *accessor* names a
part: it is an attribute's name, `(key,)` for an item, a `Variable`, or a `Special`.

Parts are read and written through built-in base classes, so a user's `__setattr__` or `__getitem__`
doesn't run: it has already run in the process that made the change.
"""

import copyreg
import functools
import io
import itertools
import weakref
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._payload.kept import Kept
from torchfoo._payload.pickling import reducers, scripts
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dtensor
from torchfoo._train.models import unfilled

# These read a class's attributes without running any code of its metaclass.
mro = vars(type)["__mro__"].__get__
class_dict = vars(type)["__dict__"].__get__
_class_flags = vars(type)["__flags__"].__get__

_CONTAINERS = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_PLAIN_BASES = {id(cls) for cls in (*_CONTAINERS, object, defaultdict, SimpleNamespace, Namespace)}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class written in Python has
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__")
_TENSOR_ATTRIBUTES = ("requires_grad", "grad")
MAX_MEMBERS = 1000  # the longest container that a traversal enters
_FIELDS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


class Special(Enum):
    """These values name the special parts of an object, or say that a part is absent."""

    ABSENT = "in place of a value: there is no such part"
    MEMBERS = "all that a list, a set, a deque, an array of objects or a large dict holds"
    APPENDED = "the members that have been added to the end of a list"
    ORDER = "the order of a dict's keys"
    DATA = "a tensor's storage, and how it views that"
    MEMORY = "the bytes of a storage or an array"
    STATE = "what the object's own way of pickling gives as its state"
    REBUILT = "a copy of an object whose way of pickling gives no state"
    POSITION = "how far a file has been read"


class Scope(Enum):
    """A scope says where a `Variable` lives."""

    CLOSURE = auto()
    GLOBAL = auto()
    HOOKS = auto()


class Variable(NamedTuple):
    """An accessor that names a variable that a function may assign, or a tensor's dict of hooks."""

    scope: Scope
    name: str


class Members(list[Any]):
    """A container's members. They are compared one by one, since each read makes a new list."""


class Kind(Enum):
    """An object's kind decides how it is read, compared and written."""

    FIXED = auto()  # it can't change, or it is pickled by name
    IMMUTABLE = auto()  # a tuple, say: only the objects in it can change
    PLAIN = auto()  # a container, or an instance that pickles its attributes
    CUSTOM_PICKLE = auto()  # it has custom pickling, or state that C code holds
    TENSOR = auto()
    STORAGE = auto()
    ARRAY = auto()  # a numpy array or a bytearray
    FILE = auto()
    FUNCTION = auto()
    CLASS = auto()
    MODULE = auto()


class Traits(NamedTuple):
    """Traits say how to read the instances of one class."""

    kind: Kind
    base: Any  # its built-in base, if it is a container
    namespace: Any  # the descriptor of `__dict__`, if it has one
    slots: dict[str, Any]  # the descriptors of its `__slots__`, by name
    has_state_in_c: bool
    has_custom_reduce: bool
    is_hashed_by_value: bool


_traits: dict[int, Traits] = {}  # by id, since hashing a class may run the code of its metaclass


def traits_of(cls: type) -> Traits:
    """Return the class's traits, which are cached."""
    found = _traits.get(id(cls))
    if found is None:
        found = _traits[id(cls)] = _compute_traits(cls)
        weakref.finalize(cls, _traits.pop, id(cls), None).atexit = False
    return found


def kind_of(obj: object) -> Kind:
    """Return the object's kind."""
    return traits_of(type(obj)).kind


def _compute_traits(cls: type) -> Traits:
    attributes: dict[str, Any] = {}
    namespace = None
    slots = {}
    for ancestor in reversed(mro(cls)):
        own = class_dict(ancestor)
        attributes.update(own)
        if type(own.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            namespace = _Descriptor(ancestor, "__dict__")
        for name, value in own.items() if "__slots__" in own else ():
            if type(value) is MemberDescriptorType:
                slots[name] = _Descriptor(ancestor, name)
    base = next((each for each in _CONTAINERS if issubclass(cls, each)), None)
    has_state_in_c = any(map(_holds_state_in_c, mro(cls)))
    has_custom_reduce = _overrides(cls, "__reduce__") or _overrides(cls, "__reduce_ex__")
    is_hashed_by_value = attributes["__hash__"] not in (None, object.__hash__)
    traits = Traits(
        Kind.PLAIN, base, namespace, slots, has_state_in_c, has_custom_reduce, is_hashed_by_value
    )
    return traits._replace(kind=_choose_kind(cls, traits))


class _Descriptor:
    """A weak reference to a class's descriptor, which would keep the class alive in `_traits`."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner = weakref.ref(owner)
        self._name = name

    def __call__(self) -> Any:
        return class_dict(self._owner())[self._name]


def _holds_state_in_c(cls: type) -> bool:
    if id(cls) in _PLAIN_BASES or cls.__name__ == "Generic":
        return False
    is_made_in_c = type(class_dict(cls).get("__new__")) is type(len)
    return is_made_in_c or bool(_class_flags(cls) & _IMMUTABLE_TYPE)


def _overrides(cls: type, method: str) -> bool:
    """Return whether the class customizes this pickling method.

    Built-in containers and those in `collections` don't count: they pickle just what they hold.
    """
    for ancestor in mro(cls):
        own = class_dict(ancestor)
        if method in own:
            return id(ancestor) not in _PLAIN_BASES and own.get("__module__") != "collections"
    return False


def _choose_kind(cls: type, traits: Traits) -> Kind:
    for base, kind in _KINDS_BY_BASE:
        if issubclass(cls, base):
            return kind
    if traits.is_hashed_by_value and (traits.has_state_in_c or traits.has_custom_reduce):
        return Kind.FIXED
    if reducers.is_per_process(cls):  # a rank may have a different object in its place
        return Kind.FIXED
    has_own_state = _overrides(cls, "__getstate__") or _overrides(cls, "__setstate__")
    if traits.has_state_in_c or traits.has_custom_reduce or has_own_state:
        return Kind.CUSTOM_PICKLE
    return Kind.PLAIN


_KINDS_BY_BASE: list[tuple[Any, Kind]] = [
    (torch.Tensor, Kind.TENSOR),
    (torch.UntypedStorage, Kind.STORAGE),
    ((numpy.ndarray, bytearray), Kind.ARRAY),
    ((torch.nn.Module, torch.optim.Optimizer), Kind.PLAIN),
    (FunctionType, Kind.FUNCTION),
    (type, Kind.CLASS),
    (ModuleType, Kind.MODULE),
    ((io.TextIOWrapper, io.BufferedReader, io.FileIO, reducers.FileCopy), Kind.FILE),
    ((Enum, reducers.Deferred, reducers.LRU_CACHE, torch.TypedStorage, Kept), Kind.FIXED),
    ((torch.dtype, torch.layout, torch.memory_format), Kind.FIXED),
    ((tuple, frozenset), Kind.IMMUTABLE),
]


def attributes_of(obj: object) -> Any:
    """Return the object's `__dict__`, or an empty dict if it has none."""
    if issubclass(type(obj), type):
        return class_dict(obj)
    namespace = traits_of(type(obj)).namespace
    return namespace().__get__(obj) if namespace else {}


def read(obj: Any) -> dict[Any, Any]:
    """Return the objects that `obj` refers to, by accessor, without its bytes or C state."""
    traits = traits_of(type(obj))
    if traits.kind is Kind.FUNCTION:
        return _read_function(obj)
    if traits.kind in (Kind.CLASS, Kind.MODULE):
        return _read_definitions(obj)
    if traits.kind is Kind.TENSOR:
        return _read_tensor(obj)
    if traits.kind is Kind.ARRAY:
        return _read_array(obj)
    parts = read_plain(type(obj), attributes_of(obj), obj if traits.base else None)
    for name, slot in traits.slots.items():
        with suppress(AttributeError):  # the slot is empty
            parts[name] = slot().__get__(obj)
    return parts


def read_plain(cls: type, attributes: dict[str, Any], container: Any) -> dict[Any, Any]:
    """Return the parts of a `cls` instance with these attributes, and these items or members."""
    parts: dict[Any, Any] = {"__class__": cls}
    parts.update(dict.items(attributes))
    base = traits_of(type(container)).base
    if base in (dict, OrderedDict):
        for key, value in list(base.items(container)):
            parts[(key,)] = value
    elif base:
        parts[Special.MEMBERS] = Members(base.__iter__(container))
    return parts


def _read_function(func: FunctionType) -> dict[Any, Any]:
    parts: dict[Any, Any] = dict(vars(func))
    for name in _FUNCTION_ATTRIBUTES:
        if getattr(func, name):
            parts[name] = getattr(func, name)
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        with suppress(ValueError):  # it isn't assigned yet
            parts[Variable(Scope.CLOSURE, name)] = cell.cell_contents
    # From Python 3.14, a class's `__annotate__` closes over the dict that has the class's parts.
    parts.pop(Variable(Scope.CLOSURE, "__classdict__"), None)
    for name in _globals_it_may_assign(func):
        if name in func.__globals__:
            parts[Variable(Scope.GLOBAL, name)] = func.__globals__[name]
    return parts


def _globals_it_may_assign(func: FunctionType) -> list[str]:
    names = scripts.assigned_globals(func.__code__)
    if not scripts.FINDS_GLOBALS.isdisjoint(func.__code__.co_names):
        names = [name for name in list(func.__globals__) if not _is_dunder(name)]
        names = [name for name in names if not pytorch.is_dynamos_global(name)]
    if names and not scripts.is_script(func.__globals__.get("__name__", "__main__")):
        return []  # an imported module's globals are parts of that module
    return names


def _read_definitions(obj: Any) -> dict[Any, Any]:
    """Return the parts of a class or a module, without what Python sets, like `__file__`."""
    attributes = attributes_of(obj)
    parts = {}
    for name, value in list(attributes.items()):
        if type(name) is not str or name == "_abc_impl":
            continue
        if name[:2] == "__":  # a quick first test, since there are many names
            is_set_by_python = _is_dunder(name) and not callable(value)
            if is_set_by_python or pytorch.is_dynamos_global(name):
                continue
        if type(value) is ModuleType and _is_submodule(value, attributes, name):
            continue
        parts[name] = value
    return parts


def _is_submodule(module: ModuleType, package: dict[str, Any], name: str) -> bool:
    return vars(module).get("__name__") == f"{package.get('__name__')}.{name}"


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _read_tensor(tensor: torch.Tensor) -> dict[Any, Any]:
    plain: Any = super(torch.Tensor, tensor)  # bypass a subclass's overrides
    with pytorch.without_modes():
        parts: dict[Any, Any] = {"requires_grad": plain.requires_grad}
        parts["grad"] = plain.grad if plain.is_leaf else None
        if is_dtensor(tensor):  # its other parts describe only this rank's shard
            return parts
        for name, hooks in pytorch.hooks(plain).items():
            pairs = hooks.items() if hooks else ()
            parts[Variable(Scope.HOOKS, name)] = Members(itertools.chain.from_iterable(pairs))
    return parts | read_plain(type(tensor), attributes_of(tensor), None)


def _read_array(array: Any) -> dict[Any, Any]:
    parts = dict(attributes_of(array))
    if issubclass(type(array), numpy.memmap):  # its attributes describe this process's mapping
        parts.clear()
    if holds_objects(array):
        parts[Special.MEMBERS] = Members(plain_view(array).flat)
    return parts


def plain_view(array: Any) -> Any:
    """Return a view of an array or a bytearray as a plain `numpy.ndarray`."""
    if issubclass(type(array), bytearray):
        return numpy.frombuffer(array, numpy.uint8)
    return numpy.ndarray.view(array, numpy.ndarray)


def holds_objects(array: Any) -> bool:
    """Return whether this is a numpy array whose dtype is `object`."""
    return issubclass(type(array), numpy.ndarray) and plain_view(array).dtype == object


def children(obj: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the objects in `obj`, each with a key that also finds it in another process.

    The key is an accessor, or a position for a container's member or an item with a non-primitive
    key.
    """
    kind = kind_of(obj)
    if kind in (Kind.FIXED, Kind.STORAGE, Kind.FILE):
        return
    positions = itertools.count()
    for accessor, value in read(obj).items():
        if type(value) is Members:
            yield from zip(positions, value, strict=False)
        elif type(accessor) is tuple and not is_atom(accessor[0]):
            yield next(positions), accessor[0]
            yield next(positions), value
        elif accessor != "__class__":
            yield accessor, value


def items_of(value: Any) -> Any:
    """Return the values in a tuple, a bound method or the like, and `None` for anything else."""
    kind = type(value)
    if kind is Members or (issubclass(kind, tuple) and not attributes_of(value)):
        return value if len(value) <= MAX_MEMBERS else None
    if type(kind) is type and kind in _FIELDS:
        return [getattr(value, name) for name in _FIELDS[kind]]
    return None


def reduce(obj: Any) -> tuple[Any, ...]:
    """Return the function, the arguments and the state that the object's own pickling gives."""
    registered = copyreg.dispatch_table.get(type(obj))
    reduced = registered(obj) if registered else obj.__reduce_ex__(5)
    if isinstance(reduced, str):  # the name of a global
        return None, (reduced,), None
    return (*reduced, None)[:3]


def write(obj: Any, accessor: Any, value: Any) -> None:
    """Set one part, or remove it if `value` is `Special.ABSENT`.

    `writing.py` handles the accessors `MEMORY`, `STATE` and `REBUILT`.
    """
    if type(accessor) is str:
        _write_attribute(obj, accessor, value)
    elif type(accessor) is tuple:
        _write_item(obj, accessor[0], value)
    elif type(accessor) is Variable:
        _write_variable(obj, accessor, value)
    elif accessor is Special.MEMBERS:
        _write_members(obj, value)
    elif accessor is Special.APPENDED:
        list.extend(obj, value)
    elif accessor is Special.ORDER:
        _write_order(obj, value)
    elif accessor is Special.POSITION:
        obj.seek(value)
    else:
        _write_data(obj, value)


def _write_attribute(obj: Any, name: str, value: Any) -> None:
    traits = traits_of(type(obj))
    remove = value is Special.ABSENT
    if traits.kind is Kind.CLASS:
        if not remove:
            type.__setattr__(obj, name, value)
        elif name in class_dict(obj):
            type.__delattr__(obj, name)
    elif name == "__class__":
        if type(obj) is not value:
            vars(object)["__class__"].__set__(obj, value)
    elif traits.kind is Kind.FUNCTION and name in _FUNCTION_ATTRIBUTES:
        setattr(obj, name, None if remove else value)
    elif traits.kind is Kind.TENSOR and name in _TENSOR_ATTRIBUTES:
        if obj.is_leaf and getattr(obj, name) is not value:  # a non-leaf's come from its graph
            setattr(obj, name, value)
    elif name in traits.slots and remove:
        with suppress(AttributeError):
            traits.slots[name]().__delete__(obj)
    elif name in traits.slots:
        traits.slots[name]().__set__(obj, value)
    else:
        _write_item(attributes_of(obj), name, value)


def _write_item(mapping: Any, key: Any, value: Any) -> None:
    base = traits_of(type(mapping)).base
    if value is not Special.ABSENT:
        base.__setitem__(mapping, key, value)
    elif base.__contains__(mapping, key):
        base.__delitem__(mapping, key)


def _write_variable(obj: Any, variable: Variable, value: Any) -> None:
    if variable.scope is Scope.GLOBAL:
        _write_item(obj.__globals__, variable.name, value)
    elif variable.scope is Scope.HOOKS:
        pytorch.set_hooks(obj, variable.name, dict(zip(value[::2], value[1::2], strict=True)))
    else:
        cell = obj.__closure__[obj.__code__.co_freevars.index(variable.name)]
        cell.cell_contents = value
        if value is Special.ABSENT:
            del cell.cell_contents


def _write_members(container: Any, members: list[Any]) -> None:
    base = traits_of(type(container)).base
    if base is None:  # an array of objects
        view = plain_view(container)
        for index, member in zip(numpy.ndindex(view.shape), members, strict=True):
            view[index] = member
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        set.update(container, members)
    else:
        base.extend(container, members)


def _write_order(mapping: Any, keys: list[Any]) -> None:
    base = traits_of(type(mapping)).base
    for key in keys:
        if base.__contains__(mapping, key):
            value = base.__getitem__(mapping, key)
            base.__delitem__(mapping, key)
            base.__setitem__(mapping, key, value)


def _write_data(tensor: Any, data: torch.Tensor) -> None:
    if tensor.is_leaf and not (data.is_floating_point() or data.is_complex()):
        tensor.requires_grad = False  # an integer tensor can't require gradients
    if tensor.is_meta and not data.is_meta:  # as after `load_checkpoint`
        unfilled.give_data(tensor, data)
    else:
        tensor.data = data
