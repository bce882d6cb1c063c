"""This module restores live objects, sharded ones too, from a checkpoint's plain values.

The saved tensors are mapped from a copy of the whole file, so nothing here may keep one.
"""

import copy
import enum
import numbers
import re
from collections import deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import numpy
import torch

from torchfoo._errors import warn
from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train import containers
from torchfoo._train.checkpoints import values
from torchfoo._train.containers import Path, is_dtensor
from torchfoo._train.models import optimizers, sharded, unfilled

_SCALAR = numbers.Number | numpy.generic | str | bytes | enum.Enum | None
_COLLECTIONS = (list, deque, tuple, set)


def restore(name: str, state: Mapping[str, Any], saved: dict[str, Any]) -> None:
    """Restore `state` in place from `saved`. `name` is what messages call `state`."""
    entries = {key: value for key, value in state.items() if _is_plain_entry(value)}
    objects = {key: value for key, value in state.items() if key not in entries}
    targets = values.find(objects, _is_target)
    found = {path: _look_up(name, saved, path) for path in targets}  # all, before any is changed

    # Modules go first: one on the meta device is filled, and then an optimizer's state follows it.
    for path in sorted(targets, key=lambda path: not isinstance(targets[path], torch.nn.Module)):
        _restore_object(targets[path], found[path], containers.label(name, path))
    for key, value in entries.items():
        label = containers.label(name, (key,))
        saved_key = values.plain(key, name)
        if saved_key in saved:
            _restore_entry(state, key, value, saved[saved_key], label)
        else:
            warn(f"the checkpoint lacks {label}, which keeps its value")


def _is_target(value: object) -> bool:
    is_array = isinstance(value, torch.Tensor | numpy.ndarray)
    return is_array or values.has_method(value, "load_state_dict")


def _is_plain_entry(value: object) -> bool:
    """Return whether a top-level entry is replaced whole, as a step count or a history is."""
    if values.has_method(value, "state_dict"):
        return False
    if isinstance(value, _COLLECTIONS):  # its length may have changed, unless it holds models
        return all(map(_is_data, values.find(value, _is_target).values()))
    return isinstance(value, _SCALAR)


def _is_data(target: object) -> bool:
    if isinstance(target, torch.Tensor):
        return not (target.is_leaf and target.requires_grad)
    return isinstance(target, numpy.ndarray)


def _look_up(name: str, saved: Any, path: Path) -> Any:
    for key in path:
        if isinstance(saved, list | tuple):
            keys: Any = range(len(saved))
        elif isinstance(saved, dict):
            keys = saved
        else:
            label = containers.label(name, path)
            raise ValueError(f"it lacks {label}; there it has {type(saved).__name__}")
        saved_key = values.plain(key, name)
        if saved_key not in keys:
            label = containers.label(name, path)
            raise ValueError(f"it lacks {label}; there it has {list(keys)[:20]}")
        saved = saved[saved_key]
    return saved


def _restore_entry(state: Mapping[str, Any], key: str, old: Any, saved: Any, label: str) -> None:
    if isinstance(old, list | deque | set):
        items = _restored_items(old, saved, label)
        old.clear()
        if isinstance(old, set):
            old.update(items)
        else:
            old.extend(items)
        return
    if isinstance(old, tuple) and isinstance(saved, tuple):
        make = getattr(old, "_make", tuple)  # a named tuple has it
        new = make(_restored_items(old, saved, label))
    elif isinstance(old, enum.Enum):
        new = type(old)(saved)
    else:
        new = copy.deepcopy(saved)
    if isinstance(state, MutableMapping):
        state[key] = new


def _restored_items(collection: Any, saved: Any, label: str) -> list[Any]:
    """Return the saved items, with the tensors and arrays of `collection` restored in place."""
    if not isinstance(saved, _COLLECTIONS):
        raise ValueError(
            f"{label} is a {type(collection).__name__}, but was a {type(saved).__name__}"
        )
    kept = {}
    seen = set()  # `[tensor] * 3` has one object for three values
    for path, target in values.find(collection, _is_target).items():
        if path[0] < len(saved) and id(target) not in seen:
            seen.add(id(target))
            _restore_object(target, _look_up(label, saved, path), containers.label(label, path))
            kept[path] = target
    return containers.replaced(copy.deepcopy(list(saved)), kept)


def _restore_object(target: Any, saved: Any, label: str) -> None:
    if isinstance(target, torch.Tensor):
        _restore_tensor(target, saved, label)
    elif isinstance(target, numpy.ndarray):
        _restore_array(target, saved, label)
    elif isinstance(target, torch.nn.Module):
        _restore_module(target, saved)
    elif isinstance(target, torch.optim.Optimizer):
        _restore_optimizer(target, saved)
        optimizers.follow_parameters(target)  # `make_ddp` may yet move the model
    else:
        target.load_state_dict(_on_its_devices(saved, target))


@torch.no_grad()
def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    """Load an optimizer, but keep its tensor settings: a CUDA graph may read `lr` from one."""
    settings = [{**group, "params": None} for group in optimizer.param_groups]
    optimizer.load_state_dict(_for_optimizer(saved, optimizer))
    for group, old in zip(optimizer.param_groups, settings, strict=True):
        loaded = containers.leaves({**group, "params": None})
        kept = {
            path: tensor.copy_(torch.as_tensor(loaded[path], dtype=tensor.dtype))
            for path, tensor in containers.leaves(old).items()
            if isinstance(tensor, torch.Tensor) and path in loaded
        }
        group.update(containers.replaced(group, kept))


def _on_its_devices(saved: Any, target: Any) -> Any:
    """Return `saved` with each tensor on the device of the one that `target` has in its place."""
    tensors = {p: t for p, t in containers.leaves(saved).items() if isinstance(t, torch.Tensor)}
    # A loader's `state_dict` may start its workers, and its state is never on a GPU.
    if not (tensors and devices.has_started()) or isinstance(target, torch.utils.data.DataLoader):
        return saved
    current = {}
    with suppress(Exception):  # some objects give their state only on one rank
        own = values.find({"": target.state_dict()}, lambda each: isinstance(each, torch.Tensor))
        current = {path[1:]: tensor.device for path, tensor in own.items() if not tensor.is_meta}
    moved = {path: each.to(current[path]) for path, each in tensors.items() if path in current}
    return containers.replaced(saved, moved)


@torch.no_grad()
def _restore_tensor(tensor: torch.Tensor, saved: Any, label: str) -> None:
    if isinstance(saved, numbers.Number):  # as a loss that began as a tensor, and became a float
        saved = torch.from_numpy(numpy.array(saved))
    if not isinstance(saved, torch.Tensor):
        raise ValueError(f"{label} is a tensor, but was a {type(saved).__name__}")
    if tensor.is_meta:
        unfilled.allocate(tensor)
    if tensor.shape == saved.shape and torch.can_cast(saved.dtype, tensor.dtype):
        sharded.fill(tensor, saved)
    elif isinstance(tensor, torch.nn.Parameter) or is_dtensor(tensor):
        raise ValueError(
            f"{label} is {tensor.dtype} of shape {tuple(tensor.shape)}, but was {saved.dtype} of "
            f"shape {tuple(saved.shape)}"
        )
    else:
        tensor.data = saved.to(tensor.device, copy=True)


def _restore_array(array: numpy.ndarray, saved: Any, label: str) -> None:
    if isinstance(saved, torch.Tensor):
        saved = saved.numpy(force=True)
    elif array.dtype == object and array.ndim == 1:  # whose items may be lists
        saved = numpy.fromiter(saved, object)
    saved = numpy.asarray(saved)
    is_number = array.dtype.kind in "biufc"
    fits = numpy.can_cast(saved.dtype, array.dtype, "same_kind" if is_number else "safe")
    if saved.shape != array.shape or not (fits or saved.size == 0):
        raise ValueError(
            f"{label} is an array of {array.dtype} and shape {array.shape}, but was one of "
            f"{saved.dtype} and shape {saved.shape}. Leave it out, and take it from the loaded dict"
        )
    is_constant = not array.flags.writeable and numpy.array_equal(array, saved)
    if not is_constant:
        array[...] = saved


def _restore_module(module: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    current = module.state_dict(keep_vars=True)
    weights = _renamed_for_module(module, current, saved)
    offloaded = pytorch.offloaded_parameters(module)
    for key, tensor in current.items():
        full = weights.get(key)
        if not (isinstance(tensor, torch.Tensor) and isinstance(full, torch.Tensor)):
            continue
        if torch.nn.parameter.is_lazy(tensor) or tensor.shape != full.shape:
            continue  # `load_state_dict` deals with these
        if tensor.is_meta:
            unfilled.allocate(tensor, on_cpu=id(tensor) in offloaded)
        if is_dtensor(tensor):
            sharded.fill(tensor, full)
            weights[key] = tensor.detach()  # so that no second copy of each shard is made
    module.load_state_dict(weights)
    unfilled.check_before_use(module)  # no checkpoint holds a buffer that isn't persistent


def _renamed_for_module(
    module: torch.nn.Module, current: Mapping[str, Any], weights: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the saved weights under the names that `module` has, however either was wrapped."""
    layers = (name for name, _ in module.named_modules(remove_duplicate=False))
    names = {values.without_wrappers(module, name): name for name in (*layers, *current)}
    weights = pytorch.renamed(weights, pytorch.without_orig_mod)
    if not all(key in names for key in weights):  # as in a file that `torch.save` made of DDP's
        weights = pytorch.renamed(weights, lambda key: re.sub(r"^module(\.|$)", "", key))
    return pytorch.renamed(weights, lambda key: names.get(key, key))


def _for_optimizer(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return `saved` with copies of its tensors, since `load_state_dict` doesn't copy them."""
    state = dict(saved.get("state", {}))
    indices = optimizers.parameters_in(saved.get("param_groups", []))
    parameters = optimizers.parameters_in(optimizer.param_groups)
    # `load_state_dict` reports lists of different lengths.
    for index, parameter in zip(indices, parameters, strict=False):
        if index in state:
            state[index] = optimizers.state_for(parameter, state[index])
    return {**saved, "state": state} if state else saved
