"""Joining and leaving the default process group."""

import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchfoo import _checks
from torchfoo._cluster import devices, environment, network
from torchfoo._errors import LaunchError, warn
from torchfoo._group import placement
from torchfoo._group.placement import RankLocation
from torchfoo._private import torch_runtime

START_TIME = 600.0  # ranks that we start may arrive this far apart, however short the timeout


class GroupInfo(NamedTuple):
    locations: list[RankLocation]  # by rank
    addresses: list[str | None]  # from which each rank reaches rank 0
    local_rank: int
    local_size: int
    device: torch.device
    store: "dist.Store"
    undo: ExitStack
    backend: str


_group_info: GroupInfo | None = None
# The last store lives on. If rank 0 closed it, a quicker rank's next setup could find the old
# server just as it goes.
_last_store: "tuple[tuple[str, int], dist.Store] | None" = None


def is_distributed() -> bool:
    """Whether a process group is up."""
    return dist.is_available() and dist.is_initialized()


def group_info() -> GroupInfo | None:
    """This rank's place, if `setup_distributed` made the live group, or the user is to."""
    return (
        _group_info if _group_info and (is_distributed() or _group_info.backend == "none") else None
    )


def uses_nccl() -> bool:
    return is_distributed() and devices.uses_nccl(dist.get_backend())


def default_timeout(backend: str) -> float:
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
    """Join the default process group, and select this rank's GPU.

    Returns `False`, having made no group, for a world of one without `force`. The address falls
    back to `MASTER_ADDR`, then localhost, and the port to `MASTER_PORT`.
    """
    world_size = _checks.integer("world_size", world_size, 1)
    rank = _checks.integer("rank", rank, 0, world_size - 1)
    local_rank = None if local_rank is None else _checks.integer("local_rank", local_rank, 0)
    address, port = network.requested(master_addr, master_port, os.environ)
    backend = _checks.backend("backend", backend)
    seconds = None if timeout is None else _checks.seconds("timeout", timeout)
    if is_distributed():
        raise RuntimeError("a process group is already up; call cleanup_distributed() first")
    if not _checks.flag("force", force) and world_size == 1:
        return False
    if not port and world_size > 1:
        raise ValueError("the ranks need a port to meet on: pass master_port or set MASTER_PORT")
    meeting = network.MeetingPoint(address or network.LOOPBACK, port or 0)
    join(rank, world_size, local_rank, meeting, backend, seconds)
    return True


def join(
    rank: int,
    world_size: int,
    local_rank: int | None,
    meeting: network.MeetingPoint,
    backend: str,
    timeout: float | None,
    start_time: float = 0,
    chosen: Sequence[int] | None = None,
) -> GroupInfo:
    """`setup_distributed`, for arguments that have been checked.

    The backend "none" does all but make the group, and leaves the store for torch to find. `chosen`
    is this rank's part of the `devices` option: one index, or none for the CPU.
    """
    global _group_info
    if sys.platform == "win32":
        raise LaunchError("torchfoo makes no process groups on Windows; use WSL")
    cleanup_distributed()  # the user may have destroyed the last group through torch

    limit = None if timeout is None else timedelta(seconds=timeout)
    store_limit = max(limit or dist.constants.default_pg_timeout, timedelta(seconds=start_time))
    store, earlier_joins = open_store(meeting, rank, world_size, store_limit)
    locations, addresses, fault = _meet(store, rank, world_size, local_rank, meeting, chosen)
    if fault and (chosen or backend == "nccl"):
        raise LaunchError(fault)
    gpus = placement.choose_devices(locations)
    sharing = bool(chosen) and gpus is None
    index = chosen[0] if chosen else gpus[rank] if gpus else None
    backend = placement.choose_backend(backend, index is not None, sharing)
    device = devices.CPU if index is None else devices.gpu(index)
    devices.select(device)
    if fault and rank == 0:
        warn(f"all ranks run on the CPU, because {fault}")
    elif index is None and rank == 0 and any(location.gpus for location in locations):
        warn(placement.too_few_gpus(world_size))
    with ExitStack() as undo:  # subgroups need these variables too, so they stay until cleanup
        wanted = _interfaces(locations, addresses, rank)
        if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
            wanted["TORCH_FR_BUFFER_SIZE"] = "2000"  # hangs show in the recorder, which 2.8 has off
        unset = {name: value for name, value in wanted.items() if not os.environ.get(name)}
        undo.enter_context(environment.patched(unset))
        if sharing:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
            undo.enter_context(environment.patched({"NCCL_HOSTID": f"torchfoo-rank-{rank}"}))
        if backend == "none":
            # As under torchrun: torch's own rank 0 then shares our store, and opens no port.
            undo.enter_context(environment.patched({"TORCHELASTIC_USE_AGENT_STORE": "True"}))
            torch_runtime.avoid_earlier_group_names(earlier_joins)
        else:
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("group", store),
                rank=rank,
                world_size=world_size,
                timeout=limit,
                device_id=device if index is not None and devices.uses_nccl(backend) else None,
            )
        local_size = sum(location.host == locations[rank].host for location in locations)
        _group_info = GroupInfo(
            locations,
            addresses,
            locations[rank].local_rank,
            local_size,
            device,
            store,
            undo.pop_all(),
            backend,
        )
    return _group_info


def await_all(group: GroupInfo) -> None:
    """A barrier that has the store's timeout, and isn't one of the group's collectives."""
    if group.store.add("ready", 1) == len(group.locations):
        group.store.set("all ready", "")
    group.store.wait(["all ready"])


def cleanup_distributed() -> None:
    """Destroy the default process group. Does nothing if there is none."""
    global _group_info
    info, _group_info = _group_info, None
    with info.undo if info else ExitStack():
        if is_distributed():
            dist.destroy_process_group()


def open_store(
    meeting: network.MeetingPoint, rank: int, world_size: int, timeout: timedelta
) -> "tuple[dist.Store, int]":
    global _last_store
    address, port, listener = meeting
    if _last_store is not None and _last_store[0] == (address, port):
        store = _last_store[1]
        store.set_timeout(timeout)
    else:
        torchrun_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        fd = None
        if rank == 0 and not (torchrun_serves and str(port) == os.environ.get("MASTER_PORT")):
            if world_size == 1 and not listener:
                address = network.LOOPBACK
            listener = listener or network.listen(network.store_interface(address), port)
            port, fd = listener.getsockname()[1], os.dup(listener.fileno())
            if not meeting.listener:
                listener.close()
        store = dist.TCPStore(
            address,
            port,
            is_master=fd is not None,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=fd,
        )
        _last_store = ((address, port), store) if world_size > 1 or meeting.listener else None
    # A store that lives on still has the keys of earlier groups.
    prefix = f"torchfoo/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{world_size}"
    joins = store.add(f"{prefix}/joins/{rank}", 1)
    return dist.PrefixStore(f"{prefix}/{joins}", store), joins - 1


def _meet(
    store: "dist.Store",
    rank: int,
    world_size: int,
    local_rank: int | None,
    meeting: network.MeetingPoint,
    chosen: Sequence[int] | None,
) -> tuple[list[RankLocation], list[str | None], str | None]:
    """Learn where every rank runs, and of any fault with its GPUs, so that all choose alike."""
    own = socket.gethostname(), local_rank, network.source_address(meeting.address)
    store.set(f"location/{rank}", json.dumps([*own, *_own_gpus(chosen)]))
    if rank == 0:
        rows = [json.loads(store.get(f"location/{peer}")) for peer in range(world_size)]
        store.set("locations", json.dumps(rows))
    locations, addresses, first_fault, counts = [], [], None, Counter[str]()
    for host, given, address, gpus, fault in json.loads(store.get("locations")):
        locations.append(RankLocation(host, counts[host] if given is None else given, gpus))
        addresses.append(address)
        first_fault = first_fault or fault
        counts[host] += 1
    return locations, addresses, first_fault


def _own_gpus(chosen: Sequence[int] | None) -> tuple[list[str], str | None]:
    """The GPUs that this rank may use, by unique name, and what is wrong with them."""
    if chosen is not None and not chosen:
        return [], None
    if reason := devices.why_unusable():
        return [], f"CUDA can't start on {socket.gethostname()}: {reason}"
    names = devices.unique_names()
    return [names[index] for index in chosen] if chosen else names, None


def _interfaces(
    locations: list[RankLocation], addresses: list[str | None], rank: int
) -> dict[str, str]:
    """gloo listens on whatever the host's name resolves to, be that 127.0.1.1 or nothing."""
    outer = [address for address in addresses if address and not network.is_loopback(address)]
    if len({location.host for location in locations}) == 1 and len(set(addresses)) == 1:
        chosen = dict.fromkeys(("GLOO", "NCCL"), network.LOOPBACK_INTERFACE)
    elif outer:
        own = addresses[rank] if addresses[rank] in outer else network.source_address(outer[0])
        chosen = {"GLOO": network.interface_with(own or "") or ""}
    else:
        chosen = {}
    return {f"{library}_SOCKET_IFNAME": name for library, name in chosen.items() if name}
