"""What it costs to bring a call's changes back, on two live ranks. Prints JSON, with medians.

With `--copies` the calls have `in_place=False`.
"""

import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchfoo as tfoo

GIB = 1 << 30
UNUSED = """
import numpy
ARRAY, ROWS = numpy.ones(1 << 24), [{"text": str(n)} for n in range(100_000)]
"""


def seconds(step, times):
    spans = []
    for _ in range(times):
        start = time.perf_counter()
        step()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans)


def in_turns(ranks, copies, func, argument, unit):
    """The first rounds don't count, since memory is slow as long as it has never been used."""
    calls = [functools.partial(each.run, func, argument) for each in (ranks, copies)]
    calls.append(unit)
    rounds = [[seconds(call, 1) for call in calls] for _ in range(10)][3:]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(("call, s", "call on copies, s", "one pass, s"), medians, strict=True))


def read(data):
    return data.sum().item()


def data_set(ranks, copies):
    data = torch.ones(GIB // 4)
    return in_turns(ranks, copies, read, data, unit=data.sum)


def small_items(ranks):
    kinds = {
        "numbers": lambda n: n + 0.5,
        "tuples": lambda n: (n, str(n)),
        "dicts": lambda n: {"id": n, "text": str(n)},
    }
    found = {}
    for name, make in kinds.items():
        items = list(map(make, range(10**6)))
        found[f"{name}, s"] = seconds(lambda items=items: ranks.run(len, items), 5)
    return found


def change(model):
    for parameter in model.parameters():
        parameter.data += 1


def changed_model(ranks, copies):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(64)))

    def clone():
        return [each.clone() for each in model.parameters()]

    return in_turns(ranks, copies, change, model, unit=clone)


def steps(model, optimizer):
    while True:
        yield 0.5


def yields(ranks):
    models = {
        "one layer": nn.Linear(8, 8),
        "500 layers": nn.Sequential(*(nn.Linear(8, 8) for _ in range(500))),
        "256 MiB": nn.Linear(8192, 8192),
    }
    found = {}
    for name, model in models.items():
        values = ranks.run(steps, model, torch.optim.Adam(model.parameters()))
        next(values)
        found[f"{name}, ms"] = 1000 * seconds(values.__next__, 2000)
        values.close()
    return found


def append(rows):
    rows.append({})


def one_append(ranks, copies):
    rows = [{"text": f"t{n}", "label": n} for n in range(500_000)]
    return in_turns(ranks, copies, append, rows, unit=rows.copy)


def counting(rows, progress):
    while True:
        progress["step"] += 1
        yield 0.5


def beside_unused_data(ranks):
    rows = [{"text": str(n), "label": n} for n in range(100_000)]
    values = ranks.run(counting, rows, {"step": 0})
    next(values)
    found = {"a yield that counts a step, ms": 1000 * seconds(values.__next__, 2000)}
    values.close()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "unused.py").write_text(UNUSED)
        sys.path.insert(0, folder)
        __import__("unused")
        ranks.run(empty)
        found["an empty call, ms"] = 1000 * seconds(lambda: ranks.run(empty), 2000)
        del sys.modules["unused"], sys.path[0]
    return found


def empty():
    pass


def main():
    options = {"devices": "cpu", "in_place": "--copies" not in sys.argv}
    with tfoo.Ranks(2, **options) as ranks:
        found = {"empty call": {"ms": 1000 * seconds(lambda: ranks.run(empty), 3000)}}
        found["yield"] = yields(ranks)
        found["beside unused data"] = beside_unused_data(ranks)
        found["a million items"] = small_items(ranks)
        with tfoo.Ranks(2, devices="cpu", in_place=False) as copies:
            found["one append to 500,000 dicts"] = one_append(ranks, copies)
            found["1 GiB, only read"] = data_set(ranks, copies)
            found["1 GiB model, changed"] = changed_model(ranks, copies)
    print(json.dumps({k: {n: round(v, 3) for n, v in each.items()} for k, each in found.items()}))


if __name__ == "__main__":
    main()
