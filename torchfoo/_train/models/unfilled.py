"""This module gives memory to meta tensors, and blocks forward passes until they are filled."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torchfoo._system.devices import CPU
from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dtensor
from torchfoo._train.current_rank import current_device


def allocate(tensor: Any, on_cpu: bool = False) -> None:
    """Give a meta tensor memory in place, so that ties hold and optimizers still have it."""
    device = current_device()
    if on_cpu or (is_dtensor(tensor) and tensor.device_mesh.device_type == "cpu"):
        device = CPU
    data = torch.empty_like(tensor.detach(), device=device)
    if is_dtensor(tensor):
        real = data.requires_grad_(tensor.requires_grad)
        vars(real).update(vars(tensor))  # which say whether it is a parameter
        torch.utils.swap_tensors(tensor, real)
    else:
        give_data(tensor, data)


def give_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Do what `tensor.data = data` does, which torch refuses for a tensor on the meta device."""
    real = pytorch.new_leaf(type(tensor), data, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def check_before_use(module: torch.nn.Module) -> None:
    """Make the module's forward pass raise until its tensors on the meta device are filled."""
    names = [name for name, tensor in _tensors(module) if tensor.is_meta]
    if names and "to_empty" not in vars(module):
        _Check(module, names)


def _tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".removeprefix("."), value


class _Check:
    """This hooks itself into a module, until a forward pass finds every tensor filled."""

    def __init__(self, module: torch.nn.Module, names: list[str]) -> None:
        pytorch.hide_from_dynamo(_Check._before_forward)
        self._names = set(names)
        self._hook = module.register_forward_pre_hook(self._before_forward, prepend=True)
        vars(module)["to_empty"] = functools.partial(self._to_empty, module)

    def _watched(self, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in _tensors(module):
            if name in self._names:
                local = tensor.detach()
                yield name, local.to_local() if is_dtensor(local) else local  # type: ignore[attr-defined]

    def _to_empty(self, module: torch.nn.Module, **options: Any) -> torch.nn.Module:
        """Call torch's `to_empty`, and mark the watched tensors as unfilled.

        torch leaves garbage in them, which nothing could tell from values.
        """
        type(module).to_empty(module, **options)
        if options.get("recurse", True):
            self._names.update(name for name, _ in module.named_buffers(remove_duplicate=False))
            for _, tensor in self._watched(module):
                if tensor.dtype != torch.bool:
                    tensor.fill_(_sentinel(tensor.dtype))
        return module

    def _before_forward(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in args):
            return  # a dry run, as for shapes
        names = [name for name, tensor in self._watched(module) if _is_unfilled(tensor)]
        if names:
            more = f", and {len(names) - 5} more" if len(names) > 5 else ""
            raise RuntimeError(
                f"nothing has filled these tensors of the {type(module).__name__}, which was built "
                f"on the meta device: {', '.join(names[:5])}{more}. load_checkpoint fills only "
                "what state_dict() has, and nothing if there is no file. Fill the rest yourself, "
                "or have rank 0 build the module on the CPU"
            )
        self._hook.remove()
        del vars(module)["to_empty"]


def _sentinel(dtype: torch.dtype) -> float:
    """Return the value that marks a tensor of this dtype as unfilled."""
    return torch.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def _is_unfilled(tensor: torch.Tensor) -> bool:
    if tensor.is_meta:
        return True
    if not tensor.numel() or tensor.dtype == torch.bool:
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().all())
    return bool((tensor == _sentinel(tensor.dtype)).all())
