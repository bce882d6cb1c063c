"""This module follows one step of a call: it records the ranks' reports, and reacts to them."""

import signal
from typing import Any

from torchfoo._caller.rank_set import RankSet, State
from torchfoo._errors import LaunchError, debug
from torchfoo._protocol import messages
from torchfoo._protocol.messages import Action, Raised, Stage, Stop
from torchfoo._system.clock import Clock
from torchfoo._watch.diagnosis import Cause, Reports
from torchfoo._watch.escalation import Escalation, Measure
from torchfoo._watch.stuck import Stuck, are_in_step, is_stalled_on_gpu

_DESCRIBE_EVERY = 0.5  # seconds


class RunningStep:
    """This holds the caller's state for one step.

    It lasts until the next step begins, since idle ranks may still report a death.
    """

    def __init__(
        self,
        ranks: RankSet,
        reports: Reports,
        clock: Clock,
        call_number: int,
        action: Action,
        may_interrupt: bool,
    ) -> None:
        self.reports = reports
        self.call_number = call_number
        self.action = action
        self.cause: Cause | LaunchError | None = None  # of its failure
        self.is_abandoned = False  # nobody wants its result, as after a `break` out of a map
        self._ranks = ranks
        self._clock = clock
        self._may_interrupt = may_interrupt  # if not, a failure ends the ranks
        self._escalation = Escalation(ranks.first.grace_period)
        self._described_at = 0.0

    @property
    def was_interrupted(self) -> bool:
        """Return whether the ranks were interrupted during this step."""
        return Measure.INTERRUPT in self._escalation.taken

    @property
    def has_aborted(self) -> bool:
        """Return whether the ranks' unfinished operations were made to fail."""
        return Measure.ABORT in self._escalation.taken

    @property
    def has_broken_group(self) -> bool:
        """Return whether the ranks have left operations unmatched, after an interrupt."""
        if self.has_aborted or self.reports.has_secondary_error:
            return True
        return not are_in_step(self.reports.progress.values())

    def note(self, event: Any, is_expected: bool = False) -> None:
        """Record an event. One that `is_expected` never counts as a failure."""
        # Once the ranks have been interrupted, their failures are caused by us.
        is_caused_by_us = is_expected or self._ranks.state is not State.IN_STEP
        self.reports.note(event, self._clock.now(), is_caused_by_us)

    def note_abort(self) -> None:
        """Record that the ranks' unfinished operations have been aborted."""
        self._escalation.taken.add(Measure.ABORT)

    def fail(self, cause: Cause) -> None:
        """Record why the step has failed, and interrupt the ranks, or else stop them."""
        self.cause = cause
        wants_stacks = isinstance(cause, Stuck)
        # A rank that is still joining the group can't be interrupted.
        has_failed_early = isinstance(cause, Raised) and cause.stage is Stage.START
        has_unreported = bool(self.reports.starting - self.reports.outcomes.keys())
        is_start_broken = has_failed_early and has_unreported
        if self._may_interrupt and not (self.reports.death or is_start_broken):
            self.interrupt(wants_stacks)
        else:
            self._ranks.end(Stop(signal.SIGTERM, wants_stacks))

    def fail_to_start(self, error: LaunchError) -> None:
        """Record that the ranks couldn't start, and kill them."""
        self.cause = error
        self._ranks.end(Stop(signal.SIGKILL))

    def interrupt(self, wants_stacks: bool) -> None:
        """Interrupt the ranks unless all have reported, and start the grace period."""
        self._escalation.start_grace_period(self._clock.now())
        self._ranks.interrupt(
            None if self.reports.all_reported else messages.Interrupt(wants_stacks)
        )

    def abandon(self) -> None:
        """Interrupt the ranks, and let them take as long as they need to return to idle."""
        self.interrupt(wants_stacks=False)
        self.is_abandoned = True

    def start_grace_period(self) -> None:
        """Start an abandoned step's grace period, once the user won't wait any longer."""
        self.is_abandoned = False
        self._escalation.start_grace_period(self._clock.now())

    def follow_interrupt(self) -> None:
        """Check on interrupted ranks, and end the step, abort their operations or stop them."""
        if self.reports.death:
            self._ranks.terminate()
        elif self.reports.all_reported:
            self._ranks.end_step()
        elif not self.is_abandoned:  # a `break` out of a map mustn't get the ranks killed
            match self._escalation.next_measure(self._clock.now(), self.reports.all_blocked):
                case Measure.ABORT:
                    debug("aborting the ranks' unfinished operations")
                    self._ranks.agents.send(messages.Abort())
                case Measure.KILL:
                    self._ranks.end(Stop(signal.SIGKILL, spare_idle=True))

    def ask_about_stall(self) -> None:
        """Ask ranks that are stalled under nccl for their collectives, which may not match."""
        now = self._clock.now()
        if now < self._described_at + _DESCRIBE_EVERY:
            return
        self._described_at = now
        progress = self.reports.progress
        if is_stalled_on_gpu(progress.values(), progress):
            self._ranks.agents.send(messages.Describe())
