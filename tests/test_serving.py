"""What a server needs of `Ranks`."""

import faulthandler
import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from support import is_alive, ones, script, until

import torchfoo as tfoo


@pytest.mark.parametrize("victim", ["rank", "agent", "rank in a map"])
def test_closed_turns_true_with_no_call(victim):
    with tfoo.Ranks(2) as ranks:
        pids = ranks.run(lambda: tfoo.all_gather((os.getpid(), os.getppid())))
        results = ranks.map(abs, range(9999))
        assert "map" not in victim or next(results) == 0
        assert not ranks.closed
        os.kill(pids[1][victim == "agent"], signal.SIGKILL)
        until(lambda: ranks.closed, 20)
        cause = "agent on .* was lost" if victim == "agent" else "rank 1 .*SIGKILL"
        with pytest.raises(RuntimeError, match=cause):
            ranks.run(int)
        until(lambda: not is_alive(pids[0][0]), 20)


def test_a_handler_in_c_works_during_a_call_and_after_it():
    def signal_caller(pid):
        os.kill(pid, signal.SIGUSR1)
        until(Path("dump").read_text)

    with open("dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False)
        try:
            tfoo.launch(signal_caller, (os.getpid(),), world_size=1)
            os.kill(os.getpid(), signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert Path("dump").read_text().count("most recent call first") == 2


@pytest.mark.slow
def test_a_fork_cannot_use_the_ranks_or_harm_them():
    source = """
        def count():
            yield from range(9)

        decorated = tfoo.parallelize(2)(count)()
        with tfoo.Ranks(2) as ranks:
            kept, paused, results = ranks.keep(int, 7), ranks.run(count), ranks.map(abs, range(999))
            assert next(decorated) == next(paused) == next(results) == 0
            if not (child := os.fork()):
                for use in kept.get, decorated.__next__, lambda: list(results):
                    try:
                        use()
                    except RuntimeError as error:
                        print(ranks.closed, error)
                del kept, paused
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert (kept.get(), next(paused), next(decorated), sum(results)) == (7, 1, 1, 498501)
    """
    done = script(source)
    assert done.stdout.count("True these ranks have ended: this process is a fork") == 3
    assert done.stderr == ""


def test_new_meshes_work_after_the_group_is_remade():
    def step():
        from torch.distributed.fsdp import fully_shard

        device, names = tfoo.current_device().type, ("copy", "shard")
        mesh = torch.distributed.init_device_mesh(device, (1, 2), mesh_dim_names=names)
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        model(ones(2, 4)).sum().backward()
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().item()

    with tfoo.Ranks(2) as ranks:
        ranks.run(lambda: [torch.distributed.new_group() for _ in range(3)] and None)
        before = ranks.run(step)
        with pytest.raises(ZeroDivisionError) as caught:
            ranks.run(lambda: 1 / 0 if tfoo.get_rank() else tfoo.barrier())
        assert "made afresh" in caught.value.__notes__[0]
        assert ranks.run(step) == before


def test_dropping_many_kept_objects_takes_few_collections():
    def collections():
        time.sleep(0.1)
        return gc.get_stats()[2]["collections"]

    with tfoo.Ranks(2) as ranks:
        many = [ranks.keep(list) for _ in range(100)]
        before = ranks.run(collections)
        del many
        assert 1 <= ranks.run(collections) - before < 20


def test_reprs_and_misuse():
    with tfoo.Ranks(2) as ranks:
        kept = ranks.keep(torch.nn.Linear, 1, 1)
        assert repr(ranks) == "<Ranks: 2 ranks>"
        assert (
            repr(kept)
            == ranks.run(repr, [kept])[1:-1]
            == "<Kept: what Linear returned, on 2 ranks>"
        )
        for misuse in kept, lambda: [*kept], lambda: kept[0], lambda: ranks.run(kept):
            with pytest.raises(TypeError, match=r"ranks\.run\(.*\.get\(\)"):
                misuse()
        with pytest.raises(AttributeError, match=r"'weight'.*ranks\.run\(.*\.get\(\)"):
            _ = kept.weight
    assert repr(ranks) == "<Ranks: 2 ranks, closed>"
