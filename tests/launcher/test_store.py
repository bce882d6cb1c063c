"""Under a launcher: what the ranks trust of their store, and how much they ask of it."""

import collections
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from support import run, torchrun, write

import torchfoo as tfoo
from torchfoo._launcher.exchange import Exchange
from torchfoo._launcher.peers import Peers
from torchfoo._protocol.messages import Effects, Payload, Returned
from torchfoo._protocol.progress import Progress, Wait
from torchfoo._system import network
from torchfoo._system.signing import Signer
from torchfoo._watch import waits


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_only_what_was_signed_under_that_name_is_unpickled():
    signer = Signer(b"key")
    assert signer.loads("a", signer.dumps("a", [1])) == [1]
    for data in (
        signer.dumps("b", Trap()),
        Signer(b"other").dumps("a", Trap()),
        pickle.dumps(Trap()),
    ):
        with pytest.raises(tfoo.LaunchError, match="has written to their store"):
            signer.loads("a", data)
    assert not os.listdir()


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.leaves_files
@pytest.mark.parametrize("options", ["", "backend='none'"])
def test_nothing_that_is_found_in_the_store_is_run(options):
    """Once the function starts, all that a rank reads from the store is a hostile pickle."""
    source = f"""
        import pickle, torch.distributed as dist

        class Trap:
            def __reduce__(self):
                return os.mkdir, ("sprung",)

        def train():
            if not dist.is_initialized():
                dist.init_process_group("gloo")
            ddp = tfoo.make_ddp(torch.nn.Linear(1, 1))
            optimizer = torch.optim.SGD(ddp.parameters(), lr=1)
            trap = pickle.dumps(Trap())
            dist.Store.get = lambda *_: open("read", "w") and trap
            dist.Store.multi_get = lambda self, keys: [trap] * len(keys)
            for step in range(5):
                time.sleep(3 * tfoo.get_rank() * (step == 4))
                ddp(torch.rand(1)).backward()
                optimizer.step()

        tfoo.parallelize({options})(train)()
    """
    done = run(*torchrun("--nproc-per-node=2"), write(source), check=False)
    assert "has written to their store" in done.stderr
    assert (Path("read").exists(), Path("sprung").exists()) == (True, False)


class Counted:
    """A real store, whose keys and bytes read are counted."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def clone(self):
        return Counted(self._store.clone(), self._counts)

    def __getattr__(self, name):
        def request(key, *args):
            answer = getattr(self._store, name)(key, *args)
            answers = answer if isinstance(answer, list) else [answer]
            self._counts["requests"] += 1
            self._counts["bytes"] += sum(len(each) for each in answers if isinstance(each, bytes))
            return answer

        return request


def load_of(size, monkeypatch):
    """Count the requests of threads that stand for ranks, as they wait and as they end a call."""
    listener = network.listen(network.LOOPBACK, 0)
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        network.LOOPBACK,
        port,
        None,
        True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    counts, ticks = collections.Counter(), collections.Counter()

    def sample(watch, is_finished):
        rank = watch._rank
        ticks[rank] += 1
        wait = Wait([0], "0", "gloo", 1, timeout=600, seconds=time.monotonic() - began)
        return Progress(rank, {"0": {"gloo": int(rank > 0)}}, (wait,) * (rank > 0), rank > 0)

    def join(rank):
        store = Counted(server, counts)
        peers = Peers(store, Signer(b"key"), ["host"] * size, [None] * size, rank, 10)
        return peers, Exchange(peers, store, rank, reusable=True)

    def end_call(rank):
        together.wait()
        progress = Progress(rank, {"0": {"gloo": 1}}, finished=True)
        own = Returned(rank, progress, Effects(), None if rank else Payload(b"value"), False)
        return (
            ranks[rank][1].end_step(own, progress, all_may_be_large=False).outcomes[0].value.content
        )

    monkeypatch.setattr(waits.Watch, "sample", sample)
    began, together = time.monotonic(), threading.Barrier(size)
    with ThreadPoolExecutor(size) as pool:
        ranks = list(pool.map(join, range(size)))
        counts.clear()
        ticks.clear()
        time.sleep(3)
        list(pool.map(lambda each: each[0].close(), ranks))
        waiting = {name: count * size / ticks.total() for name, count in counts.items()}
        counts.clear()
        assert set(pool.map(end_call, range(size))) == {b"value"}
    return waiting, dict(counts)


@pytest.mark.slow
def test_the_stores_load_grows_no_faster_than_the_world(monkeypatch):
    (few, few_ending), (many, many_ending) = load_of(8, monkeypatch), load_of(80, monkeypatch)
    print("in a tick:", few, many, "at a call's end:", few_ending, many_ending)
    assert many["requests"] < 15 * few["requests"]
    assert many["bytes"] < 30 * few["bytes"]  # it would be 100 times
    assert many_ending["bytes"] < 15 * few_ending["bytes"]
