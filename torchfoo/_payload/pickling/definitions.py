"""This module pickles functions and classes (definitions) by value, and keeps their identity.

Each definition has a token that is the same in every process. It is created empty and then filled,
so that it may refer to itself. A process that already has it reuses it: a call fills it again, and
any other payload leaves it as it is.
"""

import builtins
import contextvars
import os
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from types import CellType, CodeType, FunctionType
from typing import Any

from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.reducers import set_attributes
from torchfoo._system.private import libraries

# While a payload is unpacked: whether it is a call's, and the definitions that have come so far.
_unpacking = contextvars.ContextVar[tuple[bool, list[Any]]]("unpacking")

_tokens: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_empty: weakref.WeakSet[Any] = weakref.WeakSet()
_FUNCTION = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


@contextmanager
def unpacking(refill: bool) -> Iterator[list[Any]]:
    """Collect the definitions that are unpickled. With `refill`, update the existing ones too."""
    arrived: list[Any] = []
    before = _unpacking.set((refill, arrived))
    try:
        yield arrived
    finally:
        _unpacking.reset(before)


def token_of(definition: Any) -> bytes:
    """Return the definition's token, creating one if needed."""
    token = _tokens.get(definition) or _tokens.setdefault(definition, os.urandom(12))
    _by_token[token] = definition
    return token


def look_up(token: bytes) -> Any:
    """Return the definition with this token, or raise `LookupError` if it has been dropped."""
    found = _by_token.get(token)
    if found is None:
        raise LookupError("it refers to a class or function that this process has dropped")
    return found


def _reuse_or_make(token: bytes, make: Callable[..., Any], *args: Any) -> Any:
    definition = _by_token.get(token)
    if definition is None:
        definition = _by_token[token] = make(*args)
        _tokens[definition] = token
        _empty.add(definition)
    _unpacking.get()[1].append(definition)
    return definition


def _needs_filling(definition: Any) -> bool:
    empty = definition in _empty
    _empty.discard(definition)
    return empty or _unpacking.get()[0]


def define(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    """Put the values in the namespace. Overwrite existing names only when refilling."""
    for name, value in values.items():
        if _unpacking.get()[0] or name not in namespace:
            namespace[name] = value


def reduce_function(func: FunctionType, namespace: Any, cells: Any, needs: Any) -> Any:
    """Return the reduce tuple that pickles a function by value.

    `namespace` and `cells` unpickle as the function's globals and closure. `needs` is unpickled
    along with it.
    """
    attributes = {name: getattr(func, name) for name in _FUNCTION}
    with suppress(NameError):  # since Python 3.14, an annotation may name what isn't there
        attributes["__annotations__"] = func.__annotations__
    attributes["__dict__"] = {k: v for k, v in vars(func).items() if k != "pytestmark"}
    args = token_of(func), _new_function, func.__code__, namespace, cells
    state = needs, func.__code__, attributes, closure_of(func)
    return _reuse_or_make, args, state, None, None, _fill_function


def closure_of(func: FunctionType) -> dict[str, Any]:
    """Return the function's assigned closure variables, by name."""
    values = {}
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def new_cell() -> CellType:
    """Return an empty closure cell."""
    return CellType()


def _new_function(code: CodeType, namespace: dict[str, Any], cells: Any) -> FunctionType:
    namespace.setdefault("__builtins__", vars(builtins))
    return FunctionType(code, namespace, closure=cells)


def _fill_function(func: FunctionType, state: Any) -> None:
    _, code, attributes, closure = state
    if _needs_filling(func):
        if func.__code__ != code:  # torch.compile keeps its work on the code object
            func.__code__ = code
        set_attributes(func, attributes)
        for name, cell in zip(code.co_freevars, func.__closure__ or (), strict=True):
            if name in closure:
                cell.cell_contents = closure[name]


def reduce_class(cls: Any, needs: Any) -> Any:
    """Return the reduce tuple that pickles a class by value. `needs` is unpickled with it."""
    own = vars(cls)
    header = {name: own[name] for name in ("__slots__", "__orig_bases__") if name in own}
    header.update(__module__=cls.__module__, __qualname__=cls.__qualname__)
    if isinstance(own.get("__dict__"), property):
        header["__dict__"] = own["__dict__"]
    bases = cls.__bases__
    if issubclass(cls, dict) and hasattr(cls, "__total__"):  # it claims `dict` as its base
        bases = header.pop("__orig_bases__", ())
    members = dict(cls.__members__) if issubclass(cls, Enum) else {}
    recipes = {name: libraries.member_recipe(member) for name, member in members.items()}
    extras = {
        name: {k: v for k, v in vars(member).items() if not k[0] == k[-1] == "_"}
        for name, member in members.items()
    }
    args = token_of(cls), _new_class, type(cls), cls.__name__, bases, header, recipes
    return (
        _reuse_or_make,
        args,
        (needs, libraries.class_state(cls), extras),
        None,
        None,
        _fill_class,
    )


def _new_class(meta: type, name: str, bases: Any, header: Any, recipes: Any) -> type:
    body = dict(header)
    if recipes:
        body.update(__new__=libraries.new_member, __init__=lambda *_: None, **recipes)

    def fill(namespace: dict[str, Any]) -> None:
        for key, value in body.items():  # one by one, since an enum's namespace takes note
            namespace[key] = value

    with _without_users_hooks(meta, types.resolve_bases(bases)):
        cls = types.new_class(name, bases, {"metaclass": meta}, fill)
    if recipes:
        delattr(cls, "__init__")
    return cls


@contextmanager
def _without_users_hooks(meta: type, bases: tuple[type, ...]) -> Iterator[None]:
    """Temporarily remove the user's `__init_subclass__` and metaclass `__new__` and `__init__`.

    These hooks ran on the real class, with its keywords and attributes, and their effects are sent.
    """
    places = {(cls, "__init_subclass__") for base in bases for cls in base.__mro__}
    places |= {(cls, name) for cls in meta.__mro__ for name in ("__new__", "__init__")}
    hooks = [
        (c, n, vars(c)[n]) for c, n in places if n in vars(c) and scripts.is_users(c.__module__)
    ]
    for cls, name, _ in hooks:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, name, hook in hooks:
            type.__setattr__(cls, name, hook)


def _fill_class(cls: Any, state: Any) -> None:
    _, attributes, extras = state
    if _needs_filling(cls):
        libraries.set_class_state(cls, attributes)
        for name, values in extras.items():
            vars(cls[name]).update(values)


REBUILDERS = (define, new_cell, _reuse_or_make, _new_function, _fill_function)
