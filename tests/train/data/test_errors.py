"""Mistakes that give another result on several ranks are errors. Correct programs get none."""

import copy
import os
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info, random_split

import torchfoo as tfoo

DATA = torch.linspace(1, 2, 30).view(10, 3)


def start(batch_size=5, data=DATA, **options):
    model = nn.Linear(3, 3)
    ddp = tfoo.make_ddp(model)
    return (
        ddp,
        torch.optim.SGD(model.parameters(), 0.01),
        tfoo.make_loader(data, batch_size, **options),
    )


def here(batch):
    return batch.float().to(tfoo.current_device())


def loop(ddp, optimizer, loader, loss_of=None):
    for batch in loader:
        loss = loss_of(here(batch)) if loss_of else ddp(here(batch)).mean()
        (loss * loader.loss_weight).backward()
        optimizer.step()
        optimizer.zero_grad()


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def unseeded_split():
    loop(*start(data=random_split(torch.randn(40, 3), [30, 10])[0]))


def unseeded_shuffle_of_texts():
    texts = [f"text {number}" for number in range(99)]
    random.shuffle(texts)
    next(iter(tfoo.make_loader(texts, 4, num_workers=1, multiprocessing_context="fork")))


def stream_that_splits_itself():
    loop(*start(data=Stream(lambda: DATA[tfoo.get_rank() :: 2])))


def target_copied_too_early():
    model = nn.Linear(3, 3).to(tfoo.current_device())
    target = copy.deepcopy(model).requires_grad_(False)
    ddp, loader = tfoo.make_ddp(model), tfoo.make_loader(DATA, 4)
    next(iter(loader))
    loop(ddp, torch.optim.SGD(model.parameters()), loader, lambda x: (ddp(x) - target(x)).mean())


def weight_omitted():
    ddp, _, loader = start()
    for batch in loader:
        ddp(here(batch)).mean().backward()


def weight_omitted_in_micro_batches():
    ddp, _, loader = start(4, micro_batch_size=1)
    for step in loader:
        for batch in step.micro_batches(ddp):
            ddp(here(batch)).mean().backward()


def weight_omitted_with_one_batch_at_a_time():
    ddp, optimizer, loader = start()
    for _ in range(3):
        ddp(here(next(iter(loader)))).mean().backward()
        optimizer.step()


def batches_read_ahead():
    ddp, _, loader = start(3, DATA[:8])
    for batch in list(loader):
        (ddp(here(batch)).mean() * loader.loss_weight).backward()


def repeat_counted():
    tfoo.all_reduce(sum(map(len, tfoo.make_loader(DATA, 9))), "sum")


def one_item_for_batch_norm():
    ddp = tfoo.make_ddp(nn.BatchNorm1d(3))
    loop(ddp, torch.optim.SGD(ddp.parameters()), tfoo.make_loader(DATA, 8))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (unseeded_split, "Subset's choice of items differs.*same seed"),
        (unseeded_shuffle_of_texts, r"item \d+ differs.*same seed"),
        (stream_that_splits_itself, "first batch differs.*presplit=True"),
        (target_copied_too_early, "a Linear that all ranks run.*copy it after make_ddp"),
        (weight_omitted, "Multiply the loss by loader.loss_weight"),
        (weight_omitted_in_micro_batches, "loss_weight of 0.5"),
        (weight_omitted_with_one_batch_at_a_time, "Multiply the loss"),
        (batches_read_ahead, "an iteration that has ended"),
        (repeat_counted, "has repeated some.*loss_weight.*loader.gather"),
        (one_item_for_batch_norm, "(?s)more than 1 value.*world size.*drop_last=True"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_mistake_is_an_error_that_names_the_fix(program, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        tfoo.parallelize(2)(program)()


class OwnGenerator:
    def __init__(self):
        self.rng = numpy.random.default_rng()

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + (self.rng.random() < 0.5)


def a_data_set_with_its_own_generator():
    for workers in (0, 0, 0, 1):
        loop(*start(data=OwnGenerator(), num_workers=workers))


def a_stream_with_its_own_generator():
    rng = numpy.random.default_rng()
    stream = Stream(lambda: ((rng.random(3), label) for label in range(8)))
    assert tfoo.all_reduce(len(list(tfoo.make_loader(stream, 4)))) == 2


def a_file_that_only_workers_may_open():
    class Lazy(OwnGenerator):
        def __getitem__(self, index):
            assert get_worker_info()
            return super().__getitem__(index)

    loop(*start(data=Lazy(), num_workers=2, multiprocessing_context="fork"))


def items_with_the_hosts_own_paths():
    items = [{"path": f"/scratch/{os.getpid()}/{n}.png", "label": n} for n in range(4)]
    assert tfoo.all_reduce(len(list(tfoo.make_loader(items, 2)))) == 2


def a_model_that_only_rank_zero_has():
    ddp, optimizer, loader = start()
    frozen = tfoo.make_ddp(nn.Linear(3, 3).requires_grad_(False))
    extra = nn.Linear(3, 3).to(tfoo.current_device()) if tfoo.get_rank() == 0 else abs
    loop(ddp, optimizer, loader, lambda x: (extra(x), ddp(frozen(x)))[1].mean())
    assert torch.equal(*tfoo.all_gather(frozen.weight.cpu()))


def a_head_that_each_rank_trains_for_itself():
    ddp, optimizer, loader = start()
    head = nn.Linear(3, 1).to(tfoo.current_device())
    optimizer.register_step_post_hook(lambda *_: own.step())
    own = torch.optim.SGD(head.parameters())
    loop(ddp, optimizer, loader, lambda x: head(ddp(x)).mean())


def two_loaders_in_a_zip():
    ddp, optimizer, first = start()
    second = tfoo.make_loader(DATA, 5)
    for weighing in (first, second):
        for x, y in zip(first, second, strict=False):
            ((ddp(here(x)) - here(y)).mean() * weighing.loss_weight).backward()
            optimizer.step()


def an_evaluation_inside_a_step():
    ddp, optimizer, loader = start()
    held_out = tfoo.make_loader(DATA, 3)

    def loss_of(x):
        with torch.no_grad():
            assert sum(len(held_out.gather(ddp(here(each)))) for each in held_out) == 10
        return ddp(x).mean()

    loop(ddp, optimizer, loader, loss_of)


def a_gan():
    (generator, for_generator, loader), (critic, for_critic, _) = start(), start()
    for batch in loader:
        fake = generator(torch.randn_like(real := here(batch)))
        (critic(torch.cat([real, -fake.detach()])).mean() * loader.loss_weight).backward()
        for_critic.step()
        (critic(fake).mean() * loader.loss_weight).backward()
        for_generator.step()


def a_contrastive_loss():
    ddp, optimizer, loader = start()
    for batch in loader:
        codes = tfoo.all_concat(ddp(here(batch)))
        (codes @ codes.T).logsumexp(1).mean().backward()
        optimizer.step()


def an_adversarial_example():
    ddp, _, loader = start()
    for batch in loader:
        x = here(batch).requires_grad_()
        assert torch.autograd.grad(ddp(x).sum(), x)[0].shape == x.shape
    tfoo.barrier()


def counting_items_over_uneven_shares():
    assert tfoo.all_reduce(sum(map(len, tfoo.make_loader(DATA, 5))), "sum") == 10


def a_peek_and_then_another_loader():
    ddp, optimizer, loader = start()
    next(iter(loader))
    for batch in tfoo.shard(DATA).split(2):
        ddp(here(batch)).mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        a_data_set_with_its_own_generator,
        a_stream_with_its_own_generator,
        a_file_that_only_workers_may_open,
        items_with_the_hosts_own_paths,
        a_model_that_only_rank_zero_has,
        a_head_that_each_rank_trains_for_itself,
        two_loaders_in_a_zip,
        an_evaluation_inside_a_step,
        a_gan,
        a_contrastive_loss,
        an_adversarial_example,
        counting_items_over_uneven_shares,
        a_peek_and_then_another_loader,
    ],
)
def test_a_correct_program_gets_no_error_and_no_warning(program, capfd):
    tfoo.parallelize(2)(program)()
    # From Python 3.12, forking the workers of a process with threads has a warning of its own.
    assert "Warning" not in capfd.readouterr().err.replace("DeprecationWarning: This process", "")


@pytest.mark.integration
def test_an_hdf5_file_that_is_opened_in_the_workers():
    import h5py

    class Rows:
        file = None

        def __len__(self):
            return len(DATA)

        def __getitem__(self, index):
            self.file = self.file or h5py.File("rows.h5")
            return self.file["rows"][index]

    def work():
        loop(*start(data=(rows := Rows()), num_workers=2))
        return rows.file

    with h5py.File("rows.h5", "w") as file:
        file["rows"] = DATA.numpy()
    assert tfoo.parallelize(2)(work)() is None
