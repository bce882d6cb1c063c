"""The pickler decides what is sent by name, by value or by token, and preserves shared memory."""

import functools
import inspect
import io
import linecache
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeVar

import cloudpickle
import torch

from torchfoo._payload.pickling import definitions, reducers, scripts, views
from torchfoo._payload.pickling.reducers import Deferred, Packing, Purpose
from torchfoo._system.devices import on_cpu
from torchfoo._system.private import pytorch

_INLINE_STORAGE = 1 << 14
_INLINE_BUFFER = 1 << 16
_HEAP_TYPE = 1 << 9  # the flag of a class that isn't built in
# Our functions that rebuild a definition. Working out that they go by name would take a while.
_IN_EVERY_CALL = frozenset(map(id, (scripts.stand_in, *definitions.REBUILDERS)))

P = TypeVar("P", bound="Pickler")


class Keys(Protocol):
    """A `Keys` object names the objects that the other side already has."""

    def key_of(self, obj: Any) -> Any:
        """Return the object's key, or `None` if the object has to be pickled."""

    def for_probe(self) -> "Keys":
        """Return a `Keys` for a trial pickle, which gives the same keys but records separately."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler leaves large storages and buffers out of the pickle, and lists them.

    The `known` definitions are those that the other side has; they go as tokens. `main` is the
    script's namespace, in the caller. Only a `KeyedPickler` uses `keys`. Each `dump` adds a part.
    """

    def __init__(
        self,
        purpose: Purpose,
        known: Container[Any] = (),
        share: bool = False,
        main: dict[str, Any] | None = None,
        keys: Keys | None = None,
        is_single_rank: bool = False,
    ) -> None:
        self.keys = keys
        self.file = self.new_file()
        self.buffers = buffers = list[memoryview]()

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _INLINE_BUFFER:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(self.file, protocol=5, buffer_callback=keep_inline)
        self.packing = Packing(purpose, share, is_single_rank, can_pickle)
        self.parts = 0
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.definitions: list[Any] = []  # those sent by value
        self.sources: dict[str, list[str]] = {}
        self.globals: set[tuple[str, str]] = set()  # scripts' names that the definitions use
        self.named: list[Any] = []  # the functions, classes and modules sent by name
        self.classes: set[type] = set()  # of all objects but the built-in ones
        self.assigned: set[tuple[str, str]] = set()  # scripts' names that they may assign
        # This tells by its id whether a definition is one that a rank's import won't have.
        self.by_value: Callable[[int], bool] = lambda key: False
        self.words: set[str] = set()  # strings among the arguments, which may name a global
        self.finds_globals = False
        self._purpose = purpose
        self._known = known
        self._main = main
        self._replacements: dict[int, tuple[Any, Deferred]] = {}

    def new_file(self) -> io.BytesIO:
        """Return the file to write the pickle to."""
        return io.BytesIO()

    def dump(self, obj: Any) -> None:
        """Pickle the object as the next part."""
        super().dump(obj)
        self.parts += 1

    def probe(self, kind: type[P]) -> P:
        """Return an empty pickler of class `kind` that works like this one, for a trial pickle."""
        keys = self.keys and self.keys.for_probe()
        probe = kind(
            self._purpose, self._known, True, self._main, keys, self.packing.is_single_rank
        )
        probe.by_value = self.by_value
        return probe

    def can_pickle(self, obj: object) -> bool:
        """Return whether a trial pickle of the object succeeds."""
        try:
            self.probe(type(self)).dump(obj)
        except Exception:
            return False
        return True

    def reducer_override(self, obj: Any) -> Any:
        """Reduce definitions, modules, storages, and the classes that `reducers` has rules for."""
        kind: Any = type(obj)
        if kind is Deferred or id(obj) in _IN_EVERY_CALL:
            return NotImplemented
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj)
        if issubclass(kind, ModuleType):
            return self._reduce_module(obj)
        if kind is torch.TypedStorage or kind is torch.UntypedStorage:
            return self._reduce_storage(obj)
        if kind is reducers.LRU_CACHE and scripts.is_script(obj.__module__):
            return _new_cached, (obj.__wrapped__, obj.cache_parameters())
        self.classes.add(kind)
        rule = reducers.rule_for(kind)
        return NotImplemented if rule is None else rule(obj, self.packing)

    def _once(self, obj: object, func: Callable[..., Any], *args: Any) -> Deferred:
        """Return the `Deferred` that replaces `obj`. Each mention unpickles as the same object."""
        if id(obj) not in self._replacements:
            self._replacements[id(obj)] = obj, Deferred(func, *args)
        return self._replacements[id(obj)][1]

    def namespace(self, module: str) -> dict[str, Any]:
        """Return the globals of the module with this name, or an empty dict."""
        return scripts.namespace_of(module, self._main)

    def script_of(self, namespace: dict[str, Any]) -> Deferred | None:
        """Return what unpickles as the globals of this script's stand-in module in a rank.

        Return `None` if the namespace isn't a script's, or if this pickle is a rank's answer.
        """
        name = namespace.get("__name__", "")
        is_real = namespace is self.namespace(name)
        if self._purpose is Purpose.FROM_RANK or not is_real or not scripts.is_script(name):
            return None
        return self._once(namespace, vars, Deferred(scripts.stand_in, name, _header(namespace)))

    def _goes_by_name(self, obj: Any) -> bool:
        # Under a launcher, every rank has run the script, and so an answer can name its parts.
        other_side_lacks_scripts = self._purpose is not Purpose.FROM_RANK or scripts.in_started_rank
        if self.by_value(id(obj)) or (other_side_lacks_scripts and scripts.is_from_script(obj)):
            return False
        return scripts.find_by_name(obj) is obj

    def _reduce_definition(self, obj: Any) -> Any:
        if self._goes_by_name(obj):
            self.named.append(obj)
            return NotImplemented
        if obj in self._known:
            return definitions.look_up, (definitions.token_of(obj),)
        if type(obj) is not FunctionType:
            return self._reduce_class(obj)
        self.definitions.append(obj)
        return self._reduce_function(obj)

    def _reduce_class(self, obj: type) -> Any:
        if not obj.__flags__ & _HEAP_TYPE:
            return super().reducer_override(obj)
        installed = not scripts.is_users(obj.__module__) and self._purpose is not Purpose.FROM_RANK
        if installed and scripts.is_user_code(scripts.find_by_name(obj)):
            # The user has replaced it. A rank unpickles a call before it makes that patch.
            return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
        if obj.__module__ == "builtins":  # pytest's Skipped and Failed hide their module
            for name, module in sys.modules.copy().items():
                if type(module) is ModuleType and vars(module).get(obj.__name__) is obj:
                    return pkgutil.resolve_name, (f"{name}:{obj.__name__}",)
        self.definitions.append(obj)
        real = self.namespace(obj.__module__)
        namespace = self.script_of(real)
        if not namespace:
            return definitions.reduce_class(obj, None)
        names = [obj.__name__] if real.get(obj.__name__) is obj else []
        if "annotations" in real:  # from __future__: `get_type_hints` looks their words up
            text = " ".join(map(str, inspect.get_annotations(obj).values()))
            names += re.findall(r"(?<![.'\w])\w+", text)
        return definitions.reduce_class(obj, self._globals(real, namespace, names))

    def _reduce_function(self, func: FunctionType) -> Any:
        """Reduce a function by value.

        Its globals will be a script's stand-in, an imported module's, or a copy.
        """
        real = func.__globals__
        code = func.__code__
        names = list(scripts.global_names(code))
        used = [*map(real.get, names), *definitions.closure_of(func).values()]
        module = scripts.home(func)
        copies_globals = (
            scripts.is_users if self._purpose is Purpose.FROM_RANK else scripts.is_script
        )
        namespace = self.script_of(real)
        if namespace:
            self.sources[code.co_filename] = linecache.getlines(code.co_filename)
            if real.get(func.__name__) is func:
                names.append(func.__name__)  # plain pickle, as in DataLoader, goes by name
            assigned = scripts.assigned_globals(code)
            self.assigned.update((real["__name__"], name) for name in assigned)
            # A rank needs the old value to tell whether it has changed it.
            names += [name for name in assigned if name in real and reducers.is_atom(real[name])]
            if not scripts.FINDS_GLOBALS.isdisjoint(names):
                self.finds_globals = True  # so send any global that it might spell out
                names += [*scripts.words_in(code), *self.words]
                names += [k for k, v in real.items() if type(v) in (int, float, bool)]
        elif module and not copies_globals(module.__name__):
            namespace = self._once(real, vars, module)
            names = []
        else:
            namespace = self._once(real, dict, _header(real))
        cells: Any = tuple(
            self._once(cell, definitions.new_cell) for cell in func.__closure__ or ()
        )
        cells = cells or None  # as in a plain function, or `datasets` fingerprints it again
        needs = _submodules(used, scripts.words_in(code)), self._globals(real, namespace, names)
        return definitions.reduce_function(func, namespace, cells, needs)

    def _globals(self, real: dict[str, Any], namespace: Deferred, names: list[str]) -> Any:
        """Return what, as it is unpickled, puts the named `real` globals in `namespace`."""
        names = [name for name in names if name in real and name != "__builtins__"]
        if self.script_of(real):
            self.globals.update((real["__name__"], name) for name in names)
            if self._purpose is Purpose.UNREFERENCED:  # the small ones are packed one by one
                return None
        return Deferred(definitions.define, namespace, {name: real[name] for name in names})

    def _reduce_module(self, module: ModuleType) -> Any:
        name = module.__name__
        self.named.append(module)
        if self._purpose is not Purpose.FROM_RANK and scripts.is_script(name):
            if name in cloudpickle.list_registry_pickle_by_value():
                content = {k: v for k, v in vars(module).items() if not k.startswith("__")}
                return scripts.stand_in, (name, _header(vars(module))), content
            return scripts.stand_in, (name, _header(vars(module)))
        if type(module) is not ModuleType:  # like torch.backends.cudnn
            return pkgutil.resolve_name, (name,)
        return NotImplemented

    def _reduce_storage(self, storage: Any) -> Any:
        untyped, dtype = pytorch.untyped(storage)
        key = pytorch.storage_identity(untyped)
        if not untyped.resizable() and untyped.device.type == "cpu":
            self.packing.numpy_storages[key] = untyped
        stays_shared = self.packing.share and untyped.device.type == "cpu" and untyped.is_shared()
        base_array = self.packing.base_arrays.get(key)
        is_large = untyped.nbytes() >= _INLINE_STORAGE
        if stays_shared or (is_large and base_array is None):
            self.storages[key] = untyped
            return pytorch.typed, (Deferred(stored, key), dtype)
        if key not in self._replacements:
            self._replacements[key] = untyped, _inline_storage(untyped, base_array)
        return pytorch.typed, (self._replacements[key][1], dtype)


class KeyedPickler(Pickler):
    """This pickler sends a key in place of each object that the other side already has.

    It is a separate class, since asking about every object makes pickling slower.
    """

    @property
    def persistent_id(self) -> Callable[[Any], Any]:
        """Return the function that gives an object's key."""
        assert self.keys
        return self.keys.key_of


class _SmallFile(io.BytesIO):
    """This in-memory file has a size limit."""

    def write(self, data: Any) -> int:
        """Write the data, or raise `OverflowError` if it would exceed the limit."""
        if self.tell() + memoryview(data).nbytes > _INLINE_BUFFER:
            raise OverflowError
        return super().write(data)


class SmallPickler(KeyedPickler):
    """This pickler raises `OverflowError` as soon as its pickle proves large."""

    new_file = _SmallFile

    def persistent_id(self, obj: Any) -> Any:
        """Return the object's key, or raise if a large storage or buffer has been met."""
        if self.storages or self.buffers:
            raise OverflowError
        return self.keys.key_of(obj) if self.keys else None

    def dump(self, obj: Any) -> None:
        """Pickle the object, and raise `OverflowError` if it is large."""
        super().dump(obj)
        self.persistent_id(None)


def _inline_storage(storage: torch.UntypedStorage, base_array: Any) -> Deferred:
    """Return what unpickles as the storage. It views `base_array`, unless that is `None`."""
    if base_array is not None:
        offset = storage.data_ptr() - base_array.ctypes.data
        return Deferred(views.storage_in, base_array, offset, storage.nbytes())
    data = reducers.copy_bytes(on_cpu(storage))
    return Deferred(stored, data, storage.device.type)


def _header(namespace: dict[str, Any]) -> dict[str, Any]:
    names = ("__name__", "__file__", "__package__", "__path__")
    return {name: namespace[name] for name in names if name in namespace}


def _submodules(values: Iterable[Any], words: frozenset[str]) -> list[Any]:
    """Return the submodules, lazy or not, that code with these `words` needs imported.

    `import a.b` binds only `a`, so code that says `a.b` needs that import too.
    """
    found = [value for value in values if issubclass(type(value), ModuleType)]
    start = len(found)
    for module in found:  # it grows meanwhile
        inner = (sys.modules.get(f"{module.__name__}.{word}") for word in words)
        found += [each for each in inner if type(each) is ModuleType and each not in found]
    lazy = [name for name in getattr(sys, "lazy_modules", ()) if words.issuperset(name.split("."))]
    return found[start:] + [Deferred(reducers.import_lazily, f"lazy import {n}") for n in lazy]


def _new_cached(func: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(func)


def stored(*where: Any) -> torch.UntypedStorage:
    """Stand for a storage in a pickle. `payloads.unpack` replaces this with its own lookup."""
    raise pickle.UnpicklingError("only torchfoo can load this pickle")


def can_pickle(obj: object) -> bool:
    """Return whether the object can be pickled as a value for the ranks."""
    return Pickler(Purpose.TO_RANKS).can_pickle(obj)
