"""A model that the ranks shard is gathered into the caller's."""

import copy
import types

import pytest
import torch
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
on_two = tfoo.parallelize(2)


def new_trainer():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3)).double()
    model[3].weight = model[2].weight
    model.register_buffer("steps", torch.zeros(()))
    return types.SimpleNamespace(model=model, data=torch.randn(4, 3).double(), history=[])


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    if tfoo.get_world_size() > 1:
        fully_shard(model[0])
        fully_shard(model)
    return model


def train(self):
    model = sharded(self.model)
    self.optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    data = tfoo.shard(self.data).to(model.steps.device)
    for step in range(3):
        self.optimizer.zero_grad()
        model(data).square().mean().backward()
        self.optimizer.step()
        model.steps += 1
        self.history.append(step)
        with torch.no_grad():
            model(data)  # which leaves the outermost module's parameters whole
        yield step


def fit(self):
    list(train(self))
    return self.model


def assert_alike(found, expected):
    assert found.history == expected.history
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    torch.testing.assert_close(
        found.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"]
    )
    torch.testing.assert_close(found.model[0].bias.grad, expected.model[0].bias.grad)
    torch.testing.assert_close(found.model(found.data), expected.model(found.data))


def test_it_is_gathered_into_the_callers_plain_model(start_method, recwarn):
    plain = copy.deepcopy(trainer := new_trainer())
    weight, names = trainer.model[2].weight, set(vars(trainer.model))
    for _ in range(2):
        assert on_two(fit)(trainer) is trainer.model
        fit(plain)
        assert_alike(trainer, plain)
    assert (type(trainer.model), set(vars(trainer.model))) == (nn.Sequential, names)
    assert trainer.model[2].weight is trainer.model[3].weight is weight
    assert any(each is weight for each in trainer.optimizer.param_groups[0]["params"])
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_a_model_that_is_made_in_the_call_comes_back_plain():
    def build(self):
        torch.manual_seed(0)
        self.model = sharded(new_trainer().model)

    with tfoo.Ranks(2) as ranks:
        ranks.run(build, self := types.SimpleNamespace())
    build(plain := types.SimpleNamespace())
    assert type(self.model) is nn.Sequential
    torch.testing.assert_close(self.model.state_dict(), plain.model.state_dict())
    assert self.model[2].weight is self.model[3].weight


def test_a_paused_generator_gathers_it_and_takes_the_callers_changes():
    plain = copy.deepcopy(trainer := new_trainer())
    for _ in zip(on_two(train)(trainer), train(plain), strict=True):
        torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
        for each in (trainer, plain):
            each.model[0].weight.data *= 0.5
    assert_alike(trainer, plain)


@pytest.mark.parametrize("failing", [0, 1])
def test_after_a_failure_a_note_says_that_it_cannot_come_back(failing):
    def fail(self):
        fit(self)
        tfoo.barrier()
        if tfoo.get_rank() == failing:
            raise ZeroDivisionError

    before = copy.deepcopy(trainer := new_trainer())
    with pytest.raises(ZeroDivisionError) as caught:
        on_two(fail)(trainer)
    assert any("A sharded model can't come back" in note for note in caught.value.__notes__)
    assert trainer.history == [0, 1, 2]
    torch.testing.assert_close(
        dict(trainer.model.named_parameters()), dict(before.model.named_parameters())
    )


def test_a_model_on_the_meta_device_stays_there(recwarn):
    def build(self):
        sharded(self.model).to_empty(device=tfoo.current_device())
        self.history.append(1)

    with torch.device("meta"):
        trainer = new_trainer()
    on_two(build)(trainer)
    assert trainer.history == [1]
    assert all(each.is_meta for each in trainer.model.parameters())
    assert not [each for each in recwarn if each.category is RuntimeWarning]
