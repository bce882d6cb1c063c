"""Time a training step with `make_ddp` beside one with torch's DDP, in the same ranks.

    python benchmarks/averaging.py [WORLD_SIZE ...]

The two take turns, a few steps at a time. The result is the median of the turns' ratios.
"""

import copy
import itertools
import json
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchfoo as tfoo
from torchfoo._train.collectives import host

SECONDS = 12  # for each model
LEAST_TURNS = 7


def transformer(width, layers, length):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, width), encoder, nn.Linear(width, 1000))
    return [model], torch.randint(1000, (4, length))


def convolutional_net():
    widths = [3, 32, 32, 64, 64, 128, 128, 256, 256]
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 1 + (a < b), 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in itertools.pairwise(widths)
    ]
    return [nn.Sequential(*blocks)], torch.randn(16, 3, 32, 32)


def gan():
    def mlp(outputs):
        hidden = nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(512, outputs))

    return [mlp(256), mlp(1)], torch.randn(64, 256)


def tiny_tensors():
    return [nn.Sequential(*(nn.Linear(16, 16) for _ in range(200)))], torch.randn(8, 16)


MODELS = {
    "small transformer": lambda: transformer(128, 2, 32),
    "large transformer": lambda: transformer(768, 6, 32),
    "convolutional net": convolutional_net,
    "GAN": gan,
    "400 tiny tensors": tiny_tensors,
    "one small layer": lambda: ([nn.Linear(16, 16)], torch.randn(8, 16)),
}


def make_step(models, x):
    optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-5) for model in models]

    def update(optimizer, output):
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()

    def step():
        if len(models) == 1:
            return update(optimizers[0], models[0](x))
        generator, critic = models
        fake = generator(x)
        update(optimizers[1], critic(torch.cat([x, fake.detach()])))
        update(optimizers[0], critic(fake))

    return step


def seconds_for(step, count):
    tfoo.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    tfoo.barrier()
    return (time.perf_counter() - start) / count


def compare(name):
    torch.manual_seed(tfoo.get_rank())
    models, x = MODELS[name]()
    device = tfoo.current_device()
    wrapped = [DistributedDataParallel(copy.deepcopy(model).to(device)) for model in models]
    steps = (
        make_step(list(map(tfoo.make_ddp, models)), x.to(device)),
        make_step(wrapped, x.to(device)),
    )
    once = tfoo.broadcast(max(seconds_for(step, 5) for step in steps))
    count = max(int(0.1 / once), 1)
    turns = max(int(SECONDS / (2 * count * once)), LEAST_TURNS)
    times = [[seconds_for(step, count) for step in steps] for _ in range(turns)]
    return {
        "ours over DDP": round(statistics.median(ours / theirs for ours, theirs in times), 2),
        "DDP's ms": round(1000 * statistics.median(theirs for _, theirs in times), 1),
    }


def time_an_exchange():
    """Return the milliseconds that the hosts take to agree once."""
    return round(1000 * seconds_for(lambda: host.gather(list(range(400))), 200), 2)


if __name__ == "__main__":
    results = {}
    for world_size in list(map(int, sys.argv[1:])) or (2, 8):
        with tfoo.Ranks(world_size, start_method="forkserver") as ranks:
            found = results[f"{world_size} ranks"] = {}
            for name in MODELS:
                found[name] = ranks.run(compare, name)
                print(world_size, name, found[name], file=sys.stderr)
            found["ms for an exchange"] = ranks.run(time_an_exchange)
    print(json.dumps(results))
