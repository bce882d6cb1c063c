"""Launchers on one machine: their variables, a real torchrun, and one that we don't know."""

import os
import re
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import run, start, torchrun, write

import torchfoo as tfoo
from torchfoo._caller.hosts import choose_hosts
from torchfoo._launcher import join
from torchfoo._options import Options
from torchfoo._system import environment, identity, slurm
from torchfoo._system.placement import RankLocation

SRUN = "SLURM_PROCID=3 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_GTIDS=2,3"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", ("torchrun", 5, 8, 1, 4)),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1", ("Open MPI", 1, 2, 0, 1)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("MPICH", 1, 2, 1, 2)),
        (SRUN, ("srun", 3, 4, 1, 2)),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", ("srun", 3, 4, 1, 2)),
        (f"{SRUN} {OPEN_MPI}", ("Open MPI", 1, 2, 0, None)),
        (f"{SRUN} RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", ("torchrun", 0, 2, 0, None)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", ("MVAPICH2", 1, 2, None, None)),
        ("PALS_RANKID=1 PMI_SIZE=2 PALS_LOCAL_RANKID=0", ("Cray PALS", 1, 2, 0, None)),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", ("jsrun", 1, 2, None, None)),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_TASK_LOCAL_ID=1", ("Flux", 1, 2, 1, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_LOCALID=0", None),  # an sbatch shell
        (SRUN.replace("STEP_ID=0", "STEP_ID=4294967290"), None),  # salloc's shell
        ('SM_CURRENT_HOST=b SM_HOSTS=["a","b"]', ("SageMaker", 1, 2, None, None)),
        ('SM_CURRENT_HOST=a SM_HOSTS=["a"]', None),
        ("RANK=3", None),
        ("RANK=gold WORLD_SIZE=big", None),
        ("RANK= WORLD_SIZE= LOCAL_RANK=", None),
        ("RANK=-1 WORLD_SIZE=1 LOCAL_RANK=-1", None),
    ],
)
def test_the_table(variables, expected):
    assert identity.detect(dict(pair.split("=") for pair in variables.split())) == expected


@pytest.mark.cpu
def test_left_over_variables_get_a_warning_that_names_both(monkeypatch):
    for pair in f"{SRUN} RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost".split():
        monkeypatch.setenv(*pair.split("="))
    both = "RANK=0 and WORLD_SIZE=1 contradict srun's SLURM_PROCID=3 and SLURM_STEP_NUM_TASKS=4"
    with pytest.warns(RuntimeWarning, match=both):
        tfoo.parallelize()(int)()
    for nested in ("RANK=3 WORLD_SIZE=4", "RANK=6 WORLD_SIZE=8", "TORCHELASTIC_RUN_ID=none"):
        variables = dict(pair.split("=") for pair in nested.split())
        assert identity.contradiction(os.environ | variables) is None
    outvoted = identity.contradiction({**os.environ, "MASTER_ADDR": ""})
    assert outvoted.startswith(f"{both}. torchfoo goes by the last two")
    monkeypatch.delenv("SLURM_PROCID")
    with pytest.raises(ValueError, match="but the job with RANK=0 and WORLD_SIZE=1 has 1 ranks"):
        tfoo.parallelize(2)(int)()


def test_a_stray_rank_changes_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    assert tfoo.get_rank() == 0
    assert list(tfoo.launch(tfoo.get_rank, world_size=2)) == [0, 1]


def test_a_rank_that_cannot_join_says_what_to_set(monkeypatch):
    monkeypatch.setenv("FLUX_TASK_RANK", "1")
    monkeypatch.setenv("FLUX_JOB_SIZE", "2")
    assert (tfoo.get_rank(), tfoo.get_world_size()) == (1, 2)
    with pytest.raises(tfoo.LaunchError, match=r"set MASTER_ADDR .* and MASTER_PORT"):
        tfoo.parallelize()(print)()
    with pytest.raises(ValueError, match="world_size is 3, but the job that Flux started has 2"):
        tfoo.parallelize(3)(print)()
    assert list(tfoo.launch(tfoo.get_rank, world_size=3, launcher="local")) == [0, 1, 2]


@pytest.mark.leaves_files
def test_a_script_under_torchrun():
    path = write("""
        class Net(torch.nn.Linear):
            pass

        def place():
            return tfoo.get_rank(), tfoo.get_world_size(), tfoo.get_local_rank()

        before = place()
        assert before == (int(os.environ["RANK"]), 2, int(os.environ["RANK"]))
        environment = dict(os.environ)
        for _ in range(3):
            model, first = tfoo.parallelize()(lambda: (tfoo.make_ddp(Net(1, 1)), place()))()
            assert (type(model), first) == (Net, (0, 2, 0))
        assert list(tfoo.launch(lambda: (place(), os.getpid())))[before[0]] == (before, os.getpid())
        assert tfoo.parallelize()(lambda: torch.distributed.destroy_process_group() or 5)() == 5
        def main():
            torch.distributed.init_process_group("gloo")
            return tfoo.all_gather(place()[0])
        for _ in range(2):
            assert tfoo.parallelize(backend="none")(main)() == [0, 1]
        assert (place(), tfoo.is_distributed()) == (before, False)
        assert environment.items() <= os.environ.items()
        sys.stdout.write("fine\\n")
    """)
    assert run(*torchrun("--nproc-per-node=2"), path).stdout.count("fine\n") == 2


@pytest.mark.slow
@pytest.mark.leaves_files
def test_two_torchruns_restart_though_only_one_counts_it():
    path = write("""
        rank = tfoo.get_rank()
        open(f"starts-{rank}", "a").write("x")
        attempt = os.path.getsize(f"starts-{rank}")
        if (rank, attempt) == (1, 1):  # before the rendezvous, where rank 0 waits
            time.sleep(5)
            os._exit(1)

        @tfoo.parallelize(timeout=60)
        def work():
            tfoo.barrier()
            if attempt == 2:
                os._exit(1) if rank else time.sleep(3600)
            return tfoo.all_gather(attempt)

        print(work())
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    job = [word for word in torchrun(endpoint, "--rdzv-backend=c10d") if word != "--standalone"]
    job += ["--nnodes=2", "--max-restarts=2", "--rdzv-id=job"]
    hosts = [start(*job, f"--rdzv-conf=is_host={n}", path) for n in (1, 0)]
    outputs = [host.communicate()[0] for host in hosts]
    assert all("[3, 3]\n" in output for output in outputs), "\n".join(outputs)


def ranks_by_hand(source):
    """Start two ranks as a launcher would that leaves the others running when one fails."""
    path = write(source)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = ["MASTER_ADDR=localhost", f"MASTER_PORT={probe.getsockname()[1]}"]
    ranks = [start("env", f"ME={n}", "US=2", *rendezvous, sys.executable, path) for n in (0, 1)]
    return [(rank.communicate()[0], rank.returncode) for rank in ranks]


UNKNOWN = """
    @tfoo.parallelize(rank_env={{"RANK": "ME", "WORLD_SIZE": "US"}}, grace_period=1)
    def work():
        return {}

    print("rank", tfoo.get_rank(), "got", work())
"""


@pytest.mark.slow
def test_an_unknown_launcher():
    ends = ranks_by_hand(UNKNOWN.format("tfoo.all_gather(os.environ['RANK'])"))
    for rank, (output, code) in enumerate(ends):
        assert (code, output.splitlines()[-1]) == (0, f"rank {rank} got ['0', '1']")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0 if tfoo.get_rank() else time.sleep(3600)", "rank 1 on .* raised ZeroDivisionError"),
        ("1 / 0 if tfoo.get_rank() else tfoo.barrier()", "rank 1 on .* raised ZeroDivisionError"),
        ("os._exit(3) if tfoo.get_rank() else time.sleep(3600)", "rank 1 on .* died"),
        ("tfoo.get_rank() or tfoo.barrier()", "rank 1 on .* has returned, and left rank 0"),
        ("sys.exit(4) if tfoo.get_rank() else tfoo.barrier()", "rank 1 on .* raised SystemExit: 4"),
    ],
    ids=["busy", "in a collective", "died", "stuck", "exited"],
)
@pytest.mark.slow
def test_one_failing_rank_ends_them_all(body, words):
    (first, first_code), (_, second_code) = ranks_by_hand(UNKNOWN.format(body))
    assert re.search(words, first), first
    assert first_code
    assert second_code


@pytest.mark.gpu(2)
def test_a_launchers_ranks_that_see_overlapping_gpus_each_get_a_free_one():
    """By its local rank alone, each would take GPU 1."""
    ends = ranks_by_hand("""
        os.environ["CUDA_VISIBLE_DEVICES"] = ["1,0", "0,1"][int(os.environ["ME"])]

        def own_gpu():
            return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[tfoo.current_device().index]

        print(*tfoo.launch(own_gpu, rank_env={"RANK": "ME", "WORLD_SIZE": "US"}))
    """)
    assert [(output.splitlines()[-1], code) for output, code in ends] == [("1 0", 0)] * 2


def test_a_launcher_that_leaves_gpus_unused_gets_a_warning():
    locations = [RankLocation("a", 0, ["x", "y", "z"]), RankLocation("a", 1, ["x", "y", "z"])]
    member = SimpleNamespace(
        rank_table=SimpleNamespace(locations=locations), local_rank=0, local_size=2
    )
    with pytest.warns(RuntimeWarning, match="a has 3 GPUs, but the launcher started only 2"):
        join._warn_of_idle_gpus(member, 0)


def parents():
    import psutil

    return " ".join(word for parent in psutil.Process().parents()[:2] for word in parent.cmdline())


@pytest.mark.slow
def test_launcher_torchrun_starts_the_ranks(start_method, capsys):
    def work(data):
        print("hello")
        return tfoo.all_reduce(data + tfoo.get_rank(), "sum").item(), parents()

    results = tfoo.launch(work, (torch.ones(1),), world_size=2, launcher="torchrun", log_dir="logs")
    for total, ancestry in results:
        assert total == 3
        assert "torch.distributed.run" in ancestry
        assert f"--start-method={start_method}" in ancestry
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 1] hello", "hello"]
    assert [log.read_text() for log in Path("logs").glob("*/*")] == ["hello\n"] * 2


@pytest.mark.slow
def test_launcher_torchrun_brings_failures_back(monkeypatch):
    monkeypatch.setenv("TORCHFOO_LAUNCHER", "torchrun")
    monkeypatch.setenv("TORCHFOO_START_METHOD", "spawn")
    with pytest.raises(ZeroDivisionError):
        tfoo.parallelize(2)(lambda: 1 / tfoo.get_rank() and tfoo.barrier())()
    with pytest.raises(tfoo.WorkerDiedError) as caught:
        tfoo.parallelize(2)(lambda: os._exit(7) if tfoo.get_rank() else tfoo.barrier())()
    assert (caught.value.rank, caught.value.exitcode) == (1, 7)


def test_a_jobs_gpus_are_read_from_scontrol():
    details = """JobId=8 ArrayJobId=7
     Nodes=z CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)
JobId=7 ArrayJobId=7
   NumNodes=4 NumCPUs=4
     Nodes=a[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:4(IDX:0-3)
     Nodes=b CPU_IDs=0,2 Mem=9 GRES=gpu:h100:2(IDX:0,3),gpu:1g.5gb:1(IDX:4),nic:2(CNT:2)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
"""
    assert slurm.parse_gpus(details, "7") == {"a1": 4, "a2": 4, "b": 3, "c": 0}


def test_an_infiniband_partition_key_is_no_secret():
    env = {"NCCL_IB_PKEY": "1", "WANDB_API_KEY": "2", "HF_APIKEY": "3"}
    assert environment.for_other_hosts(env) == {"NCCL_IB_PKEY": "1"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "bc"),
        ({"world_size": 2}, "b"),
        ({"world_size": 5}, "bc"),
        ({"devices": [1], "world_size": 1}, "b"),
        ({"devices": "cpu"}, "abc"),
        ({"devices": "cpu", "world_size": 4}, "a"),
        ({"devices": "cpu", "world_size": 4, "workers_per_host": 2}, "ab"),
    ],
)
def test_the_nodes_that_a_call_takes_when_the_callers_has_no_gpu(monkeypatch, options, expected):
    for pair in ("SLURM_JOB_ID=1", "SLURM_JOB_NODELIST=a,b,c", "SLURMD_NODENAME=a"):
        monkeypatch.setenv(*pair.split("="))
    monkeypatch.setattr(slurm, "gpus_by_node", lambda job: {"a": 0, "b": 4, "c": 1})
    checked = Options().updated({"launcher": "auto", **options})
    hosts = choose_hosts(checked, checked.world_size)
    assert "".join("a" if host.is_local else host.name for host in hosts) == expected
