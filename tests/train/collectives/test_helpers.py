"""The helpers and the group functions, with a group and without."""

import socket
import sys
import time
from pathlib import Path

import pytest
import torch
from support import start, write

import torchfoo as tfoo
from torchfoo.dist import get_rank


def test_the_public_names_are_the_contract():
    public = {name for name in vars(tfoo) if not name.startswith("_")}
    assert public == set(tfoo.__all__)
    assert {name for name in vars(tfoo.dist) if not name.startswith("_")} == set(tfoo.dist.__all__)
    errors = {"LaunchError", "WorkerError", "WorkerDiedError", "WorkerStuckError"}
    running = {
        "launch",
        "Results",
        "Ranks",
        "Kept",
        "on_caller",
        "shutdown",
        "assert_same_training",
    }
    assert public - set(tfoo.dist.__all__) == {"dist"} | running | errors


def test_with_no_group_the_helpers_are_a_world_of_one():
    assert (get_rank(), tfoo.get_local_rank(), tfoo.get_restart_count()) == (0, 0, 0)
    assert (tfoo.get_world_size(), tfoo.get_local_world_size()) == (1, 1)
    assert not tfoo.is_distributed()
    assert tfoo.rank_zero_only(lambda: 5)() == 5
    assert (tfoo.broadcast("x"), tfoo.all_gather("x"), tfoo.all_reduce(3, "max")) == ("x", ["x"], 3)
    tensor = torch.ones(2)
    assert tfoo.all_reduce(tensor).data_ptr() != tensor.data_ptr()
    model = torch.nn.Linear(1, 1)
    with tfoo.rank_zero_first():
        tfoo.barrier()
        assert tfoo.make_ddp(model) is model
    tfoo.cleanup_distributed()


@tfoo.parallelize(3)
def test_collectives_on_objects():
    rank = get_rank()
    assert (tfoo.get_local_rank(), tfoo.get_local_world_size()) == (rank, 3)
    assert str(tfoo.current_device()) == (f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    assert tfoo.broadcast({"from": rank}, src=2) == {"from": 2}
    assert [t.item() for t in tfoo.all_gather(torch.tensor(rank))] == [0, 1, 2]


@tfoo.parallelize(2)
def test_all_reduce():
    rank = get_rank()
    assert [tfoo.all_reduce(rank + 1, op) for op in ("sum", "MEAN", "min", "max")] == [3, 1.5, 1, 2]
    assert tfoo.all_reduce(0.5 if rank else 0, "sum") == 0.5
    assert tfoo.all_reduce(2**62 + 1, "sum") == 2**63 + 2
    tensor = torch.tensor([rank, 4])
    assert tfoo.all_reduce(tensor).tolist() == [0.5, 4]
    assert tfoo.all_reduce(tensor, "sum").dtype == torch.int64
    assert tensor.tolist() == [rank, 4]
    half = tfoo.all_reduce(torch.tensor(60000, dtype=torch.float16))
    assert (half.item(), half.dtype) == (60000, torch.float16)
    assert tfoo.all_reduce(torch.tensor([True, rank == 1]), "sum").tolist() == [2, 1]
    assert not tfoo.all_reduce(torch.ones(2, 3, requires_grad=True).t()).requires_grad


@tfoo.parallelize(3)
def test_rank_zero_goes_first():
    with tfoo.rank_zero_first():
        if get_rank() == 0:
            time.sleep(0.3)
            Path("data").write_text("ready")
        assert Path("data").read_text() == "ready"


@tfoo.parallelize(2)
def test_make_ddp_wraps_once_and_passes_options_on():
    ddp = tfoo.make_ddp(torch.nn.Linear(2, 2), find_unused_parameters=True)
    assert isinstance(ddp, torch.nn.parallel.DistributedDataParallel)
    assert ddp.find_unused_parameters
    assert tfoo.make_ddp(ddp) is ddp
    assert torch.equal(*tfoo.all_gather(ddp.module.weight))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: tfoo.all_reduce(1, "median"), ValueError, "op must be one of"),
        (lambda: tfoo.all_reduce(["1"]), TypeError, "a number or a tensor"),
        (lambda: tfoo.broadcast(1, src=1), ValueError, "src"),
        (lambda: tfoo.make_ddp(torch.nn.Linear), TypeError, "takes a torch.nn.Module"),
        (lambda: tfoo.setup_distributed(0, 2), ValueError, "master_port or set MASTER_PORT"),
        (lambda: tfoo.setup_distributed(2, 2, master_port=1), ValueError, "rank must be from 0"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_setup_distributed_for_a_world_of_one():
    assert tfoo.setup_distributed(0, 1) is False
    assert not tfoo.is_distributed()
    try:
        assert tfoo.setup_distributed(0, 1, backend="gloo", force=True) is True
        assert tfoo.all_gather(1) == [1]
        with pytest.raises(RuntimeError, match="call cleanup_distributed"):
            tfoo.setup_distributed(0, 1, force=True)
    finally:
        tfoo.cleanup_distributed()
    assert not tfoo.is_distributed()


def test_setup_distributed_works_again_and_again_in_the_users_own_processes():
    path = write("""
        rank = int(sys.argv[1])
        for _ in range(5):
            assert tfoo.setup_distributed(rank, 2, master_port=sys.argv[2], timeout=60)
            inner = tfoo.parallelize()(lambda: tfoo.all_reduce(1, "sum"))
            print("total", inner(), tfoo.get_local_rank())
            tfoo.cleanup_distributed()
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank, process in enumerate([start(sys.executable, path, rank, port) for rank in (0, 1)]):
        output = process.communicate()[0]
        assert (process.returncode, output.count(f"total 2 {rank}\n")) == (0, 5), output
