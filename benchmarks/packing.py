"""What packing a call costs, with no rank running. Prints JSON, with medians in milliseconds."""

import importlib
import itertools
import json
import logging
import os
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from torchfoo._payload.call import Call
from torchfoo._payload.mirror.log_records import Forwarder
from torchfoo._payload.mirror.mirror import MIRROR
from torchfoo._payload.mirror.opener import CallOpener, Wishes
from torchfoo._payload.mirror.packer import CallPacker

CPU = torch.device("cpu")
MODULE = """
import dataclasses
RATE, NAMES, TABLE = 0.1, ["a", "b"], {"a": 1, "b": [2]}
@dataclasses.dataclass
class Config:
    width: int = 8
    def describe(self): return self.width
config = Config()
""" + "".join(f"def function{n}(x=1): return x * RATE\n" for n in range(5))


def empty():
    pass


def milliseconds(step, times):
    spans = []
    for _ in range(times):
        start = time.process_time()
        step()
        spans.append(time.process_time() - start)
    return round(1000 * statistics.median(spans), 4)


def pack_call(packer=None):
    packer = packer or CallPacker(same_host=True, reusable=False)
    packed, _ = packer.pack_call(Call(empty, (), {}), in_place=True)
    packer.confirm(missed=())
    return packed


def first_and_later():
    found = {"first call": milliseconds(pack_call, 1), "later calls": milliseconds(pack_call, 11)}
    packer = CallPacker(same_host=True)
    return {**found, "on live ranks": milliseconds(lambda: pack_call(packer), 21)}


def modules():
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        for n in range(500):
            Path(folder, f"module{n}.py").write_text(MODULE)
        imports = milliseconds(lambda: [__import__(f"module{n}") for n in range(500)], 1)
        sys.modules["module7"].config.width = 16
        return {"importing them": imports, **first_and_later()}


def import_overhead():
    """Each import with the hook, less the same one without it."""
    sources = {"a small module": MODULE, "an empty one after 320 MB": ""}
    sources["320 MB of arrays"] = "import numpy\nCLIPS = [numpy.ones(40_000) for _ in range(1000)]"
    order, names = (
        ["a small module", "320 MB of arrays", "an empty one after 320 MB"],
        itertools.count(),
    )

    def import_new(source):
        Path(folder, f"{(name := f'new{next(names)}')}.py").write_text(source)
        importlib.invalidate_caches()
        return milliseconds(lambda: __import__(name), 1)

    def medians():
        times = {case: 3 if "arrays" in case else 11 for case in order}
        return {
            c: statistics.median(import_new(sources[c]) for _ in range(times[c])) for c in order
        }

    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        hooked = medians()
        MIRROR.stop_watching()
        return {case: round(hooked[case] - plain, 2) for case, plain in medians().items()}


def cells():
    """Each cell defines something, as in IPython's namespace and history."""
    kinds = ("def f{0}(x): return x + {0}", "x{0} = {0}", "import os; y{0} = [os.sep]")
    history = globals()["_ih"] = [kinds[n % 3].format(n) for n in range(5000)]
    for cell in history:
        exec(cell, globals())
    found = first_and_later()
    exec("def f0(x): return -x", globals())
    return {**found, "after a function is edited": milliseconds(pack_call, 1)}


def in_caller():
    packer = CallPacker(same_host=True)
    return {
        "pack_call": milliseconds(lambda: pack_call(packer), 1000),
        "pack a small value": milliseconds(lambda: packer.pack({"loss": 0.5}), 1000),
    }


def in_rank():
    packed, opener = pack_call(), CallOpener(0, pickle.dumps)
    logger, answer = logging.getLogger("benchmark"), opener.pack({"loss": 0.5})
    found = {
        "prepare and open": milliseconds(
            lambda: (opener.prepare(packed, False), opener.open(packed, CPU, Wishes())), 1000
        ),
        "pack a small value": milliseconds(lambda: opener.pack({"loss": 0.5}), 1000),
        "unpack a small value": milliseconds(lambda: opener.unpack(answer, CPU), 1000),
    }
    with open(os.devnull, "w") as nowhere:
        forwarder = Forwarder("benchmark", 0, pickle.dumps)
        for name, handler in (("forwarded", forwarder), ("plain", logging.StreamHandler(nowhere))):
            logger.handlers = [handler]
            found[f"log record, {name}"] = milliseconds(lambda: logger.error("%s", 1), 1000)
    return found


def in_fork(measure):
    """Each measurement changes the process, so each gets its own."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, json.dumps(measure()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        os.waitpid(pid, 0)
        return json.load(answer)


if __name__ == "__main__":
    parts = {"caller": in_caller, "rank": in_rank, "500 modules": modules, "5,000 cells": cells}
    parts["added to an import"] = import_overhead
    print(json.dumps({name: in_fork(measure) for name, measure in parts.items()}))
