"""This module defines `make_ddp` and `no_sync`, which start and pause gradient averaging."""

import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from torchfoo._system.private import pytorch, torch_apis
from torchfoo._system.process_group import is_distributed
from torchfoo._train import training_state
from torchfoo._train.collectives import transfer
from torchfoo._train.containers import is_dense, is_wrapper_subclass
from torchfoo._train.current_rank import current_device

M = TypeVar("M", bound=nn.Module)

_paused = weakref.WeakSet[Any]()  # FSDP2 modules inside `no_sync`, which may be nested


@overload
def make_ddp(module: M) -> M: ...
@overload
def make_ddp(module: nn.Module, **ddp_options: Any) -> nn.Module: ...
def make_ddp(module: nn.Module, **ddp_options: Any) -> nn.Module:
    """Move a model to this rank's device, and average its gradients over all ranks.

    Use it in place of `module.to(device)`. Every rank gets rank 0's weights. From then until the
    call ends, each parameter's `.grad` is the mean over all ranks when `backward()` returns,
    however the loss was computed. This is a collective, and so are those backward passes and the
    steps of the model's optimizer. Forward passes aren't.

    Args:
        module: The model. Parameters may be frozen, unfrozen, added or replaced later.
        **ddp_options: Options of torch's `DistributedDataParallel`. With any of these, a group's
            ranks get that wrapper, and have to follow its rules.

    Returns:
        `module` itself, unless `ddp_options` ask for torch's wrapper.

    Raises:
        TypeError: If `module` isn't a `torch.nn.Module`.
        ValueError: If the ranks' modules differ in the shapes or dtypes of their tensors.

    Example:
        >>> @tfoo.parallelize(2)
        ... def gradient():
        ...     model = tfoo.make_ddp(torch.nn.Linear(1, 1))
        ...     x = torch.tensor([2.0 * tfoo.get_rank()], device=tfoo.current_device())
        ...     model(x).backward()
        ...     return model.weight.grad.item()
        >>> gradient()  # the mean of 0 and 2
        1.0
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"make_ddp takes a torch.nn.Module, not {module!r}")
    module.to(current_device())
    is_alone = not is_distributed() or training_state.current().is_in_map
    if is_alone or isinstance(module, DistributedDataParallel):
        return module
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    if (ddp_options or pytorch.has_ddp_settings(module)) and is_trained:  # torch refuses others
        return _wrap(module, ddp_options)
    if dist.get_world_size() > 1:
        torch_apis.require("make_ddp")
        _take_rank_zeros_weights(module)
        training_state.current().add_model(module)
    return module


def _wrap(module: nn.Module, options: dict[str, Any]) -> DistributedDataParallel:
    device = current_device()
    if device.type != "cpu":
        options.setdefault("device_ids", [device])
    training_state.current().stop_averaging(module)
    wrapper = DistributedDataParallel(module, **options)
    # The loader needs to know of backward passes. These nodes live as long as the wrapper does.
    # A hook on the output would also see `autograd.grad`, as for an adversarial example.
    trained = [each for each in module.parameters() if each.requires_grad]
    for index in {0, len(trained) // 2, len(trained) - 1}:
        get_gradient_edge(trained[index]).node.register_hook(training_state.note_backward)
    return wrapper


def _take_rank_zeros_weights(module: nn.Module) -> None:
    tensors = [each for each in (*module.parameters(), *module.buffers()) if _is_plain(each)]
    shapes = zlib.crc32(repr([(each.shape, each.dtype) for each in tensors]).encode())
    if len(set(transfer.gather_small(shapes, "make_ddp"))) > 1:
        raise ValueError("make_ddp: the ranks' modules differ in their tensors' shapes or dtypes")
    # Writing through `.data` keeps a graph valid that has been built before a second `make_ddp`.
    values = [each.data.contiguous() for each in tensors]
    transfer.broadcast_into([each.view(-1).view(torch.uint8) for each in values], src=0)
    for tensor, copy in zip(tensors, values, strict=True):
        if copy.data_ptr() != tensor.data_ptr():
            tensor.data.copy_(copy)


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not is_wrapper_subclass(tensor) and tensor.numel() > 0


def ids_of(modules: Iterable[nn.Module]) -> set[int]:
    """Return the ids of these modules and of their own parameters."""
    ids = set()
    for module in modules:
        ids.add(id(module))
        ids.update(map(id, pytorch.own_parameters(module).values()))
    return ids


@contextmanager
def no_sync(module: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Pause the averaging of a model's gradients, for the length of a `with` block.

    Gradients add up in each rank, and the next backward pass outside the block averages their sum.
    In the block this model involves no other rank, so it also serves for a backward pass or an
    optimizer step that only some ranks make.

    Args:
        module: What `make_ddp` or `make_fsdp` gave, compiled or not. Any other module is left
            alone. With torch's DDP wrapper or FSDP, the forward pass must be in the block too.
        enabled: If this is false, the block runs as usual.

    Raises:
        TypeError: If `module` isn't a `torch.nn.Module`.

    Example:
        >>> model = tfoo.make_ddp(torch.nn.Linear(1, 1))
        >>> for index, x in enumerate(torch.ones(4, 1, device=tfoo.current_device())):
        ...     with tfoo.no_sync(model, enabled=index < 3):
        ...         model(x).backward()
        >>> model.weight.grad.item()
        4.0
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"no_sync takes a torch.nn.Module, not {module!r}")
    parts: list[Any] = list(module.modules()) if enabled else []
    averager = training_state.current().averager
    with ExitStack() as undo:
        if averager and parts:
            undo.enter_context(averager.no_sync(ids_of(parts)))
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                undo.enter_context(part.no_sync())
            elif hasattr(type(part), "set_requires_gradient_sync") and part not in _paused:
                _paused.add(part)
                undo.callback(_paused.discard, part)
                undo.callback(part.set_requires_gradient_sync, True)
                part.set_requires_gradient_sync(False)
        yield
