"""This module decides who starts the ranks: nobody, a launcher, or torchfoo."""

import dataclasses
import os
import socket
import threading
from typing import Any

from torchfoo import _checks, _option_values, _options
from torchfoo._caller.hosts import choose_hosts
from torchfoo._caller.interface import World
from torchfoo._caller.layout import Layout
from torchfoo._caller.local import LocalWorld, is_env_taken
from torchfoo._caller.world import SupervisedWorld
from torchfoo._errors import LaunchError, debug, warn
from torchfoo._launcher.fan_out import FanOutLayout, FanOutWorld
from torchfoo._launcher.join import LauncherWorld
from torchfoo._launcher.nested import NestedWorld, SharedLauncherWorld
from torchfoo._launcher.other_hosts import connect
from torchfoo._options import Options
from torchfoo._payload.pickling import scripts
from torchfoo._system import devices, environment, identity, placement, process_group
from torchfoo._system.identity import LauncherRank
from torchfoo._system.private import torch_apis
from torchfoo._train import current_rank, training_state

_claiming_env = threading.Lock()


def choose_world(options: Options, reusable: bool = False) -> World:
    """Return the `World` that runs calls with these options.

    `reusable` ranks take more calls, as those of `Ranks` do.
    """
    world, reason = _first_that_fits(options.resolved(), reusable)
    debug("chose a %s, since %s", type(world).__name__, reason)
    return world


def _first_that_fits(options: Options, reusable: bool) -> tuple[World, str]:
    """Return the first kind of world that applies, and the reason.

    `docs/clusters.md` lists the cases in the same order.
    """
    if process_group.is_distributed():
        training = training_state.current()
        if not (training.is_in_map or training.is_checking_port):  # these choose the world's size
            _check_live_group(options)
        return SharedLauncherWorld.another() or NestedWorld(), "a group is up already"
    launcher_rank = identity.detect(os.environ)
    if launcher_rank is None and options.launcher != "local":
        _refuse_unusable_launcher()
    options = dataclasses.replace(options, workers_per_host=_workers(options, launcher_rank))
    # A world of one that we gave a process is no launcher's job, though it has the variables.
    alone_in_ours = scripts.in_started_rank and launcher_rank and launcher_rank.world_size == 1
    if launcher_rank and options.launcher != "local" and not alone_in_ours:
        launcher, rank, world_size, *_ = launcher_rank
        reason = f"this is rank {rank} of {world_size} under {launcher}"
        return _under_launcher(options, launcher_rank, reusable), reason
    world = _started_by_us(options, launcher_rank, reusable)
    if isinstance(world, LocalWorld):
        return world, "there is one rank, and no option needs a process"
    return world, "no launcher gives ranks, and the options or the GPUs call for processes"


def _check_torch() -> None:
    torch_apis.require("several ranks")
    torch_apis.has("naming the collective that ranks hang in")


def _refuse_unusable_launcher() -> None:
    reason = identity.why_unusable(os.environ)
    if reason:  # each of the job's processes would train alone
        raise LaunchError(f"{reason}. To have each process run by itself, pass launcher='local'")


def _workers(options: Options, launcher_rank: LauncherRank | None) -> Any:
    """Return `workers_per_host`, or the default that a launcher's job implies."""
    if options.workers_per_host or options.devices or options.launcher == "local":
        return options.workers_per_host
    if launcher_rank:
        is_pod = launcher_rank.launcher == "Kubeflow"
    else:
        is_pod = _checks.variable("PET_NNODES") in ("1", "1:1")
    is_alone = not launcher_rank or launcher_rank.world_size == 1
    if is_alone and (options.world_size or options.hostnames):
        return None
    text = _checks.variable("PET_NPROC_PER_NODE")
    # The older operator sets RANK too, and then only a number counts in its WORLD_SIZE.
    if is_pod and text and (text.isdigit() or not _checks.variable("RANK")):
        return _option_values.nproc("PET_NPROC_PER_NODE", text, options.on_cpu)
    if options.is_command and not is_alone:
        return 1 if options.on_cpu else "gpu"
    return None


def _check_live_group(options: Options) -> None:
    options.check_world_size(current_rank.get_world_size(), "the live group has")
    workers = options.workers_per_host
    actual = current_rank.get_local_world_size()
    allowed = workers if isinstance(workers, tuple) else (workers,)
    if workers not in (None, "gpu") and actual not in allowed:
        raise ValueError(
            f"workers_per_host is {workers}, but the live group has {actual} on this host"
        )


def _under_launcher(options: Options, launcher_rank: LauncherRank, reusable: bool) -> World:
    _check_torch()
    text = identity.contradiction(os.environ)
    if text:
        warn(text)
    local = dataclasses.replace(options, launcher="local", hostnames=())
    if launcher_rank.world_size == 1 and (
        options.workers_per_host not in (None, 1) or options.is_command
    ):
        return _started_by_us(local, launcher_rank, reusable)
    if launcher_rank.world_size > 1 and options.workers_per_host:
        others = connect(options, launcher_rank)
        if others:
            return FanOutWorld(FanOutLayout(local, others), reusable)
    options.check_world_size(launcher_rank.world_size, f"{identity.describe(os.environ)} has")
    if launcher_rank.world_size == 1 and _needs_other_gpus(options):
        return _started_by_us(dataclasses.replace(local, world_size=1), launcher_rank, reusable)
    if launcher_rank.world_size > 1 or options.force or options.backend == "none":
        return SharedLauncherWorld(LauncherWorld(options, launcher_rank, reusable))
    if devices.count() > 1 and not (options.world_size or options.workers_per_host):
        warn(placement.idle_gpus(socket.gethostname(), devices.count(), 1))
    return LocalWorld(options.env)


def _started_by_us(options: Options, launcher_rank: LauncherRank | None, reusable: bool) -> World:
    world_size = len(options.devices) if options.devices else options.world_size
    if options.workers_per_host == "gpu":
        world_size = None  # it is checked once the hosts have counted their GPUs
    elif not (world_size or options.workers_per_host):
        world_size = _options.from_environment("world_size")
    hosts = choose_hosts(options, world_size)
    workers = options.workers_on(len(hosts))
    if world_size:
        _options.check_size(world_size, len(hosts))
    if len(hosts) == 1 and hosts[0].is_local:
        if options.devices and devices.VISIBLE not in options.env:
            placement.check_devices(options.devices, devices.count(), hosts[0].name)
        if not (_needs_process(options) or _needs_other_gpus(options)):
            size = workers[0] if workers else world_size or max(devices.count(), 1)
            world = _in_this_process(options, launcher_rank) if size == 1 else None
            if world:
                return world
    _check_torch()
    return SupervisedWorld(Layout(options, hosts, world_size, workers), reusable)


def _in_this_process(options: Options, launcher_rank: LauncherRank | None) -> World | None:
    """Return a world of one in this process, or `None` if another call's `env` conflicts."""
    gpus = devices.count()
    options.check_world_size(1, "one rank for each GPU makes")
    placement.choose_backend(options.backend, gpus > 0)  # refuses one that can't work
    # The variables of a launcher that started the caller would describe another world.
    own = environment.for_rank(environment.RankPosition(), gpus > 0, None) if launcher_rank else {}
    shown = options.show_ranks is None or 0 in options.show_ranks
    with _claiming_env:
        env = options.env | own
        return None if is_env_taken(env) else LocalWorld(env, shown, gpus)


def _needs_process(options: Options) -> bool:
    """Return whether these options need a separate process, even in a world of one."""
    requests = options.force, options.max_restarts, options.log_dir, options.python
    return any(requests) or options.launcher == "torchrun" or options.backend == "none"


def _needs_other_gpus(options: Options) -> bool:
    """Return whether ranks are to see other GPUs than this process, which can't change its view."""
    visible = options.env.get(devices.VISIBLE)
    hides_nothing = visible in ("", "-1") and devices.count() == 0
    if visible not in (None, os.environ.get(devices.VISIBLE)) and not hides_nothing:
        return True
    return options.devices is not None and options.devices != tuple(range(devices.count()))
