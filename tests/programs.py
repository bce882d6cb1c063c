"""Seeded random programs that are healthy, and the same with one operation removed.

A program is one list of steps for each rank, cut from a single global order, so it can't deadlock.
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


class Program(NamedTuple):
    size: int
    groups: list[tuple[list[int], str]]  # members, and the one kind of collective that they make
    steps: list[list[tuple]]  # by rank


def healthy(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 4)
    everyone = list(range(size))
    members = [everyone, *(sorted(rng.sample(everyone, rng.randint(2, size))) for _ in range(3))]
    groups = [(ranks, rng.choice(["all_reduce", "barrier", "all_gather"])) for ranks in members]
    steps, present, slow = [[] for _ in everyone], everyone.copy(), 2
    for tag in range(1, rng.randint(8, 30)):
        kind = rng.choices(["collective", "message", "any", "delay", "leave"], [6, 6, 2, 3, 1])[0]
        one, other = rng.sample(present, 2)
        if kind == "collective":
            number = rng.randrange(3)  # the last group is the background threads'
            for rank in members[number] if set(members[number]) <= set(present) else ():
                steps[rank].append(("collective", number, rng.random() < 0.3))
        elif kind == "message":
            steps[one].append(("send", other, rng.random() < 0.3))
            steps[other].append(("recv", one, rng.random() < 0.3))
        elif kind == "any":
            for rank in set(present) - {one}:
                steps[rank].append(("send to any", one, tag))
                steps[one].append(("recv from any", tag))
        elif kind == "delay":
            long = slow > 0 and rng.random() < 0.5  # long enough for the watch to look closely
            slow -= long
            steps[one].append(("sleep", rng.uniform(1.5, 2.5) if long else rng.uniform(0, 0.1)))
        elif len(present) > 2:
            present.remove(one)
    for rank in members[3] if rng.random() < 0.3 else ():
        steps[rank].append(("thread", rng.choice([0, 0.5, 2]), rng.random() < 0.5))
    return Program(size, groups, steps)


def broken(seed):
    """A program, and the rank that lacks an operation. Nobody could name a sender to `any`."""
    program, rng = healthy(seed), random.Random(seed)
    steps = [[step for step in own if step[0] not in ("sleep", "thread")] for own in program.steps]
    kinds = "collective", "send", "recv"
    places = [(r, n) for r, own in enumerate(steps) for n, s in enumerate(own) if s[0] in kinds]
    if not places:
        return broken(seed + 10**6)
    victim, index = rng.choice(places)
    del steps[victim][index]
    return program._replace(steps=steps), victim


def execute(program):
    groups = [None, *(dist.new_group(ranks) for ranks, _ in program.groups[1:])]

    def collective(number, later=False):
        (ranks, kind), value = program.groups[number], torch.ones(1)
        arguments = {"all_reduce": [value], "barrier": []}
        arguments["all_gather"] = [[torch.ones(1) for _ in ranks], value]
        work = getattr(dist, kind)(*arguments[kind], group=groups[number], async_op=later)
        if later:
            work.wait()

    for step in program.steps[tfoo.get_rank()]:
        match step:
            case "collective", number, later:
                collective(number, later)
            case ("send" | "recv") as kind, peer, True:
                getattr(dist, f"i{kind}")(torch.ones(1), peer).wait()
            case ("send" | "recv") as kind, peer, False:
                getattr(dist, kind)(torch.ones(1), peer)
            case "send to any", peer, tag:
                dist.send(torch.ones(1), peer, tag=tag)
            case "recv from any", tag:
                dist.recv(torch.ones(1), tag=tag)
            case "sleep", seconds:
                time.sleep(seconds)
            case "thread", seconds, join:
                thread = threading.Timer(seconds, collective, [3])
                thread.start()
                if join:
                    thread.join()
    return "done"


def run_healthy(seed):
    program = healthy(seed)
    return (
        list(tfoo.launch(execute, (program,), world_size=program.size)) == ["done"] * program.size
    )


RIGHT = "alone", "first in a cycle", "in a cycle"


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
        return "alone" if error.rank == victim else headline
    except Exception as error:
        return repr(error)
    return "no error"


if __name__ == "__main__" and sys.argv[1] == "broken":
    tfoo.launch(execute, (broken(int(sys.argv[2]))[0],))
elif __name__ == "__main__":
    sys.exit(not all(run_healthy(int(seed)) for seed in sys.argv[1:]))
