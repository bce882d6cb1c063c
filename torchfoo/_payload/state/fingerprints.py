"""This module hashes an object's pickle, for objects whose parts can't be read one by one."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import Purpose
from torchfoo._payload.state import memory
from torchfoo._system.private import pytorch


class Fingerprint(bytes):
    """The hash of a pickled value, which a snapshot stores in place of the value."""

    known_ids: list[int]  # the ids of the known objects in the value


class _HashingFile(io.BytesIO):
    """A file that hashes what is written to it, and stores nothing."""

    def __init__(self) -> None:
        self.hash = hashlib.sha1(usedforsecurity=False)

    def write(self, data: Any) -> int:
        """Add the data to the hash."""
        self.hash.update(data)
        return 0


class _Fingerprinter(Pickler):
    """A pickler that hashes its output, and stops at known objects and at definitions."""

    file: _HashingFile
    new_file = _HashingFile
    is_known: Callable[[Any], bool]
    known_ids: list[int]

    def persistent_id(self, obj: Any) -> object:
        """Return an id for a definition or a known object, and a digest for any other storage."""
        if issubclass(type(obj), type | FunctionType | ModuleType):
            return id(obj) if type(obj) is not FunctionType else id(obj.__code__)
        if self.is_known(obj):
            self.known_ids.append(id(obj))
            return id(obj)
        if type(obj) in (torch.TypedStorage, torch.UntypedStorage):
            storage, _ = pytorch.untyped(obj)
            if self.is_known(storage):
                self.known_ids.append(id(storage))
                return id(storage)
            return memory.digest(storage)
        return None


def of_each(values: list[Any], is_known: Callable[[Any], bool]) -> Fingerprint:
    """Hash the values one by one, so that an unpicklable one hides no change in the others."""
    each = [of(value, is_known) for value in values]
    digest = Fingerprint(b"".join(each))
    digest.known_ids = [key for one in each for key in one.known_ids]
    return digest


def of(value: Any, is_known: Callable[[Any], bool]) -> Fingerprint:
    """Hash the value's pickle, but stop at known objects and at definitions.

    If the value can't be pickled, this is a digest of what came before the failure.
    """
    pickler = _Fingerprinter(Purpose.TO_RANKS, share=True)
    pickler.is_known = is_known
    pickler.known_ids = []
    with suppress(Exception):
        pickler.dump(value)
    for buffer in pickler.buffers:
        pickler.file.write(buffer)
    digest = Fingerprint(pickler.file.hash.digest())
    digest.known_ids = pickler.known_ids
    return digest


def leads_to(target: object, value: Any, is_known: Callable[[Any], bool]) -> bool:
    """Return whether pickling `value` reaches `target` without passing through a known object."""
    met = []

    def note(obj: Any) -> bool:
        if obj is target:
            met.append(obj)
        return is_known(obj)

    of(value, note)
    return bool(met)
