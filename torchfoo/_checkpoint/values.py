"""From live objects, sharded ones too, to the plain values that a checkpoint stores, and back."""

import argparse
import copy
import dataclasses
import enum
import io
import os
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchfoo._cluster import devices
from torchfoo._helpers import containers
from torchfoo._helpers.containers import is_distributed_kind, is_dtensor
from torchfoo._private import pytorch


def is_stateful(value: object, method: str = "state_dict") -> bool:
    return callable(getattr(value, method, None)) and not isinstance(value, type)


def plain(value: Any, label: str) -> Any:
    """`value` as `weights_only=True` can load it, else a `TypeError`. Tensors stay as they are."""
    if type(value) in (str, float, bool, type(None)) or (type(value) is int and abs(value) < 2**63):
        return value
    if containers.is_dtensor(value) or _is_bare_tensor(value):
        return value
    if isinstance(value, torch.nn.Module):
        if is_fsdp1(value):
            raise TypeError(
                f"{label} is sharded by FSDP1; use fully_shard, or torch.distributed.checkpoint"
            )
        return plain(pytorch.renamed(value.state_dict(), lambda k: _unwrapped(value, k)), label)
    if is_stateful(value):
        return plain(value.state_dict(), label)
    if type(value) in torch.serialization.get_safe_globals() and _loads(value):
        return value
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
        result.clear()  # its attributes stay
        for key, item in value.items():
            result[plain(key, f"a key of {label}")] = plain(item, f"{label}[{key!r}]")
        if len(result) < len(value):
            raise TypeError(f"{label} can't go in a checkpoint: two keys would be stored alike")
        return result
    if isinstance(value, list | deque | range | tuple) and type(value) is not torch.Size:
        items = [plain(item, f"{label}[{index}]") for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, set):
        return {plain(item, f"an item of {label}") for item in value}
    if type(equal := _plain_equal(value)) is not type(value):
        return plain(equal, label)
    if _loads(value):
        return value
    raise TypeError(
        f"{label} can't go in a checkpoint: loading this {type(value).__name__} would run "
        "pickled code. Store tensors, numbers and strings, and lists and dicts of them"
    )


def _plain_equal(value: Any) -> Any:
    """Gives `value` itself if it has none."""
    if isinstance(value, numpy.ndarray) and not numpy.ma.is_masked(value):
        if value.dtype.kind in "biufc":
            return torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("=")))
        return value.tolist() if value.dtype.kind in "OSU" else value
    if isinstance(value, numpy.generic) and value.dtype.kind in "biufcSU":
        return value.item()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str | os.PathLike):  # torch.__version__ is a subclass of str
        return str.__str__(os.fspath(value))
    return _fields(value)


def _fields(value: Any) -> Any:
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _is_bare_tensor(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value)


def _loads(value: object) -> bool:
    if devices.has_started():  # `torch.save` would wait for the GPU with the GIL held
        devices.current_stream().synchronize()
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        return False
    return True


def dtensors(content: Any) -> dict[containers.Path, Any]:
    return {
        path: leaf
        for path, leaf in containers.leaves(content).items()
        if containers.is_dtensor(leaf)
    }


@torch.no_grad()
def on_cpu(content: Any, keep: bool = True) -> Any:
    """`content` with whole tensors on the CPU. Each DTensor is a collective, kept or not."""
    copies: dict[object, torch.Tensor] = {}
    moved = {}
    for path, leaf in containers.leaves(content).items():
        if containers.is_dtensor(leaf):
            whole, local = leaf.full_tensor(), leaf.to_local()
        elif _is_bare_tensor(leaf) and not leaf.is_cpu:
            whole = local = leaf
        else:
            continue
        view: object = path
        if local.layout == torch.strided and local.numel():  # tied weights stay tied
            view = (local.device, local.data_ptr(), local.dtype, whole.shape, local.stride())
        if keep and view not in copies:
            copies[view] = whole.to("cpu", copy=True)
        moved[path] = copies.get(view)
        del whole  # before the next is gathered
    return containers.replaced(content, moved)


def restore(name: str, state: Mapping[str, Any], saved: dict[str, Any]) -> None:
    """Load `saved` into whatever has `load_state_dict()` in `state`, however deep."""
    found = [(target, _look_up(name, saved, path)) for path, target in targets(state).items()]
    for target, value in found:
        if isinstance(target, torch.nn.Module):
            value = _fitted(target, value)
        elif isinstance(target, torch.optim.Optimizer) and is_sharded(target):
            value = for_optimizer(value, target)
        target.load_state_dict(value)


def holders(value: Any, method: str, path: containers.Path = ()) -> dict[containers.Path, Any]:
    """The DTensors, and what has `method`, in all the containers that `plain` would enter."""
    if path and (is_stateful(value, method) or containers.is_dtensor(value)):
        return {path: value}
    value = _fields(value)
    if not isinstance(value, Mapping | list | tuple | deque):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {p: v for key, item in items for p, v in holders(item, method, (*path, key)).items()}


def targets(state: Mapping[str, Any]) -> dict[containers.Path, Any]:
    found = holders(state, "load_state_dict").items()
    return {path: value for path, value in found if not containers.is_dtensor(value)}


def _look_up(name: str, saved: Any, path: containers.Path) -> Any:
    for key in path:
        keys = range(len(saved)) if isinstance(saved, list | tuple) else saved
        if not isinstance(keys, dict | range) or plain(key, name) not in keys:
            has = list(keys)[:20] if isinstance(keys, dict | range) else type(saved).__name__
            raise ValueError(f"it lacks {containers.label(name, path)}; there it has {has}")
        saved = saved[plain(key, name)]
    return saved


def _unwrapped(model: torch.nn.Module, key: str) -> str:
    """`key` without the steps that DDP and `torch.compile` add. A real `module` child stays."""
    kept, owner = [], model
    for step in key.split("."):
        if not (step == "module" and isinstance(owner, DistributedDataParallel | DataParallel)):
            kept.append(step)
        owner = getattr(owner, step, None)  # type: ignore[assignment]
    return pytorch.without_compile_steps(".".join(kept))


def _fitted(model: torch.nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Saved weights as `model` names and shards them, however either was wrapped."""
    current = model.state_dict()
    layers = (name for name, _ in model.named_modules(remove_duplicate=False))
    names = {_unwrapped(model, name): name for name in (*layers, *current)}
    weights = pytorch.renamed(weights, pytorch.without_compile_steps)
    if not all(key in names for key in weights):
        weights = pytorch.renamed(weights, lambda key: re.sub(r"^module(\.|$)", "", key))
    weights = pytorch.renamed(weights, lambda key: names.get(key, key))
    fill_model(weights, current)
    return weights


def is_fsdp1(model: torch.nn.Module) -> bool:
    return any(
        is_distributed_kind(part, "fsdp", "FullyShardedDataParallel") for part in model.modules()
    )


def is_sharded(value: object) -> bool:
    """Without calling `state_dict()`, which some objects allow on one rank only."""
    if isinstance(value, torch.nn.Module):
        # After a forward pass, FSDP2's parameters may be whole for the moment.
        fsdp2 = any(is_distributed_kind(part, "fsdp", "FSDPModule") for part in value.modules())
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
