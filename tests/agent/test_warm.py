"""A warm call behaves as a spawned one."""

import atexit
import builtins
import gzip
import importlib
import os
import random
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from support import is_alive, leftovers, run, script, until, warm_agents, write

import torchfoo as tfoo
from torchfoo._caller import connection

pytestmark = pytest.mark.warm
agent = tfoo.parallelize(2)(os.getppid)


@pytest.mark.slow
def test_calls_share_one_warm_process_until_shutdown():
    first = agent()
    assert agent() == first
    tfoo.shutdown()
    assert not psutil.pid_exists(first)
    tfoo.shutdown()
    assert agent() != first


@pytest.mark.slow
def test_the_warm_process_may_be_killed():
    first = agent()
    os.kill(first, signal.SIGKILL)
    assert agent() != first


@pytest.mark.slow
def test_the_warm_process_ends_when_idle(monkeypatch):
    monkeypatch.setattr(connection, "IDLE", 0.5)
    first = agent()
    until(lambda: not is_alive(first))
    monkeypatch.setattr(connection, "IDLE", 300)
    assert agent() != first


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
@pytest.mark.slow
def test_the_warm_process_ends_with_the_caller(end):
    done = script(f"print(tfoo.parallelize(2)(os.getppid)(), flush=True); {end}", check=False)
    until(lambda: not is_alive(int(done.stdout)), 20)


def test_a_changed_module_variable_and_directory_are_seen(module, monkeypatch, tmp_path):
    @tfoo.parallelize(2)
    def look():
        import edited

        return edited.VALUE, os.environ.get("COLOUR"), os.getcwd(), os.getppid()

    module("edited", "VALUE = 1")
    monkeypatch.setenv("COLOUR", "red")
    *seen, first = look()
    assert seen == [1, "red", str(tmp_path)]
    module("edited", "VALUE = 22")
    monkeypatch.delenv("COLOUR")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # as the first optimizer does
    monkeypatch.chdir(tmp_path.parent)
    assert look() == (22, None, str(tmp_path.parent), first)


@pytest.mark.slow
def test_a_variable_that_is_read_at_start_takes_effect(monkeypatch):
    tfoo.shutdown()  # earlier tests may have left one for another host name
    hashed = tfoo.parallelize(2)(lambda: hash("text"))
    hashed()
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert hashed() == int(run(sys.executable, "-c", "print(hash('text'))").stdout)
    assert len(warm_agents()) == 1


def test_nothing_leaks_from_the_last_call():
    @tfoo.parallelize(2, in_place=False)
    def pollute():
        seen = hasattr(builtins, "mark"), "MARK" in os.environ, torch.get_default_dtype()
        builtins.mark = os.environ["MARK"] = "1"
        torch.set_default_dtype(torch.float64)
        return seen

    assert pollute() == pollute() == (False, False, torch.float32)


def test_unseeded_ranks_and_calls_draw_different_numbers(start_method):
    def draw():
        return torch.rand(1, dtype=torch.float64).item(), numpy.random.rand(), random.random()

    draws = [*tfoo.launch(draw, world_size=2), *tfoo.launch(draw, world_size=2)]
    assert len({number for numbers in draws for number in numbers}) == 12


def test_a_rank_exits_as_an_interpreter_would(start_method):
    @tfoo.parallelize(force=True)
    def work():
        atexit.register(Path("hook").write_text, "ran")
        threading.Timer(0.2, Path("thread").write_text, ["ran"]).start()
        builtins.unclosed = open("plain", "w"), gzip.open("zipped", "wt")  # noqa: SIM115
        for file in builtins.unclosed:
            file.write("ran")

    work()
    assert [Path(name).read_text() for name in ("hook", "thread", "plain")] == ["ran"] * 3
    assert gzip.decompress(Path("zipped").read_bytes()) == b"ran"


@pytest.mark.slow
def test_a_warm_call_never_changes_the_umask_and_takes_on_a_new_one(monkeypatch):
    umask = os.umask
    before = umask(0o027)
    try:
        monkeypatch.setattr(os, "umask", lambda _: pytest.fail("other threads would see this"))
        assert tfoo.launch(umask, (0,))[0] == 0o027
    finally:
        umask(before)


def gradient():
    weight = torch.ones(300, 300, requires_grad=True)
    (weight @ weight).sum().backward()
    return weight.grad[0, 0].item()


@pytest.mark.slow
def test_after_the_caller_used_threads_and_autograd_and_from_several_threads():
    expected = gradient()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(tfoo.parallelize(2)(gradient)) for _ in range(6)]
    assert [call.result() for call in calls] == [expected] * 6
    tfoo.shutdown()


@pytest.mark.slow
def test_a_preloaded_module_is_imported_once_until_it_is_edited(module):
    @tfoo.parallelize(2, preload="heavy")
    def look():
        import heavy

        return heavy.VALUE, os.getppid() == heavy.PID

    module("heavy", "VALUE, PID = 1, os.getpid()")
    assert look() == (1, True)
    module("heavy", "VALUE, PID = 22, os.getpid()")
    assert look() == (22, True)


def test_a_preloaded_module_that_fails_is_named():
    with pytest.raises(tfoo.LaunchError, match=r"(?s)preload module failed.*'no_such_module'"):
        tfoo.launch(print, preload=["no_such_module"])
    assert leftovers() == []


@pytest.mark.slow
def test_a_preloaded_module_that_starts_the_cuda_driver_means_spawning(module):
    driver = """
        static int started;
        int cuInit(int flags) { started = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = 0; return started ? 0 : 3; }
    """
    if torch.backends.cuda.is_built():
        pytest.skip("torch would load the stand-in driver; the GPU tests use the real one")
    source = write(driver, "driver.c", prelude="")
    run("cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", source)
    module("eager_cuda", f"import ctypes; ctypes.CDLL('{os.getcwd()}/libcuda.so.1').cuInit(0)")
    with pytest.warns(RuntimeWarning, match="'eager_cuda' initialised the CUDA driver"):
        results = tfoo.launch(lambda: "eager_cuda" in sys.modules, preload="eager_cuda")
    assert list(results) == [False]


INSTALLED = {
    "plain": "COLOUR = os.environ.get('COLOUR'); os.environ['SET_BY_PLAIN'] = '1'",
    "ranked": "RANK = os.getenv('RANK')",
    "needs_ranked": "import ranked",
    "threaded": "import _thread; _thread.start_new_thread(time.sleep, (99,))",
    "copies": "ALL = dict(os.environ)",
    "tuned": "LEVEL = os.environ.get('SET_BY_THE_FUNCTION')",
    "last": "",
}


@pytest.mark.slow
def test_the_warm_process_takes_on_the_last_calls_harmless_imports(monkeypatch, module):
    for name, source in INSTALLED.items():
        write(f"{source}\nPID = os.getpid()", f"site-packages/{name}.py")
    module("own", "PID = os.getpid()")
    monkeypatch.syspath_prepend("site-packages")
    tfoo.shutdown()

    def look():
        os.environ["SET_BY_THE_FUNCTION"] = "high"
        modules = {name: importlib.import_module(name) for name in (*INSTALLED, "own")}
        seen = modules["plain"].COLOUR, modules["ranked"].RANK, modules["tuned"].LEVEL
        shared = [name for name, module in modules.items() if os.getpid() != module.PID]
        return (*seen, os.environ["SET_BY_PLAIN"]), shared

    def call():
        return tfoo.launch(look, world_size=2)[1]

    assert call() == ((None, "1", "high", "1"), [])
    assert call() == call() == ((None, "1", "high", "1"), ["plain", "last"])
    monkeypatch.setenv("COLOUR", "red")
    assert call()[0] == ("red", "1", "high", "1")
    tfoo.shutdown()


@pytest.mark.slow
def test_the_warm_process_outlives_its_temporary_folder(monkeypatch, tmp_path):
    tfoo.shutdown()
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    first = agent()
    shutil.rmtree(folder)
    assert agent() == first
    tfoo.shutdown()
