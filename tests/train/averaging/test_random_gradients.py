"""Each rank builds other random graphs over several modules. One process gives the reference."""

import copy
import random
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfoo as tfoo
from torchfoo._train.averaging import buckets
from torchfoo._train.collectives import host

WIDTH = 4
LAYER_BYTES = 8 * WIDTH * WIDTH


def make_modules(seed):
    torch.manual_seed(seed)
    choices = random.Random(seed)
    modules = [
        nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(choices.randint(1, 5))).double()
        for _ in range(3)
    ]
    modules[1][0].weight = modules[0][0].weight
    for module in modules[1:]:
        for parameter in module.parameters():
            parameter.requires_grad_(choices.random() < 0.85)
    modules[0].requires_grad_(True)
    return modules


def random_function(layers, choices, depth=2):
    """Return a chain of layers, branches and checkpoints, in which a layer may come again."""
    parts = []
    for _ in range(choices.randint(1, 4)):
        kind = choices.choice(["layer", "layer", "bias", *(["branch", "checkpoint"] * bool(depth))])
        layer = choices.choice(layers)
        if kind == "layer":
            parts.append(lambda x, layer=layer: layer(x).tanh())
        elif kind == "bias":
            parts.append(lambda x, layer=layer: x * layer.bias)
        elif kind == "branch":
            inner = random_function(layers, choices, depth - 1)
            parts.append(lambda x, inner=inner: x + inner(x))
        else:
            inner, reenters = random_function(layers, choices, depth - 1), choices.random() < 0.7
            parts.append(lambda x, f=inner, r=reenters: checkpoint(f, x, use_reentrant=r))

    def chain(x):
        for part in parts:
            x = part(x)
        return x

    return chain


def halves(modules, seed, rank, number):
    """Return one rank's output in one pass, and the function that makes a loss of it."""
    choices = random.Random(f"{seed} {rank if seed % 4 else 0} {number}")
    layers = [layer for module in modules for layer in module]
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn(2, WIDTH, dtype=torch.double, generator=generator).to(layers[0].bias.device)
    output = random_function(layers, choices)(choices.choice(modules[0])(x))
    rest = random_function(layers, choices)
    return output, lambda y: rest(y).square().mean()


def gradients(modules):
    found = nn.ModuleList(modules).named_parameters()
    return {name: None if each.grad is None else each.grad.cpu() for name, each in found}


def on_ranks(seed):
    modules = make_modules(seed)
    for module in modules:
        tfoo.make_ddp(module)
    choices = random.Random(seed)
    # Small buckets give these small models several rounds in a pass, and both kinds of bucket.
    sizes = {"BUCKET_BYTES": choices.choice([1, 2, 5, 1000]) * LAYER_BYTES}
    sizes["_LARGE_BYTES"] = sizes["_LARGE_GPU_BYTES"] = choices.choice([1, 1000]) * LAYER_BYTES
    with mock.patch.multiple(buckets, **sizes):
        for number in range(3):
            with ExitStack() as stack:
                for module in modules if number < 2 and choices.random() < 0.5 else ():
                    stack.enter_context(tfoo.no_sync(module))
                output, loss_of = halves(modules, seed, tfoo.get_rank(), number)
                loss_of(tfoo.all_concat(output) if seed % 3 == 0 else output).backward()
    return tfoo.all_gather(gradients(modules))


def in_one_process(seed, world_size):
    modules = copy.deepcopy(make_modules(seed))
    for number in range(3):
        pairs = [halves(modules, seed, rank, number) for rank in range(world_size)]
        joined = torch.cat([output for output, _ in pairs])
        losses = [loss_of(joined if seed % 3 == 0 else output) for output, loss_of in pairs]
        (sum(losses) / world_size).backward()
    return gradients(modules)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("world_size", [2, 3])
def test_every_gradient_is_that_of_one_process(world_size, shared_ranks):
    for seed in range(40):
        first, *others = shared_ranks(world_size).run(on_ranks, seed)
        expected = in_one_process(seed, world_size)
        torch.testing.assert_close(first, expected, rtol=0, atol=1e-12, msg=f"seed {seed}")
        torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.cpu
@pytest.mark.parametrize("fan_out", [2, 3, 8])
def test_the_hosts_exchange_values_of_any_length_in_several_rounds(fan_out, shared_ranks):
    def value(rank, length):
        return bytes([rank % 3]) * (length + rank % 3)

    def exchange(length):
        with mock.patch.object(host, "_FAN_OUT", fan_out):
            own = value(tfoo.get_rank(), length)
            return tfoo.all_gather((host.gather(own), host.distinct(own, host.Channel.LOADER)))

    for length in (1, 4040, 50_000):
        everyones = [value(rank, length) for rank in range(5)]
        expected = everyones, dict(enumerate(everyones[:3]))
        assert shared_ranks(5).run(exchange, length) == [expected] * 5
