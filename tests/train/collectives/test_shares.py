"""`shard` and `all_concat`."""

import copy

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

import torchfoo as tfoo


@pytest.mark.parametrize("ranks", [1, 3])
def test_shares_join_up_to_the_whole(ranks):
    @tfoo.parallelize(ranks)
    def check():
        for size in (0, 1, 2, 3, 101):
            numbers = torch.arange(size * 2).view(size, 2)
            words = [str(n) for n in range(size)]
            sizes = tfoo.all_gather(len(tfoo.shard(words)))
            assert (sum(sizes), max(sizes) - min(sizes) <= 1) == (size, True)
            for whole in (words, tuple(words)):
                assert tfoo.all_concat(tfoo.shard(whole)) == whole
            for whole in (numbers, numbers > 4, numbers.bfloat16(), (numbers * 1j).conj()[:, 0]):
                torch.testing.assert_close(tfoo.all_concat(tfoo.shard(whole)), whole)
            for whole in (numbers.numpy(), numpy.array(words), numpy.array(words, object)):
                joined = tfoo.all_concat(tfoo.shard(whole))
                numpy.testing.assert_array_equal(joined, whole, strict=True)

    check()


@tfoo.parallelize(3)
def test_large_shares_of_any_sizes():
    for lengths in ([50_000] * 3, [0, 3_000_000, 7]):
        whole = torch.arange(sum(lengths))
        assert torch.equal(tfoo.all_concat(whole.split(lengths)[tfoo.get_rank()]), whole)


@pytest.mark.usefixtures("start_method")
@tfoo.parallelize(3)
def test_evaluation_equals_that_of_one_process():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    tfoo.make_ddp(model)
    for size in (2, 13, 101):
        inputs, labels = torch.randn(size, 4).to(tfoo.current_device()), torch.randint(3, (size,))
        batches = list(DataLoader(tfoo.shard(TensorDataset(inputs, labels)), batch_size=4))
        with torch.no_grad():
            scores = torch.cat([model(x) for x, _ in batches]) if batches else []
        own = {"scores": scores, "truth": {"labels": [y.item() for _, ys in batches for y in ys]}}
        joined = tfoo.all_concat(dict(reversed(own.items())) if tfoo.get_rank() else own)
        torch.testing.assert_close(joined["scores"], model(inputs))
        assert joined["truth"] == {"labels": labels.tolist()}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, pairs):
        return {"left": self.left(pairs[:, 0]), "right": self.right(pairs[:, 1])}


def contrastive(left, right):
    matches = torch.arange(len(left), device=left.device)
    return nn.functional.cross_entropy(left.mul_(2) @ right.T, matches)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_contrastive_loss_gives_ddp_the_gradients_of_one_process(ranks):
    @tfoo.parallelize(ranks)
    def check():
        torch.manual_seed(0)
        device = tfoo.current_device()
        for size in (2, 7):
            pairs, alone = torch.randn(size, 2, 4).to(device), Towers().to(device)
            ddp = tfoo.make_ddp(copy.deepcopy(alone))
            contrastive(**alone(pairs)).backward()
            contrastive(**tfoo.all_concat(ddp(tfoo.shard(pairs)))).backward()
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ddp, alone)))

    check()


@tfoo.parallelize(2)
def test_a_rank_with_nothing_to_differentiate_still_joins_the_backward_pass():
    share = torch.ones(2, 3, requires_grad=True)
    (tfoo.all_concat([] if tfoo.get_rank() else share) * (1 + tfoo.get_rank())).sum().backward()
    assert tfoo.get_rank() or share.grad.unique().tolist() == [1 + 2]
    with torch.no_grad():
        assert not tfoo.all_concat(share).requires_grad


@tfoo.parallelize(2)
def test_values_that_do_not_fit_are_one_error_on_every_rank():
    ones = torch.ones(2, 3)
    for other, kind, words in [
        (torch.ones(2, 4), ValueError, r"shape of value\['x'\]: rank 0 has \(3,\), and rank 1"),
        (ones.double(), ValueError, "dtype.*float32.*float64"),
        (ones.numpy(), ValueError, "type.*tensor.*array"),
        ({"y": ones}, ValueError, "differ in their keys"),
        (ones.sum(), TypeError, "on rank 1.*no first dimension"),
        (ones.to_sparse(), TypeError, "sparse"),
        (None, TypeError, "NoneType"),
    ]:
        with pytest.raises(kind, match=words):
            tfoo.all_concat({"x": other if tfoo.get_rank() else ones})


@pytest.mark.parametrize("data", [{"x": [1]}, {1}, iter([1]), torch.tensor(1), ChainDataset([])])
def test_shard_refuses_what_has_no_positions(data):
    with pytest.raises(TypeError, match="shard takes a sequence"):
        tfoo.shard(data)
