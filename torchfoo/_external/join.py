"""A call in a process that is a rank already: of a launcher's job, or of a live group."""

import importlib
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchfoo import _imports
from torchfoo._caller.diagnosis import KNOCK_ON
from torchfoo._cluster import cpu_cores, devices, environment
from torchfoo._cluster.identity import LauncherRank
from torchfoo._errors import warn
from torchfoo._external import rendezvous
from torchfoo._external.peers import Peers
from torchfoo._group import process_group
from torchfoo._group.collectives import all_gather, barrier, broadcast
from torchfoo._group.helpers import get_rank
from torchfoo._group.world import Failure, Success, World
from torchfoo._options import Options
from torchfoo._packing.calls import Call, pack_result
from torchfoo._packing.parcel import to_bytes, unpack
from torchfoo._private import torch_runtime
from torchfoo._protocol.messages import Parcel


class NestedWorld(World):
    """The group that is up already. A call is a plain call."""

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        value = call.func(*call.args, **call.kwargs)
        return Success(*_exchange(_freeze(value, True), True)) if gather else Success([value], [])


class LauncherWorld(World):
    """The ranks that a launcher started, of which this process is one."""

    def __init__(self, options: Options, me: LauncherRank) -> None:
        self._options, self._me = options, me

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        return Success(*join(call, self._options, self._me, gather))


def _freeze(value: Any, everyone: bool) -> bytes:
    return to_bytes(pack_result(value, [])) if everyone or get_rank() == 0 else b""


def _exchange(data: bytes, everyone: bool) -> tuple[list[Any], list[str]]:
    if not everyone:
        return [unpack(Parcel(broadcast(data)), [])[0]], []
    pairs = all_gather((data, socket.gethostname()))
    return [unpack(Parcel(data), [])[0] for data, _ in pairs], [host for _, host in pairs]


def join(
    call: Call, options: Options, me: LauncherRank, everyone: bool
) -> tuple[list[Any], list[str]]:
    """Join the launcher's other ranks, call, and clean up."""
    with _as_rank(options, me) as peers:
        try:
            data = _freeze(call.func(*call.args, **call.kwargs), everyone)
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                peers.await_all()
                raise
            summary = "".join(traceback.format_exception_only(error)).strip()[:2000]
            first = peers.announce(me.rank, f"raised {summary}")
            if first and KNOCK_ON.search(summary):
                raise first from None
            raise
        peers.await_all()
        if (
            not process_group.is_distributed()
        ):  # the function destroyed it, as code for torchrun does
            _setup(options, me)
        result = _exchange(data, everyone)
        peers.stop()
        barrier()  # until all have stopped watching, a rank's exit would look like a failure
        return result


def _setup(options: Options, me: LauncherRank) -> process_group.GroupInfo:
    meeting = rendezvous.find(me, options)
    return process_group.join(
        me.rank, me.world_size, me.local_rank, meeting, options.backend, options.timeout
    )


@contextmanager
def _as_rank(options: Options, me: LauncherRank) -> Iterator[Peers]:
    with ExitStack() as stack:
        stack.enter_context(environment.patched(options.env))
        with _imports.paused_gc():  # imported later, it keeps the group's threads alive for good
            importlib.import_module(torch_runtime.DYNAMO)
        stack.callback(process_group.cleanup_distributed)
        group = _setup(options, me)
        _warn_of_idle_gpus(group, me.rank)
        stack.enter_context(environment.patched(_variables(group, me, options)))
        cores = min(cpu_cores.usable_cores() * group.local_size, os.cpu_count() or 1)  # if bound
        if threads := cpu_cores.per_rank(cores, group.local_size, os.environ, own_host=True):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        peers = Peers(group, me.rank, options.grace_period)
        stack.callback(peers.close)
        try:
            yield peers
        except BaseException:
            if process_group.uses_nccl():
                torch_runtime.abort_group()
            raise


def _variables(
    group: process_group.GroupInfo, me: LauncherRank, options: Options
) -> dict[str, str]:
    """torchrun's variables. Where it has set one itself, that stays."""
    hosts = list(dict.fromkeys(location.host for location in group.locations))
    host = hosts.index(group.locations[me.rank].host)
    place = environment.Place(
        me.rank, me.world_size, group.local_rank, group.local_size, host, len(hosts)
    )
    meeting = rendezvous.find(me, options)[:2] if me.world_size > 1 else None
    variables = environment.for_rank(place, group.device != devices.CPU, meeting)
    if me.launcher == "torchrun":
        for name in (variables.keys() & os.environ.keys()) - {"MASTER_ADDR", "MASTER_PORT"}:
            del variables[name]
    return variables


def _warn_of_idle_gpus(group: process_group.GroupInfo, rank: int) -> None:
    host = group.locations[rank].host
    gpus = {gpu for location in group.locations if location.host == host for gpu in location.gpus}
    if group.local_rank == 0 and len(gpus) > group.local_size:
        warn(
            f"{host} has {len(gpus)} GPUs, but the launcher started only {group.local_size} "
            "ranks there; start one rank per GPU"
        )
