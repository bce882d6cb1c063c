"""This module finds a process's rank from the environment variables of known launchers."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torchfoo._system import slurm

Env = Mapping[str, str]


class Launcher(NamedTuple):
    """This names the environment variables in which one launcher gives a process its rank."""

    name: str
    rank: str
    world_size: str
    local_rank: str = ""
    local_size: str = ""
    confirm: Callable[[Env], object] = lambda env: True


class LauncherRank(NamedTuple):
    """This is a process's position in a launcher's job."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None
    local_size: int | None


def _is_pod(env: Env) -> bool:
    """Return whether this process is a Kubeflow pod's own, and not a rank inside one.

    A pod's variables are arguments for torchrun, whose ranks inherit them, and so do ours.
    """
    count = _count_of_pods(env["PET_NNODES"])
    if env.get("LOCAL_RANK") or count is None:
        return False
    if env.get("RANK"):  # the older operator
        return env["RANK"] == env["PET_NODE_RANK"]
    return count > 1


# Innermost first: inside a Slurm job, torchrun's and mpirun's ranks inherit Slurm's values.
# fmt: off
LAUNCHERS = [
    Launcher("Kubeflow", "PET_NODE_RANK", "PET_NNODES", confirm=_is_pod),
    Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
             lambda env: env.get("LOCAL_RANK") or env.get("MASTER_ADDR")),
    Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    Launcher("MVAPICH2", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
             "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
             lambda env: env.get("MPI_LOCALRANKID")),
    Launcher("Cray PALS", "PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher("Cray PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    Launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_GTIDS",
             slurm.is_task),
    Launcher("PMI", "PMI_RANK", "PMI_SIZE", confirm=lambda env: not env.get("SLURM_STEP_ID")),
    Launcher("SageMaker", "SM_CURRENT_HOST", "SM_HOSTS",
             confirm=lambda env: "," in env["SM_HOSTS"]),
]
# fmt: on

RANK_ENV_KEYS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def register(rank_env: Mapping[str, str]) -> None:
    """Add the user's launcher, so that the rank helpers know it from here on."""
    rank, size, local_rank, local_size = (rank_env.get(key, "") for key in RANK_ENV_KEYS)
    row = Launcher("rank_env", rank, size, local_rank, local_size)
    if row not in LAUNCHERS:
        LAUNCHERS.insert(2, row)  # after torchrun, whose variables our own ranks have


def detect(env: Env) -> LauncherRank | None:
    """Return this process's position in a launcher's job, or `None` if no launcher started it."""
    return next((found for _, found in _matches(env)), None)


def why_unusable(env: Env) -> str | None:
    """Return why variables that state a larger world can't be used, or `None` if none do.

    Call this when `detect` finds no launcher.
    """
    pods = env.get("PET_NNODES", "").strip()
    if _count_of_pods(pods) is None and ":" in pods:
        return (
            f"PET_NNODES={pods} asks for an elastic job, but torchfoo's number of ranks is fixed. "
            "Start this script with torchrun there"
        )
    if (_count_of_pods(pods) or 1) > 1:
        return (
            f"PET_NNODES={pods} asks for several pods, but no PET_NODE_RANK numbers this one. "
            "Start this script with torchrun there"
        )
    size = env.get("WORLD_SIZE", "").strip()
    rank_names = [name for name in ("RANK", "NODE_RANK") if env.get(name, "").strip().isdigit()]
    if size.isdigit() and int(size) > 1 and rank_names:
        lacking = "MASTER_ADDR" if "RANK" in rank_names else "RANK"
        return (
            f"WORLD_SIZE={size} and {rank_names[0]} say that this process is one of several, but "
            f"{lacking} isn't set. Set it, or unset those two"
        )
    if (_number(env, "PALS_RANKID") or 0) > 0 or (_number(env, "PALS_LOCAL_SIZE") or 1) > 1:
        return "Cray PALS has started several ranks, but doesn't say how many. Set WORLD_SIZE"
    for row in LAUNCHERS:
        is_own_name = row.world_size.startswith(("OMPI_", "MV2_", "JSM_"))
        if is_own_name and (_number(env, row.world_size) or 1) > 1 and not env.get(row.rank):
            return f"{row.world_size}={env[row.world_size]} is set, but {row.rank} isn't"
    return None


def _count_of_pods(text: str) -> int | None:
    """Return the count in torchrun's `N` or `MIN:MAX` form, or `None` unless it is one number."""
    least, _, most = text.strip().partition(":")
    return int(least) if least.isdigit() and most in ("", least) else None


def describe(env: Env) -> str:
    """Describe the job for a message. Many tools besides torchrun set RANK and WORLD_SIZE."""
    row, _ = next(_matches(env))
    if _is_anonymous(row, env) or row.name == "Kubeflow":
        return f"the job with {_quote(row, env)}"
    return f"the job that {row.name} started"


def contradiction(env: Env) -> str | None:
    """Return a warning if two launchers' variables contradict each other, or else `None`.

    A nested launcher makes a larger world. Variables that don't may be left over.
    """
    (row, used), *others = _matches(env)
    if row.name == "Kubeflow":  # its older operator's WORLD_SIZE counts ranks, and not pods
        return None
    if not _is_anonymous(row, env):
        # RANK and WORLD_SIZE alone make no launcher, but libraries go by them.
        bare = LAUNCHERS[1]
        given = env.get(bare.rank), env.get(bare.world_size)
        if all(given) and given != (str(used.rank), str(used.world_size)):
            return _contradiction(bare, row, "last", env)
        return None
    for other, outer in others:
        differs = (used.rank, used.world_size) != (outer.rank, outer.world_size)
        if differs and used.world_size <= outer.world_size:
            return _contradiction(row, other, "first", env)
    return None


def _contradiction(anonymous: Launcher, named: Launcher, winner: str, env: Env) -> str:
    return (
        f"{_quote(anonymous, env)} contradict {named.name}'s {_quote(named, env)}. torchfoo goes "
        f"by the {winner} two. Unset {anonymous.rank} and {anonymous.world_size} if they are stale"
    )


def _is_anonymous(row: Launcher, env: Env) -> bool:
    return row.name == "rank_env" or (row.name == "torchrun" and "TORCHELASTIC_RUN_ID" not in env)


def _quote(row: Launcher, env: Env) -> str:
    return f"{row.rank}={env[row.rank]} and {row.world_size}={env[row.world_size]}"


def sagemaker_hosts(env: Env) -> list[str]:
    """Return the hosts of the SageMaker job."""
    return json.loads(env["SM_HOSTS"])


def _matches(env: Env) -> Iterator[tuple[Launcher, LauncherRank]]:
    for row in LAUNCHERS:
        if not (env.get(row.rank) and env.get(row.world_size) and row.confirm(env)):
            continue
        rank = _number(env, row.rank)
        size = _number(env, row.world_size)
        if rank is None or size is None or rank < 0:  # some tools say "not distributed" with -1
            continue
        if rank >= size:
            raise ValueError(f"{row.rank}={rank} is outside a world of {row.world_size}={size}")
        local_rank = _number(env, row.local_rank)
        local_size = _number(env, row.local_size)
        yield row, LauncherRank(row.name, rank, size, local_rank, local_size)


def _number(env: Env, name: str) -> int | None:
    text = env.get(name)
    if not text:
        return None
    if name == "SLURM_GTIDS":  # the ranks on this host
        return len(text.split(","))
    if name == "PET_NNODES":
        return _count_of_pods(text)
    if name == "SM_HOSTS":
        return len(sagemaker_hosts(env))
    if name == "SM_CURRENT_HOST":
        return sagemaker_hosts(env).index(text)
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {text!r}") from None
