"""Streams: whole ones, presplit ones, and their state."""

import itertools
import weakref

import pytest
import torch
from torch.utils.data import IterableDataset

import torchfoo as tfoo


class Numbers(IterableDataset):
    def __init__(self, length):
        self.length, self.epoch, self.reads = length, None, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in itertools.islice(itertools.count(), self.length):
            self.reads += 1
            yield 100 * self.epoch + number


class Resumable(Numbers):
    place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]

    def __iter__(self):
        while self.place < self.length:
            self.reads += 1
            self.place += 1
            yield 100 * self.epoch + self.place - 1
        self.place = 0


def gathered(loader):
    return [loader.gather(batch).tolist() for batch in loader]


@pytest.mark.usefixtures("start_method")
def test_every_rank_reads_it_and_collates_only_its_own_batches():
    def work():
        collated = []

        def collate(items):
            collated.extend(items)
            return torch.tensor(items)

        loader = tfoo.make_loader(Numbers(9), 4, collate_fn=collate)
        return gathered(loader), collated[:], gathered(loader)[0]

    whole = [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert list(tfoo.launch(work, world_size=2)) == [
        (whole, [0, 1, 4, 5, 8], [100, 101, 102, 103]),
        (whole, [2, 3, 6, 7, 8], [100, 101, 102, 103]),
    ]


def test_an_endless_generator_class_needs_bounded_memory():
    class Endless:
        def __iter__(self):
            for number in itertools.count():
                alive[number] = item = torch.tensor(number)
                yield item

    alive = weakref.WeakValueDictionary()
    for batch in itertools.islice(loader := tfoo.make_loader(Endless(), 4), 500):
        assert len(batch) <= len(alive) + 4 <= 12
    assert batch[-1] == loader.state_dict()["position"] - 1 == 1999
    with pytest.raises(TypeError, match="has a length only"):
        len(loader)


@pytest.mark.parametrize(("kind", "reads"), [(Numbers, 9), (Resumable, 5)])
def test_a_resume_uses_its_state_or_reads_past_what_was_given(kind, reads):
    first, second = (tfoo.make_loader(kind(9), 2) for _ in range(2))
    assert next(iter(first)).tolist() == [0, 1]  # a peek
    assert list(itertools.islice(first, 2))[1].tolist() == [2, 3]
    tfoo.save_checkpoint("last.pt", {"loader": first})
    tfoo.load_checkpoint("last.pt", {"loader": second})
    assert gathered(second) == [[4, 5], [6, 7], [8]]
    assert second.dataset.reads == reads
    assert gathered(second)[0] == [100, 101]
    other = tfoo.make_loader(kind(9), 2, num_workers=2)
    tfoo.load_checkpoint("last.pt", {"loader": other})
    with pytest.raises(ValueError, match="that of 1 workers, and num_workers is now 2"):
        iter(other)


@pytest.mark.parametrize("lengths", [(5, 1), (0, 3), (0, 0)])
@pytest.mark.parametrize("micro", [None, 1])
def test_presplit_drops_nothing_and_weighs_by_what_each_rank_has(lengths, micro):
    def work():
        rank = tfoo.get_rank()
        stream = range(10 * rank, 10 * rank + lengths[rank])
        data = type("Own", (IterableDataset,), {"__iter__": lambda _: iter(stream)})()
        loader, steps = tfoo.make_loader(data, 4, presplit=True, micro_batch_size=micro), []
        for step in loader:
            items, mean = [], 0
            for batch in step.micro_batches(torch.nn.Tanh()) if micro else [step]:
                items += loader.gather(batch).tolist()
                mean += tfoo.all_reduce(batch.double().mean().item() * loader.loss_weight)
            assert mean == pytest.approx(sum(items) / len(items))
            steps.append(sorted(items))
        return steps

    expected = {(5, 1): [[0, 1, 10], [2, 3], [4]], (0, 3): [[10, 11], [12]], (0, 0): []}
    assert tfoo.parallelize(2)(work)() == expected[lengths]


def test_a_presplit_checkpoint_has_every_ranks_position():
    def work(steps):
        loader = tfoo.make_loader(Resumable(3 + 4 * tfoo.get_rank()), 4, presplit=True)
        tfoo.load_checkpoint("last.pt", {"loader": loader})
        seen = [loader.gather(batch).tolist() for batch in itertools.islice(loader, steps)]
        tfoo.save_checkpoint("last.pt", {"loader": loader})
        return seen

    assert tfoo.parallelize(2)(work)(2) == [[0, 1, 0, 1], [2, 2, 3]]
    with pytest.raises(ValueError, match="depends on the world size"):
        work(1)
    assert tfoo.parallelize(2)(work)(9) == [[4, 5], [6]]


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream_is_the_same_on_two_ranks_and_after_a_resume(workers, shuffles):
    import datasets

    def work(steps, path):
        table = datasets.Dataset.from_dict({"x": range(23)})
        stream = table.to_iterable_dataset(num_shards=4)
        stream = (stream.shuffle(seed=0, buffer_size=5) if shuffles else stream).map(dict)
        loader = tfoo.make_loader(stream, 4, num_workers=workers)
        tfoo.load_checkpoint(path, {"loader": loader})
        batches = (batch for _ in range(loader.epoch, 2) for batch in loader)
        seen = [loader.gather(batch)["x"].tolist() for batch in itertools.islice(batches, steps)]
        tfoo.save_checkpoint(path, {"loader": loader})
        return seen

    whole, parallel = work(99, "whole.pt"), tfoo.parallelize(2)(work)
    assert sorted(itertools.chain(*whole)) == sorted([*range(23)] * 2)
    assert parallel(3, "parts.pt") + work(99, "parts.pt") == whole


@pytest.mark.integration
@pytest.mark.parametrize("data", [range(8), Numbers(8)], ids=["map-style", "a stream"])
def test_accelerate_gets_an_error_that_says_why(data):
    def work(prepares):
        import accelerate

        wrap = accelerate.Accelerator().prepare if prepares else accelerate.skip_first_batches
        return list(wrap(tfoo.make_loader(data, 2)))

    getattr(data, "set_epoch", int)(0)
    for prepares in (True, False):
        with pytest.raises(TypeError, match="make_loader's loader splits the data itself"):
            tfoo.parallelize(2)(work)(prepares)
