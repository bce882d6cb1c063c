"""In the caller: the edits that give one set of ranks the values in the user's modules.

An object that an import has made is named by its path, and a rank updates its twin in place. Any
other goes by value, and is then named by a number. Live ranks get each value once, and again only
when the caller changes it. So what they store in a module lasts.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from torchfoo._payload.mirror import birthmarks, outline
from torchfoo._payload.mirror.birthmarks import SMALL, Birthmarks, glance_at, mark_of, size_of
from torchfoo._payload.mirror.changes import Key, ModuleEdit, Signal, Twin
from torchfoo._payload.mirror.contents import contents_of
from torchfoo._payload.mirror.outline import IN_PLACE, Global, Node, Role
from torchfoo._payload.mirror.survey import Survey
from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.pickler import can_pickle, is_small
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import fingerprints, parts
from torchfoo._payload.state.memory import MappedFiles
from torchfoo._payload.state.memory import Mapping as FileMapping
from torchfoo._payload.state.parts import Kind, Mark, Members
from torchfoo._payload.state.snapshot import keys_in, storage_of

_MOST_OBJECTS = 200  # in a global that counts as small
# These stand in the place of a step, among the states.
_CONTENTS = object()  # all that an object holds that isn't entered
_EMPTIED = object()  # a container that has become small enough to be entered


class Need(Enum):
    """How much of a global the ranks must have."""

    CHANGES = auto()  # the call doesn't reach it: all if it is small, and else what shows a change
    ALL = auto()
    ALL_AS_CALLERS = auto()  # it is an argument, so not even what depends on the rank stays


class Pending(NamedTuple):
    """An edit, with what to note once it has been packed."""

    edit: ModuleEdit
    step: Any
    state: object
    is_expected: bool  # the import has made it, or another of its class


class Mentions:
    """The keys for one pickler. It notes which of the modules' objects that has met."""

    def __init__(self, delivery: "Delivery") -> None:
        self._delivery = delivery
        self._nodes = delivery.survey.nodes
        self.nodes: dict[int, Node] = {}

    def key_of(self, obj: Any) -> Key | None:
        if id(obj) not in self._nodes:
            return None
        node = self._nodes[id(obj)]
        self.nodes[id(obj)] = node
        return self._delivery.key_of(node)

    def for_a_probe(self) -> "Mentions":
        return Mentions(self._delivery)


class OnlyTwins:
    """Keys that hold for any ranks, at any time."""

    def __init__(self, delivery: "Delivery") -> None:
        self._delivery = delivery

    def key_of(self, obj: Any) -> Twin | None:
        node = self._delivery.survey.nodes.get(id(obj))
        if node:
            return self._delivery.twin_of(node)
        return None

    def for_a_probe(self) -> "OnlyTwins":
        return self


class Delivery:
    """The ranks are `reusable` if they may get another call."""

    survey: Survey

    def __init__(self, reusable: bool) -> None:
        self._reusable = reusable
        self._states: dict[Key, dict[Any, object]] = {}  # of the parts that the ranks have, by step
        self._numbered: dict[int, tuple[int, Node]] = {}  # by id
        self._new_numbers = itertools.count()
        self._forgotten: list[int] = []  # numbers that the ranks have yet to drop
        self._import_numbers: dict[str, int] = {}
        self._settled: dict[Global, Need] = {}  # their entered objects need no more edits
        self._failed: set[Global] = set()  # tried again only if a call reaches them
        self._can_copy: dict[int, bool] = {}  # these two are by id
        self._small: dict[int, bool] = {}
        self._with_contents: set[Global] = set()
        self._has_survey = False

    def start_call(
        self, numbers: dict[str, int], foreign: Mapping[str, set[str]], marks: Birthmarks
    ) -> None:
        """`numbers` are those of the imports."""
        self._maps = MappedFiles()
        self._contents: dict[int, fingerprints.Fingerprint] = {}  # by id, for this call
        if self._has_survey and numbers == self._import_numbers and self.survey.is_current():
            return
        self.survey = Survey(foreign, marks)
        self._has_survey = True
        if self._reusable:
            self.survey.start_watching()
        reloaded = {
            name for name, number in self._import_numbers.items() if numbers.get(name) != number
        }
        for key in [key for key in self._states if type(key) is Twin and key.path[0] in reloaded]:
            del self._states[key]
        self._import_numbers = numbers
        for gone in self._numbered.keys() - self.survey.nodes.keys():
            self._drop_number(gone)
        for name, module in self.survey.modules.items():  # the caller has added and deleted these
            for root in self._states_of(module):
                self.survey.nodes_of.setdefault((name, root), [])
                self.survey.others_of.setdefault((name, root), [])
        self._settled.clear()
        self._failed.clear()
        self._can_copy.clear()
        self._small.clear()
        nodes = self.survey.nodes.values()
        self._with_contents = {node.root for node in nodes if node.role in _WITH_CONTENTS}

    def is_in_modules(self, obj: object) -> bool:
        return id(obj) in self.survey.nodes

    def twin_of(self, node: Node) -> Twin | None:
        birthmark = node.birthmark
        if birthmark is None or node.role is Role.TUPLE:
            return None
        if node.role not in IN_PLACE and self._can_be_copied(node.obj):
            return None
        return Twin(birthmark.path, type(node.obj).__name__)

    def key_of(self, node: Node) -> Key | None:
        """`None` if the ranks don't have the object."""
        twin = self.twin_of(node)
        if twin:
            return twin
        if id(node.obj) not in self._numbered:
            return None
        number, _ = self._numbered[id(node.obj)]
        if number not in self._states:
            return None
        if node.role is Role.OPAQUE and self._has_changed(node, number, is_reached=True):
            self._drop_number(id(node.obj))
            return None
        return number

    def _states_of(self, node: Node) -> dict[Any, object]:
        key = self.key_of(node)
        if key is None:
            return {}
        return self._states.get(key, {})

    def _can_be_copied(self, obj: Any) -> bool:
        if id(obj) not in self._can_copy:
            self._can_copy[id(obj)] = not self._shows_a_file(obj) and can_pickle(obj)
        return self._can_copy[id(obj)]

    def _shows_a_file(self, obj: Any) -> bool:
        """A rank's own mapping shows the same, so it is never read."""
        kind = parts.kind_of(obj)
        data = storage_of(obj) if kind is Kind.TENSOR else obj
        if kind not in (Kind.TENSOR, Kind.ARRAY) or data is None:
            return False
        return self._maps.of(data) is FileMapping.FILE

    def _number_for(self, node: Node) -> int:
        if id(node.obj) not in self._numbered:
            self._numbered[id(node.obj)] = next(self._new_numbers), node
        return self._numbered[id(node.obj)][0]

    def _drop_number(self, key: int) -> None:
        number, _ = self._numbered.pop(key)
        if self._states.pop(number, None) is not None:
            self._forgotten.append(number)
            self._settled.clear()  # whatever holds the object needs the new one

    def take_forgotten(self) -> list[int]:
        forgotten = self._forgotten
        self._forgotten = []
        return forgotten

    def to_introduce(self, nodes: Iterable[Node]) -> list[tuple[int, Node]]:
        """Those of a parcel's objects that have gone by value, each with a number."""
        new = [node for node in nodes if node.role is not Role.TUPLE and self.key_of(node) is None]
        return [(self._number_for(node), node) for node in new]

    def note_introduced(self, numbered: list[tuple[int, Node]]) -> None:
        for number, node in numbered:
            states: dict[Any, object] = {}
            self._states[number] = states
            if node.role is Role.ENTERED:
                states.update(
                    (step, state) for step, _, state in self._parts_of(node, Need.ALL, {})
                )
            elif node.role in _WITH_CONTENTS:
                states[_CONTENTS] = self._state_of_contents(node)

    def is_shared(self, node: Node) -> bool:
        """Whether the ranks' copy of it has the caller's values."""
        if node.role is Role.OPAQUE:
            return self.twin_of(node) is None
        is_data = node.role is Role.DATA and not self._shows_a_file(node.obj)
        return (is_data or node.role in (Role.ENTERED, Role.LARGE)) and self._is_to_update(node)

    def unreached(self, reached: Mapping[Global, object]) -> list[Global]:
        """The other globals that may need edits."""
        candidates: Iterable[Global] = self.survey.nodes_of
        if len(self._settled) == len(self.survey.nodes_of):
            candidates = self._with_contents
        return [
            root
            for root in candidates
            if root not in self._failed and (root not in reached or root not in self._settled)
        ]

    def edits_of(self, root: Global, need: Need, met: list[Any]) -> list[Pending]:
        """`met` gets the definitions in what isn't entered, and isn't sent again."""
        nodes = self.survey.nodes_of[root]
        only_changes = need is Need.CHANGES and not self._is_small(nodes)
        found: list[Pending] = []
        for node in nodes if root in self._with_contents else ():
            if node.role in _WITH_CONTENTS and self._is_to_update(node):
                found += self._edits_of_contents(node, need, only_changes, met)
        settled = self._settled.get(root)
        is_settled = settled is need or (need is Need.CHANGES and settled is not None)
        if is_settled and not (need is not Need.CHANGES and self._may_hold_a_script(root)):
            return found
        self._settled[root] = need
        module = self.survey.modules[root[0]]
        found += self._edits_of_parts(module, need, only_changes, root[1])
        for node in nodes:
            if node.role is Role.ENTERED and self._has_parts(node) and self._is_to_update(node):
                found += self._edits_of_parts(node, need, only_changes)
        return found

    def _has_parts(self, node: Node) -> bool:
        """Most functions have none, and never had."""
        if node.parts or type(node.obj) is not FunctionType or not node.birthmark:
            return True
        return bool(node.birthmark.marks or (self._reusable and self._states_of(node)))

    def _may_hold_a_script(self, root: Global) -> bool:
        return root in self._failed or any(map(_is_scripts, self.survey.others_of[root]))

    def _is_small(self, nodes: list[Node]) -> bool:
        if sum(parts.kind_of(node.obj) is not Kind.FUNCTION for node in nodes) > _MOST_OBJECTS:
            return False
        if sum(size_of(node) for node in nodes if node.role in _WITH_CONTENTS) > SMALL:
            return False
        opaque = [node for node in nodes if node.role is Role.OPAQUE]
        return all(self._is_known_small(node) for node in opaque)

    def _is_known_small(self, node: Node) -> bool:
        if id(node.obj) not in self._small:
            self._small[id(node.obj)] = not self._shows_a_file(node.obj) and is_small(node.obj)
        return self._small[id(node.obj)]

    def _is_to_update(self, node: Node) -> bool:
        """A library's object that can't be pickled, a writer say, stays wholly the rank's own."""
        return node.within is None or self._can_be_copied(node.within)

    def _edits_of_parts(
        self, node: Node, need: Need, only_changes: bool, only_step: str | None = None
    ) -> Iterator[Pending]:
        key = self.key_of(node)
        if key is None:  # it will go by value, in an edit of what holds it
            return
        birthmark = node.birthmark
        marks = birthmark.marks if birthmark else {}
        states = self._states.get(key, {})
        if only_step:
            root = (node.path[0], only_step)
        else:
            root = node.root
        if states:
            was_large = _CONTENTS in states
        else:
            was_large = bool(birthmark and birthmark.glance)
        if was_large:  # so what it holds in the ranks isn't known part by part
            states.clear()
            only_changes = False
            yield Pending(ModuleEdit(root, key, Mark.MEMBERS, [], False), _EMPTIED, None, True)
        for step, value, state in self._parts_of(node, need, states, only_step):
            as_imported = state[1]
            if states.get(step) == state or (only_changes and as_imported and step not in states):
                continue
            if as_imported and self._is_same_in_ranks(node, step, value):
                value = Signal.AS_IMPORTED
            mark = marks.get(step)
            is_expected = mark == mark_of(value) or birthmarks.has_class_of(mark, value)
            if type(value) is Members:
                value = list(value)
            edit = ModuleEdit(root, key, step, value, as_imported)
            yield Pending(edit, step, state, is_expected)

    def _parts_of(
        self, node: Node, need: Need, states: dict[Any, object], only_step: str | None = None
    ) -> Iterator[tuple[Any, Any, tuple[object, bool]]]:
        """Each step with its value and its state: a mark, and whether the import has made it so."""
        birthmark = node.birthmark
        marks = birthmark.marks if birthmark else {}
        may_stay = birthmark is not None and need is not Need.ALL_AS_CALLERS
        steps: list[Any] = [only_step]
        if only_step is None:
            steps = list({**node.parts, **marks, **states})
        for step in steps:
            if step is Mark.ORDER or step is _EMPTIED or step is _CONTENTS:
                continue
            value = node.parts.get(step, Mark.ABSENT)
            is_as_marked = marks.get(step, _NO_MARK) == mark_of(value)
            is_kept = is_as_marked and self._is_same_in_ranks(node, step, value)
            if is_kept and step not in states:
                continue
            state = self._mark_for_ranks(value, need), is_kept or (may_stay and is_as_marked)
            yield step, value, state
        if only_step is None and issubclass(type(node.obj), dict):
            keys = keys_in(node.parts)
            yield Mark.ORDER, keys, (keys, may_stay and keys == keys_in(marks))

    def _is_same_in_ranks(self, holder: Node, step: Any, value: Any) -> bool:
        """Of a part that is as the import made it: whether a rank's can't be another."""
        if is_atom(value) or type(value) in (Members, tuple):
            return False
        if type(step) is tuple or step is Mark.ORDER:  # the import may have drawn other keys
            return False
        node = self.survey.nodes.get(id(value))
        if node is None or node.role is Role.KEPT:
            # A function or the like may have been drawn at random, unless this is its own name.
            if isinstance(value, Enum):
                return value.name == step
            is_named = _is_definition(value) or type(value) is BuiltinFunctionType
            return not is_named or value.__name__ == step
        birthmark = node.birthmark
        is_twin = birthmark is not None and node.role in IN_PLACE
        return is_twin and birthmark is not None and birthmark.path == (*holder.path, step)

    def _mark_for_ranks(self, value: Any, need: Need) -> object:
        if not self._reusable:
            return None
        if type(value) is Members or (type(value) is tuple and len(value) <= outline.MOST_MEMBERS):
            return tuple(self._mark_for_ranks(each, need) for each in value)
        node = self.survey.nodes.get(id(value))
        if node is None:
            # A script's definition comes with its globals, which may have changed.
            if _is_scripts(value) and need is not Need.CHANGES:
                return object()
            return mark_of(value)
        if node.role is Role.TUPLE:
            return [self._mark_for_ranks(each, need) for each in node.parts.values()]
        birthmark = node.birthmark
        if birthmark and node.role in (*IN_PLACE, Role.KEPT):
            return birthmark.path
        return self._number_for(node)

    def _edits_of_contents(
        self, node: Node, need: Need, only_changes: bool, met: list[Any]
    ) -> Iterator[Pending]:
        is_reached = need is not Need.CHANGES
        if node.role is Role.OPAQUE:
            number, _ = self._numbered.get(id(node.obj), (None, None))
            if number in self._states and self._has_changed(node, number, not only_changes):
                self._drop_number(id(node.obj))
            return
        key = self.key_of(node)
        if key is None or (type(key) is Twin and self._shows_a_file(node.obj)):
            return
        birthmark = node.birthmark
        as_imported = birthmark is not None and birthmark.glance == glance_at(node, self._maps)
        is_expected = as_imported
        if _CONTENTS in self._states.get(key, {}):
            has_changed = self._has_changed(node, key, not only_changes)
            if is_reached and id(node.obj) in self._contents:
                met += self._contents[id(node.obj)].definitions
            if not has_changed:
                return
            as_imported = False
        elif only_changes and as_imported:
            return
        as_imported &= need is not Need.ALL_AS_CALLERS and node.role is not Role.CACHE
        state = self._state_of_contents(node)
        for step, value in contents_of(node).items():
            edit = ModuleEdit(node.root, key, step, value, as_imported)
            yield Pending(edit, _CONTENTS, state, is_expected=is_expected)

    def _state_of_contents(self, node: Node) -> tuple[object, bytes] | None:
        if not self._reusable:
            return None
        return glance_at(node, self._maps), self._fingerprint(node).digest

    def _fingerprint(self, node: Node) -> fingerprints.Fingerprint:
        if id(node.obj) not in self._contents:
            if node.role is Role.OPAQUE:
                value = node.obj
            else:
                value = contents_of(node)
            nodes = self.survey.nodes
            self._contents[id(node.obj)] = fingerprints.take(
                value, lambda obj: obj is not node.obj and id(obj) in nodes
            )
        return self._contents[id(node.obj)]

    def _has_changed(self, node: Node, key: Key, is_reached: bool) -> bool:
        """Since the ranks got it. Only a glance tells of large data that a call doesn't reach."""
        state = self._states[key].get(_CONTENTS)
        if not self._reusable:
            return False
        if type(state) is not tuple or state[0] != glance_at(node, self._maps):
            return True
        return is_reached and state[1] != self._fingerprint(node).digest

    def note_packed(self, pending: Iterable[Pending]) -> None:
        for each in pending:
            self._states.setdefault(each.edit.key, {})[each.step] = each.state

    def note_missed(self, roots: Iterable[Global]) -> None:
        """The ranks may lack some of what they have been sent of these, or nothing could be."""
        for root in roots:
            if root not in self.survey.nodes_of:
                continue
            self._failed.add(root)
            self._states.setdefault(Twin(root[:1], "module"), {})[root[1]] = object()
            for node in self.survey.nodes_of[root]:
                if id(node.obj) in self._numbered:
                    self._drop_number(id(node.obj))
                states = self._states_of(node)
                states.update(dict.fromkeys(states, object()))

    def note_unsendable(self, root: Global) -> None:
        self._failed.add(root)

    def start_afresh(self) -> None:
        """It is unknown what the ranks have."""
        if self._has_survey:
            self.note_missed(list(self.survey.nodes_of))
            self._failed.clear()
            self._settled.clear()


_WITH_CONTENTS = (Role.LARGE, Role.DATA, Role.CACHE, Role.OPAQUE)
_NO_MARK = mark_of(Mark.ABSENT)


def _is_definition(value: Any) -> bool:
    return parts.kind_of(value) in (Kind.FUNCTION, Kind.CLASS)


def _is_scripts(value: Any) -> bool:
    return _is_definition(value) and scripts.is_from_script(value)
