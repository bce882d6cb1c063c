"""`Ranks.map` beside process pools, in a process of its own: `maps.py NAME`. Prints JSON."""

import json
import multiprocessing
import random
import sys
import time
from collections import deque
from statistics import median

import psutil
import torch

import torchfoo as tfoo

MIB = 1 << 20


def seconds_in_turn(maps, rounds):
    """Median seconds to take all results. Rounds take the maps in turn."""
    times = {name: [] for name in maps}
    for _ in range(rounds):
        for name, results in maps.items():
            start = time.perf_counter()
            deque(results(), maxlen=0)
            times[name].append(time.perf_counter() - start)
    return {name: median(each) for name, each in times.items()}


def nothing(item):
    pass


def items():
    """Microseconds for an item."""
    found, count = {}, 10_000
    for size in (2, 8):
        with multiprocessing.get_context("fork").Pool(size) as pool, warm(size) as ranks:
            maps = {
                "pool": lambda pool=pool: pool.imap(nothing, range(count)),
                "map": lambda ranks=ranks: ranks.map(nothing, range(count)),
            }
            found[size] = {k: v / count * 1e6 for k, v in seconds_in_turn(maps, 7).items()}
    return found


def warm(size):
    return tfoo.Ranks(size, start_method="forkserver")


def nap(seconds):
    time.sleep(seconds * (3 if tfoo.get_local_rank() == 0 else 1))


def balance():
    """The ideal keeps all 8 ranks busy to the end, one of them at a third of the others' speed."""
    rng = random.Random(0)
    naps = [rng.uniform(0.001, 0.1) for _ in range(600)]
    with warm(8) as ranks:
        found = seconds_in_turn({"map": lambda: ranks.map(nap, naps)}, 3)
    return found | {"ideal": sum(naps) / (7 + 1 / 3)}


def plus_one(tensor):
    return tensor + 1


def tensors():
    """Milliseconds for an item of 50 MB. Each result is read."""

    def fresh():
        return (torch.ones(12_500_000) for _ in range(count))

    count = 16
    torch.set_num_threads(1)
    with torch.multiprocessing.get_context("fork").Pool(2) as pool, warm(2) as ranks:
        maps = {
            "pool": lambda: map(torch.sum, pool.imap(plus_one, fresh())),
            "map": lambda: map(torch.sum, ranks.map(plus_one, fresh())),
        }
        return {name: each / count * 1000 for name, each in seconds_in_turn(maps, 5).items()}


def memory():
    """MiB that the last 900,000 of a million items add. The reader pauses after every 100."""

    def sizes():
        caller = psutil.Process()
        others = sum(each.memory_info().rss for each in caller.children(recursive=True))
        return caller.memory_info().rss / MIB, others / MIB

    with warm(2) as ranks:
        for number, _ in enumerate(ranks.map(str, range(1_000_000))):
            if number % 100 == 0:
                time.sleep(0.005)
            if number == 100_000:
                before = sizes()
        after = sizes()
    return {"caller": after[0] - before[0], "agent and ranks": after[1] - before[1]}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
