"""Keeping an optimizer's state beside its parameters, when a function moves its model to a GPU.

`Module.to` moves parameters and gradients, but knows of no optimizer. That hardly shows in a plain
call, whose model stays on the GPU. Here each call may bring the model and the state from the CPU.
"""

import weakref
from typing import Any

import torch

from torchfoo._cluster import devices

# For each optimizer that has yet to step: where its parameters were when it came.
_devices_on_arrival = weakref.WeakKeyDictionary[Any, list[torch.device]]()


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """At its next step, move its state if its parameters have moved."""
    if vars(optimizer).get("state") and optimizer not in _devices_on_arrival and devices.count():
        _devices_on_arrival[optimizer] = _devices(optimizer)
        if not vars(optimizer).get("_torchfoo_hook"):  # it travels along with the hook
            optimizer.register_step_pre_hook(_move_state)
            vars(optimizer)["_torchfoo_hook"] = True


def _devices(optimizer: torch.optim.Optimizer) -> list[torch.device]:
    return [parameter.device for group in optimizer.param_groups for parameter in group["params"]]


def _move_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    before = _devices_on_arrival.pop(optimizer, None)
    if before and before != _devices(optimizer):
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict())  # torch knows which entries to move
        optimizer.param_groups = groups  # the function may hold one
