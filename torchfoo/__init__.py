"""Run a PyTorch function on several devices, and call it like any other function."""

from . import _imports

with _imports.paused_gc():
    from . import dist
    from ._api import Results, launch, parallelize
    from ._checkpoint import load_checkpoint, save_checkpoint
    from ._collectives import all_gather, all_reduce, barrier, broadcast, rank_zero_first
    from ._errors import LaunchError, WorkerDiedError, WorkerError, WorkerStuckError
    from ._group import cleanup_distributed, is_distributed, setup_distributed
    from ._helpers import (
        current_device,
        get_local_rank,
        get_local_world_size,
        get_rank,
        get_restart_count,
        get_world_size,
        make_ddp,
        rank_zero_only,
    )
    from ._link import shutdown

__all__ = [
    "LaunchError",
    "Results",
    "WorkerDiedError",
    "WorkerError",
    "WorkerStuckError",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cleanup_distributed",
    "current_device",
    "dist",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_restart_count",
    "get_world_size",
    "is_distributed",
    "launch",
    "load_checkpoint",
    "make_ddp",
    "parallelize",
    "rank_zero_first",
    "rank_zero_only",
    "save_checkpoint",
    "setup_distributed",
    "shutdown",
]
