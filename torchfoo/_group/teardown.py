"""Leaving the group when peers may be dead, late or blocked. Nothing here can hang."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch

from torchfoo._cluster import devices
from torchfoo._group import process_group
from torchfoo._group.activity import OUR_THREADS
from torchfoo._private import torch_runtime

_UNUSED_TAG = 2**31 - 1


def abort_operations() -> None:
    """Make every unfinished operation fail, in this rank and in those that wait for it."""
    groups = torch_runtime.groups()
    if process_group.uses_nccl():
        process_group.abort_nccl()
    for group in groups.values():
        for backend in torch_runtime.backends(group):
            if backend.name() == "gloo":
                # gloo has no abort, but closes all its connections when a receive times out.
                for peer in set(range(backend.size())) - {backend.rank()}:
                    with suppress(RuntimeError):
                        nothing = torch.zeros(1, device=devices.CPU)
                        backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def leave_group(patience: float, after_failure: bool = False, abort: bool = False) -> bool:
    """Destroy the group, or failing that abort it. Returns whether the first attempt worked."""
    abort = abort or (after_failure and process_group.uses_nccl())  # it would wait for dead peers

    def abort_and_forget() -> None:
        abort_operations()
        if process_group.is_distributed():
            torch_runtime.abort_group()
        process_group.cleanup_distributed()

    patience = max(patience, 1)
    if not abort and _finishes(process_group.cleanup_distributed, patience):
        return True
    return _finishes(abort_and_forget, patience) and abort


def _finishes(step: Callable[[], None], seconds: float) -> bool:
    info = process_group.group_info()

    def run() -> None:
        with suppress(Exception):
            devices.select(info.device if info else devices.CPU)  # a new thread starts on GPU 0
            step()

    thread = threading.Thread(target=run, name=OUR_THREADS, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
