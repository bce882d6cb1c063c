"""A call in a process that is a rank already: of a launcher's job, or of a live group."""

import importlib
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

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
from torchfoo._options import Options
from torchfoo._packing.calls import Call, pack_result
from torchfoo._packing.parcel import to_bytes, unpack
from torchfoo._private import torch_runtime
from torchfoo._protocol.messages import Parcel


def exchange(value: Any, everyone: bool) -> tuple[list[Any], list[str]]:
    """Rank 0's value or every rank's, as a caller would get them, and every rank's host."""
    return _exchange(_freeze(value, everyone), everyone)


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


def _setup(options: Options, me: LauncherRank) -> tuple[str | None, int]:
    address, port = rendezvous.find(me, options) if me.world_size > 1 else (None, 0)
    arguments = me.rank, me.world_size, address, port, options.backend, True
    process_group.setup_distributed(*arguments, local_rank=me.local_rank, timeout=options.timeout)
    return address, port


@contextmanager
def _as_rank(options: Options, me: LauncherRank) -> Iterator[Peers]:
    with ExitStack() as stack:
        stack.enter_context(environment.patched(options.env))
        with _imports.paused_gc():  # imported later, it keeps the group's threads alive for good
            importlib.import_module("torch._dynamo")
        stack.callback(process_group.cleanup_distributed)
        address, port = _setup(options, me)
        member = process_group.group_info()
        assert member
        _warn_of_idle_gpus(member, me.rank)
        variables = _variables(member, me)
        if address:
            variables |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        stack.enter_context(environment.patched(variables))
        cores = min(cpu_cores.usable_cores() * member.local_size, os.cpu_count() or 1)  # if bound
        if threads := cpu_cores.per_rank(cores, member.local_size, os.environ, own_host=True):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        peers = Peers(member, me.rank, options.grace_period)
        stack.callback(peers.close)
        try:
            yield peers
        except BaseException:
            if process_group.is_distributed() and devices.uses_nccl(dist.get_backend()):
                torch_runtime.abort_group()
            raise


def _variables(member: process_group.GroupInfo, me: LauncherRank) -> dict[str, str]:
    hosts = list(dict.fromkeys(location.host for location in member.locations))
    variables = environment.torchrun_variables(
        me.world_size,
        member.local_size,
        hosts.index(member.locations[me.rank].host),
        len(hosts),
        member.device.type != "cpu",
    )
    variables |= environment.rank_variables(me.rank, member.local_rank)
    return {k: v for k, v in variables.items() if me.launcher != "torchrun" or k not in os.environ}


def _warn_of_idle_gpus(member: process_group.GroupInfo, rank: int) -> None:
    host = member.locations[rank].host
    gpus = {gpu for location in member.locations if location.host == host for gpu in location.gpus}
    if member.local_rank == 0 and len(gpus) > member.local_size:
        warn(
            f"{host} has {len(gpus)} GPUs, but the launcher started only {member.local_size} "
            "ranks there; start one rank per GPU"
        )
