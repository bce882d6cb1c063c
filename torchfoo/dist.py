"""The helpers, the two group functions and `parallelize`."""

from torchfoo._api import parallelize
from torchfoo._checkpoint.checkpoint import load_checkpoint, save_checkpoint
from torchfoo._group.process_group import cleanup_distributed, is_distributed, setup_distributed
from torchfoo._helpers.collectives import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    rank_zero_first,
)
from torchfoo._helpers.ddp import make_ddp, no_sync
from torchfoo._helpers.fsdp import make_fsdp
from torchfoo._helpers.helpers import (
    current_device,
    get_local_rank,
    get_local_world_size,
    get_rank,
    get_restart_count,
    get_world_size,
    rank_zero_only,
)
from torchfoo._helpers.shares import all_concat, shard
from torchfoo._loader.loader import make_loader

__all__ = [
    "all_concat",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cleanup_distributed",
    "current_device",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_restart_count",
    "get_world_size",
    "is_distributed",
    "load_checkpoint",
    "make_ddp",
    "make_fsdp",
    "make_loader",
    "no_sync",
    "parallelize",
    "rank_zero_first",
    "rank_zero_only",
    "save_checkpoint",
    "setup_distributed",
    "shard",
]
