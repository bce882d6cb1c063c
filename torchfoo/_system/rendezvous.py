"""This module runs the rendezvous: ranks open rank 0's store, and learn where the others run."""

import json
import os
import socket
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchfoo._system import devices, environment, network
from torchfoo._system.placement import RankLocation

# The last store lives on. If rank 0 closed it, a quicker rank's next setup could find the old
# server just as it goes.
_last_store: "tuple[tuple[str, int], dist.Store] | None" = None


class RankTable(NamedTuple):
    """This table has what the ranks have told each other. Every rank gets the same one."""

    locations: list[RankLocation]  # by rank
    addresses: list[str | None]  # from which each rank reaches rank 0
    gpu_error: str | None  # why some rank can't use its GPUs


def open_store(
    point: network.RendezvousPoint, rank: int, world_size: int, timeout: timedelta
) -> "tuple[dist.Store, int]":
    """Wait for all ranks. Returns a store with no keys yet, and how many came before it."""
    store = connect(point, rank == 0, world_size, timeout)
    # A store that lives on still has the keys of earlier groups.
    store = dist.PrefixStore(f"torchfoo/{world_size}", store)
    number = _agree_on_round(store, rank, world_size)
    return dist.PrefixStore(str(number), store), number - 1


def connect(
    point: network.RendezvousPoint, is_first: bool, world_size: int, timeout: timedelta
) -> "dist.Store":
    """Return a connection to the store. The first rank serves it, unless another process does."""
    global _last_store
    address, port, listener, is_served = point
    if _last_store is not None and _last_store[0] == (address, port):
        _last_store[1].set_timeout(timeout)
        return _last_store[1]
    has_agent = os.environ.get(environment.AGENT_STORE) == "True"
    is_torchruns = has_agent and str(port) == os.environ.get("MASTER_PORT")
    fd = None
    if is_first and not (is_served or is_torchruns):
        if world_size == 1 and not listener:
            address = network.LOOPBACK
        listener = listener or network.listen(network.store_interface(address), port)
        port = listener.getsockname()[1]
        fd = os.dup(listener.fileno())
        if not point.listener:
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
    lives_on = world_size > 1 or point.listener
    _last_store = ((address, port), store) if lives_on else None
    return store


def _agree_on_round(store: "dist.Store", rank: int, world_size: int) -> int:
    """Return a number that this rendezvous's ranks share, and no earlier rendezvous had.

    No rank can count for itself: one may have died before a rendezvous, and torchrun's count of
    restarts differs from host to host. So:

    1. Rank 0 opens a new round, and gives up the last one if that never began.
    2. Each other rank enters the latest open round. If it has been there before, even in an earlier
       process, or if that round is given up, it enters the next.
    3. When all have entered, rank 0 lets the round begin.
    """
    if rank == 0:
        number = store.add("rounds", 1)
        store.compare_set(f"{number - 1}/verdict", "", "given up")
        store.set(f"{number}/open", "")
        store.wait([f"{number}/entered/{peer}" for peer in range(1, world_size)])
        store.set(f"{number}/verdict", "begun")
        return number
    number = max(store.add("rounds", 0), 1)
    while True:
        store.wait([f"{number}/open"])
        is_new_here = store.add(f"{number}/entered/{rank}", 1) == 1
        if is_new_here and store.get(f"{number}/verdict") == b"begun":
            return number
        number += 1


def exchange_locations(
    store: "dist.Store",
    rank: int,
    world_size: int,
    local_rank: int | None,
    master_addr: str,
    device: torch.device | None,
) -> RankTable:
    """Exchange the ranks' hosts, addresses and GPUs through the store, and return them."""
    own = socket.gethostname(), local_rank, network.source_address(master_addr)
    store.set(f"location/{rank}", json.dumps([*own, *_own_gpus(device)]))
    if rank == 0:
        rows = [json.loads(store.get(f"location/{peer}")) for peer in range(world_size)]
        store.set("locations", json.dumps(rows))
    locations = []
    addresses = []
    first_error = None
    counts = Counter[str]()
    for host, given, address, gpus, gpu_error in json.loads(store.get("locations")):
        own_number = counts[host] if given is None else given
        locations.append(RankLocation(host, own_number, gpus))
        addresses.append(address)
        first_error = first_error or gpu_error
        counts[host] += 1
    return RankTable(locations, addresses, first_error)


def _own_gpus(device: torch.device | None) -> tuple[list[str], str | None]:
    """Return the GPUs that this rank may use, by unique name, and what is wrong with them."""
    if device == devices.CPU:
        return [], None
    reason = devices.why_unusable()
    if reason:
        return [], f"CUDA can't start on {socket.gethostname()}: {reason}"
    names = devices.unique_names()
    return (names if device is None else [names[device.index]]), None


def interface_variables(rank_table: RankTable, rank: int) -> dict[str, str]:
    """Return the variable that tells gloo which network interface to use, if one is needed.

    gloo otherwise listens on whatever the host's name resolves to, be that 127.0.1.1 or nothing.

    NCCL finds an interface by itself. It reads its own variable once in a process, so a value of
    ours would also hold for a group with other hosts that the function makes.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return {}
    locations, addresses, _ = rank_table
    outer = [address for address in addresses if address and not network.is_loopback(address)]
    interface = None
    if len({location.host for location in locations}) == 1 and len(set(addresses)) == 1:
        interface = network.LOOPBACK_INTERFACE
    elif outer:
        own = addresses[rank] if addresses[rank] in outer else network.source_address(outer[0])
        interface = network.interface_with(own or "")
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
