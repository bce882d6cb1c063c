"""`workers_per_host` under a launcher that starts one process per host, as Kubeflow does."""

import re
import signal
import socket
import sys
import time

import pytest
from support import files, start, write

import torchfoo as tfoo

PODS = """
    import atexit, threading, warnings

    class Net(torch.nn.Linear):
        pass

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    def outcome(func, **options):
        try:
            return tfoo.parallelize(**{"workers_per_host": [1, 2], **options})(func)()
        except Exception as error:
            return f"{type(error).__name__}: {error.__cause__ or error}"

    def place():
        return pod, tfoo.get_rank(), tfoo.get_local_rank(), tfoo.all_reduce(1, "sum")

    def in_last(fault):
        return lambda: fault() if tfoo.get_rank() == 2 else tfoo.barrier()

    def flaky():
        assert tfoo.get_restart_count() or tfoo.get_rank() != 2
        return tfoo.all_reduce(1, "sum"), Net(1, 1), torch.ones(3_000_000)

    def count(model, log):
        for n in range(9):
            log(tfoo.get_rank())
            model.bias.data.fill_(tfoo.get_rank() + 5)
            yield n

    pod = os.environ["RANK"]
    warnings.filterwarnings("error", module="__main__")
    tfoo.launch(lambda: atexit.register(time.sleep, tfoo.get_rank()), workers_per_host=[1, 2])
    assert "world_size is 2, but workers_per_host" in outcome(int, world_size=2)
    places = tfoo.launch(place, workers_per_host=[1, 2])
    assert list(places) == [("0", 0, 0, 3), ("1", 1, 0, 3), ("1", 2, 1, 3)]
    assert list(tfoo.launch(place, workers_per_host=1 + int(pod), world_size=3)) == list(places)
    assert list(tfoo.launch(tfoo.get_local_world_size, workers_per_host=[1, 2])) == [1, 2, 2]
    os.environ["TORCHELASTIC_RESTART_COUNT"] = pod
    assert list(tfoo.launch(tfoo.get_restart_count, workers_per_host=[1, 2])) == [0, 1, 1]
    del os.environ["TORCHELASTIC_RESTART_COUNT"]
    total, net, big = outcome(flaky, max_restarts=1)
    assert (total, type(net), big.sum()) == (3, Net, 3_000_000)
    assert outcome(in_last(int)).startswith("WorkerStuckError: rank 2")
    assert "result can't be unpickled" in outcome(Unloadable)
    late = outcome(in_last(lambda: time.sleep(3600)), timeout=2)
    assert "in barrier" in late and "time.sleep(3600)" in late, late
    assert outcome(in_last(os.abort)).startswith("WorkerDiedError: rank 2")
    with tfoo.Ranks(workers_per_host=[1, 2]) as ranks:
        try:
            sys.exit(ranks.run(in_last(lambda: 1 / 0)) or 1)
        except ZeroDivisionError as error:
            assert error.__cause__.rank == 2
        try:
            sys.exit(ranks.run(id, threading.Lock() if pod == "1" else None))
        except (tfoo.LaunchError, TypeError) as error:
            assert {"0": "couldn't send this call", "1": "can't be pickled"}[pod] in str(error)
        logged = []
        for n in ranks.run(count, net, tfoo.on_caller(logged.append)):
            if n == 1:
                break
        assert net.bias.item() == 5 + int(pod)
        assert sorted(logged) == {"0": [0, 0], "1": [1, 1, 2, 2]}[pod]
        assert ranks.run(place) == places[0]
    kill_pod = tfoo.on_caller(lambda: os.kill(os.getpid(), 9))

    def slow_to_stop():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tfoo.barrier()
        return kill_pod() if tfoo.get_rank() else time.sleep(3600)

    print(outcome(slow_to_stop, grace_period=5))
"""


def test_two_pods():
    path = write(PODS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = ["WORLD_SIZE=2", "MASTER_ADDR=localhost", f"MASTER_PORT={probe.getsockname()[1]}"]
    pods = [start("env", f"RANK={n}", *job, sys.executable, path) for n in (0, 1)]
    outputs = [pod.communicate()[0] for pod in pods]
    assert [pod.returncode for pod in pods] == [0, -9], "\n".join(outputs)
    assert "WorkerDiedError" in outputs[0]
    assert "the launcher's process there has died" in outputs[0]


def test_a_live_group_cannot_fan_out():
    def nested(workers):
        return tfoo.parallelize(workers_per_host=workers)(tfoo.get_world_size)()

    assert tfoo.parallelize(2)(nested)(2) == 2
    with pytest.raises(ValueError, match="workers_per_host is 3, but the live group has 2"):
        tfoo.parallelize(2)(nested)(3)


def start_pods(source, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": probe.getsockname()[1]}
    job |= {"PET_NNODES": 2, "PET_NODE_RANK": "{pod}", **variables}
    words = [f"{name}={value}" for name, value in job.items()]
    path = write(source)
    return [start("env", *(w.format(pod=n) for w in words), sys.executable, path) for n in (0, 1)]


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "older", [{}, {"RANK": "{pod}", "WORLD_SIZE": 4}], ids=["Trainer", "older"]
)
def test_kubeflows_pods_form_one_world(older):
    source = """
        with tfoo.Ranks() as ranks:
            print(ranks.run(tfoo.all_reduce, 1, "sum"), sum(ranks.map(abs, range(100))))
    """
    pods = start_pods(source, PET_NPROC_PER_NODE=2, **older)
    assert [pod.communicate()[0] for pod in pods] == ["4 4950\n"] * 2


@pytest.mark.cpu
def test_a_lone_pod_takes_its_number_of_ranks_as_a_default(monkeypatch):
    for name, value in {"NNODES": "1", "NODE_RANK": "0", "NPROC_PER_NODE": "2"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    assert [tfoo.parallelize(n)(tfoo.get_world_size)() for n in (None, 1, 3)] == [2, 1, 3]


@pytest.mark.cpu
@pytest.mark.slow
def test_ctrl_c_on_one_host_shows_every_hosts_ranks():
    source = """
        def work():
            open(f"started-{tfoo.get_rank()}", "w").close()
            if tfoo.get_rank() < 2:
                time.sleep(3600)  # near
            time.sleep(3600)  # far
        tfoo.launch(work)
    """
    pods = start_pods(source, PET_NPROC_PER_NODE=2)
    files("started-*", 4)
    time.sleep(1)  # for each host to hear that the other's ranks run
    pods[0].send_signal(signal.SIGINT)
    for pod in pods:
        assert re.search(
            r"(?s)KeyboardInterrupt: .*# near.*ranks 2, 3:.*# far", pod.communicate()[0]
        )


@pytest.mark.gpu(2)
@pytest.mark.slow
def test_two_processes_on_one_gpu_are_told_so():
    for pod in start_pods(
        "tfoo.launch(print)", CUDA_VISIBLE_DEVICES="0,1", PET_NPROC_PER_NODE="gpu"
    ):
        assert re.search("ranks 0, 1, 2, 3 on .* would share a GPU", pod.communicate()[0])
