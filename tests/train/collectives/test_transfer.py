"""What `broadcast`, `all_gather` and `all_reduce` carry, and at what cost in memory."""

import collections
import ctypes
import fractions
import re
import sys
import warnings
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchfoo as tfoo
from torchfoo._train.collectives import transfer


def varied(rank):
    base = torch.arange(3_000_000 * rank + 5)  # from a few bytes to several chunks
    frozen = numpy.frombuffer(bytes([rank] * 9), "u1")
    tensors = [base, base[2:4], torch.empty(0), torch.ones(2).to(torch.float8_e5m2)]
    return tensors, [frozen, numpy.eye(3, order="F") * rank, numpy.ones(0)], b"x" * 10**7 * rank


@tfoo.parallelize(3)
def test_objects_of_any_size_arrive_whole_with_their_ties():
    own = varied(tfoo.get_rank())
    gathered = tfoo.all_gather(own)
    for rank, (tensors, *rest) in [*enumerate(gathered), (2, tfoo.broadcast(own, src=2))]:
        expected, *expected_rest = varied(rank)
        assert [(t.dtype, t.shape) for t in tensors] == [(t.dtype, t.shape) for t in expected]
        assert all(map(torch.equal, tensors[:3], expected))
        assert tensors[1].data_ptr() == tensors[0][2:].data_ptr()
        numpy.testing.assert_equal(rest, expected_rest)
    assert gathered[tfoo.get_rank()][0][0].data_ptr() != own[0][0].data_ptr()
    assert tfoo.broadcast(torch.eye(2).to_sparse()).to_dense().tolist() == [[1, 0], [0, 1]]


@tfoo.parallelize(2)
def test_bytes_travel_over_a_group_that_torch_does_not_know():
    group = dist.ProcessGroupGloo(dist.FileStore("store", 2), tfoo.get_rank(), 2)
    for data in (b"", b"abc" * 4_000_000):
        for over in (group, None):
            assert transfer.broadcast_bytes(data if tfoo.get_rank() else b"", 1, over) == data


M_MMAP_THRESHOLD = -3


def added_bytes(func, *args):
    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    func(*args)
    return status("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@tfoo.parallelize(2)
def test_large_values_take_little_more_memory_than_the_result():
    # Or the peak would also count freed chunks that malloc keeps, which varies from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    big = torch.ones(25_000_000)
    tfoo.save_checkpoint("big.pt", {"big": big}, per_rank={})
    assert added_bytes(tfoo.load_checkpoint, "big.pt") < 1.3 * big.nbytes
    assert added_bytes(tfoo.broadcast, {"big": big}) < 1.3 * big.nbytes
    assert added_bytes(tfoo.all_gather, big.numpy()) < 1.5 * 2 * big.nbytes
    assert added_bytes(tfoo.all_concat, big) < 1.3 * 2 * big.nbytes


@tfoo.parallelize(2)
def test_a_gradient_that_stops_at_a_copy_is_named():
    model = nn.Linear(2, 2)
    output = model(torch.ones(2))
    for copied in tfoo.all_gather({"z": output})[0]["z"], tfoo.all_gather(model.bias)[0]:
        with pytest.warns(RuntimeWarning, match=r"all_concat.*\.detach\(\)"):
            copied.sum().backward()
    if (copied := tfoo.broadcast(output)) is not output:
        with pytest.warns(RuntimeWarning, match="all_concat"):
            copied.sum().backward()


@tfoo.parallelize(2)
def test_correct_uses_of_copies_hear_nothing():
    warnings.simplefilter("error")
    model, x = nn.Linear(2, 2), torch.ones(2)
    loss = model(x).sum()
    losses = tfoo.all_gather(loss)
    torch.save(losses, f"{tfoo.get_rank()}.pt")
    with torch.no_grad():
        constant = tfoo.all_gather(model.bias)[0]
    (loss + constant.sum() + sum(tfoo.all_gather(loss.detach()))).backward()
    for trained in tfoo.broadcast(model), tfoo.all_gather(model)[0]:
        trained(x).sum().backward()
    tfoo.broadcast(torch.ones(1, requires_grad=True)).backward()


Totals = collections.namedtuple("Totals", "seen right")


@pytest.mark.parametrize("ranks", [1, 2])
def test_all_reduce_takes_arrays_and_containers(ranks):
    @tfoo.parallelize(ranks)
    def check():
        own = {"t": torch.tensor([1, 2]), "a": numpy.array([3], ">i4"), "n": [Totals(2**70, 0.5)]}
        total = tfoo.all_reduce(dict(reversed(own.items())) if tfoo.get_rank() else own, "sum")
        assert (total["t"].tolist(), total["a"].tolist()) == ([ranks, 2 * ranks], [3 * ranks])
        assert (total["n"][0].seen, total["n"][0].right) == (ranks * 2**70, ranks / 2)
        assert own["a"].tolist() == [3]
        mean = tfoo.all_reduce(numpy.array([2**40 + tfoo.get_rank()]))
        assert (mean.dtype, mean[0]) == (float, 2**40 + (ranks - 1) / 2)
        for number in (10**1000, fractions.Fraction(1, 3), numpy.float32(0.5), numpy.True_):
            assert tfoo.all_reduce(number, "sum") == number * ranks

    check()


@tfoo.parallelize(2)
def test_all_reduce_names_what_differs_between_ranks():
    rank = tfoo.get_rank()
    with pytest.raises(ValueError, match="differ in their keys"):
        tfoo.all_reduce({rank: 1})
    with pytest.raises(ValueError, match=r"value\[0\]: rank 0 has 0, and rank 1 has torch.float32"):
        tfoo.all_reduce([torch.ones(2) if rank else 0])
