"""Measures `make_loader` on two CPU ranks, beside a `DistributedSampler`. Prints JSON."""

import json
import time

import torch
from collectives import added_bytes, compare, on_two_ranks
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchfoo as tfoo

MANY = 10**7


def speed(batch_size, workers):
    """Items a second, divided by torch's. An epoch's start is included."""
    data = TensorDataset(torch.randn(20_000, 16), torch.arange(20_000))
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    ours = tfoo.make_loader(data, batch_size, shuffle=True, **options)
    torchs = DataLoader(data, batch_size // 2, sampler=DistributedSampler(data), **options)
    return 1 / compare(lambda: sum(1 for _ in ours), lambda: sum(1 for _ in torchs), 9)["ratio"]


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
        for size, workers in ((8, 0), (256, 0), (256, 1))
    }
    figures["bytes for each of ten million items"] = max(on_two_ranks(bytes_for_an_item))
    figures["the first batch after a resume near their end"] = on_two_ranks(resume)[0]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
