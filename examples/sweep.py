"""Sweep learning rates. Each call gets fresh ranks, forked from a process that stays warm."""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchfoo as tfoo


@tfoo.parallelize(world_size=torch.cuda.device_count() or 2, start_method="forkserver")
def final_loss(images, labels, lr):
    torch.manual_seed(0)
    model = tfoo.make_ddp(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    share = slice(tfoo.get_rank(), None, tfoo.get_world_size())
    images, labels = (tensor[share].to(tfoo.current_device()) for tensor in (images, labels))
    for _ in range(50):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return tfoo.all_reduce(loss.item())


pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)

losses = {}
for lr in (0.01, 0.1, 1, 3, 10, 100):
    start = time.perf_counter()
    losses[lr] = final_loss(images, labels, lr)
    print(f"lr {lr:<5} loss {losses[lr]:7.3f}  in {time.perf_counter() - start:.2f} s")
print("best learning rate:", min(losses, key=losses.get))
