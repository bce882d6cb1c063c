"""Programs that work under plain torchrun work here."""

import os
import socket
import sys
import time
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from support import ones, run, torchrun, write

import torchfoo as tfoo
from torchfoo._system.private import pytorch


@pytest.mark.parametrize("leaver", [0, 1])
def test_one_ranks_exit_is_its_none(leaver):
    found = tfoo.launch(lambda: sys.exit(0) if tfoo.get_rank() == leaver else 1, world_size=2)
    assert (found[leaver], found[1 - leaver]) == (None, 1)


@pytest.mark.cpu
@tfoo.parallelize(2)
def test_messages_on_a_group_that_torchs_world_does_not_list():
    from torchfoo._system.private import pytorch

    rank, store = dist.get_rank(), dist.PrefixStore("own", pytorch.store_of(dist.group.WORLD))
    group, gloo = dist.ProcessGroup(store, rank, 2), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, 2))
    value = torch.tensor([7 - 7 * rank])
    (group.recv if rank else group.send)([value], 1 - rank, 0).wait()
    assert value.item() == 7
    dist.barrier()


@pytest.mark.slow
@tfoo.parallelize(2)
def test_all_reduce_compiles_into_one_graph():
    def step(x):
        return [tfoo.all_reduce(x * 2, op) for op in ("sum", "mean", "max")]

    found = torch.compile(step, fullgraph=True, backend="aot_eager")(ones() + tfoo.get_rank())
    assert [each.item() for each in found] == [6, 3, 4]


@pytest.mark.parametrize("backend", ["auto", "none"])
def test_a_function_can_make_groups_of_its_own(backend):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        own = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    @tfoo.parallelize(2, backend=backend, timeout=60)
    def remake():
        rank, totals = tfoo.get_rank(), []
        for method in ("env://", own) if backend == "none" else (own,):
            if dist.is_initialized():
                dist.destroy_process_group()
            dist.init_process_group("gloo", method, rank=rank, world_size=2)
            dist.all_reduce(total := torch.ones(1))
            totals.append(total.item())
        return set(totals), {"NCCL_SOCKET_IFNAME", "TORCHELASTIC_USE_AGENT_STORE"} & set(os.environ)

    assert remake() == ({2}, {"NCCL_SOCKET_IFNAME"} & set(os.environ))


@pytest.mark.gpu(2)
def test_a_healthy_wait_queries_no_cuda_event_and_a_stall_does_on_its_own_gpu():
    def train(mismatch):
        c10d = torch._C._distributed_c10d
        is_new = pytorch.nccl_name() == "nccl2"
        name = "_dump_fr_trace_json" if is_new else "_dump_nccl_trace_json"
        dump = getattr(c10d, name)

        def noting_dump(with_entries, *args, **backend):
            if with_entries and bool(backend) == is_new:
                Path(f"rank {tfoo.get_rank()} on {torch.cuda.current_device()}").touch()
            return dump(with_entries, *args, **backend)

        setattr(c10d, name, noting_dump)
        for pause in 0, 4:
            time.sleep(0 if tfoo.get_rank() else pause)
            dist.all_reduce(total := ones(1 + 10**6 * mismatch * tfoo.get_rank()))
            total.sum().item()

    with tfoo.Ranks(2) as ranks:
        ranks.run(train, False)
        time.sleep(3)
        assert not os.listdir()
        with pytest.raises(tfoo.WorkerStuckError, match="don't match"):
            ranks.run(train, True)
    assert sorted(os.listdir()) == ["rank 0 on 0", "rank 1 on 1"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("PET_NNODES=2:4 PET_NPROC_PER_NODE=1", "elastic.*torchrun"),
        ("PET_NNODES=1:2 PET_NODE_RANK=0", "elastic.*torchrun"),
        ("PET_NNODES=2 PET_RDZV_BACKEND=c10d", "no PET_NODE_RANK.*torchrun"),
        ("WORLD_SIZE=2 RANK=1", "MASTER_ADDR isn't set"),
        ("WORLD_SIZE=8 NODE_RANK=1 MASTER_ADDR=localhost", "RANK isn't set"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "Set WORLD_SIZE"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK isn't"),
    ],
)
def test_a_larger_world_that_cannot_be_joined_is_refused(variables, words, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(tfoo.LaunchError, match=words):
        tfoo.parallelize(1)(int)()
    assert tfoo.parallelize(1, launcher="local")(int)() == 0


@pytest.mark.parametrize(
    "env",
    [
        {"TOKEN": b"s3cret"},
        {"TOKEN": ["s3cret"]},
        {"TOKEN": "s3cret\0"},
        {"TOKEN=s3cret": ""},
        {("TOKEN", "s3cret"): ""},
        [("TOKEN", "s3cret")],
        "TOKEN=s3cret",
    ],
)
def test_no_error_shows_a_variables_value(env):
    with pytest.raises((TypeError, ValueError), match="env") as caught:
        tfoo.parallelize(2, env=env)
    assert "s3cret" not in str(caught.value)


def test_the_debug_log_shows_no_variables_value(caplog):
    with caplog.at_level("DEBUG", "torchfoo"):
        tfoo.launch(tfoo.barrier, world_size=2, env={"TOKEN": "s3cret"})
    assert ("packed" in caplog.text, "s3cret" in caplog.text) == (True, False)


def test_a_maps_smaller_results_hold_no_mapping():
    def mappings():
        return len(psutil.Process().memory_maps(grouped=False))

    with tfoo.Ranks(2) as ranks:
        before = mappings()
        kept = list(ranks.map(lambda n: numpy.full(100_000, n), range(300)))
        assert mappings() - before < 100
    assert [each[-1] for each in kept] == list(range(300))


TURNS_LARGE = """
    def work(index):
        if index < 1500:
            return None
        with open("made", "a") as file:
            file.write(".")
        return torch.full((2**21,), float(index))  # 8 MiB

    os.makedirs("taken", exist_ok=True)
    with tfoo.Ranks(2) as ranks:
        for index, value in enumerate(ranks.map(work, range(1600))):
            if index < 1500:
                assert value is None
                continue
            assert value[0] == index
            # Under a launcher each process takes every result, and the quicker one sets the pace.
            open(f"taken/{index}", "w").close()
            if index < 1505:
                time.sleep(0.2)
            made = os.path.getsize("made")
            taken = len(os.listdir("taken"))
            assert made - taken <= 2 * 8, (made, taken)
    assert index == 1599
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[sys.executable], torchrun("-r0", "--nproc-per-node=2")])
@pytest.mark.leaves_files
def test_a_map_whose_results_turn_large_stays_within_its_bytes(launcher):
    run(*launcher, write(TURNS_LARGE))
    assert Path("made").stat().st_size == 100
