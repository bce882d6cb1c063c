"""This module finds the objects through which a call may change the caller's state, if any."""

import sys
from types import FunctionType, ModuleType
from typing import Any

from torchfoo._payload.call import Call, is_generator_function
from torchfoo._payload.kept import Kept
from torchfoo._payload.pickling import checks, scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts

_MAX_PLAIN_SIZE = 1 << 14  # bytes


def roots_of(call: Call, pickler: Pickler, by_key: list[Any]) -> list[tuple[str, Any]]:
    """Return the objects from which the call reaches all others, each with its name."""
    *arguments, (_, func) = checks.labelled(call)
    roots = [(label.split("'")[1] if "'" in label else label, obj) for label, obj in arguments]
    roots += [("self", getattr(func, "__self__", None)), ("the function", func)]
    roots += [(name, pickler.namespace(script).get(name)) for script, name in pickler.globals]
    for module in (each for each in by_key if type(each) is ModuleType):
        roots.append((module.__name__, module))
        roots += [(f"{module.__name__}.{name}", obj) for name, obj in parts.read(module).items()]
    return roots


def has_plain_arguments(call: Call) -> bool:
    """Return whether the arguments are all `Kept`, numbers, short strings or bytes, or `None`."""
    for each in (*call.args, *call.kwargs.values()):
        if not (type(each) is Kept or (is_atom(each) and sys.getsizeof(each) < _MAX_PLAIN_SIZE)):
            return False
    return True


def is_only_code(func: Any, pickler: Pickler) -> bool:
    """Return whether a pickled function holds nothing that it can change, as a query often does."""
    if type(func) is not FunctionType or pickler.assigned or pickler.finds_globals:
        return False
    if is_generator_function(func):  # the caller may rebind a global between two steps
        return False
    for each in pickler.definitions:
        if type(each) is not FunctionType or each.__closure__ or each.__kwdefaults__ or vars(each):
            return False
        if scripts.sets_attributes(each.__code__) or not all(map(is_atom, each.__defaults__ or ())):
            return False
    return all(is_constant(pickler.namespace(script)[name]) for script, name in pickler.globals)


def is_constant(value: Any) -> bool:
    """Return whether the value is a number, a string, a function or a module."""
    return is_atom(value) or type(value) in (FunctionType, ModuleType)
