"""FSDP2's mixed precision for a world of one, which has no group and shards nothing.

As under FSDP2, a forward pass sees parameters in the policy's dtype, and the optimizer sees them in
their own.
"""

import functools
import weakref
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchfoo._system.private import pytorch

_by_root = weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]()
_outermost_call = ContextVar["CallsCasts | None"]("outermost_call", default=None)


class CallsCasts:
    """Collects the hooks that are added inside its `with`, for one call.

    A model that comes back from several ranks has no policy, so one rank's loses it too.
    """

    def __init__(self) -> None:
        self.hooks: list[RemovableHandle] = []

    def __enter__(self) -> None:
        self._token = _outermost_call.set(_outermost_call.get() or self)

    def __exit__(self, *_: object) -> None:
        _outermost_call.reset(self._token)

    def remove(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


def apply(root: nn.Module, blocks: list[nn.Module], policy: Any) -> None:
    """`policy` is a `MixedPrecisionPolicy` or `None`. It replaces any that `root` had."""
    for hook in _by_root.pop(root, []):
        hook.remove()
    if policy is None:
        return
    hooks = []
    for unit in (*blocks, root):
        if policy.param_dtype and policy.cast_forward_inputs:
            cast = functools.partial(_cast_inputs, policy.param_dtype)
            hooks.append(unit.register_forward_pre_hook(cast, prepend=True, with_kwargs=True))
        if policy.output_dtype:
            cast = functools.partial(_cast_output, policy.output_dtype)
            hooks.append(unit.register_forward_hook(cast))
    if policy.param_dtype:
        casts = _ParameterCasts(policy.param_dtype)
        for part in root.modules():  # activation checkpointing may call any of them by itself
            hooks.append(part.register_forward_pre_hook(casts.enter, prepend=True))
            hooks.append(part.register_forward_hook(casts.leave, always_call=True))
    _by_root[root] = hooks
    call = _outermost_call.get()
    if call:
        call.hooks += hooks


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.to(dtype)
    return tensor


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return pytorch.map_tensors(functools.partial(_cast, dtype), (args, kwargs))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return pytorch.map_tensors(functools.partial(_cast, dtype), output)


class _ParameterCasts:
    """While the outermost module runs, copies stand for its parameters, and pass gradients back."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._outermost: nn.Module | None = None
        self._replaced: list[tuple[dict[str, Any], str, nn.Parameter]] = []

    def enter(self, module: nn.Module, args: object) -> None:
        if self._outermost is not None:
            return
        self._outermost = module
        copies = {id(each): _cast(self._dtype, each) for each in module.parameters()}
        for part in module.modules():
            table = pytorch.own_parameters(part)
            for name, parameter in table.items():
                if parameter is not None:
                    self._replaced.append((table, name, parameter))
                    table[name] = copies[id(parameter)]

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if module is not self._outermost:
            return
        self._outermost = None
        while self._replaced:
            table, name, parameter = self._replaced.pop()
            table[name] = parameter
