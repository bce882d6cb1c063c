"""What is right on one rank is right on two, or is named."""

import os
import re
import sys
import threading
import types
import zipapp
from concurrent.futures import ThreadPoolExecutor

import parity
import pytest
import torch
from support import run, write
from torch import nn

import torchfoo as tfoo


@pytest.mark.parametrize("program", parity.programs("payload/mirror/programs.txt"))
def test_two_ranks_give_what_the_plain_call_gives(program):
    parity.check(program)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` is new in Python 3.15")
def test_lazy_imports_stay_lazy_and_work_in_a_rank():
    program = """
        module("noisy", "open('imported', 'w').close()")
        module("conf", '''
            lazy import noisy
            lazy from fractions import Fraction
            TOP = 1
            def half(): return Fraction(TOP, 2) if TOP else noisy
        ''')
        for name in ("__init__", "one", "two", "deep/__init__", "deep/three"):
            module(f"pkg/{name}", f"NAME = {name!r}")
        lazy import conf, noisy, not_installed, pkg.one, pkg.two
        lazy import pkg.deep.three as three
        lazy from conf import half
        conf.TOP = 3
        def unused(): return noisy
        def main():
            try: not_installed.run()
            except ImportError as error: missing = error.name
            return str(half()), pkg.one.NAME, pkg.two.NAME, three.NAME, missing
        results = list(tfoo.launch(main, world_size=2))
    """
    with parity.new_script() as run_source:
        results = run_source(program)["results"]
    assert results == [("3/2", "one", "two", "deep/three", "not_installed")] * 2
    assert not os.path.exists("imported")


@pytest.mark.usefixtures("start_method")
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


def test_data_that_the_call_does_not_reach_is_not_sent(caplog):
    with parity.new_script() as script:
        found = script("""
            module("data", "N, TABLE, WEIGHTS = 1, list(range(10**5)), torch.ones(10**6)")
            import data
            DATA, ROWS = torch.ones(10**6), list(range(10**5))
            def unused(): return DATA, ROWS
            def main(): return data.N, globals()["unu" + str(1)]
        """)
        with caplog.at_level("DEBUG", "torchfoo"), pytest.raises(KeyError, match="unu1"):
            tfoo.parallelize(2)(found["main"])()
    assert int(re.search(r"packed main: (\d+) bytes", caplog.text)[1]) < 50_000
    assert "control process" not in caplog.text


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
@pytest.mark.slow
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
    train = tfoo.parallelize(2, in_place=False)(lambda model, optimizer: model)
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


def test_a_global_that_the_call_cannot_reach_never_fails_it():
    with parity.new_script() as script:
        script('''
            module("app", """
                import numpy
                class Broken:
                    def __reduce__(self): return int, ("no number",)
                cache, lock, LR = None, None, 1
                def rate(): return LR
                def uses_cache(): return cache
            """)
            import app, pytest, threading
            app.cache, app.lock, app.LR = app.Broken(), threading.Lock(), 2
            with tfoo.Ranks(2) as ranks:
                assert ranks.run(app.rate) == 2
                with pytest.warns(RuntimeWarning, match="app.cache, and keeps.*no num") as told:
                    assert ranks.run(app.uses_cache) is None
                assert len(told) == 1
        ''')


def test_a_change_that_no_name_leads_to_still_travels():
    parity.check("""
module("conf", "import numpy\\ncfg, A, W = {'width': 1}, numpy.zeros(3), torch.zeros(10**5)")
module("net", "import conf\\ndef build(): return conf.cfg, conf.A.sum(), conf.W.sum().item()")
import conf, net, pkgutil
conf.cfg["width"], conf.A[0], conf.W[5] = 8, 1, 1
args = (["net:build"],)
def main(config): return pkgutil.resolve_name(config[0])()
""")


def test_data_inside_a_library_or_among_very_many_objects_is_compared_whole():
    parity.check('''
module("data", """
    import functools, numpy
    ROWS = [{"x": [n]} for n in range(30_000)]
    scale = functools.partial(numpy.multiply, numpy.ones(10**5))
    def read(): return ROWS[-1], scale(1).sum()
""")
import data
data.ROWS[-1]["x"].append(0)
data.scale.args[0][12345] = 0
def main(): return data.read()
''')


def test_random_keys_come_from_the_caller_and_per_rank_keys_stay():
    with parity.new_script() as script:
        script('''
            module("place", "RANK = tfoo.get_rank()")
            module("derived", "from place import RANK\\nNAME = f'rank{RANK}'")
            module("paths", """
                import dataclasses, pathlib, uuid
                import place
                OUT = pathlib.Path(os.environ.get("NOT_SET", "runs"), uuid.uuid4().hex)
                CODES, SHARE = torch.randn(3), torch.arange(4)[place.RANK :: 2]
                @dataclasses.dataclass
                class Config:
                    rank: int = place.RANK
                    run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
                cfg = Config()
                def read(): return OUT, CODES.tolist(), cfg.run, cfg.rank, SHARE.tolist()
            """)
            import derived, paths, pytest
            with tfoo.Ranks(2) as ranks:
                assert ranks.run(lambda: tfoo.all_gather(derived.NAME)) == ["rank0", "rank1"]
                second = lambda: tfoo.all_gather(paths.read())[1]
                assert ranks.run(second) == (*paths.read()[:3], 1, [1, 3])
                paths.cfg.rank = 7
                paths.SHARE += 10
                with pytest.warns(RuntimeWarning, match="(cfg.rank|SHARE) depends on") as told:
                    assert ranks.run(second)[3:] == (7, [10, 12])
                assert len(told) == 2
                paths.cfg.rank = 0
                assert ranks.run(second)[3] == 1
                assert ranks.run(lambda cfg: tfoo.all_gather(cfg.rank), paths.cfg) == [0, 0]
        ''')


def test_what_an_import_reads_from_a_variable_that_differs_stays_the_ranks_own():
    with parity.new_script() as script:
        found = script('''
            module("conf", """
                def read(name): return os.getenv(name, "unset")
                GIVEN = read("GIVEN")
                OPTIONS = {"lr": 0.1}
                if "LATER" in os.environ:
                    OPTIONS.update(later=True)
            """)
            import conf
            conf.OPTIONS["lr"] = 0.5
            monkeypatch.setenv("LATER", "1")
            read = lambda: (conf.GIVEN, conf.OPTIONS)
            ranks = tfoo.launch(read, world_size=2, env={"GIVEN": "x"})
        ''')
    assert found["ranks"][1] == ("x", {"lr": 0.5})


def test_a_paused_generator_keeps_its_modes_and_shares_the_scripts_globals():
    with parity.new_script() as script:
        script("""
            STEP = 0
            def modes():
                autocast = torch.is_autocast_enabled("cpu")
                return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
            def train(mode):
                global STEP
                with mode():
                    while True:
                        STEP += 1
                        yield STEP, modes()
            with tfoo.Ranks(2) as ranks:
                first = ranks.run(train, torch.enable_grad)
                second = ranks.run(train, torch.inference_mode)
                for step in (2, 4, 6):
                    assert next(first) == (step - 1, (True, False, False))
                    assert next(second) == (step, (False, True, False))
                    assert ranks.run(lambda: (STEP, modes())) == (step, modes())
                    with torch.inference_mode(), torch.autocast("cpu"):
                        assert ranks.run(modes) == modes()
        """)


def test_a_global_that_only_a_rank_assigns_lasts_between_calls(module):
    module(
        "lazy",
        "CACHE = 0\ndef load():\n    global CACHE\n    CACHE += 1\n    return CACHE",
    )
    import lazy

    with tfoo.Ranks(2) as ranks:
        assert [ranks.run(lazy.load) for _ in range(3)] == [1, 2, 3]


def test_a_model_that_is_compiled_in_place_stays_so():
    class Model(nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    (model := Model()).compile(backend="eager")
    assert tfoo.parallelize(2)(lambda: model(torch.zeros(())))() == 1


def test_an_exception_in_a_cycle_arrives():
    def fail():
        holder = types.SimpleNamespace()
        holder.errors = [KeyError(holder), ValueError(holder)]
        holder.errors[0].holder = holder
        raise holder.errors[0]

    with pytest.raises(KeyError) as caught:
        tfoo.parallelize(2)(fail)()
    assert caught.value.args[0].errors[0].holder.errors[1].args[0] is caught.value.holder


@pytest.mark.cpu
def test_worlds_of_one_in_threads_each_see_their_own_env():
    meet = tfoo.on_caller(threading.Barrier(4, timeout=60).wait)

    def read():
        meet()
        seen = {name: os.environ[name] for name in "AB" if name in os.environ}
        meet()
        return seen

    envs = [{"A": "1"}, {"A": "1"}, {"A": "2"}, {"B": "3"}]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda env: tfoo.parallelize(1, env=env)(read)(), envs)) == envs
    assert not os.environ.keys() & "AB"
