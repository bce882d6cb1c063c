"""Arguments and results: copies, ties, sharing, and the script's own classes."""

import copy
import dataclasses
import enum
import gc
import multiprocessing
import os
import resource
from pathlib import Path
from typing import NamedTuple

import numpy
import psutil
import pytest
import torch
from support import script
from torch import nn

import torchfoo as tfoo

SCALE = 1
MIB = 1 << 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x)) * SCALE


def fit(model, optimizer, data):
    ddp, data = tfoo.make_ddp(model), data.to(tfoo.current_device())
    for _ in range(3):
        optimizer.zero_grad()
        ddp(data[tfoo.get_rank() :: tfoo.get_world_size()]).square().mean().backward()
        optimizer.step()
    return ddp


def test_ddp_gives_the_weights_of_one_process_and_leaves_the_callers_model(start_method):
    model, data = Net(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    before = copy.deepcopy(model.state_dict())
    trained = tfoo.parallelize(2, in_place=False)(fit)(model, optimizer, data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(trained) is Net
    assert trained.first.weight is trained.second.weight
    torch.testing.assert_close(trained.state_dict(), fit(model, optimizer, data).cpu().state_dict())
    assert not torch.equal(trained.first.weight, before["first.weight"])


def test_the_callers_class_is_left_untouched(monkeypatch):
    members = dict(vars(Net))
    returned = tfoo.parallelize(2)(lambda: Net())()
    assert dict(vars(Net)) == members
    monkeypatch.setitem(globals(), "SCALE", 0)
    assert not returned(torch.ones(4)).any()


@pytest.mark.parametrize("size", [16, MIB])
def test_each_rank_has_its_own_copy_and_views_stay_tied(size):
    def change(base, view, array):
        base += tfoo.get_rank() + 1
        array += tfoo.get_rank() + 1
        tfoo.barrier()
        return base, view, array

    base, array = torch.zeros(size), numpy.zeros(size)
    results = tfoo.launch(change, (base, base[4:8], array), world_size=2, in_place=False)
    for rank, (whole, view, changed) in enumerate(results):
        assert view.tolist() == [rank + 1] * 4
        assert changed.sum() == (rank + 1) * size
        whole.zero_()
        changed[:] = 0
        assert not view.any()
    assert not base.any()
    assert not array.any()


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    a: int
    b: Colour


@dataclasses.dataclass
class Config:
    pair: Pair
    path: Path = Path("x")


def test_many_kinds_of_value_make_the_round_trip():
    echo = tfoo.parallelize(2, in_place=False)(lambda value: value)
    config = Config(Pair(1, Colour.RED))
    assert echo(config) == config
    assert echo(config).pair.b is Colour.RED
    assert tfoo.parallelize(2)(dataclasses.asdict)(config) == dataclasses.asdict(config)
    tensors = [
        torch.tensor(1.5),
        torch.empty(0, 3),
        torch.ones(3, dtype=torch.bfloat16),
        torch.ones(3).to(torch.float8_e4m3fn),
        torch.tensor([True, False]),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(300, 1000).t(),
        torch.ones(1).expand(5),
        torch.eye(3).to_sparse(),
        torch.ones(2, requires_grad=True),
    ]
    for sent, back in zip(tensors, echo(tensors), strict=True):
        torch.testing.assert_close(back, sent, rtol=0, atol=0, check_stride=True)
        assert back.requires_grad == sent.requires_grad
    assert echo(torch.empty(2, device="meta")).is_meta
    arrays = [numpy.asfortranarray(numpy.eye(400)), numpy.arange(10**5)[::2], numpy.array(["a", 1])]
    for sent, back in zip(arrays, echo(arrays), strict=True):
        numpy.testing.assert_array_equal(back, sent)
    generator = torch.Generator().manual_seed(3)
    assert torch.equal(echo(generator).get_state(), generator.get_state())


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.slow
def test_a_shared_tensor_stays_shared(strategy):
    done = script(f"""
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        shared = torch.zeros(2).share_memory_()

        @tfoo.parallelize(2)
        def mark(slots):
            slots[tfoo.get_rank()] += tfoo.get_rank() + 1

        mark(shared)
        mark(shared)
        print(shared.tolist())
    """)
    assert done.stdout == "[2.0, 4.0]\n"


def test_a_memmap_stays_the_same_file():
    @tfoo.parallelize(2)
    def mark(column):
        column[tfoo.get_rank()] += 10
        column.flush()
        return column.shape

    whole = numpy.lib.format.open_memmap("data.npy", "w+", numpy.int32, (4, 2))
    whole[:] = 1
    assert mark(whole[::-1][1:, 1]) == (3,)
    assert numpy.load("data.npy").tolist() == [[1, 1], [1, 11], [1, 11], [1, 1]]


@pytest.mark.leaves_files
def test_manager_proxies_stay_shared(start_method):
    def report(queue, seen, lock):
        with lock:
            seen[tfoo.get_rank()] = True
        queue.put(tfoo.get_rank())

    with multiprocessing.get_context("fork").Manager() as manager:
        queue, seen = manager.Queue(), manager.dict()
        tfoo.launch(report, (queue, seen, manager.Lock()), world_size=2)
        assert dict(seen) == {0: True, 1: True}
        assert {queue.get(), queue.get()} == {0, 1}


@pytest.mark.slow
def test_script_classes_work_with_save_collectives_and_loaders(start_method):
    methods = ["fork", "spawn", "forkserver"] if start_method == "forkserver" else [None]
    done = script(f"""
        import functools

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return Item(square(index), tfoo.get_rank())

        class Item:
            def __init__(self, value, rank):
                self.value, self.rank = value, rank

        @functools.cache
        def square(n):
            return n * n

        def collate(items):
            return items[0]

        def work():
            torch.backends.cudnn.benchmark = True
            rank = tfoo.get_rank()
            torch.save(Item(1, rank), f"item{{rank}}.pt")
            box = [None, None]
            torch.distributed.all_gather_object(box, Item(2, rank))
            assert [type(item) for item in box] == [Item, Item]
            for method in {methods} if rank == 1 else ():
                loader = torch.utils.data.DataLoader(
                    Squares(), num_workers=2, collate_fn=collate, multiprocessing_context=method
                )
                items = [(item.value, item.rank) for item in loader]
                assert items == [(0, 1), (1, 1), (4, 1), (9, 1)], items

        print("started")
        tfoo.launch(work, world_size=2)
        print(type(torch.load("item1.pt", weights_only=False)) is Item)
    """)
    assert done.stdout == "started\nTrue\n"


def test_compiled_functions_and_models_travel():
    @torch.compile(backend="eager")
    def double(x):
        return x * 2

    @tfoo.parallelize(2)
    def work(model):
        return double(torch.ones(1)).item(), model(torch.ones(4)), model

    model = Net()
    two, output, back = work(torch.compile(model, backend="eager"))
    assert two == 2
    torch.testing.assert_close(output, model(torch.ones(4)))
    assert type(back._orig_mod) is Net


@pytest.mark.cpu
def test_a_sharded_result_is_refused_with_the_way_to_gather_it():
    @tfoo.parallelize(2)
    def shard():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        return {"w": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])}

    with pytest.raises(TypeError, match=r"the result\['w'\] can't be pickled.*full_tensor\(\)"):
        shard()


def test_a_large_model_behaves_as_an_ordinary_one():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024).requires_grad_(False))
    model.register_buffer("history", torch.ones(MIB))

    def exercise(model):
        model.history.resize_(2 * len(model.history))
        with torch.no_grad():
            model[1].weight.add_(1)
        storage = model[0].weight.untyped_storage()
        storage.resize_(storage.nbytes() * 2)
        return model

    back = exercise(tfoo.parallelize(2, in_place=False)(exercise)(model)).to(torch.float64)
    torch.testing.assert_close(back[1].weight.float(), model[1].weight + 2)
    assert len(back.history) == 4 * MIB


def test_a_large_argument_is_stored_once_and_not_in_dev_shm():
    def read(tensor, array):
        before = psutil.Process().memory_full_info().uss
        total = tensor.sum().item() + array.sum()
        tfoo.barrier()
        grown = psutil.Process().memory_full_info().uss - before
        maps = psutil.Process().memory_maps()
        tfoo.barrier()
        return total, grown, sum(m.size for m in maps if m.path.startswith("/dev/shm"))

    tensor, array = torch.ones(16 * MIB), numpy.ones(8 * MIB)
    for total, grown, in_shm in tfoo.launch(read, (tensor, array), world_size=2):
        assert total == 24 * MIB
        assert grown < 16 * MIB
        assert in_shm < MIB


def test_hundreds_of_shared_tensors_all_stay_shared():
    tensors = [torch.zeros(1).share_memory_() for _ in range(300)]
    tfoo.launch(lambda: [tensor.add_(1).item() for tensor in tensors])
    assert torch.cat(tensors).tolist() == [1] * 300


@pytest.mark.slow
def test_thousands_of_tensors_need_few_descriptors():
    source = """
        tensors = [torch.full((20_000,), float(i)) for i in range(3000)]
        echo = tfoo.parallelize(2, in_place=False)(lambda tensors: tensors)
        print(sum(t[0].item() for t in echo(tensors)) == sum(range(3000)))
    """
    done = script(source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    assert done.stdout == "True\n"


def test_everything_is_freed_when_the_caller_drops_it():
    def held():
        names = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        return (Path("/proc/self/maps").read_text() + "\n".join(names)).count("memfd:torchfoo")

    gc.collect()
    before = held()
    result = tfoo.parallelize(2)(lambda x: x + 1)(torch.zeros(4 * MIB))
    assert held() == before + 1
    del result
    assert held() == before
