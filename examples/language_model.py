"""Train a small GPT on Python's own manual. The losses are the same on any number of GPUs.

Stop it at any time, and run it again, on as many GPUs as you then have. It goes on where it was.
With TORCHFOO_WORLD_SIZE=2 it runs on two ranks, even on a CPU.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import IterableDataset

import torchfoo as tfoo

CONTEXT, WIDTH = 32, 32
PADDING = 0  # no text has this byte


class PackedText(IterableDataset):
    """Texts, end to end, in rows of bytes. The last row is padded."""

    def __init__(self, texts, shuffle):
        self.texts, self.shuffle, self.epoch = texts, shuffle, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        texts = list(self.texts)
        if self.shuffle:
            random.Random(self.epoch).shuffle(texts)
        data = "\n".join(texts).encode()
        for start in range(0, len(data) - 1, CONTEXT):
            row = data[start : start + CONTEXT + 1].ljust(CONTEXT + 1, bytes([PADDING]))
            yield torch.tensor(list(row))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def count_tokens(rows):
    return (rows[:, 1:] != PADDING).sum()


def mean_loss(model, rows):
    rows = rows.to(tfoo.current_device())
    logits = model(rows[:, :-1]).flatten(0, 1)
    return nn.functional.cross_entropy(logits, rows[:, 1:].flatten(), ignore_index=PADDING)


@torch.no_grad()
def evaluate(model, texts):
    """Each batch's loss is a mean over its tokens, so they are weighed by their counts."""
    model.eval()
    loader = tfoo.make_loader(PackedText(texts, shuffle=False), 64, count=count_tokens, seed=0)
    total = tokens = 0
    for rows in loader:
        if loader.loss_weight:  # or else it is a repeat
            total += mean_loss(model, rows).item() * count_tokens(rows).item()
            tokens += count_tokens(rows).item()
    model.train()
    return tfoo.all_reduce(total, "sum") / tfoo.all_reduce(tokens, "sum")


@tfoo.parallelize()
def train(model, texts, held_out, steps, path):
    model = tfoo.make_ddp(model)
    log = tfoo.rank_zero_only(print)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    stream = PackedText(texts, shuffle=True)
    loader = tfoo.make_loader(stream, 64, micro_batch_size=8, count=count_tokens)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    tfoo.load_checkpoint(path, state)
    while schedule.last_epoch < steps:  # which counts the steps
        for step in loader:
            loss = 0
            for rows in step.micro_batches(model):
                part = mean_loss(model, rows) * loader.loss_weight
                part.backward()
                loss += part.detach()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            log(f"step {schedule.last_epoch:3}  loss {tfoo.all_reduce(loss):.6f}", flush=True)
            if schedule.last_epoch % 10 == 0:
                log(f"held out  loss {evaluate(model, held_out):.6f}")
                tfoo.save_checkpoint(path, state)
            if schedule.last_epoch == steps:
                break


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoint", default="language_model.pt")
arguments = parser.parse_args()

torch.manual_seed(0)
texts = [topics[name] for name in sorted(topics)]
# In float32 the losses would differ by rounding, which training amplifies.
train(GPT().double(), texts[2:], texts[:2], arguments.steps, arguments.checkpoint)
