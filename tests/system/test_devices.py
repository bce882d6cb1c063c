"""Which GPUs ranks get, and on which ones each process makes a context."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import files, gpu_name, script, warm_agents

import torchfoo as tfoo
from torchfoo._system import cpu_cores

pytestmark = pytest.mark.gpu(4)
simulated = pytest.mark.skipif("SIMGPU_MACHINE" not in os.environ, reason="asks the simulator")


@pytest.fixture
def letters():
    """Calls the machine's GPUs a, b, c and so on."""
    known = {gpu_name(index): chr(ord("a") + index) for index in range(torch.cuda.device_count())}
    return lambda names: "".join(known[name] for name in names)


def view():
    """The rank's own GPU, and then all that it sees."""
    seen = list(map(gpu_name, range(torch.cuda.device_count())))
    return [gpu_name(), *seen] if tfoo.current_device().type == "cuda" else seen


def test_devices_chooses_the_gpus_and_the_world_size(letters):
    def look(**options):
        return list(map(letters, tfoo.launch(view, **options)))

    assert look(devices="3,2") == ["ddc", "cdc"]
    assert look(devices="cpu", world_size=2) == ["", ""]
    assert look(devices="cpu") == [""]
    assert look(world_size=1)[0].startswith("aabcd")
    assert letters(tfoo.parallelize(devices="cuda:2")(view)()) == "cc"
    assert tfoo.parallelize(devices="cpu")(view)() == []
    with pytest.raises(ValueError, match=r"devices has GPU 99, but those on \S+ are \[0, 1, 2, 3"):
        tfoo.launch(Path("started").touch, devices=[0, 99])
    assert not os.listdir()


@pytest.mark.parametrize("backend", ["auto", "nccl"])
def test_a_repeated_index_shares_a_gpu(letters, backend):
    def look():
        total = tfoo.all_reduce(torch.ones(1, device=tfoo.current_device()), "sum").item()
        return gpu_name(), torch.distributed.get_backend(), total

    gpus, *rest = zip(*tfoo.launch(look, devices=[1, 1, 0], backend=backend), strict=True)
    assert (letters(gpus), *map(set, rest)) == ("bba", {backend.replace("auto", "gloo")}, {3})


@pytest.mark.warm
def test_calls_from_threads_take_separate_gpus_and_keep_their_warm_processes(letters):
    def work(turn):
        Path(f"{turn}-{os.getpid()}").touch()
        files(f"{turn}-*", 4)
        return gpu_name(), torch.get_num_threads(), os.getppid()

    def both(turn):
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(tfoo.launch, work, [turn], world_size=2) for _ in "12"]
        return [list(zip(*call.result(), strict=True)) for call in calls]

    tfoo.shutdown()
    first, second = both("first"), both("second")
    for calls in (first, second):
        assert sorted(letters(gpus) for gpus, _, _ in calls) == ["ab", "cd"]
        assert max(max(threads) for _, threads, _ in calls) <= max(cpu_cores.usable_cores() // 4, 1)
        assert {agents[0] for _, _, agents in calls} == set(warm_agents())


def test_a_gpu_counts_as_used_however_another_call_has_named_it(letters):
    with tfoo.Ranks(env={"CUDA_VISIBLE_DEVICES": "1"}, force=True):
        assert letters(tfoo.launch(gpu_name, world_size=2)) == "ac"
        with tfoo.Ranks(2, hostnames="localhost"):
            assert letters([tfoo.parallelize(1)(gpu_name)()]) == "d"


def test_worlds_of_one_in_threads_take_separate_gpus_and_stay_in_this_process(letters):
    barrier, alone = threading.Barrier(3, timeout=60), tfoo.parallelize(1)

    @alone
    def work():
        barrier.wait()
        assert alone(gpu_name)() == gpu_name()
        barrier.wait()
        return gpu_name()

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(work) for _ in range(3)]
    assert sorted(letters(call.result() for call in calls)) == ["a", "b", "c"]
    assert letters([alone(gpu_name)()]) == "a"


def test_a_job_of_one_pod(monkeypatch, letters):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match=r"has \d+ GPUs.*workers_per_host='gpu'"):
        assert tfoo.parallelize()(tfoo.get_world_size)() == 1
    assert letters(tfoo.launch(gpu_name, workers_per_host="gpu")).startswith("abcd")
    with pytest.raises(ValueError, match="world_size is 3, but one rank for each GPU makes"):
        tfoo.launch(print, world_size=3, workers_per_host="gpu")


def test_a_world_of_one_honours_the_gpus_in_env(letters):
    alone = tfoo.parallelize(1, env={"CUDA_VISIBLE_DEVICES": "3"})
    gpu, pid = alone(lambda: (gpu_name(), os.getpid()))()
    assert (letters([gpu]), pid == os.getpid()) == ("d", False)


@simulated
def test_a_driver_that_is_too_old_is_explained():
    with pytest.raises(tfoo.LaunchError, match=r"CUDA can't start on \S+: .*driver .* too old"):
        tfoo.launch(print, env={"SIMGPU_OLD_DRIVER": "1"})


@simulated
def test_each_process_has_a_context_on_its_own_gpu_alone():
    script("""
        import contextlib, logging, psutil, simgpu

        def train(model, optimizer, fail=False):
            ddp = tfoo.make_ddp(model)
            ddp(x := torch.ones(1, device=tfoo.current_device())).backward()
            optimizer.step()
            tfoo.all_concat(tfoo.broadcast(x, 1)), tfoo.all_gather({"x": x}), tfoo.barrier()
            tfoo.save_checkpoint("state.pt", state := {"optimizer": optimizer}, per_rank={"x": x})
            tfoo.load_checkpoint("state.pt", state, per_rank={})
            logging.warning("a tensor", extra={"x": note(x)})
            if fail and tfoo.get_rank():
                raise KeyError(x)
            return tfoo.all_reduce(x).item(), x

        logging.basicConfig()
        torch.manual_seed(0)
        note, model = tfoo.on_caller(lambda x: x), torch.nn.Linear(1, 1)
        arguments = model, torch.optim.Adam(model.parameters())
        for options, gpus in [({}, [0, 1, 2]), ({"devices": [3, 1, 2]}, [3, 1, 2])]:
            with tfoo.Ranks(3, in_place=True, **options) as ranks:
                with contextlib.suppress(KeyError):
                    ranks.run(train, *arguments, fail=True)
                ranks.run(train, *arguments)
                with torch.device("cuda"):
                    pids = ranks.run(lambda: tfoo.all_gather(os.getpid()))
                family = {os.getpid(), *(each.pid for each in psutil.Process().children(True))}
                found = {pid: gpus for pid, gpus in simgpu.contexts().items() if pid in family}
                assert found == {pid: [gpu] for pid, gpu in zip(pids, gpus)}, (pids, found)
    """)
