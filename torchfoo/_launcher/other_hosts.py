"""This module passes messages between the processes of a launcher that starts one per host."""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from torchfoo._errors import LaunchError, WorkerError
from torchfoo._launcher import discovery
from torchfoo._launcher.peers import Peers
from torchfoo._options import Options
from torchfoo._system import devices, environment, identity, network, process_group, signing
from torchfoo._system.identity import LauncherRank
from torchfoo._system.placement import RankLocation
from torchfoo._system.rendezvous import RankTable, interface_variables, open_store

_CHUNK = 1 << 22  # the store takes values of up to 8 MiB


class Process(NamedTuple):
    """This describes one of the launcher's processes and its host."""

    host: str
    address: str | None  # from which it reaches the first process
    first_address: str  # the first process's address, as this one knows it
    alone: bool  # on its host, as far as the launcher says
    gpus: int
    workers: int | list[int] | str  # its own `workers_per_host`


class _Contribution(NamedTuple):
    """This is one process's value for `OtherHosts.gather`."""

    value: Any


class _Left(NamedTuple):
    """This is a process's last message, sent as it leaves."""


def connect(options: Options, me: LauncherRank) -> "OtherHosts | None":
    """Agree with the other processes on `workers_per_host`, and return the link to them.

    Return `None` if the launcher has already started exactly the requested ranks.
    """
    endpoint = discovery.find(me, options)
    limit = timedelta(seconds=max(options.timeout or 1800, process_group.START_TIME))
    store, _ = open_store(endpoint, me.rank, me.world_size, limit)
    with environment.patched(options.env):
        gpus = 0 if options.on_cpu else devices.count()
    alone = not me.local_rank and me.local_size in (None, 1)
    address = network.source_address(endpoint.address)
    own = socket.gethostname(), address, endpoint.address, alone, gpus, options.workers_per_host
    store.set(f"process/{me.rank}", json.dumps(own))
    rows = store.multi_get([f"process/{n}" for n in range(me.world_size)])
    processes = [Process(*json.loads(row)) for row in rows]
    store.set(f"has read/{me.rank}", "")
    if me.rank == 0:  # an error below would take the store away
        store.wait([f"has read/{n}" for n in range(me.world_size)])

    job = identity.describe(os.environ)
    if all(each.alone for each in processes):
        workers = [_own_count(each, index, len(processes)) for index, each in enumerate(processes)]
        options.check_world_size(sum(workers), f"workers_per_host gives {job}")
        if max(workers) > 1 or options.is_command:
            return OtherHosts(store, processes, workers, me.rank, endpoint.address, options)
        return None
    started = list(Counter(each.host for each in processes).values())
    if options.worker_counts(len(started)) not in (None, started):
        raise ValueError(
            f"workers_per_host is {options.workers_per_host}, but {job} has {started} processes "
            "on its hosts; start one process per host, or leave workers_per_host out"
        )
    return None


def _own_count(process: Process, index: int, hosts: int) -> int:
    """Return the number of ranks on a process's host.

    Each process decides for its own host, as with `workers_per_host=device_count()`.
    """
    if isinstance(process.workers, str):  # "gpu"
        return max(process.gpus, 1)
    if isinstance(process.workers, int):
        return process.workers
    if len(process.workers) != hosts:
        raise ValueError(f"workers_per_host has {len(process.workers)} counts for {hosts} hosts")
    return process.workers[index]


class OtherHosts:
    """This is a message log in the store, which all processes write and read in the same order.

    - The last process to read an entry deletes it.
    - A process that has left or died is in `gone`, once all that it wrote has been read.
    - The first process has the store, so none gets past `leave` until all have come to it.
    """

    def __init__(
        self,
        store: "dist.Store",
        processes: list[Process],
        workers: list[int],
        index: int,
        address: str,
        options: Options,
    ) -> None:
        self.processes = processes
        self.workers = workers
        self.index = index
        self.address = address  # of the first host, as this one knows it
        self.gone: dict[int, str] = {}  # by process, why
        self._inbox: list[Any] = []
        self._store = store
        self._next = 1
        self._contributions: list[list[Any]] = [[] for _ in processes]
        hosts = [each.host for each in processes]
        addresses = [each.address for each in processes]
        rank_table = RankTable([RankLocation(host, 0, []) for host in hosts], addresses, None)
        with environment.patched(interface_variables(rank_table, index) | options.env):
            group = signing.bare_gloo_group(store, "key", index, len(processes))
        self._signer = signing.agree_on_key(group, devices.CPU)
        self._key_group = group  # closing it could cut another host's key short
        self._peers = Peers(
            store, self._signer, hosts, addresses, index, options.grace_period, ends_process=False
        )

    def write(self, message: object) -> None:
        """Append a signed message to the log."""
        with suppress(dist.DistError):  # `read` will say that the store is gone
            entry = self._store.add("entries", 1)
            data = self._signer.dumps(f"{entry} from {self.index}", message)
            starts = range(0, len(data), _CHUNK)
            for number, start in enumerate(starts):
                self._store.set(f"{entry}/{number}", data[start : start + _CHUNK])  # type: ignore[arg-type]
            self._store.set(str(entry), f"{self.index} {len(starts)}")

    def read(self) -> None:
        """Read the other processes' new entries, and note any process that has died."""
        failure = self._peers.failure()
        with suppress(dist.DistError):
            while self._store.check([str(self._next)]):
                entry = str(self._next)
                sender, chunks = map(int, self._store.get(entry).split())
                keys = [f"{entry}/{number}" for number in range(chunks)]
                if sender != self.index:
                    data = b"".join(map(self._store.get, keys))
                    self._on_message(sender, self._signer.loads(f"{entry} from {sender}", data))
                self._next += 1
                if self._store.add(f"{entry}/readers", 1) == len(self.processes):
                    for key in (*keys, entry, f"{entry}/readers"):
                        self._store.delete_key(key)
        if failure:
            self.gone.setdefault(failure.rank, "the launcher's process there has died")

    @property
    def has_messages(self) -> bool:
        """Return whether any message has been read but not yet taken."""
        return bool(self._inbox)

    def take_messages(self, is_due: Callable[[Any], bool]) -> list[Any]:
        """Remove and return the messages for which `is_due` is true."""
        due = [message for message in self._inbox if is_due(message)]
        self._inbox = [message for message in self._inbox if not is_due(message)]
        return due

    def _on_message(self, sender: int, message: object) -> None:
        if isinstance(message, _Contribution):
            self._contributions[sender].append(message.value)
        elif isinstance(message, _Left):
            self.gone[sender] = "the launcher's process there has left the call; see its output"
        else:
            self._inbox.append(message)

    def gather(self, value: Any) -> list[Any]:
        """Share a value, and return every process's. Raise if one is gone without sharing."""
        self.write(_Contribution(value))
        self._contributions[self.index].append(value)
        pause = 0.0002
        while not all(self._contributions):
            for index, why in self.gone.items():
                if not self._contributions[index]:
                    raise LaunchError(f"can't go on without {self.processes[index].host}: {why}")
            pause = min(pause * 1.3, 0.05)
            time.sleep(pause)
            self.read()
        return [contributions.pop(0) for contributions in self._contributions]

    def leave(self) -> None:
        """Tell the other processes that this one is leaving, and wait for them to leave too."""
        try:
            self.write(_Left())
            with suppress(WorkerError):
                self._peers.barrier(None, len)
                self._peers.leave()
        finally:
            self._peers.close()
            self._key_group = None
