"""This module joins and leaves the default process group, even when peers are dead or blocked."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._errors import LaunchError, warn
from torchfoo._system import devices, environment, network, placement, rendezvous
from torchfoo._system.private import pytorch
from torchfoo._system.rendezvous import RankTable

START_TIME = 600.0  # ranks that we start may arrive this far apart, however short the timeout
OUR_THREADS = "torchfoo"  # the name of every thread that torchfoo starts
_UNUSED_TAG = 2**31 - 1


class GroupInfo(NamedTuple):
    """This holds what `join` has set up for this rank, and how to undo it."""

    rank_table: RankTable
    local_rank: int
    local_size: int
    device: torch.device
    store: "dist.Store"
    undo: ExitStack
    backend: str


_group_info: GroupInfo | None = None
_aborted = _ever_aborted = False


def is_distributed() -> bool:
    """Return whether the default process group is up."""
    return dist.is_available() and dist.is_initialized()


def can_communicate() -> bool:
    """Return `is_distributed()` for a collective, but raise if the group was aborted.

    After an abort, collectives mustn't act as a world of one.
    """
    if _aborted:
        raise RuntimeError("the process group was aborted, because this call is being ended")
    return is_distributed()


def select_device_in_thread() -> None:
    """Select this rank's GPU in one of torchfoo's threads, before the thread may use CUDA.

    A script chooses its GPU by itself, so then this goes by its group or by `LOCAL_RANK`.
    """
    if _group_info:
        device = _group_info.device
    else:
        bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
        device = bound or devices.gpu(int(os.environ.get("LOCAL_RANK") or 0))
    devices.select_one_in_use(device)


def abort_nccl() -> None:
    """Abort the nccl group. torch then forgets it, though the user's function may still run."""
    global _aborted, _ever_aborted
    select_device_in_thread()
    _aborted = _ever_aborted = True
    pytorch.abort_group()


def group_info() -> GroupInfo | None:
    """Return this rank's `GroupInfo`, if `join` made the live group or left that to the user."""
    if _group_info and (is_distributed() or _aborted or _group_info.backend == "none"):
        return _group_info
    return None


def uses_nccl() -> bool:
    """Return whether the default group is up and uses nccl."""
    return is_distributed() and devices.uses_nccl(dist.get_backend())


def default_timeout(backend: str) -> float:
    """Return torch's default timeout for this backend, in seconds."""
    nccl = dist.constants.default_pg_nccl_timeout if backend == "nccl" else None
    return (nccl or dist.constants.default_pg_timeout).total_seconds()


def setup_distributed(
    rank: int,
    world_size: int,
    master_addr: str | None = None,
    master_port: int | str | None = None,
    backend: str = "auto",
    force: bool = False,
    *,
    local_rank: int | None = None,
    timeout: float | timedelta | None = None,
) -> bool:
    """Join the default process group, and select this rank's GPU. This is a collective.

    torchfoo calls this in every rank. Call it yourself only in processes that you start by other
    means.

    Args:
        rank: This process's rank.
        world_size: The number of ranks.
        master_addr: The address of the rendezvous. The default is `MASTER_ADDR`, or localhost.
        master_port: The port of the rendezvous. The default is `MASTER_PORT`.
        backend: One of torch's. `"auto"` is nccl if every rank has a GPU, and else gloo.
        force: Make a group even for a world of one.
        local_rank: This process's rank on its host, which picks its GPU. The default goes by rank.
        timeout: torch's limit on each wait, as seconds or a `timedelta`.

    Returns:
        Whether a group was made, which is `False` only for a world of one without `force`.

    Raises:
        RuntimeError: If a group is up already.
        ValueError: If an argument is invalid, or several ranks have no port.
        LaunchError: If the port can't be bound, or the GPUs can't serve the backend.
    """
    world_size = _checks.integer("world_size", world_size, 1)
    rank = _checks.integer("rank", rank, 0, world_size - 1)
    if local_rank is not None:
        local_rank = _checks.integer("local_rank", local_rank, 0)
    address, port = network.requested(master_addr, master_port, os.environ)
    backend = _checks.backend("backend", backend)
    seconds = None if timeout is None else _checks.seconds("timeout", timeout)
    if is_distributed():
        raise RuntimeError("a process group is already up; call cleanup_distributed() first")
    if not _checks.flag("force", force) and world_size == 1:
        return False
    if not port and world_size > 1:
        raise ValueError("the rendezvous needs a port: pass master_port or set MASTER_PORT")
    point = network.RendezvousPoint(address or network.LOOPBACK, port or 0)
    join(rank, world_size, local_rank, point, backend, seconds)
    return True


def join(
    rank: int,
    world_size: int,
    local_rank: int | None,
    point: network.RendezvousPoint,
    backend: str,
    timeout: float | None,
    *,
    local_size: int | None = None,
    start_time: float = 0,
    device: torch.device | None = None,
) -> GroupInfo:
    """Join the group as `setup_distributed` does, with arguments that have been checked.

    The backend "none" does all but make the group, and leaves the store for torch to find. `device`
    is this rank's, if the `devices` option names it. Without `local_size`, it is the number of
    ranks that have this one's host name.
    """
    global _group_info
    if sys.platform == "win32":
        raise LaunchError("torchfoo makes no process groups on Windows; use WSL")
    cleanup_distributed()  # the user may have destroyed the last group through torch

    limit = None if timeout is None else timedelta(seconds=timeout)
    store_limit = max(limit or dist.constants.default_pg_timeout, timedelta(seconds=start_time))
    store, earlier_joins = rendezvous.open_store(point, rank, world_size, store_limit)
    if point.is_served or backend == "none":  # for a group that the function makes from env://
        pytorch.use_existing_store(point.port)
    if earlier_joins:
        pytorch.invalidate_meshes()
    rank_table = rendezvous.exchange_locations(
        store, rank, world_size, local_rank, point.address, device
    )
    device, backend, sharing = _choose_device(rank_table, rank, device, backend)
    devices.select(device)
    with ExitStack() as undo:  # subgroups need these variables too, so they stay until cleanup
        undo.enter_context(environment.patched(_variables(rank_table, rank, sharing)))
        if backend == "none":
            pytorch.avoid_earlier_group_names(earlier_joins)
        else:
            _make_group(backend, store, rank, world_size, limit, device)
        own = rank_table.locations[rank]
        local_size = local_size or sum(
            location.host == own.host for location in rank_table.locations
        )
        _group_info = GroupInfo(
            rank_table, own.local_rank, local_size, device, store, undo.pop_all(), backend
        )
    return _group_info


def prepare_for_script(
    rank: int, world_size: int, local_rank: int, point: network.RendezvousPoint
) -> None:
    """Set the variables that the script's own group will need. CUDA is left for it to start."""
    store, _ = rendezvous.open_store(point, rank, world_size, timedelta(seconds=START_TIME))
    rank_table = rendezvous.exchange_locations(
        store, rank, world_size, local_rank, point.address, devices.CPU
    )
    environment.update(_variables(rank_table, rank, sharing=False))


def _make_group(
    backend: str,
    store: "dist.Store",
    rank: int,
    world_size: int,
    timeout: timedelta | None,
    device: torch.device,
) -> None:
    # With a bound device, nccl makes its communicator now. One being made can't be aborted.
    bound_device = device if device != devices.CPU and devices.uses_nccl(backend) else None

    def make() -> None:
        devices.select(device)
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("group", store),
            rank=rank,
            world_size=world_size,
            timeout=timeout,
            device_id=bound_device,
        )

    if not _ever_aborted:
        return make()
    # An abort in the middle of a batch of sends leaves torch's count of open batches wrong, and
    # then that thread can make no communicator.
    with ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(make).result()


def _choose_device(
    rank_table: RankTable, rank: int, device: torch.device | None, backend: str
) -> tuple[torch.device, str, bool]:
    """Return this rank's device, the backend for it, and whether some ranks share a GPU."""
    named_gpu = device not in (None, devices.CPU)
    if rank_table.gpu_error and (named_gpu or backend == "nccl"):
        raise LaunchError(rank_table.gpu_error)
    gpus = placement.choose_devices(rank_table.locations)
    sharing = named_gpu and gpus is None
    if backend == "nccl" and not (gpus or sharing):
        clash = placement.clash(rank_table.locations)
        if clash:
            raise LaunchError(clash)
    if device is None:
        device = devices.gpu(gpus[rank]) if gpus else devices.CPU
    backend = placement.choose_backend(backend, device != devices.CPU, sharing)
    if rank == 0 and rank_table.gpu_error:
        warn(f"all ranks run on the CPU, because {rank_table.gpu_error}")
    elif rank == 0 and device == devices.CPU and any(each.gpus for each in rank_table.locations):
        warn(placement.too_few_gpus(len(rank_table.locations)))
    return device, backend, sharing


def _variables(rank_table: RankTable, rank: int, sharing: bool) -> dict[str, str]:
    """Return the environment variables that torch and NCCL read as a group is made."""
    variables = rendezvous.interface_variables(rank_table, rank)
    if not (os.environ.get("TORCH_FR_BUFFER_SIZE") or "TORCH_NCCL_TRACE_BUFFER_SIZE" in os.environ):
        variables["TORCH_FR_BUFFER_SIZE"] = "2000"  # hangs show in the recorder, which 2.8 has off
    if sharing:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        variables["NCCL_HOSTID"] = f"torchfoo-rank-{rank}"
    return variables


def await_all(group: GroupInfo) -> None:
    """Wait for all ranks through the store, with its timeout and without a collective."""
    if group.store.add("ready", 1) == len(group.rank_table.locations):
        group.store.set("all ready", "")
    group.store.wait(["all ready"])


def cleanup_distributed() -> None:
    """Destroy the default process group, or do nothing if there is none."""
    global _group_info, _aborted
    info = _group_info
    _group_info = None
    _aborted = False
    with info.undo if info else ExitStack():
        if is_distributed():
            dist.destroy_process_group()


def abort_operations() -> None:
    """Make every unfinished operation fail, in this rank and in those that wait for it."""
    groups = pytorch.groups()
    if uses_nccl():
        abort_nccl()
    for group in groups.values():
        for backend in pytorch.backends(group):
            if backend.name() == "gloo":
                # gloo has no abort, but closes all its connections when a receive times out.
                for peer in set(range(backend.size())) - {backend.rank()}:
                    with suppress(RuntimeError):
                        nothing = torch.zeros(1, device=devices.CPU)
                        backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def leave_group(wait_limit: float, after_failure: bool = False, abort: bool = False) -> bool:
    """Destroy the group, or failing that abort it. Returns whether the first attempt worked."""
    abort = abort or (after_failure and uses_nccl())  # it would wait for dead peers

    def abort_and_forget() -> None:
        abort_operations()
        if is_distributed():
            pytorch.abort_group()
        cleanup_distributed()

    wait_limit = max(wait_limit, 1)
    if not abort and _finishes(cleanup_distributed, wait_limit):
        return True
    return _finishes(abort_and_forget, wait_limit) and abort


def _finishes(func: Callable[[], None], seconds: float) -> bool:
    def run() -> None:
        with suppress(Exception):
            select_device_in_thread()
            func()

    thread = threading.Thread(target=run, name=OUR_THREADS, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
