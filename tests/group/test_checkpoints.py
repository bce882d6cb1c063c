"""`save_checkpoint` and `load_checkpoint`."""

import argparse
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


@pytest.mark.parametrize("value", [argparse.Namespace(lr=1), numpy.float64(1), lambda: 1])
def test_a_value_that_could_not_be_loaded_is_refused_by_name(value):
    tfoo.save_checkpoint("state.pt", {"epoch": 1})
    with pytest.raises(TypeError, match=r"state\['config'\]\['deep'\]\[0\] can't go in"):
        tfoo.save_checkpoint("state.pt", {"config": {"deep": [value]}})
    assert tfoo.load_checkpoint("state.pt") == {"epoch": 1}


def test_loading_runs_no_pickled_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"x": Trap()}, "state.pt")
    with pytest.raises(RuntimeError, match=r"state\.pt"):
        tfoo.load_checkpoint("state.pt")
    assert not Path("sprung").exists()


def test_sharded_state_is_refused():
    @tfoo.parallelize(2)
    def save():
        from torch.distributed.fsdp import fully_shard

        tfoo.save_checkpoint("state.pt", {"model": fully_shard(nn.Linear(2, 2))})

    with pytest.raises(TypeError, match=r"\['model'\] is sharded.*torch.distributed.checkpoint"):
        save()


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
