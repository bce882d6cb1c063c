"""This module has the one rule for blaming a rank that others wait for, whoever started them.

A rank is blamed only if a peer's unfinished operation is known to need it: the operation says
which count that rank must reach, and the rank has not reached it, or has posted another there.
"""

import enum
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torchfoo._errors import describe_mismatch, name_ranks
from torchfoo._protocol.messages import Action
from torchfoo._protocol.progress import (
    MADE,
    ON_GPU,
    SPLITS,
    Collective,
    Progress,
    Wait,
    message_counter,
)

_LONG_WAIT = 20.0  # seconds
_USE_NO_SYNC = (
    "After make_ddp, backward passes and optimizer steps are collectives too. So don't skip one, "
    "and wrap any that only some ranks make in tfoo.no_sync(model)."
)

# What a rank raises because of another rank.
_SECONDARY_ERROR = re.compile(
    r"^torch\.distributed\.Dist(Network|Store)Error|ncclRemoteError"
    r"|gloo.*(Connection (closed|reset|refused)|Broken pipe|Timed out|[Tt]imeout|pair closure)",
    re.DOTALL,
)


def is_secondary_error_text(summary: str) -> bool:
    """Return whether an exception's summary shows that another rank caused it."""
    return bool(_SECONDARY_ERROR.search(summary[:2000]))


class Fault(enum.Enum):
    """A fault says what the rank that others wait for has done."""

    LEFT = enum.auto()  # it has returned or yielded
    LATE = enum.auto()
    LATE_ON_GPU = enum.auto()  # it is late, and waits for its own GPU
    CYCLE = enum.auto()  # it waits for one of them
    MISMATCH = enum.auto()  # it is in another collective than theirs
    NOT_AVERAGING = enum.auto()  # it is in a collective, and they are averaging gradients
    YIELDED_MORE = enum.auto()
    YIELDED_LESS = enum.auto()


class Stuck(NamedTuple):
    """This diagnosis names a rank that others wait for, and the reason."""

    rank: int  # the one they wait for
    waiters: list[int]
    why: Fault
    details: str = ""


def missing(wait: Wait, ranks: Mapping[int, Progress]) -> list[int]:
    """Return those of `ranks` that have yet to do their part in `wait`."""
    peers = [peer for peer in wait.peers if peer in ranks]
    if wait.counter == MADE:
        return [peer for peer in peers if wait.group not in ranks[peer].counts]
    # Nothing is known of a peer that has destroyed the group.
    counts = {
        peer: _reached(ranks[peer].counts[wait.group], wait.counter)
        for peer in peers
        if wait.group in ranks[peer].counts
    }
    if wait.pooled:
        short = len(counts) == len(wait.peers) and sum(counts.values()) < wait.count
        could_send = [peer for peer in peers if not ranks[peer].finished]
        return could_send or peers if short else []
    return [peer for peer, count in counts.items() if count < wait.count]


def _reached(counts: Mapping[str, int], counter: str) -> int:
    """Return a counter's value, including unfinished receives from any source.

    An unfinished receive from any source may be the one that a send needs.
    """
    words = counter.split()
    spare = counts.get(message_counter("from", "any", words[-1]), 0) if words[0] == "from" else 0
    return counts.get(counter, 0) + spare


def find_hang(
    current: Collection[Progress],
    ranks: Mapping[int, Progress],
    ended: Collection[int],
    is_overdue: Callable[[Wait], bool],
) -> Stuck | None:
    """Find the rank that others wait for in vain, or for too long.

    `current` has the progress of those `ranks` that have reported in this step. Those in `ended`
    have left their function.
    """
    waiters = [each for each in current if each.waits and each.rank not in ended]
    if not waiters:
        return None
    finished = {p.rank: p for p in current if p.awaits_gpu or (p.finished and p.rank in ended)}
    found = find_mismatch(current) or find_abandoned(waiters, finished)
    found = found or find_missed_backward(waiters)
    for each in waiters:
        found = found or find_late(each.rank, list(filter(is_overdue, each.waits)), ranks, ended)
    return found


def find_abandoned(waiters: Collection[Progress], finished: Mapping[int, Progress]) -> Stuck | None:
    """Find a finished rank that another is blocked on, which proves a hang at any time."""
    left_waiting: dict[int, set[int]] = {}
    for waiter in waiters:
        if waiter.blocked:
            for wait in waiter.waits:
                for rank in missing(wait, finished) if wait.awaited else ():
                    left_waiting.setdefault(rank, set()).add(waiter.rank)
    return _most_missed(left_waiting)


def find_mismatch(ranks: Collection[Progress]) -> Stuck | None:
    """Find a rank whose collective differs from its peers' at the same sequence number.

    That proves a hang, if one of the ranks is blocked in the collective.
    """
    by_slot: dict[tuple[str, str, int], dict[int, Collective]] = {}
    for each in sorted(ranks, key=lambda each: each.rank):
        for collective in each.collectives:
            by_slot.setdefault(collective.slot, {})[each.rank] = collective
    blocked = {each.rank: f"at {each.line}" for each in ranks if each.blocked}
    for _, found in sorted(by_slot.items(), key=lambda item: item[0][2]):
        votes = Counter(collective.signature for collective in found.values())
        if len(votes) > 1 and any(r in blocked and not found[r].is_done for r in found):
            outlier = min(found, key=lambda rank: votes[found[rank].signature])
            others = [rank for rank in found if found[rank].signature != found[outlier].signature]
            doing = {
                r: f"{found[r].text}, {blocked.get(r, 'and has ended its step')}" for r in found
            }
            return Stuck(outlier, others, Fault.MISMATCH, describe_mismatch(doing))
    return None


def find_missed_backward(current: Collection[Progress]) -> Stuck | None:
    """Find a rank that waits for others in a collective, while they wait for it to average.

    That is proof of a hang too. The two waits are in different groups, so `find_mismatch` can't
    compare them.
    """
    blocked = {each.rank: each for each in current if each.blocked}
    for waiter in blocked.values():
        averaging = [wait for wait in waiter.waits if wait.is_for_averaging]
        for rank in (rank for wait in averaging for rank in missing(wait, blocked)):
            other = blocked[rank]
            for wait in other.waits:
                # Only the main thread's wait holds the rank up. Another's may be for a save.
                holds_up = wait.awaited and (other.is_in_operation or wait.is_on_gpu)
                if holds_up and not wait.is_for_averaging and waiter.rank in missing(wait, blocked):
                    return Stuck(rank, [waiter.rank], Fault.NOT_AVERAGING, other.line)
    return None


def is_stalled_on_gpu(current: Collection[Progress], ranks: Mapping[int, Progress]) -> bool:
    """Return whether it is worth reading which nccl collectives the ranks are in.

    It isn't while they merely wait for one that still works, as on a checkpoint.
    """
    stuck = [each for each in current if each.is_stuck_on_gpu]
    at_rest = [each for each in current if each.blocked or each.finished]
    if stuck and len(at_rest) == len(ranks):
        return True
    if any(not needs(each, ranks) for each in stuck):
        return True
    # Two ranks may differ from each other, while both wait for a third that never comes.
    long_stuck = [each for each in stuck if any(wait.seconds > _LONG_WAIT for wait in each.waits)]
    return len(long_stuck) > 1


def _most_missed(left_waiting: Mapping[int, set[int]]) -> Stuck | None:
    if not left_waiting:
        return None
    rank = max(left_waiting, key=lambda rank: len(left_waiting[rank]))
    return Stuck(rank, sorted(left_waiting[rank]), Fault.LEFT)


def find_late(
    waiter: int, overdue: Collection[Wait], ranks: Mapping[int, Progress], ended: Collection[int]
) -> Stuck | None:
    """Find the rank to blame for waits that have timed out.

    A rank that is itself waiting passes the blame on to the ranks that it waits for.
    """
    chain = [waiter]
    needed = [rank for wait in overdue for rank in missing(wait, ranks)]
    while new := [rank for rank in needed if rank not in chain]:
        onward = {rank: needs(ranks[rank], ranks) for rank in new}
        roots = [rank for rank in new if not onward[rank]]
        if roots:
            late = min(roots, key=lambda rank: rank in ended)
            others = {rank for rank in ranks if late in needs(ranks[rank], ranks)}
            return Stuck(late, sorted({*chain, *others}), _why_late(ranks[late], late in ended))
        chain.append(new[0])
        needed = onward[new[0]]
    if len(chain) == 1:
        return None
    # In a cycle none is first. The likeliest to be at fault is the one that most others need.
    needed_by = Counter(rank for each in ranks.values() for rank in set(needs(each, ranks)))
    likeliest = max(chain, key=lambda rank: needed_by[rank])
    return Stuck(likeliest, sorted({*chain, *needed_by} - {likeliest}), Fault.CYCLE)


def _why_late(late: Progress, has_ended: bool) -> Fault:
    if has_ended:
        return Fault.LEFT
    # Its peers have posted all that it needs. But on a GPU that may be queued behind a wait for it.
    if late.blocked and any(wait.is_on_gpu for wait in late.waits):
        return Fault.LATE_ON_GPU
    return Fault.LATE


def needs(progress: Progress, ranks: Mapping[int, Progress]) -> list[int]:
    """Return the ranks that this one waits for."""
    return [rank for wait in progress.waits for rank in missing(wait, ranks)]


def find_uneven_yield(yielded: Collection[int], world_size: int) -> Stuck | None:
    """Find the rank to blame when some ranks have yielded and the rest have returned."""
    returned = [rank for rank in range(world_size) if rank not in yielded]
    if not (yielded and returned):
        return None
    if len(yielded) < len(returned):
        return Stuck(min(yielded), returned, Fault.YIELDED_MORE)
    return Stuck(returned[0], sorted(yielded), Fault.YIELDED_LESS)


def find_unmatched(
    ranks: Collection[Progress], matters: Callable[[str, str], bool] = lambda *_: True
) -> Stuck | None:
    """Find an idle rank that hasn't done its part in another idle rank's operation.

    Only the counters for which `matters(group, counter)` holds are compared.
    """
    by_rank = {each.rank: each for each in ranks}
    collectives: dict[tuple[str, str], dict[int, int]] = {}  # by group and backend, each count
    left_waiting: dict[int, set[int]] = {}
    for own in ranks:
        for group, counts in own.counts.items():
            for counter, count in counts.items():
                if counter == SPLITS or not (count and matters(group, counter)):
                    continue
                if " " not in counter:
                    collectives.setdefault((group, counter), {})[own.rank] = count
                    continue
                direction, peer, tag = counter.split()
                other_direction = "from" if direction == "to" else "to"
                theirs = message_counter(other_direction, own.rank, tag)
                peers = [] if peer == "any" else [int(peer)]
                for rank in missing(Wait(peers, group, theirs, count, 0), by_rank):
                    left_waiting.setdefault(rank, set()).add(own.rank)
    for (group, backend), entered in collectives.items():
        most = max(entered.values())
        for rank in missing(Wait(list(by_rank), group, backend, most, 0), by_rank):
            left_waiting.setdefault(rank, set()).update(r for r in entered if entered[r] == most)
    return _most_missed(left_waiting)


def are_in_step(ranks: Collection[Progress]) -> bool:
    """Return whether idle ranks have matched all their operations, so the group can be reused."""
    counts = [item for rank in ranks for each in rank.counts.values() for item in each.items()]
    receives_from_any = any(count for counter, count in counts if counter.startswith("from any"))
    all_have_groups = len({bool(rank.counts) for rank in ranks}) == 1
    return all_have_groups and not (receives_from_any or find_unmatched(ranks))


class Unmatched(NamedTuple):
    """This result says whether a step has left an operation unmatched, if that is known yet."""

    is_known: bool  # False while a thread may yet do its part
    stuck: Stuck | None


def left_unmatched(ranks: Collection[Progress], reusable: bool) -> Unmatched:
    """Find a rank that ended its step without joining an operation that a later one could match."""

    def matters(group: str, counter: str) -> bool:
        # gloo matches messages by tag, and a daemon thread may be using a subgroup.
        if counter == "gloo":
            return reusable and group == "0"
        return "nccl" in counter or counter.endswith(ON_GPU)

    if not all(rank.finished for rank in ranks):
        return Unmatched(False, None)
    return Unmatched(True, find_unmatched(ranks, matters))


class UnmatchedTracker:
    """This class keeps one call's operations from matching the next call's, on one set of ranks.

    nccl pairs operations by their order alone, and may finish a small send or broadcast that no
    peer has joined. So a call must end with the ranks' counts in step. A paused generator needn't.
    """

    def __init__(self) -> None:
        self._generator: int | None = None  # the one that has left the counts out of step
        self.abandoned = False  # the last step closed it like that, so the group must be remade

    def expects_idle_gpu(self, number: int, action: Action) -> bool:
        """Return whether nothing should still run if this step of call `number` is its last."""
        return self._generator is None or (self._generator == number and action is not Action.CLOSE)

    def check(self, number: int, action: Action, yielded: bool, found: Unmatched) -> Stuck | None:
        """Return the rank that skipped an operation, if any, in a step where none failed."""
        self.abandoned = False
        if not found.is_known:
            return None
        if not found.stuck:
            self._generator = None
        elif yielded:
            self._generator = self._generator or number
        elif self.expects_idle_gpu(number, action):
            return found.stuck
        else:
            self.abandoned = self._generator == number
        return None

    def forget(self) -> None:
        """Forget the unmatched operations, once the process group has been aborted."""
        self._generator = None


def explain(stuck: Stuck, yielded: bool = False) -> str:
    """Return the text that follows the rank's name in an error message."""
    waiters = name_ranks(stuck.waiters) if stuck.waiters else "a collective"
    if stuck.why is Fault.LEFT:
        return (
            f"has {'yielded' if yielded else 'returned'}, and left {waiters} waiting for it. Every "
            "rank must make the same collective calls; look for one inside rank_zero_only or an "
            f"`if` on the rank, or for ranks with different numbers of batches. {_USE_NO_SYNC}"
        )
    if stuck.why is Fault.NOT_AVERAGING:
        return (
            f"is in a collective at {stuck.details}, and has left {waiters} waiting in a backward "
            "pass or an optimizer step. Look for ranks with different numbers of batches, or an "
            f"`if` on the rank. {_USE_NO_SYNC}"
        )
    if stuck.why is Fault.LATE:
        return f"has kept {waiters} waiting past the timeout."
    if stuck.why is Fault.LATE_ON_GPU:
        return (
            f"has kept {waiters} waiting past the timeout, and waits for its own GPU. Unless a "
            "kernel is that slow, they wait for each other, and must make their collective calls, "
            "sends and receives in the same order."
        )
    if stuck.why is Fault.MISMATCH:
        return f"and {waiters} {stuck.details}"
    if stuck.why is Fault.CYCLE:
        return (
            f"and {waiters} wait for each other. They must make their collective calls, sends and "
            "receives in the same order."
        )
    comparison = "more" if stuck.why is Fault.YIELDED_MORE else "less"
    return f"has yielded {comparison} often than {waiters}. Every rank must yield equally often."
