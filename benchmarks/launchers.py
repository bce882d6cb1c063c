"""Times one launcher, in a process of its own: `launchers.py NAME RANKS CALLS`.

Prints the seconds of each call. The clock starts after this script's own imports.
"""

import importlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def step():
    """The work: one DDP step of a small linear layer with AdamW."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()


def in_group(work, **options):
    # DDP needs it. Imported later, it keeps gloo's threads alive, and they may abort the exit.
    importlib.import_module("torch._dynamo")
    dist.init_process_group("gloo", **options)
    result = work()
    dist.destroy_process_group()
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def plain_rank(rank, work, ranks, port):
    in_group(work, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)


def plain(work, ranks):
    return lambda: torch.multiprocessing.spawn(plain_rank, (work, ranks, free_port()), ranks)


def torchfoo(work, ranks, start_method="spawn"):
    import torchfoo as tfoo

    return tfoo.parallelize(ranks, start_method=start_method)(work)


def torchrun(work, ranks):
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", __file__]
    return partial(subprocess.run, command, check=True)


def elastic(work, ranks, rendezvous):
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    multiprocessing.set_forkserver_preload(["__main__", "torch._dynamo", "torch.distributed.run"])

    def call():
        config = LaunchConfig(1, 1, ranks, max_restarts=0, start_method="forkserver")
        config.run_id, config.local_addr = "bench", "127.0.0.1"
        config.rdzv_backend, config.rdzv_configs = rendezvous, {"rank": 0}
        config.rdzv_endpoint = f"127.0.0.1:{free_port()}"
        elastic_launch(config, in_group)(work)

    return call


def torchrunx(work, ranks):
    import torchrunx

    launcher = torchrunx.Launcher(["localhost"], ranks, backend="gloo").set_logging_handlers(None)
    launcher.copy_env_vars += ("GLOO_SOCKET_IFNAME",)
    socket.getfqdn = lambda: "127.0.0.1"  # keeps it on loopback
    return partial(launcher.run, work)


def accelerate_rank(work):
    import accelerate

    accelerate.PartialState(cpu=True)
    work()


def accelerate(work, ranks):
    import torch._dynamo  # noqa: F401  # its ranks fork from the caller, so warm the caller
    from accelerate import debug_launcher

    return partial(debug_launcher, accelerate_rank, (work,), ranks)


LAUNCHERS = {
    "plain": plain,
    "torchfoo": torchfoo,
    "torchfoo, warm": partial(torchfoo, start_method="forkserver"),
    "torchrun": torchrun,
    "elastic_launch, c10d": partial(elastic, rendezvous="c10d"),
    "elastic_launch, static": partial(elastic, rendezvous="static"),
    "torchrunx": torchrunx,
    "accelerate": accelerate,
}


def timed(call):
    start = time.perf_counter()
    result = call()  # noqa: F841  # freeing it isn't part of the call
    return time.perf_counter() - start


if __name__ == "__main__" and "RANK" in os.environ:  # under torchrun
    in_group(step)
elif __name__ == "__main__":
    call = LAUNCHERS[sys.argv[1]](step, int(sys.argv[2]))
    print(json.dumps([timed(call) for _ in range(int(sys.argv[3]))]))
