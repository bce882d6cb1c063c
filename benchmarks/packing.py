"""What packing a call costs, with no rank running. Prints JSON, with medians in milliseconds."""

import importlib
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
from torchfoo._payload.mirror.changes import Comparison
from torchfoo._payload.mirror.log_records import Forwarder
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._payload.mirror.unpacker import CallUnpacker, UnpackOptions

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
    packing = packer.pack_call(Call(empty, (), {}), in_place=True, control=None)
    packed = next(packing).call
    if packed.import_request:  # answer as a rank whose imports have the caller's values
        packed = packing.send([pickle.dumps(Comparison({}, set(), {}))]).call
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


def module_data():
    """The first call hashes all of it, in the caller and in each rank."""
    sources = {
        "1 GiB of arrays": "import numpy\nDATA = [numpy.ones(1 << 24) for _ in range(8)]",
        "100,000 dicts": "DATA = [{'text': str(n), 'label': n} for n in range(100_000)]",
    }
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        for case, source in sources.items():
            Path(folder, "data.py").write_text(source)
            importlib.invalidate_caches()
            __import__("data")
            found[case] = milliseconds(pack_call, 3)
            del sys.modules["data"]
    return found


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
    packed, unpacker = pack_call(), CallUnpacker(0, pickle.dumps)
    logger, answer = logging.getLogger("benchmark"), unpacker.pack({"loss": 0.5})
    found = {
        "prepare and open": milliseconds(
            lambda: (unpacker.prepare(packed, False), unpacker.open(packed, CPU, UnpackOptions())),
            1000,
        ),
        "pack a small value": milliseconds(lambda: unpacker.pack({"loss": 0.5}), 1000),
        "unpack a small value": milliseconds(lambda: unpacker.unpack(answer, CPU), 1000),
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
    parts["module data"] = module_data
    print(json.dumps({name: in_fork(measure) for name, measure in parts.items()}))
