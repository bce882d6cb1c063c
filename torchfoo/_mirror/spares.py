"""Spares: a script's definitions that a call doesn't mention, and the small globals that they use.

A rank may still need one, as when `torch.load` looks a class up by name. They are packed apart from
the call, and again only when one changes. Unpacking them may import much, so a rank waits until a
name is looked up, or until an object that it keeps may use one that has changed.
"""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from torchfoo._mirror.records import Comparison, Depth, Homes, Reader, Record
from torchfoo._pickling import definitions, parcel, scripts
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import LRU_CACHE, Deferred, Purpose
from torchfoo._protocol.messages import Parcel

_SMALL = 1 << 16
_DEFINITIONS = (type, FunctionType, LRU_CACHE)
Packed = tuple[bytes, str, bytes]  # a version, the names with spaces between, and the parcel


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL:
            raise OverflowError
        return super().write(data)


class _SmallPickler(Pickler):
    new_file = _SmallFile


class Spares:
    """In the caller: those of one script."""

    def __init__(self, namespace: dict[str, Any], main: Any, homes: Homes) -> None:
        self._namespace, self._homes, script = namespace, homes, namespace["__name__"]
        self._defined = self._list_definitions()
        self._names = dict.fromkeys(self._defined)  # and the globals that they use
        pickler = Pickler(Purpose.SPARE, (), True, main, homes.stand_in_for)
        small = self._gather_small(pickler)
        self._ids, self._small = self._list_ids(), SimpleNamespace(**small)
        self._record = Record(script, self._small, homes)
        stand_in = pickler.script_of(namespace)
        values = ({name: pickler.as_imported(value)} for name, value in small.items())
        pickler.dump([Deferred(definitions.define, stand_in, each) for each in values])
        self.packed: Packed = os.urandom(8), " ".join(small), parcel.to_bytes(parcel.pack(pickler))
        self.definitions = pickler.definitions

    def _gather_small(self, pickler: Pickler) -> dict[str, Any]:
        """The definitions and, in turn, the globals that they use, less what is large or fails."""
        small, pending, script = {}, list(self._defined), self._namespace["__name__"]
        for name in pending:  # it grows meanwhile
            probe = pickler.probe(_SmallPickler)
            with suppress(Exception):
                probe.dump(probe.as_imported(self._namespace[name]))
                if not (probe.storages or probe.buffers):
                    small[name] = self._namespace[name]
                    new = [n for s, n in probe.globals if s == script and n not in self._names]
                    self._names.update(dict.fromkeys(new))
                    pending += new
        return small

    def _list_definitions(self) -> list[str]:
        items = list(self._namespace.items())
        return [name for name, value in items if issubclass(type(value), _DEFINITIONS)]

    def _list_ids(self) -> list[int]:
        return list(map(id, map(self._namespace.get, self._names)))

    def are_current(self, namespace: dict[str, Any]) -> bool:
        if namespace is not self._namespace or self._defined != self._list_definitions():
            return False
        if self._ids != self._list_ids() or not self._record.looks_unchanged(self._small):
            return False
        record, reader = self._record, Reader(self._homes)
        return not any(
            Comparison(reader, record, self._small, name, Depth.GLANCE).found
            for name in record.with_data
        )


class Receiver:
    """In a rank: one script's spares. It is the `__getattr__` of the script's stand-in."""

    def __init__(self, script: str, device: torch.device, note: Callable[[Any], object]) -> None:
        self._module, self._device, self._note = scripts.stand_in(script, {}), device, note
        self._version, self._names, self._data = b"", "", b""
        vars(self._module)["__getattr__"] = self

    def update(self, packed: Packed, needed: bool) -> None:
        """Unpack now if they are `needed`, or if they replace others that may be in use."""
        version, _, _ = packed
        if version != self._version:
            needed = needed or bool(self._version)
            self._version, self._names, self._data = packed
        if needed:
            with suppress(Exception):  # another host may lack what only the caller uses
                self._unpack(refill=True)

    def _unpack(self, refill: bool) -> None:
        data, self._data = self._data, b""
        if data:
            self._note(parcel.unpack(Parcel(data), self._device, refill).definitions)

    def __call__(self, name: str) -> Any:
        if not name.startswith("__") and name in self._names.split():
            self._unpack(refill=False)
        if name not in vars(self._module):
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")
        return vars(self._module)[name]


class ForChildren:
    """Gives a rank's spawned children, such as DataLoader workers, the script's definitions."""

    def __reduce__(self) -> tuple[Any, ...]:
        found = [
            (module, name, value)
            for module in scripts.stand_ins.values()
            for name, value in list(vars(module).items())
            if issubclass(type(value), _DEFINITIONS) and can_pickle(value)
        ]
        (pickler := Pickler(Purpose.VALUE)).dump(found)
        return _install, (parcel.to_bytes(parcel.pack(pickler)),)


def _install(data: bytes) -> ForChildren:
    for module, name, value in parcel.unpack(Parcel(data), refill=True).parts[0]:
        setattr(module, name, value)
    return ForChildren()
