"""This module refuses those of torch's optimizers that can't step a sharded weight.

Adafactor and LBFGS read norms and dot products as numbers. On torch 2.8 that gives each rank's own
part, in silence. Later releases fail for some shapes or for all, as they do with Rprop, in an
operator whose error names no optimizer.
"""

from typing import Any

import torch

from torchfoo._train.containers import is_dtensor

_NEED_FULL_WEIGHTS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Rprop)


def check(optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
    """Raise an error if this optimizer can't step these parameters, since they are sharded."""
    if isinstance(optimizer, _NEED_FULL_WEIGHTS) and any(map(is_dtensor, parameters)):
        raise TypeError(
            f"{type(optimizer).__name__} needs whole weights, and these are sharded. Use an "
            "optimizer such as AdamW or SGD, or make_ddp in place of make_fsdp"
        )
