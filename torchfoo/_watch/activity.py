"""This module tells whether a process is still working, or only waiting."""

import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from torchfoo._errors import log, name_ranks
from torchfoo._system.clock import Clock
from torchfoo._system.private import cpython
from torchfoo._system.process_group import OUR_THREADS


def users_threads(but: Collection[threading.Thread] = ()) -> list[threading.Thread]:
    """Return the threads that Python would wait for at exit, except idle pool workers."""
    return [
        thread
        for thread in threading.enumerate()
        if not (thread.daemon or thread is threading.main_thread() or thread in but)
        and not cpython.is_idle_pool_worker(thread)
    ]


def log_slow_exit(ranks: Iterable[int], timeout: float) -> None:
    """Warn that these ranks' exit is waiting for a thread or an exit hook."""
    log.warning(
        "Waiting up to %g s for %s, where a thread or an exit hook is still working",
        timeout,
        name_ranks(ranks),
    )


class Activity:
    """This class measures how long the process has done no work.

    Work is CPU time in the user's threads, bytes written, or either in a child process.

    The process's whole CPU time won't do, since gloo's and nccl's threads poll all the time.
    """

    def __init__(self) -> None:
        self._clock = Clock()
        self._evidence: object = None
        self._worked_at = 0.0

    def idle_seconds(self, waits_for_peers: bool) -> float:
        """Return the seconds since the process last did any work.

        Call this at least every second. A wait for other ranks counts as work, since torch's own
        timeout limits it.
        """
        # Daemon threads often just poll. They count if nothing else is left to wait for.
        threads = users_threads() or threading.enumerate()
        threads = [t for t in {threading.main_thread(), *threads} if t.name != OUR_THREADS]
        times = {t.native_id or 0: cpu_time(t) for t in threads if t != threading.current_thread()}
        evidence = times, _written(os.getpid()), _children(os.getpid(), sorted(times))
        now = self._clock.now()
        if waits_for_peers or evidence != self._evidence:
            self._evidence = evidence
            self._worked_at = now
        return now - self._worked_at


def cpu_time(thread: threading.Thread) -> int | None:
    """Return a thread's CPU time in nanoseconds, or `None` if it can't be read."""
    # This is Linux's id for the thread's CPU clock.
    # `pthread_getcpuclockid` crashes if the thread has just ended.
    with suppress(OSError):
        return time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6)
    return None


def _read(path: str) -> str:
    """Return a file's text, or "" if it can't be read."""
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _written(pid: int) -> list[str]:
    return [line for line in _read(f"/proc/{pid}/io").splitlines() if line.startswith("wchar")]


def _children(pid: int, threads: list[int]) -> list[object]:
    """Return the CPU time and bytes written of every process that descends from these threads."""
    found: list[object] = []
    for thread in threads:
        for child in map(int, _read(f"/proc/{pid}/task/{thread}/children").split()):
            cpu_ticks = _read(f"/proc/{child}/stat").rpartition(")")[2].split()[11:15]
            found += [cpu_ticks, _written(child), _children(child, [child])]
    return found
