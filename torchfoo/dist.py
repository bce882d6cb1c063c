"""This module exports the rank helpers, the two group functions and `parallelize`."""

from torchfoo._api import parallelize
from torchfoo._system.process_group import cleanup_distributed, is_distributed, setup_distributed
from torchfoo._train.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from torchfoo._train.collectives.basic import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
)
from torchfoo._train.collectives.shares import all_concat, shard
from torchfoo._train.current_rank import (
    current_device,
    get_local_rank,
    get_local_world_size,
    get_rank,
    get_restart_count,
    get_world_size,
)
from torchfoo._train.data.loader import make_loader
from torchfoo._train.models.ddp import make_ddp, no_sync
from torchfoo._train.models.fsdp import make_fsdp
from torchfoo._train.rank_zero import rank_zero_first, rank_zero_only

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
