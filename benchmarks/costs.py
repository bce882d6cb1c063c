"""Measures one cost, in a process of its own: `costs.py NAME [ARGUMENT]`. Prints JSON."""

import gc
import json
import os
import sys
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
from launchers import LAUNCHERS, in_group, step, timed

MIB = 1 << 20
GIB_OF_FLOATS = 1 << 28
warm = LAUNCHERS["torchfoo, warm"]


def report_memory(caller):
    """Return the summed PSS of the caller and its descendants in MiB, while every rank lives."""
    dist.barrier()
    if dist.get_rank() == 0:
        family = [psutil.Process(caller), *psutil.Process(caller).children(recursive=True)]
        sizes = {process.pid: process.memory_full_info().pss / MIB for process in family}
        Path("memory").write_text(json.dumps({"all": sum(sizes.values()), "caller": sizes[caller]}))
    dist.barrier()


def step_and_report(caller):
    step()
    report_memory(caller)


def reported():
    return json.loads(Path("memory").read_text())


def memory(launcher):
    LAUNCHERS[launcher](partial(step_and_report, os.getpid()), 8)()
    return reported()["all"]


def transfer():
    """Seconds for a clone, and what a 1 GiB tensor adds to a call of two ranks, read once."""
    big = torch.ones(GIB_OF_FLOATS)
    send, make = warm(torch.sum, 2), warm(made, 2)
    calls = {
        "clone": big.clone,
        "small": partial(send, torch.ones(1)),
        "to": partial(send, big),
        "made": partial(make, returned=False),
        "back": lambda: make(returned=True).sum(),
    }
    rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(9)]
    took = {name: median(times[name] for times in rounds) for name in calls}
    to, back = took["to"] - took["small"], took["back"] - took["made"]
    return {"clone": took["clone"], "to": to, "back": back}


def made(returned):
    tensor = torch.ones(GIB_OF_FLOATS if dist.get_rank() == 0 else 1)
    return tensor if returned else None


def sharing():
    """MiB that reading a 1 GiB argument adds to eight ranks and their agent."""
    caller = os.getpid()
    read, sizes = warm(lambda tensor: (tensor.sum(), report_memory(caller)), 8), []
    for length in (1, GIB_OF_FLOATS):
        read(torch.ones(length))
        sizes.append(reported()["all"] - reported()["caller"])
    return sizes[1] - sizes[0]


def steps_per_second():
    layers = torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch, times = torch.optim.AdamW(model.parameters()), torch.randn(256, 512), []
    for _ in range(620):
        times.append(time.perf_counter())
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return 599 / (times[-1] - times[20])


def throughput(launcher):
    if launcher != "torchrun":
        return LAUNCHERS[launcher](steps_per_second, 2)()
    speed = in_group(steps_per_second)
    return speed if os.environ["RANK"] == "0" else sys.exit()


def growth():
    """Warm calls of 4 and 40 ranks. Our own time is the caller's and the agent's CPU time."""
    figures = {}
    for ranks in (4, 40):
        call = warm(lambda: os.getppid(), ranks)
        agent = psutil.Process(call())

        def own_time(agent=agent):
            return sum(agent.cpu_times()[:2]) + time.process_time()

        before, walls = own_time(), [timed(call) for _ in range(10)]
        own = (own_time() - before) / 10
        warm(partial(report_memory, os.getpid()), ranks)()
        figures[ranks] = {"own": own, "wall": median(walls), "memory": reported()["all"]}
    return figures


def repetition():
    """What 200 calls add to the caller."""

    def held():
        gc.collect()
        process = psutil.Process()
        return {
            "MiB": process.memory_info().rss / MIB,
            "objects": len(gc.get_objects()),
            "descriptors": process.num_fds(),
            "threads": threading.active_count(),
        }

    def after(calls):
        for _ in range(calls):
            call(torch.ones(MIB))
        return held()

    call = warm(lambda tensor: tensor + 1, 2)
    _, before, later = after(10), after(10), after(200)
    return {name: later[name] - before[name] for name in before}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
