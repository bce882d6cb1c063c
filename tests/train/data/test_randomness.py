"""Who draws which random numbers, inside a loader's iteration and outside it."""

import itertools
import random

import numpy
import pytest
import support
import torch

import torchfoo as tfoo


def draws():
    on_device = torch.rand((), device=tfoo.current_device()).item()
    return {
        "torch": torch.rand(()).item(),
        "device": on_device,
        "numpy": numpy.random.rand(),
        "random": random.random(),
    }


def alike(first, second):
    return {name for name in first if first[name] == second[name]}


ALL = {"torch", "device", "numpy", "random"}


class Drawing(torch.optim.SGD):
    def __init__(self, seen):
        super().__init__([torch.zeros(1)])
        self.seen = seen

    def step(self, closure):
        self.seen.append(draws())
        closure()
        self.seen.append(draws())


@pytest.mark.parametrize("seeded", [False, True])
def test_each_ranks_numbers_are_its_own_but_for_random_and_an_optimizers(seeded):
    def work():
        support.ones()
        seen = []
        for _ in tfoo.make_loader(range(4), 2):
            seen.append(draws())
            Drawing(seen).step(lambda: seen.append(draws()))
            seen.append(draws())
            assert len(list(tfoo.make_loader(range(2), 2))) == 1  # as an evaluation would
            seen.append(draws())
        return seen

    runs = []
    for _ in range(2):
        if seeded:
            torch.manual_seed(0)
        runs.append(list(tfoo.launch(work, world_size=2)))
    first, second = runs[0]
    own = {"random"}
    assert list(map(alike, first, second)) == [own, ALL, own, ALL, own, own] * 2
    assert len({value for each in first for value in each.values()}) == 4 * 12
    assert (runs[0] == runs[1]) == seeded


def test_in_a_step_only_a_micro_batchs_numbers_are_its_own():
    def work():
        support.ones()
        step = next(steps := iter(loader := tfoo.make_loader(range(4), 4, micro_batch_size=2)))
        seen = [draws()]
        for _ in range(2):  # as a GAN does
            seen += [(loader.loss_weight, draws())[1] for _ in step.micro_batches(torch.nn.Tanh())]
            seen.append(draws())
        del steps
        return seen

    first, second = tfoo.launch(work, world_size=2)
    assert list(map(alike, first, second)) == [ALL, set(), ALL, set(), ALL]
    assert len({each["torch"] for each in first}) == 5


@pytest.mark.parametrize(
    "use", [lambda a, b: list(zip(a, b, strict=False)), lambda a, b: next(iter(a))]
)
def test_the_program_goes_on_as_if_nothing_had_been_drawn(use):
    def work():
        support.ones()
        loaders = [tfoo.make_loader(range(n), 2, collate_fn=lambda _: draws()) for n in (4, 8)]
        found = []
        for uses in (False, True):
            torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
            numpy.random.randn()  # which keeps a second number for later
            if uses:
                use(*loaders)
            found.append((draws(), numpy.random.randn()))
        return found

    plain, with_loaders = tfoo.parallelize(2)(work)()
    assert plain == with_loaders


def test_a_checkpoint_in_mid_epoch_has_the_programs_own_state():
    loader = tfoo.make_loader(range(4), 2)
    torch.manual_seed(0)
    for _ in loader:
        tfoo.save_checkpoint("last.pt", {}, per_rank={})
    expected = torch.rand(())
    tfoo.load_checkpoint("last.pt", per_rank={})
    assert torch.rand(()) == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing_and_find_their_own_data_set(persistent):
    class Data(list):
        def __getitem__(self, index):
            return [self.offset + torch.rand(()).item(), numpy.random.rand(), random.random()]

    def set_up(worker):
        torch.utils.data.get_worker_info().dataset.offset = 1

    def two_epochs(data, **options):
        loader = tfoo.make_loader(data, 2, seed=0, collate_fn=list, **options)
        return [*loader, *loader]

    def work():
        options = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": set_up}
        found = two_epochs(data := Data(range(6)), **options, multiprocessing_context="fork")
        data.offset = 1
        assert found == two_epochs(data)
        return len({number for batch in found for item in batch for number in item})

    assert tfoo.parallelize(1, force=True)(work)() == 36


def test_a_seed_for_numpy_alone_counts_and_a_loader_leaves_no_sign_of_one():
    def both():
        return list(tfoo.launch(draws, world_size=2))

    list(tfoo.make_loader(range(2), 1))
    assert alike(*both()) == set()
    numpy.random.seed(0)
    expected = numpy.random.RandomState(0).rand(2)
    first, second = both()
    assert alike(first, second) == {"numpy", "random"}
    assert [first["numpy"], numpy.random.rand()] == expected.tolist()


def test_a_set_has_the_same_order_in_all_ranks(start_method):
    names = list(map("".join, itertools.permutations("abcd")))
    first, second = tfoo.launch(lambda: list(set(names)), world_size=2)
    assert first == second


def test_a_maps_seed_is_rank_zeros():
    with tfoo.Ranks(2) as ranks:
        torch.manual_seed(0)
        ranks.run(lambda: torch.rand(1 + 5 * tfoo.get_rank()))
        state = torch.get_rng_state()
        found = list(ranks.map(lambda _: torch.rand(()).item(), range(200)))
    torch.set_rng_state(state)
    with tfoo.Ranks(1) as alone:
        assert found == list(alone.map(lambda _: torch.rand(()).item(), range(200)))
