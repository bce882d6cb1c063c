"""This module sends the script's definitions that a call doesn't refer to.

A rank may still need one, as when `torch.load` looks a class up by name. They are packed apart from
the call, with the small globals that they use, and again only when one changes. Unpacking them may
import much, so a rank waits until a name is looked up, or until an object that it keeps may use one
that has changed.
"""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

from torchfoo._payload.mirror.module_graph import ModuleGraph
from torchfoo._payload.pickling import definitions, payloads, scripts
from torchfoo._payload.pickling.pickler import KeyedPickler, Keys, Pickler, SmallPickler, can_pickle
from torchfoo._payload.pickling.reducers import LRU_CACHE, Deferred, Purpose
from torchfoo._payload.state.pickle_watch import PickleWatch
from torchfoo._protocol.messages import Payload

_DEFINITIONS = (type, FunctionType, LRU_CACHE)
Packed = tuple[bytes, str, bytes]  # a version, the names with spaces between, and the payload


class Paths:
    """This names the modules' objects by where they are, which holds for any set of ranks."""

    def __init__(self, graph: ModuleGraph) -> None:
        self._nodes = graph.nodes

    def key_of(self, obj: Any) -> Any:
        """Return the object's path, or `None` if the object has to be pickled."""
        return self._nodes[id(obj)].path if id(obj) in self._nodes else None

    def for_probe(self) -> "Paths":
        """Return this object itself, since it keeps no notes."""
        return self


class UnreferencedDefinitions:
    """This packs one script's definitions in the caller, and notices when they change."""

    def __init__(self, namespace: dict[str, Any], main: Any, keys: Keys) -> None:
        self._namespace = namespace
        self._classes: list[type] = []  # of the namespace's values
        self._is_definition: list[bool] = []
        self._defined = self._list_definitions()
        self._names = dict.fromkeys(self._defined)  # and the globals that they use
        pickler = KeyedPickler(Purpose.UNREFERENCED, (), True, main, keys)
        small = self._gather_small(pickler)
        stand_in = pickler.script_of(namespace)
        pickler.dump([Deferred(definitions.define, stand_in, {k: v}) for k, v in small.items()])
        self.packed: Packed = (
            os.urandom(8),
            " ".join(small),
            payloads.to_bytes(payloads.pack(pickler)),
        )
        self.definitions = pickler.definitions
        self._watch = PickleWatch(
            pickler, [(namespace, name) for name in self._names], is_done=True
        )

    def _gather_small(self, pickler: Pickler) -> dict[str, Any]:
        """Return the definitions and the globals they use, except large or unpicklable ones."""
        small = {}
        pending = list(self._defined)
        script = self._namespace["__name__"]
        for name in pending:  # it grows meanwhile
            probe = pickler.probe(SmallPickler)
            with suppress(Exception):
                probe.dump(self._namespace[name])
                small[name] = self._namespace[name]
                new = [n for s, n in probe.globals if s == script and n not in self._names]
                self._names.update(dict.fromkeys(new))
                pending += new
        return small

    def _list_definitions(self) -> list[str]:
        namespace = self._namespace.copy()
        classes = list(map(type, namespace.values()))
        if classes != self._classes:
            self._classes = classes
            self._is_definition = [issubclass(cls, _DEFINITIONS) for cls in classes]
        return list(itertools.compress(namespace, self._is_definition))

    def are_current(self, namespace: dict[str, Any]) -> bool:
        """Return whether the packed definitions and globals still match the namespace."""
        if namespace is not self._namespace or self._defined != self._list_definitions():
            return False
        return self._watch.is_unchanged()


class LazyDefinitions:
    """This unpacks one script's definitions in a rank, as the `__getattr__` of its stand-in."""

    def __init__(self, script: str, unpack: Callable[[Payload, bool], object]) -> None:
        """Install this object. `unpack` also takes whether to refill existing definitions."""
        self._module = scripts.stand_in(script, {})
        self._unpack_payload = unpack
        self._version = b""
        self._names = ""
        self._data = b""
        vars(self._module)["__getattr__"] = self

    def update(self, packed: Packed | None, needed: bool) -> None:
        """Store the definitions. Unpack them now if `needed`, or if older ones may be in use."""
        if packed and packed[0] != self._version:
            needed = needed or bool(self._version)
            self._version, self._names, self._data = packed
        if needed:
            with suppress(Exception):  # another host may lack what only the caller uses
                self._unpack(refill=True)

    def _unpack(self, refill: bool) -> None:
        data = self._data
        self._data = b""
        if data:
            self._unpack_payload(Payload(data), refill)

    def __call__(self, name: str) -> Any:
        if not name.startswith("__") and name in self._names.split():
            self._unpack(refill=False)
        if name not in vars(self._module):
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")
        return vars(self._module)[name]


class ForChildren:
    """This gives a rank's spawned children, like DataLoader workers, the script's definitions."""

    def __reduce__(self) -> tuple[Any, ...]:
        found = [
            (module, name, value)
            for module in scripts.stand_ins.values()
            for name, value in list(vars(module).items())
            if issubclass(type(value), _DEFINITIONS) and can_pickle(value)
        ]
        pickler = Pickler(Purpose.TO_RANKS)
        pickler.dump(found)
        return _install, (payloads.to_bytes(payloads.pack(pickler)),)


def _install(data: bytes) -> ForChildren:
    for module, name, value in payloads.unpack(Payload(data), refill=True).parts[0]:
        setattr(module, name, value)
    return ForChildren()
