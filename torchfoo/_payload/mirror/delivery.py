"""The delivery decides which values of the user's modules one set of ranks needs.

Live ranks get each value once, and again only when the caller changes it. So what they store in a
module lasts.
"""

import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torchfoo._payload.mirror.changes import (
    OWN,
    Comparison,
    ImportRequest,
    Key,
    ModuleEdit,
    ObjectSummary,
    Place,
    name_of,
)
from torchfoo._payload.mirror.reading import Global, Role, memory_of
from torchfoo._payload.mirror.survey import Group, Node, Survey
from torchfoo._payload.pickling.reducers import LRU_CACHE
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Mark, Members

_OUTDATED = object()  # in `Node.sent`: the ranks have some other value


class Pending(NamedTuple):
    """This is an edit that hasn't been sent yet."""

    node: Node
    edit: ModuleEdit
    is_a_change: bool = True  # or else the ranks have an equal value already


class Need(NamedTuple):
    """This says what a call needs of one global."""

    is_reached: bool = False  # then a script's functions in it go anew, with their globals
    comes_back: bool = False  # then objects that have no node go by value, to get a number
    as_callers: bool = False  # it is an argument, so not even a rank's own values stay


class Delivery:
    """The delivery owns the survey, and each node's record of what the ranks have."""

    def __init__(self) -> None:
        self.survey = Survey()
        self.warnings: list[str] = []
        self._due: set[Global] = set()  # the groups that may need edits
        self._overridden: set[Global] = set()  # those that will, after this call
        self._seed = int.from_bytes(os.urandom(8), "big") | 1 << 62

    def note_marked(self, groups: Iterable[Group]) -> None:
        """Note that these groups may have changed."""
        self._due.update((group.module.path[0], group.name) for group in groups)

    def _all_nodes(self) -> list[Node]:
        return [*self.survey.modules.values(), *self.survey.nodes.values()]

    # Comparing the ranks' imports with the caller's modules

    def needs_comparison(self, reached: Iterable[Global] = ()) -> bool:
        """Return whether there is a new module, or a new result in a cache that is `reached`."""
        groups = map(self.survey.groups.__getitem__, reached)
        caches = (n for group in groups for n in group.nodes if type(n.obj) is LRU_CACHE)
        return not all(node.is_compared for node in (*self.survey.modules.values(), *caches))

    def import_request(self, may_fail: bool) -> ImportRequest:
        """Describe all objects, for the ranks and the control process."""
        modules = {name: node.number for name, node in self.survey.modules.items()}
        summaries = {node.number: _summary_of(node) for node in self._all_nodes()}
        return ImportRequest(modules, self._seed, summaries, may_fail)

    def modules_that_differ(self, ranks: list[Comparison]) -> set[str]:
        """Return the names of the modules in which some rank differs from the caller."""
        numbers = {number for each in ranks for number, _ in each.differing}
        return {node.path[0] for node in self._all_nodes() if node.number in numbers}

    def settle(self, ranks: list[Comparison], control: Comparison | None) -> None:
        """Decide whose value counts at each place. `control` is `None` if no rank differs."""
        postponed = {name for each in ranks for name in each.failed}
        unmatched = set[int]().union(*(each.unmatched for each in ranks))
        new = {}
        for node in self._all_nodes():
            if not (node.is_compared or node.is_in_ranks or node.path[0] in postponed):
                new[node.number] = node
                node.is_compared = True
                node.is_in_ranks = node.number not in unmatched
                node.sent = dict(node.marks)
        if control is None:
            return
        for number, step in control.differing:
            if number in new and number in unmatched:
                new[number].sent[step] = _OUTDATED
        # The imports have made up keys in these, as with `uuid4`. No such key is a rank's own.
        in_ranks = {place for each in ranks for place in each.differing}
        made_up = {n for n, step in control.differing.keys() - in_ranks if type(step) is tuple}
        for place in in_ranks:
            number, step = place
            if number not in new or number in unmatched:
                continue
            node = new[number]
            is_reproduced = number not in control.unmatched and place not in control.differing
            if is_reproduced and (step in node.marks or number not in made_up):
                node.own[step] = node.marks.get(step)
                node.sent[step] = OWN
                continue
            node.sent[step] = _OUTDATED
            if _depends_on_rank(place, ranks, control):
                self._warn_of_both(node, step)
            if len(node.path) == 1:  # the caller may not have this global
                self.survey.groups.setdefault((*node.path, step), Group(node, step))
        self._due.update(self.survey.groups)

    def _warn_of_both(self, node: Node, step: Any) -> None:
        if step is not Mark.ORDER:
            self.warnings.append(
                f"{name_of((*node.path, step))} depends on the rank or the host, but the caller's "
                "value was also changed, drawn at random or read from the clock. So every rank "
                "gets the caller's value. Work out the rank's own part inside the function."
            )

    def forget_ranks(self) -> None:
        """Start afresh, with new ranks."""
        for node in self._all_nodes():
            node.is_compared = node.is_in_ranks = False
            node.sent, node.own = {}, {}

    # Edits

    def key_of(self, node: Node, as_callers: Collection[Global]) -> Key | None:
        """Return how the ranks find the object, or `None` if it has to go by value."""
        if node.is_in_ranks:
            return node.number
        holder, step = _nearest_in_ranks(node)
        if step in holder.own and node.root not in as_callers and node.marks == node.sent:
            return node.path if holder.own[step] == holder.marks.get(step) else None
        return None

    def take_due(self, besides: set[Global]) -> list[Global]:
        """Return the groups that may need edits, in order, and count them as dealt with."""
        due = self._due - besides
        self._due = set(self._overridden)
        self._overridden.clear()
        return [root for root in self.survey.groups if root in due] if due else []

    def edits_of(self, root: Global, need: Need) -> list[Pending]:
        """Return the edits of one global, and of the objects under it."""
        group = self.survey.groups[root]
        if not group.module.is_compared:
            return []
        # For each place: whether an object there, which the ranks lack, has changed inside.
        places = {(group.module, group.name): False}
        for node in group.nodes:
            if node.is_in_ranks and (
                node.marks != node.sent or node.own or node.scripted or node.unsurveyed
            ):
                steps = {**node.marks, **node.sent, **node.own}
                places.update({(node, step): False for step in steps})
        for node in group.nodes:
            if not node.is_in_ranks and node.marks != node.sent:
                places[_nearest_in_ranks(node)] = True
        if need.as_callers:
            self._overridden.add(root)  # the next call restores the ranks' own values
        edits = (self._edit(root, *place, inside, need) for place, inside in places.items())
        return [each for each in edits if each]

    def _edit(
        self, root: Global, node: Node, step: Any, has_changed_inside: bool, need: Need
    ) -> Pending | None:
        mark, sent = node.marks.get(step), node.sent.get(step)
        is_own = step in node.own and node.own[step] == mark and not has_changed_inside
        if is_own and not need.as_callers:
            edit = ModuleEdit(root, node.number, step, OWN, False)
            return None if sent is OWN else Pending(node, edit)
        is_a_change = has_changed_inside or mark != sent
        goes_anew = step in node.scripted or (need.comes_back and step in node.unsurveyed)
        if not (is_a_change or (goes_anew and need.is_reached)):
            return None
        if sent is OWN and not need.as_callers:
            self._warn_of_both(node, step)
        if has_changed_inside:
            node.own.pop(step, None)
        value = node.parts.get(step, Mark.ABSENT)
        value = list(value) if type(value) is Members else value
        return Pending(node, ModuleEdit(root, node.number, step, value, sent is OWN), is_a_change)

    def note_sent(self, roots: Iterable[Global], edits: Iterable[Pending]) -> None:
        """Note that these edits have been packed, and that these globals need no others."""
        for node, edit, _ in edits:
            node.sent.pop(edit.step, None)
            if edit.value is OWN or edit.step in node.marks:
                node.sent[edit.step] = OWN if edit.value is OWN else node.marks[edit.step]
        for root in roots:
            for node in self.survey.groups[root].nodes:
                if not node.is_in_ranks:
                    node.sent = dict(node.marks)

    def note_introduced(self, nodes: Iterable[Node]) -> None:
        """Note that these objects have gone by value."""
        for node in nodes:
            node.is_in_ranks = node.is_compared = True
            node.sent, node.own = dict(node.marks), {}

    def note_missed(self, edits: Iterable[Pending], introduced: Iterable[Node]) -> None:
        """Note that the ranks may lack these edits and objects, though they were packed."""
        for node, edit, _ in edits:
            node.sent[edit.step] = _OUTDATED
            self._due.add(edit.root)
        for node in introduced:
            node.is_in_ranks, node.sent = False, {}


def agrees_with_ranks(control: Comparison, ranks: list[Comparison]) -> bool:
    """Return whether the control has the ranks' value, wherever they differ from the caller."""
    return all(
        control.differing.get(place) == each.differing.get(place)
        for place in {place for each in ranks for place in each.differing}
        for each in ranks
    )


def _depends_on_rank(place: Place, ranks: list[Comparison], control: Comparison) -> bool:
    """Tell a value that depends on the rank from one that is new in each process, like a UUID.

    Such a value has another length, or an item that is the control's in some ranks but not in all.
    """
    expected = control.differing.get(place)
    found = [each.differing.get(place) for each in ranks]
    if expected is None or all(each == expected for each in found):
        return False
    if None in found:  # that rank has the caller's value
        return expected in found
    if any(each and len(each) != len(expected) for each in found):
        return True
    by_item = zip(expected, *filter(None, found), strict=True)
    return any(own in others and len(set(others)) > 1 for own, *others in by_item)


def _nearest_in_ranks(node: Node) -> tuple[Node, Any]:
    """Return the nearest holder that the ranks have, or else the module, and the step into it."""
    assert node.holder
    holder, step = node.holder
    while holder.holder and not holder.is_in_ranks:
        holder, step = holder.holder
    return holder, step


def _summary_of(node: Node) -> ObjectSummary:
    obj = node.obj
    name = None
    is_definition = parts.kind_of(obj) in (Kind.FUNCTION, Kind.CLASS) or type(obj) is LRU_CACHE
    if len(node.path) == 1:
        name = node.path
    elif is_definition and "<" not in obj.__qualname__:
        name = obj.__module__, *obj.__qualname__.split(".")
    memory = memory_of(obj) if node.role is Role.DATA else None
    is_new = not (node.is_compared or node.is_in_ranks)
    return ObjectSummary(node.path[0], node.role, node.signature, node.marks, name, memory, is_new)
