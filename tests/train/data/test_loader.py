"""`make_loader` and `no_sync`: the same training on any number of ranks."""

import copy
import itertools
import os
import random

import numpy
import pytest
import torch
from support import ROOT, run, torchrun, write
from torch import nn
from torch.utils import data as torch_data

import torchfoo as tfoo

SIZES = [size for size in (2, 3, 5) if size <= (torch.cuda.device_count() or 5)] or [2]


def problem(length, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    return model, torch.randn(length, 4, dtype=torch.float64)


def loss_of(model, rows):
    return (model(rows[:, :3]) - rows[:, 3:]).square().mean()


def train(model, data, batch_size, path=None, crash_at=None, sharded=False, **options):
    if sharded:
        from torch.distributed.fsdp import fully_shard
    wrapped = fully_shard(model) if sharded else tfoo.make_ddp(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = tfoo.make_loader(data, batch_size, **options)
    state, steps = {"model": model, "optimizer": optimizer, "loader": loader}, itertools.count(1)
    if path:
        tfoo.load_checkpoint(path, state)
    for _ in range(loader.epoch, 3):
        for rows in loader:
            optimizer.zero_grad()
            (loss_of(wrapped, rows.to(tfoo.current_device())) * loader.loss_weight).backward()
            optimizer.step()
            if path:
                tfoo.save_checkpoint(path, state)
            if next(steps) == crash_at:
                tfoo.barrier()
                os._exit(1)
    return [(p.full_tensor() if sharded else p).detach().cpu() for p in model.parameters()]


def plain_loop(model, data, batch_size, **options):
    """Give the reference result, which takes only the order of the indices from torchfoo."""
    model, order = copy.deepcopy(model), tfoo.make_loader(range(len(data)), batch_size, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for indices in [indices for _ in range(3) for indices in order]:
        optimizer.zero_grad()
        loss_of(model, data[indices]).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [1, *SIZES])
def test_any_number_of_ranks_trains_as_a_plain_loop_does(size):
    rng = random.Random(size)
    with tfoo.Ranks(size) as ranks:
        for length in [1, size + 1, *(rng.randint(2, 40) for _ in range(6))]:
            model, data = problem(length, rng.randrange(99))
            options = {name: rng.random() < 0.5 for name in ("shuffle", "drop_last")}
            arguments = model, data, rng.choice([size, rng.randint(size, 20)])
            expected = plain_loop(*arguments, seed=1, **options)
            assert_same(ranks.run(train, *arguments, seed=1, **options), expected)


@pytest.mark.slow
def test_spawned_ranks_train_to_the_same_weights(monkeypatch):
    monkeypatch.setenv("TORCHFOO_START_METHOD", "spawn")
    test_any_number_of_ranks_trains_as_a_plain_loop_does(2)


@pytest.mark.parametrize(
    ("more", "crash_at"),
    [
        ({}, 6),
        ({}, 4),  # an epoch's last batch
        ({"num_workers": 1}, 6),
        pytest.param({"num_workers": 2, "persistent_workers": True}, 3, marks=pytest.mark.slow),
        pytest.param({"sharded": True}, 6, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.leaves_files  # a killed rank can't remove multiprocessing's folder
def test_a_run_that_is_killed_on_three_ranks_goes_on_with_two(more, crash_at):
    arguments, options = (*problem(22), 7), {"shuffle": True, "path": "last.pt", **more}
    with pytest.raises(tfoo.WorkerDiedError):
        tfoo.parallelize(3)(train)(*arguments, seed=5, crash_at=crash_at, **options)
    assert torch.load("last.pt")["loader"]["epoch"] == (crash_at - 1) // 4
    resumed = tfoo.parallelize(2, in_place=False)(train)(*arguments, **options)
    assert_same(resumed, plain_loop(*arguments, shuffle=True, seed=5))


@pytest.mark.gpu(2)
def test_fsdp2_and_persistent_workers_on_gpus():
    arguments, options = (*problem(11), 5), {"shuffle": True, "seed": 3}
    more = {"sharded": True, "num_workers": 1, "persistent_workers": True, "pin_memory": True}
    found = tfoo.parallelize(2, in_place=False)(train)(*arguments, **options, **more)
    assert_same(found, plain_loop(*arguments, **options))


@pytest.mark.slow
@pytest.mark.leaves_files
def test_under_a_launcher():
    path = write(f"""
        sys.path[:0] = {[os.path.dirname(__file__), str(ROOT / "tests")]}
        from test_loader import problem, train
        found = tfoo.parallelize()(train)(*problem(10), 4, shuffle=True, seed=2)
        tfoo.rank_zero_only(torch.save)(found, "found.pt")
    """)
    run(*torchrun("--nproc-per-node=3"), path)
    assert_same(torch.load("found.pt"), plain_loop(*problem(10), 4, shuffle=True, seed=2))


def test_a_resume_with_dropout_is_the_same_bit_for_bit():
    def fit(path, crash_at=None):
        torch.manual_seed(tfoo.get_rank())
        model = tfoo.make_ddp(nn.Sequential(nn.Dropout(), nn.Linear(4, 1)).double())
        optimizer = torch.optim.AdamW(model.parameters())
        loader = tfoo.make_loader(data, 4, shuffle=True)
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        tfoo.load_checkpoint(path, state)
        for step, rows in enumerate(rows for _ in range(loader.epoch, 3) for rows in loader):
            optimizer.zero_grad()
            (model(rows.to(tfoo.current_device())).mean() * loader.loss_weight).backward()
            optimizer.step()
            tfoo.save_checkpoint(path, state)
            if step == crash_at and not tfoo.get_restart_count():
                tfoo.barrier()
                os._exit(1)
        return model[1].weight

    data, fit = problem(11)[1], tfoo.parallelize(2, max_restarts=1)(fit)
    assert torch.equal(fit("whole.pt"), fit("broken.pt", crash_at=4))


def epochs(loader, count=2):
    return [[batch.tolist() for batch in loader] for _ in range(count)]


def test_shares_weights_and_the_last_batch():
    def take(loader):
        return len(loader), [(batch.tolist(), loader.loss_weight) for batch in loader]

    assert list(tfoo.launch(take, (tfoo.make_loader(range(5), "4"),), world_size=3)) == [
        (2, [([0, 1], 1.5), ([4], 3)]),
        (2, [([2], 0.75), ([4], 0)]),
        (2, [([3], 0.75), ([4], 0)]),
    ]


class Counting:
    """A sampler with state of its own."""

    def __init__(self):
        self.calls = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.calls += 1
        return ((self.calls + index) % 9 for index in range(6))


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "weighted": lambda: {"sampler": torch_data.WeightedRandomSampler(range(1, 10), 8)},
    "own generator": lambda: {
        "sampler": torch_data.RandomSampler(range(9), generator=torch.Generator().manual_seed(0))
    },
    "own state": lambda: {"sampler": Counting()},
    "a tensor": lambda: {"sampler": torch.tensor([8, 1, 4, 4, 0, 2])},
}


def test_every_order_is_the_same_on_two_ranks_and_after_a_load():
    def make(order):
        torch.manual_seed(tfoo.get_rank())  # rank 0's decides
        return tfoo.make_loader(range(9), 4, drop_last=True, **ORDERS[order]())

    def joined(order):
        loader = make(order)
        found = [[loader.gather(batch).tolist() for batch in loader] for _ in range(3)]
        return found, tfoo.all_gather(loader.state_dict())

    with tfoo.Ranks(2) as ranks:
        for order in ORDERS:
            whole = epochs(alone := make(order), 3)
            assert ranks.run(joined, order) == (whole, [alone.state_dict()] * 2)
            assert (whole[0] == whole[1]) == (order == "a tensor")
            resumed = make(order)
            resumed.load_state_dict({**alone.state_dict(), "epoch": 1, "position": 4})
            assert epochs(resumed) == [whole[1][1:], whole[2]]


def test_a_load_reads_nothing_that_it_skips_and_a_break_ends_the_epoch():
    class Data:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            read.append(index)
            return index

    read, first, second = [], *(tfoo.make_loader(Data(), 3, shuffle=True) for _ in range(2))
    seen = [item for batch in itertools.islice(first, 2) for item in batch.tolist()]
    second.load_state_dict(first.state_dict())
    assert sorted(itertools.chain(seen, *epochs(second, 1)[0])) == sorted(read) == list(range(10))
    assert (first.epoch, second.epoch) == (0, 1)
    assert epochs(first) == epochs(second)
    assert isinstance(first, torch_data.DataLoader) and first.batch_size == 3


def test_a_position_that_an_earlier_release_has_saved_goes_on_in_its_order():
    loaders = {
        "shuffled": tfoo.make_loader(range(14), 4, shuffle=True),
        "sampled": tfoo.make_loader(range(14), 4, sampler=torch_data.RandomSampler(range(14))),
    }
    tfoo.load_checkpoint(ROOT / "tests/data/loader.pt", loaders)
    assert epochs(loaders["shuffled"]) == [
        [[9, 7, 10, 5], [2, 11, 4, 8], [3, 12]],
        [[9, 10, 1, 5], [7, 0, 13, 3], [12, 11, 6, 8], [4, 2]],
    ]
    assert epochs(loaders["sampled"]) == [
        [[3, 7, 6, 5], [10, 2, 1, 11], [0, 8]],
        [[9, 7, 4, 0], [8, 6, 13, 12], [5, 11, 2, 1], [10, 3]],
    ]


def test_only_the_first_peek_is_free_and_only_without_a_step():
    loader, same = (tfoo.make_loader(range(8), 2, shuffle=True, seed=0) for _ in range(2))
    first, second, third = epochs(same, 3)
    assert next(iter(loader)).tolist() == first[0]
    assert loader.state_dict()["position"] == 0
    assert [next(iter(loader)).tolist() for _ in range(2)] == [first[0], second[0]]
    loader.load_state_dict({"seed": 0, "epoch": 1, "position": 2})
    assert next(iter(loader)).tolist() == second[1]
    assert epochs(loader, 1) == [second[1:]]
    loader.load_state_dict({"seed": 0, "epoch": 1, "position": 0})
    next(iter(loader))
    torch.optim.SGD([torch.zeros(1)]).step()
    assert loader.state_dict()["position"] == 2
    assert epochs(loader, 1) == [third]


def test_a_batch_sampler_gives_the_whole_batches_and_resumes():
    batches = [[3], [0, 1, 2, 4, 5], [], [6, 7]]

    def take(position):
        loader = tfoo.make_loader(range(8), batch_sampler=batches)
        loader.load_state_dict({"seed": 0, "epoch": 0, "position": position})
        return [(loader.gather(batch).tolist(), loader.loss_weight) for batch in loader]

    with tfoo.Ranks(2) as ranks:
        assert ranks.run(take, 0) == [([3], 2), ([0, 1, 2, 4, 5], 1.2), ([6, 7], 1)]
        assert ranks.run(take, 6) == [([6, 7], 1)]


def test_a_resume_in_mid_epoch_needs_data_of_the_same_length():
    old, new = (tfoo.make_loader(range(length), 5) for length in (10, 11))
    batches = iter(old)
    next(batches)
    with pytest.raises(ValueError, match=r'over 10 items.* now has 11.*"position": 0'):
        new.load_state_dict(old.state_dict())
    next(batches)
    new.load_state_dict(old.state_dict())  # that epoch is over, but for the code after its loop
    assert list(map(len, epochs(new))) == [0, 3]


def test_zip_ends_the_epoch_of_both_loaders():
    first, second = (tfoo.make_loader(range(8), 2) for _ in range(2))
    assert len(list(zip(first, second, strict=False))) == 4
    assert first.epoch == second.epoch == 1


def test_a_used_sampler_with_state_goes_back_within_its_epoch_and_no_further():
    loader = tfoo.make_loader(range(9), 2, **ORDERS["own generator"]())
    next(batches := iter(loader))
    state, rest = loader.state_dict(), [batch.tolist() for batch in batches]
    loader.load_state_dict(state)
    assert epochs(loader)[0] == rest
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="can't go back to epoch 0"):
        iter(loader)


def test_iterating_leaves_the_global_generators_alone():
    loader = tfoo.make_loader(range(9), 4, **ORDERS["weighted"]())
    torch.manual_seed(0), numpy.random.seed(0)
    epochs(loader)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    assert numpy.random.rand() == numpy.random.RandomState(0).rand()


def test_each_ranks_workers_have_seeds_of_their_own():
    def draws():
        def draw(_):
            return torch.rand(()).item()

        loader = tfoo.make_loader(
            range(4), 2, num_workers=2, collate_fn=draw, multiprocessing_context="fork"
        )
        return [*loader, *loader]

    assert len({draw for each in tfoo.launch(draws, world_size=2) for draw in each}) == 8


@pytest.mark.parametrize(
    ("length", "batch_size", "words"),
    [(lambda: 4 + tfoo.get_rank(), 2, "differ in the data's length"), (lambda: 4, 1, "at least")],
)
def test_what_only_ranks_can_see_is_refused_on_all(length, batch_size, words):
    def iterate():
        with pytest.raises(ValueError, match=words):
            iter(tfoo.make_loader(range(length()), batch_size))

    tfoo.launch(iterate, world_size=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": torch_data.ChainDataset([]), "shuffle": True}, "stream decides its own order"),
        ({"data": iter([1])}, "iterated anew"),
        ({"presplit": True}, "presplit is for a stream"),
        ({"batch_size": None}, "needs a batch_size"),
        ({"micro_batch_size": 0}, "micro_batch_size must be at least 1"),
        ({"count": 3}, "count must be a function"),
        ({"sampler": torch_data.DistributedSampler([1], 1, 0)}, "shuffle=True"),
        ({"batch_sampler": [[0]]}, "leave out batch_size"),
        ({"sampler": itertools.count()}, "has a length"),
        ({"sampler": [0], "shuffle": True}, "leave shuffle out"),
        ({"in_order": False}, "one order"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tfoo.make_loader(**{"data": [1], "batch_size": 1, **options})


def test_a_state_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="isn't the state of a loader"):
        tfoo.make_loader([1], 1).load_state_dict({"epoch": 1})


def test_a_sampler_is_told_each_epoch_and_must_keep_to_its_length():
    class Sampler:
        def set_epoch(self, epoch):
            self.keys = range(epoch, 4)

        def __iter__(self):
            return iter(self.keys)

        def __len__(self):
            return 4

    loader = tfoo.make_loader(range(4), 3, sampler=Sampler())
    batches = iter(loader)
    assert len(batches) == 2
    assert [batch.tolist() for batch in batches] == [[0, 1, 2], [3]]
    with pytest.raises(ValueError, match="length is 4, but it gave 3 items"):
        iter(loader)


@pytest.mark.parametrize(
    "kind",
    ["plain", "ddp", *(pytest.param(k, marks=pytest.mark.slow) for k in ("fsdp", "compiled"))],
)
def test_no_sync_holds_gradients_back_until_the_last_pass(kind):
    def accumulate(model):
        if kind == "fsdp":
            from torch.distributed.fsdp import fully_shard
        model.to(device := tfoo.current_device())
        wrapped = fully_shard(model) if kind == "fsdp" else model
        wrapped = tfoo.make_ddp(model) if kind in ("ddp", "compiled") else wrapped
        wrapped = torch.compile(wrapped, backend="eager") if kind == "compiled" else wrapped
        inputs, found = torch.full((2,), 1 + tfoo.get_rank(), device=device).double(), []
        for is_last in False, True:
            with tfoo.no_sync(wrapped, enabled=not is_last):
                with tfoo.no_sync(wrapped):
                    pass
                wrapped(inputs).sum().backward()
            grad = model.weight.grad
            grad = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
            found.append(None if grad is None else grad[0, 0].item())
        return found

    expected = {"plain": [1, 2], "fsdp": [None, 3]}.get(kind, [1, 3])
    # In float32, torch 2.8's FSDP2 sums over gloo where it should average.
    assert tfoo.parallelize(2)(accumulate)(nn.Linear(2, 2).double()) == expected


@pytest.mark.parametrize("indices", [[7, 2, -1, 4, 4], range(9, 0, -2), torch.tensor([5, 1, 8, 0])])
def test_a_subset_of_tensors_gives_the_batches_of_a_data_loader(indices):
    tensors = torch_data.TensorDataset(torch.randn(10, 3), torch.arange(10))
    subset = torch_data.Subset(tensors, indices)
    for data in (subset, torch_data.Subset(subset, [3, 0, 1])):
        expected = list(torch_data.DataLoader(data, 2))
        batches = list(tfoo.make_loader(data, 2, shuffle=False))
        torch.testing.assert_close(batches, expected, rtol=0, atol=0, check_device=False)
