"""Decorated generator functions, `on_caller` and `in_place`."""

import gc
import inspect
import logging
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import leftovers, ones, script

import torchfoo as tfoo

HOUR = 3600
sizes = pytest.mark.parametrize("size", [1, 2])


def marks():
    return sorted(path.name for path in Path().glob("left-*"))


def count(limit):
    try:
        for step in range(limit):
            try:
                sent = yield step, tfoo.all_reduce(1, "sum")
            except KeyError as error:
                sent = error.args
            if sent:
                yield tfoo.all_gather(sent)
        return "end"
    finally:
        tfoo.barrier()
        Path(f"left-{tfoo.get_rank()}").touch()


def test_values_and_the_return_value_arrive(start_method):
    def collect():
        yield (yield from tfoo.parallelize(2)(count)(3))

    assert list(collect()) == [(0, 2), (1, 2), (2, 2), "end"]


@sizes
def test_send_throw_and_close_reach_every_rank(size):
    decorated = tfoo.parallelize(size)(count)
    assert inspect.isgeneratorfunction(decorated)
    values = decorated(9)
    assert leftovers() == []  # ranks start at the first `next`
    assert next(values) == (0, size)
    assert values.send("a") == ["a"] * size
    assert next(values) == (1, size)
    assert values.throw(KeyError("b")) == [("b",)] * size
    values.close()
    assert (len(marks()), leftovers()) == (size, [])


@sizes
def test_an_exception_that_is_thrown_in_comes_back_and_nothing_restarts(size, caplog):
    values = tfoo.parallelize(size, max_restarts=size - 1)(count)(9)
    next(values)
    with pytest.raises(IndexError, match="mine"):
        values.throw(IndexError("mine"))
    assert (len(marks()), caplog.text) == (size, "")


def test_an_abandoned_generator_runs_its_finally_blocks():
    for _ in tfoo.parallelize(2)(count)(9):
        break
    assert (len(marks()), leftovers()) == (2, [])


def test_a_generator_that_is_paused_at_exit_runs_its_finally_blocks():
    done = script("""
        @tfoo.parallelize(2)
        def forever():
            try:
                yield
            finally:
                print("left", tfoo.all_reduce(1, "sum"))

        next(values := forever())
        ranks = tfoo.Ranks(2)
        next(more := ranks.run(forever))
    """)
    assert (done.stdout.count("left 2"), done.stderr) == (4, "")


def test_while_paused_no_timeout_runs_and_signals_are_the_callers_own():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    values = tfoo.parallelize(2, timeout=1, grace_period=0)(count)(2)
    next(values)
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    time.sleep(2)
    assert list(values) == [(1, 2)]


@pytest.mark.parametrize(
    ("counts", "culprit", "words"),
    [([2, 1], 1, "yielded less often than rank 0"), ([1, 1, 2], 2, "yielded more often")],
)
def test_a_rank_that_yields_unevenly_is_named(counts, culprit, words):
    @tfoo.parallelize(len(counts))
    def uneven():
        yield from range(counts[tfoo.get_rank()])

    with pytest.raises(tfoo.WorkerStuckError, match=words) as caught:
        list(uneven())
    assert caught.value.rank == culprit


def test_a_yield_on_one_rank_alone_is_named():
    @tfoo.parallelize(2, timeout=HOUR)
    def lopsided():
        if tfoo.get_rank() == 0:
            yield
        tfoo.barrier()

    with pytest.raises(tfoo.WorkerStuckError, match=r"rank 0 .* has yielded, and left rank 1"):
        list(lopsided())


def test_after_a_restart_the_values_begin_again():
    @tfoo.parallelize(2, max_restarts=1)
    def flaky():
        yield 0
        if not tfoo.get_restart_count():
            os._exit(1)
        yield 1

    assert list(flaky()) == [0, 0, 1]


def test_output_and_records_come_before_the_value(capsys, caplog):
    @tfoo.parallelize(2, show_ranks=0)
    def chatty():
        for step in range(2):
            print("step", step)
            logging.warning("record %d", step)
            yield step

    for step in chatty():
        assert (capsys.readouterr().out, caplog.messages[-1]) == (
            f"step {step}\n",
            f"record {step}",
        )


@sizes
def test_on_caller_runs_on_the_callers_objects_and_thread(size):
    seen, lock = [], threading.Lock()

    @tfoo.on_caller
    def note(value, *, scale):
        with lock:
            seen.append(value * scale)
        return os.getpid(), threading.get_ident()

    first_only = tfoo.rank_zero_only(tfoo.on_caller(seen.append))

    @tfoo.parallelize(size)
    def work(divide):
        with pytest.raises(ZeroDivisionError):
            divide(1, 0)
        where = note(torch.tensor(tfoo.get_rank() + 1), scale=10)
        first_only(0)
        return where

    assert work(tfoo.on_caller(divmod)) == (os.getpid(), threading.get_ident())
    assert sorted(seen) == [0, 10, 20][: size + 1]


def test_on_caller_in_a_module_that_the_ranks_import(module, start_method):
    source = """
        SEEN = []
        logs = [tfoo.rank_zero_only(tfoo.on_caller(f)) for f in (SEEN.append, SEEN.extend)]
        def work():
            logs[0]("ab"), logs[1]("cd")
    """
    module("reporting", source)
    import reporting

    tfoo.launch(reporting.work, world_size=2)
    assert reporting.SEEN == ["ab", "c", "d"]


@pytest.mark.cpu
def test_on_caller_from_threads_and_loader_workers():
    seen = []
    note = tfoo.on_caller(lambda batch: seen.extend(batch) or batch)

    def work():
        options = {"num_workers": 2, "collate_fn": note, "multiprocessing_context": "fork"}
        (thread := threading.Thread(target=note, args=([9],))).start()
        batches = list(torch.utils.data.DataLoader(range(4), **options))
        thread.join()
        return batches

    assert tfoo.launch(work)[0] == [[0], [1], [2], [3]]
    assert sorted(seen) == [0, 1, 2, 3, 9]


def test_on_caller_as_a_method_and_with_an_error_that_cannot_be_pickled():
    class Stuck(Exception):
        def __reduce__(self):
            raise TypeError

    class Judge:
        limit = 3

        @tfoo.on_caller
        def check(self, value):
            if value > self.limit:
                raise Stuck("too large")
            return os.getpid()

    assert tfoo.parallelize(2)(lambda: Judge().check(1))() == os.getpid()
    with pytest.raises(RuntimeError, match="too large"):
        tfoo.parallelize(2)(lambda: Judge().check(4))()


def test_on_caller_says_what_it_cannot_do():
    with pytest.raises(RuntimeError, match="Make it in the caller"):
        tfoo.launch(lambda: tfoo.on_caller(print)("a copy"))
    with pytest.raises(TypeError, match="the value can't be pickled"):
        tfoo.launch(tfoo.on_caller(threading.Lock))
    with pytest.raises(TypeError, match="on_caller"), open("log", "w") as file:
        tfoo.launch(print, kwargs={"file": file})


def trainables():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


def fit(model, extras, steps, then=int):
    ddp = tfoo.make_ddp(model)
    for _ in range(steps):
        extras["optimizer"].zero_grad()
        ddp(ones(2)).sum().backward()
        extras["optimizer"].step()
        extras["scheduler"].step()
    then()


def states_after(run, **more):
    model, optimizer, scheduler = objects = trainables()
    weight = model.weight
    for steps in (1, 2):
        run(model, {"optimizer": optimizer, "scheduler": scheduler}, steps, **more)
    assert model.weight is weight is optimizer.param_groups[0]["params"][0]
    return [model.state_dict(), optimizer.state_dict()["state"], objects[2].get_last_lr()]


def fail_on_rank_one():
    if tfoo.get_rank():
        raise KeyError
    tfoo.barrier()


def press_ctrl_c():
    tfoo.barrier()
    tfoo.rank_zero_only(os.kill)(CALLER, signal.SIGINT)
    time.sleep(HOUR)


CALLER = os.getpid()


@pytest.mark.parametrize(
    ("then", "error"), [(int, ()), (fail_on_rank_one, KeyError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_in_place_gives_the_callers_objects_rank_zeros_state(then, error):
    def run(*args):
        try:
            tfoo.parallelize(2, in_place=True)(fit)(*args, then=then)
            assert not error
        except error:
            pass

    torch.testing.assert_close(states_after(run), states_after(fit), check_device=False)


def test_in_place_with_a_generator_that_is_left_early():
    @tfoo.parallelize(2, in_place=True)
    def grow(model):
        while True:
            yield model.bias.data.add_(1).item()

    model = torch.nn.Linear(1, 1)
    values = grow(model)
    last = [next(values) for _ in range(3)][-1]
    del values
    gc.collect()
    assert model.bias.item() == last


@pytest.mark.parametrize("alive", [False, True], ids=["decorated", "Ranks"])
def test_in_place_with_a_generator_that_fails_on_another_rank(alive):
    def grow(model):
        model.bias.data.fill_(7)
        yield 1 / (1 - tfoo.get_rank())

    model = torch.nn.Linear(1, 1)
    with pytest.raises(ZeroDivisionError), tfoo.Ranks(1 + alive, in_place=True) as ranks:
        list(ranks.run(grow, model) if alive else tfoo.parallelize(2, in_place=True)(grow)(model))
    assert model.bias.item() == 7


def test_if_every_rank_catches_ctrl_c_the_call_returns():
    @tfoo.parallelize(2)
    def train():
        model = tfoo.make_ddp(torch.nn.Linear(1, 1))
        try:
            if tfoo.get_rank():  # so that rank 0 is in the middle of a collective
                time.sleep(0.5)
                os.kill(CALLER, signal.SIGINT)
                time.sleep(HOUR)
            model(ones()).backward()
            model.weight.grad.item()
        except KeyboardInterrupt:
            return "stopped early"

    assert train() == "stopped early"
