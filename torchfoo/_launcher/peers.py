"""This module has a launcher's ranks watch each other, since no caller supervises them.

srun, for one, lets the other tasks run on when one fails.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from torchfoo._errors import WorkerError, WorkerStuckError, debug
from torchfoo._launcher.death_detector import DeathDetector
from torchfoo._launcher.interrupter import Interrupter
from torchfoo._launcher.status import Notice, PostedProgress, StatusStore
from torchfoo._protocol.progress import Progress
from torchfoo._system.clock import Clock
from torchfoo._system.private import cpython
from torchfoo._system.process_group import OUR_THREADS, abort_operations
from torchfoo._system.signing import Signer
from torchfoo._watch import stuck, waits
from torchfoo._watch.activity import users_threads
from torchfoo._watch.escalation import Measure

T = TypeVar("T")

_TICK = 2 * waits.TICK
_SELF_EXIT_TIME = 3.0  # seconds for this rank to come to an end by itself, after another has failed
_SAME_FAILURE_TIME = 0.75  # seconds in which this rank may yet fail as another has


class Peers:
    """This watches and synchronizes with the other ranks, through the store.

    - It runs no collective, which could time out, or be matched with one of the user's.
    - The first failure that any rank announces is the one that all see.
    - If this rank is still in its function a few seconds after a failure, a thread ends it.
      `ends_process=False` turns that off, for when a supervisor in this process ends the call.
    - With `recovers`, an exception or a hang is a recoverable error (`announce_recoverable`): that
      thread interrupts the function, and it becomes a failure if the function outlasts
      `grace_period`.
    """

    def __init__(
        self,
        store: "dist.Store",
        signer: Signer,
        hosts: list[str],
        addresses: list[str | None],
        rank: int,
        grace_period: float,
        recovers: bool = False,
        ends_process: bool = True,
    ) -> None:
        self.hosts = hosts
        self.older_threads = threading.enumerate()
        self.interrupter = Interrupter(grace_period)
        # A connection of its own, since the group's may be busy.
        self._store: Any = store.clone()  # type: ignore[attr-defined]
        self._signer = signer
        self._rank = rank
        self._grace_period = grace_period
        self._recovers = recovers
        self._ends_process = ends_process
        self._barriers = 0  # the number of barriers completed
        self._is_at_barrier = False
        self._sees_stall = False  # as of this rank's last tick as the leader
        self._status = StatusStore(self._store, rank, len(hosts))
        self._death_detector = DeathDetector(self._store, hosts, addresses, rank)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name=OUR_THREADS, daemon=True)
        self._thread.start()

    def barrier(self, report: object, summarize: Callable[[list[Any]], T]) -> T:
        """Wait at a barrier for every rank, with no timeout, and raise if a rank fails.

        The last to arrive reads all the reports, and every rank gets its summary of them.
        """
        key = f"barrier/{self._barriers}"
        self._is_at_barrier = True
        try:
            self._store.set(f"report/{self._rank}", self._signer.dumps(key, report))
            if self._store.add(key, 1) == len(self.hosts):
                self._post_summary(key, summarize)
            pause = 0.0001
            while not self._store.check([f"{key}/summary"]):
                self._raise_any_failure()
                time.sleep(pause)
                pause = min(pause * 1.3, waits.TICK)
            summary = self._signer.loads(f"{key}/summary", self._store.get(f"{key}/summary"))
        except dist.DistError:
            raise self._store_is_gone() from None
        finally:
            self._is_at_barrier = False
        self._barriers += 1
        return summary

    def _post_summary(self, key: str, summarize: Callable[[list[Any]], object]) -> None:
        signed = self._store.multi_get([f"report/{rank}" for rank in range(len(self.hosts))])
        summary = summarize([self._signer.loads(key, each) for each in signed])
        self._store.set(f"{key}/summary", self._signer.dumps(f"{key}/summary", summary))
        if self._barriers:  # every rank is past the previous barrier
            for suffix in ("", "/summary", "/recoverable"):
                self._store.delete_key(f"barrier/{self._barriers - 1}{suffix}")

    def _raise_any_failure(self) -> None:
        if self.failure():
            raise self.failure() or self._store_is_gone()

    def leave(self) -> None:
        """Stop watching after the last barrier, and wait for all ranks to do the same.

        Until they have, an exit looks like a failure.
        """
        self._stop_watching()
        with suppress(dist.DistError):  # rank 0 takes the store with it, once it has seen all
            left = self._store.add("left", 1)
            while left < len(self.hosts) and not self.failure():
                time.sleep(0.002)
                left = self._store.add("left", 0)

    def close(self) -> None:
        """Stop the watcher thread, and close the death detector's sockets."""
        self._stop_watching()
        self._death_detector.close()

    def _stop_watching(self) -> None:
        self._done.set()
        self._thread.join()

    def announce(self, rank: int, text: str, is_stuck: bool = False) -> WorkerError | None:
        """Tell the other ranks of a failure, and return the first one unless it is this rank's."""
        with suppress(dist.DistError):
            self._status.post_notice("failure", Notice(rank, text, is_stuck))
        failure = self.failure()
        return failure if failure and failure.rank != self._rank else None

    def announce_recoverable(self, rank: int, text: str, is_stuck: bool = False) -> None:
        """Tell the other ranks of a recoverable error in the current step."""
        self._status.post_notice(
            f"barrier/{self._barriers}/recoverable", Notice(rank, text, is_stuck)
        )

    def last_recoverable(self) -> WorkerError | None:
        """Return the first recoverable error of the step that ended at the last barrier."""
        notice = self._status.notice(f"barrier/{self._barriers - 1}/recoverable")
        return self.blame(*notice) if notice else None

    def failure(self) -> WorkerError | None:
        """Return the first announced failure, if any. A lost store counts as rank 0's."""
        try:
            notice = self._status.notice("failure")
        except dist.DistError:
            return self._store_is_gone()
        return self.blame(*notice) if notice else None

    def _store_is_gone(self) -> WorkerError:
        return self.blame(0, "is gone, and the ranks' store with it")

    def blame(self, rank: int, text: str, is_stuck: bool = False) -> WorkerError:
        """Build the error that names `rank` as the cause of a failure."""
        host = self.hosts[rank]
        kind = WorkerStuckError if is_stuck else WorkerError
        return kind(f"rank {rank} on {host} {text}", rank, host)

    def _watch(self) -> None:
        """Check for a failure twice a second, in a thread, and then make this rank end."""
        watch = waits.Watch(self._rank, self._grace_period, self.older_threads)
        clock = Clock()
        healthy_at = 0.0
        while not self.failure():
            if self._done.wait(_TICK):
                return
            if self._death_detector.has_next_rank_died():
                self.announce(self._rank + 1, "died")
            barrier = self._barriers  # first, so that a sample never counts for a later barrier
            own = watch.sample(self._is_finished)
            try:
                self._look_for_hang(PostedProgress(barrier, own), watch)
                recoverable = self._recoverable_for_function(barrier)
                if not recoverable:
                    healthy_at = clock.now()
                elif clock.now() - healthy_at > _SAME_FAILURE_TIME:
                    self._end_function(recoverable, own, clock.now())
            except Exception:  # the store is gone, or holds what no rank wrote
                debug("rank %d's watch skips a tick", self._rank, exc_info=True)
        if self._ends_process:
            self._end_process()

    def _is_finished(self) -> bool:
        return self._is_at_barrier and not users_threads(but=self.older_threads)

    def _recoverable_for_function(self, barrier: int) -> Notice | None:
        notice = self._status.notice(f"barrier/{barrier}/recoverable") if self._recovers else None
        return notice if self.interrupter.in_function and barrier == self._barriers else None

    def _end_function(self, recoverable: Notice, own: Progress, now: float) -> None:
        """Take the next measure against this rank's function, after a recoverable error."""
        posted = self._status.everyones_progress() if own.blocked else {}
        needed = stuck.needs(own, {rank: each.progress for rank, each in posted.items()})
        match self.interrupter.escalation.next_measure(now, is_blocked=bool(needed)):
            case Measure.INTERRUPT:
                self.interrupter.interrupt()
            case Measure.ABORT:
                abort_operations()
            case Measure.KILL:
                self.announce(*recoverable)

    def _end_process(self) -> None:
        failure = self.failure()
        if self._done.wait(_SELF_EXIT_TIME):
            return
        print(f"torchfoo: ending rank {self._rank}, because {failure}", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        if not self._done.wait(self._grace_period):
            os._exit(1)

    def _look_for_hang(self, own: PostedProgress, watch: waits.Watch) -> None:
        self._status.post_progress(own)
        if own.progress.finished:
            has_leader = self._status.is_leader_active()
        elif own.progress.blocked or any(map(_is_overdue, own.progress.waits)):
            has_leader = True
            if self._status.try_to_lead(self._sees_stall):
                self._diagnose(own.barrier)
        else:
            has_leader = False
            self._sees_stall = False
        if has_leader and (self._status.leader_sees_stall or self._sees_stall):
            watch.describe_collectives()

    def _diagnose(self, barrier: int) -> None:
        """Look for a hang in all ranks' progress, as the leader, and announce any that is found."""
        posted = self._status.everyones_progress().values()
        everyone = {each.progress.rank: each.progress for each in posted}
        current = [each.progress for each in posted if each.barrier == barrier]
        self._sees_stall = stuck.is_stalled_on_gpu(current, everyone)
        ended = {each.rank for each in current if each.finished}
        found = stuck.find_hang(current, everyone, ended, _is_overdue)
        if found:
            stack = "".join(traceback.format_stack(cpython.main_frame()))
            text = f"{stuck.explain(found)}\n\nRank {self._rank} is at:\n{stack}"
            if self._recovers:
                self.announce_recoverable(found.rank, text, is_stuck=True)
            else:
                self.announce(found.rank, text, is_stuck=True)


def _is_overdue(wait: stuck.Wait) -> bool:
    """Return whether a wait has outlasted its timeout, which torch misses while nccl connects."""
    return wait.seconds > wait.timeout + 1
