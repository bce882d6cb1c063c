"""A digest of all that an object would pickle, for those whose parts can't be read one by one."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import Purpose
from torchfoo._payload.state import memory
from torchfoo._system.private import pytorch


class Digest(bytes):
    """Stands for a part, and is compared by value."""


class _HashingFile(io.BytesIO):
    def __init__(self) -> None:
        self.hash = hashlib.sha1(usedforsecurity=False)

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return 0


class _Fingerprinter(Pickler):
    file: _HashingFile
    new_file = _HashingFile
    is_known: Callable[[Any], bool]
    definitions_met: list[Any]

    def persistent_id(self, obj: Any) -> object:
        if issubclass(type(obj), type | FunctionType | ModuleType):
            self.definitions_met.append(obj)
            if type(obj) is not FunctionType:
                return id(obj)
            return id(obj.__code__)
        if self.is_known(obj):
            return id(obj)
        if type(obj) in (torch.TypedStorage, torch.UntypedStorage):
            storage, _ = pytorch.untyped(obj)
            if self.is_known(storage):
                return id(storage)
            return memory.digest(storage)
        return None


class Fingerprint(NamedTuple):
    digest: Digest
    definitions: list[Any]  # that it has met


def take(value: Any, is_known: Callable[[Any], bool]) -> Fingerprint:
    """It stops at known objects, and at definitions.

    If the value can't be pickled, this is a digest of what came before the failure.
    """
    pickler = _Fingerprinter(Purpose.VALUE, share=True)
    pickler.is_known = is_known
    pickler.definitions_met = []
    with suppress(Exception):
        pickler.dump(value)
    for buffer in pickler.buffers:
        pickler.file.write(buffer)
    return Fingerprint(Digest(pickler.file.hash.digest()), pickler.definitions_met)


def of(value: Any, is_known: Callable[[Any], bool]) -> Digest:
    return take(value, is_known).digest


def leads_to(target: object, value: Any, is_known: Callable[[Any], bool]) -> bool:
    """Whether pickling `value` would meet `target`, before any other known object."""
    met = []

    def note(obj: Any) -> bool:
        if obj is target:
            met.append(obj)
        return is_known(obj)

    take(value, note)
    return bool(met)
