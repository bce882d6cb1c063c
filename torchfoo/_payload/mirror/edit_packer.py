"""This module packs the values of the user's modules that go with one call."""

import inspect
import pickle
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any

from torchfoo._errors import LaunchError
from torchfoo._payload.mirror.changes import (
    RANK_VALUE,
    Key,
    ModuleValues,
    NumberAssignment,
    cannot_pickle,
    name_of,
)
from torchfoo._payload.mirror.inspection import Global, Role
from torchfoo._payload.mirror.module_graph import Node
from torchfoo._payload.mirror.module_sync import ModuleSync, PendingEdit, Requirements
from torchfoo._payload.pickling import payloads, scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._protocol.messages import Payload


class ModuleObjectKeys:
    """This gives a pickler the keys of the modules' objects, and notes which ones it has found.

    Under the globals in `as_arguments`, the caller's values replace even the ranks' own.
    """

    def __init__(self, sync: ModuleSync, as_arguments: Collection[Global]) -> None:
        self._sync = sync
        self._as_arguments = as_arguments
        self._nodes = sync.graph.nodes
        self.keys: dict[Node, Key | None] = {}

    def key_of(self, obj: Any) -> Key | None:
        """Return the object's key, or `None` if the object has to be pickled."""
        if id(obj) not in self._nodes:
            return None
        node = self._nodes[id(obj)]
        self.keys[node] = self._key_of(node)
        return self.keys[node]

    def _key_of(self, node: Node) -> Key | None:
        # Before the comparison, the ranks' imports are expected to make every object.
        if not (node.is_compared or self._sync.graph.modules[node.path[0]].is_compared):
            return node.number
        return self._sync.key_of(node, self._as_arguments)

    def are_current(self) -> bool:
        """Return whether all keys that this has given still hold."""
        return all(self._key_of(node) == key for node, key in self.keys.items())

    def for_probe(self) -> "ModuleObjectKeys":
        """Return an object that gives the same keys, but records them separately."""
        return ModuleObjectKeys(self._sync, self._as_arguments)

    def goes_by_value(self, key: int) -> bool:
        """Return whether the object with this id has to go by value, and not by its name."""
        return key in self._nodes and self._key_of(self._nodes[key]) is None


def mentioned_by(pickler: Pickler) -> dict[Node, Key | None]:
    """Return the modules' objects that the pickler has found, each with its key."""
    assert isinstance(pickler.keys, ModuleObjectKeys)
    return pickler.keys.keys


class EditPacker:
    """This class collects and pickles edits. Nothing counts as sent until `finish`.

    The edits of the globals that a call reaches join the call's own pickle, so that shared objects
    stay shared. Each other global gets a payload of its own, which may fail to load without harm.
    """

    def __init__(self, sync: ModuleSync, new_pickler: Callable[[], Pickler]) -> None:
        self.other_payloads: list[Payload] = []
        self.other_definitions: list[Any] = []
        self.edits: list[PendingEdit] = []
        self.introduced: list[Node] = []
        self.values = ModuleValues([], [], [], [], [], {}, [])
        self._sync = sync
        self._new_pickler = new_pickler
        self._roots: set[Global] = set()

    @property
    def has_changes(self) -> bool:
        """Return whether the ranks' modules change, and don't just get equal values again."""
        is_edited = any(each.is_change for each in self.edits)
        return is_edited or bool(self.introduced or self.values.forgotten or self.other_payloads)

    def add_reached(
        self, root: Global, required: Requirements, pickler: Pickler, user: Any
    ) -> None:
        """Add a global's edits to the call's pickle.

        `user` is the call's function, if its code names the global. Then the user is told of any
        value that can't be sent.
        """
        found = self._sendable(root, required, pickler, user)
        self._dump(found, pickler, self.values.in_call)

    def add_others(self, call_pickler: Pickler | None) -> None:
        """Add the edits of all globals that the call doesn't reach."""
        in_call = mentioned_by(call_pickler) if call_pickler else {}
        for root in self._sync.take_pending(besides=self._roots):
            found = self._sendable(root, Requirements(), call_pickler or self._new_pickler(), None)
            if not found:
                continue
            pickler = self._new_pickler()
            pickler.dump([each.edit for each in found])
            by_value = [node for node, key in mentioned_by(pickler).items() if key is None]
            # An object that also goes with the call must arrive as that very copy.
            if call_pickler and any(node in in_call for node in by_value):
                self._dump(found, call_pickler, self.values.in_call)
                continue
            self.edits += found
            self.values.in_other_payloads.append([root])
            self._introduce(pickler, self.values.in_other_payloads[-1])
            self.other_payloads.append(payloads.pack(pickler))
            self.other_definitions += pickler.definitions

    def _sendable(
        self, root: Global, required: Requirements, pickler: Pickler, user: Any
    ) -> list[PendingEdit]:
        """Add the global's edits that need no pickler. Return the others that can be sent."""
        self._roots.add(root)
        found = []
        for each in self._sync.edits_of(root, required):
            value = each.edit.value
            if is_atom(value) or value is Special.ABSENT or value is RANK_VALUE:
                self.values.plain.append(each.edit)
                self.edits.append(each)
            else:
                found.append(each)
        if found and not pickler.can_pickle([each.edit for each in found]):
            return [each for each in found if self._can_travel(each, pickler, user)]
        return found

    def _dump(self, found: list[PendingEdit], pickler: Pickler, roots: list[Global]) -> None:
        """Pickle the edits as one part, and add their global to `roots`."""
        if found:
            pickler.dump([each.edit for each in found])
            roots.append(found[0].edit.root)
            self.edits += found

    def _can_travel(self, pending: PendingEdit, pickler: Pickler, user: Any) -> bool:
        """Return whether the edit can be pickled. If not, the rank keeps its own value."""
        node, edit, is_change = pending
        if pickler.can_pickle(edit):
            return True
        if user is None or not is_change:
            return False
        name = name_of((*node.path, edit.accessor))
        func = inspect.unwrap(user) if type(user) is FunctionType else None
        if type(func) is FunctionType and scripts.home(func) is node.obj:
            raise LaunchError(cannot_pickle(name, edit.value, outcome=""))
        self._sync.warnings.append(cannot_pickle(name, edit.value))
        return False

    def _introduce(self, pickler: Pickler, roots: list[Global]) -> None:
        """End the pickle with the numbers of the modules' objects that have gone by value."""
        new = [node for node, key in mentioned_by(pickler).items() if key is None]
        if new:
            pickler.dump([NumberAssignment(node.number, node.obj) for node in new])
        self._sync.note_introduced(new)
        self.introduced += new
        roots += [node.root for node in new]

    def watch(self, nodes: Iterable[Node]) -> list[Any]:
        """Have rank 0 report its changes to these objects, and return those that it can."""
        watched = [node for node in nodes if node.is_in_ranks and node.role is not Role.PER_PROCESS]
        self.values.watched.extend(node.number for node in watched)
        for node in watched:
            accessors = (
                [
                    accessor
                    for accessor, fingerprint in node.sent.items()
                    if fingerprint is RANK_VALUE
                ]
                if node.per_rank
                else []
            )
            if accessors:
                self.values.per_rank[node.number] = accessors
            while accessors and node.holder and not is_code(node.holder[0]):
                node = node.holder[0]
                self.values.per_rank.setdefault(node.number, [])
        return [node.obj for node in watched]

    def finish(self, call_pickler: Pickler | None) -> bytes:
        """Record all edits as sent, and return the pickled `ModuleValues`."""
        graph = self._sync.graph
        self._sync.note_sent(self._roots, self.edits)
        if call_pickler:
            self._introduce(call_pickler, self.values.in_call)
        self.values.forgotten.extend(graph.dropped)
        graph.dropped.clear()
        return pickle.dumps(tuple(self.values))


def is_code(node: Node) -> bool:
    """Return whether the node is a function, a class or a module."""
    return parts.kind_of(node.obj) in (Kind.FUNCTION, Kind.CLASS, Kind.MODULE)
