"""`save_checkpoint` and `load_checkpoint`."""

import argparse
import collections
import dataclasses
import os
import resource
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch
from support import ROOT, run
from torch import nn

import torchfoo as tfoo
from torchfoo._train.checkpoints import files


def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_file_is_a_plain_dict_that_opens_without_torchfoo():
    @tfoo.parallelize(2)
    def save():
        model = tfoo.make_ddp(torch.compile(net(), backend="eager"))
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "epoch": 3}
        tfoo.save_checkpoint(Path("new/folder/state.pt"), {**state, "by": tfoo.get_rank()})

    save()
    assert os.listdir("new/folder") == ["state.pt"]
    code = (
        "import sys, torch; sys.modules['torchfoo'] = None;"
        "state = torch.load('new/folder/state.pt', weights_only=True);"
        "print(type(state).__name__, state['epoch'], state['by'], *state['model'])"
    )
    assert run(sys.executable, "-c", code).stdout.split() == ["dict", "3", "0", *net().state_dict()]


@pytest.mark.parametrize(("saving", "loading"), [(1, 3), (2, 1)])
@pytest.mark.cpu
@pytest.mark.usefixtures("start_method")
def test_a_checkpoint_loads_at_any_world_size(saving, loading):
    def load():
        model = tfoo.make_ddp(net())
        assert tfoo.load_checkpoint("missing.pt", {"model": model}) is None
        return tfoo.load_checkpoint("state.pt", {"model": model, "epoch": 0})["epoch"], model

    @tfoo.parallelize(saving)
    def save(model):
        tfoo.save_checkpoint("state.pt", {"model": tfoo.make_ddp(model), "epoch": 7})

    save(original := net())
    for epoch, model in tfoo.launch(load, world_size=loading) if loading > 1 else [load()]:
        assert epoch == 7
        same(model, original)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
def test_a_users_own_file_with_prefixes_loads(prefix):
    original, model = net(), net()
    torch.save({"model": {prefix + k: v for k, v in original.state_dict().items()}}, "own.pt")
    tfoo.load_checkpoint("own.pt", {"model": model})
    same(model, original)


def test_a_real_child_named_module_keeps_its_name():
    original, model = (nn.ModuleDict({"module": net()}) for _ in range(2))
    tfoo.save_checkpoint("state.pt", {"model": original})
    assert "module.0.weight" in tfoo.load_checkpoint("state.pt", {"model": model})["model"]
    same(model, original)


@pytest.mark.parametrize("value", [object(), numpy.datetime64(1, "s"), nn.Linear, lambda: 1])
def test_a_value_that_could_not_be_loaded_is_refused_by_name(value):
    tfoo.save_checkpoint("state.pt", {"epoch": 1})
    with pytest.raises(TypeError, match=r"state\['config'\]\['deep'\]\[0\] can't go in"):
        tfoo.save_checkpoint("state.pt", {"config": {"deep": [value]}})
    assert tfoo.load_checkpoint("state.pt") == {"epoch": 1}


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (numpy.float64(0.1), 0.1),
        ({numpy.int64(1): [numpy.True_, numpy.str_("a")]}, {1: [True, "a"]}),
        (numpy.arange(3, dtype=">i4")[::-1], torch.tensor([2, 1, 0], dtype=torch.int32)),
        (numpy.array(["a", "bc"]), ["a", "bc"]),
        (argparse.Namespace(out=Path("a/b")), {"out": "a/b"}),
        (dataclasses.make_dataclass("Config", ["lr"])(1), {"lr": 1}),
        (torch.__version__, "".join(torch.__version__)),
        (collections.defaultdict(list, a=collections.deque([1], 5)), {"a": [1]}),
        (collections.namedtuple("Pair", "a b")(signal.SIGINT, {Path("a")}), (2, {"a"})),
        (collections.Counter([1, 1]), collections.Counter({1: 2})),
        (torch.Size([2]), torch.Size([2])),
    ],
)
def test_everyday_values_are_stored_as_their_plain_equals(value, stored):
    tfoo.save_checkpoint("state.pt", {"x": value})
    assert repr(tfoo.load_checkpoint("state.pt")["x"]) == repr(stored)


def test_a_type_that_the_user_has_allowed_stays_what_it_is():
    with torch.serialization.safe_globals([argparse.Namespace]):
        tfoo.save_checkpoint("state.pt", {"args": argparse.Namespace(lr=1)})
        assert tfoo.load_checkpoint("state.pt")["args"].lr == 1


def test_models_inside_lists_and_dicts_are_restored():
    originals, models = ([net() for _ in range(3)] for _ in range(2))
    for nets, act in (originals, tfoo.save_checkpoint), (models, tfoo.load_checkpoint):
        in_namespace = argparse.Namespace(net=nets[2])
        act("state.pt", {"nets": [nets[0], {"a": (nets[1],)}], "more": in_namespace})
    for original, model in zip(originals, models, strict=True):
        same(model, original)
    with pytest.raises(RuntimeError, match=r"lacks state\['nets'\]\[2\]"):
        tfoo.load_checkpoint("state.pt", {"nets": [0, 0, net()]})


def test_loading_runs_no_pickled_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"x": Trap()}, "state.pt")
    with pytest.raises(RuntimeError, match=r"state\.pt"):
        tfoo.load_checkpoint("state.pt")
    assert not Path("sprung").exists()


def test_a_save_leaves_the_unfinished_file_of_another_run_alone():
    with files.replacing(Path("state.pt"), keep=1) as file:
        (unfinished,) = Path().glob(".*.partial")
        for content in (b"", b"begun"):
            unfinished.write_bytes(content)
            tfoo.save_checkpoint("state.pt", {"run": 2})
            assert unfinished.exists()
        torch.save({"run": 1}, file)
    assert torch.load("state.pt")["run"] == 1


def test_another_hosts_unfinished_file_goes_only_when_it_is_old():
    (scrap := Path(f".state.pt.other-{'0' * 32}.partial")).write_text("begun")
    tfoo.save_checkpoint("state.pt", {})
    assert scrap.exists()
    os.utime(scrap, (0, 0))
    tfoo.save_checkpoint("state.pt", {})
    assert not scrap.exists()


@pytest.mark.parametrize("action", [signal.SIG_DFL, signal.SIG_IGN], ids=["killed", "disk full"])
def test_a_save_that_stops_midway_leaves_the_last_checkpoint_and_no_pile(action):
    @tfoo.parallelize(force=True)
    def save():
        signal.signal(signal.SIGXFSZ, action)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        tfoo.save_checkpoint("state.pt", {"big": torch.ones(100_000)})

    tfoo.save_checkpoint("state.pt", {"epoch": 1})
    for _ in range(3):
        with pytest.raises((tfoo.WorkerDiedError, OSError), match=r"SIGXFSZ|too large.*state\.pt"):
            save()
        assert tfoo.load_checkpoint("state.pt") == {"epoch": 1}
        assert len(os.listdir()) <= 2
    tfoo.save_checkpoint("state.pt", {"epoch": 2})
    assert os.listdir() == ["state.pt"]


def flip_a_weight(data):
    at = data.index(torch.ones(3).numpy().tobytes())
    return data[:at] + b"\x01" + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "state"),
    [
        (lambda data: b"", {}),
        (lambda data: data[: len(data) // 2], {}),
        (lambda data: b"not a checkpoint", {}),
        (flip_a_weight, {}),
        (bytes, {"other": net()}),
        (bytes, {"model": nn.Linear(5, 5)}),
    ],
    ids=["empty", "cut", "text", "flipped bit", "missing key", "other model"],
)
def test_a_corrupt_or_mismatched_file_is_an_error_on_every_rank(damage, state):
    def load():
        try:
            tfoo.load_checkpoint("state.pt", state)
        except RuntimeError as error:
            return str(error)

    tfoo.save_checkpoint(path := Path("state.pt"), {"model": net()})
    path.write_bytes(damage(path.read_bytes()))
    for message in tfoo.launch(load, world_size=2):
        assert message.startswith("can't load the checkpoint state.pt")


def test_only_rank_zero_needs_the_file():
    def load():
        os.chdir("." if tfoo.get_rank() == 0 else "/")
        return tfoo.load_checkpoint("only-here.pt")

    tfoo.save_checkpoint("only-here.pt", {"epoch": 1})
    assert list(tfoo.launch(load, world_size=2)) == [{"epoch": 1}] * 2


def test_what_is_no_dict_or_would_lose_a_key_is_refused():
    with pytest.raises(TypeError, match="state must be a dict"):
        tfoo.save_checkpoint("last.pt", net())
    with pytest.raises(TypeError, match="two keys would be stored alike"):
        tfoo.save_checkpoint("last.pt", {"files": {"a": 1, Path("a"): 2}})
    assert not os.listdir()
    torch.save([1], "last.pt")
    with pytest.raises(RuntimeError, match="dict"):
        tfoo.load_checkpoint("last.pt")


def test_the_stored_format_still_opens():
    """`data/checkpoint.pt` is what users have on disk. It is never regenerated."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    state = {"model": model, "optimizer": optimizer}
    saved = tfoo.load_checkpoint(ROOT / "tests/data/checkpoint.pt", state)
    assert (saved["epoch"], saved["notes"]) == (3, {"losses": [0.5, 0.25], "name": "sample"})
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0.5, 1.5]], [2.5])
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1]
