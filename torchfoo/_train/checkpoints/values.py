"""This module turns live objects into the plain values that a checkpoint stores."""

import argparse
import copy
import dataclasses
import enum
import io
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train import containers
from torchfoo._train.containers import is_distributed_instance, is_dtensor
from torchfoo._train.models import optimizers, sharded


def has_method(value: object, method: str) -> bool:
    """Return whether `value` is an instance that has this method."""
    return callable(getattr(value, method, None)) and not isinstance(value, type)


def plain(value: Any, label: str) -> Any:
    """Return `value` in a form that `weights_only=True` can load, or raise a `TypeError`.

    Tensors stay as they are. `label` names the value in errors.
    """
    if type(value) in (str, float, bool, type(None)) or (type(value) is int and abs(value) < 2**63):
        return value
    if isinstance(value, torch.Tensor) and value.is_meta:
        raise ValueError(f"{label} is on the meta device, so it has no values to save")
    if is_dtensor(value) or _is_bare_tensor(value):
        return value
    if isinstance(value, torch.nn.Module):
        if _is_fsdp1(value):
            raise TypeError(
                f"{label} is sharded by FSDP1; use make_fsdp, or torch.distributed.checkpoint"
            )
        weights = pytorch.renamed(value.state_dict(), lambda key: without_wrappers(value, key))
        return plain(weights, label)
    if has_method(value, "state_dict"):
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
    equivalent = _plain_equivalent(value)
    if type(equivalent) is not type(value):
        return plain(equivalent, label)
    if _loads(value):
        return value
    raise TypeError(
        f"{label} can't go in a checkpoint: loading this {type(value).__name__} would run "
        "pickled code. Store tensors, numbers and strings, and lists and dicts of them"
    )


def _plain_equivalent(value: Any) -> Any:
    """Return a plain equivalent of `value`, or `value` itself if it has none."""
    if isinstance(value, numpy.ndarray) and not numpy.ma.is_masked(value):
        if value.dtype.kind in "biufc":
            return torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("=")))
        if value.dtype.kind in "OSU":
            return value.tolist()
        return value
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
        buffer = io.BytesIO()
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except Exception:
        return False
    return True


def dtensors(content: Any) -> dict[containers.Path, Any]:
    """Return the DTensors in `content`, by path."""
    return {path: leaf for path, leaf in containers.leaves(content).items() if is_dtensor(leaf)}


def unsharded(name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `plain(state)` for a rank that saves alone, or raise if any of it is sharded."""
    content = plain(dict(state), name)
    for path in dtensors(content):
        raise TypeError(
            f"{containers.label(name, path)} is sharded, but the other ranks don't know to gather "
            "it. Put its model, its optimizer or its state_dict() in state"
        )
    return content


def find(
    container: Any, is_wanted: Callable[[Any], bool], path: containers.Path = ()
) -> dict[containers.Path, Any]:
    """Return the wanted values by path, from all the containers that `plain` would enter."""
    container = _fields(container)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(container, Mapping):
        items = container.items()
    elif isinstance(container, list | tuple | deque):
        items = enumerate(container)
    found = {}
    for key, item in items:
        if is_wanted(item):
            found[(*path, key)] = item
        elif not has_method(item, "state_dict"):
            found.update(find(item, is_wanted, (*path, key)))
    return found


def has_shards(state: Mapping[str, Any]) -> bool:
    """Return whether anything in `state` is sharded.

    This doesn't call `state_dict()`, which some objects allow on one rank only.
    """
    return bool(find(state, _is_sharded))


def _is_sharded(value: object) -> bool:
    if isinstance(value, torch.nn.Module):
        # After a forward pass, FSDP2's parameters may be whole for the moment.
        if any(map(sharded.is_fsdp, value.modules())):
            return True
        return any(map(is_dtensor, (*value.parameters(), *value.buffers())))
    if isinstance(value, torch.optim.Optimizer):
        return any(map(is_dtensor, optimizers.parameters_in(value.param_groups)))
    return is_dtensor(value)


def _is_fsdp1(module: torch.nn.Module) -> bool:
    return any(
        is_distributed_instance(part, "fsdp", "FullyShardedDataParallel")
        for part in module.modules()
    )


def without_wrappers(module: torch.nn.Module, key: str) -> str:
    """Return `key` without the parts that DDP and `torch.compile` add.

    A real child that is named `module` stays.
    """
    kept = []
    owner: Any = module
    for name in key.split("."):
        is_wrapper = isinstance(owner, DistributedDataParallel | DataParallel)
        if not (is_wrapper and name == "module"):
            kept.append(name)
        owner = getattr(owner, name, None)
    return pytorch.without_orig_mod(".".join(kept))
