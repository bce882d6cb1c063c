"""What this rank has done in each group, and what it waits for, as seen from a side thread.

Collectives show in torch's flight recorder. Sends and receives are counted in sends.py.
None of this rests on a backend's errors: nccl raises none when a peer has left.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
import torch.distributed as dist

from torchfoo._cluster.clock import Clock
from torchfoo._group import sends
from torchfoo._group.activity import Activity
from torchfoo._private import cpython, torch_runtime
from torchfoo._protocol.progress import MADE, Progress, Wait

TICK = 0.25
_NEWEST_SHOWN = (2, 16)  # the tests have shown the watch to see gloo's waits up to this torch


def sees_every_wait(backend: str, env: Mapping[str, str]) -> bool:
    sizes = (env.get(f"TORCH_{name}_BUFFER_SIZE") for name in ("FR", "NCCL_TRACE"))
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    return backend == "gloo" and "0" not in sizes and version <= _NEWEST_SHOWN


def _counts() -> dict[str, dict[str, int]]:
    groups = {}
    for name, group in torch_runtime.groups().items():
        groups[name] = counts = sends.counts_in(group)
        for backend in torch_runtime.backends(group):
            messages = counts.get(f"not {backend.name()}", 0)
            counts[backend.name()] = torch_runtime.sequence_number(backend) - messages
    return groups


def snapshot(rank: int, finished: bool) -> Progress:
    """The counts alone, which is quick."""
    return Progress(rank, taken_at=time.monotonic(), finished=finished, counts=_counts())


class Watch:
    """Call `sample` about every `TICK` seconds."""

    def __init__(self, rank: int, grace_period: float) -> None:
        self._rank, self._grace_period = rank, max(grace_period, 1)
        self._clock, self._activity = Clock(), Activity()
        self._since: dict[object, float] = {}  # when each wait and state was first seen
        self._collectives: tuple[object, list[Wait]] = (None, [])

    def sample(self, is_finished: Callable[[], bool] = lambda: False) -> Progress:
        with suppress(Exception):  # another thread may be making or destroying a group
            return self._sample(is_finished)
        return Progress(self._rank)

    def _sample(self, is_finished: Callable[[], bool]) -> Progress:
        taken_at, finished = time.monotonic(), is_finished()  # both before the counts
        now, since, self._since = self._clock.now(), self._since, {}

        def age(state: object) -> float:
            """For how long every sample has seen this state."""
            return now - self._since.setdefault(repr(state), since.get(repr(state), now))

        counts, unfinished = _counts(), torch_runtime.unfinished_statuses()
        waits = [w._replace(seconds=age(w)) for w in (*sends.current_waits(), *_making_group())]
        if unfinished and (seconds := age(unfinished)) > 2 * TICK:
            if self._collectives[0] != unfinished:  # reading the entries can take 0.1 s
                self._collectives = unfinished, _pending_collectives(self._rank, counts)
            waits += [wait._replace(seconds=seconds) for wait in self._collectives[1]]
        waits = [wait for wait in waits if wait.seconds > 0]
        frame = cpython.main_frame()
        still = age((frame and (frame.f_code, frame.f_lasti), counts))
        blocked = still >= 1 and any(wait.seconds >= 1 for wait in waits)
        idle = self._activity.idle_seconds(bool(waits)) >= self._grace_period
        return Progress(self._rank, counts, tuple(waits), blocked, idle, finished, taken_at)


def _making_group() -> list[Wait]:
    if not (making := torch_runtime.group_being_made(cpython.main_frame())):
        return []
    name, members, timeout = making
    peers = [rank for rank in members if rank != dist.get_rank()]
    return [Wait(peers, name, MADE, 1, timeout)]


def _pending_collectives(rank: int, counts: dict[str, dict[str, int]]) -> list[Wait]:
    waits: dict[tuple[str, str], Wait] = {}  # the oldest of each group and backend
    groups = torch_runtime.groups()
    for name, backend, number, timeout in torch_runtime.unfinished_collectives():
        own = counts.get(name, {})
        if backend not in own or (name, backend) in waits or name not in groups:
            continue
        # Only gloo has been shown to keep batches of sends out of its collectives' numbers.
        if backend != "gloo" and any(key.startswith(("to ", "from ")) for key in own):
            continue
        peers = [peer for peer in torch_runtime.members(groups[name]) if peer != rank]
        waits[name, backend] = Wait(peers, name, backend, min(number, own[backend]), timeout)
    return list(waits.values())
