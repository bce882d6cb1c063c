"""`Ranks` and `Kept`."""

import contextlib
import ctypes
import gc
import importlib
import os
import re
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from support import is_alive, leftovers, ones, run, start, torchrun, until, write

import torchfoo as tfoo

HOUR = 3600
CALLER = os.getpid()
sizes = pytest.mark.parametrize("size", [1, 2])


class Counter:
    def __init__(self):
        self.lock, self.count = threading.Lock(), tfoo.get_rank()

    def add(self, amount):
        self.count += amount
        return tfoo.all_gather(self.count)


def fail(error):
    raise error


def test_calls_share_the_ranks_and_their_group(start_method):
    with tfoo.Ranks(2) as ranks:
        pids = ranks.run(lambda: tfoo.all_gather(os.getpid()))
        counter = ranks.keep(Counter)
        assert ranks.run(Counter.add, counter, 10) == [10, 11]
        assert ranks.run(lambda func: func.add(10), func=counter) == [20, 21]
        assert ranks.run(lambda: (isinstance(counter.get(), Counter), os.getpid())) == (
            True,
            pids[0],
        )
        assert not ranks.closed
    assert (ranks.closed, leftovers()) == (True, [])
    for use in (lambda: ranks.run(int), lambda: ranks.keep(int), counter.get):
        with pytest.raises(RuntimeError, match="they were closed"):
            use()


@pytest.mark.cpu
def test_a_world_of_one_stays_here():
    with tfoo.Ranks() as ranks:
        counter = ranks.keep(Counter)
        assert ranks.run(lambda c: (c.add(1), os.getpid()), counter) == ([1], CALLER)
        held = weakref.ref(counter.get())
    assert held() is None


def test_get_gives_a_copy_of_rank_zeros_object():
    with tfoo.Ranks(2) as ranks:
        model = ranks.keep(lambda: tfoo.make_ddp(torch.nn.Linear(1, 1)))
        copy = model.get()
        assert type(copy) is torch.nn.Linear
        copy.bias.data += 1
        assert model.get().bias != copy.bias
        with pytest.raises(TypeError, match="can't be pickled"):
            ranks.keep(Counter).get()


@sizes
def test_dropping_a_kept_frees_its_objects(size):
    def make():
        weakref.finalize(counter := Counter(), Path(f"freed-{tfoo.get_rank()}").touch)
        return counter

    with tfoo.Ranks(size) as ranks:
        kept = ranks.keep(make)
        ranks.run(Counter.add, kept, 1)
        assert not os.listdir()
        del kept
        until(lambda: len(os.listdir()) == size, 20)


def test_bad_input():
    with pytest.raises(ValueError, match="no max_restarts"):
        tfoo.Ranks(2, max_restarts=1)
    with pytest.raises(TypeError, match="did you mean 'timeout'"):
        tfoo.Ranks(2, timout=1)
    with tfoo.Ranks() as other, tfoo.Ranks(2) as ranks:
        with pytest.raises(ValueError, match="belongs to other ranks"):
            ranks.run(print, other.keep(int))
        with pytest.raises(TypeError, match="can't be pickled"):
            ranks.run(print, threading.Lock())
        with pytest.raises(RuntimeError, match="from inside one that they are running"):
            ranks.run(tfoo.on_caller(lambda: ranks.run(int)))
        with pytest.raises(TypeError, match="a Ranks stays in the caller"):
            ranks.run(print, other)
        with pytest.raises(RuntimeError, match="other ranks"):
            ranks.run(lambda all_kept: all_kept[0].get(), [other.keep(int)])
        assert ranks.run(int) == 0


def test_a_keep_that_fails_on_one_rank_frees_what_the_others_made():
    class Noisy:
        def __del__(self):
            Path("freed").touch()

    with tfoo.Ranks(2) as ranks:
        with pytest.raises(ZeroDivisionError):
            ranks.keep(lambda: 1 / 0 if tfoo.get_rank() else Noisy())
        ranks.run(int)
        assert Path("freed").exists()


def test_a_result_that_cannot_be_unpickled_leaves_the_ranks_alive():
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    with tfoo.Ranks(2) as ranks:
        with pytest.raises(TypeError, match=r"can't be unpickled here.*no number"):
            ranks.run(Broken)
        errors = ranks.map(lambda _: Broken(), [1], return_exceptions=True)
        assert "no number" in str(*errors)
        assert ranks.run(int) == 0


@sizes
def test_other_calls_may_come_between_a_generators_steps(size):
    def train(counter):
        for _ in range(3):
            yield counter.add(1)[0]

    with tfoo.Ranks(size) as ranks:
        counter = ranks.keep(Counter)
        seen = [(n, ranks.run(Counter.add, counter, 10)[0]) for n in ranks.run(train, counter)]
        assert seen == [(1, 11), (12, 22), (23, 33)]


def test_calls_from_several_threads_take_turns():
    with tfoo.Ranks(2) as ranks, ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda n: ranks.run(tfoo.all_reduce, n, "sum"), range(40))
        assert list(totals) == list(range(0, 80, 2))


def test_each_call_sees_the_caller_as_it_is_then(module, monkeypatch, capsys):
    module("edited", "def value(): return 1")
    import edited

    def look():
        return os.environ.get("COLOUR"), os.getcwd(), torch.is_grad_enabled(), edited.value()

    with tfoo.Ranks(2, log_dir=Path("logs").absolute()) as ranks:
        assert ranks.run(look) == look()
        monkeypatch.setenv("COLOUR", "red")
        module("edited", "def value(): return 22")
        importlib.reload(edited)
        monkeypatch.chdir("logs")
        with torch.no_grad():
            assert ranks.run(look) == look() == ("red", os.getcwd(), False, 22)
        monkeypatch.delenv("COLOUR")
        assert ranks.run(look) == look()
    assert len(os.listdir()) == 3


def test_each_call_imports_from_where_the_caller_would(monkeypatch):
    def origin(name):
        return importlib.import_module(name).__file__

    added, relative = write("", "added/first.py"), write("", "entered/lib/second.py")
    with tfoo.Ranks(2) as ranks:
        monkeypatch.syspath_prepend(added.parent)
        monkeypatch.syspath_prepend("lib")
        assert ranks.run(origin, "first") == str(added)
        monkeypatch.chdir("entered")
        assert ranks.run(origin, "second") == str(relative)


def test_a_kept_object_may_hold_an_on_caller():
    seen = []
    with tfoo.Ranks(2) as ranks:
        holder = ranks.keep(dict)
        ranks.run(dict.update, holder, log=tfoo.on_caller(seen.append))
        gc.collect()
        ranks.run(lambda holder: holder["log"](1), holder)
    assert seen == [1, 1]


def test_an_error_on_every_rank_costs_nothing():
    with tfoo.Ranks(2) as ranks:
        ddp = ranks.keep(lambda: tfoo.make_ddp(torch.nn.Linear(1, 1)))
        with pytest.raises(NameError) as caught:
            ranks.run(lambda: typo)  # noqa: F821
        assert not hasattr(caught.value, "__notes__")
        with pytest.raises(SystemExit):
            ranks.run(sys.exit, 3)
        ranks.run(lambda ddp: ddp(ones()).backward(), ddp)


def raise_beside_a_collective():
    return fail(KeyError()) if tfoo.get_rank() == 1 else tfoo.barrier()


def interrupt_a_deadlock():
    tfoo.rank_zero_only(threading.Timer(0.3, os.kill, [CALLER, signal.SIGINT]).start)()
    torch.distributed.recv(ones(), (tfoo.get_rank() + 1) % 3)


@pytest.mark.parametrize(
    ("work", "kind"),
    [
        (raise_beside_a_collective, KeyError),
        (interrupt_a_deadlock, KeyboardInterrupt),
        (lambda: tfoo.get_rank() or tfoo.barrier(), tfoo.WorkerStuckError),
    ],
    ids=["exception", "Ctrl-C", "hang"],
)
def test_a_group_that_was_left_in_a_collective_is_recreated(work, kind):
    with tfoo.Ranks(3) as ranks:
        counter = ranks.keep(Counter)
        with pytest.raises(kind) as caught:
            ranks.run(work)
        assert "such as DDP's, must be made again" in caught.value.__notes__[0]
        assert ranks.run(Counter.add, counter, 1) == [1, 2, 3]


def test_a_paused_generator_goes_on_in_the_new_group():
    def totals():
        while True:
            yield tfoo.all_reduce(1, "sum")

    def catch_ctrl_c():
        with contextlib.suppress(KeyboardInterrupt):
            interrupt_a_deadlock()

    with tfoo.Ranks(3) as ranks:
        values = ranks.run(totals)
        assert next(values) == 3
        with pytest.warns(RuntimeWarning, match="been recreated"):
            ranks.run(catch_ctrl_c)
        assert next(values) == 3


@sizes
def test_close_closes_paused_generators(size):
    def pause():
        try:
            yield
        finally:
            Path(f"left-{tfoo.get_rank()}").touch()

    with tfoo.Ranks(size) as ranks:
        next(first := ranks.run(pause))
        next(second := ranks.run(pause))
        ranks.run(tfoo.rank_zero_only(tfoo.on_caller(first.close if size > 1 else int)))
    assert len(os.listdir()) == size
    with pytest.raises(RuntimeError, match="they were closed"):
        next(second)


def test_a_kept_can_be_reached_from_a_ranks_other_threads():
    with tfoo.Ranks(1) as ranks, ThreadPoolExecutor() as pool:
        kept = ranks.keep(int, "7")
        assert ranks.run(lambda: pool.submit(kept.get).result(20)) == 7


def test_timeout_names_a_rank_that_holds_the_gil_from_the_start():
    ranks = tfoo.Ranks(2, timeout=1, grace_period=1)
    with ranks, pytest.raises(tfoo.WorkerStuckError, match=r"rank 1 on .* past the timeout"):
        ranks.run(lambda: ctypes.PyDLL(None).pause() if tfoo.get_rank() else tfoo.barrier())


def ignore_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tfoo.barrier()
    return time.sleep(HOUR) if tfoo.get_rank() else fail(KeyError())


@pytest.mark.parametrize(
    ("work", "kind", "why"),
    [
        (lambda: tfoo.get_rank() and os.abort(), tfoo.WorkerDiedError, "rank 1 on .* died"),
        (ignore_ctrl_c, KeyError, "after KeyError, rank 1 didn't stop within grace_period"),
    ],
    ids=["dead", "stubborn"],
)
def test_a_rank_that_cannot_be_brought_back_ends_them_all(work, kind, why):
    ranks = tfoo.Ranks(2, grace_period=1)
    with pytest.raises(kind):
        ranks.run(work)
    assert (ranks.closed, leftovers()) == (True, [])
    with pytest.raises(RuntimeError, match=why):
        ranks.run(int)


def test_a_rank_that_dies_while_idle_is_named():
    with tfoo.Ranks(2) as ranks:
        pid = ranks.run(lambda: tfoo.all_gather(os.getpid()))[1]
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_alive(pid))
        with pytest.raises(tfoo.WorkerDiedError, match=r"rank 1 on .* \(killed by SIGKILL\)\."):
            ranks.run(tfoo.barrier)


def test_idle_ranks_meet_no_timeout_and_our_threads_sleep():
    def wakeups():
        return [Path(f"/proc/{t}/schedstat").read_text() for t in threads]

    with tfoo.Ranks(2, timeout=1, grace_period=0) as ranks:
        threads = ranks.run(lambda: [os.getppid(), *(t.native_id for t in threading.enumerate())])
        time.sleep(4 if torch.cuda.device_count() else 1)  # on GPUs, there is one late report
        before = wakeups()
        time.sleep(1.5)
        assert wakeups() == before
        assert ranks.run(tfoo.all_reduce, 1, "sum") == 2


def test_many_calls_and_yields_hold_no_descriptors():
    def held():
        return [
            process.num_fds() for process in (psutil.Process(), *psutil.Process().children(True))
        ]

    def echo(tensor):
        for _ in range(3):
            tensor = yield tensor

    def use(ranks):
        big = torch.ones(300_000)
        next(values := ranks.run(echo, ranks.keep(torch.clone, big)))
        values.send(ranks.run(tfoo.on_caller(torch.clone), big))
        del values
        ranks.run(int)

    with tfoo.Ranks(2) as ranks:
        use(ranks)
        before = held()
        for _ in range(20):
            use(ranks)
        until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 5)


def test_an_fsdp2_model_stays_sharded():
    def build():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(4, 4))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def step(state):
        model, optimizer = state
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        return tuple(model.weight.to_local().shape), model.weight.full_tensor()

    with tfoo.Ranks(2) as ranks:
        state = ranks.keep(build)
        (shape, first), (same, second) = ranks.run(step, state), ranks.run(step, state)
    assert shape == same == (2, 4)
    assert (second < first - 0.19).all()  # torch 2.8 sums gloo's gradients, and later ones average


def test_a_forgotten_ranks_leaves_no_process():
    kept = tfoo.Ranks(2).keep(int, "7")
    assert kept.get() == 7
    del kept
    assert leftovers() == []


def test_a_killed_caller_leaves_no_idle_rank():
    caller = start(sys.executable, write("ranks = tfoo.Ranks(2); os.kill(os.getpid(), 9)"))
    assert caller.communicate()[0] == ""
    until(lambda: not leftovers(), 20)


EVERYWHERE = """
    import json

    def build():
        return torch.nn.Linear(1, 1, bias=False).requires_grad_(False)

    def train(model, log):
        torch.nn.init.zeros_(model.weight)
        for _ in range(9):
            model.weight += tfoo.all_reduce(tfoo.get_rank() + 1, "sum")
            log(model.weight.item())
            yield model.weight.item()

    def lopsided():
        return 1 / 0 if tfoo.get_rank() else tfoo.barrier()

    options, logged, seen = json.loads(sys.argv[1]), [], []
    ranks = tfoo.Ranks(**options)
    ranks = tfoo.Ranks(**options)  # as when a cell runs twice
    with ranks:
        model = ranks.keep(build)
        for weight in ranks.run(train, model, tfoo.on_caller(logged.append)):
            seen.append(weight + tfoo.parallelize(**options)(tfoo.get_rank)())
            if weight > 3:
                break
        try:
            ranks.run(lopsided)
        except ZeroDivisionError as error:
            seen.append("been recreated" in error.__notes__[0])
        scale = lambda n, model: 1 // (n - 3) + n * model.weight.item()
        scaled = ranks.map(scale, range(99), (model,), return_exceptions=True)
        assert [next(scaled), next(scaled), ranks.run(int)] == [-1, 5, 0]
        assert next(scaled) == 11 and "1 // (n - 3)" in str(next(scaled).__cause__)
        assert list(scaled)[1:] == list(range(30, 594, 6))
        reused = (row for row in [[0]] for row[0] in range(9))
        assert list(ranks.map(sum, reused)) == list(range(9))
        size_of = lambda row: row.untyped_storage().nbytes()
        assert set(ranks.map(size_of, torch.ones(9, 2))) == {8}
        assert list(ranks.map(tfoo.all_gather, "a")) == [["a"]]
        seen += model.get().weight.item(), ranks.run(tfoo.all_reduce, 1, "sum")
    seen += tfoo.parallelize(**options)(train)(build(), tfoo.on_caller(id)).send(None), max(logged)
    fill = lambda model: model.weight.fill_(5 + tfoo.get_rank())
    tfoo.parallelize(**options)(fill)(model := build())
    assert model.weight.item() == 5 + tfoo.get_rank()
    assert tfoo.parallelize(**options)(lambda model: model)(model) is model
    sys.stdout.write(f"{[*seen, model.weight.item()]}\\n")
"""
EVERYWHERE_PRINTS = "[3.0, 6.0, True, 6.0, 2, 3.0, 6.0, 5.0]\n"


@pytest.mark.leaves_files
def test_the_same_script_runs_under_torchrun():
    # torch 2.8 prints a line for each group, in pieces that would mix on a shared stdout.
    own_files = ["--log-dir=logs", "--redirects=1"]
    run(*torchrun("--nproc-per-node=2", *own_files), write(EVERYWHERE), "{}")
    printed = [path.read_text() for path in Path("logs").rglob("stdout.log")]
    assert [re.sub(r"\[Gloo\].*\n", "", text) for text in printed] == [EVERYWHERE_PRINTS] * 2


def test_a_deleted_working_directory_is_named_and_the_ranks_go_on(shared_ranks, tmp_path):
    ranks = shared_ranks(2)
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir(tmp_path / "gone")
    for call in (lambda: ranks.run(int), tfoo.parallelize(2)(int)):
        with pytest.raises(tfoo.LaunchError, match="the working directory has been deleted"):
            call()
    os.chdir(tmp_path)
    assert ranks.run(os.getcwd) == os.getcwd()
