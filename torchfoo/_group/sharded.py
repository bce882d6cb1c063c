"""Models and optimizers whose tensors are DTensors: telling them, and filling their shards."""

import sys
from typing import Any

import torch


def _is(value: object, package: str, name: str) -> bool:
    """Without importing the class, which is slow."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{package}"), name, ()))


def is_dtensor(value: object) -> bool:
    return _is(value, "tensor", "DTensor")


def is_fsdp1(model: torch.nn.Module) -> bool:
    return any(_is(part, "fsdp", "FullyShardedDataParallel") for part in model.modules())


def is_sharded(value: object) -> bool:
    """Without calling `state_dict()`, which some objects allow on one rank only."""
    if isinstance(value, torch.nn.Module):
        # After a forward pass, FSDP2's parameters may be whole for the moment.
        fsdp2 = any(_is(part, "fsdp", "FSDPModule") for part in value.modules())
        return fsdp2 or any(map(is_dtensor, (*value.parameters(), *value.buffers())))
    if isinstance(value, torch.optim.Optimizer):
        return any(map(is_dtensor, _parameters(value.param_groups)))
    return is_dtensor(value)


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _cut(whole: torch.Tensor, like: Any) -> Any:
    """This rank's part, with no collective. A tensor of another shape is replicated."""
    from torch.distributed.tensor import distribute_tensor

    placements = like.placements if whole.shape == like.shape else None
    return distribute_tensor(whole.detach(), like.device_mesh, placements, src_data_rank=None)


def fill_model(weights: dict[str, Any], current: dict[str, Any]) -> None:
    """Copy whole `weights` into the `current` shards one by one, and put those in their place."""
    for name, shard in current.items():
        if is_dtensor(shard) and getattr(weights.get(name), "shape", None) == shard.shape:
            weights[name] = shard.detach().copy_(_cut(weights[name], shard))


def for_optimizer(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """`saved`, with each parameter's state sharded as that parameter is."""
    state = dict(saved["state"])
    pairs = zip(_parameters(saved["param_groups"]), _parameters(optimizer.param_groups))  # noqa: B905
    for index, parameter in pairs:  # load_state_dict reports lists of different lengths
        if is_dtensor(parameter) and index in state:
            state[index] = entries = dict(state[index])
            for name, value in entries.items():
                if torch.is_tensor(value) and name != "step" and (value.ndim or not parameter.ndim):
                    entries[name] = _cut(value, parameter)
    return {**saved, "state": state}
