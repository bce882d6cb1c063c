"""`Ranks.map`."""

import ctypes
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from support import ROOT, files, leftovers, ones, run, torchrun, until, write

import torchfoo as tfoo

HOUR = 3600


@pytest.fixture(params=[1, 3])
def ranks(request):
    with tfoo.Ranks(request.param) as ranks:
        yield ranks


@pytest.fixture
def two():
    with tfoo.Ranks(2, grace_period=1) as ranks:
        yield ranks


def note(item, seen):
    seen.append(item)
    return item * 2


def invert(number):
    return 1 / (number - 5)


def test_each_item_runs_once_and_comes_in_order(start_method):
    with tfoo.Ranks(2) as ranks:
        seen = ranks.keep(list)
        assert list(ranks.map(note, range(3000), args=(seen,))) == list(range(0, 6000, 2))
        assert sorted(ranks.run(tfoo.all_concat, seen)) == list(range(3000))
        assert list(ranks.map(note, [], kwargs={"seen": seen})) == []


def test_any_length_and_batch_size(ranks):
    rng = random.Random(0)
    for kind in [list, tuple, torch.tensor, numpy.array] * 3:
        length, size = rng.randrange(700), rng.choice([1, 2, 7, 64, 999])
        found = ranks.map(
            lambda xs, kind: kind([x + len(xs) for x in xs]), range(length), [kind], batch_size=size
        )
        sizes = (min(size, length - n // size * size) for n in range(length))
        assert list(map(int, found)) == [n + each for n, each in enumerate(sizes)]


@pytest.mark.cpu
def test_a_world_of_one_calls_the_function_here_and_reads_nothing_ahead():
    items = iter([object(), threading.Lock()])
    with tfoo.Ranks() as ranks:
        assert next(ranks.map(lambda _: os.getpid(), items)) == os.getpid()
        assert next(items).acquire()


def test_a_text_is_no_batch_of_results(ranks):
    with pytest.raises(ValueError, match="it returned a str"):
        list(ranks.map("".join, "abcd", batch_size=2))


def test_a_slow_item_holds_up_no_other(two):
    def work(item):
        until(Path("39").exists) if item == 0 else Path(str(item)).touch()
        return tfoo.get_local_rank()

    first, *others = two.map(work, range(40))
    assert set(others) == {1 - first}


def test_slow_items_among_quick_ones_are_shared_out(two):
    def work(item):
        time.sleep(0.1 if item in slow else 0)
        return item, tfoo.get_local_rank()

    slow = range(3000, 3012)
    found = list(two.map(work, range(4000)))
    assert [item for item, _ in found] == list(range(4000))
    assert {found[item][1] for item in slow} == {0, 1}


def test_items_that_a_rank_has_handed_back_are_done_though_a_later_one_kills_another(two):
    def work(item):
        time.sleep(1 if item == 3000 else 0)
        return os._exit(1) if item == 3100 else item

    found = []
    with pytest.raises(tfoo.WorkerDiedError, match="item 3100 of"):
        found.extend(two.map(work, range(4000)))
    assert found == list(range(3100))


def test_with_a_seed_each_item_has_numbers_of_its_own_on_any_number_of_ranks():
    def sample(_):
        on_device = torch.rand(1, device=tfoo.current_device()).item()
        return on_device, numpy.random.rand(), random.random()

    found = []
    for size in (1, 3):
        with tfoo.Ranks(size) as ranks:
            ranks.run(ones)  # CUDA has to have started
            torch.manual_seed(0)
            samples = [*ranks.map(sample, range(20)), *ranks.map(sample, range(20))]
            found.append((samples, torch.rand(1).item()))
    assert found[0] == found[1]
    assert [len(set(column)) for column in zip(*samples, strict=True)] == [40] * 3


def test_the_ranks_work_while_the_caller_has_a_result(two):
    def work(item):
        until(lambda: item < 20 or Path("go").exists())
        Path(f"done-{item}").touch()

    results = two.map(work, range(24))
    for _ in range(20):
        time.sleep(0.01)
        next(results)
    Path("go").touch()
    assert len(files("done-*", 24)) == 24


@pytest.mark.parametrize(
    ("make", "func", "most"),
    [(int, abs, 600), (torch.ones, len, 40), (int, torch.ones, 40)],
    ids=["small", "big items", "big results"],
)
def test_an_endless_source_is_read_a_bounded_way_ahead(two, make, func, most):
    read = itertools.count()
    results = two.map(func, (make(100_000) for _ in read))
    for number in range(most * 2):
        next(results)
        time.sleep(0.003 * (number % 20 == 0))
    assert next(read) < most * 3


def test_the_function_and_its_arguments_travel_once(two):
    class Counted:
        def __reduce__(self):
            return arrive, ()

    def arrive():
        print("arrived", file=open(f"rank{tfoo.get_local_rank()}", "a"), flush=True)  # noqa: SIM115

    for _ in two.map(lambda item, _: item, range(20), (Counted(),)):
        two.run(int)
    assert [path.read_text() for path in files("rank*", 2)] == ["arrived\n"] * 2


def test_items_keep_their_value_and_class(ranks):
    class Row(list):
        pass

    def reused():
        row = Row([0])
        for row[0] in range(50):
            yield row

    found = list(ranks.map(lambda row: type(row)(row), reused()))
    assert (found, set(map(type, found))) == ([[n] for n in range(50)], {Row})


def test_a_row_travels_without_the_rest_of_its_tensor(two):
    def look_up(row, table):
        return row.untyped_storage().nbytes(), table[int(row[0])]

    table = torch.arange(50.0)[:, None].repeat(1, 1000)
    sizes, rows = zip(*two.map(look_up, table, [table]), strict=True)
    assert {*sizes, *(row.untyped_storage().nbytes() for row in rows)} == {4000}
    assert torch.equal(torch.stack(rows), table)


def test_a_data_loader_and_tensors_on_the_ranks_device(ranks):
    data = torch.arange(40_000.0).view(8, -1)
    loader = torch.utils.data.DataLoader(data, 3, num_workers=1, multiprocessing_context="fork")
    found = ranks.map(lambda x, one: x.to(one.device) + one, loader, (ranks.keep(ones),))
    assert torch.equal(torch.cat(list(found)).cpu(), data + 1)


def test_an_exception_comes_at_its_items_position(ranks):
    kept, found = ranks.keep(int, "7"), []
    with pytest.raises(ZeroDivisionError) as caught:
        found.extend(ranks.map(invert, itertools.count()))
    assert found == list(map(invert, range(5)))
    assert caught.value.__notes__ == ["It came from item 5 of the map."]
    assert "1 rank" in repr(ranks) or "1 / (number - 5)" in str(caught.value.__cause__)
    assert ranks.run(tfoo.all_gather, kept)[-1] == 7


def test_return_exceptions(ranks):
    def kinds(func, items, **options):
        return [type(v).__name__ for v in ranks.map(func, items, return_exceptions=True, **options)]

    assert kinds(invert, [4, 5, "", 6]) == ["float", "ZeroDivisionError", "TypeError", "float"]
    batched = kinds(lambda xs: list(map(invert, xs)), range(2, 7), batch_size=2)
    assert batched == ["float"] * 2 + ["ZeroDivisionError"] * 2 + ["float"]
    with pytest.raises(SystemExit):
        kinds(sys.exit, [3])


def test_what_cannot_be_pickled_fails_only_its_own_item(two):
    items = [1, threading.Lock(), 0, 1]
    found = list(two.map(lambda x: x or threading.Lock(), items, return_exceptions=True))
    assert found[::3] == [1, 1]
    assert "the item can't be pickled" in str(found[1])
    assert "the result can't be pickled" in str(found[2])


def test_an_exception_of_the_source_comes_after_the_results_before_it(ranks):
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(ranks.map(list, map(invert, range(9)), batch_size=2))
    assert found == list(map(invert, range(5)))


def test_bad_input(ranks):
    for error, text, arguments, options in [
        (TypeError, "func must be a function", (1, []), {}),
        (TypeError, "not iterable", (abs, 1), {}),
        (TypeError, "args must be a tuple", (abs, [], 1), {}),
        (TypeError, "generator function", (lambda x: (yield), []), {}),
        (ValueError, "batch_size must be at least 1", (abs, []), {"batch_size": 0}),
    ]:
        with pytest.raises(error, match=text):
            ranks.map(*arguments, **options)
    for func, text in [(lambda xs: xs[1:], "list of 1"), (dict.fromkeys, "dict"), (sum, "int")]:
        with pytest.raises(ValueError, match=f"items 0 to 1, a batch of 2, it returned a {text}"):
            next(ranks.map(func, range(9), batch_size="2"))


def test_break_interrupts_slow_items_and_never_ends_the_ranks(two):
    def work(item):
        if item == 1:
            time.sleep(HOUR)
        elif item == 2:  # it outlasts `grace_period`
            Path("deaf").touch()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(3)

    kept = two.keep(int, "7")
    for _ in two.map(work, itertools.count()):
        until(Path("deaf").exists)
        break
    assert two.run(tfoo.all_gather, kept) == [7, 7]


def test_ctrl_c_brings_the_ranks_back():
    def work(item):
        if item == 3:
            os.kill(caller, signal.SIGINT)
        time.sleep(HOUR * (item > 2))

    caller = os.getpid()
    with tfoo.Ranks(2) as ranks:
        kept = ranks.keep(int, "7")
        with pytest.raises(KeyboardInterrupt):
            list(ranks.map(work, itertools.count(), return_exceptions=True))
        assert ranks.run(tfoo.all_gather, kept) == [7, 7]
        assert list(ranks.map(abs, range(-3, 0))) == [3, 2, 1]


def test_other_calls_and_maps_may_come_between_results(ranks):
    with torch.no_grad():
        # The ranks keep the mode that the map began in. A world of one is a plain lazy map.
        inner = ranks.map(lambda n: n + torch.is_grad_enabled() * tfoo.get_local_rank(), range(60))
        assert next(inner) == 0
    for number, value in enumerate(ranks.map(str, inner), 1):
        assert (value, ranks.run(tfoo.broadcast, ranks.keep(int, number))) == (str(number), number)
    assert number == 59


def test_maps_from_several_threads(two):
    with ThreadPoolExecutor(3) as pool:
        totals = pool.map(lambda n: sum(two.map(abs, range(n))) + two.run(int), range(100, 109))
        assert list(totals) == [sum(range(n)) for n in range(100, 109)]


def fold(number, kept):
    """Train with every helper, and report what the item has seen of the world."""
    torch.manual_seed(number)
    model = (tfoo.make_fsdp if number % 2 else tfoo.make_ddp)(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in tfoo.make_loader(torch.ones(6, 1), 2, shuffle=True):
        model(batch.to(tfoo.current_device())).sum().backward()
        optimizer.step()
    kept(ones()).backward()
    tfoo.save_checkpoint(f"{number}.pt", {"model": model}, per_host=True, per_rank={})
    world = [tfoo.get_rank(), tfoo.get_world_size() - 1, tfoo.get_local_world_size() - 1]
    world += [int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) - 1]
    if dist.is_initialized():
        dist.all_reduce(total := ones(), group=dist.new_group())
        world += [dist.get_rank(), dist.get_world_size() - 1, total.item() - 1]
    assert not any(world), world
    assert tfoo.rank_zero_only(len)(tfoo.shard(range(10))) == tfoo.all_reduce(10, "sum")
    assert tfoo.parallelize(2)(tfoo.get_world_size)() == 1 if dist.is_initialized() else True
    time.sleep(0.1)
    return tfoo.get_local_rank(), tfoo.current_device().index


def test_an_item_is_a_world_of_one(ranks):
    kept = ranks.keep(lambda: tfoo.make_ddp(torch.nn.Linear(1, 1)))
    places = set(ranks.map(fold, range(6), [kept]))
    assert places <= set(ranks.run(lambda: tfoo.all_gather(fold_place())))
    assert sorted(os.listdir()) == [f"{number}.pt" for number in range(6)]
    size = ranks.run(tfoo.get_world_size)
    assert (len(places) > 1) == (size > 1)
    assert ranks.run(lambda: size == 1 or dist.new_group().size()) == size


def fold_place():
    return tfoo.get_local_rank(), tfoo.current_device().index


@pytest.mark.slow
@pytest.mark.leaves_files
def test_an_item_is_a_world_of_one_under_torchrun():
    source = f"""
        sys.path += {[str(ROOT / "tests"), str(ROOT / "tests/caller")]!r}
        from test_map import fold

        with tfoo.Ranks() as ranks:
            kept = ranks.keep(lambda: tfoo.make_ddp(torch.nn.Linear(1, 1)))
            assert len(set(ranks.map(fold, range(6), [kept]))) == 2
            print(ranks.run(tfoo.all_reduce, 1, "sum"), os.environ["WORLD_SIZE"])
    """
    assert run(*torchrun("--nproc-per-node=2"), write(source)).stdout.split() == ["2"] * 4
    assert len(list(Path().glob("*.pt"))) == 6


@pytest.mark.parametrize(
    "wrap",
    [tfoo.make_fsdp, lambda model: tfoo.make_ddp(model, bucket_cap_mb=1)],
    ids=["fsdp", "ddp"],
)
def test_a_kept_model_that_needs_all_ranks_is_an_error_in_an_item(wrap, two):
    kept = two.keep(lambda: wrap(torch.nn.Linear(1, 1)))
    with pytest.raises(RuntimeError, match="can't use a sharded model"):
        list(two.map(lambda _, model: model(ones()).backward(), range(4), [kept]))
    assert two.run(tfoo.all_reduce, 1, "sum") == 2


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_dead_rank_names_its_item_after_the_results_before_it(two, batch_size):
    def work(item):
        first = item[0] if batch_size else item
        if first == 0:
            until(Path("dying").exists)
            time.sleep(0.5)
        elif first == 40:
            Path("dying").touch()
            ctypes.string_at(0)
        return item

    found, name = [], "items 40 to 43" if batch_size else "item 40"
    with pytest.raises(tfoo.WorkerDiedError, match=f"(?s)SIGSEGV.*string_at.*It had {name} "):
        found.extend(two.map(work, itertools.count(), batch_size=batch_size))
    assert (found, two.closed, leftovers()) == (list(range(40)), True, [])


def test_output_logs_and_on_caller(two, capsys, caplog):
    def work(item, note):
        print("item", item)
        logging.warning("logged %d", item)
        return note(item)

    seen = []
    assert list(two.map(work, range(9), [tfoo.on_caller(seen.append)])) == [None] * 9
    assert sorted(seen) == list(range(9))
    assert capsys.readouterr().out.count("item") == len(caplog.records) == 9


def test_closing_the_ranks_in_mid_map(two):
    results = two.map(abs, itertools.count())
    next(results)
    two.close()
    assert leftovers() == []
    with pytest.raises(RuntimeError, match="they were closed"):
        list(results)
