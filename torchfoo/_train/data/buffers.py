"""Save and restore modules' buffers within a step of micro-batches.

BatchNorm's running statistics would depend on how many passes a rank makes. So each pass starts
from the step's own, and the step ends with those that its first micro-batch has left.
"""

from typing import NamedTuple

import torch

from torchfoo._train.averaging.buffers import broadcast_into, persistent_buffers
from torchfoo._train.collectives import transfer


class _Saved(NamedTuple):
    """One buffer, and a copy of its values."""

    module: torch.nn.Module
    name: str
    tensor: torch.Tensor  # a pass may put another in its place
    values: torch.Tensor


class SavedBuffers:
    """A copy of these modules' persistent buffers. Any other buffer counts as a cache."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._saved = [
            _Saved(
                module, name, tensor, tensor.detach().clone(memory_format=torch.contiguous_format)
            )
            for module in modules
            for name, tensor in persistent_buffers(module)
        ]

    def restore(self) -> None:
        """Put the saved values back into the modules."""
        for module, name, tensor, values in self._saved:
            if getattr(module, name) is not tensor:
                setattr(module, name, tensor)
            if tensor.shape == values.shape:
                tensor.data.copy_(values)  # so that a graph that has saved it stays valid
            else:  # an observer of quantization sizes its buffers in its first pass
                tensor.data = values.clone()

    def take_from(self, src: int) -> None:
        """Give every rank the values of rank `src`, without blocking on a GPU."""
        _, size = transfer.rank_and_size()
        values = [each.values for each in self._saved if each.values.numel()]
        if size > 1 and values:
            broadcast_into(values, src)
