"""Modules' buffers over a step of micro-batches.

BatchNorm's running statistics would depend on how many passes a rank makes. So each pass starts
from the step's own, and the step ends with those that its first micro-batch has left.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfoo._system.private import pytorch
from torchfoo._train.collectives import transfer
from torchfoo._train.containers import is_dtensor


class _Saved(NamedTuple):
    module: torch.nn.Module
    name: str
    tensor: torch.Tensor  # a pass may put another in its place
    values: torch.Tensor


class Buffers:
    """The persistent ones of these modules, as they are now. Any other is a cache."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._saved = [
            _Saved(
                module, name, tensor, tensor.detach().clone(memory_format=torch.contiguous_format)
            )
            for module in modules
            for name, tensor in pytorch.persistent_buffers(module)
            if _is_plain(tensor)
        ]

    def restore(self) -> None:
        for module, name, tensor, values in self._saved:
            if getattr(module, name) is not tensor:
                setattr(module, name, tensor)
            if tensor.shape == values.shape:
                tensor.data.copy_(values)  # so that a graph that has saved it stays valid
            else:  # an observer of quantization sizes its buffers in its first pass
                tensor.data = values.clone()

    def take_from(self, src: int) -> None:
        """Give every rank the values of rank `src`, in one collective that no host waits for."""
        rank, size = transfer.rank_and_size()
        if size == 1 or not self._saved:
            return
        # The widest come first, so that each is aligned in the bytes.
        values = sorted((each.values for each in self._saved), key=lambda each: -each.itemsize)
        device = transfer.carrier(values[0].device)
        parts = [each.reshape(-1).view(torch.uint8).to(device) for each in values]
        joined = torch.cat(parts)
        dist.broadcast(joined, src)
        if rank != src:
            for each, part in zip(values, joined.split(list(map(len, parts))), strict=True):
                each.copy_(part.view(each.dtype).view(each.shape))


def _is_plain(tensor: Any) -> bool:
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or is_dtensor(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized
