"""Refusing torch's optimizers that can't step a sharded weight.

Adafactor and LBFGS read norms and dot products as numbers. On torch 2.8 that gives each rank's own
part, in silence. Later releases fail for some shapes or for all, as they do with Rprop, in an
operator whose error names no optimizer.
"""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dtensor
from torchfoo._train.models.optimizers import parameters_in

_NEED_WHOLE_WEIGHTS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Rprop)


@functools.cache  # the hook serves all optimizers, for good
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    pytorch.skip_frames_of(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not isinstance(optimizer, _NEED_WHOLE_WEIGHTS):
        return
    if any(map(is_dtensor, parameters_in(optimizer.param_groups))):
        raise TypeError(
            f"{type(optimizer).__name__} needs whole weights, and these are sharded. Use an "
            "optimizer such as AdamW or SGD, or make_ddp in place of make_fsdp"
        )
