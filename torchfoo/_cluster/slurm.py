"""What Slurm's environment variables say about the job."""

import itertools
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch, extern and interactive steps have ids from here up


def expand(nodelist: str) -> list[str]:
    """Spell out a list like `a[01-03,7],b2`. Containers often lack `scontrol`, which would."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def allocation(env: Mapping[str, str]) -> list[str]:
    """The nodes of the job that this process is in, if any."""
    return expand(env.get("SLURM_JOB_NODELIST", "")) if env.get("SLURM_JOB_ID") else []


def is_suspended(env: Mapping[str, str]) -> bool:
    """Whether Slurm has suspended the job that this process is in."""
    if not (job := env.get("SLURM_JOB_ID")):
        return False
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return b"SUSPENDED" in subprocess.run(command, capture_output=True, timeout=5).stdout
    return False


def is_task(env: Mapping[str, str]) -> bool:
    """Whether srun started this process as one of several. A job's own shell only looks so."""
    step, tasks = env.get("SLURM_STEP_ID", ""), env.get("SLURM_STEP_NUM_TASKS", "")
    if not (step.isdigit() and tasks.isdigit()) or env.get("SLURM_PTY_PORT"):
        return False
    return int(step) < _FIRST_SPECIAL_STEP and int(tasks) > 1
