"""A run ends early only on proof, and a hang never outlasts torch's own limit for long."""

import os
import threading
import time
from datetime import timedelta

import programs
import pytest
import torch
import torch.distributed as dist
from support import ones, run, torchrun, write

import torchfoo as tfoo
from torchfoo._caller import services

HOUR = 3600  # a test that waited for this would hit its time limit
SLOW = 2.5  # long enough for the watch to look closely


def pipeline(rank):
    for step in range(2):
        if rank > 0:
            dist.recv(ones(), rank - 1)
        if rank < 2:
            dist.send(ones(), rank + 1)
        elif step == 0:
            time.sleep(SLOW)


def collect_from_any(rank):
    if rank:
        time.sleep(SLOW * (rank - 1))
        dist.send(ones(), 0)
    else:
        assert {dist.recv(ones()), dist.recv(ones())} == {1, 2}


def collect_late_from_any(rank):
    if rank == 0:
        time.sleep(SLOW)
        assert {dist.recv(ones()), dist.recv(ones())} == {1, 2}
    else:
        dist.send(ones(), 0)
        time.sleep(0.5)


def local_future(rank):
    future = torch.futures.Future()
    if rank == 0:
        threading.Timer(SLOW, future.set_result, [1]).start()
        future.wait()


def receive_that_nobody_waits_for(rank):
    if rank == 0:
        stop = dist.irecv(ones(), 1)
        time.sleep(SLOW)
        assert not stop.is_completed()


HEALTHY = [
    pipeline,
    collect_from_any,
    collect_late_from_any,
    local_future,
    receive_that_nobody_waits_for,
]


@pytest.mark.parametrize("program", HEALTHY)
@pytest.mark.cpu
def test_a_healthy_program_finishes(program):
    assert list(tfoo.launch(lambda: program(tfoo.get_rank()), world_size=3)) == [None] * 3


@pytest.mark.usefixtures("start_method")
def test_a_rank_with_a_live_thread_has_not_left():
    def work():
        if tfoo.get_rank():
            return threading.Timer(SLOW, dist.barrier).start()
        dist.barrier()
        return "met"

    assert tfoo.parallelize(2)(work)() == "met"


def test_a_subgroup_keeps_its_own_longer_timeout():
    @tfoo.parallelize(2, timeout=1)
    def evaluate():
        patient = dist.new_group(timeout=timedelta(hours=1))
        tfoo.rank_zero_only(time.sleep)(SLOW)
        dist.barrier(patient)
        return "done"

    assert evaluate() == "done"


def test_sends_work_inside_a_compiled_function():
    @tfoo.parallelize(2)
    @torch.compile(backend="eager")
    def exchange(value):
        rank = tfoo.get_rank()
        value = value + rank
        (dist.isend if rank else dist.irecv)(value, 1 - rank).wait()
        return value * 2

    assert exchange(ones()) == 4


def after_uneven_sends(rank):
    for _ in range(3):
        for peer in (1, 2) if rank == 0 else ():
            dist.send(ones(), peer)
        if rank:
            dist.recv(ones(), 0)
    if rank:
        dist.barrier()


@pytest.mark.parametrize(
    ("program", "culprit"),
    [
        (after_uneven_sends, 0),
        (lambda rank: rank == 2 and dist.recv(ones(), src=1), 1),
        (lambda rank: rank == 0 and dist.isend(ones(), 2).wait(), 2),
        (lambda rank: rank == 0 and dist.recv(ones()), 1),
    ],
    ids=["uneven sends", "recv", "isend", "any source"],
)
@pytest.mark.cpu
def test_a_real_hang_names_the_rank_that_is_needed(program, culprit):
    with pytest.raises(tfoo.WorkerStuckError, match="has returned") as caught:
        tfoo.launch(lambda: program(tfoo.get_rank()), world_size=3, timeout=HOUR)
    assert caught.value.rank == culprit


def stuck(work, **options):
    with pytest.raises(tfoo.WorkerStuckError) as caught:
        tfoo.launch(work, **{"world_size": 3, **options})
    return caught.value


def test_the_blame_passes_along_a_chain_of_waits():
    def work():
        rank = tfoo.get_rank()
        return time.sleep(HOUR) if rank == 2 else dist.recv(ones(), rank + 1)

    assert stuck(work, timeout=1).rank == 2


def test_ranks_that_wait_for_each_other():
    error = stuck(lambda: dist.recv(ones(), 1 - tfoo.get_rank()), world_size=2, timeout=1)
    assert "wait for each other" in str(error)


def late_for(group):
    return time.sleep(HOUR) if tfoo.get_rank() == 1 else dist.barrier(group)


def mesh_group():
    return dist.device_mesh.init_device_mesh(tfoo.current_device().type, (1, 3)).get_group(1)


@pytest.mark.parametrize("make", [dist.new_group, mesh_group])
def test_timeout_holds_for_groups_that_set_none(make):
    assert stuck(lambda: late_for(make()), timeout=1).rank == 1


def test_a_subgroups_own_timeout_blames_the_late_rank():
    assert stuck(lambda: late_for(dist.new_group(timeout=timedelta(seconds=2)))).rank == 1


def test_a_watchdog_that_aborts_the_waiting_rank_blames_the_late_ones():
    def work():  # nccl's watchdog aborts the process a moment after the limit
        group = dist.new_group(timeout=timedelta(seconds=3))
        if tfoo.get_rank() != 1:
            dist.barrier(group, async_op=True)
            threading.Timer(2.9, os.abort).start()
        time.sleep(HOUR)

    assert stuck(work).rank == 1


@pytest.mark.cpu
def test_with_the_watch_blinded_a_hang_ends_soon_after_the_timeout():
    def work():
        from torchfoo._system.private import pytorch

        pytorch.unfinished_statuses = lambda backend: []
        late_for(None)

    assert stuck(work, timeout=1).rank == 1  # a day's backstop would hit the test's time limit


@pytest.mark.cpu
def test_only_a_debugger_and_a_proven_watch_push_torchs_limit_back(monkeypatch):
    def limit(**options):
        def read():
            return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout

        return tfoo.launch(read, timeout=60, **options)[0].total_seconds()

    assert limit() <= 90
    monkeypatch.setattr(services, "is_interactive", lambda: True)
    assert limit() > HOUR
    assert limit(backend="cpu:gloo") <= 90
    assert limit(env={"TORCH_FR_BUFFER_SIZE": 0}) <= 90


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed):
    assert programs.run_healthy(seed)
    assert programs.run_broken(seed) in programs.RIGHT


@pytest.mark.leaves_files
@pytest.mark.cpu
@pytest.mark.slow
def test_healthy_programs_under_torchrun():
    path = write(f"""
        sys.path += {[os.path.dirname(__file__), os.path.dirname(programs.__file__)]!r}
        import programs, test_waits, threading
        import torch.distributed.checkpoint as dcp

        for program in (test_waits.pipeline, test_waits.collect_from_any):
            tfoo.launch(lambda: program(tfoo.get_rank()))
        assert programs.run_healthy(next(n for n in range(99) if programs.healthy(n).size == 3))

        @tfoo.parallelize()
        def finish_last():
            dcp.async_save({{"weight": torch.ones(10**7)}}, checkpoint_id="saved")
            if tfoo.get_rank() == 0:
                time.sleep(1)
                return torch.arange(2 * 10**7)

        assert finish_last()[-1] == 2 * 10**7 - 1
        assert os.path.exists("saved/.metadata")

        destroy = torch.distributed.destroy_process_group
        torch.distributed.destroy_process_group = lambda: time.sleep(3600)
        assert tfoo.parallelize(grace_period=1)(lambda: 5)() == 5
        torch.distributed.destroy_process_group = destroy
        assert not tfoo.is_distributed()
        assert tfoo.parallelize()(lambda: tfoo.all_reduce(1, "sum"))() == 3
    """)
    assert "took longer than grace_period" in run(*torchrun("--nproc-per-node=3"), path).stderr
