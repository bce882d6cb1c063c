"""The write-back changes only what the call has changed, and never leaves a rank's share."""

import gzip
import io
import math
import signal
import threading
import types
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import torchfoo as tfoo

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
Box = types.SimpleNamespace


@pytest.fixture
def ranks(shared_ranks):
    return shared_ranks(2)


class WithoutBulk:
    def __init__(self):
        self.steps, self.history, self.cache, self.words = 0, [0.9], {"a": 1}, ["a"]
        self.index = {"a": 0}

    def __getstate__(self):
        return {**vars(self), "history": None, "cache": {}}

    def fit(self):
        self.steps += 1
        self.words.append("b")
        self.index["b"] = 1


class WithSetState(WithoutBulk):
    def __getstate__(self):
        return self.steps, list(self.words)

    def __setstate__(self, state):
        self.steps, self.words = state
        self.history, self.cache = [], {}
        self.index = {word: at for at, word in enumerate(self.words)}


class WithOwnList(WithSetState):
    def __getstate__(self):
        return self.steps, self.words


@pytest.mark.parametrize("kind", [WithoutBulk, WithSetState, WithOwnList])
def test_fields_that_pickling_leaves_out_survive(ranks, kind):
    trainer, plain = kind(), kind()
    held = dict(vars(trainer))
    ranks.run(trainer.fit)
    plain.fit()
    assert vars(trainer) == vars(plain)
    assert [name for name in held if getattr(trainer, name) is not held[name]] == ["steps"]


def test_a_frame_that_shares_memory_is_left_alone(ranks):
    pandas = pytest.importorskip("pandas", minversion="3")

    def clean(frame, *_):
        frame.loc[0, "a"] = 9.0

    for is_passed in (False, True):
        raw = pandas.DataFrame({"a": [0.0, 1.0], "b": [2.0, 3.0]})
        work = raw.rename(columns={"b": "c"})
        ranks.run(clean, work, raw if is_passed else None)
        assert (raw.a.tolist(), work.a.tolist()) == ([0, 1], [9, 1])


def every_other(data):
    return data[tfoo.get_rank() :: 2]


SHARES = {
    "a list": (lambda: [*range(8)], every_other),
    "records": (lambda: [{"id": n} for n in range(8)], every_other),
    "a dict": (lambda: dict.fromkeys("abcd"), lambda old: dict(every_other([*old.items()]))),
    "an array": (lambda: numpy.arange(8.0), every_other),
    "a shard's copy": (lambda: torch.arange(8.0), lambda old: tfoo.shard(old).clone()),
    "a subset": (
        lambda: TensorDataset(torch.arange(8)),
        lambda old: Subset(old, every_other(range(8))),
    ),
    "a new data set": (
        lambda: TensorDataset(torch.arange(8)),
        lambda old: TensorDataset(every_other(old.tensors[0])),
    ),
}


@pytest.mark.parametrize(("make", "take_share"), SHARES.values(), ids=SHARES)
def test_the_caller_keeps_data_of_which_rank_zero_has_a_part(ranks, make, take_share):
    def fit(self):
        self.data = take_share(self.data)
        self.steps += 1

    self = Box(data=(data := make()), steps=0)
    with pytest.warns(RuntimeWarning, match=r"changed self\.data in .* caller keeps") as told:
        ranks.run(fit, self)
    assert (self.data is data, self.steps, len(told)) == (True, 1, 1)


def test_it_keeps_it_in_a_generator_and_after_an_error_too(ranks):
    def fit(data):
        del data[1 - tfoo.get_rank() :: 2]
        yield
        data.pop(0)
        raise KeyError

    data = [*range(8)]
    with pytest.warns(RuntimeWarning, match="caller keeps"), pytest.raises(KeyError):
        list(ranks.run(fit, data))
    assert data == [*range(8)]


def test_a_part_that_all_ranks_agree_on_comes_back(ranks):
    def halve(self):
        self.pool = sorted(tfoo.all_concat(tfoo.shard(self.pool)))[:4]

    ranks.run(halve, self := Box(pool=[*range(8)]))
    assert self.pool == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make", [dict, lambda: [None] * 4, lambda: numpy.zeros(4), lambda: torch.zeros(4)]
)
def test_a_result_that_each_rank_fills_in_is_named(ranks, make):
    def score(scores):
        for item in tfoo.shard(range(4)):
            scores[item] = item + 1

    with pytest.warns(
        RuntimeWarning, match="changed scores in .* all_reduce or all_concat"
    ) as told:
        ranks.run(score, make())
    assert len(told) == 1


def test_what_ranks_may_differ_in_comes_back_quietly(ranks):
    def fit(self):
        self.device = tfoo.current_device()
        self.loader = tfoo.make_loader(torch.arange(8.0).view(8, 1), 4, shuffle=True)
        for batch in self.loader:
            self.model.to(self.device)(batch.to(self.device)).square().sum().backward()
            self.optimizer.step()
        self.rng.random(1 + tfoo.get_rank())
        self.log = ["made"] if tfoo.get_rank() == 0 else None
        if tfoo.get_rank() == 0:
            self.history.append(1)

    model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
    self = Box(model=model, rng=numpy.random.default_rng(), history=[])
    self.optimizer = torch.optim.Adam(model.parameters())
    ranks.run(lambda self: (fit(self), tfoo.barrier()), self)
    assert (self.history, self.log) == ([1], ["made"])


def test_torchs_settings_come_back(ranks):
    try:
        ranks.run(torch.set_default_dtype, torch.float64)
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert ranks.run(torch.get_default_dtype) is torch.float32


def test_a_signals_handler_runs_only_when_all_is_written(ranks):
    class Interrupting:
        def __setstate__(self, state):
            vars(self).update(state)
            if not tfoo.is_distributed():
                signal.raise_signal(signal.SIGVTALRM)

    def change(first, second):
        first.steps = second.steps = 1

    def time_out(*_):
        raise TimeoutError

    first, second = Interrupting(), Interrupting()
    first.steps = second.steps = 0
    before = signal.signal(signal.SIGVTALRM, time_out)
    try:
        with pytest.raises(TimeoutError):
            ranks.run(change, first, second)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert (first.steps, second.steps, ranks.run(abs, -1)) == (1, 1, 1)


@pytest.mark.parametrize("only_appends", [True, False])
def test_another_threads_append_is_kept_or_named(ranks, recwarn, only_appends):
    def work(rows):
        Path("begun").touch()
        while not Path("appended").exists():
            tfoo.get_rank()
        rows.insert(len(rows) if only_appends else 0, "rank")

    def append():
        while not Path("begun").exists():
            tfoo.get_rank()
        rows.append("thread")
        Path("appended").touch()

    rows = ["old"]
    (thread := threading.Thread(target=append)).start()
    ranks.run(work, rows)
    thread.join()
    if only_appends:
        assert (rows, recwarn.list) == (["old", "thread", "rank"], [])
    else:
        assert "both rank 0 and the caller have changed rows" in str(recwarn.pop().message)


def test_a_lazy_layer_keeps_its_dtype(ranks):
    layer = nn.LazyBatchNorm1d(dtype=torch.float64)
    assert ranks.run(lambda: {layer.weight.dtype, layer.running_mean.dtype}) == {torch.float64}


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_text_files_offsets_hold_in_both_directions(ranks, opener):
    def look(file, offset):
        file.seek(offset)
        return file.readline(), file.tell()

    with opener("text", "wt", encoding="utf-8") as file:
        file.write("é0\r\né1\r\né2\r\né3\r\n")
    with opener("text", "rt", encoding="utf-8") as file:
        file.readline()
        line, offset = ranks.run(look, file, file.tell())
        assert (line, file.tell(), file.readline()) == ("é1\n", offset, "é2\n")


def test_plain_objects_go_both_ways_at_every_yield(ranks):
    def train(self):
        while True:
            self.step += 1
            self.history.append({"step": self.step})
            self.scores[0] += 1
            self.config.get("extra", []).append(self.step)
            yield tfoo.all_gather((self.config["lr"], len(self.history), self.scores[1]))

    self = Box(step=0, history=[], config={"lr": 1}, scores=numpy.zeros(2), data=[[]] * 100_000)
    values = ranks.run(train, self)
    assert (next(values), self.step, self.history) == ([(1, 1, 0)] * 2, 1, [{"step": 1}])
    self.config.update(lr=2, extra=(extra := []))
    self.history.append("validated")
    self.scores[1] = 5
    assert (next(values), extra, self.scores[0]) == ([(2, 3, 5)] * 2, [2], 2)
    extra.clear()
    next(values)
    assert (self.config["extra"] is extra, extra, self.history[-1]) == (True, [3], {"step": 3})
    self.data.append(1)
    with pytest.warns(RuntimeWarning, match=r"changed self\.data while the generator was paused"):
        values.close()


def test_reading_a_buffer_that_a_generator_writes_is_no_conflict(ranks):
    def train(log):
        yield log.write("done")

    log = io.StringIO()
    assert (list(ranks.run(train, log)), log.getvalue()) == ([4], "done")


def test_settings_assigned_in_a_yielded_value_reach_every_rank(ranks):
    def train(seen):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=8)
        state = Box(
            history=[{} for _ in range(2000)], flags={"best": math.nan}, optimizer=optimizer
        )
        while not hasattr(state, "stop"):
            seen.append(tfoo.all_gather(optimizer.param_groups[0]["lr"]))
            yield len(seen), state
        seen.append(tfoo.all_gather(state.flags["best"]))

    seen = []
    for step, state in ranks.run(train, seen):
        state.optimizer.param_groups[0]["lr"] /= 2
        state.flags["best"] = step
        if step > 1:
            state.stop = True
    assert seen == [[8, 8], [4, 4], [2, 2]]


def test_tidying_a_yielded_value_leaves_each_rank_its_own_data(ranks):
    def train():
        rank = tfoo.get_rank()
        metrics = {"total": rank + 0.25, "rows": [rank, -1], "loss": torch.ones(()), "extra": {}}
        yield metrics if rank < 1 else metrics | {"extra": None}
        yield metrics
        yield tfoo.all_gather(metrics)

    values = ranks.run(train)
    next(values)["extra"]["seen"] = True
    metrics = next(values)
    metrics["total"] = round(metrics["total"])
    metrics["rows"].sort()
    metrics["train/loss"] = metrics.pop("loss")
    assert next(values) == [
        {"total": 0, "rows": [0, -1], "loss": 1, "extra": {"seen": True}},
        {"total": 1.25, "rows": [1, -1], "loss": 1, "extra": {}},
    ]
    values.close()


def test_what_a_generator_replaces_at_each_yield_is_freed(ranks):
    def train(self):
        while True:
            self.last = {"batch": torch.ones(3)}
            yield

    self = Box()
    values = ranks.run(train, self)
    next(values), next(values)
    first = weakref.ref(self.last["batch"])
    for _ in range(5000):
        if next(values) or first() is None:
            break
    assert first() is None
    values.close()


def test_a_change_shows_in_a_dict_that_shares_its_keys_with_another(ranks):
    """CPython stores such a dict's values in the order of the other one's keys."""

    class Point:
        pass

    first, second = Point(), Point()
    first.x, first.y = 1, 2
    second.y, second.x = 2, 1

    def steps(values):
        yield
        yield dict(values)

    running = ranks.run(steps, vars(second))
    next(running)
    second.x, second.y = 2, 1
    assert list(running) == [{"y": 1, "x": 2}]
