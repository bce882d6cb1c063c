"""Measures the collectives on two CPU ranks. Prints JSON."""

import json
import re
import time
from pathlib import Path
from statistics import median

import numpy
import torch
import torch.distributed as dist

import torchfoo as tfoo

MB = 10**6


def on_two_ranks(func, *args):
    return tfoo.launch(func, args, world_size=2, backend="gloo", start_method="forkserver")


def compare(ours, raw, rounds):
    """Median milliseconds of each. They take turns, so that a busy spell slows both."""
    seconds = {ours: [], raw: []}
    for _ in range(rounds):
        for func, times in seconds.items():
            dist.barrier()
            start = time.perf_counter()
            func()
            times.append(time.perf_counter() - start)
    ours_ms, raw_ms = (1000 * median(times) for times in seconds.values())
    return {"ms": ours_ms, "raw ms": raw_ms, "ratio": ours_ms / raw_ms}


def added_bytes(func):
    """How far this process's resident memory rises during `func`. Linux only."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    tfoo.all_gather(torch.ones(1))  # so that first imports don't count
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    func()
    return status("VmHWM") - before


def raw_all_gather(tensor):
    dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)


def concat_time(size, rounds):
    even = torch.ones(size // 8)
    uneven = even[tfoo.get_rank() :]
    return compare(lambda: tfoo.all_concat(uneven), lambda: raw_all_gather(even), rounds)


def concat_memory(gather):
    tensor = torch.ones(25 * MB)
    return added_bytes(lambda: gather(tensor)) / (200 * MB)


def reduce_time(value):
    tensor = torch.zeros(1)
    return compare(lambda: tfoo.all_reduce(value), lambda: dist.all_reduce(tensor), 2000)


def object_memory(collective, make):
    value = make(200 * MB)
    return added_bytes(lambda: collective(value)) / MB


OBJECTS = {
    "tensor": lambda size: torch.ones(size, dtype=torch.uint8),
    "array": lambda size: numpy.ones(size, "u1"),
    "bytes": lambda size: b"x" * size,
}


def main():
    figures = {"all_reduce of a number": on_two_ranks(reduce_time, 0.5)[0]}
    figures["all_reduce of a tensor"] = on_two_ranks(reduce_time, torch.ones(1))[0]
    for size, rounds in (1000, 1000), (MB, 200), (10 * MB, 50), (200 * MB, 9):
        figures[f"all_concat to {size / MB:g} MB"] = on_two_ranks(concat_time, size, rounds)[0]
    for gather in tfoo.all_concat, raw_all_gather:
        figures[f"{gather.__name__}, memory in results"] = max(on_two_ranks(concat_memory, gather))
    for collective in tfoo.broadcast, tfoo.all_gather:
        for kind, make in OBJECTS.items():
            name = f"{collective.__name__} of a 200 MB {kind}, MB by rank"
            figures[name] = list(on_two_ranks(object_memory, collective, make))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
