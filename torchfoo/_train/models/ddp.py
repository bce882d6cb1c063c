"""Wrapping a model in DDP, and pausing its averaging of gradients."""

import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from torchfoo._system.process_group import is_distributed
from torchfoo._train import pieces
from torchfoo._train.collectives import transfer
from torchfoo._train.models import mistakes
from torchfoo._train.place import current_device

_paused = weakref.WeakSet[Any]()  # FSDP2 modules inside `no_sync`, which may be nested


def make_ddp(module: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
    """Move `module` to this rank's device and, in a group, wrap it in DDP with `ddp_options`.

    Every rank gets rank 0's weights. It warns if all train on the same batches, or if their
    weights come to differ.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"make_ddp takes a torch.nn.Module, not {module!r}")
    device = current_device()
    module.to(device)
    frozen = not any(parameter.requires_grad for parameter in module.parameters())  # DDP refuses
    if not is_distributed() or isinstance(module, DistributedDataParallel):
        return module
    if frozen:
        _take_rank_zeros_weights(module)
        return module
    if device.type != "cpu":
        ddp_options.setdefault("device_ids", [device])
    wrapper = DistributedDataParallel(module, **ddp_options)
    mistakes.look_for(wrapper)
    _report_backward_passes(module)
    return wrapper


def _take_rank_zeros_weights(module: torch.nn.Module) -> None:
    """As DDP gives them to a module that it wraps."""
    tensors = [each for each in (*module.parameters(), *module.buffers()) if _is_plain(each)]
    shapes = zlib.crc32(repr([(each.shape, each.dtype) for each in tensors]).encode())
    if len(set(transfer.gather_small(shapes, "make_ddp"))) > 1:
        raise ValueError("make_ddp: the ranks' modules differ in their tensors' shapes or dtypes")
    for tensor in tensors:
        values = tensor.detach().contiguous()
        transfer.broadcast_into([values.reshape(-1).view(torch.uint8)], src=0)
        if values.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(values)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel() > 0


def _report_backward_passes(module: torch.nn.Module) -> None:
    """Through the nodes that accumulate a few gradients, which live as long as DDP holds them.

    A hook on the output would also see `autograd.grad`, as for an adversarial example.
    """
    trained = [each for each in module.parameters() if each.requires_grad]
    for index in {0, len(trained) // 2, len(trained) - 1}:
        get_gradient_edge(trained[index]).node.register_hook(pieces.note_backward)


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
