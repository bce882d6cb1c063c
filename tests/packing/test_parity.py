"""What is right on one rank is right on two, or is named."""

import sys
import threading
import zipapp

import parity
import pytest
import torch
from support import run, write
from torch import nn

import torchfoo as tfoo
from torchfoo._mirror.packer import CallPacker
from torchfoo._pickling.parcel import to_bytes
from torchfoo._world.invocation import Call


@pytest.mark.parametrize("program", parity.programs("packing/programs.txt"))
def test_two_ranks_give_what_the_plain_call_gives(program):
    parity.check(program)


def test_what_an_import_works_out_stays_the_ranks_own():
    with parity.new_script() as script:
        found = script('''
            module("conf", """
                import types
                RANK = int(os.environ.get("RANK", 0))
                cfg, TABLE = types.SimpleNamespace(rank=RANK, lr=0.1), {"rank": RANK}
            """)
            module("plugin", "import conf; conf.SEEN = conf.RANK")
            import conf, plugin
            from conf import cfg, TABLE
            cfg.lr = TABLE["lr"] = 0.5
            ranks = tfoo.launch(lambda: (conf.RANK + conf.SEEN, vars(cfg), TABLE), world_size=2)
        ''')
    assert found["ranks"][1] == (2, {"rank": 1, "lr": 0.5}, {"rank": 1, "lr": 0.5})


def test_unchanged_state_and_unused_data_are_not_sent():
    with parity.new_script() as script:
        found = script("""
            module("data", "TABLE, WEIGHTS = list(range(10**5)), torch.ones(10**6)")
            import data
            DATA, ROWS = torch.ones(10**6), list(range(10**5))
            def unused(): return DATA, ROWS
            def main(): return len(data.TABLE), globals()["unu" + str(1)]
        """)
        packed = CallPacker(True).pack_call(Call(found["main"], (), {}))
    assert len(to_bytes(packed.parcel)) + len(packed.spares["__main__"][2]) < 50_000


EARLY = """
    import conf
    conf.LR, conf.cfg.lr, conf.Defaults.epochs = 0.5, 0.6, 7
    conf.OPTIONS.update(decay=1)
    import train
    train.STEPS = 3
    import torch
    torch.nn.Tanh.extra_repr = lambda self: "patched"
    from conf import cfg
    print(*train.torchfoo.launch(lambda: (*train.read(), cfg.lr, torch.nn.Tanh()), world_size=2)[1])
"""


@pytest.mark.parametrize("way", ["-c", "cProfile", "zipapp"])
def test_changes_travel_with_no_source_and_from_before_torchfoos_import(way):
    conf = """
        import os, types
        RANK = int(os.environ.get("RANK", 0))
        LR = 0.1
        OPTIONS = {"decay": 0}
        cfg = types.SimpleNamespace(lr=0.1)
        class Defaults:
            epochs = 1
    """
    train = """
        import conf, torch, torchfoo
        STEPS, DOUBLE = 1, 2 * conf.LR
        def read():
            tanh = repr(torch.nn.Tanh())
            return conf.RANK, DOUBLE, conf.OPTIONS, conf.Defaults.epochs, STEPS, tanh
    """
    folder = "app/" if way == "zipapp" else ""
    write(conf, f"{folder}conf.py", prelude="")
    write(train, f"{folder}train.py", prelude="")
    main = write(EARLY, f"{folder}__main__.py", prelude="")
    if way == "zipapp":
        zipapp.create_archive("app")
    commands = {
        "-c": ["-c", main.read_text()],
        "cProfile": ["-m", "cProfile", "-o", "profile", main],
        "zipapp": ["app.pyz"],
    }
    done = run(sys.executable, *commands[way])
    assert done.stdout == "1 1.0 {'decay': 1} 7 3 Tanh(patched) 0.6 Tanh(patched)\n"
    assert done.stderr == ""


def test_an_optimizer_that_has_lost_its_model_is_named(recwarn):
    train = tfoo.parallelize(2)(lambda model, optimizer: model)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model = train(model, optimizer)
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match="SGD optimizer belong to nothing else") as caught:
        train(model, optimizer)
    assert caught[0].filename == __file__


def test_a_gradient_that_would_stop_at_the_copy_is_named(recwarn):
    total = tfoo.parallelize(2)(lambda batch: batch["x"].sum().item())
    doubled = 2 * torch.ones(3, requires_grad=True)
    assert total({"x": doubled.detach()}) == 6
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match=r"shape \(3,\).*autograd graph.*detach\(\)"):
        assert total({"x": doubled}) == 6


@pytest.mark.parametrize("mode", ["w", "a", "r+", "wb", "rb+"])
def test_a_file_that_is_open_for_writing_is_refused(mode):
    with open(write("", "notes"), mode) as file, pytest.raises(TypeError) as error:
        tfoo.parallelize(2)(lambda log: None)(file)
    error.match(r"argument 'log' can't be pickled: it is open for writing.*tfoo\.on_caller")


def test_a_handle_that_the_caller_put_in_a_module_is_named(module):
    module("tracking", "writer = None\ndef is_on(): return writer is not None")
    import tracking

    tracking.writer = threading.Lock()
    with pytest.warns(RuntimeWarning, match=r"tracking\.writer is a lock.*tfoo\.on_caller"):
        assert tfoo.parallelize(2)(lambda: tracking.is_on())() is False
