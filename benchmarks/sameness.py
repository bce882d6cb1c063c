"""How far the weights on two and three CPU ranks end from those on one. Prints JSON.

The model has dropout and BatchNorm, the items are augmented at random, and all is in float64. Each
way gets the same seed, batches of 48 in all, and three epochs of SGD over 200 items.
"""

import json

import accelerate
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import torchfoo as tfoo

BATCH, MICRO_BATCH, EPOCHS = 48, 8, 3


class Augmented:
    def __init__(self):
        self.rows = torch.randn(200, 5, dtype=torch.float64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(5, dtype=torch.float64)


def start():
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)
    model = nn.Sequential(*layers).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.05), Augmented()


def loss_of(model, rows):
    return (model(rows[:, :4]) - rows[:, 4:]).square().mean()


def with_make_loader():
    model, optimizer, data = start()
    ddp = tfoo.make_ddp(model)
    loader = tfoo.make_loader(data, BATCH, micro_batch_size=MICRO_BATCH, shuffle=True)
    for _ in range(EPOCHS):
        for step in loader:
            for rows in step.micro_batches(ddp):
                (loss_of(ddp, rows) * loader.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_distributed_sampler():
    model, optimizer, data = start()
    ddp, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    loader = DataLoader(data, BATCH // tfoo.get_world_size(), sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for rows in loader:
            loss_of(ddp, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_accelerate():
    model, optimizer, data = start()
    options = accelerate.DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True)
    accelerator = accelerate.Accelerator(dataloader_config=options)
    prepared = accelerator.prepare(model, optimizer, DataLoader(data, BATCH, shuffle=True))
    wrapped, optimizer, loader = prepared
    for _ in range(EPOCHS):
        for rows in loader:
            accelerator.backward(loss_of(wrapped, rows))
            optimizer.step()
            optimizer.zero_grad()
    return model


def differences(way):
    options = {"devices": "cpu", "force": True, "start_method": "forkserver"}
    models = [tfoo.parallelize(size, **options)(way)() for size in (1, 2, 3)]
    one, two, three = (nn.utils.parameters_to_vector(each.parameters()) for each in models)
    return {"2 ranks": (two - one).abs().max().item(), "3 ranks": (three - one).abs().max().item()}


if __name__ == "__main__":
    ways = with_make_loader, with_distributed_sampler, with_accelerate
    print(json.dumps({way.__name__: differences(way) for way in ways}))
