"""This module tells each of a launcher's ranks how a step has ended in all of them."""

import pickle
from typing import Any, NamedTuple

import torch.distributed as dist

from torchfoo._launcher.peers import Peers
from torchfoo._protocol.messages import Effects, Outcome, Returned
from torchfoo._protocol.progress import Progress
from torchfoo._system.signing import bare_gloo_group
from torchfoo._train.collectives.transfer import broadcast_bytes
from torchfoo._watch import stuck
from torchfoo._watch.escalation import Measure

_STORE_LIMIT = 1 << 20  # bytes, of all ranks' outcomes together
_ALWAYS_SMALL = 4096  # bytes


class _Report(NamedTuple):
    """A report is what one rank contributes to the barrier at the end of a step."""

    progress: Progress
    yielded: bool
    has_aborted: bool
    outcome: bytes | int | None  # its pickle, or a large one's size. `None` if it has no value.


class _Summary(NamedTuple):
    """A summary combines all ranks' reports.

    Its size doesn't grow with the world's, unless the ranks all have a value or error to send.
    """

    closed_rank: int | None
    outcomes: dict[int, bytes | int]
    yielded: bool  # for all the ranks that `outcomes` leaves out
    is_group_usable: bool
    unmatched: stuck.Unmatched


class StepOutcomes(NamedTuple):
    """This describes how a step has ended in every rank."""

    closed_rank: int | None  # a rank that has closed its world instead of making this call
    outcomes: list[Outcome]
    is_group_usable: bool  # no rank has aborted it, or is out of step
    unmatched: stuck.Unmatched


class Exchange:
    """This exchanges the ranks' outcomes at the end of each step."""

    def __init__(self, peers: Peers, store: "dist.Store", rank: int, reusable: bool) -> None:
        self._peers = peers
        self._store = store
        self._rank = rank
        self._reusable = reusable
        self._groups_made = 0

    def end_step(self, own: Outcome, progress: Progress, all_may_be_large: bool) -> StepOutcomes:
        """Share this rank's outcome, wait for all ranks, and return how the step has ended.

        `all_may_be_large` means that other ranks may have as large an outcome as this one.
        """
        size = len(self._peers.hosts)
        data = pickle.dumps(own)
        limit = max(_STORE_LIMIT / size, _ALWAYS_SMALL) if all_may_be_large else _STORE_LIMIT
        outcome: bytes | int | None = data
        if isinstance(own, Returned) and own.value is None:
            outcome = None
        elif len(data) > limit:
            outcome = len(data)
        yielded = isinstance(own, Returned) and own.yielded
        has_aborted = Measure.ABORT in self._peers.interrupter.escalation.taken
        report = _Report(progress, yielded, has_aborted, outcome)
        summary = self._peers.barrier(report, self._summarize)
        pickles = self._fetch_large(summary.outcomes, data)
        outcomes = [
            pickle.loads(pickles[rank])
            if rank in pickles
            else _outcome_without_value(rank, summary.yielded)
            for rank in range(size)
        ]
        return StepOutcomes(
            summary.closed_rank, outcomes, summary.is_group_usable, summary.unmatched
        )

    def leave(self) -> None:
        """Join a final barrier, which tells the other ranks that this one is closing."""
        self._peers.barrier(None, self._summarize)
        self._peers.leave()

    def _summarize(self, reports: list[Any]) -> _Summary:
        if None in reports:
            return _Summary(reports.index(None), {}, False, False, stuck.Unmatched(False, None))
        yielded = reports[-1].yielded
        outcomes = {}
        for rank, report in enumerate(reports):
            if report.outcome is not None:
                outcomes[rank] = report.outcome
            elif report.yielded != yielded:
                outcomes[rank] = pickle.dumps(_outcome_without_value(rank, report.yielded))
        ends = [report.progress for report in reports]
        is_usable = stuck.are_in_step(ends) and not any(report.has_aborted for report in reports)
        return _Summary(
            None, outcomes, yielded, is_usable, stuck.left_unmatched(ends, self._reusable)
        )

    def _fetch_large(self, outcomes: dict[int, Any], own: bytes) -> dict[int, Any]:
        """Return the outcomes, with each large one's size replaced by its pickle.

        Those go over a gloo group of their own, since the store takes only small values.
        """
        senders = [rank for rank, outcome in outcomes.items() if isinstance(outcome, int)]
        if not senders:
            return outcomes
        self._groups_made += 1
        name = f"outcomes/{self._groups_made}"
        group = bare_gloo_group(self._store, name, self._rank, len(self._peers.hosts))
        return outcomes | {
            sender: broadcast_bytes(own if sender == self._rank else b"", sender, group)
            for sender in senders
        }


def _outcome_without_value(rank: int, yielded: bool) -> Returned:
    return Returned(rank, Progress(rank), Effects(), None, yielded)
