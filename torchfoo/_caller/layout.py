"""From a call's options and its hosts' answers to one job for each host."""

import os
from typing import NamedTuple

from torchfoo import _checks
from torchfoo._caller import output
from torchfoo._caller.agents import Agents
from torchfoo._caller.hosts import Host
from torchfoo._cluster import cpu_cores, environment, identity, network
from torchfoo._errors import warn
from torchfoo._group import placement, process_group
from torchfoo._options import Options
from torchfoo._packing.calls import CallPacker
from torchfoo._protocol.messages import Hello, Job, Listen, Listening, PackedCall


class Order(NamedTuple):
    """A packed call, as every attempt at it starts."""

    options: Options
    hosts: list[Host]
    world_size: int | None
    workers: list[int] | None
    meeting: Listen
    gather: bool
    call: PackedCall
    packer: CallPacker


def make_jobs(order: Order, agents: Agents, restarts: int) -> list[Job]:
    options, hellos = order.options, agents.greet()
    plan = placement.plan(
        [h.gpus for h in hellos], order.world_size, order.workers, options.backend
    )
    world_size, on_gpus = sum(plan.workers), plan.devices is not None
    if options.show_ranks and max(options.show_ranks) >= world_size > 1:
        raise ValueError(
            f"show_ranks has {max(options.show_ranks)}, but there are {world_size} ranks"
        )
    notes = {hello.warning for hello in hellos if hello.warning}
    if not on_gpus and any(hello.gpus for hello in hellos):
        notes.add(placement.too_few_gpus(world_size))
    for note in notes if restarts == 0 else ():
        warn(note)

    torchrun = _torchrun_options(options, order.meeting) if options.launcher == "torchrun" else None
    shared = {
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
    }
    if torchrun is None:
        address, port = _meeting_point(order, agents, hellos)
        shared |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    jobs: list[Job] = []
    for index, (host, hello, count) in enumerate(
        zip(order.hosts, hellos, plan.workers, strict=True)
    ):
        env = host.variables() | options.env
        threads = cpu_cores.per_rank(hello.cores, count, env, host.via == "local")
        env |= environment.torchrun_variables(world_size, count, index, len(hellos), on_gpus)
        env |= shared | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        first = sum(plan.workers[:index])
        job = Job(
            call=order.call,
            env=env,
            own_host=host.via == "local",
            path=host.search_path(),
            ranks=range(first, first + count),
            world_size=world_size,
            backend=plan.backend,
            force=options.force,
            timeout=options.timeout or process_group.default_timeout(plan.backend),
            grace_period=options.grace_period,
            threads=threads,
            gather=order.gather,
            terminals=output.terminals(),
            torchrun=torchrun,
        )
        jobs.append(job)
    return jobs


def meeting_request(options: Options, hosts: list[Host]) -> Listen:
    # If a launcher started the caller, the variables name that launcher's store.
    env = {**({} if identity.detect(os.environ) else os.environ), **options.env}
    address, port = options.master_addr, options.master_port
    if address is None and env.get("MASTER_ADDR", "").strip():
        address = _checks.address("MASTER_ADDR", env["MASTER_ADDR"])
    if port is None and env.get("MASTER_PORT", "").strip():
        port = _checks.port("MASTER_PORT", env["MASTER_PORT"])
    one_host = len(hosts) == 1 or all(host.via == "local" for host in hosts)
    if not one_host and not options.master_addr and network.is_loopback(address or ""):
        address = None  # left over from running on one machine
    return Listen(address, port or 0, one_host, insist=options.master_addr is not None)


def _meeting_point(order: Order, agents: Agents, hellos: list[Hello]) -> Listening:
    request = order.meeting
    if not (request.address or request.one_host) and order.hosts[0].via == "local":
        # The other hosts know where the caller's ssh came from.
        seen = (
            h.caller_address for x, h in zip(order.hosts, hellos, strict=True) if x.via == "ssh"
        )
        request = request._replace(
            address=next((a for a in seen if a and network.can_listen_on(a)), None)
        )
    return agents.ask_first(request, Listening)


def _torchrun_options(options: Options, request: Listen) -> list[str]:
    address = options.master_addr or network.LOOPBACK
    if request.port:
        network.listen(address, request.port).close()  # says so if it is taken
        meeting = [f"--master-addr={address}", f"--master-port={request.port}"]
    else:
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}:0", "--rdzv-conf=is_host=1"]
    return [*meeting, f"--local-addr={address}", f"--start-method={options.start_method}"]
