"""Search for a learning rate with Optuna, and prune bad trials. Needs `pip install optuna`.

The trial stays in the caller: `train` yields each loss, and leaving the loop ends its ranks.
"""

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchfoo as tfoo


@tfoo.parallelize(world_size=torch.cuda.device_count() or 2, start_method="forkserver")
def train(images, labels, lr):
    torch.manual_seed(0)
    model = tfoo.make_ddp(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    images, labels = (tfoo.shard(tensor).to(tfoo.current_device()) for tensor in (images, labels))
    for _ in range(50):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield tfoo.all_reduce(loss.item())


def objective(trial):
    lr = trial.suggest_float("lr", 0.01, 100, log=True)
    for step, loss in enumerate(train(images, labels, lr)):
        trial.report(loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)

optuna.logging.set_verbosity(optuna.logging.WARNING)
pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=10)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=10)
for trial in study.trials:
    ending = f"{trial.state.name.lower()} at step {trial.last_step}"
    print(f"lr {trial.params['lr']:<7.3g} loss {trial.value:7.3f}  {ending}")
print(f"best learning rate: {study.best_params['lr']:.3g}")
