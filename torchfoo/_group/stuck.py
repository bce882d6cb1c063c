"""The one rule for blaming a rank that others wait for, whoever started the ranks.

A rank is blamed only if a peer's unfinished operation is known to need it: the operation says
which count that rank must reach, and the rank has not reached it.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torchfoo._protocol.progress import MADE, Progress, Wait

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
    left: bool  # its function has ended, and it isn't just late
    cycle: bool = False  # it waits too, for one of them


def missing(wait: Wait, ranks: Mapping[int, Progress]) -> list[int]:
    """Those of `ranks` that have yet to do their part in `wait`."""
    peers = [peer for peer in wait.peers if peer in ranks]
    if wait.counter == MADE:
        return [peer for peer in peers if wait.group not in ranks[peer].counts]
    # Nothing is known of a peer that has destroyed the group.
    counts = {
        peer: ranks[peer].counts[wait.group].get(wait.counter, 0)
        for peer in peers
        if wait.group in ranks[peer].counts
    }
    if wait.pooled:
        short = len(counts) == len(wait.peers) and sum(counts.values()) < wait.count
        could_send = [peer for peer in peers if not ranks[peer].finished]
        return (could_send or peers) if short else []
    return [peer for peer, count in counts.items() if count < wait.count]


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
    return Stuck(rank, sorted(left_waiting[rank]), left=True)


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
            return Stuck(late, sorted({*chain, *others}), left=late in ended)
        chain.append(new[0])
        needed = onward[new[0]]
    if len(chain) == 1:
        return None
    return Stuck(chain[1], sorted(set(chain) - {chain[1]}), left=False, cycle=True)


def _needs(progress: Progress, ranks: Mapping[int, Progress]) -> list[int]:
    return [rank for wait in progress.waits for rank in missing(wait, ranks)]
