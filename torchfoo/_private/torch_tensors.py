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
