"""What rank 0 changes comes back to the caller's objects. mirror/programs.txt has more cases."""

import copy
import gc
import itertools
import os
import signal
import threading
import time
import types
import weakref
from pathlib import Path

import numpy
import parity
import psutil
import pytest
import support
import torch
from torch import nn

import torchfoo as tfoo

MIB = 1 << 20
on_two = tfoo.parallelize(2)


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.data = torch.randn(8, 2, dtype=torch.double)
        self.history = []

    def fit(self):
        self.device = tfoo.current_device()
        self.ddp = tfoo.make_ddp(self.model)
        for _ in range(3):
            self.optimizer.zero_grad()
            loss = self.ddp(tfoo.shard(self.data).to(self.device)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.history.append(tfoo.all_reduce(loss.item()))
        return self


def test_a_trainer_goes_on_from_call_to_call_as_in_plain_calls(start_method):
    trainer, plain = Trainer(), None
    plain = copy.deepcopy(trainer)
    parameters = list(trainer.model.parameters())
    for _ in range(2):
        assert on_two(Trainer.fit)(trainer) is trainer
        plain.fit()
    assert all(a is b for a, b in zip(trainer.model.parameters(), parameters, strict=True))
    assert trainer.ddp is trainer.model
    assert trainer.device == torch.device("cpu")
    assert trainer.history == pytest.approx(plain.history)
    for name in ("model", "optimizer"):
        found, expected = (getattr(each, name).state_dict() for each in (trainer, plain))
        torch.testing.assert_close(found, expected, check_device=False)


def test_launch_gives_rank_zeros_argument_itself_and_copies_of_the_others():
    def note(ranks):
        ranks.append(tfoo.get_rank())
        return ranks

    first, second = tfoo.launch(note, (ranks := [],), world_size=2)
    assert first is ranks
    assert (first, second) == ([0], [1])


def test_with_in_place_false_nothing_comes_back():
    def note(ranks):
        ranks.append(tfoo.get_rank())
        return ranks

    assert tfoo.parallelize(2, in_place=False)(note)(ranks := []) == [0]
    assert ranks == []


def test_installed_modules_globals_stay():
    def change():
        torch.hub.READ_DATA_CHUNK = 1

    before = torch.hub.READ_DATA_CHUNK
    on_two(change)()
    assert before == torch.hub.READ_DATA_CHUNK


def test_what_rank_zero_leaves_alone_is_not_written():
    state = types.SimpleNamespace(mine=0, theirs=0, table={}, small=torch.zeros(2))
    state.large, state.array = torch.zeros(MIB), numpy.zeros(MIB)

    @tfoo.on_caller
    def meanwhile():
        state.mine = state.table["mine"] = state.small[0] = state.large[9] = state.array[9] = 1

    def work(state):
        tfoo.rank_zero_only(meanwhile)()
        state.theirs = state.table["theirs"] = (
            state.large.to(tfoo.current_device()).sum().item() + 2
        )

    on_two(work)(state)
    assert (state.mine, state.theirs, state.table) == (1, 2, {"mine": 1, "theirs": 2})
    assert state.small.sum() == state.large.sum() == state.array.sum() == 1


def test_if_both_change_one_thing_rank_zero_wins_with_a_warning():
    state = types.SimpleNamespace(step=0, agreed=0, history=[0], weight=torch.zeros(1))

    def change(state, value):
        state.step, state.agreed = value, 5
        state.history.insert(0, value)
        state.weight += value

    meanwhile = tfoo.rank_zero_only(tfoo.on_caller(lambda: change(state, 1)))
    with pytest.warns(RuntimeWarning, match="both rank 0 and the caller") as told:
        on_two(lambda state: (meanwhile(), change(state, 2)))(state)
    assert (state.step, state.history, state.weight) == (2, [2, 0], 2)
    (text,) = (str(each.message) for each in told)
    assert "changed state.step, state.history, state.weight;" in text
    assert "agreed" not in text


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_only_what_cannot_travel_is_left_out_and_one_warning_names_it():
    def work(state):
        state.lock, state.file, state.broken = threading.Lock(), open("log", "a"), Unloadable()  # noqa: SIM115
        state.items += [1, (n for n in "ab"), 2]
        state.table.update(good=1, bad=threading.Lock())
        state.weight += 1
        return "done"

    state = types.SimpleNamespace(lock="old", items=[], table={}, weight=torch.zeros(1))
    with pytest.warns(RuntimeWarning, match="can't come back") as told:
        assert on_two(work)(state) == "done"
    assert vars(state) == {"lock": "old", "items": [1, 2], "table": {"good": 1}, "weight": 1}
    (text,) = (str(each.message) for each in told)
    for name in (".lock", ".file", ".broken", ".items[...]", ".table['bad']"):
        assert f"SimpleNamespace{name} (" in text
    assert told[0].filename == __file__


def test_an_argument_that_cannot_be_changed_in_place_is_named():
    with pytest.warns(RuntimeWarning, match=r"argument 0 \(.*it can't be changed in place"):
        assert on_two(next)(iter({1, 2})) == 1


def test_a_loaders_persistent_workers_stay_behind_in_silence(recwarn):
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    assert on_two(lambda loader: len(list(loader)))(loader) == 2
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_state_comes_back_though_the_result_cannot():
    def work(history):
        history.append(1)
        return threading.Lock()

    with pytest.raises(TypeError, match="the result can't be pickled"):
        on_two(work)(history := [])
    assert history == [1]


@pytest.mark.parametrize("failing", [0, 1, "ctrl-c"])
def test_state_comes_back_after_a_failure(failing):
    caller = os.getpid()

    def work(history):
        history.append(1)
        tfoo.barrier()
        if tfoo.get_rank() == failing:
            raise ZeroDivisionError
        if failing == "ctrl-c" and tfoo.get_rank() == 0:
            os.kill(caller, signal.SIGINT)
        time.sleep(60)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt if failing == "ctrl-c" else ZeroDivisionError):
            on_two(work)(history := [])
    finally:
        signal.signal(signal.SIGINT, before)
    assert history == [1]


def test_a_note_says_that_nothing_has_come_back_from_a_dead_rank():
    with pytest.raises(tfoo.WorkerDiedError) as caught:
        on_two(lambda history: tfoo.barrier() or os._exit(3))([])
    assert "rank 0 couldn't send it" in caught.value.__notes__[0]


def test_only_the_last_attempt_counts_after_a_restart():
    def work(state):
        state["attempts"].append(tfoo.get_restart_count())
        state["weight"] += 1
        if tfoo.get_restart_count() == 0:
            state["failed"] = True
            raise ZeroDivisionError

    state = {"attempts": [], "weight": torch.zeros(1)}
    tfoo.parallelize(2, max_restarts=1)(work)(state)
    assert state == {"attempts": [1], "weight": 1}


@pytest.mark.parametrize(
    "kind", [torch.tensor, numpy.array, list, lambda x: torch.utils.data.Subset(x, x)]
)
def test_an_attribute_that_holds_a_shard_keeps_the_whole(kind, recwarn):
    def fit(self):
        self.data = tfoo.shard(self.data)
        self.loader = torch.utils.data.DataLoader(self.data)
        self.seen += tfoo.all_reduce(len(self.data), "sum")

    self = types.SimpleNamespace(data=(data := kind([*range(6)])), seen=0)
    for _ in range(2):
        on_two(fit)(self)
    assert (self.data is data, self.seen, hasattr(self, "loader")) == (True, 12, False)
    assert not recwarn.list


def test_training_a_module_whose_averaging_has_ended_is_an_error():
    def fit(self, trains=True):
        if not hasattr(self, "ddp"):
            self.ddp = tfoo.make_ddp(self.model)
        loss = self.ddp.to(tfoo.current_device())(support.ones())
        if trains:
            loss.backward()
            torch.optim.SGD(self.ddp.parameters()).step()

    self = types.SimpleNamespace(model=nn.Linear(1, 1))
    on_two(fit)(self)
    on_two(fit)(self, trains=False)
    with pytest.raises(RuntimeError, match=r"Linear was passed to make_ddp in an earlier call"):
        on_two(fit)(self)
    del self.ddp
    on_two(fit)(self)


def test_the_device_is_each_ranks_own_in_a_later_call():
    self = types.SimpleNamespace(chosen=torch.device("cpu"))
    on_two(lambda self: setattr(self, "device", tfoo.current_device()))(self)
    assert self.device == torch.device("cpu")

    def look(self):
        return self.device is tfoo.current_device(), self.chosen is tfoo.current_device()

    assert list(tfoo.launch(look, (self,), world_size=2)) == [(True, False)] * 2


def test_a_module_may_be_converted_by_swapping_its_tensors():
    def convert(model):
        torch.__future__.set_swap_module_params_on_conversion(True)
        model.double()

    on_two(convert)(model := nn.Linear(1, 1))
    assert model.weight.dtype == torch.double


def test_ranks_run_brings_back_all_but_modules_globals():
    with parity.new_script() as script:
        script('''
            module("lazy", """
                CACHE, COUNT, net = {}, 0, torch.nn.Linear(1, 1)
                def load():
                    global COUNT
                    COUNT, CACHE[tfoo.get_rank()] = COUNT + 1, "loaded"
                    return COUNT, tfoo.all_gather(CACHE)
            """)
            import lazy
            STEP, history = 0, []
            def work(net):
                global STEP
                STEP += 1
                history.append(STEP)
                net.bias.data += 1
                return lazy.load()
            nn.init.zeros_(lazy.net.bias)
            with tfoo.Ranks(2) as ranks:
                ranks.run(work, lazy.net)
                assert ranks.run(work, lazy.net) == (2, [{0: "loaded"}, {1: "loaded"}])
                ranks.keep(history.append, "kept")
                list(ranks.map(history.append, ["mapped"]))
            assert (STEP, history, lazy.net.bias, lazy.COUNT, lazy.CACHE) == (2, [1, 2], 2, 0, {})
        ''')


def test_live_ranks_hold_nothing_of_a_call_that_has_ended():
    def note(model):
        torch.optim.SGD(model.parameters())  # which imports torch's sharded tensors
        support.noted = weakref.ref(model)

    def is_freed():
        gc.collect()
        return tfoo.all_gather(support.noted() is None)

    with tfoo.Ranks(2) as ranks:
        ranks.run(note, model := nn.Linear(1, 1))
        kept = ranks.keep(is_freed)
        assert kept.get() == [True, True]
        model = weakref.ref(model)
        assert model() is None


def test_a_data_set_that_is_only_read_is_not_copied_again():
    def private():
        return psutil.Process().memory_full_info().uss

    def memory_files():
        names = [path for path in Path("/proc/self/fd").iterdir() if "memfd" in str(path.resolve())]
        return sum(path.stat().st_size for path in names)

    def read(tensor, array):
        tensor.sum(), array.sum()
        for _ in itertools.count():
            yield private(), memory_files()

    tensor, array = torch.ones(32 * MIB), numpy.ones(16 * MIB)
    with tfoo.Ranks(2, devices="cpu") as ranks:
        in_rank, in_caller = ranks.run(private), private()
        values = ranks.run(read, tensor, array)
        next(values)
        assert tensor[0] == 1  # which fetches
        assert next(values)[0] - in_rank < 64 * MIB
        assert private() - in_caller < 64 * MIB
        assert memory_files() < (256 + 8) * MIB


def test_a_ranks_share_of_the_data_does_not_become_every_ranks():
    with parity.new_script() as script:
        script("""
            module("shares", "DATA = list(range(4))[tfoo.get_rank() :: tfoo.get_world_size()]")
            import shares, types
            from torch.utils import data
            def fit(self):
                shares.DATA.reverse()
                self.loader = self.loader or data.DataLoader(
                    range(4), sampler=data.DistributedSampler(range(4), shuffle=False)
                )
                return tfoo.all_gather([sorted(shares.DATA), torch.cat([*self.loader]).tolist()])
            self = types.SimpleNamespace(loader=None)
            for _ in range(2):
                assert tfoo.parallelize(2)(fit)(self) == [[[0, 2]] * 2, [[1, 3]] * 2]
            assert shares.DATA == [0, 1, 2, 3]
        """)


def test_another_ranks_result_that_cannot_be_unpickled_loses_no_change():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    def work(seen):
        seen.append(1)
        return Unreadable() if tfoo.get_rank() else None

    with pytest.raises(TypeError, match="rank 1's result can't be unpickled"):
        tfoo.launch(work, (seen := [],), world_size=2)
    assert seen == [1]
