"""Live ranks store the pickle of a function that is called again and again with plain arguments.

While nothing in that pickle changes, a call sends only its arguments and the pickle's slot.
"""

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

_SLOTS = 16
_MAX_SIZE = 1 << 18  # bytes


class Pickled(NamedTuple):
    """This describes a call's payload."""

    pickler: Pickler
    edit_packer: EditPacker
    payload: Payload
    values: bytes  # a pickled `ModuleValues`
    definitions: set[Any]
    reached: list[Global]
    patches: list[Change]
    is_only_code: bool
    by_key: list[Any] | None  # the modules' objects that may change, or `None` if nothing can


class Stored(NamedTuple):
    """This is a payload that the ranks have stored."""

    slot: int
    pickled: Pickled
    conditions: object  # all else that the payload depends on
    watch: PickleWatch


class Repeats:
    """This lists, in the caller, the payloads that one set of ranks has stored."""

    def __init__(self) -> None:
        self._stored: dict[Any, Stored] = {}  # by function
        self._hashes = weakref.WeakKeyDictionary[Any, int]()  # of each function's last pickle
        self._pickles = 0

    def find(self, func: Any) -> Stored | None:
        """Return the function's stored payload, unless something in it has changed."""
        stored = self._stored.get(func) if type(func) is FunctionType else None
        return stored if stored and stored.watch.is_unchanged() else None

    def add(self, func: Any, pickled: Pickled, conditions: object) -> int | None:
        """Return a slot for the payload, if it can be stored and has come out the same twice."""
        # Each new pickle frees one slot, so that the objects in an unused one don't live on.
        self._pickles += 1
        slot = self._pickles % _SLOTS
        self._stored = {f: s for f, s in self._stored.items() if s.slot != slot and f is not func}
        if type(func) is not FunctionType or not _can_be_stored(pickled.pickler):
            return None
        before, self._hashes[func] = self._hashes.get(func), hash(pickled.pickler.file.getvalue())
        if before != self._hashes[func]:
            return None
        self._stored[func] = Stored(slot, pickled, conditions, PickleWatch(pickled.pickler))
        return slot

    def clear(self) -> None:
        """Forget all payloads."""
        self._stored.clear()


def _can_be_stored(pickler: Pickler) -> bool:
    if pickler.file.tell() > _MAX_SIZE or pickler.finds_globals:
        return False
    return not any(map(_must_be_freed, pickler.classes))


def _must_be_freed(cls: type) -> bool:
    """Return whether an instance may hold memory or a file, as a `Kept` does in the ranks."""
    if parts.traits_of(cls).kind in (Kind.TENSOR, Kind.ARRAY, Kind.FILE):
        return True
    is_record = issubclass(cls, tuple | Enum | Deferred)
    is_handle = str(cls.__module__).startswith("torchfoo") and not is_record
    return is_handle or issubclass(cls, torch.nn.Module | torch.optim.Optimizer)
