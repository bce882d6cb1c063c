"""All that a single GPU can show. With more, the default world size uses them."""

import os
import sys
import time

import pytest
import torch
from support import ROOT, run, script, torchrun, write
from torch import nn

import torchfoo as tfoo

pytestmark = pytest.mark.gpu

one_gpu = tfoo.parallelize(1, force=True)
on_copies = tfoo.parallelize(1, force=True, in_place=False)


def test_a_forced_world_of_one_uses_nccl_and_says_nothing(start_method, capfd):
    @one_gpu
    def look():
        tfoo.barrier()
        return torch.distributed.get_backend(), tfoo.current_device()

    assert look() == ("nccl", torch.device("cuda", 0))
    assert capfd.readouterr() == ("", "")


def test_by_default_each_gpu_gets_a_rank():
    devices = tfoo.launch(tfoo.current_device)
    assert [device.index for device in devices] == list(range(torch.cuda.device_count()))


def test_a_world_of_one_honours_its_gpus_after_the_caller_has_used_cuda():
    def seen():
        return [
            str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())
        ]

    everything = seen()
    assert tfoo.parallelize(devices=len(everything) - 1)(seen)() == everything[-1:]
    assert tfoo.parallelize(devices="cpu")(seen)() == []
    assert tfoo.parallelize(1, env={"CUDA_VISIBLE_DEVICES": ""})(seen)() == []


def test_cuda_arguments_land_on_the_device_and_results_on_the_cpu(start_method):
    def change(base, view, on_cpu):
        base += 1
        return base, view, (base.device.type, on_cpu.device.type)

    sent = torch.zeros(1 << 20, device="cuda")
    base, view, devices = on_copies(change)(sent, sent[:2], torch.ones(1))
    assert devices == ("cuda", "cpu")
    assert (base.device.type, view.tolist()) == ("cpu", [1, 1])
    assert base.data_ptr() == view.data_ptr()
    assert not sent.any()
    base, view, _ = one_gpu(change)(sent, sent[:2], torch.ones(1))
    assert (base is sent, view.device.type, view.tolist()) == (True, "cuda", [1, 1])


def fit(model, optimizer, data):
    ddp = tfoo.make_ddp(model)
    for _ in range(3):
        optimizer.zero_grad()
        ddp(data.to(tfoo.current_device())).square().mean().backward()
        optimizer.step()
    return ddp


def test_ddp_after_the_caller_has_used_cuda(start_method):
    model, data = nn.Linear(4, 4).cuda(), torch.randn(8, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    fit(model, optimizer, data)
    trained = on_copies(fit)(model, optimizer, data)
    assert (type(trained), trained.weight.is_cpu) == (nn.Linear, True)
    torch.testing.assert_close(trained.weight, fit(model, optimizer, data).weight.cpu())


@pytest.mark.parametrize("backend", ["nccl", "gloo", "cpu:gloo,cuda:nccl"])
def test_helpers_take_cpu_and_gpu_values_under_any_backend(backend):
    @tfoo.parallelize(1, backend=backend, force=True)
    def check():
        for device in ("cpu", "cuda"):
            value = torch.tensor([1.0, 2.0], device=device)
            for result in (tfoo.all_reduce(value), tfoo.broadcast(value), *tfoo.all_gather(value)):
                assert (result.device.type, result.tolist()) == (device, [1, 2])
        with tfoo.rank_zero_first():
            return tfoo.all_reduce(2.5)

    assert check() == 2.5


def test_more_ranks_than_gpus_run_on_the_cpu_with_a_warning():
    def look(tensor):
        return tfoo.current_device().type, tensor.device.type, torch.distributed.get_backend()

    size = torch.cuda.device_count() + 1
    with pytest.warns(RuntimeWarning, match="too few GPUs") as warned:
        results = tfoo.launch(look, (torch.ones(1, device="cuda"),), world_size=size)
    assert list(results) == [("cpu", "cpu", "gloo")] * size
    assert [warning.filename for warning in warned] == [__file__]


def test_failures_under_nccl():
    def after_a_collective(fault):
        tfoo.all_reduce(torch.ones(1, device="cuda")).item()
        # nccl's watchdog drops finished work every 0.1 s. If it meets the fault first, it aborts.
        time.sleep(1)
        fault()

    with pytest.raises(torch.OutOfMemoryError):
        one_gpu(after_a_collective)(lambda: torch.empty(1 << 40, device="cuda"))
    with pytest.raises(RuntimeError, match="device-side assert"):
        one_gpu(after_a_collective)(lambda: torch.ones(1).cuda()[torch.tensor([5]).cuda()].item())
    with pytest.raises(tfoo.WorkerDiedError):
        one_gpu(after_a_collective)(os.abort)


@pytest.mark.parametrize("move", [tfoo.make_ddp, nn.Module.cuda])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_an_optimizers_state_stays_beside_its_parameters(move, home):
    def step(model, optimizer):
        optimizer.zero_grad()
        move(model)(torch.ones(1, device="cuda")).backward()
        optimizer.step()

    model = nn.Linear(1, 1, device=home)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.Adam(model.parameters(), lr=1)
    for _ in range(2):
        tfoo.launch(step, (model, optimizer), world_size=1, in_place=True)
    assert optimizer.state[model.bias]["exp_avg"].device.type == model.bias.device.type == home
    assert one_gpu(lambda: step(model, optimizer) or model.bias.item())() == pytest.approx(-3)
    tfoo.parallelize(1)(step)(model, optimizer)  # in this process
    assert model.bias.item() == pytest.approx(-4)


def test_checkpoints_move_between_devices():
    def state(device):
        model = nn.Linear(4, 4).to(device)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    @one_gpu
    def save_and_load():
        saved, loaded = state("cuda"), state("cuda")
        fit(*saved.values(), torch.ones(1, 4))
        tfoo.save_checkpoint("state.pt", saved)
        tfoo.load_checkpoint("state.pt", loaded)
        return fit(*loaded.values(), torch.ones(1, 4)), fit(*saved.values(), torch.ones(1, 4))

    resumed, whole = save_and_load()
    assert torch.equal(resumed.weight, whole.weight)
    assert torch.load("state.pt")["model"]["weight"].is_cpu
    assert tfoo.load_checkpoint("state.pt", state("cpu"))


def test_a_seeded_caller_goes_on_from_rank_zeros_cuda_state():
    done = script("""
        draw = lambda: torch.rand(1, device="cuda").item()
        torch.manual_seed(1)
        remote = [tfoo.launch(draw)[0] for _ in range(2)]
        print(torch.cuda.is_initialized())
        torch.manual_seed(1)
        print(remote == [draw(), tfoo.launch(draw)[0]])
    """)
    assert done.stdout == "False\nTrue\n"


@pytest.mark.parametrize("started", [False, True])
def test_a_seed_for_cuda_alone_reaches_the_ranks(started):
    script(f"""
        draw = lambda: (torch.rand(1, device="cuda").item(), torch.rand(1).item())
        {started} and torch.cuda.init()
        assert tfoo.launch(draw)[0][0] != tfoo.launch(draw)[0][0]
        draws = []
        for seed in (torch.cuda.manual_seed_all, torch.cuda.manual_seed):
            seed(1)
            draws += [tfoo.launch(draw)[0], tfoo.launch(draw)[0]]
        on_gpu, on_cpu = zip(*draws)
        assert on_gpu[0] == on_gpu[2] != on_gpu[1] == on_gpu[3] and len(set(on_cpu)) == 4
        torch.manual_seed(2)
        torch.cuda.manual_seed_all(1)
        assert tfoo.launch(draw)[0][0] == on_gpu[0]
    """)


@pytest.mark.warm
def test_a_preloaded_module_that_starts_the_driver_means_spawning(module):
    module("probes_cuda", "torch.cuda.is_available()")
    with pytest.warns(RuntimeWarning, match="'probes_cuda' initialised the CUDA driver"):
        results = tfoo.launch(lambda: torch.ones(1, device="cuda").item(), preload="probes_cuda")
    assert results[0] == 1


@pytest.mark.leaves_files
def test_under_torchrun():
    source = """
        print(*tfoo.launch(lambda: (torch.distributed.get_backend(), tfoo.current_device().type)))
        tfoo.launch(lambda: tfoo.barrier() or 1 / 0)
    """
    done = run(*torchrun("--nproc-per-node=1"), write(source), check=False)
    assert done.stdout == "('nccl', 'cuda')\n"
    assert "ZeroDivisionError" in done.stderr


def test_the_first_example():
    output = run(sys.executable, ROOT / "examples/digits.py").stdout
    assert "(cuda)" in output
    assert float(output.split()[-1].rstrip("%")) > 95


def test_a_seeded_world_of_one_with_a_process_but_no_group_draws_new_numbers_in_each_call():
    draw = tfoo.parallelize(1, max_restarts=1)(lambda: torch.rand(1, device="cuda").item())
    torch.manual_seed(1)
    assert draw() != draw()
