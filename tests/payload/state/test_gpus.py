"""A tensor keeps the caller's device, wherever the ranks have moved their copies."""

import copy
import gc
import os
import types
import weakref

import pytest
import torch
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.gpu


def step(self):
    device = tfoo.current_device()
    ddp = tfoo.make_ddp(self.model)
    self.data = self.data.to(device)
    self.optimizer.zero_grad()
    ddp(self.data).square().mean().backward()
    self.optimizer.step()
    self.new, self.device = torch.ones(1, device=device), device


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_the_callers_tensors_stay_where_they_are(two_gpus, home):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).to(home).double()
    self = types.SimpleNamespace(model=model, data=torch.randn(4, 2, device=home).double())
    self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    plain = copy.deepcopy(self)
    tensors = [*model.parameters(), *model.buffers(), self.data]
    places = [each.data_ptr() for each in tensors]
    for _ in range(2):
        tfoo.launch(step, (self,), **two_gpus)
        step(plain)
    now = [*model.parameters(), *model.buffers(), self.data]
    assert all(a is b for a, b in zip(now, tensors, strict=True))
    assert [each.data_ptr() for each in now] == places
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), check_device=False)
    momentum = self.optimizer.state[model[0].weight]["momentum_buffer"]
    assert model[0].weight.grad.device.type == momentum.device.type == home
    assert self.new.device == self.device == torch.device("cpu")
    own = tfoo.launch(lambda self: self.device.index, (self,), **two_gpus)
    assert list(own) == two_gpus["devices"]


def test_moving_alone_changes_nothing(two_gpus):
    model = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(2))

    @tfoo.on_caller
    def meanwhile():
        model[0].weight.data.fill_(1), model[1].running_mean.fill_(2)

    tfoo.launch(lambda model: (model.cuda(), meanwhile()), (model,), **two_gpus)
    assert (model[0].weight.mean(), model[1].running_mean.mean()) == (1, 2)


def test_sharding_frees_the_whole_parameters(two_gpus):
    def shard(model):
        from torch.distributed.fsdp import fully_shard

        weight = weakref.ref(model.weight)
        fully_shard(model)
        gc.collect()
        return weight() is None

    assert list(tfoo.launch(shard, (nn.Linear(8, 8),), **two_gpus)) == [True, True]


def test_a_modules_data_is_the_callers_on_the_device_that_the_import_chose(
    two_gpus, module, monkeypatch
):
    source = """
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        CODES = torch.randn(3).to(DEVICE)
    """
    module("placed", source)
    with pytest.MonkeyPatch.context() as patch:  # as on a login node
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        import placed
    look = lambda: (placed.DEVICE, placed.CODES.is_cuda, placed.CODES.tolist())  # noqa: E731
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
        map(str, range(torch.cuda.device_count()))
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so the control process finds none either
    found = tfoo.launch(look, **two_gpus, env={"CUDA_VISIBLE_DEVICES": visible})
    assert found[1] == ("cuda", True, placed.CODES.tolist())
