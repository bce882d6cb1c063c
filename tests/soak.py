"""Calls with a random fault at a random moment: `soak.py [CALLS [SEED]]`.

Fails on a hang, a wrong blame, or a leaked process, file, descriptor or thread.
"""

import atexit
import ctypes
import faulthandler
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter

import psutil
import support
import torch

import torchfoo as tfoo

HANG = 90  # seconds
MOST_RANKS = min(torch.cuda.device_count(), 4) if torch.cuda.device_count() > 1 else 4


def fail():
    raise KeyError("planted")


def kill_agent():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(HANG * 2)


# Each fault, and what the caller must get if it comes in the middle of the function.
FAULTS = {
    "raise": (fail, KeyError),
    "segfault": (lambda: ctypes.string_at(0), tfoo.WorkerDiedError),
    "SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), tfoo.WorkerDiedError),
    "os._exit": (lambda: os._exit(0), tfoo.WorkerDiedError),
    "sys.exit": (lambda: sys.exit(3), tfoo.WorkerDiedError),
    "hang": (lambda: time.sleep(HANG * 2), tfoo.WorkerStuckError),
    "kill the agent": (kill_agent, tfoo.WorkerDiedError),
}
# These come from outside, at a random time from the start of the call to beyond its end.
OUTSIDE = ("SIGKILL from outside", "Ctrl-C")


def strike(fault, victim):
    if tfoo.get_rank() == victim:
        FAULTS[fault][0]()


class OnArrival:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return strike, self.arguments


def work(fault, victim, moment, _):
    print("rank", tfoo.get_rank())
    if moment == "exit" and tfoo.get_rank() == victim:
        atexit.register(FAULTS[fault][0])
    for step in range(5):
        if step == moment and tfoo.get_rank() == victim:
            if fault == "return early":
                return None
            FAULTS[fault][0]()
        tfoo.all_reduce(support.ones(1000))
    return tfoo.get_rank()


def from_outside(fault, victim, delay, done, hit):
    if done.wait(delay):
        return
    if fault == "Ctrl-C":
        hit.append(victim)
        os.kill(os.getpid(), signal.SIGINT)
        return
    try:
        agents = psutil.Process().children()
        ranks = [rank for agent in agents for rank in agent.children()]
        ranks = [rank for rank in ranks if "resource_tracker" not in str(rank.cmdline())]
        with_store = torch.cuda.device_count() > 1  # whose process comes first
        sorted(ranks, key=lambda rank: rank.pid)[victim + with_store].kill()
        hit.append(victim)
    except (IndexError, psutil.Error):  # not there yet, or no longer
        pass


def one_call(rng):
    """Returns what was planted, and whether the outcome was right."""
    size, spawn = rng.randint(2, MOST_RANKS), rng.random() < 0.03
    fault = rng.choice([*FAULTS, *OUTSIDE, *OUTSIDE, "return early", "none"])
    victim, moment = rng.randrange(size), None
    if fault in FAULTS:
        moment = rng.choice(["start", *range(5), "exit"])
        moment = 0 if (fault, moment) == ("hang", "start") else moment
    elif fault == "return early":
        moment = rng.randrange(5)
    arguments = fault, victim, moment, OnArrival(fault, victim) if moment == "start" else None
    options = {"timeout": 2 if fault == "hang" else 3600, "grace_period": 1, "show_ranks": []}
    options["start_method"] = "spawn" if spawn else "forkserver"
    done, hit = threading.Event(), []
    delay = rng.uniform(0, 5 if spawn else 0.05 * size)
    outsider = threading.Thread(target=from_outside, args=(fault, victim, delay, done, hit))
    try:
        try:
            if fault in OUTSIDE:
                outsider.start()
            outcome = list(tfoo.launch(work, arguments, world_size=size, **options))
        finally:
            done.set()
            if outsider.ident:
                outsider.join()
    except BaseException as error:
        outcome = error
    if outsider.ident:
        outsider.join()
    blamed = getattr(getattr(outcome, "__cause__", None) or outcome, "rank", None)
    succeeded = outcome == list(range(size))
    if fault == "Ctrl-C" and hit:
        right = isinstance(outcome, KeyboardInterrupt)
    elif fault == "kill the agent":
        right = isinstance(outcome, tfoo.WorkerDiedError) and "agent" in str(outcome)
        right |= succeeded and moment == "exit"
    elif hit:  # it may have returned already
        right = succeeded or (isinstance(outcome, tfoo.WorkerDiedError) and blamed == victim)
    elif moment in (None, "exit"):
        right = succeeded
    elif moment == "start" and fault in ("raise", "sys.exit"):
        right = isinstance(outcome, tfoo.LaunchError) and f"rank {victim} " in str(outcome)
    else:
        kind = tfoo.WorkerStuckError if fault == "return early" else FAULTS[fault][1]
        right = type(outcome) is kind and blamed == victim
    if not right:
        print(f"WRONG: {fault} on rank {victim} of {size}, at {moment}: {outcome!r}")
    return fault, right


def map_item(item, at, fault, caller):
    if item == at and fault == "Ctrl-C":
        os.kill(caller, signal.SIGINT)
        time.sleep(HANG * 2)
    elif item == at and fault == "collective":
        torch.distributed.all_reduce(support.ones())
    elif item == at and fault in FAULTS:
        FAULTS[fault][0]()
    time.sleep(0.005 * (item % 17 == 0))
    return item


def one_map(rng):
    """The results up to the fault must come, and ranks that survive it must still work."""
    dying = ["segfault", "SIGKILL", "os._exit"]
    errors = {"raise": KeyError, "sys.exit": SystemExit, "Ctrl-C": KeyboardInterrupt}
    errors |= dict.fromkeys(dying, tfoo.WorkerDiedError)
    harmless = ["none", "collective"]  # an item is a world of one, so it may call a collective
    fault, at = rng.choice([*errors, "break", *harmless]), rng.randrange(300)
    found, outcome = [], None
    size = rng.randint(2, MOST_RANKS)
    with tfoo.Ranks(size, start_method="forkserver") as ranks:
        kept = ranks.keep(int, 1)
        try:
            for value in ranks.map(map_item, range(300), (at, fault, os.getpid())):
                if fault == "break" and value == at:
                    break
                found.append(value)
                if fault not in dying and rng.random() < 0.02:
                    ranks.run(tfoo.barrier)
        except BaseException as error:
            outcome = error
        right = type(outcome) is errors.get(fault, type(None))
        count = len(found) if fault == "Ctrl-C" else 300 if fault in harmless else at
        right &= found == list(range(count))
        if fault in dying:
            right &= ranks.closed and f"item {at} " in str(outcome)
        else:
            right &= ranks.run(tfoo.all_reduce, kept, "sum") == size
    if not right:
        print(f"WRONG: map with {fault} at {at} on {size} ranks: {len(found)} came, {outcome!r}")
    return f"map: {fault}", right


def count_up():
    number = 0
    while True:
        yield (number := number + 1)


def growth(repeats=100_000):
    """What many calls and yields add to the caller, the agent and the ranks."""

    def held():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(p.memory_info().rss for p in family) / 2**20, sum(p.num_fds() for p in family)

    def use(times):
        for number in range(times):
            next(values)
            ranks.run(lambda note, number=number: note(number), tfoo.on_caller(str))

    with tfoo.Ranks(2, start_method="forkserver") as ranks:
        values = ranks.run(count_up)
        use(repeats // 20)
        before = held()
        use(repeats)
        memory, fds = (after - then for after, then in zip(held(), before, strict=True))
    print(f"{repeats} calls and as many yields add {memory:.1f} MiB and {fds} descriptors")
    return memory > 5 or fds > 0


def abandon(rng):
    """Leave a generator or a `Ranks` to the collector, or kill their caller."""
    how = rng.choices(["generator", "Ranks", "killed caller"], [10, 10, 1])[0]
    if how == "generator":
        next(tfoo.parallelize(rng.randint(2, MOST_RANKS), start_method="forkserver")(count_up)())
    elif how == "Ranks":
        next(tfoo.Ranks(rng.randint(2, MOST_RANKS), start_method="forkserver").run(count_up))
    else:
        code = "import os, torchfoo; ranks = torchfoo.Ranks(2); os.kill(os.getpid(), 9)"
        support.run(sys.executable, "-c", code, check=False)
        support.until(lambda: not support.leftovers(), 20)
    return f"abandoned: {how}", True


def main(calls=500, seed=0):
    def held():
        """All that a call could leak. The caller has two descriptors for each warm agent."""
        fds = psutil.Process().num_fds() - 2 * len(support.warm_agents())
        files = set(os.listdir(folder)) - {"inductor"}
        return support.leftovers(), files, fds, threading.active_count()

    support.adopt_orphans()
    warnings.simplefilter("ignore")
    rng, planted, wrong, leaks, slowest = random.Random(seed), Counter(), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
        before = held()
        for _ in range(calls):
            faulthandler.dump_traceback_later(HANG, exit=True)
            start = time.monotonic()
            fault, right = rng.choices([one_call, one_map, abandon], [7, 2, 1])[0](rng)
            slowest = max(slowest, time.monotonic() - start)
            planted[fault] += 1
            wrong += not right
            if (after := held()) != before:
                print(f"LEAK: after {fault}: from {before} to {after}")
                leaks, before = leaks + 1, after
    print(", ".join(f"{fault}: {count}" for fault, count in planted.most_common()))
    print(f"{calls} calls, seed {seed}: no hang, {wrong} wrong, {leaks} leaks;", end=" ")
    print(f"the slowest took {slowest:.1f} s")
    faulthandler.cancel_dump_traceback_later()
    return growth(200 * calls) or bool(wrong or leaks)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
