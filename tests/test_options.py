"""Bad input fails early and by name. Input as people type it works."""

import multiprocessing
import os
import threading
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
import torch

import torchfoo as tfoo
from torchfoo._caller import agents
from torchfoo._options import Options


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    monkeypatch.setattr(agents, "_acquire", lambda *_: pytest.fail("an agent was started"))


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"world_size": 2.5}, TypeError, "world_size must be an integer"),
        ({"world_size": True}, TypeError, "world_size"),
        ({"world_size": "many"}, ValueError, "world_size"),
        ({"world_size": 1025}, ValueError, "limit of 1,024 ranks per host"),
        ({"world_size": 10**12}, ValueError, "limit of 1,024 ranks per host"),
        ({"workers_per_host": 1025}, ValueError, "workers_per_host must be from 1 to 1024"),
        ({"workers_per_host": "cpu"}, ValueError, "workers_per_host must be an integer"),
        *(
            ({"devices": bad}, ValueError, "devices must be 'cpu' or GPU indices")
            for bad in ([], -1, True, 1.5, "cuda", "mps", [0, "cpu"], "0,,1")
        ),
        ({"devices": [0, 1], "world_size": 3}, ValueError, "world_size is 3, but devices has 2"),
        ({"devices": [0], "hostnames": "a,b"}, ValueError, "one machine's GPUs"),
        ({"devices": [0], "workers_per_host": 1}, ValueError, "one machine's GPUs"),
        ({"devices": "cpu", "backend": "nccl"}, ValueError, "doesn't go with backend='nccl'"),
        ({"master_port": 70000}, ValueError, "master_port"),
        ({"master_addr": "node1:29500"}, ValueError, "master_addr"),
        ({"backend": "nvidia"}, ValueError, "backend must be one of"),
        ({"force": "no"}, TypeError, "force"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": True}, TypeError, "timeout must be seconds"),
        ({"python": "a\0b"}, ValueError, "python must not be blank or hold a NUL"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"grace_period": "soon"}, ValueError, "grace_period"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"env": ["A=1"]}, TypeError, "env must be a dict"),
        ({"env": {"A": None}}, TypeError, r"env\['A'\]"),
        ({"env": {"A=B": "1"}}, ValueError, r"env\['A=B'\]"),
        ({"env": {"RANK": "3"}}, ValueError, "env can't set RANK"),
        ({"show_ranks": [-1]}, ValueError, "show_ranks"),
        ({"log_dir": 5}, TypeError, "log_dir"),
        ({"start_method": "fork"}, ValueError, "start_method must be one of"),
        ({"preload": ["my module"]}, ValueError, "preload"),
        ({"launcher": "ray"}, ValueError, "launcher must be one of"),
        ({"hostnames": []}, ValueError, "hostnames is empty"),
        ({"hostnames": ["-oProxyCommand=x"]}, ValueError, "not a host name"),
        ({"hostnames": ["a $(b)"]}, ValueError, "not a host name"),
        ({"hostnames": [f"n{i}" for i in range(65)]}, ValueError, "at most 64 hosts"),
        ({"hostnames": ["a", "b"], "workers_per_host": [1]}, ValueError, "1 counts for 2 hosts"),
        ({"hostnames": "a,b", "workers_per_host": 2, "world_size": 3}, ValueError, "adds up to 4"),
        ({"hostnames": ["a", "b"], "world_size": 1}, ValueError, "hosts idle"),
        ({"hostnames": ["a"], "launcher": "torchrun"}, ValueError, "this machine alone"),
        ({"ssh_command": []}, ValueError, "ssh_command is empty"),
        ({"rank_env": {"RANK": "R"}}, ValueError, "rank_env takes RANK and WORLD_SIZE"),
    ],
)
def test_a_bad_option_fails_when_decorating(options, kind, words):
    with pytest.raises(kind, match=words):
        tfoo.parallelize(**options)
    with pytest.raises(kind, match=words):
        tfoo.launch(print, **options)


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("world_size", " 2", 2),
        ("world_size", numpy.int64(2), 2),
        ("workers_per_host", " GPU", "gpu"),
        ("devices", 0, (0,)),
        ("devices", "2, 3", (2, 3)),
        ("devices", "CUDA:2", (2,)),
        ("devices", [torch.device("cuda", 1), numpy.int64(0)], (1, 0)),
        ("devices", range(2), (0, 1)),
        ("devices", torch.device("cpu"), ()),
        ("master_port", "29500", 29500),
        ("master_port", "", None),
        ("master_addr", "[::1]", "::1"),
        ("backend", "NCCL", "nccl"),
        ("backend", "cpu:gloo, cuda:nccl", "cpu:gloo,cuda:nccl"),
        ("backend", None, "auto"),
        ("timeout", timedelta(minutes=1), 60),
        ("timeout", "90", 90),
        ("env", {"A": 1, "B": Path("/b")}, {"A": "1", "B": "/b"}),
        ("show_ranks", 0, {0}),
        ("show_ranks", range(2), {0, 1}),
        ("show_ranks", [], set()),
        ("show_ranks", "All", None),
        ("log_dir", Path("logs"), "logs"),
        ("start_method", "ForkServer", "forkserver"),
        ("preload", "json", ("json",)),
        ("preload", [os, "json"], ("os", "json")),
        ("hostnames", "me@node1", ("me@node1",)),
        ("hostnames", "a, b", ("a", "b")),
        ("ssh_command", "ssh -p 22 -F 'my config'", ("ssh", "-p", "22", "-F", "my config")),
        ("ssh_command", ["ssh", "-p", 22, "-i", Path("k")], ("ssh", "-p", "22", "-i", "k")),
        ("python", Path("/env/bin/python"), "/env/bin/python"),
    ],
)
def test_input_as_typed_works_like_the_clean_form(name, typed, clean):
    assert getattr(Options().updated({name: typed}), name) == clean


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="unknown option 'worldsize'; did you mean 'world_size'"):
        tfoo.launch(print, worldsize=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TORCHFOO_WORLD_SIZE", "two"),
        ("TORCHFOO_START_METHOD", "fork"),
        ("TORCHFOO_LAUNCHER", "ray"),
        ("MASTER_PORT", "http"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        tfoo.launch(print)


@pytest.mark.cpu
def test_what_only_the_call_can_show_fails_before_any_start():
    Path("file").touch()
    for options, words in [
        ({"launcher": "slurm"}, "needs an allocation"),
        ({"launcher": "ssh"}, "needs hostnames"),
        ({"world_size": 2, "log_dir": "file"}, "log_dir can't be used"),
        ({"devices": [0]}, "devices has GPU 0, but those on"),
        ({"backend": "nccl"}, "needs a GPU for every rank"),
    ]:
        with pytest.raises(ValueError, match=words):
            tfoo.parallelize(**options)(print)()


def test_generators_coroutines_and_other_objects_are_refused():
    def generator():
        yield

    async def coroutine():
        pass

    async def stream():
        yield

    for func in (coroutine, stream):
        with pytest.raises(TypeError, match=f"{func.__name__} is an async function"):
            tfoo.parallelize(2)(func)
    with pytest.raises(TypeError, match="generator is a generator function"):
        tfoo.launch(generator)
    with pytest.raises(TypeError, match="func must be a function"):
        tfoo.launch("train")
    with pytest.raises(TypeError, match="args must be a tuple"):
        tfoo.launch(print, "text")
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        tfoo.launch(print, kwargs=["text"])


@pytest.mark.parametrize("name", ["make_ddp", "no_sync", "rank_zero_only", "on_caller"])
def test_a_helper_names_what_it_takes(name):
    with pytest.raises(TypeError, match=f"{name} takes a .*, not 'model'"):
        getattr(tfoo, name)("model").__enter__()


@pytest.mark.parametrize(
    ("rank", "words"), [("2", "RANK=2 is outside a world"), ("one", "RANK must be an integer")]
)
def test_a_launchers_bad_variable_is_named(monkeypatch, rank, words):
    for name, value in {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        tfoo.parallelize(print)()


def test_arguments_that_do_not_fit_the_function_are_named():
    with pytest.raises(TypeError, match=r"<lambda>\(\).*'epochs'"):
        tfoo.parallelize(2)(lambda epochs: None)()


LOCK = threading.Lock()


class Holder:
    def __init__(self):
        self.parts = {"fine": 1, "stream": (n for n in ())}
        self.itself = self


def uses_the_lock():
    return LOCK


def test_what_cannot_be_pickled_is_named():
    parallel, captured = tfoo.parallelize(2), threading.Lock()
    with pytest.raises(TypeError, match=r"argument 'config'\.parts\['stream'\] can't be pickled"):
        parallel(lambda config: None)(Holder())
    with pytest.raises(TypeError, match=r"global 'LOCK' \(used by global 'uses_the_lock'"):
        parallel(lambda: uses_the_lock())()
    with pytest.raises(TypeError, match="variable 'captured'"):
        parallel(lambda: captured)()


@pytest.mark.parametrize("name", ["Queue", "Lock", "Event", "SimpleQueue"])
def test_a_bare_queue_or_lock_points_to_a_manager(name):
    bare = getattr(multiprocessing.get_context("fork"), name)()
    with pytest.raises(TypeError, match=r"argument 'shared'.*multiprocessing\.Manager\(\)"):
        tfoo.launch(lambda shared: None, kwargs={"shared": bare})


def test_options_that_would_do_nothing_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="launch takes no force"):
        tfoo.launch(print, force=True)
    with pytest.raises(ValueError, match="preload is for the warm process"):
        tfoo.parallelize(preload="json", start_method="spawn")
    monkeypatch.delenv("TORCHFOO_START_METHOD")
    with pytest.raises(ValueError, match="preload is for the warm process"):
        tfoo.launch(print, preload="json")
