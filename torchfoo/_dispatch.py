"""Who starts the ranks: nobody, a launcher, or we do."""

import os

import torch

from torchfoo import _options
from torchfoo._caller.hosts import Host, choose_hosts
from torchfoo._caller.layout import Layout
from torchfoo._caller.world import SupervisedWorld
from torchfoo._cluster import devices, environment, identity
from torchfoo._external.join import LauncherWorld, NestedWorld
from torchfoo._group import placement, process_group
from torchfoo._group.world import LocalWorld, World
from torchfoo._options import Options
from torchfoo._packing import scripts


def choose_world(options: Options, reusable: bool = False) -> World:
    """The first case that fits. `docs/clusters.md` lists them in the same order."""
    options = options.resolved()
    if process_group.is_distributed():
        _check_agrees(options, torch.distributed.get_world_size(), "the live group")
        return NestedWorld()
    me = identity.detect(os.environ)
    # A world of one that we gave a process is no launcher's job, though it has the variables.
    alone_in_ours = scripts.in_started_rank and me and me.world_size == 1
    if me and options.launcher != "local" and not alone_in_ours:
        _check_agrees(options, me.world_size, f"the job that {me.launcher} started")
        if me.world_size > 1 or options.force or options.backend == "none":
            return LauncherWorld(options, me, reusable)
        return LocalWorld(options.env)

    world_size = options.world_size
    if not (world_size or options.workers_per_host):
        world_size = _options.from_environment("world_size")
    hosts = choose_hosts(options, world_size)
    workers = options.workers_on(len(hosts))
    if world_size:
        _options.check_size(world_size, len(hosts))
    if _is_only_this_machine(hosts):
        if not (world_size or workers or "CUDA_VISIBLE_DEVICES" in options.env):
            world_size = max(devices.count(), 1)
        if (workers[0] if workers else world_size) == 1 and not _needs_process(options):
            on_gpu = devices.count() > 0
            placement.choose_backend(options.backend, on_gpu)  # refuses one that can't work
            # The variables of a launcher that started the caller would describe another world.
            own = environment.for_rank(environment.Place(), on_gpu, None) if me else {}
            return LocalWorld(
                options.env | own, shown=options.show_ranks is None or 0 in options.show_ranks
            )
    return SupervisedWorld(Layout(options, hosts, world_size, workers), reusable)


def _is_only_this_machine(hosts: list[Host]) -> bool:
    return [host.via for host in hosts] == ["local"]


def _needs_process(options: Options) -> bool:
    """Whether these options take more than a plain call, even in a world of one."""
    wishes = options.force, options.max_restarts, options.log_dir, options.python
    return any(wishes) or options.launcher == "torchrun" or options.backend == "none"


def _check_agrees(options: Options, actual: int, source: str) -> None:
    if options.world_size not in (None, actual):
        raise ValueError(f"world_size is {options.world_size}, but {source} has {actual} ranks")
