"""This module gathers a call's sharded tensors from all ranks for the caller."""

from typing import Any

import torch
import torch.distributed as dist

from torchfoo._payload.state.copies import Copies
from torchfoo._system.private import pytorch
from torchfoo._train.collectives.basic import all_gather, broadcast
from torchfoo._train.containers import is_dtensor
from torchfoo._train.models import sharded


def gather_shards(copies: Copies | None, keeps: bool) -> dict[int, torch.Tensor]:
    """Gather the sharded tensors. If `keeps`, return them by the ids of this rank's shards.

    A tensor is left out unless every rank of its mesh has a matching one at the same path.
    """
    if not dist.is_initialized():  # the function has destroyed its own group
        return {}
    for module in pytorch.fsdp_modules():
        module.reshard()
    with pytorch.without_fsdp(pytorch.fsdp_modules()):
        is_sender = dist.get_rank() == 0
        paths = broadcast(copies.paths_to_shards() if copies and is_sender else [])
        finder = copies.finder() if copies else None
        own = [finder.find(path) if finder else None for path in paths]
    by_rank = all_gather([_describe(tensor) for tensor in own])
    full_tensors = {}
    for index, tensor in enumerate(own):
        description = by_rank[0][index]
        ranks = description[0] if description else []
        is_complete = all(by_rank[rank][index] == description for rank in ranks)
        if is_complete and dist.get_rank() in ranks:
            gathered = sharded.gather(tensor)
            if keeps:
                full_tensors[id(tensor)] = gathered.to("cpu", copy=True)
    return full_tensors


def _describe(tensor: Any) -> tuple[list[int], Any, Any] | None:
    if not is_dtensor(tensor):
        return None
    return tensor.device_mesh.mesh.flatten().tolist(), tuple(tensor.shape), tensor.dtype
