"""Helpers for the tests. Every rank imports this module, so it imports little."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = "import os, signal, sys, time, torch, torchfoo as tfoo\n"
shared_processes = set()  # the ids of those that the `shared_ranks` fixture has started


def write(source, name="script.py", prelude=PRELUDE):
    """Write a Python file into the test's own folder."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(prelude + textwrap.dedent(source))
    return path


def run(*command, check=True, env=None, **options):
    """Run a command to its end, with no input."""
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=350,
        **options,
    )
    assert not check or done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done


def script(source, *args, **options):
    """Run source code as a script, in a new interpreter."""
    return run(sys.executable, write(source), *args, **options)


def start(*command):
    """Start a command. Its output and errors arrive together."""
    return subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def torchrun(*options):
    command = [sys.executable, "-m", "torch.distributed.run"]
    return [*command, "--standalone", "--local-addr=127.0.0.1", *options]


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)
    return result


def files(pattern, count):
    """Wait for ranks to make `count` files in the test's folder."""
    until(lambda: len(list(Path().glob(pattern))) >= count)
    return sorted(Path().glob(pattern))


def is_alive(pid):
    """Return whether the process runs. A zombie doesn't, nor one that the kernel tears down."""
    try:
        flags = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return not int(flags) & 4  # PF_EXITING


def ones(*size):
    """Return a tensor of ones on this rank's device."""
    import torch

    import torchfoo

    return torch.ones(size or 1, device=torchfoo.current_device())


def gpu_name(index=None):
    """Return the UUID of a visible GPU, or of this rank's. It is the same in every process."""
    import torch

    import torchfoo

    device = torchfoo.current_device() if index is None else index
    return str(torch.cuda.get_device_properties(device).uuid)


def warm_agents():
    from torchfoo._caller import agents

    return [link.process.pid for link in agents._idle]


def adopt_orphans():
    """Make every descendant stay one, even when its parent dies, so that leaks show."""
    import ctypes

    if sys.platform == "linux":
        assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER


def leftovers():
    """Return this process's living descendants, but for the warm agents and the shared ranks."""
    import psutil

    children = psutil.Process().children(recursive=True)
    allowed = {*warm_agents(), *shared_processes}
    return [c for c in children if is_alive(c.pid) and c.pid not in allowed]
