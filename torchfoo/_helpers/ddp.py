"""Wrapping a model in DDP, and pausing its averaging of gradients."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfoo._group.process_group import is_distributed
from torchfoo._helpers import mistakes
from torchfoo._helpers.helpers import current_device

_paused = weakref.WeakSet[Any]()  # FSDP2 modules inside `no_sync`, which may be nested


def make_ddp(module: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
    """Move `module` to this rank's device and, in a group, wrap it in DDP with `ddp_options`.

    In its first steps it warns if all ranks train on the same batches, or their weights differ.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"make_ddp takes a torch.nn.Module, not {module!r}")
    device = current_device()
    module.to(device)
    frozen = not any(parameter.requires_grad for parameter in module.parameters())  # DDP refuses
    if not is_distributed() or frozen or isinstance(module, DistributedDataParallel):
        return module
    if device.type != "cpu":
        ddp_options.setdefault("device_ids", [device])
    wrapper = DistributedDataParallel(module, **ddp_options)
    mistakes.look_for(wrapper)
    return wrapper


@contextmanager
def no_sync(module: torch.nn.Module, enabled: bool = True) -> Iterator[None]:
    """If `enabled`, gradients add up in each rank until a backward pass outside this block.

    `module` is what `make_ddp` or `fully_shard` gave, compiled or not. A plain one is left alone.
    The forward pass must be inside the block too.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"no_sync takes a torch.nn.Module, not {module!r}")
    with ExitStack() as undo:
        parts: Any = module.modules() if enabled else ()
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                undo.enter_context(part.no_sync())
            elif hasattr(type(part), "set_requires_gradient_sync") and part not in _paused:
                _paused.add(part)
                undo.callback(_paused.discard, part)
                undo.callback(part.set_requires_gradient_sync, True)
                part.set_requires_gradient_sync(False)
        yield
