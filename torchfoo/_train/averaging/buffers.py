"""Give every rank one rank's values of persistent buffers, such as BatchNorm's statistics."""

import zlib
from collections import Counter
from collections.abc import Container

import torch
import torch.distributed as dist

from torchfoo._system.private import pytorch
from torchfoo._train.averaging import agreement
from torchfoo._train.averaging.tracking import Tracker
from torchfoo._train.collectives import host, transfer
from torchfoo._train.containers import is_dense


def persistent_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the module's own persistent buffers that are ordinary dense tensors, with names."""
    return [pair for pair in pytorch.persistent_buffers(module) if is_dense(pair[1])]


def broadcast_into(tensors: list[torch.Tensor], src: int) -> None:
    """Fill these tensors with those of rank `src`, in one collective that doesn't block on a GPU.

    The write goes through `.data`, so that a graph that has saved one of them stays valid.
    """
    by_kind: dict[object, list[torch.Tensor]] = {}
    # The widest come first, so that each is aligned in the bytes.
    for tensor in sorted(tensors, key=lambda each: -each.itemsize):
        by_kind.setdefault((tensor.dtype, tensor.get_device()), []).append(tensor.data)
    device = transfer.backend_device(tensors[0].device)
    parts = [pytorch.flatten(each).view(torch.uint8).to(device) for each in by_kind.values()]
    joined = torch.cat(parts)
    dist.broadcast(joined, src, host.group_for(device))
    if dist.get_rank() != src:
        for members, part in zip(
            by_kind.values(), joined.split(list(map(len, parts))), strict=True
        ):
            pytorch.unflatten_into(members, part.view(members[0].dtype))


class ModelBuffers:
    """The persistent buffers of the tracked modules at the end of a backward pass.

    Attributes:
        digest: Stands for their names, shapes and dtypes, so that ranks can compare those.
    """

    def __init__(self, tracker: Tracker, skipped_modules: Container[int]) -> None:
        found = [
            ((tracked.name, name), tensor, module)
            for tracked, module in tracker.averaged_modules()
            if id(module) not in skipped_modules
            for name, tensor in persistent_buffers(module)
            if tensor.numel()
        ]
        found.sort(key=lambda row: row[0])
        self._found = found
        self._own_storages = tracker.own_storages
        self._layouts = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor, _ in found]
        self.digest = zlib.crc32(repr(self._layouts).encode())

    def take_rank_zeros(self, do_digests_agree: bool) -> None:
        """Broadcast rank 0's values. A buffer that some rank lacks or has resized is left alone."""
        found = self._found
        if not do_digests_agree:
            own = Counter(self._layouts)
            by_rank = agreement.exchange(agreement.Phase.BACKWARD, None, own).values()
            found = [
                row
                for row, layout in zip(found, self._layouts, strict=True)
                if all(each[layout] == own[layout] for each in by_rank)
            ]
        tensors = []
        for (_, name), tensor, module in found:
            # After `self.last = x`, a write to the buffer would change an input or an activation.
            if dist.get_rank() != 0 and tensor.untyped_storage() not in self._own_storages:
                tensor = tensor.detach().clone()
                setattr(module, name, tensor)
                self._own_storages.add(tensor.untyped_storage())
            tensors.append(tensor)
        if tensors:
            broadcast_into(tensors, src=0)
