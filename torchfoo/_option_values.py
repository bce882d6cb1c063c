"""Each function here checks the value of one option, and returns it in normalized form."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torchfoo import _checks
from torchfoo._system import cpu_cores, devices
from torchfoo._system.identity import RANK_ENV_KEYS
from torchfoo._system.placement import MAX_RANKS_PER_HOST

_SET_BY_US = {*RANK_ENV_KEYS, "GROUP_RANK"}


def _items(value: Any) -> list[Any]:
    """Return `value` as a list. One value is a list of one, and a string is split at commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    if isinstance(value, Iterable):
        return list(value)
    return [value]


def hostnames(name: str, value: Any) -> tuple[str, ...]:
    """Return the checked host names, ssh aliases or `user@host` entries."""
    hosts = tuple(_checks.text(name, host).strip() for host in _items(value))
    if not hosts:
        raise ValueError(f"{name} is empty")
    for host in hosts:  # ssh configurations hand a host's name on to a shell
        if not re.fullmatch(r"(?!-)([\w.@+-]+@)?(?!-)[\w.:%+-]+", host):
            raise ValueError(f"{name} has {host!r}, which is not a host name, alias or user@host")
    return hosts


def gpus(name: str, value: Any) -> tuple[int, ...]:
    """Return the GPU indices that `devices` lists, or an empty tuple for the CPU."""
    words = [str(item).strip().lower() for item in _items(value)]  # a torch.device too
    if words == ["cpu"]:
        return ()
    indices = [word.removeprefix("cuda:") for word in words]
    if not (0 < len(indices) <= MAX_RANKS_PER_HOST and all(map(str.isdecimal, indices))):
        raise ValueError(
            f"{name} must be 'cpu' or GPU indices, like [2, 3], '2,3' or 'cuda:2', not {value!r}"
        )
    return tuple(map(int, indices))


def workers(name: str, value: Any) -> int | tuple[int, ...] | str:
    """Return `workers_per_host` as one count, a count for each host, or `"gpu"`."""
    if isinstance(value, str) and value.strip().lower() == "gpu":
        return "gpu"
    counts = tuple(_checks.integer(name, count, 1, MAX_RANKS_PER_HOST) for count in _items(value))
    return counts[0] if len(counts) == 1 and not isinstance(value, list | tuple) else counts


def nproc(name: str, text: str, on_cpu: bool = False) -> int | Literal["gpu"]:
    """Return `workers_per_host` for a value of torchrun's `--nproc-per-node`."""
    word = text.strip().lower()
    if word == "gpu" or (word == "auto" and devices.count() and not on_cpu):
        return "gpu"
    if word in ("cpu", "auto"):
        return cpu_cores.usable_cores()
    return _checks.integer(name, text, 1, MAX_RANKS_PER_HOST)


def modules(name: str, value: Any) -> tuple[str, ...]:
    """Return the names of modules, which may be given as names or as modules."""
    modules = tuple(_checks.text(name, getattr(item, "__name__", item)) for item in _items(value))
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise ValueError(f"{name} has {module!r}, which is not a module's name")
    return modules


def command(name: str, value: Any) -> tuple[str, ...]:
    """Return a command as its words. A string is split as a shell would split it."""
    words: list[Any] = shlex.split(value) if isinstance(value, str) else _items(value)
    if not words:
        raise ValueError(f"{name} is empty")
    texts = [str(word) if type(word) is int else word for word in words]  # as in ["-p", 22]
    return tuple(_checks.text(name, text) for text in texts)


def _mapping(name: str, value: Any) -> dict[str, str]:
    """Return checked environment variables. No error shows a value, which may be a secret."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not a {type(value).__name__}")
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"a name in {name} must be a string, not a {type(key).__name__}")
        if not key.strip() or "=" in key or "\0" in key:
            # Without a value of its own, a key like "TOKEN=abc" has one in it.
            shown = key if item else key.partition("=")[0] + "..."
            raise ValueError(f"{name}[{shown!r}] can't be an environment variable")
        if not isinstance(item, str | int | float | os.PathLike):
            kind = type(item).__name__
            raise TypeError(f"{name}[{key!r}] must be a string, a number or a path, not a {kind}")
        if "\0" in str(item):
            raise ValueError(f"{name}[{key!r}] can't be an environment variable: it holds a NUL")
    return {key: str(item) for key, item in value.items()}


def env(name: str, value: Any) -> dict[str, str]:
    """Return the `env` option's variables, or raise if one is torchfoo's to set."""
    variables = _mapping(name, value)
    clash = _SET_BY_US.intersection(variables)
    if clash:
        raise ValueError(f"{name} can't set {min(clash)}, which torchfoo sets for each rank")
    return variables


def rank_env(name: str, value: Any) -> dict[str, str]:
    """Return the `rank_env` option, or raise if its keys are wrong."""
    names = _mapping(name, value)
    if not {"RANK", "WORLD_SIZE"} <= names.keys() <= set(RANK_ENV_KEYS):
        raise ValueError(
            f"{name} takes RANK and WORLD_SIZE, and may take LOCAL_RANK and LOCAL_WORLD_SIZE; "
            f"it has {list(names)}"
        )
    return names


def ranks(name: str, value: Any) -> frozenset[int] | None:
    """Return a set of ranks, or `None` for `"all"`."""
    if isinstance(value, str) and value.lower() == "all":
        return None
    return frozenset(_checks.integer(name, rank, 0) for rank in _items(value))


def path(name: str, value: Any) -> str:
    """Return a path as a string, with `~` expanded."""
    return os.path.expanduser(_checks.text(name, value))
