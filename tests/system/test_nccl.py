"""Two ranks over nccl: on two GPUs, or sharing one. The same tests also run on gloo and the CPU."""

import copy
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import torchfoo as tfoo
from torchfoo._system import process_group


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def two(request):
    """The options for two ranks."""
    if request.param == "gloo":
        return {"world_size": 2, "backend": "gloo", "devices": "cpu"}
    return request.getfixturevalue("two_gpus")


def total():
    """A collective that has ended when this returns, as nccl's otherwise haven't."""
    value = torch.ones(1, device=tfoo.current_device())
    torch.distributed.all_reduce(value)
    return value.item()


def fit(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(tfoo.shard(batch).to(tfoo.current_device())).square().mean().backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adam(model):
    """Blind to the gradients' scale: over gloo, torch 2.8's FSDP2 sums where it should average."""
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-12)


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = tfoo.current_device()
    return fully_shard(model.to(device), mesh=init_device_mesh(device.type, (2,)))


@pytest.mark.parametrize(
    ("wrap", "optimizer"), [(tfoo.make_ddp, sgd), (fsdp, adam)], ids=["DDP", "FSDP2"]
)
def test_training_across_a_checkpoint_matches_one_process(two, wrap, optimizer):
    @tfoo.parallelize(**two, in_place=False)
    def train(model, batches):
        model = wrap(model)
        state = {"model": model, "optimizer": optimizer(model)}
        tfoo.load_checkpoint("state.pt", state)
        fit(*state.values(), batches)
        tfoo.save_checkpoint("state.pt", state)
        return torch.distributed.get_backend()

    model, batches = nn.Linear(4, 4), torch.randn(4, 8, 4)
    assert [train(model, half) for half in batches.chunk(2)] == [two["backend"]] * 2
    alone = copy.deepcopy(model).to(tfoo.current_device())
    fit(alone, optimizer(alone), batches)
    torch.testing.assert_close(torch.load("state.pt")["model"], dict(alone.cpu().state_dict()))


def test_the_helpers(two):
    def check():
        rank = tfoo.get_rank()
        for device in (torch.device("cpu"), tfoo.current_device()):
            value = torch.full([rank + 1], rank + 1.0, device=device)
            results = [tfoo.all_reduce(value[:1]), tfoo.broadcast(value, 1), tfoo.all_concat(value)]
            assert [each.tolist() for each in results] == [[1.5], [2, 2], [1, 2, 2]]
            assert {each.device for each in results} == {device}
        with tfoo.rank_zero_first():
            pass
        tfoo.barrier()
        return tfoo.all_gather(rank), tfoo.current_device().type

    kind = "cuda" if two["backend"] == "nccl" else "cpu"
    assert list(tfoo.launch(check, **two)) == [([0, 1], kind)] * 2


def only_rank_one(action):
    total()
    return action() if tfoo.get_rank() else total()


def test_a_crash_and_a_missing_collective_name_the_rank(two):
    with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 .* SIGABRT"):
        tfoo.launch(only_rank_one, [os.abort], **two)
    with pytest.raises(tfoo.WorkerStuckError, match=r"rank 1 .* has returned"):
        tfoo.launch(only_rank_one, [int], **two)


def test_a_slow_rank_is_waited_for(two):
    results = tfoo.launch(
        only_rank_one, [lambda: time.sleep(2.5) or total()], grace_period=1, **two
    )
    assert list(results) == [2, 2]


def test_a_restart(two):
    def flaky():
        return total() if tfoo.get_restart_count() else os._exit(1)

    assert list(tfoo.launch(only_rank_one, [flaky], max_restarts=1, **two)) == [2, 2]


def test_ctrl_c_while_a_rank_waits_in_a_collective(two):
    caller = os.getpid()
    with pytest.raises(KeyboardInterrupt):
        tfoo.launch(
            only_rank_one, [lambda: os.kill(caller, signal.SIGINT) or time.sleep(99)], **two
        )


def test_ranks_recover_from_an_exception_in_mid_collective(two):
    with tfoo.Ranks(**two) as ranks:
        kept = ranks.keep(lambda: torch.ones(1, device=tfoo.current_device()))
        with pytest.raises(ZeroDivisionError):
            ranks.run(only_rank_one, lambda: 1 / 0)
        assert ranks.run(lambda value: value.item() + total(), kept) == 3


def test_a_helper_fails_after_an_abort_and_does_not_act_as_a_world_of_one(two):
    def work():
        total()
        if tfoo.get_rank():
            raise ZeroDivisionError
        process_group.uses_nccl = lambda: True  # so that gloo's group is aborted as nccl's is
        try:
            total()
        finally:
            try:
                time.sleep(0.1)
            except KeyboardInterrupt:  # it was held up by the collective
                time.sleep(0.1)
            with pytest.raises(RuntimeError, match="was aborted"):
                tfoo.all_gather(0)
            Path("refused").touch()

    with tfoo.Ranks(**two) as ranks:
        with pytest.raises(ZeroDivisionError):
            ranks.run(work)
        assert Path("refused").exists()
        assert ranks.run(tfoo.all_gather, 1) == [1, 1]
