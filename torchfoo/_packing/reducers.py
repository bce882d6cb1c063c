"""How particular kinds of object are pickled, where that takes none of the pickler's state."""

import dataclasses
import functools
import inspect
import marshal
import multiprocessing.connection
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import numpy

_SHARDED = {"DTensor", "ShardedTensor", "FSDPModule", "FullyShardedDataParallel"}


def is_sharded(kind: type) -> bool:
    """By class name, since importing these classes is slow."""
    return any(c.__name__ in _SHARDED and c.__module__.startswith("torch.") for c in kind.__mro__)


class Deferred:
    """Unpickles as `func(*args)`."""

    def __init__(self, func: Callable[..., Any], *args: Any) -> None:
        self.func, self.args = func, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


def with_annotated_names(cls: type, state: object) -> object:
    """`typing.get_type_hints` looks the names in string annotations up in the class's module."""
    module = sys.modules.get(cls.__module__)
    if not (module and "annotations" in vars(module)):  # from __future__
        return state
    annotations = " ".join(map(str, inspect.get_annotations(cls).values()))
    words = re.findall(r"(?<![.'\w])\w+", annotations)
    names = {word: vars(module)[word] for word in words if word in vars(module)}
    return Deferred(_define, module, names, state)


def _define(module: ModuleType, names: dict[str, Any], state: object) -> object:
    vars(module).update(names)
    return state


def reduce_memmap(array: Any) -> Any:
    """On one host, a file that the user mapped stays mapped, however large it is."""
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    mapped = array.filename and array.mode != "c" and os.path.exists(array.filename)
    if not (mapped and array.size):
        return NotImplemented
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    file = Deferred(numpy.memmap, array.filename, "u1", "r" if array.mode == "r" else "r+")
    return _memmap_view, (array.shape, array.dtype, file, start, array.strides)


def _memmap_view(*layout: Any) -> Any:
    return numpy.ndarray.__new__(numpy.memmap, *layout)


def reduce_builtin(func: Any) -> Any:
    """Older torch's C++ functions, which a compiled function holds, don't pickle by themselves."""
    if type(func.__self__).__name__ != "PyCapsule":
        return NotImplemented
    return pkgutil.resolve_name, (f"{func.__module__}:{func.__name__}",)


def refuse_sharded(obj: object) -> Any:
    raise pickle.PicklingError(
        f"a {type(obj).__name__} holds only this rank's shard. Gather it on every rank first, with "
        "tensor.full_tensor() or torch.distributed.checkpoint.state_dict.get_model_state_dict("
        "model, options=StateDictOptions(full_state_dict=True))"
    )


def refuse_connection(obj: object) -> Any:
    raise pickle.PicklingError("a Pipe's end works only in the process that has it open")


RULES: list[tuple[type, Callable[[Any], Any]]] = [
    # cloudpickle drops a code object's file name, and tracebacks lose their lines.
    (CodeType, lambda code: (marshal.loads, (marshal.dumps(code),))),
    (BuiltinFunctionType, reduce_builtin),
    # It holds a lock before Python 3.12.
    (functools.cached_property, lambda p: (type(p), (p.func,), {"attrname": p.attrname})),
    # A copy of these would not be the real thing.
    (type(os.environ), lambda _: (pkgutil.resolve_name, ("os:environ",))),
    (type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))),
    (multiprocessing.connection.Connection, refuse_connection),
]
