"""This module handles the environment variables that ranks get, on this host and on others."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

# Settings of torch and the libraries around it, which mean the same on every host.
_PORTABLE = re.compile(
    r"(PY)?TORCH|PYTHON|NCCL_|GLOO_|CUDA_|CUBLAS_|CUDNN_|OMP_|MKL_|HF_|TRANSFORMERS_|TOKENIZERS_"
    r"|ACCELERATE_|WANDB_|TQDM_"
)
_HOST_SPECIFIC = re.compile(
    r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES$|CUDA_(HOME|PATH)$|PYTHONHOME$|HOST(NAME)?$|TMPDIR$"
    r"|DISPLAY$|SSH_|XDG_RUNTIME_DIR$|TORCHELASTIC_"
)
# NCCL_IB_PKEY is no secret: it names an InfiniBand partition.
_SECRET = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|(?<!IB_P)KEY$|_KEY_", re.IGNORECASE)
# What the dynamic loader, the interpreter, torch and numpy read once, as they start.
_READ_AT_START = re.compile(
    r"(DY)?LD_|PYTHON|_?(PY)?TORCH|CUDA|HIP_|ROCR_|[GK]?O?MP_|MKL_|OPENBLAS_|NPY_|ATEN_|DNNL_"
    r"|ONEDNN_|MALLOC_|GLIBC_|GLOG_|LANG|LC_|TZ$|HOME$"
)
_VOLATILE = {"PYTEST_CURRENT_TEST", "OLDPWD", "PWD", "_", "COLUMNS", "LINES"}
_VOLATILE |= {"TORCHINDUCTOR_CACHE_DIR"}  # torch sets it when the caller first makes an optimizer

# torchrun's sign that rank 0 is only a client of the store at MASTER_PORT, like the other ranks.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def _inherited() -> dict[str, str]:
    with suppress(OSError):  # on Linux, the environment from before the program's first line
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    return dict(os.environ)


_INHERITED = _inherited()
# The `patched` blocks that are running, and the values that their variables had before any of them.
_patches: dict[object, Mapping[str, str | None]] = {}
_originals: dict[str, str | None] = {}
_lock = threading.RLock()


def is_host_specific_or_secret(name: str) -> bool:
    """Return whether a variable is host-specific or secret, and so isn't sent to other hosts."""
    return bool(_HOST_SPECIFIC.match(name) or _SECRET.search(name))


def for_other_hosts(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to send to other hosts.

    These are libraries' settings and what the program set itself, without secrets and host details.
    """
    return {
        name: value
        for name, value in env.items()
        if (_PORTABLE.match(name) or _INHERITED.get(name) != value)
        and not is_host_specific_or_secret(name)
        and name not in _VOLATILE
    }


def fixed_at_start(env: Mapping[str, str], everything: bool) -> frozenset[tuple[str, str]]:
    """Return the variables whose change a running process would miss."""
    return frozenset(
        (name, value)
        for name, value in env.items()
        if name not in _VOLATILE and (everything or _READ_AT_START.match(name))
    )


class RankPosition(NamedTuple):
    """This is a rank's position among the others. The defaults are a world of one."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: int = 0
    hosts: int = 1


def for_rank(
    position: RankPosition, on_gpus: bool, endpoint: tuple[str, int] | None
) -> dict[str, str]:
    """Return the variables that torchrun would set, from which libraries learn of the group."""
    variables: dict[str, object] = {
        "RANK": position.rank,
        "ROLE_RANK": position.rank,
        "WORLD_SIZE": position.world_size,
        "ROLE_WORLD_SIZE": position.world_size,
        "LOCAL_RANK": position.local_rank,
        "LOCAL_WORLD_SIZE": position.local_size,
        "GROUP_RANK": position.host,
        "GROUP_WORLD_SIZE": position.hosts,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "torchfoo",  # without it, Lightning believes Slurm's variables
    }
    if endpoint:
        variables["MASTER_ADDR"], variables["MASTER_PORT"] = endpoint
    if not on_gpus:  # without it, accelerate ignores the group
        variables["ACCELERATE_USE_CPU"] = "true"
    return {name: str(value) for name, value in variables.items()}


# A module that reads one of these as it loads can't be imported once for all ranks.
PER_RANK = (*for_rank(RankPosition(), False, ("", 0)), "TORCHELASTIC_RESTART_COUNT")


@contextmanager
def patched(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for this block. `None` unsets one.

    Blocks in different threads may end in any order. The one that began last counts.
    """
    with _lock:
        token = object()
        _patches[token] = variables
        _originals.update({n: os.environ.get(n) for n in variables if n not in _originals})
        update(variables)
    try:
        yield
    finally:
        with _lock:
            del _patches[token]
            for name in variables:
                values = [patch[name] for patch in _patches.values() if name in patch]
                update({name: values[-1] if values else _originals.pop(name)})


def unpatched() -> dict[str, str]:
    """Return the environment, without what running calls have put into it."""
    return {name: value for name, value in (os.environ | _originals).items() if value is not None}


@contextmanager
def watching_reads(on_read: Callable[[str], object]) -> Iterator[None]:
    """Call `on_read` with the name of each environment variable that is read in this block.

    `get`, `in`, `copy` and `os.getenv` all come through the one method that this replaces.
    """
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def read(self: Any, name: Any) -> Any:
        on_read(os.fsdecode(name))
        return original(self, name)

    kind.__getitem__ = read
    try:
        yield
    finally:
        kind.__getitem__ = original


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    """Return what `update` takes to turn `old` into `new`."""
    return {name: new.get(name) for name, _ in old.items() ^ new.items()}


def update(variables: Mapping[str, str | None]) -> None:
    """Set these environment variables. `None` unsets one."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
