"""Every use of a private API of torch, CPython, cloudpickle or pytest, each with its reason."""

import atexit
import json
import logging
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle.cloudpickle
import torch

# What some releases of torch import in a process's first training step, at 8 ms a rank.
LAZY_IMPORTS = ("torch.profiler._cupti_monitor",)

# torch: storages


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


# torch: groups. Nothing public tells how far a rank has come, or whether it waits.


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has entered, for each group that it is in."""
    counts: dict[str, int] = {}
    for group, name in list(torch.distributed.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # a backend that doesn't count
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def flight_records(entries: bool) -> list[dict[str, Any]]:
    """The flight recorders' dumps. One with its entries can take 0.1 s."""
    c10d = torch._C._distributed_c10d
    names = [
        name for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if hasattr(c10d, name)
    ]
    return [json.loads(getattr(c10d, name)(entries, True)) for name in names]


def abort_group() -> None:
    """Destroying an nccl group waits for collectives that a failed peer will never join."""
    torch.distributed.distributed_c10d._abort_process_group()


def pending_cuda_seeding() -> list[Any]:
    """Seeding calls that wait for CUDA to start. They show a new seed without starting it."""
    return torch.cuda._lazy_seed_tracker.get_calls()


# cloudpickle decides by itself what goes by value, and has only a global switch to overrule it.


def function_by_value(pickler: Any, func: FunctionType) -> tuple[Any, ...]:
    return pickler._dynamic_function_reduce(func)


def class_by_value(cls: type) -> tuple[Any, ...]:
    return cloudpickle.cloudpickle._dynamic_class_reduce(cls)


def with_globals(
    reduced: tuple[Any, ...], namespace: object, send: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[Any, ...]:
    """Make a function live in a module's real namespace. `send` chooses what is put there."""
    make, (code, _, *rest), (attributes, slots), *tail = reduced
    attributes.pop("pytestmark", None)  # of no use in a rank, and it would import pytest
    slots = {**slots, "__globals__": send(slots["__globals__"])}
    return make, (code, namespace, *rest), (attributes, slots), *tail


# CPython


def is_importing(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def hand_to_children(name: str, obj: object) -> None:
    """Have `obj` unpickled in each spawned child of this process, ahead of its target."""
    multiprocessing.current_process()._config[name] = obj  # type: ignore[attr-defined]


def stop_resource_tracker() -> None:
    """Spawning starts this helper process, which otherwise outlives its parent."""
    multiprocessing.resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]


def resource_tracker_pid() -> int | None:
    return multiprocessing.resource_tracker._resource_tracker._pid  # type: ignore[attr-defined]


def prepare_exit_hooks_for_forks() -> None:
    """Let forks inherit `atexit` handlers, but not the finalizers of this process's objects."""
    atexit._clear = lambda: None  # multiprocessing calls it in each fork, since 3.12.4
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def run_finalizers() -> None:
    """For an agent's quick exit. Importing torch 2.8's dynamo makes a temporary folder."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        with suppress(Exception):
            finalizer()


def run_exit_hooks() -> None:
    """What the interpreter does on its way out, and a forked child skips."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


@contextmanager
def log_files_closed(paths: Collection[str]) -> Iterator[None]:
    """Have new handlers for these files write nowhere. Nothing public comes before their open."""
    original = logging.FileHandler._open

    def guarded(handler: logging.FileHandler) -> Any:
        return open(os.devnull, "w") if handler.baseFilename in paths else original(handler)

    logging.FileHandler._open = guarded  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        logging.FileHandler._open = original  # type: ignore[method-assign]


# pytest explains a failed `assert a == b` through one hook, which it sets for each test.


def pytest_explainer() -> Callable[..., str | None] | None:
    return getattr(sys.modules.get("_pytest.assertion.util"), "_reprcompare", None)


def set_pytest_explainer(explain: Callable[..., str | None]) -> None:
    if util := sys.modules.get("_pytest.assertion.util"):
        util._reprcompare = explain  # type: ignore[attr-defined]
