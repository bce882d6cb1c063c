"""This module converts between whole tensors and DTensors.

Importing DTensor is slow, so that waits until one is met.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfoo._system import devices
from torchfoo._train.containers import is_distributed_instance, is_dtensor


def is_fsdp(module: torch.nn.Module) -> bool:
    """Return whether `fully_shard` has been applied to this module."""
    return is_distributed_instance(module, "fsdp", "FSDPModule")


@torch.no_grad()
def gather(tensor: Any) -> torch.Tensor:
    """Return the whole of a DTensor, on its mesh's type of device. This is a collective.

    With `CPUOffloadPolicy` a shard is on the CPU, where nccl can't gather it.
    """
    from torch.distributed.tensor import Replicate, Shard

    mesh = tensor.device_mesh
    splits = {dim: each for dim, each in enumerate(tensor.placements) if each != Replicate()}
    is_by_rows = [(type(each), each) for each in splits.values()] == [(Shard, Shard(0))]
    if not is_by_rows or mesh.get_coordinate() is None:
        return tensor.detach().to(mesh.device_type).full_tensor()
    # This is FSDP2's layout. `full_tensor` would pad it and copy it, in gloo's threads too.
    (mesh_dim,) = splits
    group = mesh.get_group(mesh_dim)
    full = devices.scratch(tensor.shape, tensor.dtype, torch.device(mesh.device_type))
    for rank in range(group.size()):
        part = _chunk(full, 0, rank, group.size())
        if rank == group.rank():
            part.copy_(tensor.to_local())
        if part.numel():
            dist.broadcast(part.view(-1).view(torch.uint8), group=group, group_src=rank)
    return full


class Rows(NamedTuple):
    """These are one rank's rows of a tensor, with the offset of their bytes in the whole."""

    offset: int
    tensor: torch.Tensor


def own_rows(tensor: Any) -> Rows | None:
    """Return this rank's rows, or `None` if the tensor is split in another way.

    Of several ranks that have the same rows, only the first gets any.
    """
    from torch.distributed.tensor import Replicate, Shard

    splits = {dim: each for dim, each in enumerate(tensor.placements) if each != Replicate()}
    if [(type(each), each) for each in splits.values()] != [(Shard, Shard(0))]:
        return None
    (mesh_dim,) = splits
    local = tensor.detach().to_local()
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or any(at for dim, at in enumerate(coordinate) if dim != mesh_dim):
        return Rows(0, local.reshape(-1)[:0])
    full = torch.empty(tensor.shape, device="meta")
    part = _chunk(full, 0, coordinate[mesh_dim], tensor.device_mesh.size(mesh_dim))
    return Rows(int(part.storage_offset()) * tensor.dtype.itemsize, local)


@torch.no_grad()
def fill(tensor: Any, full: torch.Tensor) -> None:
    """Copy `full` into a tensor, or this rank's part of it into a DTensor, with no collective."""
    if is_dtensor(tensor):
        tensor.to_local().copy_(_own_part(full, tensor.device_mesh, tensor.placements))
    else:
        tensor.copy_(full)


@torch.no_grad()
def shard_like(like: Any, full: torch.Tensor) -> Any:
    """Return a copy of `full` sharded as `like` is, or replicated if their shapes differ."""
    from torch.distributed.tensor import distribute_tensor

    if full.shape != like.shape:
        return distribute_tensor(full.clone(), like.device_mesh, src_data_rank=None)
    tensor = torch.empty_like(like, dtype=full.dtype)
    fill(tensor, full)
    return tensor


def _own_part(full: torch.Tensor, mesh: Any, placements: Any) -> torch.Tensor:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    if any(type(placement) not in (Shard, Replicate) for placement in placements):
        # As with tensor parallelism under FSDP2. This copies all of `full` to the mesh's device.
        return distribute_tensor(full.detach(), mesh, placements, src_data_rank=None).to_local()
    part = full
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            part = _chunk(part, placement.dim, mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim))
    return part


def _chunk(tensor: torch.Tensor, dim: int, index: int, count: int) -> torch.Tensor:
    """Return a part as `Shard` cuts it: like `torch.chunk`, with empty parts at the end."""
    length = tensor.size(dim)
    longest = -(-length // count)
    start = min(longest * index, length)
    return tensor.narrow(dim, start, min(longest, length - start))
