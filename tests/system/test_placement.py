"""The choice of world size, backend and device."""

import itertools
import random

import pytest

from torchfoo._system.placement import Plan, RankLocation, choose_devices, plan, plan_on


@pytest.mark.parametrize(
    ("gpus", "world_size", "workers", "expected"),
    [
        ([0], None, None, Plan([1], None, "gloo")),
        ([0], 4, None, Plan([4], None, "gloo")),
        ([1], None, None, Plan([1], [0], "nccl")),
        ([1], 2, None, Plan([2], None, "gloo")),
        ([8], None, None, Plan([8], list(range(8)), "nccl")),
        ([8], 2, None, Plan([2], [0, 1], "nccl")),
        ([8], 9, None, Plan([9], None, "gloo")),
        ([8, 8], None, None, Plan([8, 8], [*range(8), *range(8)], "nccl")),
        ([8, 8], 16, None, Plan([8, 8], [*range(8), *range(8)], "nccl")),
        ([8, 8], 4, None, Plan([2, 2], [0, 1, 0, 1], "nccl")),
        ([8, 8], None, [1, 9], Plan([1, 9], None, "gloo")),
        ([1, 4], 5, None, Plan([1, 4], [0, 0, 1, 2, 3], "nccl")),
        ([2, 0], None, None, Plan([2, 1], None, "gloo")),
    ],
)
def test_plan(gpus, world_size, workers, expected):
    assert plan(gpus, world_size, workers, "auto") == expected


def test_a_chosen_backend_is_kept_where_it_can_work():
    assert plan([2], None, None, "gloo") == Plan([2], [0, 1], "gloo")
    with pytest.raises(ValueError, match="needs a GPU for every rank"):
        plan([1], 2, None, "nccl")


def test_per_task_binding_shows_each_rank_its_own_gpu_as_index_zero():
    assert choose_devices([RankLocation("a", 0, ["x"]), RankLocation("a", 1, ["y"])]) == [0, 0]
    assert choose_devices([RankLocation("a", 0, ["x"]), RankLocation("a", 1, ["x"])]) is None


def test_ranks_get_gpus_whenever_there_are_enough():
    rng = random.Random(0)
    for _ in range(300):
        gpus = [rng.randint(1, 8) for _ in range(rng.randint(1, 5))]
        size = rng.randint(len(gpus), sum(gpus) + 2)
        chosen = plan(gpus, size, None, "auto")
        assert sum(chosen.workers) == size
        assert min(chosen.workers) >= 1
        assert (chosen.backend == "nccl") == (size <= sum(gpus))


def test_ranks_that_see_overlapping_gpus_each_get_a_free_one():
    closest = [RankLocation("a", n, "abcd" if n % 2 else "efgh") for n in range(8)]
    assert sorted(
        each.gpus[i] for each, i in zip(closest, choose_devices(closest), strict=True)
    ) == [*"abcdefgh"]
    rng = random.Random(0)
    for _ in range(300):
        views = [rng.sample("abcde", rng.randint(0, 3)) for _ in range(rng.randint(1, 5))]
        chosen = choose_devices([RankLocation("a", n, view) for n, view in enumerate(views)])
        possible = any(len(set(gpus)) == len(views) for gpus in itertools.product(*views))
        assert (chosen is not None) == possible
        if chosen:
            assert len({view[i] for view, i in zip(views, chosen, strict=True)}) == len(views)


def test_a_shared_gpu_means_gloo_unless_nccl_is_asked_for():
    assert plan_on([2, 3], 4, "a", "auto") == Plan([2], [2, 3], "nccl")
    assert plan_on([0, 0], 1, "a", "auto") == Plan([2], [0, 0], "gloo")
    assert plan_on([0, 0], 1, "a", "nccl") == Plan([2], [0, 0], "nccl")
