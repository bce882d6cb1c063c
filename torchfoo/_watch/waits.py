"""To detect hangs, a background thread samples this rank's operation counts and pending waits.

None of this rests on a backend's errors: nccl raises none when a peer has left.

- gloo's unfinished collectives show in torch's flight recorder.
- nccl's can't be listed: the recorder hides one that is connecting, and never retires a batch of
  sends. The nccl2 backend may have no recorder at all. So a stalled rank is assumed to wait for all
  that it has issued. That blames nobody wrongly: a peer is blamed only if its counts fall short.

A CUDA call from this thread could spoil a graph that another thread is capturing. So it reads
nccl's entries, which queries events, only when the supervising process reports a stall.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
import torch.distributed as dist

from torchfoo._errors import debug
from torchfoo._protocol.progress import MADE, SPLITS, Progress, StepEnd, Wait
from torchfoo._system import devices
from torchfoo._system.clock import Clock
from torchfoo._system.private import cpython, pytorch
from torchfoo._system.process_group import OUR_THREADS, select_device_in_thread
from torchfoo._train.collectives import transfer
from torchfoo._train.current_rank import current_device
from torchfoo._watch import operations
from torchfoo._watch.activity import Activity, cpu_time, users_threads
from torchfoo._watch.mismatch import describe, main_threads_line

TICK = 0.25
_P2P_STALL_SECONDS = 5  # seconds, which few steps of a healthy pipeline take
_NEWEST_TESTED = (2, 16)  # the tests have shown the watch to see gloo's waits up to this torch
_OPERATION_MODULES = ("torch.distributed.distributed_c10d", operations.__name__)
_POSTING_MODULES = (*_OPERATION_MODULES, "torch.autograd.graph")
Counts = dict[str, dict[str, int]]

# While `await_gpu` runs: how the step has ended, and whether it waits for every stream.
_awaiting_gpu: tuple[StepEnd | None, bool] = (None, False)


def sees_every_wait(backend: str, env: Mapping[str, str]) -> bool:
    """Return whether the watch is known to see every wait, with this backend and environment."""
    sizes = (env.get(f"TORCH_{name}_BUFFER_SIZE") for name in ("FR", "NCCL_TRACE"))
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    return backend == "gloo" and "0" not in sizes and version <= _NEWEST_TESTED


def await_gpu(ending: StepEnd, all_streams: bool) -> None:
    """Wait, without the GIL, for the work that a step has queued.

    Unless `all_streams` is set, this skips asynchronous operations that were never waited for.
    """
    global _awaiting_gpu
    if not devices.has_started():
        return
    device = current_device()
    if device == devices.CPU:
        return
    streams = operations.take_streams_used()
    try:
        _awaiting_gpu = ending, all_streams
        devices.synchronize(device, None if all_streams else streams)
    finally:
        _awaiting_gpu = None, False
    transfer.check_gathered()


def _counts() -> Counts:
    counts = {name: operations.counts_in(group) for name, group in pytorch.groups().items()}
    splits = pytorch.splits()
    if splits:
        name, number = splits
        counts.setdefault(name, {})[SPLITS] = number
    return counts


def snapshot(rank: int, finished: bool) -> Progress:
    """Return this rank's progress with only its counts, which is quick."""
    return Progress(rank, taken_at=time.monotonic(), finished=finished, counts=_counts())


class Watch:
    """A watch samples what this rank is waiting for.

    Call `sample` about every `TICK` seconds. `older_threads` are the threads that don't belong to
    the user's function.
    """

    def __init__(
        self, rank: int, grace_period: float, older_threads: Collection[threading.Thread] = ()
    ) -> None:
        self._rank = rank
        self._grace_period = max(grace_period, 1)
        self._older_threads = older_threads
        self._clock = Clock()
        self._activity = Activity()
        self._now = 0.0
        self._first_seen: dict[str, float] = {}  # of each state that the last sample saw
        self._seen: dict[str, float] = {}  # the same, for this sample
        self._last_read: dict[str, tuple[object, list[pytorch.Entry]]] = {}  # by backend
        self._main_cpu_time: int | None = None
        self._is_nccl_dump_due = False
        self._nccl = "nccl"  # or the name of torch's newer backend

    def describe_collectives(self) -> None:
        """Have the next sample say which nccl collectives this rank is in, or was in last."""
        self._is_nccl_dump_due = True

    def sample(self, is_finished: Callable[[], bool] = lambda: False) -> Progress:
        """Return the rank's current progress, or an empty one if it can't be read now."""
        try:
            return self._sample(is_finished)
        except Exception:  # another thread may be making or destroying a group
            debug("rank %d's watch skips a sample", self._rank, exc_info=True)
            return Progress(self._rank)
        finally:
            self._is_nccl_dump_due = False

    def _age(self, state: object) -> float:
        """Return for how many seconds every sample has seen this state."""
        key = repr(state)
        return self._now - self._seen.setdefault(key, self._first_seen.get(key, self._now))

    def _sample(self, is_finished: Callable[[], bool]) -> Progress:
        # These three come before the counts, which are final if the rank has ended its step.
        taken_at = time.monotonic()
        finished = is_finished()
        (ending, all_streams) = _awaiting_gpu
        if ending and users_threads(but=self._older_threads):
            ending = None
        self._now = self._clock.now()
        self._first_seen = self._seen
        self._seen = {}
        counts = _counts()
        self._nccl = pytorch.nccl_name()
        still_seconds = self._age((cpython.position_of(threading.main_thread()), counts))
        blocking = *operations.blocking_waits(), *_making_group()
        waits = [wait._replace(seconds=self._age(wait)) for wait in blocking]
        waits += self._waits_in_gloo(counts)
        posted = list(_posted_to_nccl(self._rank, counts))
        if posted:
            stalled = self._stalled_seconds(still_seconds)
            for wait in posted:
                seconds = min(self._age(wait), stalled)
                waits.append(wait._replace(seconds=seconds, awaited=wait.awaited or all_streams))
        waits = [wait for wait in waits if wait.seconds > 0]
        blocked = still_seconds >= 1 and any(wait.seconds >= 1 and wait.awaited for wait in waits)
        idle = self._activity.idle_seconds(bool(waits)) >= self._grace_period
        found = Progress(
            self._rank, counts, tuple(waits), blocked, idle, finished, ending, taken_at
        )
        if finished:  # others may still be stuck in its last collectives
            collectives = describe(self._nccl, self._nccl_entries(counts), counts)
            return dataclasses.replace(found, collectives=collectives)
        if not blocked:
            return found
        is_stuck_on_gpu = bool(posted) and self._seems_stuck_in_nccl(still_seconds)
        collectives = describe("gloo", self._stuck_in_gloo()[0], counts)
        if is_stuck_on_gpu:
            collectives += describe(self._nccl, self._nccl_entries(counts), counts)
        line = "the end of its step" if ending else main_threads_line()
        return dataclasses.replace(
            found,
            is_stuck_on_gpu=is_stuck_on_gpu,
            collectives=collectives,
            line=line,
            is_in_operation=_is_main_thread_in(_OPERATION_MODULES),
        )

    def _entries(self, backend: str, state: object) -> list[pytorch.Entry]:
        """Return the flight recorder's entries for a backend.

        Reading them can take 0.1 s, so it is done once for each `state`.
        """
        if self._last_read.get(backend, (None,))[0] != state:
            self._last_read[backend] = state, pytorch.recorded_collectives(backend)
        return self._last_read[backend][1]

    def _stuck_in_gloo(self) -> tuple[list[pytorch.Entry], float]:
        """Return gloo's unfinished collectives if none has ended lately, and the stall's length."""
        statuses = pytorch.unfinished_statuses("gloo")
        seconds = self._age(statuses) if statuses else 0
        if seconds > 2 * TICK:
            return [each for each in self._entries("gloo", statuses) if not each.is_done], seconds
        return [], 0

    def _waits_in_gloo(self, counts: Counts) -> Iterator[Wait]:
        """Yield a wait for the oldest unfinished gloo collective of each group."""
        (entries, seconds) = self._stuck_in_gloo()
        groups = pytorch.groups()
        for name, entry in {entry.group: entry for entry in reversed(entries)}.items():
            if "gloo" in counts.get(name, {}) and name in groups:
                peers = [peer for peer in pytorch.members(groups[name]) if peer != self._rank]
                count = min(entry.number, counts[name]["gloo"])
                awaited = operations.last_awaited(groups[name], "gloo", count) == count
                yield Wait(peers, name, "gloo", count, entry.timeout, seconds, awaited=awaited)

    def _seems_stuck_in_nccl(self, still_seconds: float) -> bool:
        may_be_connecting = _is_main_thread_in(_POSTING_MODULES)
        ages = [self._age(status) for status in pytorch.unfinished_statuses(self._nccl)]
        # Sends and receives write their own numbers into the same status. If the last one's number
        # is also that of the collective, the collective looks done.
        has_p2p = any(map(operations.gpu_messages, pytorch.groups().values()))
        may_be_hidden = has_p2p and still_seconds >= _P2P_STALL_SECONDS
        return may_be_connecting or may_be_hidden or any(age >= 1 for age in ages)

    def _nccl_entries(self, counts: Counts) -> list[pytorch.Entry]:
        last_state, entries = self._last_read.get(self._nccl, (None, []))
        if not (devices.has_started() and (self._is_nccl_dump_due or entries)):
            return []
        state = pytorch.unfinished_statuses(self._nccl), counts
        if not self._is_nccl_dump_due:
            return entries if state == last_state else []
        select_device_in_thread()
        return self._entries(self._nccl, state)

    def _stalled_seconds(self, still_seconds: float) -> float:
        """Return for how long there have been signs of an unfinished operation on the GPU."""
        signs: list[object] = pytorch.unfinished_statuses(self._nccl)
        for thread in threading.enumerate():  # one that stays in one call of torch's
            position = cpython.position_of(thread)
            is_in_torch = position and position.module.startswith(("torch.", operations.__name__))
            if is_in_torch and thread.name != OUR_THREADS:
                signs.append((thread.ident, position))
        # A thread that waits for CUDA, as in `.item()`, spins.
        before = self._main_cpu_time
        self._main_cpu_time = cpu_time(threading.main_thread())
        spinning = self._age("spinning") if self._main_cpu_time != before else 0
        return max([min(spinning, still_seconds), *map(self._age, signs)])


def _is_main_thread_in(modules: Collection[str]) -> bool:
    position = cpython.position_of(threading.main_thread())
    return position is not None and position.module in modules


def _making_group() -> list[Wait]:
    making = pytorch.group_being_made(cpython.main_frame())
    if not making:
        return []
    name, members, timeout = making
    splits = pytorch.splits()
    if splits:  # then every rank takes part, and not only the members
        return [Wait(range(dist.get_world_size()), splits[0], SPLITS, splits[1], timeout)]
    return [Wait([rank for rank in members if rank != dist.get_rank()], name, MADE, 1, timeout)]


def _posted_to_nccl(rank: int, counts: Counts) -> Iterator[Wait]:
    """Yield what each group's latest nccl collective, sends and receives need from the peers."""
    for name, group in pytorch.groups().items():
        yield from operations.gpu_messages(group)
        for backend in pytorch.backends(group):
            kind = backend.name()
            count = counts[name][kind] if devices.uses_nccl(kind) else 0
            if count:
                peers = [peer for peer in pytorch.members(group) if peer != rank]
                wait = Wait(peers, name, kind, count, pytorch.timeout_of(backend))
                last = operations.last_awaited(group, kind, count)
                if last < count:
                    yield wait._replace(awaited=False)
                yield wait._replace(count=last)
