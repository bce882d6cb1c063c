"""This module divides a host's CPU cores between its ranks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_AT_IMPORT = torch.get_num_threads()


def affinity() -> frozenset[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Return how many cores this process may use, within its affinity and its container's quota."""
    cores = len(affinity())
    with suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def per_rank(cores: int, ranks: int, env: Mapping[str, str], own_host: bool) -> int | None:
    """Return a rank's thread count, or `None` where the user's environment sets it."""
    current = torch.get_num_threads()
    if current != _AT_IMPORT:  # the user called `torch.set_num_threads`
        return current
    if env.get("OMP_NUM_THREADS") or env.get("MKL_NUM_THREADS"):
        return None
    share = max(cores // ranks, 1)
    return min(share, current) if own_host else share


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Have the threads that start in this block wait for a free core when they wake, on Linux.

    gloo's network thread spins while another thread holds a connection's lock. If it has taken that
    thread's core, it spins for milliseconds. See `Pair::handleEvents` in
    https://github.com/pytorch/gloo/blob/3bc68391fe4d/gloo/transport/tcp/pair.cc
    """
    is_usual = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as undo:
        with suppress(OSError):  # a sandbox may forbid it
            if is_usual:  # a new thread takes the policy of the one that starts it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
