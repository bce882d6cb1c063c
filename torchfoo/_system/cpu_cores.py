"""Sharing a host's cores between its ranks."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch

_AT_IMPORT = torch.get_num_threads()


def affinity() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    cores = len(affinity())
    with suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def per_rank(cores: int, ranks: int, env: Mapping[str, str], own_host: bool) -> int | None:
    """A rank's thread count, or `None` where the user's environment sets it."""
    current = torch.get_num_threads()
    if current != _AT_IMPORT:  # the user called `torch.set_num_threads`
        return current
    if env.get("OMP_NUM_THREADS") or env.get("MKL_NUM_THREADS"):
        return None
    share = max(cores // ranks, 1)
    if own_host:
        return min(share, current)
    return share
