"""This module moves received tensors to the devices of the tensors that they belong to.

Any other tensor stays where it was loaded, which in the caller is the CPU.
"""

from typing import Any

from torchfoo._payload.state import parts, stale
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit


def follow_devices(edits: list[Edit]) -> None:
    """Move new data, gradients and replacement tensors to the device of the existing tensor."""
    parts_by_object: dict[int, dict[Any, Any]] = {}
    for target, accessor, value, _ in edits:
        if parts.kind_of(value) is not Kind.TENSOR:
            continue
        if parts.kind_of(target) is Kind.TENSOR and (
            accessor is Special.DATA or accessor == "grad"
        ):
            _move(value, like=target)
            continue
        if id(target) not in parts_by_object:
            parts_by_object[id(target)] = parts.read(target)
        _move(value, like=parts_by_object[id(target)].get(accessor))


def place_optimizer_state(optimizers: list[Any]) -> None:
    """Move gradients and optimizer state to their parameters' devices.

    `Optimizer.load_state_dict` would replace the state's dicts, so this only follows its rule:
    https://github.com/pytorch/pytorch/blob/002d2f0bb40c/torch/optim/optimizer.py
    """
    for optimizer in optimizers:
        states = vars(optimizer).get("state", {})
        for group in vars(optimizer).get("param_groups", ()):
            counts_on_device = group.get("capturable") or group.get("fused")
            for parameter in group["params"]:
                _move(parameter.grad if parameter.is_leaf else None, like=parameter)
                for name, value in states.get(parameter, {}).items():
                    if name != "step" or counts_on_device:
                        _move(value, like=parameter)


def _move(tensor: Any, like: Any) -> None:
    if not (parts.kind_of(tensor) is Kind.TENSOR and parts.kind_of(like) is Kind.TENSOR):
        return
    if stale.is_stale(tensor) or stale.is_stale(like):  # reading its device would fetch it
        return
    if tensor.is_cpu and not like.is_cpu and not like.is_meta:
        grad = tensor.grad if tensor.is_leaf else None
        tensor.data = tensor.data.to(like.device)
        _move(grad, like)
