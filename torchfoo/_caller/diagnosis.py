"""Choosing the root cause: a pure function of what the ranks have reported, and the time."""

import re
import signal
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchfoo._group.waits import awaits
from torchfoo._protocol.messages import (
    Exited,
    Lost,
    Outcome,
    Progress,
    Quit,
    Raised,
    Returned,
    Running,
)

SETTLE = 1.0  # seconds for which other ranks' failures are awaited, to report them together
_CERTAIN = 1.0  # seconds of waiting for a rank that has left, after which that is no fluke
_START_TIME = 600.0  # ranks may arrive this far apart, however short the timeout

# What a rank raises because of another rank.
KNOCK_ON = re.compile(
    r"^torch\.distributed\.Dist(Network|Store)Error|ncclRemoteError"
    r"|gloo.*(Connection (closed|reset|refused)|Broken pipe|Timed out|[Tt]imeout|pair closure)",
    re.DOTALL,
)


class Stuck(NamedTuple):
    rank: int  # the one they wait for
    waiters: list[int]
    left: bool  # it has returned or exited, and isn't just late


Cause = Raised | Quit | Exited | Lost | Stuck


@dataclass
class Reports:
    """What the ranks have reported during one call, and when."""

    world_size: int
    running: set[int] = field(default_factory=set)
    progress: dict[int, Progress] = field(default_factory=dict)
    heard: dict[int, float] = field(default_factory=dict)  # when that progress came
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    exits: dict[int, Exited] = field(default_factory=dict)
    failures: list[tuple[float, Raised | Quit | Exited | Lost]] = field(default_factory=list)
    clock_from: float = 0.0  # waits count from here: when all ran, or a debugger let go

    def note(self, event: Any, now: float, our_doing: bool = False) -> None:
        if isinstance(event, Running):
            self.running.add(event.rank)
            self.clock_from = now
        elif isinstance(event, Progress):
            self.progress[event.rank], self.heard[event.rank] = event, now
        elif isinstance(event, Outcome):
            self.outcomes[event.rank] = event
            self.note(event.progress, now)
        elif isinstance(event, Exited):  # torchrun's second report has only the code
            self.exits[event.rank] = self.exits.get(event.rank, event)._replace(code=event.code)
        if isinstance(event, Raised | Quit | Exited | Lost) and not our_doing:
            self.failures.append((now, event))

    @property
    def all_returned(self) -> bool:
        return self.all_reported and all(isinstance(o, Returned) for o in self.outcomes.values())

    @property
    def all_reported(self) -> bool:
        return len(self.outcomes) == self.world_size


def is_knock_on(event: object) -> bool:
    return isinstance(event, Raised) and bool(KNOCK_ON.search(event.summary[:2000]))


def diagnose(reports: Reports, now: float, timeout: float, grace_period: float) -> Cause | None:
    """Why the attempt has failed, or `None` if it hasn't, or it is too early to say."""
    events = [event for _, event in reports.failures]
    if not events:
        return _stuck(reports, now, timeout)
    age = float("inf") if reports.all_reported else now - reports.failures[0][0]
    real = [e for e in events if not is_knock_on(e)]
    if not real:
        return None if age < 2 * SETTLE else _behind_knock_on(reports, events[0])
    # An exception says more than an exit, which may be a rank's own answer to trouble.
    cause = next((event for event in real if not isinstance(event, Quit)), real[0])
    if isinstance(cause, Exited | Lost):
        return cause
    if isinstance(cause, Quit) and age < max(grace_period, SETTLE):
        # The others may be on their way to the same exit, unless they wait for this one.
        return cause if _stuck(reports, now, timeout) else None
    return cause if age >= SETTLE else None


def after_sigterm(reports: Reports) -> Cause:
    """What became of the first rank that didn't return."""
    ends: list[Cause] = []
    for rank in range(reports.world_size):
        end = reports.outcomes.get(rank) or reports.exits.get(rank)
        if not isinstance(end, Returned):
            ends.append(end or Lost(rank, -signal.SIGTERM, "it got SIGTERM"))
    return min(ends, key=is_knock_on)


def _behind_knock_on(reports: Reports, first: Any) -> Cause:
    """No rank failed of its own accord: one left the group, or a subgroup timed out."""
    failed = {event.rank for _, event in reports.failures}
    others = [rank for rank in range(reports.world_size) if rank not in failed]
    left = [rank for rank in others if rank in reports.outcomes]
    late = [r for r in others if awaits(first.progress, reports.progress.get(r, Progress(r)))]
    if first.stage == "call" and (left or late):
        return Stuck((late or left)[0], sorted(failed), (late or left)[0] in left)
    return first


def _stuck(reports: Reports, now: float, timeout: float) -> Stuck | None:
    waiting = [p for p in reports.progress.values() if p.waited >= min(_CERTAIN, timeout)]
    if not waiting:
        return None
    for rank, outcome in reports.outcomes.items():
        # A wait from before the rank left may be over: its last act may have been to send.
        still = (p for p in waiting if reports.heard[p.rank] - reports.heard[rank] >= _CERTAIN)
        if waiters := [p.rank for p in still if awaits(p, outcome.progress)]:
            return Stuck(rank, sorted(waiters), left=True)
    limit = timeout if len(reports.running) == reports.world_size else max(timeout, _START_TIME)
    if min(max(p.waited for p in waiting), now - reports.clock_from) < limit:
        return None
    everyone = [reports.progress.get(rank, Progress(rank)) for rank in range(reports.world_size)]

    def suspicion(other: Progress) -> tuple[bool, ...]:
        awaited = any(awaits(p, other) for p in waiting if p is not other)
        busy = not other.waited and other.rank not in reports.outcomes
        return other.rank not in reports.running, awaited and busy, busy, not other.waited, awaited

    late = max(everyone, key=suspicion)
    waiters = sorted(p.rank for p in everyone if p.waited and p is not late)
    return Stuck(late.rank, waiters, left=late.rank in reports.outcomes)
