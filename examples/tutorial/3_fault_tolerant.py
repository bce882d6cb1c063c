import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import torchfoo as tfoo

parser = argparse.ArgumentParser(description="Fit a small network to a synthetic function.")
parser.add_argument("epochs", type=int)
parser.add_argument("save_every", type=int, help="epochs between two saves")
parser.add_argument("--batch-size", type=int, default=64, help="for all devices together")
parser.add_argument("--check", action="store_true", help="first compare one rank with two")
parser.add_argument("--snapshot", default="snapshot.pt", help="where to save")
args = parser.parse_args()


@tfoo.parallelize(max_restarts=3)
def train(data, args):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 1))
    device, ranks = tfoo.current_device(), tfoo.get_world_size()
    model = tfoo.make_ddp(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = tfoo.make_loader(data, args.batch_size, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    tfoo.load_checkpoint(args.snapshot, state)
    for epoch in range(loader.epoch, args.epochs):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss = loss * loader.loss_weight
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        tfoo.rank_zero_only(print)(f"epoch {epoch} on {ranks} ranks: {tfoo.all_reduce(loss):.4f}")
        if (epoch + 1) % args.save_every == 0:
            tfoo.save_checkpoint(args.snapshot, state)


inputs = torch.randn(2048, 20, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs[:, :1].sin())
if args.check:
    tfoo.assert_same_training(train, (data, args))
train(data, args)
