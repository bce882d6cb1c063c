"""How far this rank has come, and whether it waits for others, as seen from a side thread.

None of this rests on a backend's errors: nccl raises none when a peer has left.
"""

import linecache
import os
import re
import threading
import time
from types import FrameType

from torchfoo._private import cpython, torch_runtime
from torchfoo._protocol.messages import Progress

TICK = 0.25
_WAIT = re.compile(r"(?<!\bos)\.wait\(")
_PEER_VARIABLES = {
    "recv": "src",
    "send": "dst",
    "_new_process_group_helper": "global_ranks_in_group",
}


def can_watch(backend: str) -> bool:
    """Whether every collective shows in the flight recorder."""
    sizes = (os.environ.get(f"TORCH_{name}_BUFFER_SIZE") for name in ("FR", "NCCL_TRACE"))
    return backend in ("gloo", "nccl") and "0" not in sizes


def final(rank: int) -> Progress:
    return Progress(rank, torch_runtime.collective_counts())


class Watch:
    """Call `sample` about every `TICK` seconds."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._mark: object = None  # changes whenever a collective starts or ends
        self._marked_at = self._busy_at = time.monotonic()
        self._pending: bool | None = None
        self._cpu_time = 0.0

    def sample(self) -> Progress:
        now, counts = time.monotonic(), torch_runtime.collective_counts()
        status = [
            s for d in torch_runtime.flight_records(False) for s in d.get("pg_status", {}).values()
        ]
        if (counts, status) != self._mark:
            self._mark, self._marked_at, self._pending = (counts, status), now, None
        if self._pending is None and now - self._marked_at > 3 * TICK:
            # The cheap status can mislead, as collectives end out of order; the entries can't.
            self._pending = any(
                s["last_enqueued_collective"] != s["last_completed_collective"] for s in status
            ) and any(
                not entry["retired"]
                for dump in torch_runtime.flight_records(True)
                for entry in dump.get("entries", ())
            )
        frame = cpython.main_frame()
        if not (self._main_thread_slept() and frame and _waits_for_peers(frame)):
            self._busy_at = now
        waited = now - (self._marked_at if self._pending else self._busy_at)
        return Progress(self._rank, counts, waited, _peers(frame) if waited else ())

    def _main_thread_slept(self) -> bool:
        if not hasattr(time, "pthread_getcpuclockid"):  # macOS
            return False
        clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        before, self._cpu_time = self._cpu_time, time.clock_gettime(clock)
        return before == self._cpu_time


def _in_c10d(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith("distributed_c10d.py")


def _waits_for_peers(frame: FrameType) -> bool:
    """For what the recorder leaves out: gloo's sends and receives, and making a group."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return _in_c10d(frame) or bool(_WAIT.search(line))


def _peers(frame: FrameType | None) -> tuple[int, ...]:
    while frame and _in_c10d(frame):
        peers = frame.f_locals.get(_PEER_VARIABLES.get(frame.f_code.co_name, ""))
        if peers is not None:
            return tuple(map(int, peers if isinstance(peers, list) else [peers]))
        frame = frame.f_back
    return ()


def awaits(waiter: Progress, other: Progress) -> bool:
    """Whether `waiter` has entered something that `other` has yet to join."""
    behind = any(other.counts.get(group, n) < n for group, n in waiter.counts.items())
    return behind or other.rank in waiter.peers
