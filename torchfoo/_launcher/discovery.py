"""This module finds rank 0's address under a launcher, since only torchrun provides it."""

import importlib.util
import os
import socket
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from torchfoo._errors import LaunchError
from torchfoo._options import Options
from torchfoo._system import identity, network, rendezvous, slurm
from torchfoo._system.identity import LauncherRank
from torchfoo._system.network import RendezvousPoint

# These ports are below those that the kernel hands out.
_FIRST_PORT = 10000
_PORTS = 20000

_found: RendezvousPoint | None = None  # the store lives on, and PMI can be asked only once


def find(me: LauncherRank, options: Options) -> RendezvousPoint:
    """Return the address and port of the ranks' rendezvous."""
    global _found
    if me.world_size == 1:
        _found = _found or network.open_rendezvous_point(None, 0, one_host=True, is_required=False)
        return _found
    env = dict(os.environ)
    if me.launcher == "Kubeflow":
        env |= {n: env.get(n) or env.get(f"PET_{n}", "") for n in ("MASTER_ADDR", "MASTER_PORT")}
    address, port = network.requested(options.master_addr, options.master_port, env)
    if address and port:
        if me.launcher == "Kubeflow" and me.rank == 0:
            return _listen_on_all_interfaces(address, port)
        return RendezvousPoint(address, port)
    if _found is None:
        one_host = me.local_size == me.world_size
        _found = _agree(me, network.LOOPBACK if one_host and not address else address, port)
    return _found._replace(address=address or _found.address, port=port or _found.port)


def _listen_on_all_interfaces(address: str, port: int) -> RendezvousPoint:
    """Listen on all interfaces, as the first host may know itself by a loopback address."""
    global _found
    if _found is None or _found[:2] != (address, port):
        _found = RendezvousPoint(address, port, network.listen("", port))
    return _found


def claim_host_index(
    address: str, port: int, job: str, hosts: int, serves: bool | None, timeout: timedelta
) -> int:
    """Return this host's index in a job whose hosts know only a common endpoint.

    This works like torchrun's c10d rendezvous. The first process that can listen at the endpoint
    serves the store there, and is host 0.
    """
    point = RendezvousPoint(address, port)
    if serves:
        point = _listen_on_all_interfaces(address, port)
    elif serves is None and (network.is_this_machine(address) or network.can_listen_on(address)):
        with suppress(LaunchError):  # another of the job's processes is on this machine
            point = _listen_on_all_interfaces(address, port)
    is_first = point.listener is not None
    try:
        store = rendezvous.connect(point, is_first, hosts, timeout)
        if is_first:
            store.set("torchfoo/job", job)
            return 0
        is_same_job = store.get("torchfoo/job").decode(errors="replace") == job
        number = store.add("torchfoo/hosts", 1) if is_same_job else None
    except dist.DistError as error:
        reason = str(error).partition("\n")[0]
        raise LaunchError(f"no host of this job answers at {address}:{port}: {reason}") from None
    if number is None:
        raise LaunchError(f"a job with another --rdzv-id has the endpoint {address}:{port}")
    if number >= hosts:
        raise LaunchError(f"the job at {address}:{port} has its {hosts} hosts already")
    return number


def _agree(me: LauncherRank, address: str | None, port: int | None) -> RendezvousPoint:
    share = _broadcaster(me)
    if share:
        text = ""
        listener = None
        if me.rank == 0:
            listener = network.listen(network.store_interface(address), port or 0)
            text = f"{address or network.own_address()}/{listener.getsockname()[1]}"
        address, _, number = share(text).partition("/")
        return RendezvousPoint(address, int(number), listener)
    if me.launcher == "srun":
        nodes = slurm.expand(os.environ.get("SLURM_STEP_NODELIST", ""))
        address = address or (nodes[0] if nodes else None)
    elif me.launcher == "SageMaker":  # a job has its hosts to itself
        address = address or identity.sagemaker_hosts(os.environ)[0]
        port = port or _FIRST_PORT
    port = port or _port_of_job(me)
    if not (address and port):
        needs = {"MASTER_ADDR (rank 0's host)": address, "MASTER_PORT (a free port)": port}
        missing = " and ".join(name for name, value in needs.items() if not value)
        other = ", or install mpi4py" if me.launcher == "Open MPI" else ""
        raise LaunchError(
            f"this process is rank {me.rank} of {identity.describe(os.environ)}, but can't find "
            f"rank 0: set {missing} for every rank{other}"
        )
    return RendezvousPoint(address, port)


def _port_of_job(me: LauncherRank) -> int | None:
    """Derive a port from the job's ID, so that all ranks agree on it and jobs differ."""
    job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("PALS_APID")
    if me.launcher == "srun":
        number = int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])
    elif job:
        number = zlib.crc32(job.encode())
    else:
        return None
    return _FIRST_PORT + number % _PORTS


def _broadcaster(me: LauncherRank) -> Callable[[str], str] | None:
    """Return a function that broadcasts a string from rank 0 through the launcher, if any."""
    if me.launcher in ("torchrun", "rank_env", "SageMaker", "Kubeflow"):
        return None
    if "mpi4py.MPI" in sys.modules or (
        me.launcher == "Open MPI" and importlib.util.find_spec("mpi4py")
    ):
        return lambda text: _share_by_mpi(me, text)
    if os.environ.get("PMI_FD") and me.launcher in ("MPICH", "PMI"):
        return lambda text: _share_by_pmi(me, text)
    return None


def _share_by_mpi(me: LauncherRank, text: str) -> str:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != me.world_size:
        raise LaunchError(
            f"mpi4py has loaded another MPI library than {me.launcher}'s; build it against that "
            "one, or set MASTER_ADDR and MASTER_PORT"
        )
    return MPI.COMM_WORLD.bcast(text)


def _share_by_pmi(me: LauncherRank, text: str) -> str:
    """Broadcast rank 0's text over PMI-1, which MPICH's launcher and its relatives speak."""
    with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as pmi, pmi.makefile("rw") as wire:

        def ask(command: str) -> dict[str, str]:
            print(f"cmd={command}", file=wire, flush=True)
            reply = wire.readline()
            fields = dict(field.partition("=")[::2] for field in reply.split())
            if not fields or fields.get("rc", "0") != "0":
                raise LaunchError(
                    f"the launcher answered {reply!r}; set MASTER_ADDR and MASTER_PORT"
                )
            return fields

        ask("init pmi_version=1 pmi_subversion=1")
        space = ask("get_my_kvsname")["kvsname"]
        if me.rank == 0:
            ask(f"put kvsname={space} key=torchfoo value={text}")
        ask("barrier_in")
        text = ask(f"get kvsname={space} key=torchfoo")["value"]
        ask("finalize")
    return text
