"""Live ranks store the payload of a function that is called again and again with plain arguments.

While nothing in that payload changes, a call sends only its arguments and the payload's slot.
"""

import itertools
import weakref
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import torch

from torchfoo._payload.mirror.changes import Change
from torchfoo._payload.mirror.edit_packer import EditPacker
from torchfoo._payload.mirror.inspection import Global
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import Deferred
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind
from torchfoo._payload.state.pickle_watch import PickleWatch
from torchfoo._protocol.messages import Payload

_CALLS_PER_SWEEP = 16  # a payload that none of these has used is dropped
_MAX_SIZE = 1 << 18  # bytes


class PickledCall(NamedTuple):
    """This holds a call's payload, and what the caller needs in order to send it again."""

    pickler: Pickler
    edit_packer: EditPacker
    payload: Payload
    values: bytes  # a pickled `ModuleValues`
    definitions: set[Any]  # the functions and classes in it
    reached: list[Global]  # the modules' globals that its code may use
    patches: list[Change]
    watched: list[Any]  # the modules' objects whose changes come back
    is_tracked: bool  # the ranks look for changes, in those objects and in the payload's
    may_stay_unpickled: bool  # a rank would notice any change to its copy, so it may reuse that


class StoredCall(NamedTuple):
    """This is a payload that the ranks have stored."""

    func: Any
    slot: int
    pickled: PickledCall
    conditions: object  # all else that the payload depends on
    watch: PickleWatch


class StoredCalls:
    """This lists, in the caller, the payloads that one set of ranks has stored."""

    def __init__(self) -> None:
        self._stored: dict[int, StoredCall] = {}  # by the id of the function, which each holds
        self._calls = 0
        # These two are since the last sweep, and by the function's id too.
        self._used: set[int] = set()
        self._hashes: dict[int, tuple[int, int]] = {}  # the last pickle's, and how often it came

    def note_call(self, func: Any) -> None:
        """Count a call, and now and then let go of unused payloads and the objects in them."""
        self._calls += 1
        self._used.add(id(func))
        if self._calls % _CALLS_PER_SWEEP == 0:
            self._stored = {key: each for key, each in self._stored.items() if key in self._used}
            self._used.clear()
            self._hashes.clear()

    def find(self, func: Any) -> StoredCall | None:
        """Return the function's stored payload, unless something in it has changed."""
        stored = self._stored.get(id(func))
        if stored and not stored.watch.is_unchanged():
            del self._stored[id(func)]
            return None
        return stored

    def add(self, func: Any, pickled: PickledCall, conditions: object) -> int | None:
        """Return a slot for the payload, if it can be stored and has come out the same twice."""
        self._stored.pop(id(func), None)
        pickler = pickled.pickler
        is_unfit = pickler.file.tell() > _MAX_SIZE or pickler.finds_globals
        if (
            type(func) is not FunctionType
            or is_unfit
            or any(map(_holds_resources, pickler.classes))
        ):
            return None
        digest = hash(pickler.file.getvalue())
        earlier, count = self._hashes.get(id(func), (None, 0))
        self._hashes[id(func)] = digest, count + 1 if digest == earlier else 1
        if digest != earlier or count > 1:  # one try for each sweep, since a watch is slow to make
            return None
        watch = PickleWatch(pickler)
        if not watch.sees_every_change() or any(map(_has_finalizer, watch.objects)):
            return None
        del self._hashes[id(func)]
        taken = {each.slot for each in self._stored.values()}
        slot = next(itertools.filterfalse(taken.__contains__, itertools.count()))
        self._stored[id(func)] = StoredCall(func, slot, pickled, conditions, watch)
        return slot

    def clear(self) -> None:
        """Forget all payloads."""
        self._stored.clear()


def _holds_resources(cls: type) -> bool:
    """Return whether an instance may hold memory or a file, as a `Kept` does in the ranks."""
    if parts.traits_of(cls).kind in (Kind.TENSOR, Kind.ARRAY, Kind.FILE):
        return True
    is_record = issubclass(cls, tuple | Enum | Deferred)
    is_handle = str(cls.__module__).startswith("torchfoo") and not is_record
    return is_handle or issubclass(cls, torch.nn.Module | torch.optim.Optimizer)


def _has_finalizer(obj: Any) -> bool:
    """Return whether the program may notice when this object is freed."""
    is_instance = parts.kind_of(obj) in (Kind.PLAIN, Kind.CUSTOM_PICKLE)
    return is_instance and (hasattr(type(obj), "__del__") or weakref.getweakrefcount(obj) > 0)
