"""Measures `make_loader` on two CPU ranks, beside a `DistributedSampler`. Prints JSON."""

import contextlib
import copy
import json
import time

import torch
from collectives import added_bytes, compare, on_two_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchfoo as tfoo

MANY = 10**7


class Rows(TensorDataset):
    """This is read item by item, as any data set but a plain `TensorDataset` is."""


def speed(batch_size, workers, kind=Rows):
    """Items a second, divided by torch's. An epoch's start is included."""
    torch.manual_seed(0)
    data = kind(torch.randn(20_000, 16), torch.arange(20_000))
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    ours = tfoo.make_loader(data, batch_size, shuffle=True, **options)
    torchs = DataLoader(data, batch_size // 2, sampler=DistributedSampler(data), **options)
    return 1 / compare(lambda: sum(1 for _ in ours), lambda: sum(1 for _ in torchs), 31)["ratio"]


def speed_of_steps():
    """Steps a second with micro-batches, divided by those of a loop around DDP's `no_sync`."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    data, by_hand = torch.randn(256, 32, 64), DistributedDataParallel(copy.deepcopy(model))
    ddp, loader = tfoo.make_ddp(model), tfoo.make_loader(data, 64, micro_batch_size=8, shuffle=True)
    plain = DataLoader(data, 8, sampler=DistributedSampler(data))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (ddp, by_hand)]

    def ours():
        for step in loader:
            for x in step.micro_batches(ddp):
                (ddp(x).square().mean() * loader.loss_weight).backward()
            optimizers[0].step()
            optimizers[0].zero_grad()

    def theirs():
        for number, x in enumerate(plain, 1):
            with by_hand.no_sync() if number % 4 else contextlib.nullcontext():
                (by_hand(x).square().mean() / 4).backward()
            if number % 4 == 0:
                optimizers[1].step()
                optimizers[1].zero_grad()

    return 1 / compare(ours, theirs, 31)["ratio"]


def seconds_of_checks():
    """What an unseeded loader's first two batches take beyond those of its next epoch."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(100)))
    ddp = tfoo.make_ddp(model.requires_grad_(False))
    loader, spans = tfoo.make_loader(torch.ones(8, 3, 224, 64), 4), []
    for _ in range(2):
        start = time.perf_counter()
        for x in loader:
            ddp(x[:, 0, 0])
        spans.append(time.perf_counter() - start)
    return spans[0] - spans[1]


def bytes_for_an_item():
    loader = tfoo.make_loader(range(MANY), 256, shuffle=True)
    return added_bytes(lambda: [next(iter(loader)) for _ in range(3)]) / MANY


class Counted:
    reads = 0

    def __len__(self):
        return MANY

    def __getitem__(self, index):
        self.reads += 1
        return index


def resume():
    loader = tfoo.make_loader(data := Counted(), 256, shuffle=True)
    loader.load_state_dict({"seed": 0, "epoch": 5, "position": MANY - 1024})
    start = time.perf_counter()
    next(iter(loader))
    return {"seconds": time.perf_counter() - start, "items read": data.reads}


def main():
    figures = {
        f"speed, batches of {size}, {workers} workers": on_two_ranks(speed, size, workers)[0]
        for size, workers in ((12, 0), (256, 0), (256, 1))
    }
    figures["speed, batches of 12 from tensors"] = on_two_ranks(speed, 12, 0, TensorDataset)[0]
    figures["speed of steps with micro-batches"] = on_two_ranks(speed_of_steps)[0]
    figures["seconds of the checks of data and weights"] = max(on_two_ranks(seconds_of_checks))
    figures["bytes for each of ten million items"] = max(on_two_ranks(bytes_for_an_item))
    figures["the first batch after a resume near their end"] = on_two_ranks(resume)[0]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
