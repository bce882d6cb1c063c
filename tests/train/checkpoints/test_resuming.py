"""Checkpoints of real training: `per_rank`, and sharded models."""

import os
import random
import signal

import numpy
import pytest
import torch
from support import ROOT
from torch import nn
from torch.utils.data import DistributedSampler

import torchfoo as tfoo


def make_loader(kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = torch.linspace(-1, 1, 24 * 4).view(24, 4)
    if kind == "sampler":
        return StatefulDataLoader(data, 4, sampler=DistributedSampler(data))
    generator = torch.Generator().manual_seed(5) if kind == "generator" else None
    workers = int(kind == "worker")
    return StatefulDataLoader(tfoo.shard(data), 4, True, generator=generator, num_workers=workers)


def train(path, kind, die_at=()):
    """Saves after each step and each epoch, and is killed after the saves in `die_at`."""

    def save(epoch, moment):
        tfoo.save_checkpoint(path, {**state, "epoch": epoch, "step": step}, per_rank=per_rank)
        if moment in die_at and tfoo.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(tfoo.get_rank())
    model = tfoo.make_ddp(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 9))
    loader = make_loader(kind)
    state, per_rank = {"model": model, "steppers": [optimizer, schedule]}, {"loader": loader}
    saved = tfoo.load_checkpoint(path, state, per_rank=per_rank) or {"epoch": 0, "step": 0}
    step = saved["step"]
    for epoch in range(saved["epoch"], 4):
        if kind == "sampler":
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            output = model(batch.to(tfoo.current_device()))
            (output - random.random() - numpy.random.randn()).square().mean().backward()
            optimizer.step()
            schedule.step()
            step += 1
            save(epoch, step)
        save(epoch + 1, f"end {epoch}")
    return model.state_dict(), tfoo.get_restart_count()


@pytest.mark.parametrize(
    "kind",
    ["shuffle", "generator", "sampler", pytest.param("worker", marks=pytest.mark.leaves_files)],
)
def test_a_run_killed_in_mid_epoch_resumes_bit_for_bit(kind):
    run = tfoo.parallelize(2, max_restarts=3)(train)
    whole, _ = run("whole.pt", kind)
    resumed, restarts = run("broken.pt", kind, die_at=(4, 6, "end 2"))
    assert restarts == 3
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_per_rank_state_takes_no_key_and_needs_its_world_size():
    @tfoo.parallelize(2)
    def save_and_load():
        tfoo.save_checkpoint("state.pt", state, per_rank={"seen": [tfoo.get_rank()]})
        assert tfoo.load_checkpoint("state.pt", per_rank={}) == {**state, "seen": [tfoo.get_rank()]}

    state = {"per_rank": 1, "random": 2, "state": 3}
    save_and_load()
    assert type(torch.load("state.pt", weights_only=True)) is dict
    assert torch.load("state.pt", mmap=True) == tfoo.load_checkpoint("state.pt") == state
    with pytest.raises(RuntimeError, match=r"for 2 ranks, and this run has 1. Leave per_rank out"):
        tfoo.load_checkpoint("state.pt", per_rank={})
    with pytest.raises(RuntimeError, match=r"for no ranks.*Leave per_rank out"):
        tfoo.load_checkpoint(ROOT / "tests/data/checkpoint.pt", per_rank={})


@tfoo.parallelize(2)
def test_a_collective_save_fails_on_every_rank():
    with pytest.raises(TypeError, match=r"per_rank\['x'\] can't go in"):
        tfoo.save_checkpoint("state.pt", {}, per_rank={"x": print if tfoo.get_rank() else 1})
    with pytest.raises(ValueError, match="both state and per_rank"):
        tfoo.save_checkpoint("state.pt", {"x": 1}, per_rank={"x": 1})
    with pytest.raises(OSError, match="can't save the checkpoint"):
        tfoo.save_checkpoint("/dev/null/state.pt", {}, per_rank={})


@tfoo.parallelize(2)
def test_the_stored_format_with_per_rank_state_still_opens():
    """`data/per_rank.pt` is never regenerated. Each rank had just seeded all with its number."""
    rank, layer = tfoo.get_rank(), nn.Linear(1, 1, bias=False)
    loader = make_loader("generator")
    per_rank = {"layers": [layer], "loader": loader}
    saved = tfoo.load_checkpoint(ROOT / "tests/data/per_rank.pt", per_rank=per_rank)
    assert (saved["epoch"], saved["seen"], layer.weight.item()) == (3, 10 + rank, rank)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
    assert numpy.random.rand() == numpy.random.RandomState(rank).rand()
    assert random.random() == random.Random(rank).random()
    assert loader.generator.initial_seed() == rank


def fit(style, load=None, save=None):
    """Two steps on the same batch, so that every world size has the same gradients."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(bool(load))
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model.append(nn.Linear(4, 1))  # fewer rows than ranks
    model[3].weight = model[2].weight
    if style == "fsdp":
        fully_shard(model[0])
        fully_shard(model)
    elif style == "tensor":
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh("cpu", (tfoo.get_world_size(),)), plan)
    state = {"nets": [model], "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}
    if load:
        tfoo.load_checkpoint(load, state)
    for _ in range(2):
        state["optimizer"].zero_grad()
        model(torch.eye(4)).square().mean().backward()
        for parameter in model.parameters():  # over gloo, torch 2.8's FSDP2 sums the gradients
            parameter.grad.sign_()
        state["optimizer"].step()
    tfoo.save_checkpoint(save, state)


@pytest.mark.cpu
def test_sharded_state_saves_plainly_and_loads_at_any_world_size():
    def weights_and_moments(path):
        saved = torch.load(path, weights_only=True)
        (weights,) = saved["nets"]
        assert {type(tensor) for tensor in weights.values()} == {torch.Tensor}
        assert weights["2.weight"].data_ptr() == weights["3.weight"].data_ptr()
        return weights, saved["optimizer"]["state"]

    def assert_close(*paths):
        torch.testing.assert_close(*map(weights_and_moments, paths))

    fit("plain", save="0.pt")
    tfoo.parallelize(2)(fit)("fsdp", save="sharded0.pt")
    assert_close("sharded0.pt", "0.pt")
    for index, (style, ranks) in enumerate([("fsdp", 3), ("tensor", 2), ("plain", 1)]):
        fit("plain", f"{index}.pt", f"{index + 1}.pt")
        tfoo.parallelize(ranks)(fit)(style, f"sharded{index}.pt", f"sharded{index + 1}.pt")
        assert_close(f"sharded{index + 1}.pt", f"{index + 1}.pt")


@tfoo.parallelize(2)
def test_sharded_state_that_cannot_be_gathered_is_refused():
    from torch.distributed.fsdp import fully_shard

    class Holder:
        def state_dict(self):
            return model.state_dict()

    model = fully_shard(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"different sharded tensors.*distributed.checkpoint"):
        tfoo.save_checkpoint("state.pt", {f"stage {tfoo.get_rank()}": model})
    with pytest.raises(TypeError, match=r"state\['held'\]\['weight'\] is sharded"):
        tfoo.save_checkpoint("state.pt", {"held": Holder()}, per_rank={})
    tfoo.save_checkpoint("state.pt", {"held": Holder().state_dict()})
    with pytest.raises(RuntimeError, match="size mismatch"):
        tfoo.load_checkpoint("state.pt", {"held": fully_shard(nn.Linear(2, 4))})
