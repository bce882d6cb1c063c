"""Packing a call in the caller, and opening it in a rank."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch

from . import _private, _script
from ._culprit import unpicklable
from ._messages import Parcel
from ._parcel import from_bytes, pack, to_bytes, unpack
from ._pickling import can_pickle


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def pack_call(call: Call, share: bool) -> tuple[Parcel, list[Any]]:
    """Pack everything in one go, so that an optimizer keeps its model."""
    if isinstance(call.func, FunctionType) and not hasattr(call.func, "__wrapped__"):
        try:
            inspect.signature(call.func).bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(f"{call.func.__name__}() can't take these arguments: {error}") from None
    # What can't be pickled, a lock say, the rank's own import of the module makes anew.
    carried = [entry for entry in _script.module_globals(call.func) if can_pickle(entry[2])]
    try:
        return pack((sys.modules["__main__"], call, carried), share=share)
    except OSError:
        raise
    except Exception as error:
        raise unpicklable(_labelled(call), error) from None


def _labelled(call: Call) -> Iterator[tuple[str, Any]]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in without a signature
        parameters = inspect.signature(call.func).parameters.values()
        names = [repr(p.name) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    for index, value in enumerate(call.args):
        yield f"argument {names[index] if index < len(names) else index}", value
    for name, value in call.kwargs.items():
        yield f"argument {name!r}", value
    yield f"function {getattr(call.func, '__name__', call.func)}", call.func


def open_call(parcel: Parcel, device: torch.device) -> tuple[Call, list[Any]]:
    (_, call, carried), definitions = unpack(parcel, device=device)
    for module, name, value in carried:
        namespace = vars(importlib.import_module(module))
        if name not in namespace or not _unchanged(namespace[name], value):
            namespace[name] = value
    _private.hand_to_children("torchfoo", _Definitions())
    return call, definitions


def _unchanged(own: Any, sent: Any) -> bool:
    """Whether the import made the same value. Its own keeps its identity, as a sentinel must."""
    with suppress(Exception):  # tensors, among others, can't be compared so
        if type(own) is not type(sent):
            return False
        if not callable(own) and not any("__eq__" in vars(c) for c in type(own).__mro__[:-1]):
            return getattr(own, "__dict__", None) == getattr(sent, "__dict__", None)
        return (own == sent) is True
    return False


class _Definitions:
    """Gives a rank's spawned children, such as DataLoader workers, the script's definitions."""

    def __reduce__(self) -> tuple[Any, ...]:
        definitions = [
            (module, name, value)
            for module in _script.stand_ins.values()
            for name, value in vars(module).items()
            if isinstance(value, type | FunctionType) and can_pickle(value)
        ]
        return _install_definitions, (to_bytes(pack(definitions)[0]),)


def _install_definitions(data: bytes) -> _Definitions:
    for module, name, value in from_bytes(data, None):
        setattr(module, name, value)
    return _Definitions()


def pack_result(value: Any, known: list[Any]) -> Parcel:
    try:
        return pack(value, known)[0]
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise unpicklable([("the result", value)], error) from None
