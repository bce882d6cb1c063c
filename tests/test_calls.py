"""A decorated function is called like any other."""

import functools
import inspect
import logging
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import leftovers, run, script, warm_agents, write

import torchfoo as tfoo

OFFSET = 0


def place():
    return tfoo.get_rank(), tfoo.get_world_size(), tfoo.is_distributed()


def test_a_call_returns_the_value_of_rank_zero(start_method):
    @tfoo.parallelize(2)
    def add(a, b=0):
        return tfoo.get_rank(), tfoo.all_reduce(a + b + tfoo.get_rank(), "sum"), os.getpid()

    rank, total, pid = add(1, b=2)
    assert (rank, total) == (0, 7)
    assert pid != os.getpid()


def test_other_ranks_values_are_not_sent():
    unpicklable = tfoo.parallelize(2)(lambda: (n for n in ()) if tfoo.get_rank() else "first")
    assert unpicklable() == "first"


def test_launch_returns_every_value():
    results = tfoo.launch(func=place, hostnames=["localhost"], workers_per_host=3)
    assert list(results) == [(0, 3, True), (1, 3, True), (2, 3, True)]
    assert results.rank(1) == results[1] == results[-2]
    assert results.hostnames == ["localhost"] * 3
    assert repr(results) == f"Results({list(results)})"
    with pytest.raises(IndexError, match="no rank 3"):
        results.rank(3)
    with pytest.raises(TypeError):
        results[0] = None


@pytest.mark.cpu
def test_launch_makes_a_group_even_of_one():
    results = tfoo.launch(place)
    assert list(results) == [(0, 1, True)]
    assert results.hostnames == [socket.gethostname()]


def test_launch_starts_from_the_options_of_a_decorated_function():
    decorated = tfoo.parallelize(2, env={"A": "a"})(lambda: os.environ["A"])
    assert list(tfoo.launch(decorated)) == ["a", "a"]
    assert list(tfoo.launch(decorated, world_size=3)) == ["a", "a", "a"]


@pytest.mark.cpu
def test_a_world_of_one_runs_here_with_no_group_and_no_copies():
    @tfoo.parallelize
    def same(items):
        return items, os.getpid(), place()

    items = []
    returned, pid, where = same(items)
    assert returned is items
    assert (pid, where) == (os.getpid(), (0, 1, False))


@pytest.mark.cpu
def test_force_gives_a_world_of_one_a_process_and_a_group():
    pid, where = tfoo.parallelize(force=True)(lambda: (os.getpid(), place()))()
    assert pid != os.getpid()
    assert where == (0, 1, True)


@pytest.mark.cpu
def test_the_world_size_is_worked_out_at_each_call(monkeypatch):
    size = tfoo.parallelize()(tfoo.get_world_size)
    for text, expected in (("2", 2), (" 3 ", 3), ("", 1)):
        monkeypatch.setenv("TORCHFOO_WORLD_SIZE", text)
        assert size() == expected


def test_the_wrapper_is_a_plain_function_like_the_original():
    def train(epochs: int, *, lr: float = 0.1):
        """Train it."""

    decorated = tfoo.dist.parallelize(2)(train)
    assert inspect.isfunction(decorated)
    assert (decorated.__name__, decorated.__doc__) == ("train", "Train it.")
    assert inspect.signature(decorated) == inspect.signature(train)


def test_closures_and_globals_are_seen_as_they_are_at_the_call(monkeypatch):
    factor = 1
    scaled = tfoo.parallelize(2)(lambda x: x * factor + OFFSET)
    assert scaled(5) == 5
    factor = 2
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert scaled(5) == 110


class Trainer:
    def __init__(self, step):
        self.step = step

    @tfoo.parallelize(2)
    def fit(self, times):
        return self.step * times * tfoo.get_world_size()

    @classmethod
    @tfoo.parallelize(2)
    def name(cls):
        return cls.__name__, tfoo.get_world_size()

    def __call__(self):
        return self.step


def test_methods_partials_and_callable_objects():
    assert Trainer(3).fit(5) == 30
    assert Trainer.name() == ("Trainer", 2)
    assert list(tfoo.launch(Trainer(1).fit, (1,), world_size=3)) == [3, 3, 3]
    assert tfoo.parallelize(2)(Trainer(7))() == 7
    assert tfoo.parallelize(2)(functools.partial(divmod, 7))(2) == (3, 1)


def tagged(tag):
    def decorate(func):
        @functools.wraps(func)
        def wrapper():
            return [(tag, tfoo.get_world_size()), *func()]

        return wrapper

    return decorate


def test_stacked_decorators_run_on_their_own_side():
    @tagged("outer")
    @tfoo.parallelize(2)
    @tagged("inner")
    @torch.no_grad()
    def work():
        return [torch.is_grad_enabled()]

    assert work() == [("outer", 1), ("inner", 2), False]
    assert tfoo.launch(work, world_size=2)[1] == [("outer", 2), ("inner", 2), False]


def test_a_nested_call_is_a_plain_call():
    inner = tfoo.parallelize()(os.getpid)

    @tfoo.parallelize(2)
    def outer():
        with pytest.raises(ValueError, match="world_size is 3, but the live group has 2"):
            tfoo.parallelize(3)(place)()
        return inner() == os.getpid(), list(tfoo.launch(tfoo.get_rank))

    assert outer() == (True, [0, 1])


@pytest.mark.slow
def test_a_script_needs_no_guard_and_is_not_run_again(start_method):
    done = script("""
        with open("notes", "w") as notes:
            notes.write("kept")
        print("top level")

        @tfoo.rank_zero_only
        def log(message):
            print(message, tfoo.get_rank())

        @tfoo.parallelize(2)
        def train():
            log("hello from")
            return factorial(4), open("notes").read()

        def factorial(n):
            return n * factorial(n - 1) if n else 1

        print(*train())
    """)
    assert done.stdout == "top level\nhello from 0\n24 kept\n"
    assert done.stderr == ""


def test_the_default_start_method_from_end_to_end(monkeypatch, capfd):
    def steps(model, fails):
        print("rank", tfoo.get_rank())
        model.bias.data.fill_(tfoo.all_reduce(1, "sum"))
        yield os.getpid()
        raise KeyError(fails)

    monkeypatch.delenv("TORCHFOO_START_METHOD")
    tfoo.shutdown()
    model = torch.nn.Linear(1, 1)
    values = tfoo.parallelize(2, in_place=True)(steps)(model, "planted")
    assert "multiprocessing.spawn" in Path(f"/proc/{next(values)}/cmdline").read_text()
    with pytest.raises(KeyError, match="planted"):
        next(values)
    assert sorted(capfd.readouterr().out.splitlines()) == ["[rank 1] rank 1", "rank 0"]
    assert (model.bias.item(), warm_agents()) == (2, [])


def test_a_function_in_an_imported_module_shares_that_modules_globals(module):
    source = """
        RATE, calls, MISSING = 1, [], object()

        def note(value=MISSING):
            calls.append(value is MISSING)

        @tfoo.rank_zero_only
        def only_first():
            return "first"

        @tfoo.parallelize(2)
        def train():
            note()
            return RATE, calls, only_first()
    """
    module("library", source)
    import library

    library.RATE = 5
    assert list(tfoo.launch(library.train)) == [(5, [True], "first"), (5, [True], None)]
    assert library.calls == [True]


def test_changes_to_that_modules_globals_reach_its_methods(module):
    source = """
        import numpy, threading
        rng, SCALE, LOCK, out = numpy.random.default_rng(0), 1, threading.Lock(), None

        class Fitter:
            def step(self):
                with LOCK:
                    return SCALE, rng.random(), out

            @tfoo.parallelize(2)
            def fit(self):
                return self.step()
    """
    module("fitting", source)
    import fitting

    fitting.rng, fitting.SCALE = fitting.numpy.random.default_rng(42), 5
    draws = fitting.numpy.random.default_rng(42).random(2).tolist()
    assert [fitting.Fitter().fit(), fitting.Fitter().step()] == [(5, each, None) for each in draws]
    fitting.out = threading.Lock()
    with pytest.raises(tfoo.LaunchError, match=r"fitting\.out is a lock, which can't be pickled"):
        fitting.Fitter().fit()


@pytest.mark.slow
def test_the_script_and_its_modules_share_their_configuration(module):
    source = """
        import argparse
        cfg, LR, TABLE = argparse.Namespace(width=8, depth=1), 1, {}
        RANK = os.environ.get("RANK")
        class Defaults:
            epochs = 1
    """
    module("config", source)
    source = """
        import config
        from config import cfg, Defaults
        def describe():
            return cfg.width, cfg.depth, config.LR, config.TABLE, Defaults.epochs, config.RANK
    """
    module("model", source)
    done = script("""
        from os import environ
        import config, model
        from config import cfg, Defaults

        cfg.depth, config.LR, config.TABLE["a"], Defaults.epochs = 2, 3, 4, 5

        def work():
            cfg.width = 64
            return *model.describe(), environ["RANK"]

        print(*tfoo.launch(work, world_size=2)[1])
    """)
    assert done.stdout == "64 2 3 {'a': 4} 5 1 1\n"


@pytest.mark.slow
def test_a_scripts_dataclass_can_be_inspected():
    source = """
        from __future__ import annotations
        import dataclasses, typing, torchfoo
        from pathlib import Path

        @dataclasses.dataclass
        class Config:
            path: typing.Optional[Path]
            parent: Config | None = None

        def look():
            return dataclasses.fields(Config)[0].default, typing.get_type_hints(Config)

        assert torchfoo.launch(look)[0] == look()
        print(torchfoo.launch(lambda: look()[0] is dataclasses.MISSING)[0])
    """
    assert run(sys.executable, write(source, prelude="")).stdout == "True\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy since Python 3.14")
def test_an_annotation_may_name_a_type_that_is_not_imported(module):
    module("annotated", "def double(x: OnlyForTypeCheckers): return 2 * x")
    from annotated import double

    assert tfoo.launch(double, (2,))[0] == 4


def test_a_call_during_an_import_does_not_import_again(module, capsys):
    module("eager", "print('imported'); size = tfoo.parallelize(2)(lambda: tfoo.all_gather(1))()")
    import eager

    assert eager.size == [1, 1]
    assert capsys.readouterr().out == "imported\n"


@pytest.mark.slow
def test_a_package_run_with_dash_m_and_code_from_stdin():
    write("", "app/__init__.py", prelude="")
    write("VALUE = 7", "app/config.py", prelude="")
    main = """
        @tfoo.parallelize(2)
        def main():
            from . import config
            return config.VALUE
        print(main())
    """
    write(main, "app/__main__.py")
    assert run(sys.executable, "-m", "app").stdout == "7\n"
    source = "import torchfoo; print(list(torchfoo.launch(lambda: 1, world_size=2)))"
    assert run(sys.executable, "-", input=source).stdout == "[1, 1]\n"


def test_torchruns_variables_are_set_before_any_user_import(start_method, module):
    module("early", "SEEN = dict(os.environ)")
    import early

    before = dict(os.environ)
    results = tfoo.launch(lambda: early.SEEN, world_size=2, env={"N": 5, "TEXT": "a $(b) 'c'"})
    assert dict(os.environ) == before
    for rank, env in enumerate(results):
        assert (env["RANK"], env["LOCAL_RANK"], env["GROUP_RANK"]) == (str(rank), str(rank), "0")
        assert (env["WORLD_SIZE"], env["LOCAL_WORLD_SIZE"]) == ("2", "2")
        assert (env["N"], env["TEXT"]) == ("5", "a $(b) 'c'")
        assert env["MASTER_ADDR"] == "127.0.0.1"
        assert env["MASTER_PORT"] == results[0]["MASTER_PORT"]


def test_env_lasts_only_for_the_call_in_a_world_of_one():
    assert tfoo.parallelize(env={"EXTRA": "1"})(lambda: os.environ["EXTRA"])() == "1"
    assert "EXTRA" not in os.environ


def test_the_address_and_port_come_from_options_or_the_environment(monkeypatch):
    def rendezvous():
        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert tfoo.parallelize(2, "localhost", str(port), "GLOO")(rendezvous)() == ("localhost", port)
    monkeypatch.setenv("MASTER_PORT", str(port))
    monkeypatch.setenv("MASTER_ADDR", "192.0.2.1")  # no machine's, and never contacted
    assert tfoo.parallelize(2)(rendezvous)() == ("127.0.0.1", port)


@pytest.mark.cpu
def test_ranks_share_the_cores_unless_the_user_set_a_thread_count(monkeypatch):
    from torchfoo._system import cpu_cores

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    cores, own = cpu_cores.usable_cores(), torch.get_num_threads()
    threads = tfoo.parallelize(2)(lambda: torch.get_num_threads())
    assert threads() == min(max(cores // 2, 1), own)
    assert tfoo.launch(lambda: torch.get_num_threads())[0] == min(cores, own)
    torch.set_num_threads(own + 1)
    try:
        assert threads() == own + 1
    finally:
        torch.set_num_threads(own)
    monkeypatch.setenv("OMP_NUM_THREADS", str(own))
    assert threads() == own


@pytest.mark.slow
def test_by_default_ranks_are_spawned_by_torch_and_nothing_stays(monkeypatch):
    def origin():
        import psutil

        return [frame.filename for frame in inspect.stack()], psutil.Process().cmdline()

    monkeypatch.delenv("TORCHFOO_START_METHOD")
    warm = warm_agents()
    frames, command = tfoo.parallelize(2)(origin)()
    assert (leftovers(), warm_agents()) == ([], warm)
    assert any(name.endswith("torch/multiprocessing/spawn.py") for name in frames)
    assert "spawn_main" in " ".join(command)


@pytest.mark.cpu
def test_on_windows_a_world_of_one_works_and_more_says_so():
    source = """
        import os, signal, socket, sys, torch, torch._dynamo, numpy.random

        sys.platform = "win32"
        sys.modules.update(dict.fromkeys(["fcntl", "termios", "tty", "resource"]))
        del os.fork, os.register_at_fork, os.killpg, os.sched_getaffinity, os.pread
        del signal.SIGUSR1, signal.SIGKILL, signal.SIGURG, socket.AF_UNIX
        import torchfoo as tfoo

        print(tfoo.parallelize()(lambda: tfoo.all_reduce(3))())
        tfoo.save_checkpoint("state.pt", {"epoch": 1})
        print(tfoo.load_checkpoint("state.pt"))
        try:
            tfoo.parallelize(2)(print)()
        except tfoo.LaunchError as error:
            print(error)
    """
    done = run(sys.executable, write(source, prelude=""))
    assert done.stdout.splitlines()[:2] == ["3.0", "{'epoch': 1}"]
    assert "on Windows torchfoo runs only a world of one" in done.stdout


@pytest.mark.slow
def test_the_default_path_needs_none_of_the_calls_that_macos_lacks(monkeypatch, tmp_path):
    lacking = """
        import ctypes, fcntl, os, time
        ctypes.CDLL.memfd_create = None
        del os.sched_getaffinity, time.pthread_getcpuclockid, fcntl.F_SETSIG
    """
    write(lacking, "site/sitecustomize.py", prelude="")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("TORCHFOO_START_METHOD", "spawn")
    done = script("""
        @tfoo.parallelize(2)
        def work(data):
            time.sleep(0.5)
            in_memory = "memfd" in open("/proc/self/maps").read()
            return in_memory, tfoo.all_reduce(data, "sum").sum().item()

        print(*work(torch.ones(100_000)))
    """)
    assert done.stdout == "False 200000.0\n"


def torchruns_main():
    assert not tfoo.is_distributed()
    torch.distributed.init_process_group("gloo")
    total = tfoo.all_reduce(int(os.environ["LOCAL_RANK"]) + 1, "sum")
    torch.distributed.destroy_process_group()
    return total


@pytest.mark.parametrize(("size", "total"), [(None, 1), (2, 3)])
@pytest.mark.cpu
def test_with_backend_none_the_function_makes_its_own_group(size, total):
    assert tfoo.parallelize(size, backend="none")(torchruns_main)() == total
    with tfoo.Ranks(size, backend="None") as ranks:
        assert [ranks.run(torchruns_main) for _ in range(3)] == [total] * 3
    with pytest.raises(ValueError, match="backend must be one of"):
        tfoo.setup_distributed(0, 1, backend="none")


@pytest.mark.cpu
def test_torchs_errors_about_the_group_name_the_option():
    with pytest.raises(ValueError, match=r'(?s)twice.*backend="none"'):
        tfoo.launch(torch.distributed.init_process_group, ("gloo",))
    with pytest.raises(ValueError, match=r"(?s)has not been initialized.*force=True"):
        tfoo.parallelize()(torch.distributed.barrier)()


@pytest.mark.cpu
def test_in_a_world_of_one_show_ranks_holds(capfd, caplog):
    def speak(items):
        print("hidden")
        os.write(2, b"hidden")
        logging.warning("hidden")
        tfoo.on_caller(print)("the caller's own")
        return items

    items = []
    assert tfoo.parallelize(show_ranks=[])(speak)(items) is items
    logging.warning("after")
    assert (capfd.readouterr(), caplog.messages) == (("the caller's own\n", ""), ["after"])


@pytest.mark.cpu
def test_in_a_world_of_one_log_dir_leaves_nested_calls_alone():
    def outer():
        return tfoo.parallelize(2)(place)(), tfoo.parallelize()(place)()

    assert tfoo.parallelize(log_dir="logs")(outer)() == outer() == ((0, 2, True), (0, 1, False))
