"""This module decides when to interrupt, abort and kill the ranks after a failure.

The caller applies it to all of its ranks. Under a launcher, each rank applies it to itself.
"""

import enum

_ABORT_AFTER = 0.8  # of the grace period, so that an aborted rank still has time to report


class Measure(enum.Enum):
    """A measure is one way to stop a rank's function. Each is harsher than the last."""

    INTERRUPT = enum.auto()
    ABORT = enum.auto()  # make its unfinished distributed operations fail
    KILL = enum.auto()


class Escalation:
    """An escalation gives each measure at most once, in one step of a call."""

    def __init__(self, grace_period: float) -> None:
        self.taken: set[Measure] = set()
        self._grace_period = grace_period
        self._interrupted_at = 0.0

    def start_grace_period(self, now: float) -> None:
        """Note that the ranks have been interrupted, and count the grace period from now."""
        self.taken.add(Measure.INTERRUPT)
        self._interrupted_at = now

    def next_measure(self, now: float, is_blocked: bool) -> Measure | None:
        """Return the measure that is due, if any. A rank that `is_blocked` can't see a signal."""
        if Measure.INTERRUPT not in self.taken:
            self.start_grace_period(now)
            return Measure.INTERRUPT
        waited = now - self._interrupted_at
        if waited > self._grace_period:
            measure = Measure.KILL
        elif is_blocked or waited > self._grace_period * _ABORT_AFTER:
            measure = Measure.ABORT
        else:
            return None
        if measure in self.taken:
            return None
        self.taken.add(measure)
        return measure
