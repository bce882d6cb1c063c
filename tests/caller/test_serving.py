"""What a server needs of `Ranks`."""

import faulthandler
import gc
import http.client
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, is_alive, ones, script, start, until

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
@pytest.mark.usefixtures("start_method")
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
        assert "been recreated" in caught.value.__notes__[0]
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


@pytest.fixture
def server(monkeypatch):
    """The example's process, its ranks, and a function that opens a request."""

    def request(path, body=None):
        line = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        headers = {"Content-Type": "application/json"}
        line.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return line

    monkeypatch.setenv("TORCHFOO_WORLD_SIZE", "2")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with start(sys.executable, ROOT / "examples/serve.py", port) as process:
        try:
            assert any("Uvicorn running" in line for line in process.stdout)
            (agent,) = psutil.Process(process.pid).children()
            yield process, agent.children(), request
        finally:
            process.terminate()
            process.communicate()


def answer(line):
    with closing(line):
        response = line.getresponse()
        return response.status, json.loads(response.read())


@pytest.mark.integration
def test_the_server_finishes_its_requests_on_sigterm(server):
    process, ranks, request = server
    inputs = torch.rand(12, 4)
    expected = inputs @ torch.randn(8, 4, generator=torch.Generator().manual_seed(0)).T
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda x: answer(request("/predict", x))[1], inputs.tolist()))
    torch.testing.assert_close(torch.tensor(found), expected)
    assert answer(request("/predict", [1]))[0] == 422

    ranks[1].suspend()  # so that these requests stay in flight
    lines = [request("/predict", x) for x in inputs.tolist()]
    assert [answer(request("/health")) for _ in range(3)] == [(200, "ok")] * 3
    process.terminate()
    assert any("Waiting for connections to close" in line for line in process.stdout)
    ranks[1].resume()
    assert list(map(answer, lines)) == [(200, each) for each in found]
    assert "Application shutdown complete" in process.stdout.read()


@pytest.mark.integration
def test_the_servers_health_check_sees_a_dead_rank(server):
    _, ranks, request = server
    assert answer(request("/health"))[0] == 200
    ranks[1].kill()
    until(lambda: answer(request("/health"))[0] == 503, 20)
