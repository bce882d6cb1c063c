"""Private APIs of torch's tensors and storages."""

from typing import Any

import torch


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Tied tensors have one storage. Its address won't do: empty storages all have the same."""
    return storage._cdata


def untyped(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype]:
    """Tensors are always rebuilt from a `TypedStorage`, whose public methods all warn."""
    if isinstance(storage, torch.UntypedStorage):  # of a newer dtype, such as float8
        return storage, torch.uint8
    return storage._untyped_storage, storage.dtype


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def shared_handle(storage: torch.UntypedStorage) -> int | tuple[Any, ...] | None:
    """The descriptor or name behind a `share_memory_()` storage.

    torch's own reducer hands a descriptor out once, from a thread that never ends.
    """
    if storage.device.type != "cpu" or not storage.is_shared() or not storage.nbytes():
        return None
    try:
        fd = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        by_name = torch.multiprocessing.get_sharing_strategy() == "file_system"
        return storage._share_filename_cpu_() if by_name else None
    return fd if fd >= 0 else None  # a mapped file says it is shared, too


def open_shared(handle: int | tuple[Any, ...], size: int) -> torch.UntypedStorage:
    if isinstance(handle, int):
        return torch.UntypedStorage._new_shared_fd_cpu(handle, size)  # type: ignore[attr-defined]
    return torch.UntypedStorage._new_shared_filename_cpu(*handle)


def version(tensor: torch.Tensor) -> int:
    """Counts a tensor's in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def hooks(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that hold a tensor's hooks. torch's pickling drops them."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return {name: getattr(tensor, name) for name in names if getattr(tensor, name)}


def new_leaf(kind: type, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A subclass's own `__new__` may want other arguments, and `as_subclass` makes a view."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def new_parametrized(kind: Any, names: list[str]) -> torch.nn.Module:
    """An empty model with these parametrized tensors. The public way would initialize them."""
    model = kind.__new__(kind)
    torch.nn.utils.parametrize._inject_new_class(model)
    for name in names:
        torch.nn.utils.parametrize._inject_property(model, name)
    return model


def hooked_classes(kind: type) -> list[type]:
    """An optimizer's class gets a `step` that runs hooks when its first instance is made."""
    return [cls for cls in kind.__mro__ if hasattr(vars(cls).get("step"), "hooked")]


def new_optimizer(kind: Any, hooked: list[Any]) -> torch.optim.Optimizer:
    """An empty optimizer. Its classes must be hooked before a scheduler's wrapper finds `step`."""
    for cls in hooked:
        cls.__new__(cls)._patch_step_function()
    return kind.__new__(kind)
