"""How torch's objects are pickled whole. torch's own pickling is for files, and drops much."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from torchfoo._packing.contents import set_attributes
from torchfoo._packing.reducers import Packing, Purpose, Rule, refuse
from torchfoo._private import torch_tensors
from torchfoo._world.optimizers import follow_parameters


def _reduce_tensor(tensor: torch.Tensor, packing: Packing) -> Any:
    kind = type(tensor)
    extras = packing.sendable(torch_tensors.hooks(tensor))
    if tensor.requires_grad:
        packing.tensors.append(tensor)
        if packing.purpose is not Purpose.ANSWER and tensor.is_leaf and tensor.grad is not None:
            extras["grad"] = tensor.grad
    plain = kind is torch.Tensor or kind.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__
    if not plain or (kind in (torch.Tensor, torch.nn.Parameter) and not extras):
        return NotImplemented
    args = kind, tensor.data, tensor.requires_grad
    return torch_tensors.new_leaf, args, {**vars(tensor), **extras}, None, None, set_attributes


def _reduce_model(model: torch.nn.Module, packing: Packing) -> Any:
    if isinstance(model, DistributedDataParallel):
        return _same, (model.module,)
    reduced: Any = NotImplemented
    # A parametrized model has a class of its own, which refuses to be pickled.
    if type(model).__name__.startswith("Parametrized") and parametrize.is_parametrized(model):
        kind: Any = parametrize.type_before_parametrizations(model)
        names = list(model.parametrizations)  # type: ignore[arg-type]
        reduced = torch_tensors.new_parametrized, (kind, names), kind.__getstate__(model)
    parameters = list(model.parameters(recurse=False))
    packing.in_models.update(map(id, parameters))
    for value in vars(model).values():  # weight_norm and RNNs keep tensors that they work out
        packing.in_models.update(map(id, value if type(value) is list else [value]))
    # A mapped storage can't be resized, which observers and sharding do to these.
    for tensor in (*(p for p in parameters if p.requires_grad), *model.buffers(recurse=False)):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            packing.resizable.add(torch_tensors.storage_identity(tensor.untyped_storage()))
    return reduced


def _same(obj: Any) -> Any:
    return obj


def _reduce_optimizer(optimizer: torch.optim.Optimizer, packing: Packing) -> Any:
    kind = type(optimizer)
    packing.optimizers.append(optimizer)
    own_way = ("__getstate__", "__reduce__", "__reduce_ex__")
    if any(getattr(kind, name) is not getattr(torch.optim.Optimizer, name) for name in own_way):
        return NotImplemented
    state = optimizer.__getstate__()
    extras = packing.sendable({k: v for k, v in vars(optimizer).items() if k not in state})
    args = kind, torch_tensors.hooked_classes(kind)
    return torch_tensors.new_optimizer, args, {**state, **extras}, None, None, _fill_optimizer


def _fill_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    optimizer.__setstate__(state)
    follow_parameters(optimizer)


def refuse_sharded(obj: object, packing: Packing) -> Any:
    refuse(
        f"a {type(obj).__name__} holds only this rank's shard. Gather it on every rank first, with "
        "tensor.full_tensor() or torch.distributed.checkpoint.state_dict.get_model_state_dict("
        "model, options=StateDictOptions(full_state_dict=True))"
    )


RULES: dict[type | str, Rule] = {
    torch.Tensor: _reduce_tensor,
    torch.nn.Module: _reduce_model,
    torch.optim.Optimizer: _reduce_optimizer,
}
