"""`assert_same_training` passes right ports, and gives wrong ones the advice that fits."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import TensorDataset

import torchfoo as tfoo

GENERATOR = torch.Generator().manual_seed(0)
DATA = TensorDataset(
    torch.randn(40, 6, 8, generator=GENERATOR), torch.randint(4, (40, 6), generator=GENERATOR)
)
ADVICE = {
    "sum": 'reduction="sum"',
    "micro": "micro_batch_size",
    "count": "a count",
    "ddp": "make_ddp",
}


def mean_loss(output, labels, loader):
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten()) * loader.loss_weight


def summed_loss(output, labels, loader):
    return mean_loss(output, labels, loader) * labels.numel()


def with_class_weights(output, labels, loader):
    weights = torch.tensor([1.0, 1, 1, 9], device=output.device)
    loss = functional.cross_entropy(output.flatten(0, 1), labels.flatten(), weights)
    return loss * loader.loss_weight


def token_mean(output, labels, loader):
    return mean_loss(output, labels.masked_fill(labels > 1, -100), loader)


def normalized_in_the_batch(output, labels, loader):
    advantages = labels.float() - labels.float().mean(0)
    return (output[..., 0] * advantages).mean() * loader.loss_weight


def contrastive(output, labels, loader, gather=lambda codes: codes):
    codes = gather(output)
    scores = codes[:, 0] @ codes[:, 1].T
    return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def contrastive_with_gather(output, labels, loader):
    return contrastive(output, labels, loader, loader.gather)


def train(
    loss_of=mean_loss, layer=nn.Tanh, wrap=tfoo.make_ddp, autocast=False, clips=(), **options
):
    model = wrap(nn.Sequential(nn.Linear(8, 16), layer(), nn.Linear(16, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loader = tfoo.make_loader(DATA, 8, shuffle=True, **options)
    device = tfoo.current_device()
    for step in loader:
        optimizer.zero_grad()
        for x, y in step.micro_batches(model) if "micro_batch_size" in options else [step]:
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(model(x.to(device)).float(), y.to(device), loader)
            loss.backward()
        for limit in clips:
            clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        tfoo.save_checkpoint("last.pt", {"model": model})


def batch_norm():
    return nn.BatchNorm1d(6)


def count_tokens(batch):
    return (batch[1] <= 1).sum()


def test_right_ports_pass():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def half(model):
        return tfoo.make_fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    for options in (
        {},
        {"autocast": True},
        {"clips": [0.01]},
        {"wrap": tfoo.make_fsdp, "clips": [0.01]},
        {"wrap": tfoo.make_fsdp, "autocast": True},
        {"wrap": half},
        {"loss_of": summed_loss, "reduction": "sum"},
        {"loss_of": token_mean, "count": count_tokens},
        {"loss_of": contrastive_with_gather},
        {"layer": lambda: nn.Sequential(nn.Dropout(), batch_norm()), "micro_batch_size": 2},
    ):
        tfoo.assert_same_training(train, kwargs=options)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("options", "fixes"),
    [
        ({"loss_of": summed_loss}, ["sum"]),
        ({"loss_of": summed_loss, "clips": [0.1, 0.01]}, ["sum"]),
        ({"loss_of": summed_loss, "autocast": True, "wrap": tfoo.make_fsdp}, ["sum"]),
        ({"loss_of": with_class_weights}, ["count"]),
        ({"loss_of": token_mean, "autocast": True}, ["count"]),
        ({"loss_of": token_mean, "layer": nn.Dropout, "micro_batch_size": 2, "seed": 0}, []),
        ({"loss_of": normalized_in_the_batch}, ["count"]),
        ({"loss_of": contrastive}, ["count"]),
        ({"layer": nn.Dropout}, ["micro"]),
        ({"layer": batch_norm}, ["micro"]),
        ({"wrap": lambda model: model.to(tfoo.current_device())}, ["ddp"]),
    ],
    ids=lambda each: (
        ",".join(getattr(v, "__name__", k) for k, v in each.items()) if type(each) is dict else ""
    ),
)
def test_a_wrong_port_gets_the_advice_that_fits(options, fixes):
    if not fixes:  # micro-batches are the same at any world size, even with the wrong weights
        return tfoo.assert_same_training(train, kwargs=options)
    pattern = r"on 2 ranks.*step \d differ.*by [\d.]+ of their norm.*worst is \d\.(weight|bias)"
    with pytest.raises(AssertionError, match=pattern) as caught:
        tfoo.assert_same_training(train, kwargs=options)
    assert [name for name, words in ADVICE.items() if words in str(caught.value)] == fixes
    assert ("loader.gather" in str(caught.value)) == (fixes == ["count"])


def test_ranks_that_explore_with_the_same_noise():
    def reinforce():
        policy = tfoo.make_ddp(nn.Linear(8, 1))
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
        states = tfoo.shard(DATA.tensors[0][:, 0]).to(tfoo.current_device())
        while True:
            choice = torch.distributions.Normal(policy(states), 1)
            actions = choice.sample()
            optimizer.zero_grad()
            (choice.log_prob(actions) * actions.square()).mean().backward()
            optimizer.step()

    with pytest.raises(AssertionError, match=r"same noise.*generator of its own"):
        tfoo.assert_same_training(reinforce)


def test_it_changes_nothing_and_takes_decorated_generators_with_closures():
    @tfoo.parallelize(4)
    def fit(model, history):
        optimizer = torch.optim.LBFGS(tfoo.make_ddp(model).parameters(), max_iter=2)
        x = tfoo.shard(DATA.tensors[0][:12]).double().to(tfoo.current_device())

        def closure():
            optimizer.zero_grad()
            (loss := model(x).tanh().square().mean()).backward()
            return loss

        while True:
            history.append(optimizer.step(closure))
            yield

    torch.manual_seed(0)
    model, history = nn.Linear(8, 1).double().share_memory(), []
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tfoo.assert_same_training(fit, [model, history], world_size="3", steps=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (history, model.weight.grad) == ([], None)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_rtol_decides():
    tfoo.assert_same_training(train, kwargs={"loss_of": with_class_weights}, rtol=0.9)


def test_another_number_of_steps_or_none_fails():
    def fit():
        optimizer = torch.optim.SGD(tfoo.make_ddp(nn.Linear(1, 1)).parameters())
        for _ in tfoo.shard(range(2)):
            optimizer.step()

    with pytest.raises(AssertionError, match="makes 1 optimizer steps, and on one rank 2"):
        tfoo.assert_same_training(fit)
    with pytest.raises(AssertionError, match="no optimizer step"):
        tfoo.assert_same_training(int)


@pytest.mark.parametrize("options", [{"steps": 0}, {"rtol": -1}, {"world_size": 1}])
def test_bad_input(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tfoo.assert_same_training(train, **options)
