"""This module builds each host's `Start` message from the options and the agents' replies."""

import dataclasses
import os

from torchfoo._caller import services
from torchfoo._caller.agents import Agents
from torchfoo._caller.hosts import Host, Route
from torchfoo._caller.output import terminals
from torchfoo._errors import debug, name_ranks, warn
from torchfoo._options import Options
from torchfoo._protocol.messages import Hello, Listen, Listening, RankSetup, Start
from torchfoo._system import (
    cpu_cores,
    devices,
    environment,
    identity,
    network,
    placement,
    process_group,
)
from torchfoo._watch import waits


@dataclasses.dataclass
class Layout:
    """A layout describes the requested ranks, whose number may depend on each host's GPUs."""

    options: Options
    hosts: list[Host]
    world_size: int | None
    workers: list[int] | None  # by host
    # Under fan-out, other processes start the ranks of other hosts, and the launcher restarts too.
    hosts_before: int = 0
    restarts_before: int = 0

    @property
    def all_here(self) -> bool:
        """Return whether every host is local."""
        return all(host.is_local for host in self.hosts)

    @property
    def is_one_rank(self) -> bool:
        """Return whether there is one rank, as far as is known before the hosts count GPUs."""
        size = self.world_size or sum(self.workers or ())
        return size == 1 or (
            not size and self.all_here and len(self.hosts) == 1 and devices.count() < 2
        )

    def rendezvous_request(self) -> Listen:
        """Build the request that tells the first host where to listen for the rendezvous."""
        # If a launcher started the caller, the variables name that launcher's store.
        env = {} if identity.detect(os.environ) else dict(os.environ)
        options = self.options
        address, port = network.requested(
            options.master_addr, options.master_port, env | options.env
        )
        one_host = len(self.hosts) == 1 or self.all_here
        if not one_host and not options.master_addr and network.is_loopback(address or ""):
            address = None  # left over from running on one machine
        return Listen(address, port or 0, one_host, is_required=options.master_addr is not None)

    def rendezvous_point(self, agents: Agents, hellos: list[Hello]) -> Listening:
        """Have the first host listen for the rendezvous, and return its address and port."""
        request = self.rendezvous_request()
        if not (request.address or request.one_host) and self.hosts[0].is_local:
            # The other hosts know where the caller's ssh came from.
            for host, hello in zip(self.hosts, hellos, strict=True):
                address = hello.caller_address
                if host.via is Route.SSH and address and network.can_listen_on(address):
                    request = request._replace(address=address)
                    break
        return agents.ask_first(request, Listening)

    def hostnames(self, ranks_by_host: list[int]) -> list[str]:
        """Return the name of each rank's host, by rank."""
        pairs = zip(self.hosts, ranks_by_host, strict=True)
        return [host.name for host, count in pairs for _ in range(count)]

    def gpus_by_host(self, hellos: list[Hello]) -> list[int]:
        """Return the number of GPUs that the ranks may use on each host."""
        return [0] * len(hellos) if self.options.on_cpu else [hello.gpus for hello in hellos]


def make_starts(layout: Layout, agents: Agents, restarts: int) -> list[Start]:
    """Place the ranks, set up their rendezvous, and return each host's `Start` message."""
    options = layout.options
    hellos = agents.greet()
    gpus = layout.gpus_by_host(hellos)
    plan = _plan(layout, gpus)
    world_size = sum(plan.workers)
    on_gpus = plan.devices is not None
    if restarts == 0:
        for text in {hello.warning for hello in hellos if hello.warning}:
            warn(text)
        if any(gpus) and not (on_gpus or options.is_command):  # a script places itself
            warn(placement.too_few_gpus(world_size))

    command = options.command
    commands_variables = command.variables if command else {}
    streams = terminals(apart=command is not None and command.hides_a_stream)
    # The command has imported torch already, and so has the agent. A third time would make it
    # slower than torchrun. But a lone rank is spawned, so that numpy gets all its threads.
    forks_script = command is not None and command.forks and world_size > 1
    torchrun = None
    endpoint = None
    if options.launcher == "torchrun":
        torchrun = _torchrun_options(options, layout.rendezvous_request())
    else:
        endpoint = layout.rendezvous_point(agents, hellos)
    timeout = options.timeout or process_group.default_timeout(plan.backend)
    starts = []
    for index, (host, hello) in enumerate(
        zip(layout.hosts, hellos, strict=True), layout.hosts_before
    ):
        count = plan.workers[index]
        env = host.variables(options)
        env["TORCHELASTIC_RESTART_COUNT"] = str(restarts + layout.restarts_before)
        env["TORCHELASTIC_MAX_RESTARTS"] = str(options.max_restarts)
        may_use_nccl = on_gpus and world_size > 1 and plan.backend != "gloo"
        is_store_served = endpoint is not None and (may_use_nccl or options.is_command)
        if is_store_served and options.is_command:
            env[environment.AGENT_STORE] = "True"  # as under torchrun
        visible = _claim_gpus(agents, host, gpus[index] if on_gpus else 0, count, options)
        shares = max(count, gpus[index])  # other calls may come for the other GPUs
        threads = cpu_cores.per_rank(hello.cores, shares, env, host.is_local)
        if threads:
            env["OMP_NUM_THREADS"] = str(threads)
        first = sum(plan.workers[:index])
        path = host.search_path()
        positions = [
            environment.RankPosition(first + n, world_size, n, count, index, len(gpus))
            for n in range(count)
        ]
        ranks = [
            RankSetup(
                rank=position.rank,
                local_rank=position.local_rank,
                world_size=world_size,
                local_size=count,
                backend=plan.backend,
                joins=world_size > 1 or options.force or options.backend == "none",
                timeout=timeout,
                torch_timeout=timeout + _torch_timeout_margin(plan.backend, options),
                has_user_timeout=options.timeout is not None,
                grace_period=options.grace_period,
                threads=threads,
                env=env | environment.for_rank(position, on_gpus, endpoint) | commands_variables,
                own_host=host.is_local,
                path=path,
                in_notebook=services.in_notebook(),
                runs_script=options.is_command,
                is_store_served=is_store_served,
                visible=visible,
                gpu=_own_gpu(options, position.local_rank),
            )
            for position in positions
        ]
        debug(
            "%s (%s, %d GPUs, %d cores) gets %s, on %s over %s, rendezvous at %s",
            *(host.name, host.via.value, hello.gpus, hello.cores),
            name_ranks(position.rank for position in positions),
            f"the GPUs {(visible or [*range(count)])[:count]}" if on_gpus else "the CPU",
            plan.backend,
            "{}:{}".format(*endpoint) if endpoint else "torchrun's store",
        )
        starts.append(Start(ranks, streams, torchrun, forks_script))
    return starts


def _plan(layout: Layout, gpus: list[int]) -> placement.Plan:
    options = layout.options
    if options.devices:
        plan = placement.plan_on(options.devices, gpus[0], layout.hosts[0].name, options.backend)
    else:
        plan = placement.plan(gpus, layout.world_size, layout.workers, options.backend)
    size = sum(plan.workers)
    options.check_world_size(size, "one rank for each GPU makes")
    if size > 1 and options.show_ranks and max(options.show_ranks) >= size:
        raise ValueError(f"show_ranks has {max(options.show_ranks)}, but there are {size} ranks")
    return plan


def _claim_gpus(
    agents: Agents, host: Host, gpus: int, ranks: int, options: Options
) -> list[int] | None:
    """Claim GPUs for a host's ranks, and return those to make visible, or `None` for no change.

    The ranks' own GPUs come first, since libraries use `cuda:LOCAL_RANK`.
    """
    env = host.variables(options)
    name = None if host.is_local else host.name
    if options.devices is not None:
        devices.claim(agents, options.devices, ranks, env, name)
        return list(dict.fromkeys(options.devices))
    taken = devices.claim(agents, range(gpus), ranks, env, name)
    order = list(dict.fromkeys([*taken, *range(gpus)]))
    return None if order == sorted(order) else order


def _own_gpu(options: Options, local_rank: int) -> int | None:
    """Return the index of a rank's GPU among the visible ones, if `devices` is set."""
    if not options.devices:
        return None
    return list(dict.fromkeys(options.devices)).index(options.devices[local_rank])


def _torch_timeout_margin(backend: str, options: Options) -> float:
    """Return how many seconds after `timeout` torch's own timeout should expire.

    The caller enforces `timeout` itself, since it can name the late rank and stop the clock for a
    debugger. But torch's clock can't be stopped, so only a debugger is worth a long backstop.
    """
    if services.is_interactive() and waits.sees_every_wait(backend, os.environ | options.env):
        return 86400
    return 10


def _torchrun_options(options: Options, request: Listen) -> list[str]:
    address = options.master_addr or network.LOOPBACK
    if request.port:
        network.listen(address, request.port).close()  # raises if the port is taken
        endpoint = [f"--master-addr={address}", f"--master-port={request.port}"]
    else:
        endpoint = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}:0", "--rdzv-conf=is_host=1"]
    return [*endpoint, f"--local-addr={address}", f"--start-method={options.start_method}"]
