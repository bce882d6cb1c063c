"""Ranks whose collectives, or whose values for `all_reduce`, don't fit together."""

import random
import re
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from support import ones, run, torchrun, write

import torchfoo as tfoo

OPERATIONS = {
    "all_reduce": lambda: dist.all_reduce(ones(8)),
    "barrier": lambda: dist.barrier(),
    "broadcast": lambda: dist.broadcast(ones(80), 0),
    "all_gather": lambda: dist.all_gather([ones(8), ones(8)], ones(8)),
    "tfoo.all_gather": lambda: tfoo.all_gather(1),
    "tfoo.all_reduce": lambda: tfoo.all_reduce(1),
}


@pytest.mark.parametrize(
    "names",
    [
        ("all_reduce", "barrier"),
        ("all_gather", "broadcast"),
        ("all_reduce", "tfoo.all_gather"),
        ("tfoo.all_reduce", "tfoo.all_gather"),
    ],
    ids=" and ".join,
)
@pytest.mark.parametrize("is_first", [True, False])
def test_unlike_operations_are_named_with_their_lines(names, is_first):
    def work():
        if not is_first:
            tfoo.barrier()
        OPERATIONS[names[tfoo.get_rank()]]()
        return ones().item()

    with pytest.raises(tfoo.WorkerStuckError, match="don't match") as caught:
        tfoo.parallelize(2, grace_period=0)(work)()
    lines = [line for line in str(caught.value).splitlines() if line.startswith("  rank ")]
    assert len(lines) == 2
    for name, line in zip(names, lines, strict=True):
        assert name.removeprefix("tfoo.") in line
        if not torch.cuda.device_count():  # on a GPU, a rank is blocked at a later line
            assert f"{__file__}, line {OPERATIONS[name].__code__.co_firstlineno}" in line


@pytest.mark.usefixtures("start_method")
def test_unlike_sizes_are_proof_while_a_third_rank_is_away():
    def work():
        tfoo.barrier()
        if tfoo.get_rank() == 2:
            time.sleep(1000)
        value = ones(4 + tfoo.get_rank())
        # nccl may finish a small `reduce` alone, and gloo's `all_reduce` may abort a rank.
        dist.all_reduce(value) if value.is_cuda else dist.reduce(value, 2)
        return value.sum().item()

    with pytest.raises(tfoo.WorkerStuckError, match=r"(?s)reduce of 4 Float.*reduce of 5 Float"):
        tfoo.parallelize(3, grace_period=0)(work)()


def test_uneven_operations_that_wait_for_a_slow_rank_are_healthy():
    def work():
        rank, received = tfoo.get_rank(), ones(6)
        rows = [ones(2) for _ in range(3)] if rank == 0 else None
        for operation in (
            lambda: dist.all_to_all_single(received, ones(3 + 3 * rank), [1, 2, 3], [1 + rank] * 3),
            lambda: dist.gather(ones(2), rows, dst=0),
            lambda: dist.scatter(ones(2), rows, src=0),
            lambda: dist.broadcast(ones(2).int() if rank else ones(2), 2),
        ):
            time.sleep(2.5 * (rank == 2))
            operation()
            ones().item()
        return tfoo.all_concat(ones(1 + rank)).sum().item()

    assert tfoo.parallelize(3)(work)() == 6


@pytest.mark.slow
@pytest.mark.leaves_files
def test_an_extra_batch_under_a_launcher():
    path = write("""
        @tfoo.parallelize(grace_period=1)
        def train():
            model = tfoo.make_ddp(torch.nn.Linear(4, 1))
            for _ in range(4 - tfoo.get_rank()):
                model(torch.ones(4, device=tfoo.current_device())).backward()
            tfoo.all_gather("done")
        train()
    """)
    errors = run(*torchrun("--nproc-per-node=2"), path, check=False).stderr
    assert re.search(r"rank 1 .*tfoo.all_gather.* rank 0 waiting in a backward", errors), errors


DTYPES = ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64"]


def stacked_values(rng, ranks):
    """A row for each rank, with the extremes of its type."""
    dtype, shape = numpy.dtype(rng.choice(DTYPES)), rng.choice([(), (), (3,), (2, 2), (0,)])
    choices = [0, 1]
    if dtype.kind == "f":
        choices += [-2.5, 60000, numpy.nan, numpy.inf, -numpy.inf]
    elif dtype.kind != "b":
        choices += [numpy.iinfo(dtype).min, numpy.iinfo(dtype).max, 100]
    values = rng.choices(choices, k=ranks * int(numpy.prod(shape)))
    return numpy.array(values, dtype).reshape(ranks, *shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, of inf - inf
@pytest.mark.parametrize("size", [1, 3])
def test_all_reduce_gives_what_numpy_gives_for_the_stacked_values(size):
    def check_all():
        rng = random.Random(0)
        for _ in range(250):
            stacked, op = stacked_values(rng, size), rng.choice(["sum", "mean", "min", "max"])
            own, expected = stacked[tfoo.get_rank()], getattr(numpy, op)(stacked, axis=0)
            slack = {"rtol": 1e-3, "atol": 1, "err_msg": f"{op} of {stacked!r}"}
            is_exact = expected.dtype.kind != "f"
            for value in own, numpy.array(own):
                found = tfoo.all_reduce(value, op)
                assert found.dtype == expected.dtype
                assert not is_exact or (found == expected).all()
                numpy.testing.assert_allclose(found * 1.0, expected * 1.0, **slack)
            found = tfoo.all_reduce(torch.from_numpy(numpy.array(own)), op).numpy()
            numpy.testing.assert_allclose(
                found.astype(expected.dtype) * 1.0, expected * 1.0, **slack
            )
            if stacked.ndim == 1 and op in ("min", "max"):
                numpy.testing.assert_equal(tfoo.all_reduce(own.item(), op), expected.item())
        return True

    assert all(tfoo.launch(check_all, world_size=size))


def test_all_reduce_of_unlike_values_is_an_error_on_every_rank():
    def check_all():
        values = [0, torch.tensor(0), torch.tensor(0.5), torch.ones(1), torch.ones(2, 3)]
        values += [torch.ones(3, 2), numpy.ones(1, "float32"), [0], {"a": 0}, torch.ones(1).half()]
        for pair in ((one, other) for one in values for other in values if one is not other):
            with pytest.raises(ValueError, match="the ranks differ in"):
                tfoo.all_reduce(pair[tfoo.get_rank()])
        with pytest.raises(TypeError, match="value is a NoneType"):
            tfoo.all_reduce(None if tfoo.get_rank() else 1.0)
        return tfoo.all_reduce(1, "sum")

    assert tfoo.parallelize(2)(check_all)() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("other", [lambda: 0, lambda: ones(3, 2), lambda: ones(2, 3).half()])
def test_a_gpu_tensors_mismatch_is_an_error_by_the_end_of_the_call(two_gpus, other):
    def work():
        tfoo.all_reduce(other() if tfoo.get_rank() else ones(2, 3))

    with pytest.raises(ValueError, match="the ranks differ in value"):
        tfoo.parallelize(**two_gpus, grace_period=0)(work)()


@pytest.mark.gpu
def test_all_reduce_doesnt_wait_for_a_gpu_tensor(two_gpus):
    def work():
        tfoo.all_reduce(value := ones(), "max").item()  # which connects, and loads the kernels
        torch.cuda._sleep(2 * 10**9)
        result = tfoo.all_reduce(value, "max")
        return torch.cuda.current_stream().query(), result.item()

    assert tfoo.parallelize(**two_gpus)(work)() == (False, 1)


@pytest.mark.gpu(2)
def test_a_message_of_the_same_number_does_not_hide_a_mismatch(two_gpus):
    def work():
        rank = tfoo.get_rank()
        (dist.send, dist.recv)[rank](ones(), 1 - rank)
        torch.cuda.synchronize()
        OPERATIONS[("barrier", "all_gather")[rank]]()
        return ones().item()

    with pytest.raises(tfoo.WorkerStuckError, match="don't match"):
        tfoo.parallelize(**two_gpus, timeout=40, grace_period=0)(work)()
