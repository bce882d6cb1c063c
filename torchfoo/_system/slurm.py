"""This module reads what Slurm's environment variables and commands say about the job."""

import functools
import itertools
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchfoo._errors import warn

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
    """Return the nodes of the job that this process is in, if any."""
    return expand(env.get("SLURM_JOB_NODELIST", "")) if env.get("SLURM_JOB_ID") else []


@functools.cache
def gpus_by_node(job: str) -> dict[str, int]:
    """Return the number of GPUs that the job has on each node, from `scontrol`.

    The variables only echo the request, in one of many forms. Containers may lack `scontrol`, and
    then the result is empty.
    """
    try:
        done = subprocess.run(["scontrol", "-d", "show", "job", job], capture_output=True)
    except FileNotFoundError:
        return {}
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip()
        warn(f"scontrol can't show job {job} ({reason}), so some of its GPUs may go unused")
    return parse_gpus(os.fsdecode(done.stdout), job)


def parse_gpus(details: str, job: str) -> dict[str, int]:
    """Return GPU counts by node, from the output of `scontrol -d show job`.

    Its lines look like `Nodes=a[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:h100:4(IDX:0-3)`.
    """
    # An array's id shows all its jobs.
    records = re.split(r"^(?=JobId=)", details, flags=re.MULTILINE)
    own = "".join(record for record in records if record.startswith(f"JobId={job} "))
    counts = {}
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)", own, re.MULTILINE):
        gpus = sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)\(", resources)))
        counts.update(dict.fromkeys(expand(nodes), gpus))
    return counts


def is_suspended(env: Mapping[str, str]) -> bool:
    """Return whether Slurm has suspended the job that this process is in."""
    job = env.get("SLURM_JOB_ID")
    if not job:
        return False
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return b"SUSPENDED" in subprocess.run(command, capture_output=True, timeout=5).stdout
    return False


def is_task(env: Mapping[str, str]) -> bool:
    """Return whether srun started this process as one of several. A job's shell only looks so."""
    step = env.get("SLURM_STEP_ID", "")
    tasks = env.get("SLURM_STEP_NUM_TASKS", "")
    if not (step.isdigit() and tasks.isdigit()) or _is_pty_step(env):
        return False
    is_step = int(step) < _FIRST_SPECIAL_STEP and int(tasks) > 1
    return is_step and not _is_batch_script(env.get("SLURM_TASK_PID", ""))


@functools.cache
def _is_batch_script(pid: str) -> bool:
    """Return whether this process is a job's batch script.

    sbatch passes on the variables of the step that it is run in, so this asks the task's process.
    That runs Slurm's copy of the script. If it has used `exec`, its parent's title still tells.
    """
    with suppress(OSError):
        if re.search(rb"/job\d+/slurm_script\0", Path(f"/proc/{pid}/cmdline").read_bytes()):
            return True
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return bool(
            re.match(rb"slurmstepd: \[\S+\.batch", Path(f"/proc/{parent}/cmdline").read_bytes())
        )
    return False


def _is_pty_step(env: Mapping[str, str]) -> bool:
    """Return whether this is the interactive task of `srun --pty`.

    An srun inside `srun --pty bash` inherits the variable, but its tasks get pipes or files.
    """
    if not env.get("SLURM_PTY_PORT"):
        return False
    try:
        streams = [os.readlink(f"/proc/{env.get('SLURM_TASK_PID')}/fd/{fd}") for fd in (0, 2)]
    except OSError:
        return True
    return all(stream.startswith("/dev/") for stream in streams)  # the terminal, or /dev/null
