"""How many ranks, on which devices, with which backend. Pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_RANKS_PER_HOST = 1024


class RankLocation(NamedTuple):
    """Where one rank runs, and the GPUs that it sees there, by unique name."""

    host: str
    local_rank: int
    gpus: Sequence[str]


class Plan(NamedTuple):
    workers: list[int]  # by host
    devices: list[int] | None  # by rank; None: all on the CPU
    backend: str


def choose_devices(locations: Sequence[RankLocation]) -> list[int] | None:
    """Each rank's GPU index, or `None` unless every rank gets a GPU of its own."""
    if not all(location.gpus for location in locations):
        return None
    # The modulo serves per-task binding, where each rank sees only its own GPU, as index 0.
    devices = [location.local_rank % len(location.gpus) for location in locations]
    taken = {
        (location.host, location.gpus[index])
        for location, index in zip(locations, devices, strict=True)
    }
    return devices if len(taken) == len(locations) else None


def choose_backend(backend: str, on_gpus: bool) -> str:
    if backend == "auto":
        return "nccl" if on_gpus else "gloo"
    if backend == "nccl" and not on_gpus:
        raise ValueError(
            "backend='nccl' needs a GPU for every rank, and there are too few; "
            "use fewer ranks or backend='auto'"
        )
    return backend


def plan(
    gpus: Sequence[int], world_size: int | None, workers: Sequence[int] | None, backend: str
) -> Plan:
    """Lay ranks out over hosts with the given GPU counts."""
    if workers is None and world_size is None:
        workers = [max(count, 1) for count in gpus]
    elif workers is None:
        assert world_size is not None
        workers = [1] * len(gpus)
        for _ in range(world_size - len(gpus)):  # evenly, free GPUs first
            workers[min(range(len(gpus)), key=lambda h: (workers[h] >= gpus[h], workers[h]))] += 1
    locations = [
        RankLocation(str(host), local_rank, [str(gpu) for gpu in range(gpus[host])])
        for host, count in enumerate(workers)
        for local_rank in range(count)
    ]
    devices = choose_devices(locations)
    return Plan(list(workers), devices, choose_backend(backend, devices is not None))


def too_few_gpus(world_size: int) -> str:
    return (
        f"there are too few GPUs for each of {world_size} ranks to have its own, so all run on "
        "the CPU; use fewer ranks to run on the GPUs"
    )
