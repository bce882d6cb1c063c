"""These pure functions choose the number of ranks, their devices and their backend."""

from collections.abc import Sequence
from typing import NamedTuple

from torchfoo._errors import name_ranks

MAX_RANKS_PER_HOST = 1024


class RankLocation(NamedTuple):
    """This says where one rank runs, and which GPUs it sees there, by unique name."""

    host: str
    local_rank: int
    gpus: Sequence[str]


class Plan(NamedTuple):
    """A plan has the number of ranks on each host, their devices and their backend."""

    workers: list[int]  # by host
    devices: list[int] | None  # by rank; None: all on the CPU
    backend: str


def choose_devices(locations: Sequence[RankLocation]) -> list[int] | None:
    """Return each rank's GPU index, or `None` unless every rank can have a GPU of its own.

    Ranks may see different GPUs, or overlapping ones. Each prefers the index of its local rank.
    """
    owners: dict[tuple[str, str], int] = {}  # by host and GPU
    devices = [0] * len(locations)

    def assign(rank: int, asked: set[int]) -> bool:
        """Take a free GPU, or else one whose owner can move to another."""
        host, local_rank, gpus = locations[rank]
        asked.add(rank)
        indices = [(local_rank + n) % len(gpus) for n in range(len(gpus))]
        for index in sorted(indices, key=lambda index: (host, gpus[index]) in owners):
            owner = owners.get((host, gpus[index]))
            if owner is None or (owner not in asked and assign(owner, asked)):
                owners[host, gpus[index]] = rank
                devices[rank] = index
                return True
        return False

    return devices if all(assign(rank, set()) for rank in range(len(locations))) else None


def clash(locations: Sequence[RankLocation]) -> str | None:
    """Return a message that names ranks that would share a GPU, or `None`."""
    for host, _, gpus in locations:
        ranks = [n for n, each in enumerate(locations) if (each.host, each.gpus) == (host, gpus)]
        if 0 < len(gpus) < len(ranks):
            return (
                f"{name_ranks(ranks)} on {host} would share a GPU, but nccl needs one for every "
                "rank. Start fewer processes on that host, or give each its own GPUs with "
                "CUDA_VISIBLE_DEVICES"
            )
    return None


def choose_backend(backend: str, on_gpus: bool, sharing: bool = False) -> str:
    """Resolve the backend `"auto"`, and raise if nccl is asked for without GPUs."""
    if backend == "auto":
        return "nccl" if on_gpus and not sharing else "gloo"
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


def plan_on(devices: Sequence[int], gpus: int, host: str, backend: str) -> Plan:
    """Return the plan for one host's ranks, on the GPUs that the user has listed."""
    check_devices(devices, gpus, host)
    sharing = len(set(devices)) < len(devices)
    return Plan([len(devices)], list(devices), choose_backend(backend, True, sharing))


def check_devices(devices: Sequence[int], gpus: int, host: str) -> None:
    """Raise if `devices` names a GPU that the host lacks."""
    if max(devices) >= gpus:
        raise ValueError(
            f"devices has GPU {max(devices)}, but those on {host} are {[*range(gpus)]}"
        )


def too_few_gpus(world_size: int) -> str:
    """Return the warning that all ranks run on the CPU for lack of GPUs."""
    return (
        f"there are too few GPUs for each of {world_size} ranks to have its own, so all run on "
        "the CPU; use fewer ranks to run on the GPUs"
    )


def idle_gpus(host: str, gpus: int, ranks: int) -> str:
    """Return the warning that a launcher has started fewer ranks than a host has GPUs."""
    started = "1 rank" if ranks == 1 else f"{ranks} ranks"
    return (
        f"{host} has {gpus} GPUs, but the launcher started only {started} there; have it "
        "start one process per GPU, or start one per host and pass workers_per_host='gpu'"
    )
