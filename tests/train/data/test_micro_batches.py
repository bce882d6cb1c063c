"""With `micro_batch_size`, a model with dropout, BatchNorm and noise is the same on any ranks."""

import copy
import itertools
import os
import random

import numpy
import pytest
import torch
from support import ROOT, run, torchrun, write
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import torchfoo as tfoo

SIZES = [size for size in (2, 3, 5) if size <= (torch.cuda.device_count() or 5)] or [2]


class Augmented:
    def __init__(self, length):
        self.rows = torch.randn(length, 2, 3, dtype=torch.float64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.rand(()).item() + numpy.random.rand() + random.random()
        return self.rows[index] + noise / 10


class Stream(IterableDataset):
    def __init__(self, length):
        self.items = Augmented(length)

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.items[index] for index in range(start, len(self.items), step))


def problem(length, kind=Augmented, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(2), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1)
    return nn.Sequential(*layers).double(), kind(length)


class NoisySGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * torch.randn(parameter.shape[-1], dtype=torch.double).sum()


def train(model, data, path=None, crash_at=None, sharded=False, **options):
    if sharded:
        from torch.distributed.fsdp import fully_shard
    wrapped = fully_shard(model) if sharded else tfoo.make_ddp(model)
    optimizer = NoisySGD(model.parameters(), lr=0.1, momentum=0.5)
    loader = tfoo.make_loader(data, **{"seed": 1, **options})
    state, steps = {"model": model, "optimizer": optimizer, "loader": loader}, itertools.count(1)
    if path:
        tfoo.load_checkpoint(path, state)
    for _ in range(loader.epoch, 2):
        for step in loader:
            scale = 1 + torch.rand(()).item()
            for rows in step.micro_batches(wrapped):
                rows = rows.to(tfoo.current_device())
                noise = torch.randn_like(rows) * (numpy.random.rand() + random.random())
                loss = (wrapped(rows + noise) - scale).square().mean()
                (loss * loader.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if path:
                tfoo.save_checkpoint(path, state)
            if next(steps) == crash_at:
                tfoo.barrier()
                os._exit(1)
    whole = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }
    return tfoo.all_gather({name: value.cpu() for name, value in whole.items()})


def alone(model, data, **options):
    return train(copy.deepcopy(model), data, **options)[0]


def assert_same(by_rank, expected):
    for found in by_rank:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def on(size):
    return tfoo.parallelize(size, in_place=False)(train)


@pytest.mark.parametrize("size", SIZES)
def test_any_length_and_sizes(size):
    rng = random.Random(size)
    with tfoo.Ranks(size, in_place=False) as ranks:
        for length in [1, size + 1, *(rng.randint(2, 40) for _ in range(6))]:
            kind, micro = rng.choice([Augmented, Stream]), rng.randint(1, 3)
            options = {
                "batch_size": rng.randint(micro * (size - 1) + 1, 20),
                "micro_batch_size": micro,
                "shuffle": kind is Augmented and rng.random() < 0.5,
                "drop_last": rng.random() < 0.3,
            }
            model, data = problem(length, kind, rng.randrange(99))
            assert_same(ranks.run(train, model, data, **options), alone(model, data, **options))


@pytest.mark.slow
def test_spawned_ranks_train_to_the_same_weights(monkeypatch):
    monkeypatch.setenv("TORCHFOO_START_METHOD", "spawn")
    test_any_length_and_sizes(2)


SMALL = {"batch_size": 7, "micro_batch_size": 2}


@pytest.mark.parametrize(
    ("kind", "workers", "crash_at"),
    [
        (Augmented, {}, 2),
        (Augmented, {"num_workers": 2, "persistent_workers": True}, 4),
        (Augmented, {"sharded": True}, 6),
        (Stream, {}, 6),
        (Stream, {"num_workers": 2, "persistent_workers": True}, 1),
    ],
    ids=str,
)
@pytest.mark.leaves_files  # a killed rank can't remove multiprocessing's folder
def test_a_run_that_is_killed_on_three_ranks_goes_on_with_two(kind, workers, crash_at):
    arguments, options = problem(22, kind), {**SMALL, "shuffle": kind is Augmented}
    with pytest.raises(tfoo.WorkerDiedError):
        on(3)(*arguments, path="last.pt", crash_at=crash_at, **options, **workers)
    resumed = on(2)(*arguments, path="last.pt", seed=99, **options, **workers)
    # Only a stream's batches depend on the number of workers.
    forked = {**workers, "multiprocessing_context": "fork"} if workers and kind is Stream else {}
    assert_same(resumed, alone(*arguments, **options, **forked))


@pytest.mark.slow
@pytest.mark.leaves_files
def test_under_a_launcher():
    path = write(f"""
        sys.path[:0] = {[os.path.dirname(__file__), str(ROOT / "tests")]}
        from test_micro_batches import SMALL, problem, train
        found = tfoo.parallelize()(train)(*problem(10), **SMALL)
        tfoo.rank_zero_only(torch.save)(found, "found.pt")
    """)
    run(*torchrun("--nproc-per-node=3"), path)
    assert_same(torch.load("found.pt"), alone(*problem(10), **SMALL))


def token_loss(model, tokens):
    return model(tokens[tokens > 0][:, None]).square().mean()


@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize("counts", [False, True])
def test_the_gradient_is_that_of_a_plain_loop(micro, counts):
    def fit(model, tokens):
        ddp, optimizer = tfoo.make_ddp(model), torch.optim.Adam(model.parameters(), lr=0.1)
        count = (lambda local_batch: (local_batch > 0).sum()) if counts else None
        loader = tfoo.make_loader(tokens, 6, micro_batch_size=micro, count=count)
        for step in loader:
            for local_batch in step.micro_batches(ddp) if micro else [step]:
                loss = token_loss(ddp, local_batch.to(tfoo.current_device()))
                (loss * loader.loss_weight).backward()
                local_batch.zero_()  # which a repeat of it must not see
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(0)
    model, tokens = nn.Linear(1, 1).double(), torch.rand(25, 3).double() + 1
    if counts:  # some micro-batches have no token, and nor has the third batch
        tokens[:4] = tokens[8:10] = tokens[12:18] = tokens[20, 1:] = 0
    expected = copy.deepcopy(model)
    optimizer = torch.optim.Adam(expected.parameters(), lr=0.1)
    for batch in filter(torch.any, tokens.split(6)):
        token_loss(expected, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    for size in (1, min(3, max(SIZES))):
        tfoo.parallelize(size)(fit)(found := copy.deepcopy(model), tokens.clone())
        assert_same([found.cpu().state_dict()], expected.state_dict())


def test_gradients_are_averaged_once_and_gather_gives_the_datas_order():
    def look():
        model, items, gradients = tfoo.make_ddp(nn.Linear(1, 1)), [], []
        loader = tfoo.make_loader(range(8), 7, micro_batch_size=2)
        for step in loader:
            for batch in step.micro_batches(model):
                items.append(loader.gather({"x": batch})["x"].tolist())
                (model.bias.sum() * 2 * tfoo.get_rank()).backward()
                gradients.append(model.bias.grad.item())
        return items, gradients

    assert tfoo.parallelize(2)(look)() == ([[0, 1, 2, 3], [4, 5, 6], [7]], [0, 2, 3])


def test_a_static_graph_trains_to_the_same_weights():
    def fit(model, data):
        ddp = tfoo.make_ddp(model, static_graph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = tfoo.make_loader(data, 10, micro_batch_size=2, seed=0)
        for step in loader:
            for batch in step.micro_batches(ddp):
                loss = ddp(batch.to(tfoo.current_device())).square().mean()
                (loss * loader.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.cpu().state_dict()

    alone, on_two = (tfoo.parallelize(size)(fit)(*problem(25)) for size in (1, 2))
    torch.testing.assert_close(on_two, alone, rtol=0, atol=1e-9)


def test_a_step_is_no_batch():
    step = next(iter(loader := tfoo.make_loader(range(4), 4, micro_batch_size=3)))
    for use in (list, lambda step: step[0], lambda step: step.micro_batches(None)):
        with pytest.raises(TypeError, match="micro_batches"):
            use(step)
    assert [loader.loss_weight for _ in step.micro_batches(nn.Identity())] == [0.75, 0.25]


def test_fewer_micro_batches_than_ranks_are_refused():
    with pytest.raises(ValueError, match="fewer micro-batches of 4 than there are ranks, 2"):
        tfoo.parallelize(2)(iter)(tfoo.make_loader(range(9), 4, micro_batch_size=4))


@pytest.mark.gpu(2)
def test_no_step_waits_for_the_gpu():
    def is_busy_after_a_step():
        ddp = tfoo.make_ddp(nn.Sequential(nn.BatchNorm1d(2)))
        options = {"micro_batch_size": 1, "count": len, "presplit": True}
        steps = iter(loader := tfoo.make_loader(Stream(20), 4, **options))
        next(steps), next(steps)
        torch.cuda._sleep(5 * 10**9)
        (done := torch.cuda.Event()).record()
        assert [loader.loss_weight for _ in next(steps).micro_batches(ddp)] == [0.5, 0.5]
        return not done.query(), torch.distributed.get_backend_config()

    assert tfoo.parallelize(2)(is_busy_after_a_step)() == (True, "cuda:nccl")
