"""The one rule for blaming a rank that others wait for, whoever started the ranks.

A rank is blamed only if a peer's unfinished operation is known to need it: the operation says
which count that rank must reach, and the rank has not reached it.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torchfoo._errors import name_ranks
from torchfoo._protocol.progress import MADE, Progress, Wait, message_counter

# What a rank raises because of another rank.
_KNOCK_ON = re.compile(
    r"^torch\.distributed\.Dist(Network|Store)Error|ncclRemoteError"
    r"|gloo.*(Connection (closed|reset|refused)|Broken pipe|Timed out|[Tt]imeout|pair closure)",
    re.DOTALL,
)


def is_knock_on_text(summary: str) -> bool:
    return bool(_KNOCK_ON.search(summary[:2000]))


class Stuck(NamedTuple):
    rank: int  # the one they wait for
    waiters: list[int]
    # It has "left" (returned or yielded), is "late", waits for one of them in a "cycle", or has
    # "yielded more" or "yielded less" often.
    why: str


def missing(wait: Wait, ranks: Mapping[int, Progress]) -> list[int]:
    """Those of `ranks` that have yet to do their part in `wait`."""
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
        return (could_send or peers) if short else []
    return [peer for peer, count in counts.items() if count < wait.count]


def _reached(counts: Mapping[str, int], counter: str) -> int:
    """An unfinished receive from any source may be the one that a send needs."""
    words = counter.split()
    spare = counts.get(message_counter("from", "any", words[-1]), 0) if words[0] == "from" else 0
    return counts.get(counter, 0) + spare


def find_abandoned(waiters: Collection[Progress], finished: Mapping[int, Progress]) -> Stuck | None:
    """Proof of a hang, at any time: a rank is blocked on one that will do nothing more."""
    left_waiting: dict[int, set[int]] = {}
    for waiter in waiters:
        if waiter.blocked:
            for wait in waiter.waits:
                for rank in missing(wait, finished):
                    left_waiting.setdefault(rank, set()).add(waiter.rank)
    if not left_waiting:
        return None
    rank = max(left_waiting, key=lambda rank: len(left_waiting[rank]))
    return Stuck(rank, sorted(left_waiting[rank]), "left")


def find_late(
    waiter: int, wait: Wait, ranks: Mapping[int, Progress], ended: Collection[int]
) -> Stuck | None:
    """Whom to blame once `wait` has timed out. A rank that waits in its turn passes it on."""
    chain = [waiter]
    needed = missing(wait, ranks)
    while new := [rank for rank in needed if rank not in chain]:
        onward = {rank: _needs(ranks[rank], ranks) for rank in new}
        if roots := [rank for rank in new if not onward[rank]]:
            late = min(roots, key=lambda rank: rank in ended)
            others = {rank for rank in ranks if late in _needs(ranks[rank], ranks)}
            return Stuck(late, sorted({*chain, *others}), "left" if late in ended else "late")
        chain.append(new[0])
        needed = onward[new[0]]
    if len(chain) == 1:
        return None
    # In a cycle none is first. The likeliest to be at fault is the one that most others need.
    needed_by = Counter(rank for each in ranks.values() for rank in set(_needs(each, ranks)))
    likeliest = max(chain, key=lambda rank: needed_by[rank])
    return Stuck(likeliest, sorted({*chain, *needed_by} - {likeliest}), "cycle")


def _needs(progress: Progress, ranks: Mapping[int, Progress]) -> list[int]:
    return [rank for wait in progress.waits for rank in missing(wait, ranks)]


def find_uneven_yield(yielded: Collection[int], world_size: int) -> Stuck | None:
    """When every rank has yielded or returned: the odd one out."""
    returned = [rank for rank in range(world_size) if rank not in yielded]
    if not (yielded and returned):
        return None
    if len(yielded) < len(returned):
        return Stuck(min(yielded), returned, "yielded more")
    return Stuck(returned[0], sorted(yielded), "yielded less")


def are_in_step(ranks: Collection[Progress]) -> bool:
    """Whether idle ranks have matched all of each other's operations, so that the group is fit."""
    if len({bool(rank.counts) for rank in ranks}) > 1:
        return False
    collectives: dict[tuple[str, str], set[int]] = {}  # by group and backend: the ranks' counts
    unmatched = 0  # all sends, less all receives
    for rank in ranks:
        for group, counts in rank.counts.items():
            for counter, count in counts.items():
                way, _, peer = counter.partition(" ")
                if peer:
                    unmatched += {"to": count, "from": -count}.get(way, 0)
                else:
                    collectives.setdefault((group, counter), set()).add(count)
    return not unmatched and all(len(counts) == 1 for counts in collectives.values())


def explain(stuck: Stuck, yielded: bool = False) -> str:
    """What follows the name of the rank, in an error."""
    waiters = name_ranks(stuck.waiters) if stuck.waiters else "a collective"
    if stuck.why == "left":
        return (
            f"has {'yielded' if yielded else 'returned'}, and left {waiters} waiting for it. Every "
            "rank must make the same collective calls; look for one inside rank_zero_only or an "
            "`if` on the rank, or for ranks with different numbers of batches."
        )
    if stuck.why == "late":
        return f"has kept {waiters} waiting past the timeout."
    if stuck.why == "cycle":
        return (
            f"and {waiters} wait for each other. They must make their collective calls, sends and "
            "receives in the same order."
        )
    return f"has {stuck.why} often than {waiters}. Every rank must yield equally often."
