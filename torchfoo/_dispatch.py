"""Who starts the ranks: nobody, a launcher, or we do."""

import logging
import os
import socket
import sys

import torch

from torchfoo import _options
from torchfoo._caller.hosts import Host, choose_hosts
from torchfoo._caller.layout import Order, meeting_request
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.report import Failure
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.supervisor import Success, attempt
from torchfoo._cluster import devices, environment, identity
from torchfoo._errors import LaunchError
from torchfoo._external import join
from torchfoo._group import placement, process_group
from torchfoo._options import Options
from torchfoo._packing.calls import Call, CallPacker

_log = logging.getLogger("torchfoo")


def run(call: Call, options: Options, gather: bool) -> Success | Failure:
    """The outcome of a call. With `gather` it has every rank's value, and not just the first."""
    options = options.resolved()
    if process_group.is_distributed():
        _check_agrees(options, torch.distributed.get_world_size(), "the live group")
        value = call.func(*call.args, **call.kwargs)
        return Success(*join.exchange(value, everyone=True)) if gather else Success([value], [])
    me = identity.detect(os.environ)
    if me and options.launcher != "local":
        _check_agrees(options, me.world_size, f"the job that {me.launcher} started")
        if me.world_size > 1 or options.force:
            return Success(*join.join(call, options, me, gather))
        return _run_here(call, options.env)

    world_size = options.world_size
    if not (world_size or options.workers_per_host):
        world_size = _options.from_environment("world_size")
    hosts = choose_hosts(options, sized=world_size is not None)
    workers = options.workers_on(len(hosts))
    if world_size:
        _options.check_size(world_size, len(hosts))
    if [host.via for host in hosts] == ["local"]:
        if not (world_size or workers or "CUDA_VISIBLE_DEVICES" in options.env):
            world_size = max(devices.count(), 1)
        alone = (workers[0] if workers else world_size) == 1
        needs_process = options.force or options.max_restarts or options.log_dir or options.python
        if alone and not needs_process and options.launcher != "torchrun":
            placement.choose_backend(options.backend, devices.count() > 0)  # a check
            own = environment.rank_variables(0, 0) | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
            return _run_here(call, options.env | (own if me else {}))
    return _run_in_ranks(call, options, hosts, world_size, workers, gather)


def _check_agrees(options: Options, actual: int, source: str) -> None:
    if options.world_size not in (None, actual):
        raise ValueError(f"world_size is {options.world_size}, but {source} has {actual} ranks")


def _run_here(call: Call, env: dict[str, str]) -> Success:
    with environment.patched(env):
        return Success([call.func(*call.args, **call.kwargs)], [socket.gethostname()])


def _run_in_ranks(
    call: Call,
    options: Options,
    hosts: list[Host],
    world_size: int | None,
    workers: list[int] | None,
    gather: bool,
) -> Success | Failure:
    if sys.platform == "win32":
        raise LaunchError("on Windows torchfoo runs only a world of one, in this process; use WSL")
    one_host = all(host.via == "local" for host in hosts)
    meeting, packer = meeting_request(options, hosts), CallPacker(one_host)
    signals = Signals()
    with signals.catching():
        try:
            packed = signals.interruptible(packer.pack_call, call)
            order = Order(options, hosts, world_size, workers, meeting, gather, packed, packer)
            name = getattr(call.func, "__name__", "call")
            relay = OutputRelay(options.show_ranks, options.log_dir, name)
            outcome = _with_restarts(order, relay, signals)
        except Interrupted:
            outcome = Failure(LaunchError("SIGTERM came before the ranks had started"), False)
    return Failure(signals.raised, may_restart=False) if signals.raised else outcome


def _with_restarts(order: Order, relay: OutputRelay, signals: Signals) -> Success | Failure:
    restarts, limit = 0, order.options.max_restarts
    while True:
        outcome = attempt(order, relay, signals, restarts)
        if isinstance(outcome, Success) or not outcome.may_restart or restarts == limit:
            return outcome
        if signals.terminated or signals.raised:  # it came while the ranks were being stopped
            return outcome
        restarts += 1
        cause = outcome.error.__cause__ or outcome.error
        _log.warning("Restarting all ranks (%d of %d), because %s", restarts, limit, cause)
