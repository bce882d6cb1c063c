"""The options of `parallelize` and `launch`, checked once."""

import dataclasses
import difflib
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from torchfoo import _checks
from torchfoo._cluster import cpu_cores, devices
from torchfoo._cluster.identity import RANK_ENV_KEYS, detect
from torchfoo._cluster.network import is_this_machine
from torchfoo._group.placement import MAX_RANKS_PER_HOST

MAX_HOSTS = 64
START_METHODS = ("spawn", "forkserver")
LAUNCHERS = ("auto", "local", "ssh", "slurm", "torchrun")
_SET_BY_US = {*RANK_ENV_KEYS, "GROUP_RANK"}


class LaterOptions(TypedDict, total=False):
    """For type checkers: the options that `parallelize` takes only by name."""

    timeout: float | timedelta | None
    grace_period: float | timedelta
    max_restarts: int
    env: Mapping[str, Any] | None
    show_ranks: int | Iterable[int] | str | None
    log_dir: str | os.PathLike[str] | None
    start_method: str | None
    preload: str | Iterable[str] | None
    launcher: str | None
    hostnames: str | Iterable[str] | None
    workers_per_host: int | str | Sequence[int] | None
    ssh_command: str | Sequence[str] | None
    python: str | os.PathLike[str] | None
    rank_env: Mapping[str, str] | None
    in_place: bool
    devices: int | str | torch.device | Iterable[int | str | torch.device] | None


class RanksOptions(LaterOptions, total=False):
    master_addr: str | None
    master_port: int | str | None
    backend: str
    force: bool


class LaunchOptions(RanksOptions, total=False):
    world_size: int | str | None


class CommandOptions(NamedTuple):
    """What only the `torchfoo` command takes."""

    variables: dict[str, str]  # in the place of torchfoo's own, such as ROLE_NAME
    shows: Callable[[int, str], bool]  # whether a local rank's "stdout" or "stderr" is shown
    hides_a_stream: bool  # so the two must be kept apart
    forks: bool


@dataclasses.dataclass(frozen=True)
class Options:
    world_size: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    backend: str = "auto"
    force: bool = False
    timeout: float | None = None
    grace_period: float = 10
    max_restarts: int = 0
    env: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)  # secrets
    show_ranks: frozenset[int] | None = None
    log_dir: str | None = None
    start_method: str | None = None
    preload: tuple[str, ...] = ()
    launcher: str | None = None
    hostnames: tuple[str, ...] = ()
    workers_per_host: int | tuple[int, ...] | Literal["gpu"] | None = None
    ssh_command: tuple[str, ...] = ("ssh",)
    python: str | None = None
    rank_env: dict[str, str] | None = None
    in_place: bool = True
    devices: tuple[int, ...] | None = None  # empty for the CPU
    command: CommandOptions | None = None

    @property
    def is_command(self) -> bool:
        return self.command is not None

    @property
    def on_cpu(self) -> bool:
        return self.devices == ()

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """These options with the given ones, checked. `None` and `""` stand for the default."""
        changes = {}
        for name, value in given.items():
            if name not in _CHECKS:
                close = "".join(
                    f"; did you mean {n!r}?" for n in difflib.get_close_matches(name, _CHECKS, 1)
                )
                raise TypeError(f"unknown option {name!r}{close}")
            unset = value is None or (isinstance(value, str) and not value)
            changes[name] = getattr(Options(), name) if unset else _CHECKS[name](name, value)
        options = dataclasses.replace(self, **changes)
        options.check_launcher()
        options.check_devices()
        if options.hostnames:
            options.workers_on(len(options.hostnames))
        elif options.world_size and not options.workers_per_host and not options.may_be_launched():
            check_size(options.world_size, hosts=1)
        return options

    def may_be_launched(self) -> bool:
        """Whether `world_size` might span hosts that these options don't name."""
        return self.launcher == "slurm" or detect(os.environ) is not None or bool(self.rank_env)

    def resolved(self) -> "Options":
        """With the defaults that the environment gives at this call."""
        options = dataclasses.replace(
            self,
            start_method=self.start_method or from_environment("start_method") or "spawn",
            launcher=self.launcher or from_environment("launcher") or "auto",
        )
        options.check_launcher()
        return options

    def check_launcher(self) -> None:
        others = [host for host in self.hostnames if not is_this_machine(host)]
        if others and self.launcher == "torchrun":
            raise ValueError(
                f"launcher='torchrun' runs on this machine alone, but hostnames has {others[0]!r}"
            )

    def check_devices(self) -> None:
        if self.on_cpu and (self.backend == "nccl" or self.workers_per_host == "gpu"):
            other = "backend='nccl'" if self.backend == "nccl" else "workers_per_host='gpu'"
            raise ValueError(f"devices='cpu' doesn't go with {other}")
        if not self.devices:
            return
        if self.world_size not in (None, len(self.devices)):
            raise ValueError(
                f"world_size is {self.world_size}, but devices has {len(self.devices)}"
            )
        if self.workers_per_host or len(self.hostnames) > 1:
            raise ValueError(
                "devices lists one machine's GPUs, so it doesn't go with workers_per_host or with "
                "several hostnames"
            )

    def check_world_size(self, actual: int, source: str) -> None:
        if self.world_size not in (None, actual):
            raise ValueError(f"world_size is {self.world_size}, but {source} {actual} ranks")
        if self.devices and len(self.devices) != actual:
            raise ValueError(f"devices has {len(self.devices)} GPUs, but {source} {actual} ranks")

    def workers_on(self, hosts: int) -> list[int] | None:
        """`workers_per_host` as one count for each host, if it was given in numbers."""
        if hosts > MAX_HOSTS:
            raise ValueError(
                f"torchfoo starts ranks on at most {MAX_HOSTS} hosts, not {hosts}; "
                "start the script with srun, mpirun or torchrun instead"
            )
        if self.world_size:
            check_size(self.world_size, hosts)
        return self.worker_counts(hosts)

    def worker_counts(self, hosts: int) -> list[int] | None:
        workers = self.workers_per_host
        if workers is None or workers == "gpu":
            return None
        counts = [workers] * hosts if isinstance(workers, int) else list(workers)
        if len(counts) != hosts:
            raise ValueError(f"workers_per_host has {len(counts)} counts for {hosts} hosts")
        if self.world_size not in (None, sum(counts)):
            raise ValueError(
                f"world_size is {self.world_size}, but workers_per_host adds up to {sum(counts)}"
            )
        return counts


def check_size(world_size: int, hosts: int) -> None:
    if world_size > MAX_RANKS_PER_HOST * hosts:
        raise ValueError(
            f"world_size is {world_size}, above the limit of {MAX_RANKS_PER_HOST:,} ranks per host"
        )
    if world_size < hosts:
        raise ValueError(f"world_size is {world_size}, which leaves some of the {hosts} hosts idle")


def from_environment(option: str) -> Any:
    name = f"TORCHFOO_{option.upper()}"
    return _CHECKS[option](name, value) if (value := _checks.variable(name)) else None


def _items(value: Any) -> list[Any]:
    """One value stands for a list of one, and a string may hold several between commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def _hostnames(name: str, value: Any) -> tuple[str, ...]:
    hosts = tuple(_checks.text(name, host).strip() for host in _items(value))
    if not hosts:
        raise ValueError(f"{name} is empty")
    for host in hosts:  # ssh configurations hand a host's name on to a shell
        if not re.fullmatch(r"(?!-)([\w.@+-]+@)?(?!-)[\w.:%+-]+", host):
            raise ValueError(f"{name} has {host!r}, which is not a host name, alias or user@host")
    return hosts


def _devices(name: str, value: Any) -> tuple[int, ...]:
    words = [str(item).strip().lower() for item in _items(value)]  # a torch.device too
    if words == ["cpu"]:
        return ()
    indices = [word.removeprefix("cuda:") for word in words]
    if not (0 < len(indices) <= MAX_RANKS_PER_HOST and all(map(str.isdecimal, indices))):
        raise ValueError(
            f"{name} must be 'cpu' or GPU indices, like [2, 3], '2,3' or 'cuda:2', not {value!r}"
        )
    return tuple(map(int, indices))


def _workers(name: str, value: Any) -> int | tuple[int, ...] | str:
    if isinstance(value, str) and value.strip().lower() == "gpu":
        return "gpu"
    counts = tuple(_checks.integer(name, count, 1, MAX_RANKS_PER_HOST) for count in _items(value))
    return counts[0] if len(counts) == 1 and not isinstance(value, list | tuple) else counts


def nproc(name: str, text: str, on_cpu: bool = False) -> int | Literal["gpu"]:
    """`workers_per_host`, from what torchrun's `--nproc-per-node` takes."""
    word = text.strip().lower()
    if word == "gpu" or (word == "auto" and devices.count() and not on_cpu):
        return "gpu"
    if word in ("cpu", "auto"):
        return cpu_cores.usable_cores()
    return _checks.integer(name, text, 1, MAX_RANKS_PER_HOST)


def _modules(name: str, value: Any) -> tuple[str, ...]:
    modules = tuple(_checks.text(name, getattr(item, "__name__", item)) for item in _items(value))
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise ValueError(f"{name} has {module!r}, which is not a module's name")
    return modules


def _command(name: str, value: Any) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else _items(value)
    if not words:
        raise ValueError(f"{name} is empty")
    return tuple(str(word) if type(word) is int else _checks.text(name, word) for word in words)


def _mapping(name: str, value: Any) -> dict[str, str]:
    """No error shows a value, which may be a secret, nor a name that may have one in it."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not a {type(value).__name__}")
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"a name in {name} must be a string, not a {type(key).__name__}")
        if not key.strip() or "=" in key or "\0" in key:
            raise ValueError(
                f"a name in {name} can't be an environment variable's: it is blank, or holds an = "
                "or a NUL"
            )
        if not isinstance(item, str | int | float | os.PathLike):
            kind = type(item).__name__
            raise TypeError(f"{name}[{key!r}] must be a string, a number or a path, not a {kind}")
        if "\0" in str(item):
            raise ValueError(f"{name}[{key!r}] can't be an environment variable: it holds a NUL")
    return {key: str(item) for key, item in value.items()}


def _env(name: str, value: Any) -> dict[str, str]:
    variables = _mapping(name, value)
    if clash := _SET_BY_US.intersection(variables):
        raise ValueError(f"{name} can't set {min(clash)}, which torchfoo sets for each rank")
    return variables


def _rank_env(name: str, value: Any) -> dict[str, str]:
    names = _mapping(name, value)
    if not {"RANK", "WORLD_SIZE"} <= names.keys() <= set(RANK_ENV_KEYS):
        raise ValueError(
            f"{name} takes RANK and WORLD_SIZE, and may take LOCAL_RANK and LOCAL_WORLD_SIZE; "
            f"it has {list(names)}"
        )
    return names


def ranks(name: str, value: Any) -> frozenset[int] | None:
    if isinstance(value, str) and value.lower() == "all":
        return None
    return frozenset(_checks.integer(name, rank, 0) for rank in _items(value))


def _path(name: str, value: Any) -> str:
    return os.path.expanduser(_checks.text(name, value))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "world_size": functools.partial(_checks.integer, least=1),
    "master_addr": _checks.address,
    "master_port": _checks.port,
    "backend": functools.partial(_checks.backend, ours=("auto", "none")),
    "force": _checks.flag,
    "timeout": _checks.seconds,
    "grace_period": functools.partial(_checks.seconds, allow_zero=True),
    "max_restarts": functools.partial(_checks.integer, least=0),
    "env": _env,
    "show_ranks": ranks,
    "log_dir": _path,
    "start_method": functools.partial(_checks.choice, choices=START_METHODS),
    "preload": _modules,
    "launcher": functools.partial(_checks.choice, choices=LAUNCHERS),
    "hostnames": _hostnames,
    "workers_per_host": _workers,
    "ssh_command": _command,
    "python": _path,
    "rank_env": _rank_env,
    "in_place": _checks.flag,
    "devices": _devices,
}
