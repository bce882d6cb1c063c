"""A catalogue of ways for a rank to fail, and the cause that the caller gets for each."""

import atexit
import ctypes
import enum
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from support import leftovers, ones

import torchfoo as tfoo

HOUR = 3600  # a test that waited for this would hit its time limit


@pytest.fixture(autouse=True)
def nothing_is_left_and_the_next_call_works(clean_room):
    yield
    assert leftovers() == []
    assert tfoo.launch(tfoo.get_rank, world_size=2, start_method="forkserver")[1] == 1


def on_rank(rank, fault, world_size=2, **options):
    """Run `fault` on one rank, while the others are in a collective."""

    def work():
        tfoo.barrier()
        if tfoo.get_rank() == rank:
            fault()
        tfoo.all_reduce(torch.ones(1))

    return tfoo.launch(work, world_size=world_size, **options)


def fail(error):
    raise error


@pytest.mark.slow
def test_the_rank_that_raised_is_blamed_twenty_times_out_of_twenty():
    for turn in range(20):
        with pytest.raises(KeyError, match="the cause") as caught:
            on_rank(turn % 3, lambda: fail(KeyError("the cause")), world_size=3)
        assert caught.value.__cause__.rank == turn % 3


def test_the_traceback_has_the_users_lines_and_little_of_ours(start_method):
    with pytest.raises(ZeroDivisionError) as caught:
        on_rank(1, lambda: 1 / 0)
    cause = caught.value.__cause__
    assert type(cause) is tfoo.WorkerError
    assert (cause.rank, cause.hostname) == (1, socket.gethostname())
    assert "on_rank(1, lambda: 1 / 0)" in str(cause)
    text = "".join(traceback.format_exception(caught.value))
    assert text.count(os.path.dirname(tfoo.__file__) + os.sep) == 1
    assert vars(pickle.loads(pickle.dumps(cause))) == vars(cause)


def test_the_same_exception_on_every_rank_is_one_traceback():
    with pytest.raises(ValueError, match="everywhere") as caught:
        tfoo.launch(lambda: fail(ValueError("everywhere")), world_size=3)
    text = str(caught.value.__cause__)
    assert text.startswith("ranks 0, 1, 2 on")
    assert text.count("Traceback") == 1


def test_different_exceptions_are_all_mentioned():
    def work():
        tfoo.barrier()
        raise (KeyError("zero"), IndexError("one"))[tfoo.get_rank()]

    with pytest.raises(LookupError) as caught:
        tfoo.launch(work, world_size=2)
    assert "KeyError: 'zero'" in str(caught.value.__cause__)
    assert "IndexError: one" in str(caught.value.__cause__)


class NeedsArguments(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"step {step} had loss {loss}")
        self.step, self.lock = step, threading.Lock()


class Halt(BaseException):
    pass


def raised(func, kind):
    with pytest.raises(kind) as caught:
        tfoo.launch(func, world_size=2)
    return caught.value


def test_an_exception_that_needs_arguments_and_holds_a_lock():
    error = raised(lambda: fail(NeedsArguments(3, loss=9)), NeedsArguments)
    assert (str(error), error.step) == ("step 3 had loss 9", 3)


def test_base_exceptions_and_those_with_fields():
    assert raised(lambda: fail(Halt("now")), Halt).args == ("now",)
    assert raised(lambda: Path("missing").read_text(), FileNotFoundError).filename == "missing"
    failed = raised(lambda: subprocess.run(["false"], check=True), subprocess.CalledProcessError)
    assert (failed.returncode, failed.cmd) == (1, ["false"])


def test_an_exception_with_a_cause():
    def work():
        raise ValueError("outer") from KeyError("inner")

    assert "KeyError: 'inner'" in str(raised(work, ValueError).__cause__)


def test_an_exception_with_a_huge_message():
    assert len(str(raised(lambda: fail(ValueError("gloo" * 250_000)), ValueError))) == 1_000_000


def test_an_exception_that_cannot_be_rebuilt_keeps_its_text():
    class Stubborn(Exception):
        def __reduce__(self):
            return fail, (ImportError(),)

    error = raised(lambda: fail(Stubborn("my text")), tfoo.WorkerError)
    assert "Stubborn: my text" in str(error)


def test_a_segfault_gives_the_signal_and_the_stack(start_method):
    with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 .* \(killed by SIGSEGV\)") as caught:
        on_rank(1, lambda: ctypes.string_at(0))
    assert (caught.value.rank, caught.value.exitcode) == (1, -signal.SIGSEGV)
    assert "on_rank(1, lambda: ctypes.string_at(0))" in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -9, "SIGKILL.*out-of-memory"),
        (lambda: os._exit(0), 0, "exit code 0"),
        (lambda: sys.exit(3), 3, r"called sys.exit\(3\) while other ranks went on"),
        (lambda: sys.exit(), 0, r"called sys.exit\(None\)"),
    ],
    ids=["SIGKILL", "os._exit", "sys.exit(3)", "sys.exit()"],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_one_rank_dies(rank, fault, code, words):
    with pytest.raises(tfoo.WorkerDiedError, match=words) as caught:
        on_rank(rank, fault, world_size=3)
    assert (caught.value.rank, caught.value.exitcode) == (rank, code)


class Code(enum.IntEnum):
    REQUEUE = 99


@pytest.mark.parametrize("code", [None, 0, 4, "bad flag", Code.REQUEUE])
def test_every_rank_exits(code):
    assert raised(lambda: sys.exit(code), SystemExit).code == code


def test_rank_zero_may_save_before_it_exits_too():
    def work():
        tfoo.rank_zero_only(time.sleep)(2.5)
        sys.exit(99)

    assert raised(work, SystemExit).code == 99


def test_a_late_send_as_a_ranks_last_act_is_no_hang():
    @tfoo.parallelize(2)
    def work():
        if tfoo.get_rank():
            time.sleep(2)
            return dist.send(ones(), 0)
        dist.recv(tensor := 0 * ones(), numpy.int64(1))
        time.sleep(1.5)
        return tensor

    assert work() == 1


def test_an_import_error_in_a_rank(module):
    module("fussy", "if 'RANK' in os.environ: import not_installed\ndef work(): pass")
    import fussy

    with pytest.raises(tfoo.LaunchError, match=r"(?s)failed before the call.*not_installed"):
        tfoo.launch(fussy.work, world_size=2)


def test_an_unpickling_error_in_a_rank():
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(tfoo.LaunchError, match=r"(?s)unpickling.*not a number"):
        tfoo.launch(print, (Fragile(),), world_size=2)


def test_the_agent_is_killed(start_method):
    def kill_agent():
        subprocess.Popen(["sleep", "1000"])
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(HOUR)

    with pytest.raises(tfoo.WorkerDiedError, match=r"agent on .* was lost.*SIGKILL"):
        on_rank(0, kill_agent)


@pytest.mark.cpu
def test_the_result_is_kept_if_the_agent_is_killed_after_all_returned():
    def work():
        atexit.register(os.kill, os.getppid(), signal.SIGKILL)
        return "kept"

    with pytest.warns(RuntimeWarning, match="rank 0 returned, but died"):
        assert tfoo.launch(work)[0] == "kept"


def test_a_collective_inside_rank_zero_only(start_method):
    @tfoo.rank_zero_only
    def log(loss):
        print(tfoo.all_reduce(loss))

    with pytest.raises(tfoo.WorkerStuckError, match="has returned, and left rank 0") as caught:
        tfoo.parallelize(2, timeout=HOUR)(log)(torch.ones(1))
    assert caught.value.rank == 1
    assert "print(tfoo.all_reduce(loss))" in str(caught.value)
    assert "Connection" not in str(caught.value)  # gloo saw nothing: the rank was still there


def extra_batch():
    model = tfoo.make_ddp(torch.nn.Linear(1, 1))
    for _ in range(4 - tfoo.get_rank()):
        model(ones(1)).backward()


def in_a_subgroup():
    group = dist.new_group([0, 1])
    if tfoo.get_rank() == 0:
        dist.barrier(group)


@pytest.mark.parametrize(
    "work",
    [
        extra_batch,
        in_a_subgroup,
        lambda: tfoo.get_rank() or dist.recv(ones(), src=1),
        lambda: tfoo.get_rank() or dist.all_reduce(ones(), async_op=True).wait(),
        lambda: tfoo.get_rank() or dist.new_group([0, 1]),
    ],
    ids=["uneven batches", "subgroup", "recv", "async", "new_group"],
)
def test_other_ways_to_wait_for_a_rank_that_returned(work):
    with pytest.raises(tfoo.WorkerStuckError, match="has returned") as caught:
        tfoo.launch(work, world_size=2, timeout=HOUR)
    assert caught.value.rank == 1


def spin():
    while True:
        pass


@pytest.mark.parametrize("late", [lambda: time.sleep(HOUR), spin], ids=["sleeps", "loops"])
def test_a_rank_keeps_the_others_waiting_past_the_timeout(late):
    with pytest.raises(tfoo.WorkerStuckError, match="has kept ranks 0, 1, 3 waiting") as caught:
        on_rank(2, late, world_size=4, timeout=2)
    assert caught.value.rank == 2
    _, waiting, culprit = str(caught.value).split("\n\n")
    assert waiting.startswith("ranks 0, 1, 3:")
    assert "tfoo.all_reduce(torch.ones(1))" in waiting
    assert culprit.startswith("rank 2:")
    assert "fault()" in culprit


def test_rank_zero_may_work_on_alone_past_the_timeout():
    @tfoo.parallelize(2, timeout=1, grace_period=1)
    def work():
        tfoo.barrier()
        if tfoo.get_rank() == 0:
            threading.Event().wait(2)
            time.sleep(2)
        return "done"

    assert work() == "done"


def test_a_result_that_cannot_be_pickled():
    error = raised(lambda: {"model": 1, "parts": [1, threading.Lock()]}, TypeError)
    assert "the result['parts'][1] can't be pickled" in str(error)


@pytest.mark.parametrize(
    "linger",
    [
        lambda: threading.Thread(target=time.sleep, args=(HOUR,)).start(),
        lambda: atexit.register(time.sleep, HOUR),
    ],
    ids=["thread", "exit hook"],
)
def test_a_rank_that_returns_but_will_not_exit(linger):
    with pytest.warns(RuntimeWarning, match="rank 1 returned but didn't exit") as warned:
        assert list(on_rank(1, linger, grace_period=2)) == [None, None]
    assert warned[0].filename == __file__


def test_children_of_a_rank_end_with_the_call(start_method):
    def abandon():
        return subprocess.Popen(["sleep", "1000"], start_new_session=tfoo.get_rank() == 1).pid

    assert not any(map(psutil.pid_exists, tfoo.launch(abandon, world_size=2)))


def test_the_port_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tfoo.LaunchError, match=f"port {port} is already in use"):
            tfoo.launch(print, world_size=2, master_port=port)


@pytest.mark.slow
def test_a_dozen_calls_at_once():
    total = tfoo.parallelize(2)(lambda n: tfoo.all_reduce(n, "sum"))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(total, range(12))) == list(range(0, 24, 2))
    tfoo.shutdown()


def test_one_host_listens_on_loopback_alone():
    def listening():
        dist.new_group([0, 1])
        processes = (agent := psutil.Process().parent(), *agent.children())
        return {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}

    assert list(tfoo.launch(listening, world_size=2)) == [{"127.0.0.1"}] * 2


def test_the_caller_is_afterwards_as_it_was():
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, dict(os.environ), threading.enumerate(), psutil.Process().num_fds()

    on_rank(0, int)
    before = state()
    on_rank(0, int, start_method="spawn")
    raised(lambda: 1 / 0, ZeroDivisionError)
    raised(os.abort, tfoo.WorkerDiedError)
    assert state() == before
