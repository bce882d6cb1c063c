"""This module chooses a call's hosts, and builds the command that starts each one's agent."""

import enum
import os
import re
import shlex
import socket
import sys
from typing import NamedTuple

from torchfoo._caller.local import is_env_taken
from torchfoo._options import Options
from torchfoo._payload.pickling import scripts
from torchfoo._system import environment, network, slurm

PYTHON_MARK = b"torchfoo-python "

# Run by each host's Python. It says its version before any import can fail, and reads the
# agent's environment from stdin, which keeps values off command lines.
_BOOTSTRAP = (
    "import os,sys;sys.path[:]=filter(None,sys.path);import json;print();"
    f'print("{PYTHON_MARK.decode()}%d.%d"%sys.version_info[:2]);sys.stdout.flush();'
    'os.environ.update(json.loads(sys.stdin.readline()));os.chdir("/");'
    'os.execv(sys.executable,[sys.executable,"-m","torchfoo._agent"]+sys.argv[1:])'
)

# One task with all that the job has on the node, even from inside another step.
_SRUN = "srun -N1 -n1 --overlap --whole --cpu-bind=none --mpi=none --export=ALL --unbuffered -Q"
# srun would take these as options for its own step.
_STEP_OPTIONS = re.compile(
    r"S(LURM|RUN)_(NTASKS|NPROCS|CPUS_PER|GPUS_PER|GPUS$|GPU_BIND|GRES$|TRES_|CPU_BIND|LABELIO"
    r"|DISTRIBUTION|HOSTFILE|STD(IN|OUT|ERR)MODE|EXACT|EXCLUSIVE|ARBITRARY|MEM_PER)"
)


class Route(enum.Enum):
    """A route says how the caller reaches a host."""

    LOCAL = "local"
    SSH = "ssh"
    SLURM = "slurm"


class Host(NamedTuple):
    """A host is described by its name and the command that starts its agent."""

    name: str
    command: tuple[str, ...]
    via: Route
    same_python: bool

    @property
    def is_local(self) -> bool:
        """Return whether the agent is started directly, without ssh or srun."""
        return self.via is Route.LOCAL

    def command_environment(self) -> dict[str, str]:
        """Return the environment in which to run `command`."""
        if self.via is not Route.SLURM:
            return dict(os.environ)
        return {  # srun hands its whole environment on
            name: value
            for name, value in os.environ.items()
            if not _STEP_OPTIONS.match(name)
            and (name.startswith("SLURM_") or not environment.is_host_specific_or_secret(name))
        }

    def variables(self, options: Options) -> dict[str, str]:
        """Return the environment of this host's ranks: the caller's current one, plus `env`."""
        callers = dict(os.environ)
        if is_env_taken(options.env):  # another thread's call has put its own `env` there
            callers = environment.unpatched()
        if not self.is_local:
            return _with_hash_seed(environment.for_other_hosts(callers) | options.env)
        # If a launcher started the caller, its store isn't these ranks'.
        own = {k: v for k, v in callers.items() if not k.startswith("TORCHELASTIC_")}
        return _with_hash_seed(own | options.env)

    def search_path(self) -> list[str]:
        """Return the module search path for this host's agent and ranks."""
        return scripts.search_path(whole=self.is_local and self.same_python)


def choose_hosts(options: Options, world_size: int | None) -> list[Host]:
    """Choose the hosts for a call, from the options and any Slurm allocation."""
    nodes = slurm.allocation(os.environ)
    if options.launcher == "slurm" and not nodes:
        raise ValueError("launcher='slurm' needs an allocation; run this inside sbatch or salloc")
    if options.launcher == "ssh" and not (options.hostnames or nodes):
        raise ValueError("launcher='ssh' needs hostnames")
    takes_whole_job = options.launcher in ("auto", "ssh", "slurm") and not options.hostnames
    if (
        nodes
        and takes_whole_job
        and not world_size
        and "SLURM_JOB_NODELIST_HET_GROUP_1" in os.environ
    ):
        raise ValueError(
            "torchfoo can't start ranks on all parts of a heterogeneous Slurm job. Ask for one "
            "kind of node, or pass hostnames or a world_size to use the first part alone"
        )
    if options.launcher in ("ssh", "slurm"):
        nodes_used = nodes[:1] if options.devices else nodes  # `devices` are one machine's
        names = options.hostnames or nodes_used
        outside = set(names) - set(nodes)
        if options.launcher == "slurm" and outside:
            raise ValueError(f"hostnames has {min(outside)!r}, which is not in the allocation")
        return [_host(name, Route(options.launcher), options) for name in names]
    if options.launcher == "auto" and options.hostnames:
        return [_host(name, _route_to(name, nodes), options) for name in options.hostnames]
    if options.launcher == "auto" and nodes:
        names = _choose_nodes(nodes, options, world_size)
        if len(names) > 1 or not _is_own_node(names[0]):
            return [_host(name, Route.SLURM, options) for name in names]
    return [_host(socket.gethostname(), Route.LOCAL, options)]


def _route_to(name: str, nodes: list[str]) -> Route:
    if name in nodes:
        return Route.LOCAL if _is_own_node(name) else Route.SLURM
    return Route.LOCAL if network.is_this_machine(name) else Route.SSH


def _gpus_on(node: str) -> int:
    return slurm.gpus_by_node(os.environ["SLURM_JOB_ID"]).get(node, 0)


def _is_own_node(node: str) -> bool:
    """Return whether the caller runs on this node, with access to the job's GPUs there.

    salloc's shell is on the submitting host. Even if that is a node, the shell has no GPUs there.
    """
    if os.environ.get("SLURMD_NODENAME") == node:
        return True
    return network.is_this_machine(node) and not _gpus_on(node)


def _choose_nodes(nodes: list[str], options: Options, world_size: int | None) -> list[str]:
    """Choose all usable nodes, or as few as `world_size` needs, with the caller's own first."""
    workers = options.workers_per_host
    if len(nodes) == 1:
        return nodes
    if workers in (None, "gpu") and not options.on_cpu:  # one CPU rank would move all to the CPU
        nodes = [node for node in nodes if _gpus_on(node)] or nodes
    if world_size is None:
        return nodes
    nodes = sorted(nodes, key=lambda node: not _is_own_node(node))
    if options.devices or (options.on_cpu and not workers):
        return nodes[:1]
    if isinstance(workers, tuple):
        return nodes[: len(workers)]
    ranks = 0
    for count, node in enumerate(nodes, 1):
        ranks += workers if isinstance(workers, int) else _gpus_on(node)
        if ranks >= world_size:
            return nodes[:count]
    return nodes[:1]  # too few GPUs, so the ranks will run on the CPU


def _host(name: str, via: Route, options: Options) -> Host:
    python = options.python or sys.executable
    if python.startswith("-"):  # a path, never an option
        python = f"./{python}"
    location = "local" if via is Route.LOCAL else "remote"
    command = [python, "-c", _BOOTSTRAP, location]
    if via is Route.SSH:  # ssh gives its command to a shell
        command = [*options.ssh_command, name, f"exec {shlex.join(command)}"]
    elif via is Route.SLURM:
        # `--whole` leaves out GPUs, and the job's own request may not fit a node.
        gpus = [f"--gpus={_gpus_on(name)}"] if _gpus_on(name) else []
        command = [*_SRUN.split(), *gpus, f"--nodelist={name}", "--", *command]
    return Host(name, tuple(command), via, python == sys.executable)


def _with_hash_seed(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables with a fixed PYTHONHASHSEED, unless the user has chosen one.

    That gives `list(set(labels))` the same order in all ranks, and again in a run that resumes.
    """
    if variables.get("PYTHONHASHSEED") in (None, "", "random"):
        return variables | {"PYTHONHASHSEED": "1"}
    return variables
