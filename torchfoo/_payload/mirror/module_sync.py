"""This module decides which values of the user's modules one set of ranks needs.

Live ranks get each value once, and again only when the caller changes it. So what they store in a
module lasts.
"""

import os
import pickle
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torchfoo._errors import warn
from torchfoo._payload.mirror.changes import (
    RANK_VALUE,
    Comparison,
    ImportRequest,
    Key,
    Location,
    ModuleEdit,
    ObjectSummary,
    name_of,
)
from torchfoo._payload.mirror.inspection import Global, Role, memory_of
from torchfoo._payload.mirror.module_graph import Group, ModuleGraph, Node
from torchfoo._payload.pickling.reducers import LRU_CACHE
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind, Members, Special
from torchfoo._protocol.messages import PackedCall

# This has a new control process answer the requests in turn, and returns its last answer.
Control = Callable[[list[PackedCall]], bytes]
_OUTDATED = object()  # in `Node.sent`: the ranks have some other value


class PendingEdit(NamedTuple):
    """This is an edit that hasn't been sent yet."""

    node: Node
    edit: ModuleEdit
    is_change: bool = True  # if false, the ranks already have an equal value


class Requirements(NamedTuple):
    """These flags say how a call uses one global, which decides what has to be sent."""

    is_reached: bool = False  # the script's functions in it are sent again, with their globals
    is_written_back: bool = False  # untracked objects in it are sent by value, to get a number
    as_arguments: bool = False  # it is passed as an argument, so per-rank values are replaced


class ModuleSync:
    """This class owns the module graph, and each node's record of what the ranks have."""

    def __init__(self) -> None:
        self.graph = ModuleGraph()
        self.warnings: list[str] = []
        self._pending: set[Global] = set()  # the groups that may need edits
        self._overridden: set[Global] = set()  # those whose per-rank values this call replaces
        self._seed = int.from_bytes(os.urandom(8), "big") | 1 << 62

    def note_refreshed(self, groups: Iterable[Group]) -> None:
        """Note that these groups may have changed."""
        self._pending.update((group.module.path[0], group.name) for group in groups)

    def _all_nodes(self) -> list[Node]:
        return [*self.graph.modules.values(), *self.graph.nodes.values()]

    # Comparing the ranks' imports with the caller's modules

    def needs_comparison(self, reached: Iterable[Global] = ()) -> bool:
        """Return whether there is a new module, or a new result in a cache that is `reached`."""
        groups = map(self.graph.groups.__getitem__, reached)
        caches = (n for group in groups for n in group.nodes if type(n.obj) is LRU_CACHE)
        return not all(node.is_compared for node in (*self.graph.modules.values(), *caches))

    def import_request(self, may_fail: bool) -> ImportRequest:
        """Describe all objects, for the ranks and the control process."""
        modules = {name: node.number for name, node in self.graph.modules.items()}
        summaries = {node.number: _summary_of(node) for node in self._all_nodes()}
        return ImportRequest(modules, self._seed, summaries, may_fail)

    def modules_that_differ(self, ranks: list[Comparison]) -> set[str]:
        """Return the names of the modules in which some rank differs from the caller."""
        numbers = {number for each in ranks for number, _ in each.differing}
        return {node.path[0] for node in self._all_nodes() if node.number in numbers}

    def resolve(self, ranks: list[Comparison], control: Comparison | None) -> None:
        """Decide whose value counts at each location. `control` is `None` if no rank differs."""
        postponed = {name for each in ranks for name in each.failed}
        unmatched = set[int]().union(*(each.unmatched for each in ranks))
        new = {}
        for node in self._all_nodes():
            if not (node.is_compared or node.is_in_ranks or node.path[0] in postponed):
                new[node.number] = node
                node.is_compared = True
                node.is_in_ranks = node.number not in unmatched
                node.sent = dict(node.fingerprints)
        if control is None:
            return
        for number, accessor in control.differing:
            if number in new and number in unmatched:
                new[number].sent[accessor] = _OUTDATED
        # Each import creates random keys in these dicts, as with `uuid4`. None is per-rank.
        in_ranks = {location for each in ranks for location in each.differing}
        with_random_keys = {
            n for n, accessor in control.differing.keys() - in_ranks if type(accessor) is tuple
        }
        for location in in_ranks:
            number, accessor = location
            if number not in new or number in unmatched:
                continue
            node = new[number]
            is_reproduced = number not in control.unmatched and location not in control.differing
            if is_reproduced and (accessor in node.fingerprints or number not in with_random_keys):
                node.per_rank[accessor] = node.fingerprints.get(accessor)
                node.sent[accessor] = RANK_VALUE
                continue
            node.sent[accessor] = _OUTDATED
            if _depends_on_rank(location, ranks, control):
                self._warn_of_conflict(node, accessor)
            if len(node.path) == 1:  # the caller may not have this global
                self.graph.groups.setdefault((*node.path, accessor), Group(node, accessor))
        self._pending.update(self.graph.groups)

    def _warn_of_conflict(self, node: Node, accessor: Any) -> None:
        if accessor is not Special.ORDER:
            self.warnings.append(
                f"{name_of((*node.path, accessor))} depends on the rank or the host, but the "
                "caller's value was also changed, drawn at random or read from the clock. So every "
                "rank gets the caller's value. Compute the per-rank part inside the function."
            )

    def forget_ranks(self) -> None:
        """Forget what has been sent, since new ranks have replaced the old ones."""
        for node in self._all_nodes():
            node.is_compared = node.is_in_ranks = False
            node.sent, node.per_rank = {}, {}

    # Edits

    def key_of(self, node: Node, as_arguments: Collection[Global]) -> Key | None:
        """Return how the ranks find the object, or `None` if it has to go by value."""
        if node.is_in_ranks:
            return node.number
        holder, accessor = _nearest_in_ranks(node)
        if (
            accessor in holder.per_rank
            and node.root not in as_arguments
            and node.fingerprints == node.sent
        ):
            return (
                node.path
                if holder.per_rank[accessor] == holder.fingerprints.get(accessor)
                else None
            )
        return None

    def take_pending(self, besides: set[Global]) -> list[Global]:
        """Return the groups that may need edits, in order, and clear that list."""
        due = self._pending - besides
        self._pending = set(self._overridden)
        self._overridden.clear()
        return [root for root in self.graph.groups if root in due] if due else []

    def edits_of(self, root: Global, required: Requirements) -> list[PendingEdit]:
        """Return the edits of one global, and of the objects under it."""
        group = self.graph.groups[root]
        if not group.module.is_compared:
            return []
        # For each location: whether an object there, which the ranks lack, has changed inside.
        locations = {(group.module, group.name): False}
        for node in group.nodes:
            if node.is_in_ranks and (
                node.fingerprints != node.sent
                or node.per_rank
                or node.from_script
                or node.untracked
            ):
                accessors = {**node.fingerprints, **node.sent, **node.per_rank}
                locations.update({(node, accessor): False for accessor in accessors})
        for node in group.nodes:
            if not node.is_in_ranks and node.fingerprints != node.sent:
                locations[_nearest_in_ranks(node)] = True
        if required.as_arguments:
            self._overridden.add(root)  # the next call restores the ranks' own values
        edits = (
            self._edit(root, *location, inside, required) for location, inside in locations.items()
        )
        return [each for each in edits if each]

    def _edit(
        self,
        root: Global,
        node: Node,
        accessor: Any,
        has_changed_inside: bool,
        required: Requirements,
    ) -> PendingEdit | None:
        fingerprint, sent = node.fingerprints.get(accessor), node.sent.get(accessor)
        is_per_rank = (
            accessor in node.per_rank
            and node.per_rank[accessor] == fingerprint
            and not has_changed_inside
        )
        if is_per_rank and not required.as_arguments:
            edit = ModuleEdit(root, node.number, accessor, RANK_VALUE, False)
            return None if sent is RANK_VALUE else PendingEdit(node, edit)
        is_change = has_changed_inside or fingerprint != sent
        is_resent = accessor in node.from_script or (
            required.is_written_back and accessor in node.untracked
        )
        if not (is_change or (is_resent and required.is_reached)):
            return None
        if sent is RANK_VALUE and not required.as_arguments:
            self._warn_of_conflict(node, accessor)
        if has_changed_inside:
            node.per_rank.pop(accessor, None)
        value = node.parts.get(accessor, Special.ABSENT)
        value = list(value) if type(value) is Members else value
        return PendingEdit(
            node, ModuleEdit(root, node.number, accessor, value, sent is RANK_VALUE), is_change
        )

    def note_sent(self, roots: Iterable[Global], edits: Iterable[PendingEdit]) -> None:
        """Note that these edits have been packed, and that these globals need no others."""
        for node, edit, _ in edits:
            node.sent.pop(edit.accessor, None)
            if edit.value is RANK_VALUE or edit.accessor in node.fingerprints:
                node.sent[edit.accessor] = (
                    RANK_VALUE if edit.value is RANK_VALUE else node.fingerprints[edit.accessor]
                )
        for root in roots:
            for node in self.graph.groups[root].nodes:
                if not node.is_in_ranks:
                    node.sent = dict(node.fingerprints)

    def note_introduced(self, nodes: Iterable[Node]) -> None:
        """Note that these objects have gone by value."""
        for node in nodes:
            node.is_in_ranks = node.is_compared = True
            node.sent, node.per_rank = dict(node.fingerprints), {}

    def note_missed(self, edits: Iterable[PendingEdit], introduced: Iterable[Node]) -> None:
        """Note that the ranks may lack these edits and objects, though they were packed."""
        for node, edit, _ in edits:
            node.sent[edit.accessor] = _OUTDATED
            self._pending.add(edit.root)
        for node in introduced:
            node.is_in_ranks, node.sent = False, {}


def ask_control(
    control: Control,
    sent: list[PackedCall],
    request: ImportRequest,
    differing: set[str],
    ranks: list[Comparison],
) -> Comparison:
    """Return what a fresh import gives in the caller's environment.

    Usually the caller has changed a small module of settings. Importing only the modules that
    differ is then enough, and spares the control process all the libraries that the others import.
    """
    if len(sent) == 1 and len(differing) < len(request.modules):
        some = {name: number for name, number in request.modules.items() if name in differing}
        shorter = pickle.dumps(request._replace(modules=some))
        answer = pickle.loads(control([sent[0]._replace(import_request=shorter, plug_ins=[])]))
        if _agrees_with_ranks(answer, ranks) and not answer.failed:
            return answer
    answer = pickle.loads(control(sent))
    for name in answer.failed.keys() & differing:
        warn(
            f"torchfoo imports {name} once more, outside the ranks, to tell which of its values "
            f"depend on the rank. That has failed, so all are the caller's: {answer.failed[name]}"
        )
    return answer


def _agrees_with_ranks(control: Comparison, ranks: list[Comparison]) -> bool:
    """Return whether the control has the ranks' value, wherever they differ from the caller."""
    return all(
        control.differing.get(location) == each.differing.get(location)
        for location in {location for each in ranks for location in each.differing}
        for each in ranks
    )


def _depends_on_rank(location: Location, ranks: list[Comparison], control: Comparison) -> bool:
    """Tell a value that depends on the rank from one that is new in each process, like a UUID.

    Such a value has another length, or an item that is the control's in some ranks but not in all.
    """
    expected = control.differing.get(location)
    found = [each.differing.get(location) for each in ranks]
    if expected is None or all(each == expected for each in found):
        return False
    if None in found:  # that rank has the caller's value
        return expected in found
    if any(each and len(each) != len(expected) for each in found):
        return True
    by_item = zip(expected, *filter(None, found), strict=True)
    return any(own in others and len(set(others)) > 1 for own, *others in by_item)


def _nearest_in_ranks(node: Node) -> tuple[Node, Any]:
    """Return the nearest parent that the ranks have, or else the module, and its accessor."""
    assert node.holder
    holder, accessor = node.holder
    while holder.holder and not holder.is_in_ranks:
        holder, accessor = holder.holder
    return holder, accessor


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
    return ObjectSummary(
        node.path[0], node.role, node.signature, node.fingerprints, name, memory, is_new
    )
