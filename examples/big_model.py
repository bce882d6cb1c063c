"""Train a transformer that is sharded over all GPUs, and resume it on any number of them.

    python examples/big_model.py                              # 19 million weights
    python examples/big_model.py --width 4096 --layers 32     # 6 billion, for several large GPUs

It learns to sort digits. No GPU holds the whole model, and only rank 0 ever does in host memory.
"""

import argparse

import torch
from torch import nn

import torchfoo as tfoo

LENGTH = 8


class EditFilter(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.digits = nn.Embedding(10, width)
        self.places = nn.Parameter(torch.randn(LENGTH, width))
        self.layers = nn.ModuleList(  # make_fsdp gathers one of these at a time
            nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, digits):
        hidden = self.digits(digits) + self.places
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


@tfoo.parallelize()
def train(args):
    torch.manual_seed(0)
    data = torch.randint(10, (100_000, LENGTH))
    with torch.device("cpu" if tfoo.get_rank() == 0 else "meta"):
        model = EditFilter(args.width, args.layers)
    tfoo.make_fsdp(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    loader = tfoo.make_loader(data, batch_size=64, micro_batch_size=8, shuffle=True, seed=0)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    tfoo.load_checkpoint(args.checkpoint, state)

    while state["step"] < args.steps:
        for step in loader:
            total = 0
            for digits in step.micro_batches(model):
                digits = digits.to(tfoo.current_device())
                loss = nn.functional.cross_entropy(model(digits).mT, digits.sort().values)
                (loss * loader.loss_weight).backward()
                total += loss.detach() * loader.loss_weight
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            yield state["step"], tfoo.all_reduce(total).item()
            if state["step"] % 20 == 0 or state["step"] == args.steps:
                tfoo.save_checkpoint(args.checkpoint, state, keep=2)
            if state["step"] == args.steps:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", default="big_model.pt")
    for number, loss in train(parser.parse_args()):
        print(f"step {number}: loss {loss:.4f}")
