"""The caller's objects while a generator is paused."""

import copy
import gc
import io
import os
import pickle
import signal
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import support
import torch
from torch import nn
from torch.nn.utils import prune

import torchfoo as tfoo
from torchfoo._caller.supervisor import Supervisor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
on_two = tfoo.parallelize(2)


@pytest.fixture
def fetches(monkeypatch):
    """Lists the requests for state, as they are made."""
    made, fetch = [], Supervisor.fetch
    monkeypatch.setattr(Supervisor, "fetch", lambda *args: (made.append(args[1]), fetch(*args))[1])
    return made


def zeroed():
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    return model


def count(model, steps=3):
    model.to(tfoo.current_device())
    for step in range(steps):
        model.bias.data += 1
        yield step


def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["bias"]


USES = {
    "an attribute": lambda model, bias: model.bias.item(),
    "a forward pass": lambda model, bias: model(torch.zeros(1)),
    "state_dict": lambda model, bias: model.state_dict()["bias"].clone(),
    "deepcopy": lambda model, bias: copy.deepcopy(model).bias,
    "pickle": lambda model, bias: pickle.loads(pickle.dumps(model)).bias,
    "torch.save": lambda model, bias: saved(model),
    "an operator": lambda model, bias: 1 * bias,
    "a second operand": lambda model, bias: torch.zeros(1) + bias,
    "a list of tensors": lambda model, bias: torch.cat([bias]),
    "a keyword": lambda model, bias: torch.add(torch.zeros(1), other=bias),
    "an index": lambda model, bias: bias[0].clone(),
    ".data": lambda model, bias: bias.data.clone(),
    "numpy": lambda model, bias: numpy.array(bias.detach().numpy()),
    "text": lambda model, bias: float(repr(bias).split("[")[1].split("]")[0]),
    "a tensor's deepcopy": lambda model, bias: copy.deepcopy(bias),
    "an assignment": lambda model, bias: torch.zeros(1).copy_(bias),
    "another call": lambda model, bias: on_two(lambda model: model.bias.item())(model),
    "another thread": lambda model, bias: ThreadPoolExecutor(1).submit(bias.item).result(),
}


def test_each_use_sees_the_state_as_of_that_yield(start_method):
    model = zeroed()
    bias = model.bias
    steps = on_two(count)(model, len(USES))
    seen = {
        name: use(model, bias) == step + 1
        for step, (name, use) in zip(steps, USES.items(), strict=True)
    }
    assert [name for name, is_right in seen.items() if not is_right] == []
    assert (type(model), type(bias), model.bias is bias) == (nn.Linear, nn.Parameter, True)


def test_a_loop_that_touches_nothing_fetches_nothing(fetches):
    model = zeroed()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in on_two(lambda model, optimizer: (yield from count(model)))(model, optimizer):
        assert isinstance(model, nn.Linear)
        assert not isinstance(model, nn.Conv1d)
        assert optimizer.param_groups[0]["lr"] == 1
    assert (fetches, model.bias) == ([], 3)


def test_what_the_caller_changes_in_fetched_tensors_reaches_every_rank():
    def look(model, extra):
        model.to(tfoo.current_device()).append(nn.Linear(1, 1))
        while True:
            tensors = model[0].running_mean, model[0].bias, model[1].bias, extra
            flags = model.training, model[0].bias.requires_grad
            yield tfoo.all_gather([*(each.item() for each in tensors), *flags])
            model[0].bias.data.zero_()

    model, extra = nn.Sequential(nn.BatchNorm1d(1)), torch.zeros(1)
    values = on_two(look)(model, extra)
    next(values)
    model.eval()[0].running_mean += 1
    model[0].bias.requires_grad_(False).fill_(5)
    model[1].bias.data = torch.tensor([3.0])
    extra += 4
    assert next(values) == [[1, 0, 3, 4, False, False]] * 2
    assert model[0].bias == 0  # as it was at the start, but not as the caller had it
    model[1].bias.data += 1
    assert next(values) == [[1, 0, 4, 4, False, False]] * 2
    values.close()


def test_param_groups_go_both_ways_at_every_yield(fetches, recwarn):
    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model.bias.sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["steps"] = optimizer.param_groups[0].get("steps", 0) + 1
            yield tfoo.all_gather(optimizer.param_groups[0]["lr"])

    model = zeroed()
    optimizer = torch.optim.SGD(model.parameters(), lr=4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    seen = []
    for rates in on_two(train)(model, optimizer):
        seen.append((rates, optimizer.param_groups[0]["steps"]))
        scheduler.step()
    assert seen == [([4, 4], 1), ([2, 2], 2), ([1, 1], 3)]
    assert (fetches, recwarn.list, model.bias) == ([], [], -7)


def test_an_optimizers_state_and_other_objects_come_with_a_fetch():
    def train(self):
        self.late = torch.optim.SGD(self.model.parameters(), lr=1)
        for step in range(3):
            self.model.bias.sum().backward()
            self.optimizer.step()
            self.history.append(step)
            yield tfoo.all_gather(self.late.param_groups[0]["lr"])

    self = types.SimpleNamespace(model=zeroed(), history=[])
    self.optimizer = torch.optim.Adam(self.model.parameters())
    for step, rates in enumerate(on_two(train)(self)):
        assert self.optimizer.state_dict()["state"][1]["step"] == step + 1
        assert (self.history, rates) == ([*range(step + 1)], [step + 1] * 2)
        self.late.param_groups[0]["lr"] += 1


def test_what_is_yielded_is_the_callers_own_and_up_to_date():
    def train(model, history):
        for step in count(model):
            history.append({"step": step})
            yield model, history, model.state_dict()

    model, history, entries = zeroed(), [], []
    for step, (same_model, same_history, state) in enumerate(on_two(train)(model, history)):
        assert (same_model is model, same_history is history) == (True, True)
        assert (len(history), state["bias"]) == (step + 1, step + 1)
        entries.append(history[-1])
    assert all(a is b for a, b in zip(entries, history, strict=True))


def test_what_has_been_replaced_is_freed_at_both_ends():
    def count_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    def train(model):
        while True:
            model.zero_grad()
            model.last = [torch.ones(3)]
            model.weight.data = model.weight.data + 1
            model(torch.ones(1)).backward()
            yield count_tensors()

    model = zeroed()
    values = on_two(train)(model)
    counts = [(next(values), model.bias.grad.item(), count_tensors()) for _ in range(8)]
    values.close()
    assert counts[3] == counts[7]


def test_live_ranks_fetch_between_other_calls_and_a_map():
    with tfoo.Ranks(2) as ranks:
        first, second = zeroed(), zeroed()
        results = ranks.map(abs, range(-3, 0))
        for step, _ in zip(ranks.run(count, first), ranks.run(count, second), strict=True):
            assert next(results) == 3 - step
            assert first.bias == step + 1
            assert ranks.run(lambda model: model.bias.item(), second) == step + 1


def test_a_closure_that_another_call_shares_stays_the_generators_own():
    history = []

    def note():
        history.append(len(history))

    def steps():
        for _ in range(3):
            yield note()

    with tfoo.Ranks(2) as ranks:
        before = history
        for _ in ranks.run(steps):
            ranks.run(lambda: note and None)
    assert history is before
    assert history == [0, 1, 2]


def test_a_restart_takes_back_what_the_earlier_ranks_had_sent():
    def train(model, extra):
        if tfoo.get_restart_count() == 0:
            extra += 1
            model.eval()
        model.weight.grad = torch.ones(1, 1)
        for step in count(model):
            yield step
            if tfoo.get_restart_count() == 0:
                raise ZeroDivisionError

    model, extra = zeroed(), torch.zeros(1)
    steps = tfoo.parallelize(2, max_restarts=1)(train)(model, extra)
    seen = [(model.bias.item(), extra.item(), model.training) for _ in steps]
    assert seen == [(1, 1, False), (1, 0, True), (2, 0, True), (3, 0, True)]


def test_a_fetch_from_dead_ranks_is_an_error_and_the_model_is_usable_afterwards():
    def train(model):
        yield os.getpid()

    values = on_two(train)(model := zeroed())
    os.kill(pid := next(values), signal.SIGKILL)
    support.until(lambda: not support.is_alive(pid))
    with pytest.raises(RuntimeError, match="can't be fetched"):
        model.bias  # noqa: B018
    assert model.bias == 0
    values.close()


def test_a_class_is_not_told_of_its_stale_subclass():
    class Registered(nn.Linear):
        known = []  # noqa: RUF012

        def __init_subclass__(cls):
            Registered.known.append(cls)

    model = Registered(1, 1)
    assert [model.in_features for _ in on_two(count)(model)] == [1, 1, 1]
    assert Registered.known == []


def roll_back(model, optimizer, saved):
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.param_groups[0]["lr"] /= 2


def unfreeze(model, optimizer, saved):
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.5})


CHANGES = {
    "a rollback": roll_back,
    "a new group": unfreeze,
    "a cleared state": lambda model, optimizer, saved: optimizer.state.clear(),
    "a new buffer": lambda model, *_: setattr(model[1], "running_mean", torch.ones(2).double()),
    "pruning": lambda model, *_: prune.l1_unstructured(model[0], "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_models_or_an_optimizers_structure_reaches_the_ranks(change):
    def train(model, optimizer, data):
        for _ in range(4):
            model.zero_grad()
            model(data).sin().sum().backward()
            optimizer.step()
            yield

    def run(train):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double()
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
        for step, _ in enumerate(train(model, optimizer, torch.randn(3, 2).double())):
            if step == 0:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            elif step == 1:
                CHANGES[change](model, optimizer, saved)
            optimizer.param_groups[-1]["lr"] *= 0.9
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(run(on_two(train)), run(train))


def test_the_type_of_a_stale_model_makes_a_plain_one():
    for _ in on_two(count)(model := zeroed(), 1):
        assert type(type(model)(1, 1)) is nn.Linear


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("start", [0, 2])
def test_the_loop_may_change_a_tensor_that_is_on_an_array(start):
    array = numpy.zeros(4)
    tensor = torch.from_numpy(array[start:])

    @tfoo.parallelize(2)
    def count():
        for _ in range(3):
            tensor.add_(1)
            yield tfoo.all_gather(float(array[-1]))

    seen = []
    for value in count():
        seen.append(value)
        tensor.mul_(2)
    assert seen == [[1, 1], [3, 3], [7, 7]]
    assert array.tolist() == [0] * start + [14] * (4 - start)
