"""What `load_checkpoint` restores besides models and optimizers, and what it gives."""

import argparse
import collections
import gc
import json
import os
import signal
import struct
import zipfile
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_tensors_and_arrays_are_restored_in_place_anywhere():
    def new_state(value, length):
        return {
            "alpha": nn.Parameter(torch.full((2,), value)),
            "deep": {"a": [(torch.full((length, 2), value),)]},
            "counts": argparse.Namespace(seen=numpy.full(3, value)),
            "names": numpy.array([str(value)]),
        }

    tfoo.save_checkpoint("c.pt", new_state(1.0, 5))
    state = new_state(0.0, 0)
    alpha, queue, seen = state["alpha"], state["deep"]["a"][0][0], state["counts"].seen
    tfoo.load_checkpoint("c.pt", state)
    assert (alpha.tolist(), alpha.requires_grad) == ([1, 1], True)
    assert (queue.tolist(), seen.tolist()) == ([[1, 1]] * 5, [1, 1, 1])
    assert state["names"].tolist() == ["1.0"]


def test_plain_values_are_restored_at_the_top_level_only():
    saved = {"step": 7, "name": "b", "best": 0.5, "history": [1, [2]], "args": {"lr": 1}}
    saved |= {"recent": [1, 2], "seen": {3}, "signal": signal.SIGINT, "losses": [torch.ones(())]}
    tfoo.save_checkpoint("c.pt", saved)
    history, recent = [0], collections.deque(maxlen=2)
    state = {"step": 0, "name": "a", "best": None, "history": history, "args": {"lr": 2}}
    state |= {"recent": recent, "seen": set(), "signal": signal.SIGHUP, "losses": []}
    loaded = tfoo.load_checkpoint("c.pt", state)
    assert state == {**saved, "args": {"lr": 2}, "recent": collections.deque([1, 2])}
    assert state["history"] is history
    assert state["signal"] is signal.SIGINT
    history[1].append(3)
    assert loaded["history"] == [1, [2]]


def test_a_list_of_tensors_takes_the_saved_length():
    tfoo.save_checkpoint("c.pt", {"losses": [torch.tensor(1.0), torch.tensor(2.0)]})
    for length in (1, 3):
        losses = [torch.tensor(0) for _ in range(length)]
        first = losses[0]
        tfoo.load_checkpoint("c.pt", {"losses": losses})
        assert (losses, first.dtype) == ([1, 2], torch.float32)
        assert losses[0] is first


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"x": nn.Parameter(torch.ones(3))}, r"state\['x'\].*\(3,\).*\(2,\)"),
        ({"x": numpy.ones(3)}, r"state\['x'\].*\(3,\).*\(2,\)"),
        ({"x": numpy.ones(2, int)}, r"state\['x'\].*int64.*float32"),
        ({"x": []}, r"state\['x'\] is a list"),
        ({"y": torch.ones(2)}, r"lacks state\['y'\]"),
    ],
)
def test_what_does_not_fit_is_an_error(state, text):
    tfoo.save_checkpoint("c.pt", {"x": torch.ones(2)})
    with pytest.raises(RuntimeError, match=text):
        tfoo.load_checkpoint("c.pt", state)


def test_a_number_that_the_file_lacks_keeps_its_value_with_a_warning():
    tfoo.save_checkpoint("c.pt", {})
    state = {"step": 3}
    with pytest.warns(RuntimeWarning, match=r"lacks state\['step'\]"):
        tfoo.load_checkpoint("c.pt", state)
    assert state == {"step": 3}


@tfoo.parallelize(2)
def test_per_rank_values_are_restored_too():
    rank, device = tfoo.get_rank(), tfoo.current_device()
    tfoo.save_checkpoint("c.pt", {}, per_rank={"n": rank, "t": torch.tensor([rank], device=device)})
    own = {"n": -1, "t": torch.tensor([-1], device=device)}
    tfoo.load_checkpoint("c.pt", per_rank=own)
    assert (own["n"], own["t"].tolist(), own["t"].device) == (rank, [rank], device)


def test_an_optimizer_that_is_loaded_before_make_ddp_follows_its_model():
    @tfoo.parallelize(2)
    def train():
        model = nn.Linear(2, 1)
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        tfoo.load_checkpoint("c.pt", state)
        tfoo.make_ddp(model)(torch.ones(2, device=tfoo.current_device())).backward()
        state["optimizer"].step()
        tfoo.save_checkpoint("c.pt", state)
        return state["optimizer"].state[model.bias]["step"].item()

    assert [train(), train()] == [1, 2]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.uint16, torch.float8_e4m3fn]
)
def test_torch_reads_the_file_in_each_of_its_ways(dtype):
    base = torch.arange(12.0).view(3, 4).to(dtype)
    state = {"base": base, "view": base.t()[1:], "empty": base[:0].clone()}
    tfoo.save_checkpoint("c.pt", state)
    assert zipfile.ZipFile("c.pt").testzip() is None
    for loaded in torch.load("c.pt"), torch.load("c.pt", mmap=True), tfoo.load_checkpoint("c.pt"):
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
        assert loaded["base"].data_ptr() % 64 == 0
        assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()


def test_a_legacy_file_and_a_compressed_one_load():
    weights = {"x": torch.arange(100_000.0)}
    torch.save(weights, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(weights, "plain.pt")
    with zipfile.ZipFile("plain.pt") as old, zipfile.ZipFile("packed.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    for path in ("legacy.pt", "packed.pt")[torch.__version__ >= "2.16" :]:  # it refuses the first
        torch.testing.assert_close(tfoo.load_checkpoint(path), weights)


@tfoo.parallelize(2)
def test_the_loaded_dict_is_a_ranks_own_whatever_happens_to_the_file():
    tfoo.save_checkpoint("c.pt", {"x": torch.ones(100_000)})
    loaded = tfoo.load_checkpoint("c.pt")
    loaded["x"][:10] += tfoo.get_rank()
    if tfoo.get_rank() == 0:
        torch.save({"x": torch.zeros(10)}, "c.pt")  # which writes into the same file
    tfoo.barrier()
    assert loaded["x"].sum() == 100_000 + 10 * tfoo.get_rank()


def mapped_copies():
    return {each.path for each in psutil.Process().memory_maps() if "torchfoo-" in each.path}


@pytest.mark.cpu
@tfoo.parallelize(3)
def test_a_hosts_ranks_share_one_copy_until_they_drop_the_dict():
    model = nn.Linear(300, 300)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    state |= {"queue": torch.ones(100_000), "history": [torch.ones(100_000)]}
    model(torch.ones(300)).sum().backward()
    state["optimizer"].step()
    tfoo.save_checkpoint("c.pt", state)
    gc.disable()
    loaded = tfoo.load_checkpoint("c.pt", {**state, "queue": torch.ones(0), "history": []})
    (own,) = mapped_copies()
    assert tfoo.all_gather(own) == [own] * 3
    small = loaded["model"]["bias"]
    del loaded
    assert (mapped_copies(), len(small)) == (set(), 300)


@tfoo.parallelize(3)
def test_a_rank_that_cannot_reach_the_readers_memory_gets_a_copy():
    if tfoo.get_rank() == 2:  # as on another host
        os.readlink = lambda path, **_: ""
    weights = torch.arange(3_000_000.0)
    tfoo.save_checkpoint("c.pt", {"x": weights})
    assert torch.equal(tfoo.load_checkpoint("c.pt")["x"], weights)
    assert len({frozenset(each) for each in tfoo.all_gather(mapped_copies())}) == 1  # all gone


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("model.safetensors", "a safetensors file.*safetensors.torch.load_file"),
        ("sharded", "torch.distributed.checkpoint.load"),
        ("pretrained", "Hugging Face.*from_pretrained"),
        ("empty", "it is a folder"),
    ],
)
def test_another_kind_of_checkpoint_is_named_with_what_reads_it(path, text):
    header = json.dumps({"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    Path("model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\1")
    for folder in ("sharded", "pretrained", "empty"):
        os.mkdir(folder)
    Path("sharded/.metadata").touch()
    Path("pretrained/config.json").touch()
    with pytest.raises(RuntimeError, match=text):
        tfoo.load_checkpoint(path)


def test_a_tuple_and_a_list_of_one_repeated_tensor():
    saved = {"best": (5, torch.tensor(0.5)), "sums": [torch.tensor(n) for n in (1, 2, 3)]}
    tfoo.save_checkpoint("c.pt", saved)
    state = {"best": (0, torch.tensor(0.0)), "sums": [torch.tensor(0)] * 3}
    tfoo.load_checkpoint("c.pt", state)
    assert state == saved


def test_a_file_with_pickled_objects_says_how_to_allow_them():
    torch.save({"args": argparse.Namespace()}, "c.pt")
    with pytest.raises(RuntimeError, match=r"argparse.Namespace would run.*add_safe_globals"):
        tfoo.load_checkpoint("c.pt")
