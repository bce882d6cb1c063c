"""Whatever a save accepts, a load gives back, with the same values and on the same devices."""

import random
import time
import zipfile

import pytest
import torch
from support import ROOT
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import IterableDataset

import torchfoo as tfoo
from torchfoo._train.checkpoints import saving, writer

DTYPES = (
    *(torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.float8_e4m3fn),
    *(torch.int64, torch.uint16, torch.uint8, torch.bool),
)


class Tagged(torch.Tensor):
    pass


def new_tensor(rng, earlier):
    rows = rng.choice([0, 2, 4, 3000])
    numbers = torch.arange(rows * 8).view(rows, 8) % 7
    fresh = numbers.to(rng.choice(DTYPES))
    dense = [
        each for each in earlier if type(each) is torch.Tensor and each.layout == torch.strided
    ]
    old = rng.choice([fresh, *(each for each in dense if each.ndim == 2)])
    is_viewable = old.stride(1) == 1 and not old.is_conj()
    makers = [
        lambda: fresh,
        lambda: old.t(),
        lambda: old[1::2, 1:],
        lambda: old[:1].expand(3, *old[:1].shape),
        lambda: old.view(torch.uint8) if is_viewable else old,
        lambda: old.conj(),
        lambda: numbers.float().to_sparse(),
        lambda: numbers.float().to_sparse_csr(),
        lambda: nn.Parameter(numbers.float()),
        lambda: numbers.float().as_subclass(Tagged),
        lambda: TwoTensor(numbers.float(), -numbers.float()),
        lambda: nn.Parameter(TwoTensor(numbers.float(), numbers.float())),
    ]
    return rng.choice(makers)()


def described(tensor):
    parts = (tensor.a, tensor.b) if type(tensor) is TwoTensor else (tensor.to_dense(),)
    values = [part.detach().to(torch.complex128).tolist() for part in parts]
    return type(tensor), tensor.dtype, tensor.layout, tensor.requires_grad, values


@pytest.mark.filterwarnings("ignore:Sparse")
def test_random_tensors_come_back_as_torch_gives_them():
    with torch.serialization.safe_globals([Tagged, TwoTensor]):
        for seed in range(25):
            rng, tensors = random.Random(seed), []
            for _ in range(6):
                tensors.append(new_tensor(rng, tensors))
            tfoo.save_checkpoint("ours.pt", {"all": tensors}, wait=seed % 2 == 0)
            loads = tfoo.load_checkpoint("ours.pt")["all"], torch.load("ours.pt")["all"]
            for tensor, *loaded in zip(tensors, *loads, strict=True):
                torch.save(tensor, "torch.pt")
                expected = described(torch.load("torch.pt"))
                assert [described(each) == expected for each in loaded] == [True, True], seed


@tfoo.parallelize(3)
def test_ranks_that_write_their_own_rows_give_a_file_with_right_checksums():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(900, 1001), nn.Linear(1001, 2), nn.Linear(2, 1).bfloat16())
    expected = {name: each.clone() for name, each in plain.state_dict().items()}
    tfoo.save_checkpoint("c.pt", {"model": tfoo.make_fsdp(plain), "step": 1}, per_rank={})
    assert zipfile.ZipFile("c.pt").testzip() is None
    torch.testing.assert_close(torch.load("c.pt")["model"], expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.gpu(2)
@pytest.mark.parametrize("is_on_one_host", [True, False])
def test_a_sharded_save_to_a_slow_disk_does_not_time_out(is_on_one_host):
    @tfoo.parallelize(2, timeout=4)
    def save():
        def slow(output, start, data):
            time.sleep(0.25 if tfoo.get_rank() == 0 else 0)
            return write(output, start, data)

        write, writer.Output.write = writer.Output.write, slow
        saving.FileLocation.can_be_opened = lambda offer: is_on_one_host
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(30)))
        tfoo.save_checkpoint("last.pt", {"model": tfoo.make_fsdp(model)})

    save()
    assert len(torch.load("last.pt")["model"]) == 30
    assert zipfile.ZipFile("last.pt").testzip() is None


class Average:
    def __init__(self, tensor):
        self.shadows = [tensor.detach().clone()]

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows = [each.clone() for each in state["shadows"]]


def test_a_load_leaves_tensors_where_they_were():
    device = tfoo.current_device()
    model, lr = nn.Linear(4, 1).to(device), torch.tensor(0.5, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, capturable=device.type == "cuda")
    state = {"optimizer": optimizer, "average": Average(model.weight)}
    tfoo.save_checkpoint("last.pt", state)
    lr.zero_()
    tfoo.load_checkpoint("last.pt", state)
    assert (optimizer.param_groups[0]["lr"] is lr, lr.item()) == (True, 0.5)
    assert state["average"].shadows[0].device == model.weight.device


class Counting(IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 12:
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.cpu
def test_a_streams_state_from_0_4_goes_on_with_the_same_items_and_random_numbers():
    """`data/stream.pt` is never regenerated. Version 0.4 wrote it after the first batch."""
    loader = tfoo.make_loader(Counting(), 4)
    saved = tfoo.load_checkpoint(ROOT / "tests/data/stream.pt", {"loader": loader})
    rest = [(batch.tolist(), torch.rand(()).item()) for batch in loader]
    assert [items for items, _ in rest] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert rest == saved["rest"]
