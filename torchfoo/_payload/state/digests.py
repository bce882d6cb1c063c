"""This module hashes values, so that equal values get the same digest in every process."""

import copyreg
import functools
import hashlib
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from torchfoo._payload.pickling import definitions, reducers, scripts
from torchfoo._payload.pickling.reducers import ATOMS
from torchfoo._payload.state import memory, parts, stale
from torchfoo._payload.state.snapshot import storage_of

_PICKLED_AS_THEY_ARE = ATOMS | {id(tuple)}
_CONTAINERS = {id(list), id(dict)}


class Digest:
    """The digest of a value and of everything that it refers to.

    Attributes:
        value: The digest itself.
        size: The number of bytes that were hashed.
        definitions: The functions, classes and modules that the value holds.
        mutables: The number of objects in it that can change.
    """

    def __init__(
        self, value: Any, files: memory.MappedFiles, stand_in: Callable[[Any], Any] | None = None
    ) -> None:
        """Hash the value. `stand_in` may give something else to hash in place of an object."""
        self._stand_in = stand_in
        self.size = 0
        self.definitions: list[Any] = []
        self.mutables = 0
        self._files = files
        self._seen: dict[int, tuple[int, Any]] = {}
        try:
            self.value = self._hash(value, has_memo=False)
        except (ValueError, RecursionError):  # a list or a dict holds itself
            self._seen.clear()
            self.value = self._hash(value, has_memo=True)

    def _hash(self, value: Any, has_memo: bool) -> bytes:
        """Hash the value's pickle. With a memo, the hash depends on which strings are shared."""
        self._sha = hashlib.sha1(usedforsecurity=False)
        pickler = _Pickler(self, self._describe)
        pickler.fast = not has_memo
        pickler.dump(value)
        self._seen.clear()
        return self._sha.digest()

    def write(self, data: Any) -> None:
        """Hash the next bytes of the pickle. The pickler uses this object as its file."""
        self.size += memoryview(data).nbytes
        self._sha.update(data)

    def _describe(self, obj: Any) -> Any:
        """Return what to pickle in place of the object, or `None` to pickle the object itself."""
        kind = type(obj)
        if id(kind) in _PICKLED_AS_THEY_ARE:
            return None
        if self._stand_in and (other := self._stand_in(obj)) is not None:
            return other
        if id(kind) in _CONTAINERS:
            self.mutables += 1
            return None
        if kind is CodeType:
            return (_digest_of_code(obj),)
        if issubclass(kind, type | ModuleType):
            self.definitions.append(obj)
            return (name_of(obj),)
        if kind is FunctionType and not scripts.is_user_code(obj):
            return obj.__module__, obj.__qualname__
        if id(obj) in self._seen:
            return (self._seen[id(obj)][0],)
        self._seen[id(obj)] = len(self._seen), obj
        if kind is FunctionType:
            self.definitions.append(obj)
            return obj.__code__, obj.__defaults__, *definitions.closure_of(obj).values()
        self.mutables += parts.kind_of(obj) not in (parts.Kind.FIXED, parts.Kind.IMMUTABLE)
        try:
            return self._contents(obj)
        except Exception:  # it can't be pickled, like a lock or an open file
            return (name_of(kind),)

    def _contents(self, obj: Any) -> tuple[Any, ...]:
        stale.refresh(obj)
        kind = type(obj)
        if kind is set or kind is frozenset:  # their order depends on the process's hash seed
            return kind, *sorted(map(self._sort_key, obj))
        if issubclass(kind, torch.Tensor) and (storage := storage_of(obj)) is not None:
            data = reducers.data_of(obj).resolve_conj().resolve_neg()
            # A small view of a large storage is hashed alone.
            if data.nbytes < storage.nbytes() and not self._files.file_of(storage):
                data = data.clone()
            layout = tuple(data.shape), data.stride(), data.storage_offset(), str(data.dtype)
            return kind, layout, self._bytes(data.untyped_storage()), *vars(obj).items()
        if issubclass(kind, numpy.ndarray) and not parts.plain_view(obj).dtype.hasobject:
            is_masked = hasattr(obj, "mask")
            return kind, obj.shape, obj.dtype.str, self._bytes(obj), is_masked and obj.mask
        if kind is torch.UntypedStorage:
            return (self._bytes(obj),)
        if kind is BuiltinFunctionType and issubclass(type(obj.__self__), ModuleType):
            return obj.__module__, obj.__name__
        reduced = copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(4))(obj)
        if isinstance(reduced, str):
            return (reduced,)
        return *reduced[:3], *(tuple(items or ()) for items in reduced[3:5])

    def _sort_key(self, member: Any) -> str:
        return repr(member) if reducers.is_atom(member) else Digest(member, self._files).value.hex()

    def _bytes(self, obj: Any) -> object:
        """Identify the bytes of a storage or an array. A mapped file isn't read."""
        file = self._files.file_of(obj)
        if file or getattr(obj, "device", None) == torch.device("meta"):
            return file
        self.size += obj.nbytes() if type(obj) is torch.UntypedStorage else obj.nbytes
        return memory.digest(obj)


class _Pickler(pickle.Pickler):
    """A pickler that asks `describe` what to pickle in place of each object."""

    def __init__(self, file: Digest, describe: Callable[[Any], Any]) -> None:
        self._describe = describe
        super().__init__(file, protocol=5)

    @property
    def persistent_id(self) -> Callable[[Any], Any]:
        """Return the `describe` function."""
        return self._describe


def name_of(definition: Any) -> str:
    """Return the full name of a class or a module."""
    if issubclass(type(definition), ModuleType):
        return str(parts.attributes_of(definition).get("__name__"))
    module = parts.class_dict(definition).get("__module__", "")
    return f"{module}.{type.__getattribute__(definition, '__qualname__')}"


@functools.lru_cache(maxsize=8192)
def _digest_of_code(code: CodeType) -> bytes:
    """Hash what the code does, but not its file's name or its line numbers."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    handlers = getattr(code, "co_exceptiontable", b"")
    content = code.co_code, code.co_consts, names, counts, handlers
    return Digest(content, memory.MappedFiles()).value
