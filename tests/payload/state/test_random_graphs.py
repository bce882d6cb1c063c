"""Random graphs of objects, changed at random: the caller ends as after a plain call."""

import collections
import random
import types

import likeness
import numpy
import pytest
import torch
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Box:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


class Pickled:
    def __getstate__(self):
        return dict(vars(self), version=1)

    def __setstate__(self, state):
        vars(self).update({name: state[name] for name in state if name != "version"})


class Forgetful:
    def __init__(self):
        self.cache = None

    def __getstate__(self):
        return {**vars(self), "cache": None}


class Rebuilt(Forgetful):
    def __init__(self):
        self.cache = []

    def __setstate__(self, state):
        vars(self).update(state, cache=[])


INSTANCES = (Box, Slotted, Pickled, Forgetful, Rebuilt, types.SimpleNamespace)


def is_data(x):
    return isinstance(x, torch.Tensor | numpy.ndarray)


def new_object(rng, pool):
    size = rng.choice([4, 4, 20_000])  # large ones travel in another way
    data = [x for x in pool if is_data(x) and len(x) > 1]
    makers = [
        *(list, dict, set, collections.OrderedDict, collections.deque, *INSTANCES),
        lambda: (rng.choice(pool), rng.choice(pool)),
        lambda: torch.zeros(size),
        lambda: numpy.zeros(size),
        lambda: nn.Sequential(nn.Linear(2, 2, device="meta").to_empty(device="cpu")).apply(fill),
        lambda: bytearray(3),
        lambda: random.Random(0),
    ]
    makers += (
        [lambda: rng.choice(data)[rng.choice([slice(1, None), slice(None, None, 2)])]]
        * 3
        * bool(data)
    )
    return rng.choice(makers)()


def fill(module):
    for parameter in module.parameters(recurse=False):
        nn.init.ones_(parameter)


def change(rng, pool):
    """One change to one object of the pool, which may also get a new one."""
    x, name, number = rng.choice(pool), rng.choice("abc"), rng.randint(1, 9)
    value = rng.choice([number, rng.choice(pool), new_object(rng, pool)])
    if not isinstance(value, int):
        pool.append(value)
    edits = []
    if isinstance(x, list | collections.deque):
        edits = [
            lambda: x.append(value),
            lambda: x.insert(0, value),
            x.reverse,
            lambda: x and x.pop(),
        ]
    elif isinstance(x, dict):
        edits = [lambda: x.update({name: value})] * 2 + [lambda: x.pop(name, None)]
        edits += [lambda: x.update({name: x.pop(name, value)})]
    elif isinstance(x, set):
        edits = [lambda: x.add(number), lambda: x.discard(number)]
    elif isinstance(x, INSTANCES):
        edits = [lambda: setattr(x, name, value)] * 3 + [
            lambda: hasattr(x, name) and delattr(x, name)
        ]
    elif isinstance(x, nn.Module):
        edits = [
            x.eval,
            x.zero_grad,
            lambda: x.append(nn.Tanh()),
            lambda: x.requires_grad_(number % 2 == 0),
        ]
        edits += [lambda: x[0].bias.data.add_(number), lambda: pool.append(x[0].bias.data)]
        edits += [lambda: setattr(x[0].weight, "grad", torch.full((2, 2), number / 1))]
    elif is_data(x):
        edits = [lambda: x.__setitem__(-1, number), lambda: x.__iadd__(number)]
        if isinstance(x, torch.Tensor):
            edits += [lambda: setattr(x, "data", x + number)]
    elif isinstance(x, bytearray):
        edits = [lambda: x.append(number)]
    elif isinstance(x, random.Random):
        edits = [x.random]
    if edits:
        rng.choice(edits)()


def new_graph(seed):
    rng, pool = random.Random(seed), [[], {}]
    for _ in range(60):
        change(rng, pool)
    for each in pool:
        if isinstance(each, Forgetful):
            each.cache = ["only the caller has this"]
    return [torch.zeros(1), *pool]


def work(graph, seed, rounds):
    """Only the function holds its pool, so new objects come back by way of old ones."""
    rng, pool = random.Random(seed), list(graph)
    for _ in range(rounds):
        for _ in range(25):
            change(rng, pool)
        yield


def call(graph, seed):
    list(work(graph, seed, 2))
    return graph[5]


def assert_alike(found, expected, seed):
    found, expected = (likeness.describe(each, [__name__]) for each in (found, expected))
    assert likeness.differences(found, expected)[:3] == [], seed


@pytest.mark.cpu
@pytest.mark.parametrize("first_seed", [0, 100])
def test_after_a_call(first_seed):
    with tfoo.Ranks(2) as ranks:
        for seed in range(first_seed, first_seed + 30):
            graph, plain = new_graph(seed), new_graph(seed)
            assert_alike([graph, ranks.run(call, graph, seed)], [plain, call(plain, seed)], seed)


@pytest.mark.cpu
def test_what_the_call_does_not_reach_changes_only_with_what_it_shares():
    with tfoo.Ranks(2) as ranks:
        for seed in range(400, 430):
            graph, plain = new_graph(seed), new_graph(seed)
            ranks.run(call, graph[::2], seed)
            call(plain[::2], seed)
            assert_alike(graph, plain, seed)


@pytest.mark.cpu
def test_the_loop_may_change_the_graph_between_yields():
    def change_containers(graph, rng):
        for _ in range(5):
            x = rng.choice([each for each in graph if type(each) in (list, dict, Box)])
            change(rng, [x])

    with tfoo.Ranks(2) as ranks:
        for seed in range(500, 515):
            graph, plain = new_graph(seed), new_graph(seed)
            for step, _ in enumerate(
                zip(ranks.run(work, graph, seed, 3), work(plain, seed, 3), strict=True)
            ):
                for each in (graph, plain):
                    change_containers(each, random.Random(step))
            assert_alike(graph, plain, seed)


@pytest.mark.cpu
@pytest.mark.parametrize("first_seed", [200, 300])
def test_at_each_yield(first_seed):
    with tfoo.Ranks(2) as ranks:
        for seed in range(first_seed, first_seed + 15):
            graph, plain = new_graph(seed), new_graph(seed)
            for _ in zip(ranks.run(work, graph, seed, 3), work(plain, seed, 3), strict=True):
                graph[0].sum()  # which fetches
                assert_alike(graph, plain, seed)
            assert_alike(graph, plain, seed)
