"""Calls on ranks that stay alive, in a process of its own: `alive.py NAME [ARGUMENT]`.

Prints JSON. Times are median seconds.
"""

import json
import logging
import multiprocessing
import os
import sys
import time
from contextlib import contextmanager
from statistics import median

import cloudpickle
import torch
from launchers import step, timed

import torchfoo as tfoo

ROUNDS, REPEATS = 7, 200


def nothing():
    pass


def predict(model, batch):
    return batch


def in_turn(calls, repeats=REPEATS):
    """Rounds take the calls in turn, so that a slow spell of the machine hits them all."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name] += [timed(call) for _ in range(repeats)]
    return {name: median(each) for name, each in times.items()}


def serve(pipe):
    while True:
        pipe.send(cloudpickle.loads(pipe.recv_bytes())())


@contextmanager
def bare_pipes(ranks):
    """The least that a call can cost: a pickled function to each process, and a value back."""
    pipes, processes = [], []
    for _ in range(ranks):
        ours, theirs = multiprocessing.Pipe()
        pipes.append(ours)
        processes.append(multiprocessing.get_context("fork").Process(target=serve, args=(theirs,)))
        processes[-1].start()

    def call():
        data = cloudpickle.dumps(nothing)
        for pipe in pipes:
            pipe.send_bytes(data)
        return [pipe.recv() for pipe in pipes]

    yield call
    for process in processes:
        process.kill()


def forever():
    while True:
        yield


def on_caller_seconds(callback):
    """Every rank calls at once, as every process does over the bare pipes."""
    return median(timed(callback) for _ in range(ROUNDS * REPEATS))


def calls(size):
    import ipyparallel

    size = int(size)
    cluster = ipyparallel.Cluster(n=size, log_level=logging.ERROR, profile_dir=os.getcwd())
    with bare_pipes(size) as pipes, cluster as client, tfoo.Ranks(size) as ranks:
        engines, values = client[:], ranks.run(forever)
        kept, batch = ranks.keep(list), torch.ones(8)
        times = in_turn(
            {
                "run": lambda: ranks.run(nothing),
                "run with a tensor": lambda: ranks.run(predict, kept, batch),
                "yield": lambda: next(values),
                "bare pipes": pipes,
                "ipyparallel": lambda: engines.apply_sync(nothing),
                "ipyparallel with a tensor": lambda: engines.apply_sync(predict, None, batch),
            },
            100,
        )
        times |= in_turn({"DDP step": lambda: ranks.run(step)}, 20)
        times["on_caller"] = ranks.run(on_caller_seconds, tfoo.on_caller(nothing))
    return times


def log_seconds():
    start = time.perf_counter()
    for number in range(5000):
        logging.info("step %d", number)
    return (time.perf_counter() - start) / 5000


def records():
    """A record that ends in a file. The rank goes flat out, so the caller's share counts too."""
    logging.basicConfig(filename="records", level=logging.INFO)
    with tfoo.Ranks(1, force=True) as ranks:
        rounds = [(log_seconds(), ranks.run(log_seconds)) for _ in range(ROUNDS)]
    return dict(zip(("plain", "rank"), map(median, zip(*rounds, strict=True)), strict=True))


def real_script():
    """One DDP step of a tiny GPT-2, with no `preload`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def train():
        config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
        model, tokens = tfoo.make_ddp(GPT2LMHeadModel(config)), torch.arange(8)[None]
        optimizer = torch.optim.AdamW(model.parameters())
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    default, warm = (tfoo.parallelize(2, start_method=m)(train) for m in ("spawn", "forkserver"))
    times = {"default": median(timed(default) for _ in range(3))}
    times |= {"first warm": timed(warm), "second warm": timed(warm)}
    return times | {"later warm": median(timed(warm) for _ in range(20))}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
