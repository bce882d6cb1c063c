import os
import pickle
import signal
import sys
import tempfile
import time

import numpy
import psutil
import pytest
import support
import torch

import torchfoo
from torchfoo._payload.mirror import settings

support.adopt_orphans()
# A shell's background job inherits an ignored SIGINT, and so would all that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


GPUS = torch.cuda.device_count()
MOST_RANKS = 4  # that an ordinary test starts


def pytest_addoption(parser):
    parser.addoption("--start-method", default="forkserver", choices=["forkserver", "spawn"])


def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("gpu")) and (needed := max((1, *mark.args))) > GPUS:
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} CUDA GPUs"))


def hide_gpus(monkeypatch):
    """Hide the GPUs from new processes, and from this one, in which CUDA may have started."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if GPUS:
        for name, value in {"device_count": 0, "is_available": False}.items():
            monkeypatch.setattr(torch.cuda, name, lambda value=value: value)


@pytest.fixture(autouse=True)
def clean_room(request, monkeypatch, tmp_path, tmp_path_factory):
    """Each test runs in a folder of its own, and may leave no process or temporary file."""
    temporary = tmp_path_factory.getbasetemp() / "tmp"
    temporary.mkdir(exist_ok=True)
    before = set(os.listdir(temporary))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(temporary.parent / "inductor"))
    needs_warm = request.node.get_closest_marker("warm")
    method = "forkserver" if needs_warm else request.config.getoption("start_method")
    monkeypatch.setenv("TORCHFOO_START_METHOD", method)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    marked = request.node.get_closest_marker
    if marked("cpu") or (GPUS < MOST_RANKS and not (marked("gpu") or marked("example"))):
        hide_gpus(monkeypatch)
    torch.default_generator.seed()
    torch.cuda.seed_all()
    numpy.random.set_bit_generator(numpy.random.MT19937())
    torch_settings = pickle.dumps(settings.torch_settings())
    yield
    settings.Capturer().take_from_rank(torch_settings)  # a call brings its changes back
    if request.node.get_closest_marker("cluster"):
        torchfoo.shutdown()
    end = time.monotonic() + 3
    while (left := support.leftovers()) and time.monotonic() < end:
        time.sleep(0.05)
    described = [process.as_dict(["pid", "cmdline"]) for process in left]
    for process in left:
        process.kill()
    psutil.wait_procs(left, 5)
    assert not described, "the test left processes"
    if not request.node.get_closest_marker("leaves_files"):
        # torch 2.8 makes this one at import, so every killed process leaves it.
        torchs = {path.parent.name for path in temporary.glob("*/_remote_module_*.py")}
        assert set(os.listdir(temporary)) - torchs <= before, "the test left temporary files"


@pytest.fixture(params=["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def start_method(request, monkeypatch):
    """Runs a test under both start methods."""
    monkeypatch.setenv("TORCHFOO_START_METHOD", request.param)
    return request.param


@pytest.fixture(scope="module")
def open_ranks():
    opened = {}
    yield opened
    for ranks in opened.values():
        ranks.close()
    support.shared_processes.clear()


@pytest.fixture
def shared_ranks(open_ranks):
    """Gives a `Ranks` of some size, which the tests of a module share to save its start."""

    def get(world_size):
        key = world_size, os.environ.get("CUDA_VISIBLE_DEVICES")
        if key not in open_ranks or open_ranks[key].closed:
            before = set(support.leftovers())
            open_ranks[key] = torchfoo.Ranks(world_size)
            open_ranks[key].run(int)
            support.shared_processes.update(each.pid for each in set(support.leftovers()) - before)
        return open_ranks[key]

    return get


@pytest.fixture
def two_gpus():
    """The options for two ranks over nccl. They share the GPU if there is only one."""
    return {"devices": [0, 1] if GPUS > 1 else [0, 0], "backend": "nccl"}


@pytest.fixture
def module(monkeypatch, tmp_path):
    """Writes a module that the test, and its ranks, can import."""
    names = []

    def write(name, source):
        names.append(name)
        path = support.write(source, f"{name}.py")
        monkeypatch.syspath_prepend(tmp_path)
        return path

    yield write
    for name in names:
        sys.modules.pop(name, None)
