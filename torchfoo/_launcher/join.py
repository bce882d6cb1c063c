"""This module runs a call in a process that is one rank of a launcher's job."""

import functools
import importlib
import os
import socket
import time
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch

from torchfoo import _imports
from torchfoo._caller.conclusion import conclude
from torchfoo._caller.interface import (
    GROUP_RECREATED,
    WEIGHTS_MAY_BE_AHEAD,
    Failure,
    StepResult,
    World,
    worlds_with_processes,
)
from torchfoo._errors import WorkerError, WorkerStuckError, attach_or_warn, debug, warn
from torchfoo._launcher import discovery, returned
from torchfoo._launcher.exchange import Exchange
from torchfoo._launcher.peers import Peers
from torchfoo._options import Options
from torchfoo._payload.call import Call
from torchfoo._payload.pickling.payloads import serialize
from torchfoo._protocol.messages import (
    Action,
    CallMode,
    Effects,
    Outcome,
    Payload,
    Quit,
    Raised,
    Returned,
    Stage,
)
from torchfoo._protocol.progress import Progress, StepEnd
from torchfoo._rank.errors import describe_error
from torchfoo._rank.invocation import Invocation, take_paused
from torchfoo._system import cpu_cores, devices, environment, placement, process_group, signing
from torchfoo._system.clock import Clock
from torchfoo._system.identity import LauncherRank
from torchfoo._system.private import pytorch
from torchfoo._train.collectives.transfer import backend_device
from torchfoo._watch import operations, waits
from torchfoo._watch.activity import log_slow_exit, users_threads
from torchfoo._watch.diagnosis import Reports, is_secondary_error, root_cause
from torchfoo._watch.stuck import UnmatchedTracker


class LauncherWorld(World):
    """This world consists of the ranks that a launcher started, of which this process is one.

    - Every process gets the same values, so the script goes on in the same way in all of them.
    - An exception ends the job, unless the world is `reusable`. Then every process raises it.
    - After `close` the group is gone, and the environment and torch's settings are as before.
    """

    def __init__(self, options: Options, me: LauncherRank, reusable: bool) -> None:
        self._options = options
        self._me = me
        self._reusable = reusable
        self._undo = ExitStack()
        self._peers: Peers | None = None
        self._failed = False
        self._unmatched = UnmatchedTracker()
        self._tracks_collectives = False
        worlds_with_processes.add(self)

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Join the process group if need be, and run this rank's part of a call."""
        if self._peers is None:
            self._start()
        elif not process_group.is_distributed():
            self._join()
        if mode.streams and not self._tracks_collectives:
            self._undo.enter_context(operations.tracking_collectives())
            self._tracks_collectives = True
        return self._step(Invocation(call, mode), Action.SEND, None)

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Resume this rank's part of a paused call."""
        return self._step(take_paused(mode), action, value)

    def _step(self, running: Invocation, action: Action, sent: Any) -> StepResult:
        """Run this rank's part, exchange outcomes, and return the result that all agree on."""
        peers = self._peers
        assert peers
        # These hold unless all ranks reach the barrier in `_conclude`.
        self._failed = True
        self.ended = "a call failed, and some rank didn't stop"
        outcome, error = self._run(peers, running, action, sent)
        try:
            return self._conclude(peers, running, action, outcome, error)
        finally:
            del error  # its traceback holds this frame

    def _conclude(
        self,
        peers: Peers,
        running: Invocation,
        action: Action,
        outcome: Outcome,
        error: BaseException | None,
    ) -> StepResult:
        rank = self._me.rank
        progress = waits.snapshot(rank, not users_threads(but=peers.older_threads))
        all_may_be_large = running.mode.gather or error is not None
        step = self._exchange.end_step(outcome, progress, all_may_be_large)
        if step.closed_rank is not None:
            text = "has closed its `Ranks` early. Every process must make the same calls."
            peers.announce(step.closed_rank, text, is_stuck=True)
            return Failure(peers.blame(step.closed_rank, text, is_stuck=True))
        self._failed = False
        self.ended = None
        recoverable = None
        if any(isinstance(each, Raised) for each in step.outcomes):
            recoverable = peers.last_recoverable()
        reports = _reports_of(step.outcomes, recoverable)
        # Every process has the same reports, and so comes to the same cause.
        cause = recoverable if isinstance(recoverable, WorkerStuckError) else root_cause(reports)
        cause = cause or self._unmatched.check(
            running.mode.number, action, bool(reports.yielded), step.unmatched
        )
        if isinstance(cause, Raised):
            is_own = cause.rank == rank
        else:
            is_own = cause is None and error is not None  # its `sys.exit(0)`
        unpack = functools.partial(returned.unpack, running=running, rank=rank)
        result = conclude(reports, error if is_own else cause, peers.hosts, unpack)
        if cause and (reports.has_secondary_error or not step.is_group_usable):
            notes = self._remake_group()
            attach_or_warn(notes, result.error if isinstance(result, Failure) else None)
        elif self._unmatched.abandoned:
            attach_or_warn(self._remake_group()[:1], None)
        return result

    def _run(
        self, peers: Peers, running: Invocation, action: Action, sent: Any
    ) -> tuple[Outcome, BaseException | None]:
        """Run the step in this rank, and return its outcome and any exception."""
        rank = self._me.rank
        awaits_all_streams = self._unmatched.expects_idle_gpu(running.mode.number, action)
        progress = Progress(rank)  # taken later
        try:
            interruptible = peers.interrupter.allowed() if self._reusable else nullcontext()
            with interruptible:
                try:
                    yielded, value = running.step(action, sent)
                except SystemExit as error:
                    if error.code:
                        raise
                    waits.await_gpu(StepEnd.RETURNED, awaits_all_streams)
                    return Quit(rank, progress, Effects(), 0), error
                if yielded:
                    waits.await_gpu(StepEnd.YIELDED, all_streams=False)
                else:
                    waits.await_gpu(StepEnd.RETURNED, awaits_all_streams)
            payload = returned.pack(value, running, rank)
            return Returned(rank, progress, Effects(), payload, yielded), None
        except BaseException as error:
            raised = describe_error(rank, error, Stage.CALL, quickly=True)
            text = f"raised {raised.summary[:2000]}"
            if not self._reusable:
                first = peers.announce(rank, text)
                if first and is_secondary_error(raised):
                    raise first from None
                if self._uses_nccl and returned.models_of(running):
                    attach_or_warn([WEIGHTS_MAY_BE_AHEAD], error)
                raise
            raised = raised._replace(effects=Effects(saw_sigint=peers.interrupter.has_interrupted))
            if not raised.effects.saw_sigint:
                peers.announce_recoverable(rank, text)
                # A GPU tensor in it may be behind a stuck collective, which must then be aborted.
                with suppress(Exception, KeyboardInterrupt), peers.interrupter.allowed():
                    raised = raised._replace(error=Payload(serialize(error)))
            return raised, error

    def _remake_group(self) -> list[str]:
        """Abort and recreate the process group, and return notes about that for the user."""
        notes = [GROUP_RECREATED, WEIGHTS_MAY_BE_AHEAD] if self._uses_nccl else [GROUP_RECREATED]
        process_group.leave_group(self._options.grace_period, abort=True)
        self._unmatched.forget()
        self._join()
        return notes if self._reusable else []

    def has_ended(self) -> bool:
        """Return whether the world has ended or a rank has failed, without waiting."""
        failure = self._peers.failure() if self._peers and not self.ended else None
        if failure:
            self._failed = True
            self.ended = str(failure)
        return self.ended is not None

    def close(self) -> None:
        """Leave the group and restore the settings. Unless a call failed, wait for all ranks."""
        if self.is_inherited:
            return
        peers = self._peers
        self._peers = None
        self.ended = self.ended or "they were closed"
        with self._undo:
            if peers and not self._failed:
                self._await_threads(peers)
                self._exchange.leave()

    def _join(self) -> process_group.GroupInfo:
        options = self._options
        me = self._me
        position = (me.rank, me.world_size, me.local_rank)
        endpoint = discovery.find(me, options)
        device = None
        if options.devices:
            gpu = options.devices[me.rank]
            placement.check_devices([gpu], devices.count(), socket.gethostname())
            device = devices.gpu(gpu)
        elif options.on_cpu:
            device = devices.CPU
        return process_group.join(
            *position, endpoint, options.backend, options.timeout, device=device
        )

    def _start(self) -> None:
        options = self._options
        me = self._me
        undo = self._undo
        undo.enter_context(environment.patched(options.env))
        with _imports.paused_gc():  # imported later, it keeps the group's threads alive permanently
            importlib.import_module(pytorch.DYNAMO)
        undo.callback(self._leave_group)
        group = self._join()
        self._uses_nccl = process_group.uses_nccl()
        debug("rank %d has joined the group, on %s over %s", me.rank, group.device, group.backend)
        _warn_of_idle_gpus(group, me.rank)
        undo.enter_context(environment.patched(_variables(group, me, options)))
        undo.enter_context(operations.counting_messages())
        undo.enter_context(pytorch.default_timeout(options.timeout))
        # A launcher may have pinned this rank to its share of the cores.
        cores = min(cpu_cores.usable_cores() * group.local_size, os.cpu_count() or 1)
        threads = cpu_cores.per_rank(cores, group.local_size, os.environ, own_host=True)
        if threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        locations, addresses, _ = group.rank_table
        hosts = [location.host for location in locations]
        signer = _agree_on_key(group, me)
        self._peers = Peers(
            group.store, signer, hosts, addresses, me.rank, options.grace_period, self._reusable
        )
        self._exchange = Exchange(self._peers, group.store, me.rank, self._reusable)
        undo.callback(self._peers.close)

    def _await_threads(self, peers: Peers) -> None:
        """Wait for the function's threads, such as `async_save`'s, which may need the group."""
        grace_period = self._options.grace_period
        clock = Clock()
        has_logged = False
        timeout = self._options.timeout or process_group.default_timeout(self._options.backend)
        watch = waits.Watch(self._me.rank, grace_period)
        while users_threads(but=peers.older_threads) and clock.now() < timeout:
            if watch.sample().idle:
                break
            if clock.now() > grace_period and not has_logged:
                log_slow_exit([self._me.rank], timeout)
                has_logged = True
            time.sleep(waits.TICK / 5)

    def _leave_group(self) -> None:
        debug("rank %d leaves the group", self._me.rank)
        is_in_time = process_group.leave_group(self._options.grace_period, self._failed)
        if not (is_in_time or self._failed):
            warn("destroying the process group took longer than grace_period, so it was aborted")


def _reports_of(outcomes: list[Outcome], first_error: WorkerError | None) -> Reports:
    """Return the ranks' reports, in which the error that was announced first is the earliest."""
    first = first_error.rank if first_error else 0
    reports = Reports(len(outcomes), 0, first=False)
    for each in sorted(outcomes, key=lambda each: each.rank != first):
        reports.note(each, 0, is_caused_by_us=each.effects.saw_sigint)
    return reports


def _agree_on_key(group: process_group.GroupInfo, me: LauncherRank) -> signing.Signer:
    if group.backend != "none":
        return signing.agree_on_key(torch.distributed.group.WORLD, backend_device(devices.CPU))
    gloo = signing.bare_gloo_group(group.store, "key", me.rank, me.world_size)
    return signing.agree_on_key(gloo, devices.CPU)


def _variables(
    group: process_group.GroupInfo, me: LauncherRank, options: Options
) -> dict[str, str]:
    """Return the torchrun variables to set for this rank.

    Those that torchrun itself has set are left out, except MASTER_ADDR and MASTER_PORT.
    """
    hosts = list(dict.fromkeys(location.host for location in group.rank_table.locations))
    host = hosts.index(group.rank_table.locations[me.rank].host)
    position = environment.RankPosition(
        me.rank, me.world_size, group.local_rank, group.local_size, host, len(hosts)
    )
    endpoint = discovery.find(me, options)[:2]
    variables = environment.for_rank(position, group.device != devices.CPU, endpoint)
    if me.launcher == "torchrun":
        for name in (variables.keys() & os.environ.keys()) - {"MASTER_ADDR", "MASTER_PORT"}:
            del variables[name]
    return variables


def _warn_of_idle_gpus(group: process_group.GroupInfo, rank: int) -> None:
    locations = group.rank_table.locations
    host = locations[rank].host
    gpus = {gpu for location in locations if location.host == host for gpu in location.gpus}
    if group.local_rank == 0 and len(gpus) > group.local_size:
        warn(placement.idle_gpus(host, len(gpus), group.local_size))
