"""Warn if all ranks train on the same batches, as they do with a plain `DataLoader`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._errors import users_location
from torchfoo._system import devices
from torchfoo._train import containers

_PASSES = 3  # the number of backward passes whose inputs are compared
_MAX_INPUTS = 8  # for each pass
_NUMBERS_PER_INPUT = 64

# For each input of each pass: its shape, and some of its values.
Inputs = list[list[tuple[tuple[int, ...], bytes]]]


class SameBatchesCheck:
    """Notes the data that goes into the model for a few passes. It is made in `make_ddp`.

    Attributes:
        wants_inputs: Whether `note_inputs` should be called for the model's modules.
        is_done: Whether the ranks have compared their inputs, or have given up.
    """

    def __init__(self) -> None:
        self._line = users_location()
        self._passes: list[list[tuple[tuple[int, ...], devices.Readback]]] = []
        self.is_done = False

    @property
    def wants_inputs(self) -> bool:
        return not self.is_done and 0 < len(self._passes) <= _PASSES

    def note_inputs(self, args: tuple[Any, ...]) -> None:
        """Note the tensors among a module's arguments that are data, and need no gradient."""
        if not (self.wants_inputs and torch.is_grad_enabled()) or devices.is_capturing():
            return
        noted = self._passes[-1]
        for leaf in containers.leaves(args).values() if len(noted) < _MAX_INPUTS else ():
            is_plain = containers.is_plain_tensor(leaf)
            if is_plain and not (leaf.requires_grad or leaf.is_nested or leaf.is_complex()):
                flat = leaf.reshape(-1)
                some = flat[:: len(flat) // _NUMBERS_PER_INPUT | 1].double()
                # Samples of padded or sparse data may all be equal, but their sums will differ.
                summary = torch.cat([some, flat.sum(dtype=torch.float64)[None]])
                noted.append((tuple(leaf.shape), devices.Readback(summary)))

    def end_pass(self) -> Inputs | None:
        """Return the inputs to compare, once all are noted and have reached the host.

        Those of the first pass aren't noted, since an evaluation may have come before it.
        """
        if len(self._passes) <= _PASSES:
            self._passes.append([])
        if self.is_done or self.wants_inputs or devices.is_capturing():
            return None
        passes = self._passes[:_PASSES]
        if not all(values.is_ready() for noted in passes for _, values in noted):
            return None
        return [
            [(shape, each.value.numpy().tobytes()) for shape, each in noted] for noted in passes
        ]

    def compare(self, by_rank: Sequence[Inputs | None]) -> None:
        """Warn in rank 0 if the inputs vary from pass to pass, and yet all ranks have the same."""
        first = by_rank[0]
        if first is None or None in by_rank:
            return
        self.is_done = True
        do_vary = all(first) and all(each != first[0] for each in first[1:])
        is_first_of_several = dist.get_rank() == 0 and dist.get_world_size() > 1
        if do_vary and is_first_of_several and all(each == first for each in by_rank):
            warnings.warn_explicit(
                "make_ddp: every rank trains on the same batches, so more ranks add nothing. Split "
                "the data with tfoo.make_loader, or if it is random, give each rank its own seed",
                UserWarning,
                *self._line,
            )
