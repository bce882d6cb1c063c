"""This module tracks what one set of ranks has got of the caller's scripts."""

from typing import Any

from torchfoo import _imports
from torchfoo._payload.mirror.inspection import Global
from torchfoo._payload.mirror.mirror import MIRROR
from torchfoo._payload.mirror.module_graph import ModuleGraph
from torchfoo._payload.mirror.unreferenced import Packed, Paths, UnreferencedDefinitions
from torchfoo._payload.pickling import definitions, scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import Deferred


class SentScripts:
    """This knows the globals, source lines and unreferenced definitions that have been sent.

    In each method, `main` is the namespace of the main script.
    """

    def __init__(self) -> None:
        self._definitions: dict[str, UnreferencedDefinitions] = {}  # by script
        self._globals: dict[Global, int] = {}  # their ids, as they were last sent
        self._sources: dict[str, list[str]] = {}  # by file

    @property
    def unreferenced(self) -> dict[str, Packed]:
        """Return each script's definitions that calls don't refer to, packed."""
        return {script: each.packed for script, each in self._definitions.items()}

    def rebound_names(self, main: dict[str, Any]) -> list[Global]:
        """Return the globals that a script has rebound, since an earlier call sent them."""
        return [
            (script, name)
            for (script, name), sent in self._globals.items()
            if name in (namespace := scripts.namespace_of(script, main))
            and id(namespace[name]) != sent
        ]

    def rebound(self, pickler: Pickler, main: dict[str, Any]) -> list[Deferred]:
        """Return updates for the rebound globals, which kept objects may use."""
        found = []
        for script, name in self.rebound_names(main):
            namespace = pickler.namespace(script)
            value = namespace[name]
            stand_in = pickler.script_of(namespace) if pickler.can_pickle(value) else None
            if stand_in:
                found.append(Deferred(definitions.define, stand_in, {name: value}))
                self._globals[script, name] = id(value)
        return found

    def note_sent(self, pickler: Pickler) -> None:
        """Note a call's globals, and drop from it the source lines that the ranks have."""
        for script, name in pickler.globals:
            self._globals[script, name] = id(pickler.namespace(script).get(name))
        sent = self._sources
        pickler.sources = {k: lines for k, lines in pickler.sources.items() if sent.get(k) != lines}
        sent.update(pickler.sources)

    def forget_sources(self) -> None:
        """Note that the ranks may lack the source lines, which tracebacks show."""
        self._sources.clear()

    def update_unreferenced(
        self, pickler: Pickler, main: dict[str, Any], graph: ModuleGraph
    ) -> list[Any]:
        """Bring `unreferenced` up to date, and return the definitions that are newly in it."""
        new = []
        for script in {"__main__", *self._definitions, *(script for script, _ in pickler.globals)}:
            namespace = pickler.namespace(script)
            if not (namespace and scripts.is_script(script)):
                continue
            current = MIRROR.unreferenced.get(script)
            if not (current and current.are_current(namespace)):
                with _imports.paused_gc():
                    current = UnreferencedDefinitions(namespace, main, Paths(graph))
                MIRROR.unreferenced[script] = current
            if current is not self._definitions.get(script):
                self._definitions[script] = current
                new += current.definitions
        return new
