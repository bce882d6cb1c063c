"""This module chooses a failure's root cause, purely from the ranks' reports and the time."""

import signal
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchfoo._protocol.messages import (
    Exited,
    Outcome,
    Quit,
    Raised,
    Raising,
    RankSetup,
    Returned,
    Running,
    Stack,
    Stage,
)
from torchfoo._protocol.progress import Progress, StepEnd, Wait
from torchfoo._system.process_group import START_TIME
from torchfoo._watch.stuck import (
    Fault,
    Stuck,
    find_hang,
    find_late,
    find_uneven_yield,
    is_secondary_error_text,
    needs,
)

REPORT_WAIT = 1.0  # seconds for which other ranks' failures are awaited, to report them together
_WATCH_LAG = 2.0  # seconds by which a rank's report may understate how long it has waited


class Lost(NamedTuple):
    """A host's ranks are gone with their agent, whose stream has ended or fallen silent."""

    rank: int
    code: int
    reason: str


Ending = Raised | Quit | Exited | Lost
Cause = Ending | Stuck


@dataclass
class Reports:
    """This class records what the ranks have reported during one step, and when."""

    world_size: int
    clock_from: float  # waits count from here: when all ranks ran, or a debugger resumed
    first: bool  # these ranks have run nothing before
    running: set[int] = field(default_factory=set)
    progress: dict[int, Progress] = field(default_factory=dict)
    last_waits: dict[int, Progress] = field(default_factory=dict)  # the last report with a wait
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    raised: dict[int, Raised] = field(default_factory=dict)  # also where only `Raising` has come
    awaited_gpu: dict[int, StepEnd] = field(default_factory=dict)
    exits: dict[int, Exited] = field(default_factory=dict)
    stacks: dict[int, Stack] = field(default_factory=dict)
    death: Exited | Lost | None = None  # the first exit, or else the loss of a whole host
    failures: list[tuple[float, Ending]] = field(default_factory=list)

    def note(self, event: Any, now: float, is_caused_by_us: bool) -> None:
        """Record an event. With `is_caused_by_us`, torchfoo caused it, so it isn't a failure."""
        if isinstance(event, Raising | Raised):
            raised = event if isinstance(event, Raised) else event.raised
            if not (is_caused_by_us or raised.rank in self.raised):
                self.failures.append((now, raised))
            self.raised[raised.rank] = raised
        if isinstance(event, Running):
            self.running.add(event.rank)
            self.clock_from = now
            self._note_progress(event.progress)
        elif isinstance(event, Progress):
            self._note_progress(event)
        elif isinstance(event, Outcome):
            self.outcomes[event.rank] = event
            self._note_progress(event.progress)
        elif isinstance(event, Stack):
            self.stacks[event.rank] = event
        elif isinstance(event, Exited):  # torchrun's second report has only the code
            self.exits[event.rank] = self.exits.get(event.rank, event)._replace(code=event.code)
        if isinstance(event, Lost) or (isinstance(event, Exited) and not self.death):
            self.death = event
        if isinstance(event, Quit | Exited | Lost) and not is_caused_by_us:
            self.failures.append((now, event))

    def _note_progress(self, progress: Progress) -> None:
        # Two threads of a rank send these, so an older one may come later.
        if progress.taken_at >= self.progress.get(progress.rank, progress).taken_at:
            self.progress[progress.rank] = progress
            if progress.awaits_gpu:
                self.awaited_gpu[progress.rank] = progress.awaits_gpu
        if progress.waits:
            self.last_waits[progress.rank] = progress

    def for_next_step(self, now: float) -> "Reports":
        """Return fresh reports for the next step, which keep each rank's last counts.

        The counts are kept because a rank reports nothing while it holds the GIL.
        """
        progress = {rank: each.counts_only() for rank, each in self.progress.items()}
        return Reports(self.world_size, now, first=False, progress=progress)

    def restart_clock(self, now: float) -> None:
        """Measure waits from `now` on."""
        self.clock_from = now

    def drop_payloads(self) -> None:
        """Drop the outcomes and failures, so the user's traceback doesn't keep their files open."""
        self.outcomes.clear()
        self.failures.clear()
        self.raised.clear()

    @property
    def starting(self) -> set[int]:
        """Return the ranks that have yet to reach their first function."""
        return set(range(self.world_size)) - self.running if self.first else set()

    @property
    def all_reported(self) -> bool:
        """Return whether every rank has sent its outcome."""
        return len(self.outcomes) == self.world_size

    @property
    def yielded(self) -> list[int]:
        """Return the ranks that have yielded."""
        return [
            r for r, each in self.outcomes.items() if isinstance(each, Returned) and each.yielded
        ]

    @property
    def all_succeeded(self) -> bool:
        """Return whether every rank succeeded, and either all or none of them yielded."""
        if not (self.all_reported and all(map(is_success, self.outcomes.values()))):
            return False
        return len(self.yielded) in (0, self.world_size)

    @property
    def all_blocked(self) -> bool:
        """Return whether every rank that is still in the call waits for another."""
        blocked = {r for r, p in self.progress.items() if p.blocked and needs(p, self.progress)}
        return len(blocked | self.outcomes.keys()) == self.world_size

    @property
    def saw_sigint(self) -> bool:
        """Return whether any rank may have received SIGINT."""
        return any(outcome.effects.saw_sigint for outcome in self.outcomes.values())

    @property
    def has_secondary_error(self) -> bool:
        """Return whether any rank has raised an error that another rank caused."""
        return any(map(is_secondary_error, self.outcomes.values()))


def is_success(event: object) -> bool:
    """Return whether a launcher would count the event as a success."""
    return isinstance(event, Returned) or (isinstance(event, Quit) and not event.code)


def is_secondary_error(event: object) -> bool:
    """Return whether the event is an error that another rank caused."""
    return isinstance(event, Raised) and is_secondary_error_text(event.summary)


def diagnose(reports: Reports, now: float, setup: RankSetup) -> Cause | None:
    """Return why a running step has failed, or `None` if it hasn't, or it is too early to say."""
    if reports.all_reported:
        return root_cause(reports)
    failure = _primary_failure(reports)
    if failure is None:
        return _hang(reports, now, setup) or _early_exit(reports, now, setup)
    if isinstance(failure, Exited | Lost):
        wait_limit = 0.0
    elif isinstance(failure, Quit):
        # The others may be on their way to the same exit, unless they wait for this one.
        wait_limit = 0.0 if _hang(reports, now, setup) else max(setup.grace_period, REPORT_WAIT)
    else:  # the cause of a secondary error gets longer to arrive
        wait_limit = 2 * REPORT_WAIT if is_secondary_error(failure) else REPORT_WAIT
    failed_at = next(at for at, event in reports.failures if not is_success(event))
    return root_cause(reports) if now - failed_at >= wait_limit else None


def root_cause(reports: Reports) -> Cause | None:
    """Return the cause of the failures that have been reported, or of uneven yields."""
    failure = _primary_failure(reports)
    if failure is None:
        return find_uneven_yield(reports.yielded, reports.world_size)
    if is_secondary_error(failure):
        return _cause_of_secondary_error(reports, failure) or failure
    if isinstance(failure, Exited) and failure.code == -signal.SIGABRT:  # as by nccl's watchdog
        return _cause_of_timeout(reports, reports.progress.get(failure.rank)) or failure
    return failure


def _primary_failure(reports: Reports) -> Ending | None:
    """Return the earliest failure, but prefer a rank's own to a secondary error.

    An exception also says more than `sys.exit`, which may be a rank's own answer to trouble.
    """
    failures = (event for _, event in reports.failures if not is_success(event))
    return min(failures, key=lambda e: (is_secondary_error(e), isinstance(e, Quit)), default=None)


def after_sigterm(reports: Reports) -> Cause:
    """Return how the first rank that didn't return has ended, putting secondary errors last."""
    ends: list[Cause] = []
    for rank in range(reports.world_size):
        end = reports.outcomes.get(rank) or reports.exits.get(rank)
        if not isinstance(end, Returned):
            ends.append(end or Lost(rank, -signal.SIGTERM, "it got SIGTERM"))
    return min(ends, key=is_secondary_error, default=Lost(0, -signal.SIGTERM, "it got SIGTERM"))


def _hang(reports: Reports, now: float, setup: RankSetup) -> Stuck | Quit | None:
    """Find the rank that others wait for in vain. Return its `Quit` if it called `sys.exit`."""
    if reports.starting:
        if now - reports.clock_from < max(setup.timeout, START_TIME):
            return None
        late = min(reports.starting)
        return Stuck(late, sorted(reports.running), Fault.LATE) if reports.running else None

    def is_overdue(wait: Wait) -> bool:
        # A timeout of its own is torch's job, but torch's clock doesn't run while nccl connects.
        has_own_timeout = abs(wait.timeout - setup.torch_timeout) > 0.01
        limit = wait.timeout + _WATCH_LAG if has_own_timeout else setup.timeout
        return min(wait.seconds, now - reports.clock_from) >= limit

    found = find_hang(reports.progress.values(), reports.progress, reports.outcomes, is_overdue)
    outcome = reports.outcomes.get(found.rank) if found else None
    return outcome if isinstance(outcome, Quit) else found


def _early_exit(reports: Reports, now: float, setup: RankSetup) -> Cause | None:
    """Return a rank's successful exit as the cause, once the others have run out of time.

    After a rank's `sys.exit(0)`, the others may go on for as long as they work.
    """
    if not reports.failures:
        return None
    at, event = reports.failures[0]
    others = [p for p in reports.progress.values() if p.rank not in reports.outcomes]
    idle = len(others) + len(reports.outcomes) == reports.world_size and all(p.idle for p in others)
    wait_limit = setup.grace_period if idle else max(setup.grace_period, setup.timeout)
    return event if now - at >= max(wait_limit, REPORT_WAIT) else None


def _cause_of_timeout(reports: Reports, waiter: Progress | None) -> Stuck | None:
    """Return the late rank, if torch ended `waiter` for having waited too long."""
    if waiter is None:
        return None
    overdue = [wait for wait in waiter.waits if wait.seconds + _WATCH_LAG >= wait.timeout]
    return find_late(waiter.rank, overdue, reports.progress, reports.outcomes)


def _cause_of_secondary_error(reports: Reports, first: Ending) -> Cause | None:
    """Find the rank to blame when every failure is a secondary error.

    Either torch's timeout ran out, or a rank destroyed its group.
    """
    if not (isinstance(first, Raised) and first.stage is Stage.CALL):
        return None
    late = _cause_of_timeout(reports, reports.last_waits.get(first.rank))
    if late:
        return late
    failed = sorted(rank for rank, outcome in reports.outcomes.items() if not is_success(outcome))
    others = [rank for rank in range(reports.world_size) if rank not in failed]
    left = [rank for rank in others if rank in reports.outcomes]
    if left or len(others) == 1:  # even if the watch saw nothing, nobody else can be to blame
        fault = Fault.LEFT if left else Fault.LATE
        return Stuck((left or others)[0], failed, fault)
    return None
