"""A script's definitions that a call doesn't mention, and the small globals that they use.

They are packed apart, once until one changes. A rank unpacks them only when it needs them, since
they may import much: when a name is looked up, or when objects that it keeps may use a changed one.
"""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from torchfoo._mirror import contents, user_modules
from torchfoo._mirror.snapshot import Snapshot
from torchfoo._pickling import definitions, parcel, scripts
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import Deferred, Purpose
from torchfoo._protocol.messages import Parcel

_SMALL = 1 << 16
_DEFINITIONS = (type, FunctionType, contents.LRU_CACHE)
Packed = tuple[bytes, str, bytes]  # a version, the names with spaces between, and the parcel


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL:
            raise OverflowError
        return super().write(data)


class Spares:
    """In the caller: those of one script."""

    def __init__(self, namespace: dict[str, Any], main: dict[str, Any]) -> None:
        self._namespace, script = namespace, namespace["__name__"]
        self._defined = self._list_definitions()
        self._names = dict.fromkeys(self._defined)  # and the globals that they use
        small = self._gather_small(main)
        self._ids = self._list_ids()
        self._snapshot = Snapshot(script, SimpleNamespace(**small), user_modules.nodes)
        pickler = Pickler(Purpose.SPARE, main=main, share=True)
        home = pickler.script_of(namespace)
        steps = [
            Deferred(definitions.define, home, {k: pickler.rejoined(v)}) for k, v in small.items()
        ]
        data = parcel.to_bytes(parcel.pack(steps, pickler))
        self.packed: Packed = os.urandom(8), " ".join(small), data
        self.definitions = pickler.definitions

    def _gather_small(self, main: dict[str, Any]) -> dict[str, Any]:
        """The definitions and, in turn, the globals that they use, less what is large or fails."""
        small, pending, script = {}, list(self._defined), self._namespace["__name__"]
        for name in pending:  # it grows meanwhile
            probe = Pickler(Purpose.SPARE, main=main, share=True, file=_SmallFile())
            with suppress(Exception):
                probe.dump(probe.rejoined(self._namespace[name]))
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
        return self._ids == self._list_ids() and not any(self._snapshot.changes())


_cache: dict[str, Spares] = {}


def of(namespace: dict[str, Any], main: dict[str, Any]) -> Spares:
    name = namespace["__name__"]
    if not (name in _cache and _cache[name].are_current(namespace)):
        _cache[name] = Spares(namespace, main)
    return _cache[name]


class Shelf:
    """In a rank: one script's spares. It is the `__getattr__` of the script's stand-in."""

    def __init__(self, script: str, device: torch.device, note: Callable[[Any], object]) -> None:
        self._module, self._device, self._note = scripts.stand_in(script, {}), device, note
        self._version, self._names, self._data = b"", "", b""
        vars(self._module)["__getattr__"] = self

    def restock(self, packed: Packed, needed: bool) -> None:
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
            self._note(parcel.unpack(Parcel(data), self._device, refill)[1])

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
        return _install, (parcel.to_bytes(parcel.pack(found, Pickler(Purpose.VALUE))),)


def _install(data: bytes) -> ForChildren:
    for module, name, value in parcel.unpack(Parcel(data), refill=True)[0]:
        setattr(module, name, value)
    return ForChildren()
