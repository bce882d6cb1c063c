"""The pickler: users' code, tensors' ties, and the things that plain cloudpickle gets wrong."""

import builtins
import functools
import io
import linecache
import pickle
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, cast

import cloudpickle
import numpy
import torch
from torch.nn.parallel import DistributedDataParallel

from torchfoo._packing import module_state, reducers, scripts
from torchfoo._packing.reducers import Deferred
from torchfoo._private import pickling, torch_tensors

_LRU_CACHE = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves storages and large buffers out of the pickle, and lists them.

    With `known=None` it packs a call: scripts' definitions go by value, and are listed in
    `definitions`. A rank packs its answer with that list as `known`, so that they come back
    by reference, and the caller's own classes stay untouched.
    """

    def __init__(self, file: io.IOBase, known: Sequence[Any] | None, share: bool = True) -> None:
        self.buffers = buffers = list[memoryview]()

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < 1 << 16:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(file, protocol=5, buffer_callback=keep_inline)
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.resizable: set[int] = set()
        self.definitions: list[Any] = []
        self.sources: dict[str, list[str]] = {}
        self._share = share  # the ranks are on this host
        self._outward = known is None
        self._known = {id(obj): index for index, obj in enumerate(known or ())}
        self._namespaces: dict[str, Deferred] = {}

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._known:
            return known_definition, (self._known[id(obj)],)
        kind: Any = type(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        rule = _rule_for(kind)
        return NotImplemented if rule is None else rule(self, obj)

    def _has_name(self, obj: Any) -> bool:
        """Whether an answer can name `obj`: under a launcher, every rank has run the script."""
        if self._outward or scripts.in_started_rank:
            return False
        with suppress(Exception):
            return pkgutil.resolve_name(f"{obj.__module__}:{obj.__qualname__}") is obj
        return False

    def _reduce_class(self, cls: type) -> Any:
        if cls.__module__ == "__main__" and self._has_name(cls):
            return NotImplemented
        if self._outward and scripts.is_script(cls.__module__):
            make, args, state, *tail = pickling.class_by_value(cls)
            reduced = make, args, reducers.with_annotated_names(cls, state), *tail
        else:
            reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:  # by reference
            return reduced
        if cls.__module__ == "builtins":  # pytest's Skipped and Failed hide their module
            for name, module in sys.modules.copy().items():
                if type(module) is ModuleType and vars(module).get(cls.__name__) is cls:
                    return pkgutil.resolve_name, (f"{name}:{cls.__name__}",)
        self.definitions.append(cls)
        return reduced

    def _reduce_function(self, func: FunctionType) -> Any:
        if not self._outward:
            return NotImplemented if self._has_name(func) else super().reducer_override(func)
        if scripts.is_script(func.__module__):
            reduced = pickling.function_by_value(self, func)
        elif (reduced := super().reducer_override(func)) is NotImplemented:
            return reduced
        self.definitions.append(func)
        module = scripts.home(func)
        if module is None:
            return reduced
        script = scripts.is_script(module.__name__)
        if script:
            self.sources[func.__code__.co_filename] = linecache.getlines(func.__code__.co_filename)
        namespace = self._namespaces.setdefault(module.__name__, Deferred(vars, module))
        return pickling.with_globals(reduced, namespace, self._rejoined if script else lambda _: {})

    def _rejoined(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._rejoin(value) for name, value in values.items()}

    def _rejoin(self, value: Any) -> Any:
        name = self._importable.get(id(value)) if module_state.is_updatable(value) else None
        return Deferred(module_state.rejoin, name, value) if name else value

    @functools.cached_property
    def _importable(self) -> dict[int, str]:
        return module_state.importable()

    def _reduce_module(self, module: ModuleType) -> Any:
        name = module.__name__
        if self._outward and scripts.is_script(name):
            header = {
                key: vars(module)[key] for key in ("__file__", "__package__") if key in vars(module)
            }
            if name in cloudpickle.list_registry_pickle_by_value():
                content = {k: v for k, v in vars(module).items() if not k.startswith("__")}
                return scripts.stand_in, (name, header), content
            return scripts.stand_in, (name, header)
        if type(module) is not ModuleType:  # like torch.backends.cudnn
            return pkgutil.resolve_name, (name,)
        return NotImplemented

    def _reduce_storage(self, storage: Any) -> Any:
        untyped, dtype = torch_tensors.untyped(storage)
        key = torch_tensors.storage_identity(untyped)
        self.storages[key] = untyped
        return torch_tensors.typed, (Deferred(stored, key), dtype)

    def _reduce_model(self, model: torch.nn.Module) -> Any:
        if isinstance(model, DistributedDataParallel):
            return _same, (model.module,)
        # A mapped storage can't be resized, which observers and sharding do to these.
        trained = (p for p in model.parameters(recurse=False) if p.requires_grad)
        for tensor in (*trained, *model.buffers(recurse=False)):
            if (
                type(tensor) in (torch.Tensor, torch.nn.Parameter)
                and tensor.layout == torch.strided
            ):
                self.resizable.add(torch_tensors.storage_identity(tensor.untyped_storage()))
        return NotImplemented

    def _reduce_exception(self, error: BaseException) -> Any:
        # Pickle would call the class with `args`, which few classes' `__init__` expects.
        kind = type(error)
        base = next(cls for cls in kind.__mro__ if vars(builtins).get(cls.__name__) is cls)
        if kind.__reduce__ is not base.__reduce__ or hasattr(error, "exceptions"):
            return NotImplemented
        _, args, *state = cast(tuple[Any, ...], base.__reduce__(error))
        args = tuple(arg if can_pickle(arg) else repr(arg) for arg in args)
        kept = {k: v for k, v in dict(*state).items() if v is error or can_pickle(v)}
        return _new_exception, (kind, base, args), kept

    def _reduce_memmap(self, array: Any) -> Any:
        return reducers.reduce_memmap(array) if self._share else NotImplemented

    def _reduce_cached(self, cached: Any) -> Any:
        if not scripts.is_script(cached.__module__):
            return NotImplemented
        self.definitions.append(cached)
        return _new_cached, (cached.__wrapped__, cached.cache_parameters())


_RULES: list[tuple[type, Callable[[Pickler, Any], Any]]] = [
    (FunctionType, Pickler._reduce_function),
    (ModuleType, Pickler._reduce_module),
    (torch.UntypedStorage, Pickler._reduce_storage),
    (torch.TypedStorage, Pickler._reduce_storage),
    (torch.nn.Module, Pickler._reduce_model),
    (BaseException, Pickler._reduce_exception),
    (_LRU_CACHE, Pickler._reduce_cached),
    (numpy.memmap, Pickler._reduce_memmap),
]


@functools.lru_cache(maxsize=256)
def _rule_for(kind: type) -> Callable[[Pickler, Any], Any] | None:
    plain = next((rule for base, rule in reducers.RULES if issubclass(kind, base)), None)
    if plain := reducers.refuse_sharded if reducers.is_sharded(kind) else plain:
        return lambda _, obj: plain(obj)
    return next((rule for base, rule in _RULES if issubclass(kind, base)), None)


def _same(obj: Any) -> Any:
    return obj


def _new_exception(kind: type, base: Any, args: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _new_cached(func: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(func)


def stored(key: int) -> torch.UntypedStorage:
    """Names a storage in a pickle. `Unpickler` puts its own lookup in this one's place."""
    raise pickle.UnpicklingError("only torchfoo can load this pickle")


def known_definition(index: int) -> Any:
    """Names one of the caller's definitions, likewise."""
    raise pickle.UnpicklingError("only torchfoo can load this pickle")


class Unpickler(pickle.Unpickler):
    lookups: dict[str, Callable[[int], Any]]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.lookups:
            return self.lookups[name]
        return super().find_class(module, name)


def can_pickle(obj: object) -> bool:
    try:
        Pickler(io.BytesIO(), None).dump(obj)
    except Exception:
        return False
    return True
