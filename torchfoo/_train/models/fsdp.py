"""This module shards a model with FSDP2, a block at a time, from rank 0's weights."""

import inspect
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from torchfoo._system import devices
from torchfoo._system.private import pytorch, torch_apis
from torchfoo._system.process_group import is_distributed
from torchfoo._train import training_state
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.basic import broadcast
from torchfoo._train.containers import is_dtensor
from torchfoo._train.current_rank import current_device
from torchfoo._train.models import blocks as choosing
from torchfoo._train.models import optimizers, precision, sharded, unfilled
from torchfoo._train.models.unused import UnusedWeights

M = TypeVar("M", bound=nn.Module)
Block = type[nn.Module] | nn.Module

_replaced = weakref.WeakValueDictionary[int, nn.Parameter]()  # the parameters that are now sharded


def make_fsdp(module: M, blocks: Block | Iterable[Block] | None = None, **fsdp_options: Any) -> M:
    """Shard a model over the ranks with FSDP2, starting from rank 0's weights.

    This is a collective. A world of one shards nothing, and gets the same results.

    Args:
        module: The model. The other ranks may have it on the meta device. If rank 0 has too,
            `load_checkpoint` fills it.
        blocks: The parts that are gathered one at a time: a class, or a list of classes or modules.
            By default, the members of the outermost `ModuleList`s or `Sequential`s.
        **fsdp_options: Options of torch's `fully_shard`, such as `mp_policy`.

    Returns:
        `module` itself.

    Raises:
        TypeError: If `module` isn't a `torch.nn.Module`, or an option is unknown.
        ValueError: If the ranks' modules differ, `blocks` names something that the module lacks, or
            a parameter can't be sharded, as a scalar or a lazy one can't.

    Example:
        >>> @tfoo.parallelize(2)
        ... def local_shape():
        ...     model = tfoo.make_fsdp(torch.nn.Linear(3, 4))
        ...     return tuple(model.weight.to_local().shape)
        >>> local_shape()  # each rank has two of the four rows
        (2, 3)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"make_fsdp takes a torch.nn.Module, not {module!r}")
    if sharded.is_fsdp(module):
        return module
    torch_apis.require("make_fsdp")
    _check_options(fsdp_options)
    _check_parameters(module, fsdp_options.get("ignored_params") or set())
    _check_embeddings(module)
    if is_distributed() and not training_state.current().is_in_map:
        _shard(module, blocks, fsdp_options)
    else:
        chosen = choosing.choose(module, blocks)
        _move_to_device(module)
        precision.apply(module, chosen, fsdp_options.get("mp_policy"))
    unfilled.check_before_use(module)
    return module


def _check_options(options: dict[str, Any]) -> None:
    if not options:
        return  # a world of one then needn't import FSDP2
    from torch.distributed.fsdp import fully_shard

    known = list(inspect.signature(fully_shard).parameters)[1:]
    for name in options.keys() - known:
        raise TypeError(f"make_fsdp has no option {name!r}; fully_shard's are {', '.join(known)}")


def _check_parameters(module: nn.Module, ignored: set[nn.Parameter]) -> None:
    """Raise if FSDP2 can't shard one of the module's parameters.

    This also runs in a world of one, so that a program doesn't fail only once it gets more GPUs.
    """
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run the module once before make_fsdp")
        if parameter.ndim == 0 and parameter not in ignored:
            raise ValueError(f"FSDP2 can't shard {name}, which is a scalar. Give it the shape (1,)")
        if any(pytorch.hooks(parameter).values()) and not is_dtensor(parameter):
            raise ValueError(
                f"{name} has a hook, which sharding would drop. After make_fsdp, use "
                "register_post_accumulate_grad_hook"
            )
        if id(parameter) in _replaced:
            raise ValueError(
                f"{name} is tied to a weight of a module that is sharded already. Put both modules "
                "in one, and pass that to make_fsdp"
            )


def _check_embeddings(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
            raise ValueError(
                f"{name or 'the module'} has a max_norm, so it changes its weight in the forward "
                "pass. FSDP2 would lose that with the gathered copy. Leave max_norm out, and "
                "limit the norms after optimizer.step()"
            )


def _move_to_device(module: nn.Module) -> None:
    """Move the module to this rank's device, except for its tensors on the meta device.

    `Module.to` refuses a module that has any tensor on the meta device.
    """
    device = current_device()
    if not any(each.is_meta for each in (*module.parameters(), *module.buffers())):
        module.to(device)
        return
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.to(device)


class _Description(NamedTuple):
    """This describes one of rank 0's parameters or buffers."""

    names: list[str]  # several, if it is tied
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool
    requires_grad: bool
    is_meta: bool


def _shard(root: nn.Module, blocks: Any, options: dict[str, Any]) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    training_state.current().stop_averaging(root)
    precision.apply(root, [], None)
    descriptions = broadcast(_describe(root))
    _require_same_tensors(root, descriptions)
    if options.get("mesh") is None:  # torch's default is of GPUs, even if the ranks are on CPUs
        options["mesh"] = DeviceMesh.from_group(dist.group.WORLD, current_device().type)  # type: ignore[arg-type]
    if options.get("reshard_after_forward") is None:
        # torch leaves the root's weights whole after a forward pass. If no backward pass follows,
        # `parameters()` then gives copies, and an optimizer or an EMA would go on with those.
        options["reshard_after_forward"] = True
    ignored = set(map(id, options.get("ignored_params") or ()))
    holders = optimizers.all_optimizers()  # which would go on with the unsharded parameters
    for description in descriptions:
        _tie(root, description.names)
    owners = {each.names[0]: _owner(root, each.names[0]) for each in descriptions}

    unused = UnusedWeights()
    for unit in (*choosing.choose(root, blocks), root):
        if sharded.is_fsdp(unit):  # the user has sharded it already
            continue
        members = set(map(id, unit.modules()))
        own = [each for each in descriptions if id(owners[each.names[0]]) in members]
        taken = set(map(id, own))
        descriptions = [each for each in descriptions if id(each) not in taken]
        old = [_get(root, each.names[0]) for each in own]
        for description, tensor in zip(own, old, strict=True):
            full = _take_rank_zeros(tensor, description)
            _set(root, description.names, full)
            if id(tensor) in ignored:
                options["ignored_params"] = {*options["ignored_params"], full}
            del full
        unit.register_forward_hook(_copy_views)  # ahead of FSDP2's own hook
        fully_shard(unit, **options)
        _sum_over_gloo(unit, options["mesh"])
        unused.follow(unit)
        new = {id(t): _get(root, each.names[0]) for t, each in zip(old, own, strict=True)}
        for tensor in old:
            if isinstance(tensor, nn.Parameter):
                _replaced[id(tensor)] = tensor
                _copy_attributes(tensor, new[id(tensor)])
        for optimizer in holders:
            optimizers.replace_parameters(optimizer, new)
    _report_backward_passes(root)
    training_state.current().install_hooks()  # which refuse the optimizers that need whole weights


def _describe(root: nn.Module) -> list[_Description]:
    by_id: dict[int, _Description] = {}
    for name, tensor in _plain_tensors(root).items():
        is_parameter = isinstance(tensor, nn.Parameter)
        new = _Description(
            [], tensor.shape, tensor.dtype, is_parameter, tensor.requires_grad, tensor.is_meta
        )
        by_id.setdefault(id(tensor), new).names.append(name)
    return list(by_id.values())


def _plain_tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    """Return the ordinary dense parameters and buffers, by name.

    Others, such as those that tensor parallelism has split, go to FSDP2 as they are.
    """
    parameters = root.named_parameters(remove_duplicate=False)
    buffers = root.named_buffers(remove_duplicate=False)
    return {
        name: tensor
        for name, tensor in (*parameters, *buffers)
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    }


def _require_same_tensors(root: nn.Module, descriptions: list[_Description]) -> None:
    expected = {name: tuple(each.shape) for each in descriptions for name in each.names}
    found = {name: tuple(tensor.shape) for name, tensor in _plain_tensors(root).items()}
    odd = min(set(expected.items()) ^ set(found.items()), default=None)
    fault = None
    if odd:
        name, _ = odd
        fault = (
            f"make_fsdp: the ranks' modules differ in the shape of {name}: rank 0 has "
            f"{expected.get(name)}, and rank {dist.get_rank()} has {found.get(name)}"
        )
    for text in filter(None, transfer.gather_small(fault, "make_fsdp")):
        raise ValueError(text)


def _owner(root: nn.Module, name: str) -> nn.Module:
    return root.get_submodule(name.rpartition(".")[0])


def _get(root: nn.Module, name: str) -> Any:
    return getattr(_owner(root, name), name.rpartition(".")[2])


def _set(root: nn.Module, names: list[str], tensor: torch.Tensor) -> None:
    for name in names:
        setattr(_owner(root, name), name.rpartition(".")[2], tensor)


def _tie(root: nn.Module, names: list[str]) -> None:
    """Tie the tensors with these names, as rank 0 has. Moving to the meta device unties them."""
    _set(root, names[1:], _get(root, names[0]))


def _take_rank_zeros(own: torch.Tensor, description: _Description) -> torch.Tensor:
    """Return rank 0's whole tensor, on this rank's device. This is a collective.

    If rank 0's tensor is on the meta device, so is the result.
    """
    device = torch.device("meta") if description.is_meta else current_device()
    if dist.get_rank() == 0:
        full = own.detach().to(device).contiguous()
    elif description.is_parameter:  # FSDP2 keeps only a copy of this rank's part
        full = devices.scratch(description.shape, description.dtype, device)
    else:
        full = torch.empty(description.shape, dtype=description.dtype, device=device)
    if full.numel() and not full.is_meta:
        transfer.broadcast_into([full.view(-1).view(torch.uint8)], src=0)
    return nn.Parameter(full, description.requires_grad) if description.is_parameter else full


def _copy_attributes(old: nn.Parameter, new: nn.Parameter) -> None:
    """Copy a parameter's attributes, such as a user's flag that exempts it from weight decay."""
    for name, value in vars(old).items():
        if name != pytorch.FSDP_MARK:
            vars(new).setdefault(name, value)


def _sum_over_gloo(unit: Any, mesh: Any) -> None:
    """Have FSDP2 sum over gloo, which can't average. torch 2.8 would ask it to, and get a sum."""
    backend = pytorch.backend_for(mesh.get_group(0), torch.device(mesh.device_type))
    if backend is None or backend.name() == "gloo":
        unit.set_force_sum_reduction_for_comms(True)


def _trained_tensors(output: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            found.append(tensor)
        return tensor

    pytorch.map_tensors(note, output)
    return found


def _copy_views(module: nn.Module, args: object, output: Any) -> Any:
    """Replace the outputs that are views and require grad with copies, as a forward hook.

    FSDP2 hooks the outputs, and a view loses its hook to an operation in place, as of a ReLU.
    """
    views = {id(each) for each in _trained_tensors(output) if pytorch.is_view(each)}
    if not views:
        return None
    return pytorch.map_tensors(lambda each: each.clone() if id(each) in views else each, output)


def _report_backward_passes(root: nn.Module) -> None:
    """Report each backward pass, so that a loader can tell that its `loss_weight` went unused."""
    trained = [each for each in root.parameters() if each.requires_grad and not each.is_meta]
    for parameter in trained[:1] + trained[-1:]:
        parameter.register_post_accumulate_grad_hook(training_state.note_backward)
