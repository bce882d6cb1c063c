import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description="Fit a small network to a synthetic function.")
parser.add_argument("epochs", type=int)
parser.add_argument("save_every", type=int, help="epochs between two saves")
parser.add_argument("--batch-size", type=int, default=64, help="for all devices together")
parser.add_argument("--snapshot", default="model.pt", help="where to save")
args = parser.parse_args()


def train(data, args):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 1))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(data, args.batch_size, shuffle=True)
    for epoch in range(args.epochs):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss:.4f}")
        if (epoch + 1) % args.save_every == 0:
            torch.save({"model": model.state_dict()}, args.snapshot)


inputs = torch.randn(2048, 20, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs[:, :1].sin())
train(data, args)
