"""This times checkpoints of a model on two CPU ranks, and prints JSON, with medians.

Its arguments are the number of layers and their width. The default model has 400 MB.
"""

import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchfoo as tfoo

ROUNDS = 13
WARM_UP = 2  # memory is slow as long as it has never been used


def new_model():
    layers, width = map(int, sys.argv[1:] or (100, 1000))
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


@tfoo.rank_zero_only
def save_with_torch(model, path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


def in_turns(ways):
    """Each way gives what to wait for afterwards, which isn't timed."""
    spans = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            tfoo.barrier()
            start = time.perf_counter()
            result = way()
            seconds = time.perf_counter() - start
            if callable(result):
                result()
            del result
            spans[name].append(tfoo.all_reduce(seconds, "max"))
    return {name: round(statistics.median(each[WARM_UP:]), 3) for name, each in spans.items()}


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def megabytes_added(action):
    before = private_bytes()
    samples = []
    done = threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(private_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    action()
    done.set()
    thread.join()
    return round(tfoo.all_reduce(max(samples) - before, "max") / 1e6)


@tfoo.parallelize(2, devices="cpu")
def unsharded(folder):
    model = new_model()
    path = f"{folder}/ours.pt"

    def in_the_background():
        tfoo.save_checkpoint(path, {"model": model}, wait=False)
        return lambda: tfoo.load_checkpoint(f"{folder}/none.pt")

    stalls = {
        "one copy": tfoo.rank_zero_only(lambda: [p.detach().clone() for p in model.parameters()]),
        "wait=False": in_the_background,
        "async_save": lambda: dcp.async_save(model.state_dict(), checkpoint_id=folder).result,
        "wait=True": lambda: tfoo.save_checkpoint(path, {"model": model}),
        "torch.save and fsync": lambda: save_with_torch(model, f"{folder}/t.pt"),
    }
    loads = {
        "load_checkpoint": lambda: tfoo.load_checkpoint(path, {"model": model}),
        "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder),
        "torch.load": lambda: model.load_state_dict(torch.load(f"{folder}/t.pt")),
    }
    found = {"stall, s": in_turns(stalls)}
    found["memory, MB"] = {"load_checkpoint": megabytes_added(loads["load_checkpoint"])}
    found["load, s"] = in_turns(loads)
    return found


@tfoo.parallelize(2, devices="cpu")
def sharded(folder):
    with torch.device("meta" if tfoo.get_rank() else "cpu"):
        model = new_model()
    tfoo.make_fsdp(model)
    path = f"{folder}/ours.pt"
    ways = {
        "save_checkpoint": lambda: tfoo.save_checkpoint(path, {"model": model}),
        "load_checkpoint": lambda: tfoo.load_checkpoint(path, {"model": model}),
        "dcp.save": lambda: dcp.save(model.state_dict(), checkpoint_id=folder),
        "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder),
    }
    return {
        "memory, MB": {name: megabytes_added(way) for name, way in ways.items()},
        "s": in_turns(ways),
    }


def main():
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    found = {}
    with tempfile.TemporaryDirectory() as root:
        for measure in (unsharded, sharded):
            folder = os.path.join(root, measure.__name__)
            found[measure.__name__] = measure(folder)
            shutil.rmtree(folder)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
