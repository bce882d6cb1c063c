"""The loader in loops as people port them: summed losses, endless loops, scores and resumes."""

import copy
import itertools
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support import script
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import torchfoo as tfoo

DATA = torch.linspace(-1, 1, 57, dtype=torch.double).view(19, 3)


def start():
    torch.manual_seed(0)
    model = tfoo.make_ddp(nn.Linear(3, 4).double())
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def fit(batches, loader, loss_of=lambda output: output.square().mean()):
    model, optimizer = start()
    for step in batches:
        optimizer.zero_grad()
        for x in step.micro_batches(model) if hasattr(step, "micro_batches") else [step]:
            loss = loss_of(model(x.to(tfoo.current_device())))
            (loss * getattr(loader, "loss_weight", 1)).backward()
        optimizer.step()
    return model.weight.detach().cpu()


def summed(output):
    return output.square().sum()


@pytest.mark.parametrize("micro", [None, 2])
def test_a_summed_loss_gives_a_plain_data_loaders_weights(micro, shared_ranks):
    def work():
        loader = tfoo.make_loader(DATA, 6, micro_batch_size=micro, reduction="SUM")
        return fit(loader, loader, summed)

    expected = fit(DataLoader(DATA, 6), None, summed)
    for found in (work(), shared_ranks(2).run(work), shared_ranks(3).run(work)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_a_bad_reduction():
    with pytest.raises(ValueError, match="reduction"):
        tfoo.make_loader(DATA, 2, reduction="none")
    with pytest.raises(ValueError, match="count is for a loss that is a mean"):
        tfoo.make_loader(DATA, 2, reduction="sum", count=len)


def cycled(length=19, noisy=False, **options):
    loader = tfoo.make_loader(DATA[:length], 8, seed=0, **options)
    batches = itertools.islice(itertools.cycle(loader), 7)
    return fit(batches, loader, lambda output: functional.dropout(output, 0.5, noisy).mean())


def cycled_beside_another_loader():
    first, second = tfoo.make_loader(DATA, 8), tfoo.make_loader(range(14), 2)
    fit((x for x, _ in zip(itertools.cycle(first), second, strict=False)), first)


def endless():
    loader = tfoo.make_loader(DATA, 8)
    batches = (batch for _ in itertools.count() for batch in loader)
    return fit(itertools.islice(batches, 7), loader)


@pytest.mark.parametrize(
    "program", [cycled, lambda: cycled(16, noisy=True), cycled_beside_another_loader]
)
def test_a_cycle_with_stale_weights_or_noise_is_an_error(program):
    with pytest.raises(RuntimeError, match=r"itertools.cycle.*for _ in itertools.count\(\)"):
        tfoo.parallelize(2)(program)()


@pytest.mark.parametrize(
    "program", [endless, lambda: cycled(16), lambda: cycled(noisy=True, micro_batch_size=2)]
)
def test_any_other_endless_loop_is_right(program, shared_ranks):
    torch.testing.assert_close(shared_ranks(2).run(program), program(), rtol=0, atol=1e-12)


def tokens(lengths=(1, 2, 3), trains=True, **options):
    model, optimizer = start()
    labels = [[0] * length + [-100] * (3 - length) for length in lengths] * 6
    items = [{"x": DATA[:3], "labels": torch.tensor(each)} for each in labels]
    for _ in range(2):
        loader = tfoo.make_loader(items, 6, **options)
        for batch in loader:
            labels = batch.pop("labels").flatten().to(tfoo.current_device())
            output = model(batch["x"].to(tfoo.current_device())).flatten(0, 1)
            loss = functional.cross_entropy(output, labels) * loader.loss_weight
            if trains:
                loss.backward()
                optimizer.step()


def score(then=int, use=lambda loader, x: None):
    model, optimizer = start()
    training, held_out = tfoo.make_loader(DATA[:8], 4), tfoo.make_loader(DATA[:8], 4)
    for _ in range(2):
        for x in held_out:
            use(held_out, x)
        for x in training:
            model(x.to(tfoo.current_device())).sum().backward()
            optimizer.step()
    then()


def update_bn():
    model = tfoo.make_ddp(nn.BatchNorm1d(3).double())
    torch.optim.swa_utils.update_bn(tfoo.make_loader(DATA[:16], 8), model, tfoo.current_device())


def with_temperature(
    wrap=lambda module: module, after_backward=id, context=lambda _: nullcontext()
):
    model, optimizer = start()
    holder = wrap(nn.ParameterList([torch.ones(1, device=tfoo.current_device())]))
    own_optimizer = torch.optim.SGD(holder.parameters(), lr=0.01)
    loader = tfoo.make_loader(DATA[:8], 4)
    for _ in range(3):
        for x in loader:
            with context(holder):
                holder.zero_grad()
                (model(x.to(tfoo.current_device())) * holder[0]).square().mean().backward()
                after_backward(holder[0].grad)
                own_optimizer.step()
            optimizer.step()


def without_make_ddp():
    model = nn.Linear(3, 1).double()
    optimizer, loader = torch.optim.Adam(model.parameters()), tfoo.make_loader(DATA[:8], 4)
    for _ in range(3):
        for x in loader:
            model(x).square().mean().backward()
            optimizer.step()


def with_an_attack():
    model, _ = start()
    change = torch.zeros(2, 3, device=tfoo.current_device(), requires_grad=True)
    loader, reused, new = tfoo.make_loader(DATA[:8], 4), torch.optim.Adam([change]), []
    for _ in range(2):
        for x in loader:
            change.data.zero_()
            new.append(torch.optim.SGD([change]))
            for optimizer in (reused, reused, new[-1]):
                model(x.to(tfoo.current_device()) + change).square().sum().backward()
                optimizer.step()


def warnings_of(ranks, capfd, program):
    def work():
        warnings.simplefilter("always")
        program()

    ranks.run(work)
    return [line for line in capfd.readouterr().err.splitlines() if "Warning" in line]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (tokens, 'count=lambda batch: (batch["labels"][:, 1:] != -100).sum()'),
        (score, "loader.gather"),
        (update_bn, "update_bn"),
        (with_temperature, "a parameter of shape (1,) in SGD"),
        (without_make_ddp, "Pass its module to make_ddp"),
    ],
)
def test_a_likely_mistake_gets_one_warning_on_several_ranks(program, words, shared_ranks, capfd):
    (line,) = warnings_of(shared_ranks(2), capfd, program)
    assert words in line and line.startswith(__file__)
    assert warnings_of(shared_ranks(1), capfd, program) == []


@pytest.mark.parametrize(
    "program",
    [
        lambda: tokens(count=lambda batch: (batch["labels"] != -100).sum()),
        lambda: tokens(reduction="sum"),
        lambda: tokens(lengths=(2, 2)),
        lambda: tokens(trains=False),
        lambda: score(use=lambda loader, x: loader.gather(x)),
        lambda: score(use=lambda loader, x: loader.loss_weight),
        lambda: score(use=lambda loader, x: tfoo.all_reduce(x)),
        lambda: score(then=lambda: tfoo.all_gather(1)),
        lambda: score(then=lambda: dist.all_reduce(DATA.to(tfoo.current_device(), copy=True))),
        lambda: next(iter(tfoo.make_loader(DATA, 4))),
        lambda: with_temperature(wrap=tfoo.make_ddp),
        lambda: with_temperature(wrap=tfoo.make_ddp, context=tfoo.no_sync),
        lambda: with_temperature(after_backward=dist.all_reduce),
        with_an_attack,
    ],
)
def test_a_correct_program_gets_no_warning(program, shared_ranks, capfd):
    assert warnings_of(shared_ranks(2), capfd, program) == []


def test_each_ranks_own_score_or_model_is_no_mistake_under_launch(capfd):
    tfoo.launch(lambda: (score(), without_make_ddp()), world_size=2)
    assert "Warning" not in capfd.readouterr().err


class CountsItsPasses(IterableDataset):
    """Its state is already that of the next epoch when its iterator ends."""

    copies = 0

    def __init__(self, padding=0):
        self.state = {"passes": 0, "at": 0, "buffer": [[0] for _ in range(padding)]}

    def order(self):
        info = torch.utils.data.get_worker_info()
        own = f"{self.state['passes']} {info and info.id} {tfoo.get_rank() * self.is_split}"
        return random.Random(own).sample(range(100), 9)

    is_split = False

    def __iter__(self):
        order = self.order()
        while self.state["at"] < len(order):
            self.state["at"] += 1
            yield order[self.state["at"] - 1]
        self.state.update(passes=self.state["passes"] + 1, at=0)

    def state_dict(self):
        self.copies += 1
        return self.state

    def load_state_dict(self, state):
        self.state = state


class ResumesOnce(CountsItsPasses):
    """Its state is at the end of an epoch until the next begins, unless that has been loaded."""

    is_loaded = False

    def __iter__(self):
        if self.state["at"] and not self.is_loaded:
            self.state.update(passes=self.state["passes"] + 1, at=0)
        self.is_loaded = False
        for item in self.order()[self.state["at"] :]:
            self.state["at"] += 1
            yield item

    def load_state_dict(self, state):
        self.state, self.is_loaded = state, True


def batches_of(loader, epochs, states):
    found = []
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            found.append(loader.gather(batch).tolist())
            states.append((len(found), loader.state_dict()))
        states.append((len(found), loader.state_dict()))
    return found


@pytest.mark.parametrize("kind", [CountsItsPasses, ResumesOnce])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"presplit": True},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_stream_resumes_exactly_from_every_step_and_between_epochs(kind, options, shared_ranks):
    def make():
        stream = kind(padding=3000)  # so that some steps take no snapshot
        stream.is_split = "presplit" in options
        context = {"multiprocessing_context": "fork"} if "num_workers" in options else {}
        return tfoo.make_loader(stream, 4, seed=0, **options, **context)

    def work():
        whole = batches_of(make(), 3, states := [])
        for count, state in states[: len(states) * 2 // 3]:
            (resumed := make()).load_state_dict(state)
            assert batches_of(resumed, 3, []) == whole[count:], (count, state["epoch"])
        return len(whole)

    assert shared_ranks(2).run(work) >= 9


def test_a_state_from_between_epochs_fits_other_workers_and_one_from_mid_epoch_starts_over():
    loader = tfoo.make_loader(CountsItsPasses(), 4)
    whole = batches_of(loader, 1, states := [])
    with_workers = tfoo.make_loader(
        CountsItsPasses(), 4, num_workers=2, multiprocessing_context="fork"
    )
    with_workers.load_state_dict(states[-1][1])
    assert len(list(with_workers)) == 6 and with_workers.dataset.state["passes"] == 1
    (restarted := tfoo.make_loader(CountsItsPasses(), 4)).load_state_dict(
        states[0][1] | {"position": 0}
    )
    assert batches_of(restarted, 1, []) == whole


def test_a_streams_state_is_copied_only_for_a_save_and_a_peek():
    loader = tfoo.make_loader(CountsItsPasses(), 1)
    assert sum(len(list(loader)) for _ in range(3)) == 27
    assert loader.dataset.copies == 1


@pytest.mark.parametrize("lengths", [(12, 20), (20, 12), (4, 20), (12, 13), (8, 20, 12)])
def test_a_zip_of_unequal_loaders_resumes_exactly_from_anywhere(lengths):
    def run(saved=None):
        loaders = [tfoo.make_loader(range(n), 4, shuffle=True, seed=0) for n in lengths]
        epoch, states = saved or (0, [each.state_dict() for each in loaders])
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        found, saves = [], []
        for number in range(epoch, 3):
            for batches in zip(*loaders, strict=False):
                found.append([each.tolist() for each in batches])
                saves.append((len(found), (number, [each.state_dict() for each in loaders])))
            saves.append((len(found), (number + 1, [each.state_dict() for each in loaders])))
        return found, saves

    whole, saves = run()
    for count, saved in saves:
        found, later_saves = run(copy.deepcopy(saved))
        assert found == whole[count:]
        for more, again in later_saves[:1]:
            assert run(again)[0] == whole[count + more :]


def test_a_break_after_an_evaluation_is_still_in_mid_epoch():
    training, held_out = tfoo.make_loader(range(20), 4), tfoo.make_loader(range(8), 4)
    for batch in training:
        list(held_out)
        if batch[0] == 4:
            break
    assert (training.epoch, training.state_dict()["position"]) == (0, 8)


@pytest.mark.slow
def test_an_iterator_that_is_open_at_exit_prints_nothing():
    source = """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(9))

        iterators = [iter(tfoo.make_loader(data, 2)) for data in (Rows(), range(9))]
        list(map(next, iterators))
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    """
    assert script(source).stderr == ""


class Noise:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(2, device=tfoo.current_device())


class NoiseStream(IterableDataset):
    def __iter__(self):
        return (Noise()[index] for index in range(8))


@pytest.mark.gpu
@pytest.mark.parametrize("data", [Noise(), NoiseStream()], ids=["map-style", "stream"])
def test_the_seeds_reach_the_gpu_while_items_are_read(data, two_gpus):
    def work(state=None):
        def collate(items):
            return torch.stack(items) + torch.rand_like(items[0])

        loader = tfoo.make_loader(data, 2, micro_batch_size=1, seed=0, collate_fn=collate)
        if state:
            loader.load_state_dict(state)
        found, states = [], []
        for step in loader:
            batches = [loader.gather(batch) for batch in step.micro_batches(nn.Identity())]
            found.append(torch.cat(batches).tolist())
            states.append(loader.state_dict())
        return found, states[1]

    whole, state = tfoo.parallelize(**two_gpus)(work)()
    assert len({tuple(row) for batch in whole for row in batch}) == 8
    assert (work()[0], work(state)[0]) == (whole, whole[2:])


@pytest.mark.gpu
@pytest.mark.slow
def test_the_seeds_reach_dropout_that_is_compiled_and_checkpointed():
    def block(x):
        return functional.dropout(x.sin(), 0.5).sin()

    @tfoo.parallelize(1, force=True)
    def masks(position):
        model = torch.compile(
            lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager"
        )
        loader = tfoo.make_loader(range(4), 1)
        loader.load_state_dict({"seed": 0, "epoch": 0, "position": position})
        x = torch.ones(64, device=tfoo.current_device(), requires_grad=True)
        return [torch.autograd.grad(model(x).sum(), x)[0].tolist() for _ in loader]

    assert masks(2) == masks(0)[2:]


def test_a_device_from_the_caller_is_each_ranks_own(shared_ranks):
    given, chosen = tfoo.current_device(), torch.device("cpu")

    def look():
        return tfoo.all_gather((given is tfoo.current_device(), chosen is tfoo.current_device()))

    assert shared_ranks(2).run(look) == [(True, False)] * 2
