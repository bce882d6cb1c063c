"""Train a digit classifier with DDP: on every GPU, or on two CPU ranks where there is none."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import torchfoo as tfoo


@tfoo.rank_zero_only
def log(message):
    print(message)


@tfoo.rank_zero_only
def save(model, path):
    torch.save(model.state_dict(), path)


@tfoo.parallelize(world_size=torch.cuda.device_count() or 2)
def train(model, data, epochs):
    model = tfoo.make_ddp(model)  # in place of model.to(device)
    device = tfoo.current_device()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = tfoo.make_loader(data, batch_size=128, shuffle=True)  # 128 in all, on any ranks
    log(f"training on {tfoo.get_world_size()} ranks ({device.type})")
    for epoch in range(1, epochs + 1):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss = loss * loader.loss_weight  # the ranks' shares may differ in size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 5 == 0:
            log(f"epoch {epoch:2}  loss {tfoo.all_reduce(loss):.3f}")
            save(model, "digits.pt")


torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
parts = torch.randperm(len(images)).tensor_split([360])
held_out, used = (TensorDataset(images[part], labels[part]) for part in parts)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
train(model, used, epochs=30)

images, labels = held_out.tensors
guesses = model.cpu().eval()(images).argmax(1)  # the call has trained this very model
score = (guesses == labels).float().mean()
print(f"held-out accuracy: {score:.1%}")
