"""These reducers pickle the kinds of object on which plain pickle fails or loses something."""

import builtins
import contextvars
import ctypes
import dataclasses
import functools
import io
import marshal
import multiprocessing.connection
import os
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NoReturn, cast

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from torchfoo._payload.pickling import views
from torchfoo._system.devices import as_tensor
from torchfoo._system.private import cpython, libraries, pytorch
from torchfoo._train import per_rank
from torchfoo._train.current_rank import current_device, is_device_marker
from torchfoo._train.models.optimizers import follow_parameters

LRU_CACHE = type(functools.cache(len))
ATOMS = frozenset(map(id, (str, int, float, bool, bytes, complex, type(None))))
# The exceptions whose parts are being tried. One of those parts may lead back to its exception.
_being_tried = contextvars.ContextVar[frozenset[int]]("being_tried", default=frozenset())
_REAL_FILES = io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO
_SHARDED = {"DTensor", "ShardedTensor", "FSDPModule", "FullyShardedDataParallel"}


def is_atom(value: object) -> bool:
    """Return whether the value is exactly a built-in number, string, bytes, bool or `None`.

    Classes are compared by id, since hashing a class may run the code of its metaclass.
    """
    return id(type(value)) in ATOMS


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    """Set each of the attributes on the object."""
    for name, value in attributes.items():
        setattr(obj, name, value)


def as_array(storage: Any) -> Any:
    """Return a numpy view of a CPU storage's bytes."""
    # Through a slice, since `numpy()` forbids resizing the storage that it is called on.
    return as_tensor(storage[:]).numpy()


def copy_bytes(storage: torch.UntypedStorage) -> bytes:
    """Return a copy of a CPU storage's bytes. For a small one, that is quicker than `as_array`."""
    return ctypes.string_at(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else b""


def is_sharded(kind: type) -> bool:
    """Return whether this is one of torch's sharded tensor or module classes.

    Classes are compared by name, since importing them is slow.
    """
    return any(c.__name__ in _SHARDED and c.__module__.startswith("torch.") for c in kind.__mro__)


def is_trainer(kind: type) -> bool:
    """Return whether the class derives from one of `libraries.TRAINERS`."""
    return any(f"{c.__module__}.{c.__name__}" in libraries.TRAINERS for c in kind.__mro__)


class Purpose(Enum):
    """A purpose says what a pickle is made for."""

    CALL = "a call, with the values of the user's modules"
    UNREFERENCED = "the script's definitions that a call doesn't refer to"
    TO_RANKS = "a value for the ranks, in mid-call"
    FROM_RANK = "a value from a rank"


@dataclasses.dataclass
class Packing:
    """This holds what the reducers need to know about the current pickle, and what they record."""

    purpose: Purpose
    share: bool  # the ranks are on this host
    is_single_rank: bool  # there is only one rank
    can_pickle: Callable[[Any], bool]
    copies_small_views: bool = False  # a small view goes without the rest of its storage
    resizable: set[int] = dataclasses.field(default_factory=set)  # storages not to be mapped
    in_models: set[int] = dataclasses.field(default_factory=set)  # ids of models' tensors
    tensors: list[Any] = dataclasses.field(default_factory=list)  # that require grad
    optimizers: list[Any] = dataclasses.field(default_factory=list)
    arrays: list[Any] = dataclasses.field(default_factory=list)
    # This is the result of `views.base_arrays_of`.
    base_arrays: dict[int, Any] = dataclasses.field(default_factory=dict)
    once_averaged: list[Any] = dataclasses.field(default_factory=list)  # modules averaged before
    # numpy may view these storages.
    numpy_storages: dict[int, Any] = dataclasses.field(default_factory=dict)

    def sendable(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Return `extras`, without the unpicklable ones if this pickle is a rank's answer.

        A hook that can't be pickled fails a call, but mustn't cost a run its result.
        """
        if self.purpose is not Purpose.FROM_RANK:
            return extras
        return {name: value for name, value in extras.items() if self.can_pickle(value)}


class Deferred:
    """This object unpickles as `func(*args)`."""

    def __init__(self, func: Callable[..., Any], *args: Any) -> None:
        self.func = func
        self.args = args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


class Copy:
    """This object unpickles as a copy of `obj`, even though the other side has `obj` itself."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __reduce__(self) -> Any:
        return self.obj.__reduce_ex__(5)


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor on the same memory, whatever the class of `tensor`."""
    with pytorch.without_modes():
        return torch.Tensor.detach(tensor)


def _pickles_like(kind: type, base: type) -> bool:
    """Return whether a subclass inherits all of its pickling methods from `base`."""
    methods = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)


def _reduce_array(array: Any, packing: Packing) -> Any:
    if id(array) in packing.base_arrays:
        return views.reduce_view(array, packing.base_arrays[id(array)])
    if type(array) is not numpy.ndarray:
        return _reduce_array_subclass(array, packing)
    packing.arrays.append(array)
    return NotImplemented


def _reduce_array_subclass(array: Any, packing: Packing) -> Any:
    """Reduce an array with its attributes, which numpy drops or, for a masked array, remakes."""
    bases: list[type] = [numpy.ndarray]
    if "numpy.ma" in sys.modules:  # numpy imports it at first use, which is slow
        bases.append(numpy.ma.MaskedArray)
    pickles_like_numpy = any(_pickles_like(type(array), base) for base in bases)
    if not (pickles_like_numpy and getattr(array, "__dict__", None)):
        return NotImplemented
    make, args, data = cast(tuple[Any, ...], numpy.ndarray.__reduce__(array))
    attributes = packing.sendable(dict(vars(array)))
    return make, args, (data, attributes), None, None, _fill_array


def _fill_array(array: Any, state: tuple[Any, dict[str, Any]]) -> None:
    data, attributes = state
    numpy.ndarray.__setstate__(array, data)
    vars(array).update(attributes)


def _reduce_memmap(array: Any, packing: Packing) -> Any:
    """Reduce a memmap so that, on the same host, its file is mapped again and not copied."""
    base_array = array
    while isinstance(base_array.base, numpy.ndarray):
        base_array = base_array.base
    mapped = array.filename and array.mode != "c" and os.path.exists(array.filename)
    if not (packing.share and mapped and array.size):
        return NotImplemented
    start = base_array.offset + array.ctypes.data - base_array.ctypes.data
    mode = "r" if array.mode == "r" else "r+"  # "w+" would empty the file
    file = Deferred(numpy.memmap, array.filename, "u1", mode)
    return _memmap_view, (array.shape, array.dtype, file, start, array.strides)


def _memmap_view(*layout: Any) -> Any:
    return numpy.ndarray.__new__(numpy.memmap, *layout)


def _reduce_dict_subclass(mapping: Any, packing: Packing) -> Any:
    """Reduce a dict with `self.__dict__ = self`, whose items and attributes pickle would split."""
    kind = type(mapping)
    if not _pickles_like(kind, dict) or not kind.__dictoffset__:
        return NotImplemented
    if object.__getattribute__(mapping, "__dict__") is not mapping:
        return NotImplemented
    return dict.__new__, (kind,), dict(dict.items(mapping)), None, None, _fill_attributes


def _fill_attributes(mapping: Any, items: dict[Any, Any]) -> None:
    dict.update(mapping, items)
    object.__setattr__(mapping, "__dict__", mapping)


def _reduce_builtin(func: Any, packing: Packing) -> Any:
    """Reduce a built-in function by name alone, where plain pickle would fail.

    The script may have patched that name, and some built-ins of older torch versions don't pickle.
    """
    if func.__module__ not in sys.modules:
        return NotImplemented
    patched = getattr(func.__self__, func.__name__, func) is not func
    owner = type(func.__self__)
    if owner.__name__ == "PyCapsule" or (owner is ModuleType and patched):
        return pkgutil.resolve_name, (f"{func.__module__}:{func.__name__}",)
    return NotImplemented


def _reduce_exception(error: BaseException, packing: Packing) -> Any:
    # Pickle would call the class with `args`, which few classes' `__init__` expects.
    kind = type(error)
    base = next(cls for cls in kind.__mro__ if vars(builtins).get(cls.__name__) is cls)
    if kind.__reduce__ is not base.__reduce__ or hasattr(error, "exceptions"):
        return NotImplemented
    _, args, *state = cast(tuple[Any, ...], base.__reduce__(error))
    if id(error) in _being_tried.get():
        return tuple, ()
    before = _being_tried.set(_being_tried.get() | {id(error)})
    try:
        args = tuple(arg if packing.can_pickle(arg) else repr(arg) for arg in args)
        kept = {name: value for name, value in dict(*state).items() if packing.can_pickle(value)}
    finally:
        _being_tried.reset(before)
    return _new_exception, (kind, base, args), kept


def _new_exception(kind: type, base: Any, args: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _reduce_file(file: Any, packing: Packing) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if not isinstance(file, _REAL_FILES):
        return NotImplemented
    if (
        file.closed
        or packing.purpose is Purpose.UNREFERENCED
        or not (file.seekable() or file.writable())
    ):
        refuse("it is a closed file, or a stream that only this process can read")
    if file.writable():
        refuse("it is open for writing, and what is written to a copy would be lost")
    name = getattr(file, "name", "")
    return _open_again, _contents_of_file(file, name, packing.share)


def _contents_of_file(file: Any, name: object, is_same_host: bool) -> tuple[Any, ...]:
    """Return the arguments for `_open_again`."""
    position = position_in(file)
    is_text = isinstance(file, io.TextIOWrapper)
    raw = file.buffer if is_text else file  # it may also be one that decompresses
    path = os.path.abspath(name) if is_same_host and isinstance(name, str) else ""
    is_here = os.path.exists(path) and isinstance(raw, _REAL_FILES) and _is_same_file(raw, path)
    try:
        file.seek(0)
        decoding = (file.encoding, file.errors, cpython.newline_of(file)) if is_text else None
        return path if is_here else raw.read(), name, decoding, position
    finally:
        file.seek(position)


def position_in(file: Any) -> int:
    """Return `file.tell()`, which a text file refuses after `next` unless it is read again."""
    with suppress(OSError):
        return file.tell()
    unread = len(file.read())
    file.seek(0)
    length = len(file.read())
    file.seek(0)
    file.read(length - unread)
    return file.tell()


def _is_same_file(file: Any, path: str) -> bool:
    return os.path.samestat(os.stat(path), os.fstat(file.fileno()))


class FileCopy(io.BytesIO):
    """This in-memory copy replaces a file open for reading, where the file can't be reopened."""


def _open_again(source: str | bytes, name: object, decoding: Any, position: int) -> Any:
    """Open a path or a copy of a file's content, so that the caller's offsets hold in it."""
    file: Any = open(source, "rb") if isinstance(source, str) else FileCopy(source)  # noqa: SIM115
    if isinstance(source, bytes):
        file.name = name
    if decoding:
        file = io.TextIOWrapper(file, *decoding)
    file.seek(position)
    return file


def _reduce_weakref(reference: Any, packing: Packing) -> Any:
    """Reduce a live weak reference with its target. A scheduler holds its optimizer by one."""
    target = reference()
    return NotImplemented if target is None else (weakref.ref, (target,))


def import_lazily(statement: str) -> Any:
    """Run a lazy import statement, and return what it binds."""
    namespace = dict[str, Any]()
    exec(statement, namespace)
    return namespace.popitem()[1]


def _reduce_training_arguments(arguments: Any, packing: Packing) -> Any:
    if packing.purpose is Purpose.FROM_RANK:
        return NotImplemented
    if packing.purpose is Purpose.UNREFERENCED:
        refuse("unpickling it in mid-call would reset accelerate")
    state = {k: v for k, v in vars(arguments).items() if k not in libraries.PROCESS_ATTRIBUTES}
    return object.__new__, (type(arguments),), state, None, None, _set_up_devices


def _set_up_devices(arguments: Any, state: dict[str, Any]) -> Any:
    vars(arguments).update(state, distributed_state=None)
    return arguments.device


def _reduce_trainer(trainer: Any, packing: Packing) -> Any:
    """Refuse a trainer whose copies would each train alone.

    Such a trainer looked for other processes when it was created, and found none.
    """
    strategy = getattr(trainer, "strategy", None)
    expects_others = getattr(strategy, "world_size", 1) > 1  # Lightning's, with several devices
    if packing.purpose is Purpose.FROM_RANK or packing.is_single_rank or expects_others:
        return NotImplemented
    name = type(trainer).__name__
    refuse(f"each rank's copy of this {name} would train alone; make it inside the function")


def _reduce_singleton(name: str, obj: object, packing: Packing) -> Any:
    if pkgutil.resolve_name(name) is obj:
        return (pkgutil.resolve_name, (name,))
    return NotImplemented


def refuse(reason: str, *_: object) -> NoReturn:
    """Raise `PicklingError` with this reason."""
    raise pickle.PicklingError(reason)


def _is_small_view(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _reduce_tensor(tensor: torch.Tensor, packing: Packing) -> Any:
    kind = type(tensor)
    # torch's own pickling of a lazy tensor drops its dtype and device.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parameter.py#L170
    if torch.nn.parameter.is_lazy(tensor):
        return _new_lazy, (kind, data_of(tensor), tensor.requires_grad)
    if packing.copies_small_views and _is_small_view(tensor) and not vars(tensor):
        stays_shared = packing.share and tensor.is_cpu and tensor.is_shared()
        if not stays_shared:
            return _identity, (tensor.detach().clone().requires_grad_(tensor.requires_grad),)
    extras = packing.sendable(
        {name: hooks for name, hooks in pytorch.hooks(tensor).items() if hooks}
    )
    if tensor.requires_grad:
        packing.tensors.append(tensor)
    if tensor.is_leaf and tensor.grad is not None:  # a weight that was frozen may still have one
        extras["grad"] = tensor.grad
    plain = kind is torch.Tensor or kind.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__
    if not plain or (kind in (torch.Tensor, torch.nn.Parameter) and not extras):
        return NotImplemented
    args = kind, tensor.data, tensor.requires_grad
    return pytorch.new_leaf, args, {**vars(tensor), **extras}, None, None, set_attributes


def _new_lazy(kind: Any, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return kind(requires_grad, data.device, data.dtype)


def _reduce_frame(frame: Any, packing: Packing) -> Any:
    if packing.purpose is Purpose.CALL:
        libraries.unshare_frame(frame)
    return NotImplemented


def _reduce_model(model: torch.nn.Module, packing: Packing) -> Any:
    if isinstance(model, DistributedDataParallel):
        return _identity, (model.module,)
    if id(model) in per_rank.once_averaged:
        packing.once_averaged.append(model)
    reduced: Any = NotImplemented
    # A parametrized model has a class of its own, which refuses to be pickled.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/utils/parametrize.py#L370
    if pytorch.is_parametrized(model):
        kind: Any = parametrize.type_before_parametrizations(model)
        names = list(model.parametrizations)  # type: ignore[arg-type]
        reduced = pytorch.new_parametrized, (kind, names), kind.__getstate__(model)
    compiled = pytorch.compiled_in_place(model)  # torch's pickling drops it
    if compiled and packing.purpose is not Purpose.FROM_RANK:
        usual: Any = model.__reduce_ex__(5) if reduced is NotImplemented else reduced
        make, args, state, *rest = usual
        if type(state) is dict:
            reduced = (make, args, state | compiled, *rest)
    parameters = list(model.parameters(recurse=False))
    packing.in_models.update(map(id, parameters))
    for value in vars(model).values():  # weight_norm and RNNs keep tensors that they compute
        packing.in_models.update(map(id, value if type(value) is list else [value]))
    # A mapped storage can't be resized, which observers and sharding do to these.
    for tensor in (*(p for p in parameters if p.requires_grad), *model.buffers(recurse=False)):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            packing.resizable.add(pytorch.storage_identity(tensor.untyped_storage()))
    return reduced


def _identity(obj: Any) -> Any:
    return obj


def _reduce_optimizer(optimizer: torch.optim.Optimizer, packing: Packing) -> Any:
    kind = type(optimizer)
    packing.optimizers.append(optimizer)
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    if any(getattr(kind, name) is not getattr(torch.optim.Optimizer, name) for name in methods):
        return NotImplemented
    state = optimizer.__getstate__()
    extras = packing.sendable({k: v for k, v in vars(optimizer).items() if k not in state})
    args = kind, pytorch.hooked_classes(kind)
    return pytorch.new_optimizer, args, {**state, **extras}, None, None, _fill_optimizer


def _fill_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    optimizer.__setstate__(state)
    follow_parameters(optimizer)


def _reduce_device(device: torch.device, packing: Packing) -> Any:
    if is_device_marker(device) and packing.purpose is not Purpose.FROM_RANK:
        return current_device, ()
    return NotImplemented


def refuse_sharded(obj: object, packing: Packing) -> Any:
    """Raise `PicklingError`, saying how to gather the sharded object first."""
    refuse(
        f"a {type(obj).__name__} holds only this rank's shard. Gather it on every rank first, with "
        "tensor.full_tensor() or torch.distributed.checkpoint.state_dict.get_model_state_dict("
        "model, options=StateDictOptions(full_state_dict=True))"
    )


Rule = Callable[[Any, Packing], Any]

# By class, or by the full name of a class that shouldn't be imported.
RULES: dict[type | str, Rule] = {
    # cloudpickle drops a code object's file name, and tracebacks lose their lines.
    CodeType: lambda code, _: (marshal.loads, (marshal.dumps(code),)),
    BuiltinFunctionType: _reduce_builtin,
    BaseException: _reduce_exception,
    io.IOBase.__base__: _reduce_file,  # type: ignore[dict-item]
    weakref.ref: _reduce_weakref,
    cpython.LAZY_IMPORT: lambda lazy, _: (import_lazily, (cpython.lazy_statement(lazy),)),
    dict: _reduce_dict_subclass,  # pickle never asks about a plain one
    numpy.ndarray: _reduce_array,
    numpy.memmap: _reduce_memmap,
    # It holds a lock before Python 3.12.
    functools.cached_property: lambda p, _: (type(p), (p.func,), {"attrname": p.attrname}),
    # A copy of these would not be the real thing.
    type(os.environ): functools.partial(_reduce_singleton, "os:environ"),
    type(dataclasses.MISSING): functools.partial(_reduce_singleton, "dataclasses:MISSING"),
    **{k: functools.partial(_reduce_singleton, name) for k, name in libraries.SINGLETONS.items()},
    multiprocessing.connection.Connection: functools.partial(
        refuse, "a Pipe's end works only in the process that has it open"
    ),
    libraries.OPTUNA_TRIAL: functools.partial(
        refuse, "an Optuna trial's suggestions and reports would be lost on a copy"
    ),
    libraries.ABSL_FLAG: lambda flag, _: (object.__new__, (type(flag),), vars(flag)),
    **dict.fromkeys(libraries.TRAINERS, _reduce_trainer),
    torch.device: _reduce_device,
    torch.Tensor: _reduce_tensor,
    torch.nn.Module: _reduce_model,
    torch.optim.Optimizer: _reduce_optimizer,
    libraries.TRAINING_ARGUMENTS: _reduce_training_arguments,
    libraries.PANDAS_FRAME: _reduce_frame,
}


_RULES_BY_ID = {id(key): rule for key, rule in RULES.items() if isinstance(key, type)}


def _find_rule(kind: type) -> Rule | None:
    """Return the reducer for a class, or `None`.

    Classes are looked up by id, since hashing a class may run the code of its metaclass.
    """
    if is_sharded(kind):
        return refuse_sharded
    for cls in kind.__mro__:
        rule = _RULES_BY_ID.get(id(cls)) or RULES.get(f"{cls.__module__}.{cls.__name__}")
        if rule:
            return rule
    return None


rule_for = functools.lru_cache(maxsize=256)(_find_rule)


def is_per_process(kind: type) -> bool:
    """Return whether instances of `kind` are refused, or arrive as anything but a copy."""
    copying = (
        *(_reduce_tensor, _reduce_model, _reduce_optimizer, _reduce_device),
        *(_reduce_exception, _reduce_array, _reduce_memmap, _reduce_training_arguments),
        *(_reduce_dict_subclass, _reduce_frame),
    )
    if kind is io.StringIO or kind is io.BytesIO:
        return False
    return _find_rule(kind) not in (None, *copying)
