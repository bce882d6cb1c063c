"""Seeded random programs that are healthy, and the same with an operation missing, stray or odd.

A program is one list of steps for each rank, cut from a single global order, so it can't deadlock.
On GPUs the programs also queue long kernels, use side streams, and leave results unread.
Run as a script under torchrun: `programs.py SEED...`, or `programs.py broken SEED`.
"""

import random
import re
import sys
import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

import torchfoo as tfoo

GPUS = torch.cuda.device_count()
SLOW = ("delay", "thread", "uneven")  # left out of programs that have a short timeout
KINDS = ["all_reduce", "barrier", "all_gather"]
WAYS = ["plain", "plain", "async", *["unread", "side stream"] * (GPUS > 1)]


class Program(NamedTuple):
    size: int
    groups: list[tuple[list[int], str]]  # members, and the one kind of collective that they make
    steps: list[list[tuple]]  # by rank


def healthy(seed):
    rng = random.Random(seed)
    size = rng.randint(2, min(GPUS, 4) if GPUS > 1 else 4)
    everyone = list(range(size))
    members = [everyone, *(sorted(rng.sample(everyone, rng.randint(2, size))) for _ in range(3))]
    groups = [(ranks, rng.choice(KINDS)) for ranks in members]
    steps, present, slow = [[] for _ in everyone], everyone.copy(), 2
    for tag in range(1, rng.randint(8, 30)):
        kind = rng.choices(["collective", "message", "any", "delay", "leave"], [6, 6, 2, 3, 1])[0]
        if kind == "any" and GPUS > 1:  # nccl has no receive from any source
            kind = "queued work"
        one, other = rng.sample(present, 2)
        if kind == "collective":
            number = rng.randrange(3)  # the last group is the background threads'
            for rank in members[number] if set(members[number]) <= set(present) else ():
                steps[rank].append(("collective", number, rng.choice(WAYS)))
        elif kind == "message":
            steps[one].append(("send", other, rng.random() < 0.3))
            steps[other].append(("recv", one, rng.random() < 0.3))
        elif kind == "any":
            for rank in set(present) - {one}:
                steps[rank].append(("send to any", one, tag))
                steps[one].append(("recv from any", tag))
        elif kind in ("delay", "queued work"):
            long = slow > 0 and rng.random() < 0.5  # long enough for the watch to look closely
            slow -= long
            steps[one].append((kind, rng.uniform(1.5, 2.5) if long else rng.uniform(0, 0.1)))
        elif len(present) > 2:
            present.remove(one)
    for rank in members[3] if rng.random() < 0.3 else ():
        steps[rank].append(("thread", rng.choice([0, 0.5, 2]), rng.random() < 0.5))
    for own in steps if rng.random() < 0.2 else ():  # unlike sizes, while rank 0 is away
        own.insert(0, ("uneven", 2.5))
    return Program(size, groups, steps)


def broken(seed):
    """A program, and the rank that lacks an operation. Nobody could name a sender to `any`."""
    program, rng = healthy(seed), random.Random(seed)
    steps = [[step for step in own if step[0] not in SLOW] for own in program.steps]
    kinds = "collective", "send", "recv"
    places = [(r, n) for r, own in enumerate(steps) for n, s in enumerate(own) if s[0] in kinds]
    if not places:
        return broken(seed + 10**6)
    victim, index = rng.choice(places)
    if program.size == 2 and rng.random() < 0.5:  # the other rank makes a stray collective
        stray = "collective", rng.randrange(3), rng.choice(WAYS)
        steps[1 - victim].insert(rng.randint(0, len(steps[1 - victim])), stray)
    else:
        del steps[victim][index]
    return program._replace(steps=steps), victim


def swapped(seed):
    """A healthy program, and then one rank makes another collective than the rest do."""
    program, rng = healthy(seed), random.Random(seed)
    victim, (odd, usual) = rng.randrange(program.size), rng.sample(KINDS, 2)
    if GPUS > 1 and {odd, usual} == {"all_reduce", "barrier"}:  # under nccl those are one
        odd = "all_gather"
    steps = [[step for step in own if step[0] not in SLOW] for own in program.steps]
    for rank, own in enumerate(steps):
        own.append(("any kind", odd if rank == victim else usual, rng.choice(WAYS)))
    return program._replace(steps=steps), victim


def execute(program):
    groups = [None, *(dist.new_group(ranks) for ranks, _ in program.groups[1:])]
    device, sums = tfoo.current_device(), []

    def one():
        return torch.ones(1, device=device)

    def collective(number, way="plain", other_kind=None):
        if way == "side stream":
            with torch.cuda.stream(torch.cuda.Stream()):
                return collective(number, "unread", other_kind)
        (ranks, kind), value = program.groups[number], one()
        if other_kind:  # of unlike sizes, since nccl may finish a mismatch of equal ones
            kind, value = other_kind, one().repeat(100 * (1 + KINDS.index(other_kind)))
        arguments = {"all_reduce": [value], "barrier": []}
        arguments["all_gather"] = [[value.clone() for _ in ranks], value]
        work = getattr(dist, kind)(*arguments[kind], group=groups[number], async_op=way == "async")
        if way == "async":
            work.wait()
        if kind == "all_reduce":
            sums.append((value[0].item() if way == "plain" else value, len(ranks)))

    for step in program.steps[tfoo.get_rank()]:
        match step:
            case "collective", number, way:
                collective(number, way)
            case "any kind", kind, way:
                collective(0, way, kind)
            case "uneven", seconds:
                rank, size = tfoo.get_rank(), program.size
                time.sleep(seconds * (rank == 0))
                sizes, sent = range(1, size + 1), one().repeat((rank + 1) * size)
                dist.all_to_all_single(one().repeat(sum(sizes)), sent, [*sizes], [rank + 1] * size)
            case ("send" | "recv") as kind, peer, True:
                getattr(dist, f"i{kind}")(one(), peer).wait()
            case ("send" | "recv") as kind, peer, False:
                getattr(dist, kind)(one(), peer)
            case "send to any", peer, tag:
                dist.send(one(), peer, tag=tag)
            case "recv from any", tag:
                dist.recv(one(), tag=tag)
            case "delay", seconds:
                time.sleep(seconds)
            case "queued work", seconds:
                torch.cuda._sleep(int(seconds * 1e9))
            case "thread", seconds, join:
                thread = threading.Timer(seconds, collective, [3])
                thread.start()
                if join:
                    thread.join()
    return sums[:]


def run_healthy(seed):
    program = healthy(seed)
    results = tfoo.launch(execute, (program,), world_size=program.size)
    return all(total == expected for sums in results for total, expected in sums)


RIGHT = "alone", "alone, at the timeout", "first in a cycle", "in a cycle"


def run_broken(seed):
    """How the error names the right rank, as one of `RIGHT`, or else the error's text."""
    program, victim = broken(seed)
    try:
        tfoo.launch(execute, (program,), world_size=program.size, timeout=3)
    except tfoo.WorkerStuckError as error:
        headline = str(error).partition("\n")[0]
        if "wait for each other" in headline:  # then each waits for the next, and none is first
            named = re.findall(r"\d+", re.sub(r" on \S+", "", headline))
            if error.rank == victim:
                return "first in a cycle"
            return "in a cycle" if str(victim) in named else headline
        if error.rank != victim:
            return headline
        return "alone, at the timeout" if "past the timeout" in headline else "alone"
    except Exception as error:
        return repr(error)
    return "no error"


def run_swapped(seed):
    """Whether the error comes with no timeout, and lists the odd rank's operation."""
    program, victim = swapped(seed)
    try:
        tfoo.launch(execute, (program,), world_size=program.size, timeout=60, grace_period=1)
    except tfoo.WorkerStuckError as error:
        return f"  rank {victim}: {program.steps[victim][-1][1]}" in str(error)
    return False


if __name__ == "__main__" and sys.argv[1] == "broken":
    tfoo.launch(execute, (broken(int(sys.argv[2]))[0],))
elif __name__ == "__main__":
    sys.exit(not all(run_healthy(int(seed)) for seed in sys.argv[1:]))
