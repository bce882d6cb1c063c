"""In the caller: packing the values of the user's modules that go with one call."""

import inspect
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torchfoo._errors import LaunchError, warn
from torchfoo._payload.call import Call
from torchfoo._payload.mirror.changes import (
    Introduction,
    ModuleValues,
    Reference,
    Signal,
    Twin,
    name_of,
)
from torchfoo._payload.mirror.delivery import Delivery, Mentions, Need, Pending
from torchfoo._payload.mirror.outline import Global, Node, Role
from torchfoo._payload.mirror.reach import Reach
from torchfoo._payload.pickling import parcel, scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Mark
from torchfoo._protocol.messages import Parcel

FIX = "Create it inside the function, or call it through tfoo.on_caller."


class Shipment:
    """`pickler` has dumped the call. What that reaches joins it, so that ties between them hold.

    Each other global gets a parcel of its own, which may fail to unpickle without harm. Edits with
    plain values need no parcel.
    """

    def __init__(
        self, delivery: Delivery, call: Call, pickler: Pickler, new_pickler: Callable[[], Pickler]
    ) -> None:
        self.other_parcels: list[Parcel] = []
        self.other_definitions: list[Any] = []
        self._delivery = delivery
        self._survey = delivery.survey
        self._pickler = pickler
        self._new_pickler = new_pickler
        self._reach = Reach(self._survey)
        self._values = ModuleValues([], [], [], [], [], [])
        self._in_the_call = list(_mentioned_by(pickler).values())
        nodes = (self._survey.nodes.get(id(each)) for each in (*call.args, *call.kwargs.values()))
        self._arguments = {node.root for node in nodes if node and not callable(node.obj)}
        if type(call.func) is FunctionType:
            func = inspect.unwrap(call.func)
        else:
            func = None
        if type(func) is FunctionType:
            self._own_module = scripts.home(func)
        else:
            self._own_module = None

    def add_reached(self, also: Iterable[Global]) -> list[Global]:
        """Their values may lead the call to more. Returns them all."""
        pickler = self._pickler
        reach = self._reach
        if not self._survey.nodes_of:
            return []
        for root in also:
            reach.reach(root)
        reach.add_words(pickler.words)
        met: list[Any] = []
        while True:
            mentioned = [node.obj for node in _mentioned_by(pickler).values()]
            for obj in (*pickler.definitions, *pickler.named, *mentioned, *met):
                reach.follow(obj)
            roots = reach.take_new()
            if not roots:
                return list(reach.reached)
            for root in roots:
                self._dump(self._edits_of(root, met), pickler, self._values.in_the_call)

    def _edits_of(self, root: Global, met: list[Any]) -> list[Pending]:
        if root in self._arguments:
            need = Need.ALL_AS_CALLERS
        else:
            need = Need.ALL
        return self._without_plain(self._delivery.edits_of(root, need, met))

    def add_others(self) -> None:
        if not self._survey.nodes_of:
            return
        apart = []
        mentioned = _mentioned_by(self._pickler)
        for root in self._delivery.unreached(self._reach.reached):
            if root in self._reach.reached:  # an object in it has been given a new number
                self._dump(self._edits_of(root, []), self._pickler, self._values.in_the_call)
                continue
            found = self._without_plain(self._delivery.edits_of(root, Need.CHANGES, []))
            # Another name for an object that goes with the call must get that very copy.
            aliases = [each for each in found if id(each.edit.value) in mentioned]
            self._dump(aliases, self._pickler, self._values.in_the_call)
            apart.append([each for each in found if id(each.edit.value) not in mentioned])
        for found in filter(None, apart):
            self._pack_apart(found)

    def _without_plain(self, found: list[Pending]) -> list[Pending]:
        """Takes in those that need no pickler."""
        others = []
        for each in found:
            value = self._as_plain(each.edit.value)
            if value is _NOT_PLAIN:
                others.append(each)
            else:
                self._values.plain.append(each.edit._replace(value=value))
                self._delivery.note_packed([each])
        return others

    def _as_plain(self, value: Any) -> Any:
        if is_atom(value) or value is Mark.ABSENT or value is Signal.AS_IMPORTED:
            return value
        node = self._survey.nodes.get(id(value))
        if node is None or node.role is Role.TUPLE:
            is_sequence = type(value) is list or type(value) is tuple
            if is_sequence and all(map(is_atom, value)):
                return value
            return _NOT_PLAIN
        key = self._delivery.key_of(node)
        if key is None:
            return _NOT_PLAIN
        return Reference(key)

    def _dump(self, found: list[Pending], pickler: Pickler, roots: list[Global]) -> bool:
        """Add them as one part, and their global to `roots`. Returns whether any could travel."""
        if found and not pickler.can_pickle([each.edit for each in found]):
            found = [each for each in found if self._can_travel(each, pickler)]
        if found:
            pickler.dump([each.edit for each in found])
            roots.append(found[0].edit.root)
            self._delivery.note_packed(found)
        return bool(found)

    def _can_travel(self, pending: Pending, pickler: Pickler) -> bool:
        """If not, the rank keeps its own. The user is told where that may make a difference."""
        edit = pending.edit
        if pickler.can_pickle(edit):
            return True
        self._delivery.note_unsendable(edit.root)
        if pending.is_expected or edit.root not in self._reach.used:
            return False
        if isinstance(edit.key, Twin):
            path = edit.key.path
        else:
            path = edit.root
        text = cannot_pickle(name_of((*path, edit.step)), edit.value)
        if self._own_module and path == (self._own_module.__name__,):
            raise LaunchError(f"{text}. {FIX}")
        warn(f"{text}, so ranks have what their own imports make. {FIX}")
        return False

    def _pack_apart(self, found: list[Pending]) -> None:
        pickler = self._new_pickler()
        roots: list[Global] = []
        if not self._dump(found, pickler, roots):
            return
        in_the_call = _mentioned_by(self._pickler)
        new = [node for key, node in _mentioned_by(pickler).items() if key not in in_the_call]
        self._introduce(new, pickler, roots)
        self._values.in_others.append(roots)
        self.other_parcels.append(parcel.pack(pickler))
        self.other_definitions += pickler.definitions

    def _introduce(self, nodes: list[Node], pickler: Pickler, roots: list[Global]) -> None:
        """The last part of a parcel numbers the modules' objects that have gone by value."""
        new = self._delivery.to_introduce(nodes)
        if new:
            pickler.dump([Introduction(number, node.obj) for number, node in new])
        self._delivery.note_introduced(new)
        roots += [node.root for _, node in new]

    def finish(self, comes_back: bool, with_globals: bool) -> tuple[bytes, list[Any]]:
        """Also returns the objects that go by key, of those whose changes come back.

        Without `with_globals`, these are only the ones that the call itself holds.
        """
        if comes_back:
            watched = self._watched_nodes(with_globals)
        else:
            watched = []
        keys = map(self._delivery.key_of, watched)
        by_key = [
            (key, node.obj) for key, node in zip(keys, watched, strict=True) if key is not None
        ]
        values = self._values
        self._introduce(
            list(_mentioned_by(self._pickler).values()), self._pickler, values.in_the_call
        )
        values.watched.extend(key for key, _ in by_key)
        values.used.extend(self._reach.used.intersection(self._survey.nodes_of))
        values.forgotten.extend(self._delivery.take_forgotten())
        return pickle.dumps(tuple(values)), [obj for _, obj in by_key]

    def _watched_nodes(self, with_globals: bool) -> list[Node]:
        survey = self._survey
        if with_globals:
            nodes = [survey.modules[name] for name in self._reach.modules & survey.modules.keys()]
            nodes += [node for root in self._reach.reached for node in survey.nodes_of[root]]
        else:
            held = (node for node in self._in_the_call if not _is_code(node))
            roots = dict.fromkeys(node.root for node in held)
            nodes = [node for root in roots for node in survey.nodes_of[root] if not _is_code(node)]
        return list(filter(self._delivery.is_shared, nodes))


_NOT_PLAIN = object()


def _mentioned_by(pickler: Pickler) -> dict[int, Node]:
    assert isinstance(pickler.keys, Mentions)
    return pickler.keys.nodes


def _is_code(node: Node) -> bool:
    return parts.kind_of(node.obj) in (Kind.FUNCTION, Kind.CLASS)


def cannot_pickle(name: str, value: Any) -> str:
    return f"{name} is a {type(value).__name__}, which can't be pickled"
