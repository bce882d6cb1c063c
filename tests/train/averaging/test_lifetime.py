"""When averaging starts and ends, what it does to buffers and noise, and what it costs a GPU."""

import copy
import gc
import os
import pickle
import re
import sys
import threading
import weakref

import pytest
import torch
from support import ones, run, torchrun, write
from torch import nn
from torch.nn.modules import module as module_hooks

import torchfoo as tfoo

real_gpus_only = pytest.mark.skipif("SIMGPU_MACHINE" in os.environ, reason="the simulator lacks it")


def gradients(model):
    """Return each rank's gradient, which is the rank's own number unless it is averaged."""
    model.zero_grad()
    (model.bias.sum() * tfoo.get_rank()).backward()
    return tfoo.all_gather(model.bias.grad.item())


def count_global_hooks():
    optimizer_hooks = sys.modules["torch.optim.optimizer"]
    tables = {**vars(module_hooks), **vars(optimizer_hooks)}
    return sum(len(tables[name]) for name in tables if re.fullmatch("_global_.*hooks", name))


def train_a_little(model):
    optimizer = torch.optim.SGD(tfoo.make_ddp(model).parameters())
    for x in tfoo.make_loader(torch.ones(4, 1), 2):
        model(x.to(tfoo.current_device())).sum().backward()
        optimizer.step()


def test_it_is_the_same_object_and_copies_of_it_are_ordinary(shared_ranks):
    def work():
        model = nn.Linear(1, 1)
        before = set(vars(model))
        assert tfoo.make_ddp(model) is model and type(model) is nn.Linear
        assert set(vars(model)) == before and not vars(model.bias)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        return gradients(model), *map(gradients, copies)

    assert shared_ranks(2).run(work) == ([0.5, 0.5], [0, 1], [0, 1])


def test_no_hook_survives_a_call_or_travels(shared_ranks):
    def store_and_train():
        sys.stored = nn.Linear(1, 1)
        train_a_little(sys.stored)
        yield sys.stored

    def look():
        model = vars(sys).pop("stored")
        gc.collect()
        return bool(model.bias._post_accumulate_grad_hooks), gradients(model)

    ranks = shared_ranks(2)
    for model in ranks.run(store_and_train):
        assert not model.bias._post_accumulate_grad_hooks
    assert ranks.run(look) == (False, [0, 1])
    assert ranks.run(count_global_hooks) == 0


@pytest.mark.slow
@pytest.mark.leaves_files
@pytest.mark.cpu
def test_under_a_launcher_and_in_a_group_of_the_users():
    source = """
        from test_lifetime import count_global_hooks, gradients, train_a_little

        model = torch.nn.Linear(1, 1)
        tfoo.parallelize()(train_a_little)(model)
        assert not (count_global_hooks() or model.bias._post_accumulate_grad_hooks)

        @tfoo.parallelize()
        def pause():
            yield gradients(tfoo.make_ddp(model))
            yield gradients(model)

        for found in pause():
            assert found == [0.5, 0.5]
            if tfoo.get_rank() == 0:  # between two steps, the model is the script's own
                model.bias.sum().backward()

        tfoo.setup_distributed(tfoo.get_rank(), 2)
        model = tfoo.parallelize()(tfoo.make_ddp)(model)  # a plain call, in a live group
        print(gradients(model))
        tfoo.cleanup_distributed()
        model.bias.sum().backward()
    """
    folders = [__file__.rpartition("/")[0], sys.modules["support"].__file__.rpartition("/")[0]]
    env = {"PYTHONPATH": ":".join(folders)}
    done = run(*torchrun("--nproc-per-node=2"), write(source), env=env)
    assert done.stdout.count("[0.5, 0.5]") == 2


def test_a_kept_model_goes_on_averaging_even_in_a_new_group():
    def fail():
        if tfoo.get_rank() == 0:
            raise ValueError("on purpose")
        tfoo.barrier()

    with tfoo.Ranks(2) as ranks:
        first = ranks.keep(lambda: tfoo.make_ddp(nn.Linear(1, 1)))
        second = ranks.keep(nn.Linear, 1, 1)
        ranks.run(lambda model: tfoo.make_ddp(model) and None, second)
        assert [ranks.run(gradients, each) for each in (first, second)] == [[0.5, 0.5]] * 2
        with pytest.raises(ValueError, match="on purpose"):
            ranks.run(fail)
        assert ranks.run(gradients, first) == [0.5, 0.5]
        assert not first.get().bias._post_accumulate_grad_hooks


def test_a_dropped_model_is_freed_at_once(shared_ranks):
    def work():
        train_a_little(model := nn.Linear(1, 1))
        references = [weakref.ref(each) for each in (model, model.weight, model.weight.grad)]
        del model
        return [each() for each in references]

    assert shared_ranks(2).run(work) == [None] * 3


def test_a_model_that_only_some_ranks_have_collected_is_no_obstacle(shared_ranks):
    def work():
        old = tfoo.make_ddp(nn.BatchNorm1d(1))
        if tfoo.get_rank() == 0:
            del old
        return gradients(tfoo.make_ddp(nn.BatchNorm1d(1)))

    assert shared_ranks(2).run(work) == [0.5, 0.5]


def test_buffers_take_rank_zeros_values_at_the_end_of_an_averaged_pass(shared_ranks):
    def work():
        model = tfoo.make_ddp(nn.Linear(1, 1))
        rank = tfoo.get_rank()
        model.register_buffer("saved", ones() + rank)
        model.register_buffer("count", ones(3).short() + rank)
        model.register_buffer("cache", ones() + rank, persistent=False)
        model.register_buffer("grown", ones(1 + rank))
        loss = (model.bias * model.saved).sum()
        with tfoo.no_sync(model):
            loss.backward(retain_graph=True)
        before = model.saved.item()
        loss.backward(retain_graph=True)
        loss.backward()  # the write hasn't spoiled the graph
        return tfoo.all_gather([before, *(each.sum().item() for each in model.buffers())])

    assert shared_ranks(2).run(work) == [[1, 1, 3, 1, 1], [2, 1, 3, 2, 2]]


def test_another_threads_rank_zero_only_doesnt_pause_the_averaging(shared_ranks):
    def work():
        model, done = tfoo.make_ddp(nn.Linear(1, 1)), threading.Event()
        (logger := threading.Thread(target=tfoo.rank_zero_only(done.wait))).start()
        found = gradients(model)
        done.set()
        logger.join()
        return found

    assert shared_ranks(2).run(work) == [0.5, 0.5]


def test_float16_gradients_dont_overflow_and_keep_their_tensor(shared_ranks):
    def work():
        model = tfoo.make_ddp(nn.Linear(1, 1).half())
        gradient = model.bias.grad = torch.zeros_like(model.bias)
        (model.bias * 60_000).sum().backward()
        return model.bias.grad is gradient, gradient.item()

    assert shared_ranks(2).run(work) == (True, 60_000)


class Langevin(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter) - parameter.grad)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_noise_in_a_compiled_step_is_that_of_an_eager_step(shared_ranks, backend, fullgraph):
    def work(compiles):
        torch.compiler.reset()
        torch.manual_seed(0)
        optimizer = Langevin((model := tfoo.make_ddp(nn.Linear(1, 1))).parameters())
        options = {"backend": backend, "fullgraph": fullgraph, "disable": not compiles}
        step = torch.compile(lambda: optimizer.step(), **options)
        for _ in tfoo.make_loader(range(8), 2):
            gradients(model)
            model.weight.grad = torch.zeros_like(model.weight)
            step()
            own_draw = torch.rand(()).item()
        return tfoo.all_gather(model.weight.item()), tfoo.all_gather(own_draw)

    weights, draws = shared_ranks(2).run(work, True)
    assert (weights, draws) == shared_ranks(2).run(work, False)
    assert weights[0] == weights[1] and draws[0] != draws[1]


@pytest.mark.slow
def test_a_step_can_be_compiled_as_a_full_graph(shared_ranks):
    def work():
        torch.manual_seed(0)
        optimizer = Langevin((model := tfoo.make_ddp(nn.Linear(1, 1))).parameters())
        model(ones() * tfoo.get_rank()).backward()
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
        return tfoo.all_gather(model.weight.item())

    assert len(set(shared_ranks(2).run(work))) == 1


@pytest.mark.slow
def test_weights_that_drift_apart_under_a_full_graph_step_are_an_error():
    def train():
        torch.manual_seed(tfoo.get_rank())  # and no loader gives the step shared seeds
        optimizer = Langevin((model := tfoo.make_ddp(nn.Linear(1, 1))).parameters())
        step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
        for _ in range(4):
            optimizer.zero_grad()
            model(ones()).backward()
            step()

    with tfoo.Ranks(2) as ranks, pytest.raises(RuntimeError, match="drifted apart"):
        ranks.run(train)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 2048])
def test_the_peak_memory_is_close_to_one_devices(width, two_gpus):
    size = 256 << 20

    def peak():
        layers = (nn.Linear(width, width, bias=False) for _ in range(size // (4 * width**2)))
        model = tfoo.make_ddp(nn.Sequential(*layers))
        for _ in range(2):  # the second pass adds to the gradients of the first
            model(ones(width)).sum().backward()
        return torch.cuda.max_memory_allocated()

    alone = tfoo.parallelize(devices=[0], env={"NO_GROUP": "1"}, log_dir="logs")(peak)()
    assert alone >= 2 * size
    assert tfoo.parallelize(**two_gpus)(peak)() - alone <= size / 4


@pytest.mark.gpu
def test_the_host_doesnt_wait_for_the_gpu(two_gpus):
    def work():
        model = tfoo.make_ddp(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(6):
            if step == 2:  # the first steps allocate memory, and make nccl connect
                torch.cuda._sleep(int(5e9))
                slept = torch.cuda.current_stream().record_event()
            optimizer.zero_grad()
            model(ones(2, 4) * tfoo.get_rank()).sum().backward()
            optimizer.step()
        return slept.query()

    assert tfoo.parallelize(**two_gpus)(work)() is False


@pytest.mark.gpu
def test_gradients_from_several_streams_and_from_the_cpu(two_gpus):
    from torchfoo._train.averaging import buckets

    def work():
        buckets.BUCKET_BYTES = 1
        layers = tfoo.make_ddp(nn.ModuleList(nn.Linear(1, 1) for _ in range(4)))
        layers[0].cpu()
        x = ones() * tfoo.get_rank()
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        loss = layers[0](x.cpu()).to(x.device) + layers[1](x)
        with torch.cuda.stream(side):
            late = layers[2](x)
            late.register_hook(lambda _: torch.cuda._sleep(int(2e8)))
        torch.cuda.current_stream().wait_stream(side)
        (loss + late + layers[3](x)).backward()
        return [each.weight.grad.item() for each in layers]

    assert tfoo.parallelize(**two_gpus)(work)() == [0.5] * 4


@pytest.mark.gpu(2)
@real_gpus_only
def test_sync_batch_norm_gives_the_whole_batchs_gradients():
    def gradient():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3), nn.Tanh()).double()
        x = tfoo.shard(torch.randn(8, 3).double()).to(tfoo.current_device())
        tfoo.make_ddp(model)(x).square().mean().backward()
        return model[0].weight.grad.cpu()

    torch.testing.assert_close(tfoo.parallelize(2)(gradient)(), gradient(), rtol=0, atol=1e-9)


@pytest.mark.gpu(2)
@real_gpus_only
def test_a_captured_cuda_graph_averages_at_each_replay():
    def work():
        model, x = tfoo.make_ddp(nn.Linear(1, 1)), ones()
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            model(x).backward()
            optimizer.step()

        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        x.fill_(4 * tfoo.get_rank())
        graph.replay()
        return model.weight.grad.item()

    assert tfoo.parallelize(2)(work)() == 2
