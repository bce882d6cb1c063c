"""This module keeps an optimizer with its parameters, when a model is moved or sharded.

`Module.to` moves parameters and gradients, but knows of no optimizer. That hardly shows in a plain
call, whose model stays on the GPU. Here each call may bring the model and the state from the CPU.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchfoo._system import devices
from torchfoo._train import containers
from torchfoo._train.models import sharded

# For each optimizer that has yet to step: where its parameters were when it came.
_devices_on_arrival = weakref.WeakKeyDictionary[Any, list[torch.device]]()


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Move the optimizer's state at its next step, if its parameters have moved by then."""
    if vars(optimizer).get("state") and optimizer not in _devices_on_arrival and devices.count():
        _devices_on_arrival[optimizer] = _devices(optimizer)
        if not vars(optimizer).get("_torchfoo_hook"):  # it travels along with the hook
            optimizer.register_step_pre_hook(_move_state)
            vars(optimizer)["_torchfoo_hook"] = True


def _devices(optimizer: torch.optim.Optimizer) -> list[torch.device]:
    return [parameter.device for parameter in parameters_in(optimizer.param_groups)]


def _move_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    before = _devices_on_arrival.pop(optimizer, None)
    if before and before != _devices(optimizer):
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict())  # torch knows which entries to move
        optimizer.param_groups = groups  # the function may hold one


def parameters_in(groups: list[dict[str, Any]]) -> list[Any]:
    """Return the parameters of these param groups, as one list."""
    return [parameter for group in groups for parameter in group["params"]]


def state_for(parameter: torch.Tensor, state: Any) -> Any:
    """Return a copy of one parameter's whole `state`, on its device, and sharded as it is."""
    copies = {}
    for path, value in containers.leaves(state).items():
        if not isinstance(value, torch.Tensor):
            continue
        is_scalar = path == ("step",) or (value.ndim == 0 and parameter.ndim > 0)
        if is_scalar:  # torch knows where these belong
            copies[path] = value.clone()
        elif containers.is_dtensor(parameter):
            copies[path] = sharded.shard_like(parameter, value)
        else:
            copies[path] = value.to(parameter.device, copy=True)
    return containers.replaced(state, copies)


def all_optimizers() -> list[torch.optim.Optimizer]:
    """Return every optimizer in this process, since a parameter doesn't know which hold it."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.optim.Optimizer)}
    return [each for each in objects if type(each) in kinds and "param_groups" in vars(each)]


def replace_parameters(optimizer: torch.optim.Optimizer, new: dict[int, torch.Tensor]) -> None:
    """Replace an optimizer's parameters and move their state. `new` is keyed by the old ids."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if id(old) not in new:
                continue
            parameter = new[id(old)]
            group["params"][index] = parameter
            if old in optimizer.state:
                optimizer.state[parameter] = state_for(parameter, optimizer.state.pop(old))


def closure_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the closure among the arguments that a hook on `optimizer.step` gets, if any."""
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)  # after the optimizer
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any) -> Any:
    """Return those arguments with another closure, as such a hook may."""
    return (
        (args, {**kwargs, "closure": closure})
        if "closure" in kwargs
        else ((args[0], closure), kwargs)
    )
