"""One packer and one unpacker serve many calls. The unpacker has a process of its own."""

import os
import pickle
import subprocess
import sys
from functools import partial

import parity
import pytest
import torch

from torchfoo._caller import control
from torchfoo._payload.call import Call
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._payload.pickling.payloads import to_bytes
from torchfoo._protocol.messages import Payload

CPU = torch.device("cpu")
SERVER = """
import pickle, sys, types, torch
from torchfoo._payload.mirror.unpacker import CallUnpacker
from torchfoo._payload.mirror.unpacker import UnpackOptions
from torchfoo._payload.pickling.payloads import to_bytes

records, cpu, sys.modules["kept"] = [], torch.device("cpu"), types.ModuleType("kept")
unpacker, source, sink = CallUnpacker(0, records.append), sys.stdin.buffer, sys.stdout.buffer
while source.peek(1):
    packed, value = pickle.load(source)
    try:
        unpacker.prepare(packed, False)
        if packed.import_request:
            sink.write(pickle.dumps(unpacker.compare(packed, cpu)))
            sink.flush()
            continue
        call = unpacker.open(packed, cpu, UnpackOptions()).call
        extra = [unpacker.unpack(value, cpu)] if value else []
        answer = call.func(*call.args, *extra)
    except Exception as error:
        answer = error
    sink.write(pickle.dumps((to_bytes(unpacker.pack(answer)), len(records))))
    sink.flush()
    records.clear()
"""


class Rank:
    def __init__(self):
        self.packer = CallPacker(same_host=True)
        env = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}  # as a rank's
        command = [sys.executable, "-c", SERVER]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, env=env)

    def ask(self, packed, value):
        packed = packed._replace(payload=Payload(to_bytes(packed.payload)))
        self.process.stdin.write(pickle.dumps((packed, value)))
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def run(self, func, *args, send=None):
        packing = self.packer.pack_call(Call(func, args, {}), False, partial(control.ask, []))
        packed = next(packing).call
        while packed.import_request:
            packed = packing.send([self.ask(packed, None)]).call
        answer, self.records = self.ask(packed, send and self.packer.pack(send))
        self.packer.confirm(missed=())
        if isinstance(value := self.packer.unpack(Payload(answer)), Exception):
            raise value
        return value


@pytest.fixture
def script():
    """Runs code as a script that has `rank.run`, and `keep()` for the rank's own storage."""
    rank = Rank()
    with rank.process, parity.new_script() as run:
        run("import importlib, logging, pytest, sys, threading")["rank"] = rank
        run("def keep(): return sys.modules['kept']")
        yield run


@pytest.mark.slow
def test_kept_objects_follow_the_callers_definitions_and_modules(script):
    script("""
        import types
        SCALE, cfg, BIG = 1, types.SimpleNamespace(shift=0), [0] * 10**5
        def helper(): return 1
        class Net:
            def run(self): return helper() * SCALE + cfg.shift + BIG[0]
        rank.run(lambda: setattr(keep(), "net", Net()))
        assert rank.run(lambda: isinstance(keep().net, Net))
        assert type(rank.run(lambda: keep().net)) is Net
        def step(): return keep().net.run()
        def helper(): return 2
        assert rank.run(step) == 2
        SCALE = 10
        assert rank.run(step) == 20
        cfg.shift = 3
        assert rank.run(step) == 23
        BIG = [100] * 10**5
        assert rank.run(step) == 123
        old = Net
        class Net: pass
        assert rank.run(lambda: (isinstance(keep().net, Net), Net)) == (False, Net)
        assert type(rank.run(lambda: keep().net)) is old

        # torch.compile's work is kept on the code object
        rank.run(lambda: setattr(keep(), "code", helper.__code__))
        assert rank.run(lambda: keep().code is helper.__code__)

        # a value in mid-call resets nothing
        use = lambda sent=None: (type(sent[0]) is Net, sent[1]())
        assert rank.run(use, send=(Net(), lambda: SCALE)) == (True, 10)

        module("conf", "LR = 1")
        import conf
        read = lambda: conf.LR
        conf.LR = 2
        assert rank.run(read) == 2
        conf.LR = 1
        assert rank.run(read) == 1
        module("conf", "LR = 333")
        importlib.reload(conf)
        assert rank.run(read) == 333

        with monkeypatch.context() as patch:
            patch.setattr(nn.Tanh, "extra_repr", lambda self: "patched")
            assert rank.run(lambda: repr(nn.Tanh())) == "Tanh(patched)"
        assert rank.run(lambda: repr(nn.Tanh())) == "Tanh()"
    """)


@pytest.mark.slow
def test_settings_and_random_state_follow_and_failures_spoil_nothing(script):
    script("""
        from torchfoo._payload.mirror import random_state
        def look():
            modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
            return *modes, torch.is_grad_enabled(), logging.getLogger("app").level
        for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.no_grad()):
            with mode:
                assert rank.run(look) == rank.run(look) == look()
            assert rank.run(look) == look()

        log, handler = logging.getLogger("app"), logging.Handler()
        monkeypatch.setattr(log, "propagate", False)
        log.addHandler(handler)
        for level in (logging.INFO, logging.DEBUG, logging.NOTSET):
            log.setLevel(level)
            assert rank.run(look) == look()
            rank.run(lambda: log.error("once"))
            assert rank.records == 1
        log.removeHandler(handler)
        assert rank.run(lambda: log.handlers) == []

        draw = lambda: torch.rand(1).item()
        torch.manual_seed(0)
        first = rank.run(draw)
        assert rank.run(draw) != first
        rank.packer.random_state_sync.continue_from(rank.run(random_state.capture))
        rank.run(lambda: torch.manual_seed(5) and None)
        assert rank.run(lambda: torch.initial_seed()) == 5
        torch.manual_seed(0)
        assert rank.run(draw) == first

        class Broken:
            def __reduce__(self): return int, ("no number",)
        class Fine:
            broken, value = Broken(), 1
        with pytest.raises(TypeError, match="can't be pickled"):
            rank.run(print, threading.Lock(), Fine)
        with pytest.raises(ValueError, match="no number"):
            rank.run(print, Fine)
        Fine.broken = None
        assert type(rank.run(Fine)) is Fine and rank.run(lambda: Fine.value) == 1
    """)


@pytest.mark.slow
def test_calls_with_new_lambdas_leave_nothing_on_either_side(script):
    script("""
        import gc, os
        def count():
            gc.collect()
            return len(gc.get_objects()), len(os.listdir("/dev/fd"))
        def after(calls):
            for n in range(calls):
                assert rank.run(lambda x: x + n, torch.zeros(5000))[0] == n
            return *count(), *rank.run(count)
        before, later = after(50), after(500)
        growth = [b - a for a, b in zip(before, later)]
        assert max(growth[::2]) < 200 and growth[1::2] == [0, 0], growth
    """)


def test_a_small_value_needs_no_file():
    packer, value = CallPacker(same_host=True), {"loss": 0.5, "x": torch.arange(1000)}
    payload = packer.pack(value)
    assert isinstance(payload.content, bytes)
    torch.testing.assert_close(packer.unpack(payload), value)
