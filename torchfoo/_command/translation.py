"""This module translates the command's flags, including torchrun's, into torchfoo's options."""

import argparse
import dataclasses
import os
import re
import sys
import tempfile
from datetime import timedelta
from typing import Any, NamedTuple

from torchfoo import _checks, _option_values
from torchfoo._command import flags
from torchfoo._launcher import discovery
from torchfoo._options import CommandOptions, Options
from torchfoo._system import identity, network, slurm

_STATIC_PORT = 29500  # these three are torchrun's defaults
_C10D_PORT = 29400
_JOIN_TIME = 600
_STREAM_BITS = {"stdout": 1, "stderr": 2}
_ALL_RANKS = -1


class _Hosts(NamedTuple):
    """This describes the hosts of a job in which the command is run once on each."""

    number: int
    is_static: bool  # False: torchrun's c10d, where the hosts number themselves


def checked_options(given: argparse.Namespace) -> Options:
    """Validate the parsed flags, and return them as `Options`.

    With `--rdzv-backend c10d` this also waits for the first host, once all else is checked.
    """
    chosen: dict[str, Any] = {name: getattr(given, name) for name in flags.OURS}
    chosen["env"] = _variables(given.env or [])
    chosen["grace_period"] = given.grace_period or given.shutdown_timeout
    if given.nproc_per_node and given.workers_per_host:
        raise ValueError("give --nproc-per-node or --workers-per-host, not both")
    if given.nproc_per_node:
        chosen["workers_per_host"] = _option_values.nproc("--nproc-per-node", given.nproc_per_node)
    if given.monitor_interval:
        _checks.seconds("--monitor-interval", given.monitor_interval)
    settings = _rendezvous_settings(given.rdzv_conf)
    hosts = _choose_hosts(given, chosen)
    base = Options(backend="none", force=True, start_method="spawn", command=_own_options(given))
    options = base.updated(chosen)
    if hosts:
        _set_pod_variables(given, options, hosts, settings)
    has_streams = any(_streams("--tee", given.tee).values()) or _hides_a_stream(given)
    if has_streams and not options.log_dir:
        options = dataclasses.replace(options, log_dir=tempfile.mkdtemp(prefix="torchfoo-"))
        print(f"torchfoo: the log files are in {options.log_dir}", file=sys.stderr)
    return options


def _variables(entries: list[str]) -> dict[str, str]:
    if not all("=" in entry for entry in entries):
        raise ValueError("--env takes NAME=VALUE")  # what it was given may be a secret
    return dict(entry.split("=", 1) for entry in entries)


def _own_options(given: argparse.Namespace) -> CommandOptions:
    variables = {"ROLE_NAME": given.role, "TORCHELASTIC_RUN_ID": given.rdzv_id}
    redirected = _streams("--redirects", given.redirects)
    teed = _streams("--tee", given.tee)
    shown_ranks = None
    if given.local_ranks_filter:
        shown_ranks = _option_values.ranks("--local-ranks-filter", given.local_ranks_filter)

    def shows(local_rank: int, stream: str) -> bool:
        if shown_ranks is not None and local_rank not in shown_ranks:
            return False
        return _includes(teed, local_rank, stream) or not _includes(redirected, local_rank, stream)

    methods = "fork", "forkserver", "spawn"
    method = _checks.choice("--start-method", given.start_method or "fork", methods)
    return CommandOptions(
        {name: value for name, value in variables.items() if value},
        shows,
        hides_a_stream=_hides_a_stream(given),
        forks=method != "spawn",
    )


def _hides_a_stream(given: argparse.Namespace) -> bool:
    return any(_streams("--redirects", given.redirects).values())


def _streams(flag: str, text: str | None) -> dict[int, int]:
    """Parse torchrun's stream syntax into a mask by local rank: 1 is stdout, 2 is stderr."""
    text = (text or "0").replace(" ", "")
    if re.fullmatch("[0-3]", text):
        return {_ALL_RANKS: int(text)}
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise ValueError(f"{flag} takes 0, 1, 2 or 3, or one for each rank like 0:1,1:3")
    pairs = (pair.split(":") for pair in text.split(","))
    return {int(rank): int(bits) for rank, bits in pairs}


def _includes(streams: dict[int, int], local_rank: int, stream: str) -> bool:
    bits = streams.get(local_rank, streams.get(_ALL_RANKS, 0))
    return bool(bits & _STREAM_BITS[stream])


def _choose_hosts(given: argparse.Namespace, chosen: dict[str, Any]) -> _Hosts | None:
    """Put what torchrun's flags say about hosts into `chosen`.

    Return `_Hosts` if the command is run on each host and they must rendezvous, or else `None`.
    """
    backend = _checks.choice("--rdzv-backend", given.rdzv_backend or "static", ("static", "c10d"))
    if not (given.standalone or given.nnodes or given.node_rank or given.rdzv_endpoint):
        return None
    least, _, most = (given.nnodes or "1").partition(":")
    if most not in ("", least):
        raise ValueError("--nnodes takes no range, since the number of ranks is fixed")
    count = _checks.integer("--nnodes", least, 1)
    is_static = backend == "static"
    if is_static:
        _checks.integer("--node-rank", given.node_rank or 0, 0, count - 1)
    if given.rdzv_endpoint and not given.standalone and (is_static or count > 1):
        default_port = _STATIC_PORT if is_static else _C10D_PORT
        chosen["master_addr"], chosen["master_port"] = _endpoint(given.rdzv_endpoint, default_port)

    known = _known_number_of_hosts(given, count, is_static)
    if known not in (None, count) or (given.standalone and count > 1):
        raise ValueError(
            f"--nnodes or --standalone makes the number of hosts {count}, but it is {known or 1}"
        )
    if known:
        return None
    if count == 1:
        chosen["launcher"] = given.launcher or "local"
        chosen["master_addr"] = chosen["master_addr"] or given.local_addr
        return None
    if not (is_static or (given.rdzv_endpoint and chosen["master_port"])):
        raise ValueError("--rdzv-backend c10d needs an --rdzv-endpoint that all hosts can find")
    return _Hosts(count, is_static=is_static)


def _known_number_of_hosts(given: argparse.Namespace, count: int, is_static: bool) -> int | None:
    """Return the number of hosts, if `--hostnames`, a launcher or Slurm determines it."""
    if given.hostnames:
        return len(given.hostnames.split(","))
    if count == 1 or given.node_rank or not is_static:
        return None
    launcher = identity.detect(os.environ)
    return launcher.world_size if launcher else len(slurm.allocation(os.environ)) or None


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(\[.*\]|[^:]*)(?::(.*))?", text.strip(), re.DOTALL)
    assert found  # it matches any text
    address = _checks.address("--rdzv-endpoint", found[1])
    return address, _checks.port("--rdzv-endpoint's port", found[2] or default_port)


def _rendezvous_settings(text: str | None) -> dict[str, str]:
    entries = [entry for entry in (text or "").replace(" ", "").split(",") if entry]
    if not all("=" in entry for entry in entries):
        raise ValueError("--rdzv-conf takes KEY=VALUE, with commas between several")
    return dict(entry.split("=", 1) for entry in entries)


def _set_pod_variables(
    given: argparse.Namespace, options: Options, hosts: _Hosts, settings: dict[str, str]
) -> None:
    """Set a Kubeflow pod's variables, which describe a job with one command on each host."""
    if hosts.is_static:
        node_rank = int(given.node_rank or 0)
    else:
        assert options.master_addr and options.master_port
        seconds = _checks.seconds("join_timeout", settings.get("join_timeout", _JOIN_TIME))
        serves = None
        if "is_host" in settings:
            serves = settings["is_host"].lower() in ("1", "true", "t", "yes", "y")
        node_rank = discovery.claim_host_index(
            options.master_addr,
            options.master_port,
            given.rdzv_id or "none",
            hosts.number,
            serves,
            timedelta(seconds=seconds),
        )
    for stale in ("RANK", "LOCAL_RANK"):  # torchrun would ignore them too
        os.environ.pop(stale, None)
    os.environ.update(PET_NNODES=str(hosts.number), PET_NODE_RANK=str(node_rank))
    os.environ.setdefault("PET_MASTER_ADDR", network.LOOPBACK)
    os.environ.setdefault("PET_MASTER_PORT", str(_STATIC_PORT))
