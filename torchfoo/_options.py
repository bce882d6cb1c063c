"""This module defines the options of `parallelize`, `launch` and `Ranks`, and checks them."""

import copy
import dataclasses
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from torchfoo import _checks
from torchfoo import _option_values as values
from torchfoo._system.identity import detect
from torchfoo._system.network import is_this_machine
from torchfoo._system.placement import MAX_RANKS_PER_HOST

MAX_HOSTS = 64
START_METHODS = ("spawn", "forkserver")
LAUNCHERS = ("auto", "local", "ssh", "slurm", "torchrun")


class _SharedOptions(TypedDict, total=False):
    """These keywords are common to all three. Type checkers can't read them off `Options`."""

    timeout: float | timedelta | None
    grace_period: float | timedelta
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


class _GroupOptions(_SharedOptions, total=False):
    master_addr: str | None
    master_port: int | str | None
    backend: str


class ParallelizeOptions(_SharedOptions, total=False):
    """These are the keyword-only options of `parallelize`, for type checkers."""

    max_restarts: int


class RanksOptions(_GroupOptions, total=False):
    """These are the keyword options of `Ranks`, for type checkers."""

    force: bool


class LaunchOptions(_GroupOptions, total=False):
    """These are the keyword options of `launch`, for type checkers."""

    world_size: int | str | None
    max_restarts: int


class CommandOptions(NamedTuple):
    """These are the settings that only the `torchfoo` command takes."""

    variables: dict[str, str]  # in the place of torchfoo's own, such as ROLE_NAME
    shows: Callable[[int, str], bool]  # whether a local rank's "stdout" or "stderr" is shown
    hides_a_stream: bool  # so the two must be kept apart
    forks: bool


def _option(default: Any, check: Callable[..., Any], **limits: Any) -> Any:
    """Return the dataclass field of an option.

    `check` takes the option's name, the user's value and `limits`, and returns the normalized
    value.
    """
    metadata = {"check": functools.partial(check, **limits)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclasses.dataclass(frozen=True, repr=False)  # `env` may hold secrets
class Options:
    """This lists every option in normalized form, with its default and its check."""

    world_size: int | None = _option(None, _checks.integer, least=1)
    master_addr: str | None = _option(None, _checks.address)
    master_port: int | None = _option(None, _checks.port)
    backend: str = _option("auto", _checks.backend, ours=("auto", "none"))
    force: bool = _option(False, _checks.flag)
    timeout: float | None = _option(None, _checks.seconds)
    grace_period: float = _option(10, _checks.seconds, allow_zero=True)
    max_restarts: int = _option(0, _checks.integer, least=0)
    env: dict[str, str] = _option({}, values.env)
    show_ranks: frozenset[int] | None = _option(None, values.ranks)
    log_dir: str | None = _option(None, values.path)
    start_method: str | None = _option(None, _checks.choice, choices=START_METHODS)
    preload: tuple[str, ...] = _option((), values.modules)
    launcher: str | None = _option(None, _checks.choice, choices=LAUNCHERS)
    hostnames: tuple[str, ...] = _option((), values.hostnames)
    workers_per_host: int | tuple[int, ...] | Literal["gpu"] | None = _option(None, values.workers)
    ssh_command: tuple[str, ...] = _option(("ssh",), values.command)
    python: str | None = _option(None, values.path)
    rank_env: dict[str, str] | None = _option(None, values.rank_env)
    in_place: bool = _option(True, _checks.flag)
    devices: tuple[int, ...] | None = _option(None, values.gpus)  # empty for the CPU
    command: CommandOptions | None = None  # no user gives this one

    @property
    def is_command(self) -> bool:
        """Return whether these options come from the `torchfoo` command."""
        return self.command is not None

    @property
    def on_cpu(self) -> bool:
        """Return whether the user has asked for `devices="cpu"`."""
        return self.devices == ()

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """Return a checked copy with the given options. `None` and `""` mean the default."""
        changes = {name: _clean(name, value) for name, value in given.items()}
        options = dataclasses.replace(self, **changes)
        options.check_launcher()
        options.check_devices()
        options.check_preload()
        if options.hostnames:
            options.workers_on(len(options.hostnames))
        elif options.world_size and not options.workers_per_host and not options.may_be_launched():
            check_size(options.world_size, hosts=1)
        return options

    def may_be_launched(self) -> bool:
        """Return whether `world_size` might span hosts that these options don't name."""
        return self.launcher == "slurm" or detect(os.environ) is not None or bool(self.rank_env)

    def resolved(self) -> "Options":
        """Return a copy with the defaults that the environment gives at this call."""
        options = dataclasses.replace(
            self,
            start_method=self.start_method or from_environment("start_method") or "spawn",
            launcher=self.launcher or from_environment("launcher") or "auto",
        )
        options.check_launcher()
        options.check_preload()
        return options

    def check_launcher(self) -> None:
        """Raise if `launcher="torchrun"` is combined with another host."""
        others = [host for host in self.hostnames if not is_this_machine(host)]
        if others and self.launcher == "torchrun":
            raise ValueError(
                f"launcher='torchrun' runs on this machine alone, but hostnames has {others[0]!r}"
            )

    def check_preload(self) -> None:
        """Raise if `preload` is combined with `start_method="spawn"`."""
        if self.preload and self.start_method == "spawn":
            raise ValueError(
                "preload is for the warm process of start_method='forkserver', and does nothing "
                "without it"
            )

    def check_devices(self) -> None:
        """Raise if `devices` conflicts with another option."""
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
        """Raise if `world_size` or `devices` disagrees with the `actual` number of ranks."""
        if self.world_size not in (None, actual):
            raise ValueError(f"world_size is {self.world_size}, but {source} {actual} ranks")
        if self.devices and len(self.devices) != actual:
            raise ValueError(f"devices has {len(self.devices)} GPUs, but {source} {actual} ranks")

    def workers_on(self, hosts: int) -> list[int] | None:
        """Check the number of hosts and the world size, and return `worker_counts(hosts)`."""
        if hosts > MAX_HOSTS:
            raise ValueError(
                f"torchfoo starts ranks on at most {MAX_HOSTS} hosts, not {hosts}; "
                "start the script with srun, mpirun or torchrun instead"
            )
        if self.world_size:
            check_size(self.world_size, hosts)
        return self.worker_counts(hosts)

    def worker_counts(self, hosts: int) -> list[int] | None:
        """Return `workers_per_host` as one count for each host, if it was given in numbers."""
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
    """Raise if the world size is too large or too small for this many hosts."""
    if world_size > MAX_RANKS_PER_HOST * hosts:
        raise ValueError(
            f"world_size is {world_size}, above the limit of {MAX_RANKS_PER_HOST:,} ranks per host"
        )
    if world_size < hosts:
        raise ValueError(f"world_size is {world_size}, which leaves some of the {hosts} hosts idle")


def from_environment(option: str) -> Any:
    """Return the checked value of an option's `TORCHFOO_` variable, or `None` if it is unset."""
    name = f"TORCHFOO_{option.upper()}"
    text = _checks.variable(name)
    return None if text is None else _CHECKS[option](name, text)


def _clean(name: str, value: Any) -> Any:
    if name not in _CHECKS:
        close = difflib.get_close_matches(name, _CHECKS, 1)
        guess = f"; did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"unknown option {name!r}{guess}")
    is_unset = value is None or (isinstance(value, str) and not value)
    return getattr(Options(), name) if is_unset else _CHECKS[name](name, value)


def with_all_options(signature: inspect.Signature) -> inspect.Signature:
    """Return `signature` with its `**options` spelled out, for `help`."""
    *parameters, _ = signature.parameters.values()
    defaults = Options()
    for name, kind in ParallelizeOptions.__annotations__.items():
        default = getattr(defaults, name)
        if isinstance(default, tuple | dict):  # a normalized form, which the user writes as `None`
            default = None
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, keyword, default=default, annotation=kind))
    return signature.replace(parameters=parameters)


_CHECKS = {f.name: f.metadata["check"] for f in dataclasses.fields(Options) if f.metadata}
