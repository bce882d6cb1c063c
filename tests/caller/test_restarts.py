"""`max_restarts`, and resuming from a checkpoint."""

import logging
import os
import signal
import sys
import time

import pytest
import torch
from support import ROOT, run, torchrun, write

import torchfoo as tfoo


def fail():
    raise ValueError(f"attempt {tfoo.get_restart_count()}")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(fail, "ValueError: attempt"), (crash, "SIGKILL"), (lambda: time.sleep(3600), "timeout")],
    ids=["raises", "dies", "hangs"],
)
def test_all_ranks_restart_with_the_original_arguments(fault, cause, caplog):
    def work(items, big):
        items.append(tfoo.get_restart_count())
        big += 1
        if tfoo.get_rank() == 1 and tfoo.get_restart_count() < 2:
            fault()
        return items, tfoo.all_reduce(big[0].item(), "sum")

    results = tfoo.launch(work, ([], torch.zeros(10**6)), world_size=2, max_restarts=3, timeout=2)
    assert list(results) == [([2], 2)] * 2
    logged = [record for record in caplog.records if record.levelno > logging.DEBUG]
    assert [(record.name, record.levelname) for record in logged] == [("torchfoo", "WARNING")] * 2
    assert all("rank 1" in record.message and cause in record.message for record in logged)


def test_the_last_failure_is_raised(start_method):
    with pytest.raises(ValueError, match="attempt 1"):
        tfoo.parallelize(2, max_restarts=1)(fail)()


def test_exits_and_bad_results_never_restart(caplog):
    restarting = tfoo.parallelize(2, max_restarts=2)
    with pytest.raises(SystemExit):
        restarting(sys.exit)(1)
    with pytest.raises(tfoo.WorkerDiedError):
        restarting(lambda: sys.exit(1) if tfoo.get_rank() else tfoo.barrier())()
    with pytest.raises(TypeError):
        restarting(lambda: (n for n in ()))()
    assert "Restarting" not in caplog.text


@pytest.mark.cpu
def test_a_world_of_one_gets_its_own_process():
    @tfoo.parallelize(max_restarts=1)
    def work():
        return (tfoo.get_restart_count() or crash()), tfoo.is_distributed()

    assert work() == (1, False)


def train(path, crash_at=None):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)
    model = tfoo.make_ddp(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    saved = tfoo.load_checkpoint(path, state)
    for step in range(saved["step"] if saved else 0, 6):
        if (step, tfoo.get_rank(), tfoo.get_restart_count()) == (crash_at, 0, 0):
            crash()
        torch.manual_seed(step * 100 + tfoo.get_rank())
        optimizer.zero_grad()
        model(torch.randn(16, 8, device=tfoo.current_device())).square().mean().backward()
        optimizer.step()
        schedule.step()
        tfoo.save_checkpoint(path, {**state, "step": step + 1})
    return model.state_dict(), saved and saved["step"]


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_a_killed_run_ends_with_the_same_weights_bit_for_bit(world_size):
    parallel = tfoo.parallelize(world_size, max_restarts=1)(train)
    (whole, _), (resumed, resumed_at) = parallel("whole.pt"), parallel("killed.pt", crash_at=3)
    assert resumed_at == 3
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.leaves_files
@pytest.mark.slow
def test_resuming_under_torchruns_restarts():
    path = write(f"""
        sys.path += {[str(ROOT / "tests"), str(ROOT / "tests/caller")]!r}
        from test_restarts import train

        torch.save(tfoo.parallelize()(train)("killed.pt", crash_at=3), f"{{tfoo.get_rank()}}.pt")
    """)
    run(*torchrun("--nproc-per-node=2", "--max-restarts=1"), path)
    resumed, resumed_at = torch.load("1.pt")
    assert resumed_at == 3
    torch.testing.assert_close(resumed, tfoo.parallelize(2)(train)("whole.pt")[0], rtol=0, atol=0)
