"""Which GPUs ranks get, on make-believe ones."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import files, warm_agents

import torchfoo as tfoo
from torchfoo._cluster import cpu_cores

pytestmark = pytest.mark.usefixtures("eight_gpus")


def own_gpu():
    device = tfoo.current_device()
    return (
        "cpu"
        if device.type == "cpu"
        else os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
    )


def view():
    return own_gpu(), os.environ["CUDA_VISIBLE_DEVICES"]


def test_devices_chooses_the_gpus_and_the_world_size():
    def look(**options):
        return list(tfoo.launch(view, **options))

    assert look(devices="3,2", backend="gloo") == [("d", "d,c"), ("c", "d,c")]
    assert look(devices="cpu", world_size=2) == [("cpu", "")] * 2
    assert look(devices="cpu") == [("cpu", "")]
    assert look(world_size=1, backend="gloo") == [("a", "a,b,c,d,e,f,g,h")]
    assert tfoo.parallelize(devices="cuda:5")(view)() == ("f", "f")
    assert tfoo.parallelize(devices="cpu")(view)() == ("cpu", "")
    with pytest.raises(ValueError, match=r"devices has GPU 8, but those on \S+ are \[0, 1, .*7\]"):
        tfoo.launch(Path("started").touch, devices=[0, 8])
    assert not os.listdir()


def test_a_repeated_index_shares_a_gpu_as_if_between_hosts():
    def look():
        return own_gpu(), torch.distributed.get_backend(), os.environ["NCCL_HOSTID"]

    gpus, backends, hosts = zip(*tfoo.launch(look, devices=[1, 1, 0]), strict=True)
    assert (gpus, set(backends), len(set(hosts))) == (("b", "b", "a"), {"gloo"}, 3)


@pytest.mark.slow
def test_calls_from_threads_take_separate_gpus_and_keep_their_warm_processes():
    def work(turn):
        Path(f"{turn}-{os.getpid()}").touch()
        files(f"{turn}-*", 8)
        return own_gpu(), torch.get_num_threads(), os.getppid()

    def both(turn):
        with ThreadPoolExecutor(4) as pool:
            calls = [
                pool.submit(tfoo.launch, work, [turn], world_size=2, backend="gloo") for _ in "1234"
            ]
        return [list(zip(*call.result(), strict=True)) for call in calls]

    tfoo.shutdown()
    first, second = both("first"), both("second")
    for calls in (first, second):
        assert sorted(gpus for gpus, _, _ in calls) == [tuple(p) for p in ("ab", "cd", "ef", "gh")]
        assert max(max(threads) for _, threads, _ in calls) <= max(cpu_cores.usable_cores() // 8, 1)
        assert {agents[0] for _, _, agents in calls} == set(warm_agents())


def test_a_gpu_counts_as_used_however_another_call_has_named_it():
    def default():
        return list(tfoo.launch(own_gpu, world_size=2, backend="gloo"))

    with tfoo.Ranks(env={"CUDA_VISIBLE_DEVICES": "c,d"}, backend="gloo"):
        assert default() == ["a", "b"]
        with tfoo.Ranks(2, hostnames="localhost", backend="gloo"):
            assert default() == ["e", "f"]
            assert tfoo.parallelize(1)(own_gpu)() == "e"


def test_worlds_of_one_in_threads_take_separate_gpus_and_stay_in_this_process():
    barrier, alone = threading.Barrier(3, timeout=60), tfoo.parallelize(1)

    @alone
    def work():
        barrier.wait()
        assert alone(own_gpu)() == own_gpu()
        barrier.wait()
        return own_gpu()

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(work) for _ in range(3)]
    assert sorted(call.result() for call in calls) == ["a", "b", "c"]
    assert alone(own_gpu)() == "a"


def test_a_job_of_one_pod(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match="has 8 GPUs.*workers_per_host='gpu'"):
        assert tfoo.parallelize()(tfoo.get_world_size)() == 1
    assert list(tfoo.launch(own_gpu, workers_per_host="gpu", backend="gloo")) == [*"abcdefgh"]
    with pytest.raises(ValueError, match="world_size is 3, but one rank for each GPU makes 8"):
        tfoo.launch(print, world_size=3, workers_per_host="gpu")


def test_a_world_of_one_honours_the_gpus_in_env_and_a_broken_driver_is_explained():
    env = {"CUDA_VISIBLE_DEVICES": "g"}
    gpu, pid = tfoo.parallelize(1, env=env)(lambda: (own_gpu(), os.getpid()))()
    assert (gpu, pid == os.getpid()) == ("g", False)
    with pytest.raises(tfoo.LaunchError, match=r"CUDA can't start on \S+: the driver is too old"):
        tfoo.launch(print, env=env | {"BROKEN_DRIVER": "the driver is too old"})
