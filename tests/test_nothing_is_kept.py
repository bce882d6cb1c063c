"""With the collector off, nothing of torchfoo's keeps a user's frame, exception or tensor alive."""

import gc
import time
import weakref

import pytest
import torch
from support import ones, run, torchrun, write

import torchfoo as tfoo


def made():
    """Weak references to what this process's functions have made. A global would travel."""
    return vars(gc).setdefault("made_by_tests", [])


class TroubleError(Exception):
    pass


def noted(value):
    gc.disable()
    made().append(weakref.ref(value))
    return value


def alive():
    found = [type(each()).__name__ for each in made() if each() is not None]
    made().clear()
    return tfoo.all_gather(found)


def slow_step():
    activations = noted(ones(100))
    time.sleep(1.6 * tfoo.get_rank())
    return tfoo.all_reduce(activations).sum().item()


def slow_steps():
    slow_step()
    slow_step()
    time.sleep(0.1)
    return alive()


def fail(argument, failing=None):
    activations = noted(ones(100))
    noted(argument)
    if failing in (None, tfoo.get_rank()):
        try:
            raise noted(TroubleError(activations))
        except TroubleError as error:
            raise noted(TroubleError("outer")) from error
    return tfoo.all_reduce(activations).sum().item()


def fail_later(argument):
    activations = noted(ones(100))
    yield
    fail(argument + activations.sum().cpu())


def fail_on_odd(item):
    return fail(item) if item % 2 else noted(item + 1)


def exercise(ranks):
    """Gives what is still alive after each way of failing."""
    ways = {
        "call": lambda tensor: ranks.run(fail, tensor),
        "call in one rank": lambda tensor: ranks.run(fail, tensor, failing=0),
        "keep": lambda tensor: ranks.keep(fail, tensor),
        "generator": lambda tensor: list(ranks.run(fail_later, tensor)),
        "map": lambda tensor: list(ranks.map(fail_on_odd, [tensor + n for n in range(6)])),
        "map that goes on": lambda tensor: list(
            ranks.map(fail_on_odd, [tensor + n for n in range(6)], return_exceptions=True)
        ),
        "decorated": lambda tensor: tfoo.parallelize(len(alive_in_ranks()))(fail)(tensor),
    }

    def alive_in_ranks():
        return ranks.run(alive)

    found = {}
    for name, way in ways.items():
        in_caller = [weakref.ref(tensor := torch.zeros(()))]
        gc.disable()
        try:
            way(tensor)
        except TroubleError as error:
            in_caller.append(weakref.ref(error))
        del tensor
        left = [type(each()).__name__ for each in in_caller if each() is not None]
        left += [kind for each in alive_in_ranks() for kind in each]
        if left:
            found[name] = left
    return found


@pytest.fixture(autouse=True)
def collector():
    yield
    made().clear()
    gc.enable()


def test_while_a_rank_waits_for_a_slow_one():
    assert tfoo.parallelize(2)(slow_steps)() == [[], []]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.usefixtures("start_method")
def test_after_a_failure(size):
    with tfoo.Ranks(size) as ranks:
        assert exercise(ranks) == {}


@pytest.mark.slow
def test_under_a_launcher():
    source = f"""
        sys.path.insert(0, {__file__.rpartition("/")[0]!r})
        import test_nothing_is_kept as tests

        with tfoo.Ranks() as ranks:
            assert ranks.run(tests.slow_steps) == [[], []]
            assert not (found := tests.exercise(ranks)), found
    """
    run(*torchrun("--nproc-per-node=2", "--log-dir=logs"), write(source))
