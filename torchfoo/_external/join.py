"""A call in a process that is a rank already: of a launcher's job, or of a live group."""

import importlib
import logging
import os
import socket
import time
import traceback
from contextlib import ExitStack

import torch

from torchfoo import _imports
from torchfoo._cluster import cpu_cores, devices, environment
from torchfoo._cluster.clock import Clock
from torchfoo._cluster.identity import LauncherRank
from torchfoo._errors import warn
from torchfoo._external import rendezvous, values
from torchfoo._external.peers import Peers
from torchfoo._group import process_group, teardown, waits
from torchfoo._group.activity import users_threads
from torchfoo._group.collectives import all_gather
from torchfoo._group.stuck import is_knock_on_text
from torchfoo._group.world import Failure, Success, World
from torchfoo._options import Options
from torchfoo._packing.calls import Call
from torchfoo._private import torch_runtime


class NestedWorld(World):
    """The group that is up already. A call is a plain call."""

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        value = call.func(*call.args, **call.kwargs)
        if not gather:
            return Success([value], [])
        pairs = all_gather((values.freeze(value), socket.gethostname()))
        return Success([values.thaw(data) for data, _ in pairs], [host for _, host in pairs])


class LauncherWorld(World):
    """The ranks that a launcher started, of which this process is one.

    - Every process gets the same values, so the script goes on alike in all of them.
    - After `close` the group is gone, and the environment and torch's settings are as before.
    """

    def __init__(self, options: Options, me: LauncherRank) -> None:
        self._options, self._me = options, me
        self._undo = ExitStack()
        self._peers: Peers | None = None
        self._failed = False

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        self._failed = True  # until the ranks have met
        peers, rank = self._peers or self._join(), self._me.rank
        ending, data, own_exit = "returned", None, SystemExit(0)
        try:
            value = call.func(*call.args, **call.kwargs)
            data = values.freeze(value) if gather or rank == 0 else None
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                summary = "".join(traceback.format_exception_only(error)).strip()[:2000]
                first = peers.announce(rank, f"raised {summary}")
                if first and is_knock_on_text(summary):
                    raise first from None
                raise
            ending, own_exit = "exited", error
        reports = peers.meet(values.report(ending, data, self._me.world_size if gather else 1))
        results = values.collect(reports, data, rank, peers)
        self._failed = False
        if "exited" in (ending, reports[0].ending):
            return Failure(own_exit)
        return Success(results, [report.hostname for report in reports])

    def close(self) -> None:
        peers, self._peers = self._peers, None
        with self._undo:
            if peers and not self._failed:
                self._await_threads(peers)
                peers.meet(None)
                peers.part()

    def _join(self) -> Peers:
        options, me, undo = self._options, self._me, self._undo
        undo.enter_context(environment.patched(options.env))
        with _imports.paused_gc():  # imported later, it keeps the group's threads alive for good
            importlib.import_module(torch_runtime.DYNAMO)
        undo.callback(self._leave_group)
        place, meeting = (me.rank, me.world_size, me.local_rank), rendezvous.find(me, options)
        group = process_group.join(*place, meeting, options.backend, options.timeout)
        _warn_of_idle_gpus(group, me.rank)
        undo.enter_context(environment.patched(_variables(group, me, options)))
        undo.enter_context(waits.counting())
        undo.enter_context(torch_runtime.default_timeout(options.timeout))
        cores = min(cpu_cores.usable_cores() * group.local_size, os.cpu_count() or 1)  # if bound
        if threads := cpu_cores.per_rank(cores, group.local_size, os.environ, own_host=True):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        self._peers = Peers(group, me.rank, options.grace_period)
        undo.callback(self._peers.close)
        return self._peers

    def _await_threads(self, peers: Peers) -> None:
        """A thread that the function started, as for `async_save`, may still need the group."""
        grace_period, clock, said = self._options.grace_period, Clock(), False
        timeout = self._options.timeout or process_group.default_timeout(self._options.backend)
        watch = waits.Watch(self._me.rank, grace_period)
        while users_threads(but=peers.older_threads) and clock.now() < timeout:
            if watch.sample().idle:
                break
            if clock.now() > grace_period and not said:
                text = "Waiting up to %g s for rank %d, where a thread is still working"
                logging.getLogger("torchfoo").warning(text, timeout, self._me.rank)
                said = True
            time.sleep(waits.TICK / 5)

    def _leave_group(self) -> None:
        abort = self._failed and process_group.uses_nccl()  # it would wait for dead peers
        if not teardown.leave_group(self._options.grace_period, abort) and not self._failed:
            warn("destroying the process group took longer than grace_period, so it was aborted")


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
