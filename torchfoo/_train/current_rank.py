"""These functions tell which rank this is. With no group or launcher, it is a world of one."""

import os

import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._system import devices, identity
from torchfoo._system.process_group import group_info, is_distributed

_device_markers: dict[tuple[str, int | None], torch.device] = {}


def _launcher_rank() -> identity.LauncherRank:
    return identity.detect(os.environ) or identity.LauncherRank("", 0, 1, None, None)


def get_rank() -> int:
    """Return this process's rank: from the live group, else from its launcher, else 0."""
    return dist.get_rank() if is_distributed() else _launcher_rank().rank


def get_world_size() -> int:
    """Return the number of ranks: from the live group, else from the launcher, else 1."""
    return dist.get_world_size() if is_distributed() else _launcher_rank().world_size


def get_local_rank() -> int:
    """Return this process's rank among those on its host."""
    group = group_info()
    if group:
        return group.local_rank
    local_rank = _launcher_rank().local_rank
    return get_rank() if local_rank is None else local_rank


def get_local_world_size() -> int:
    """Return the number of ranks on this host."""
    group = group_info()
    if group:
        return min(group.local_size, get_world_size())  # an item of a map is a world of one
    return _launcher_rank().local_size or get_world_size()


def get_restart_count() -> int:
    """Return how often the ranks have been restarted, by `max_restarts` or by torchrun."""
    return int(_checks.variable("TORCHELASTIC_RESTART_COUNT") or 0)


def current_device() -> torch.device:
    """Return this rank's device: its GPU, or the CPU.

    A device that you get from this in the caller stands for each rank's own in a call. So a global
    `device = tfoo.current_device()` works.

    Example:
        >>> torch.ones(2).to(tfoo.current_device()).tolist()
        [1.0, 1.0]
    """
    return device_marker(_own_device())


def device_marker(device: torch.device) -> torch.device:
    """Return the one object equal to `device` that becomes each rank's own device in a call."""
    return _device_markers.setdefault((device.type, device.index), device)


def is_device_marker(device: torch.device) -> bool:
    """Return whether `current_device` gave this very object, and not the user's own choice."""
    return _device_markers.get((device.type, device.index)) is device


def _own_device() -> torch.device:
    group = group_info()
    if group:
        return group.device
    gpus = devices.usable_count()
    if not gpus or 1 < gpus < get_local_world_size():
        return devices.CPU
    return devices.gpu(devices.selected_index() or get_local_rank() % gpus)
