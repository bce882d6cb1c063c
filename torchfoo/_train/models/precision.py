"""This module imitates FSDP2's mixed precision in a world of one, which shards nothing.

As under FSDP2, a forward pass sees parameters in the policy's dtype, and the optimizer sees them in
their own.
"""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from torchfoo._system.private import pytorch

_HOOKS = "_torchfoo_casts"  # the attribute of a root that lists them
_outermost_call = ContextVar["PrecisionScope | None"]("outermost_call", default=None)


class PrecisionScope:
    """This collects the modules that get a policy inside its `with` block, for one call.

    A model that comes back from several ranks has no policy, so one rank's loses it too.
    """

    def __init__(self) -> None:
        self.roots: list[nn.Module] = []

    def __enter__(self) -> None:
        self._token = _outermost_call.set(_outermost_call.get() or self)

    def __exit__(self, *_: object) -> None:
        _outermost_call.reset(self._token)

    def remove(self) -> None:
        """Remove the policy from every collected module."""
        while self.roots:
            _remove(self.roots.pop())


def apply(root: nn.Module, blocks: list[nn.Module], policy: Any) -> None:
    """Give `root` a `MixedPrecisionPolicy` in place of any that it had. `None` only removes it."""
    _remove(root)
    if policy is None:
        return
    hooks: list[Any] = []
    for unit in (*blocks, root):
        if policy.param_dtype and policy.cast_forward_inputs:
            cast = functools.partial(_cast_inputs, policy.param_dtype)
            hooks.append(unit.register_forward_pre_hook(cast, prepend=True, with_kwargs=True))
        if policy.output_dtype:
            cast = functools.partial(_cast_output, policy.output_dtype)
            hooks.append(unit.register_forward_hook(cast))
    if policy.param_dtype:
        for part in root.modules():  # activation checkpointing may call any of them by itself
            hooks.append(_ForwardWithCasts(part, policy.param_dtype))
    vars(root)[_HOOKS] = hooks
    call = _outermost_call.get()
    if call:
        call.roots.append(root)


def _remove(root: nn.Module) -> None:
    for hook in vars(root).pop(_HOOKS, []):
        hook.remove()


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return pytorch.map_tensors(functools.partial(_cast, dtype), (args, kwargs))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return pytorch.map_tensors(functools.partial(_cast, dtype), output)


class _ForwardWithCasts:
    """This replaces a module's `forward`. Hooks won't do, since none runs after Ctrl-C."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        self._dtype = dtype
        self._is_own_attribute = "forward" in vars(module)
        self.__wrapped__ = module.forward  # for libraries that read its signature
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` with cast copies of the parameters, which pass their gradients back."""
        first = next(self._module.parameters(), None)
        if not isinstance(first, nn.Parameter):  # it has none, or a module around it has cast them
            return self.__wrapped__(*args, **kwargs)
        copies = {id(each): _cast(self._dtype, each) for each in self._module.parameters()}
        tables = [pytorch.own_parameters(part) for part in self._module.modules()]
        originals = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({name: copies.get(id(each)) for name, each in table.items()})
            return self.__wrapped__(*args, **kwargs)
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.update(original)

    def remove(self) -> None:
        """Restore the module's `forward`, unless something else has replaced it since."""
        if vars(self._module).get("forward") is not self:
            return
        del vars(self._module)["forward"]
        if self._is_own_attribute:
            vars(self._module)["forward"] = self.__wrapped__
