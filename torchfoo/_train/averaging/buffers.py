"""Give every rank one rank's values of persistent buffers, such as BatchNorm's statistics."""

import zlib
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._system.private import pytorch
from torchfoo._train.averaging import agreement
from torchfoo._train.averaging.tracking import Tracker
from torchfoo._train.collectives import host, transfer
from torchfoo._train.containers import is_dtensor


def persistent_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the module's own persistent buffers that are ordinary dense tensors, with names."""
    return [pair for pair in pytorch.persistent_buffers(module) if is_dense(pair[1])]


def is_dense(tensor: Any) -> bool:
    """Return whether this is an ordinary tensor that has its values in this rank."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or is_dtensor(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def broadcast_into(tensors: list[torch.Tensor], src: int) -> None:
    """Fill these tensors with those of rank `src`, in one collective that no GPU's host waits for.

    The write goes through `.data`, so that a graph that has saved one of them stays valid.
    """
    by_kind: dict[object, list[torch.Tensor]] = {}
    # The widest come first, so that each is aligned in the bytes.
    for tensor in sorted(tensors, key=lambda each: -each.itemsize):
        by_kind.setdefault((tensor.dtype, tensor.get_device()), []).append(tensor.data)
    device = transfer.carrier(tensors[0].device)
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
            ((tracked.name, name), tensor)
            for tracked, module in tracker.averaged_modules()
            if id(module) not in skipped_modules
            for name, tensor in persistent_buffers(module)
            if tensor.numel()
        ]
        found.sort(key=lambda pair: pair[0])
        self._tensors = [tensor for _, tensor in found]
        self._layouts = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in found]
        self.digest = zlib.crc32(repr(self._layouts).encode())

    def take_rank_zeros(self, do_digests_agree: bool) -> None:
        """Broadcast rank 0's values. A buffer that some rank lacks or has resized is left alone."""
        tensors = self._tensors
        if not do_digests_agree:
            own = Counter(self._layouts)
            by_rank = agreement.exchange(agreement.Occasion.BACKWARD, None, own).values()
            tensors = [
                tensor
                for tensor, layout in zip(tensors, self._layouts, strict=True)
                if all(each[layout] == own[layout] for each in by_rank)
            ]
        if tensors:
            broadcast_into(tensors, src=0)
