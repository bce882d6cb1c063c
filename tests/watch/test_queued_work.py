"""On a GPU work is only queued, and nccl pairs operations by their order alone."""

import atexit
import logging
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ones, run, torchrun, write
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.gpu

HOUR = 3600  # a test that waited for this would hit its time limit
LARGE = 1 << 22  # too many numbers for nccl to send before the peer receives
VARIANTS = {
    "nccl": {},
    "nccl2": {"TORCH_DIST_USE_NCCL2": "1"},
    "blocking wait": {"TORCH_NCCL_BLOCKING_WAIT": "1"},
}


@pytest.fixture(params=VARIANTS)
def any_nccl(request, two_gpus):
    """The options for two ranks, over each of torch's ways to use NCCL."""
    if request.param == "nccl2" and not hasattr(dist, "ProcessGroupNCCL2"):
        pytest.skip("this torch has no nccl2")
    return {**two_gpus, "env": VARIANTS[request.param]}


def total(group=None, **options):
    value = ones()
    work = dist.all_reduce(value, group=group, **options)
    return (value, work) if options else value


def keep_busy(seconds):
    torch.cuda._sleep(int(seconds * 1.5e9))


def on_a_side_stream(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        return step()


def exchange(size=1):
    """Connects the pair in both directions."""
    peer = 1 - tfoo.get_rank()
    both = [dist.P2POp(dist.isend, ones(size), peer), dist.P2POp(dist.irecv, ones(size), peer)]
    for work in dist.batch_isend_irecv(both):
        work.wait()


def in_rank_zero(step, connected=True):
    """Rank 1 leaves `step` out."""
    if connected:
        total().item()
        exchange()
    return step() if tfoo.get_rank() == 0 else None


def stuck(work, *args, **options):
    with pytest.raises(tfoo.WorkerStuckError) as caught:
        tfoo.launch(work, args, **options)
    return caught.value


STRAYS = {
    "unread": total,
    "read": lambda: total().item(),
    "not waited for": lambda: total(async_op=True)[0],
    "on a side stream": lambda: on_a_side_stream(total),
    "a small broadcast": lambda: dist.broadcast(ones(), 0),
    "a small send": lambda: dist.send(ones(), 1),
    "a receive": lambda: dist.recv(ones(), 1),
    "a batch": exchange,
}


@pytest.mark.parametrize("connected", [False, True], ids=["first", "later"])
def test_a_missing_operation_is_named_and_never_meets_the_next_call(two_gpus, connected):
    with tfoo.Ranks(timeout=HOUR, **two_gpus) as ranks:
        kept = ranks.keep(lambda: 7 * ones())
        for name, stray in STRAYS.items():
            with pytest.raises(tfoo.WorkerStuckError, match="has returned") as caught:
                ranks.run(in_rank_zero, stray, connected)
            assert caught.value.rank == 1, name
            if ranks.closed:  # nccl2's abort waits for an operation that is still connecting
                assert (connected, torch.__version__ >= "2.15") == (False, True)
                return
            assert "may not be those of the last whole step" in caught.value.__notes__[-1]
            if connected:
                assert ranks.run(lambda: tfoo.all_gather(total().item())) == [2, 2], name
        assert kept.get() == 7


@pytest.mark.parametrize("connected", [False, True], ids=["first", "later"])
def test_a_missing_collective_under_each_nccl(any_nccl, connected):
    error = stuck(in_rank_zero, total, connected, timeout=HOUR, **any_nccl)
    assert (error.rank, "has returned" in str(error)) == (1, True)


def late_for(step, connected):
    in_rank_zero(step, connected)
    time.sleep(HOUR * tfoo.get_rank())


@pytest.mark.parametrize(
    ("stray", "connected"), [("read", False), ("read", True), ("a receive", False)]
)
def test_a_late_rank_is_named_at_the_timeout(any_nccl, stray, connected):
    error = stuck(late_for, STRAYS[stray], connected, timeout=2, **any_nccl)
    assert (error.rank, "past the timeout" in str(error)) == (1, True)


def test_the_first_collective_of_a_subgroup(two_gpus):
    def work(pause, **options):
        group = dist.new_group(**options)
        return time.sleep(pause) if tfoo.get_rank() else total(group)

    assert stuck(work, 0, timeout=HOUR, **two_gpus).rank == 1
    assert stuck(lambda: work(HOUR, timeout=timedelta(seconds=2)), **two_gpus).rank == 1


def test_a_subgroup_that_a_rank_outside_it_does_not_make(two_gpus):
    assert stuck(in_rank_zero, lambda: dist.new_group([0]), timeout=HOUR, **two_gpus).rank == 1


def test_an_extra_batch(two_gpus):
    def train():
        ddp = tfoo.make_ddp(nn.Linear(1, 1))
        for _ in range(4 - tfoo.get_rank()):
            ddp(ones()).backward()

    error = stuck(train, timeout=HOUR, **two_gpus)
    assert error.rank == 1
    assert "has returned, and left rank 0 waiting for it" in str(error)


def test_a_rank_that_exits_is_named(two_gpus):
    def work():
        in_rank_zero(total)
        raise SystemExit

    with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 .* called sys.exit"):
        tfoo.launch(work, timeout=HOUR, **two_gpus)


@pytest.mark.gpu(4)
def test_on_four_gpus_the_blame_passes_along_a_chain():
    def work():
        rank = tfoo.get_rank()
        return time.sleep(HOUR) if rank == 3 else dist.recv(ones(), rank + 1)

    assert stuck(work, world_size=4, timeout=2).rank == 3
    assert stuck(lambda: tfoo.get_rank() == 2 or total(), world_size=4).rank == 2


def test_a_call_is_not_over_until_its_work_is_done(two_gpus):
    def late_sum(**options):
        keep_busy(1 + tfoo.get_rank())
        return total(**options)

    def values():
        yield on_a_side_stream(late_sum)
        return late_sum(async_op=True)[0]

    with tfoo.Ranks(**two_gpus) as ranks:
        ranks.run(total)
        assert ranks.run(on_a_side_stream, late_sum) == 2
        steps = ranks.run(values)
        assert next(steps) == 2
        with pytest.raises(StopIteration) as stop:
            next(steps)
        assert stop.value.value == 2


def test_slow_ranks_and_long_kernels_are_not_reported_as_stuck(any_nccl):
    def work():
        exchange()
        if tfoo.get_rank():
            return dist.send(ones(), 0)
        dist.recv(value := ones(), 1)
        keep_busy(4)  # past the timeout, and after the other rank has returned
        return value.item()

    assert tfoo.parallelize(timeout=2, **any_nccl)(work)() == 1


@pytest.mark.parametrize("stray", ["unread", "on a side stream", "a receive"])
def test_a_generators_step_names_the_rank_that_has_yielded(two_gpus, stray):
    @tfoo.parallelize(timeout=HOUR, **two_gpus)
    def steps():
        in_rank_zero(STRAYS[stray])
        yield

    with pytest.raises(tfoo.WorkerStuckError, match=r"rank 1 .* has yielded"):
        next(steps())


def collective_later(value):
    return [dist.all_reduce(value, async_op=True)]


def message_later(value):
    return [dist.isend(value.mul_(2), 0) if tfoo.get_rank() else dist.irecv(value, 1)]


def batch_later(value):
    post = dist.isend if tfoo.get_rank() else dist.irecv
    return dist.batch_isend_irecv([dist.P2POp(post, value.mul_(2), 1 - tfoo.get_rank())])


def over_a_yield(post, pause=0):
    """Rank 0 posts before the yield, and rank 1 after it."""
    in_rank_zero(int)
    value = ones(LARGE)
    if tfoo.get_rank() == 0:
        works = post(value)
        keep_busy(pause)
    yield
    for work in post(value) if tfoo.get_rank() else works:
        work.wait()
    yield value[-1].item()


@pytest.mark.parametrize("post", [collective_later, message_later, batch_later])
def test_what_a_generator_leaves_running_is_no_fault(two_gpus, post):
    with tfoo.Ranks(timeout=HOUR, **two_gpus) as ranks:
        next(steps := ranks.run(over_a_yield, post, pause=3))
        assert ranks.run(lambda: ones().item()) == 1
        assert list(steps) == [2]

        next(steps := ranks.run(over_a_yield, post))
        with pytest.warns(RuntimeWarning, match="been recreated"):
            steps.close()
        assert ranks.run(total) == 2


@pytest.mark.filterwarnings("error")
def test_a_generator_is_closed_quietly_with_a_receive_left_running(two_gpus):
    next(steps := tfoo.parallelize(grace_period=HOUR, **two_gpus)(over_a_yield)(message_later))
    steps.close()


def test_copies_to_the_host_behind_a_stuck_collective_let_the_rank_report(two_gpus, caplog):
    def log():
        logging.getLogger("metrics").warning("loss", extra={"loss": total()})

    record = tfoo.on_caller(print)
    copies = [log, lambda: record(total()), lambda: tfoo.save_checkpoint("x", {"x": total()})]
    for copy in copies:
        assert stuck(in_rank_zero, copy, timeout=HOUR, **two_gpus).rank == 1


def test_an_exception_is_not_hidden_by_the_work_that_it_leaves(two_gpus):
    def fail(model):
        raise KeyError(total())

    with tfoo.Ranks(in_place=True, timeout=HOUR, **two_gpus) as ranks:
        with pytest.raises(KeyError):
            ranks.run(lambda model: in_rank_zero(lambda: fail(model.cuda())), nn.Linear(1, 1))
        assert ranks.run(total) == 2


def train_until(fault, model):
    ddp = tfoo.make_ddp(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1)
    for step in range(4):
        if step == 3 and tfoo.get_rank():
            time.sleep(1)
            fault()
        optimizer.zero_grad()
        ddp(ones()).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_in_place_weights_come_back_after_an_abort_with_a_note(two_gpus, kind):
    caller, model = os.getpid(), nn.Linear(1, 1)
    nn.init.zeros_(model.bias)

    def fault():
        return 1 / 0 if kind is ZeroDivisionError else (os.kill(caller, 2), time.sleep(HOUR))

    with pytest.raises(kind) as caught:
        tfoo.launch(train_until, (fault, model), in_place=True, **two_gpus)
    assert model.bias.item() <= -3
    assert "may not be those of the last whole step" in caught.value.__notes__[0]


def test_the_store_outlives_rank_zero(two_gpus, start_method, capfd):
    def work(fails):
        if tfoo.get_rank():
            atexit.register(time.sleep, 4)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tfoo.barrier()
        return 1 / (tfoo.get_rank() or not fails)

    tfoo.launch(work, [False], **two_gpus)
    with pytest.raises(ZeroDivisionError):
        tfoo.launch(work, [True], **two_gpus)
    assert capfd.readouterr() == ("", "")


UNDER_TORCHRUN = f"""
    sys.path += [{os.path.dirname(__file__)!r}, {os.path.dirname(os.path.dirname(__file__))!r}]
    import pytest
    from test_queued_work import *
"""


@pytest.mark.gpu(2)
@pytest.mark.leaves_files
def test_ranks_under_torchrun():
    source = """
    with tfoo.Ranks() as ranks:
        kept = ranks.keep(lambda: 7 * ones())
        for name, connected in [("unread", False), ("unread", True), ("a small send", True)]:
            with pytest.raises(tfoo.WorkerStuckError, match="rank 1 .* has returned"):
                ranks.run(in_rank_zero, STRAYS[name], connected)
        with pytest.raises(ZeroDivisionError) as caught:
            ranks.run(train_until, lambda: 1 / 0, nn.Linear(1, 1))
        assert "last whole step" in caught.value.__notes__[-1]
        assert list(ranks.run(over_a_yield, message_later, pause=3)) == [None, 2]
        next(ranks.run(over_a_yield, collective_later))
        assert (ranks.run(total), kept.get()) == (2, 7)
    tfoo.launch(late_for, (STRAYS["a receive"], False), timeout=3)
    """
    done = run(*torchrun("--nproc-per-node=2"), write(UNDER_TORCHRUN + source), check=False)
    assert "ending rank 0, because rank 1 on" in done.stderr, done.stderr
    assert "has kept rank 0 waiting past the timeout" in done.stderr
