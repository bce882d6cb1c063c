"""The `torchfoo` command, which runs a script that was written for torchrun."""

import argparse
import dataclasses
import os
import re
import signal
import sys
import warnings
from importlib.util import find_spec
from pkgutil import get_importer
from typing import Any, NoReturn

from torchfoo import _checks, _options
from torchfoo._cluster import identity, network, slurm
from torchfoo._dispatch import choose_world
from torchfoo._errors import LaunchError, WorkerDiedError, WorkerError
from torchfoo._options import Options
from torchfoo._pickling import scripts
from torchfoo._protocol.messages import VERSION, CallMode
from torchfoo._rank.script import Script
from torchfoo._world.interface import values_of
from torchfoo._world.invocation import Call

# Each option's value, and what it means.
_OURS = {
    "world_size": ("N", "the number of ranks (default: one for each GPU)"),
    "devices": ("LIST", "one GPU for each rank, like 2,3, or cpu"),
    "hostnames": ("LIST", "the hosts to run on (default: this one, or the Slurm job's nodes)"),
    "workers_per_host": ("N", "the ranks on each host: one number, one for each host, or gpu"),
    "launcher": ("NAME", "who starts the ranks: auto, local, ssh, slurm or torchrun"),
    "master_addr": ("HOST", "where the ranks meet (default: the first host)"),
    "master_port": ("PORT", "the port on which they meet (default: a free one)"),
    "timeout": ("SECONDS", "how long a rank may keep others waiting (default: torch's)"),
    "grace_period": ("SECONDS", "how long a rank has to stop before it is killed (default: 10)"),
    "max_restarts": ("N", "how often to start all ranks afresh after a failure"),
    "show_ranks": ("LIST", "the ranks whose output is shown (default: all)"),
    "log_dir": ("FOLDER", "where each run gets a folder, with a log file for each rank"),
    "env": ("NAME=VALUE", "an environment variable for the ranks; may be repeated"),
    "ssh_command": ("COMMAND", "the command that reaches another host, with its options"),
    "python": ("PATH", "the interpreter on each host (default: the path of this one)"),
}
_TORCHRUNS = {
    "nproc_per_node": ("N", "like --workers-per-host; it also takes cpu and auto"),
    "nnodes": ("N", "the number of hosts, if you run this command on each"),
    "node_rank": ("N", "this host's number among those (default: 0)"),
    "local_ranks_filter": ("LIST", "show the output of these ranks of each host"),
}
# torchrun's other flags, and what to do instead.
_REFUSED = {
    "--rdzv-.*": "use --hostnames, or --nnodes with --node-rank, --master-addr and --master-port",
    "--local-addr": "use --master-addr",
    "-r|--redirects|-t|--tee|--logs-specs|--duplicate-.*": "use --log-dir and --show-ranks",
    "--shutdown-timeout": "use --grace-period",
    "--no-python": "give a Python script, or use torchrun",
    "--virtual-local-rank|--numa-binding": "use --devices, or torchrun",
    "--(monitor-interval|start-method|run-path|role|event-log-handler|signals-to-handle)": (
        "leave it out"
    ),
}
_TORCHRUNS_PORT = 29500
_OPTION_NAME = re.compile(rf"^({'|'.join(_OURS)})\b")  # in an error that was worded for Python


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchfoo: {message}\n")


def _make_parser() -> _Parser:
    parser = _Parser(
        "torchfoo",
        "torchfoo [options] (script.py | -m module) [arguments ...]",
        "Run a script on every rank, as torchrun does. By default there is one rank for each GPU.",
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script, and its arguments")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, like python -m")
    parser.add_argument("--version", action="version", version=f"torchfoo {VERSION}")
    torchruns = parser.add_argument_group("torchrun's options")
    torchruns.add_argument("--standalone", action="store_true", help="run on this machine alone")
    for group, table in (parser, _OURS), (torchruns, _TORCHRUNS):
        for name, (value, meaning) in table.items():
            flags = ["-n"] * (name == "world_size") + [f"--{name.replace('_', '-')}"]
            action = "append" if name == "env" else "store"
            group.add_argument(*flags, action=action, metavar=value, help=meaning)
            if "_" in name:
                group.add_argument(f"--{name}", help=argparse.SUPPRESS)
    return parser


def _refusal(word: str) -> str:
    flag = word.partition("=")[0]
    for pattern, advice in _REFUSED.items():
        if re.fullmatch(pattern, flag.replace("_", "-")):
            return f"torchrun's {flag} isn't taken; {advice}"
    return f"unknown option {flag}; see --help"


def _checked_options(given: argparse.Namespace) -> Options:
    chosen: dict[str, Any] = {name: getattr(given, name) for name in _OURS}
    if bad := [entry for entry in given.env or () if "=" not in entry]:
        raise ValueError(f"--env takes NAME=VALUE, not {bad[0]!r}")
    chosen["env"] = dict(entry.split("=", 1) for entry in given.env or ())
    if given.nproc_per_node and given.workers_per_host:
        raise ValueError("give --nproc-per-node or --workers-per-host, not both")
    if given.nproc_per_node:
        chosen["workers_per_host"] = _options.nproc("--nproc-per-node", given.nproc_per_node)
    _choose_hosts(given, chosen)
    shown = given.local_ranks_filter
    local_ranks = _options.ranks("--local-ranks-filter", shown) if shown else None
    base = Options(backend="none", force=True, start_method="spawn", is_command=True)
    return dataclasses.replace(base, show_local_ranks=local_ranks).updated(chosen)


def _choose_hosts(given: argparse.Namespace, chosen: dict[str, Any]) -> None:
    """What --standalone, --nnodes and --node-rank mean in our own options."""
    if not (given.standalone or given.nnodes or given.node_rank):
        return
    low, _, high = (given.nnodes or "1").partition(":")
    if high not in ("", low):
        raise ValueError("--nnodes takes no range, since the number of ranks is fixed")
    count = _checks.integer("--nnodes", low, 1)
    place = _checks.integer("--node-rank", given.node_rank or 0, 0, count - 1)
    launcher = identity.detect(os.environ)
    known = len(given.hostnames.split(",")) if given.hostnames else None
    if count > 1 and not (known or given.node_rank):
        known = launcher.world_size if launcher else len(slurm.allocation(os.environ)) or None
    if known not in (None, count) or (given.standalone and count > 1):
        raise ValueError(
            f"--nnodes or --standalone makes the number of hosts {count}, but it is {known or 1}"
        )
    if count == 1 and not known:
        chosen["launcher"] = given.launcher or "local"
    elif not known:  # one command on each host, which is how a Kubeflow pod's variables read
        os.environ.update(PET_NNODES=str(count), PET_NODE_RANK=str(place))
        os.environ.setdefault("PET_MASTER_ADDR", network.LOOPBACK)
        os.environ.setdefault("PET_MASTER_PORT", str(_TORCHRUNS_PORT))


def _find_script(argv: list[str], is_module: bool) -> Script:
    """This also gives `sys.path` the first entry that Python would."""
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise ValueError("give a script, or -m and a module; see --help")
    path = None if is_module else os.path.join(os.getcwd(), argv[0])
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path)) if path else os.getcwd()
    if not (os.path.isfile(path) if path else _module_exists(argv[0])):
        raise ValueError(f"there is no {'script' if path else 'module'} {argv[0]!r} to run")
    return Script(argv, path)


def _module_exists(name: str) -> bool:
    """Without importing its packages, which may want a rank's variables."""
    first, *parts = name.split(".")
    spec: Any = find_spec(first) if first else None
    for part in parts:
        finders = map(get_importer, (spec and spec.submodule_search_locations) or ())
        spec = next(filter(None, (each and each.find_spec(part) for each in finders)), None)
    is_package = spec and spec.submodule_search_locations is not None
    return _module_exists(f"{name}.__main__") if is_package else spec is not None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"torchfoo: {message}", file=sys.stderr)


def main() -> NoReturn:
    parser = _make_parser()
    given, unknown = parser.parse_known_args()
    if unknown:
        parser.error(_refusal(unknown[0]))
    try:
        options, script = _checked_options(given), _find_script(given.command, given.module)
        world = choose_world(options)
    except (TypeError, ValueError, LaunchError) as error:
        parser.error(_OPTION_NAME.sub(lambda name: f"--{name[0].replace('_', '-')}", str(error)))
    warnings.showwarning = _show_warning
    try:
        with world:
            step = world.submit(Call(script, (), {}), CallMode())
        values_of(step)
    except KeyboardInterrupt as error:
        parser.exit(128 + signal.SIGINT, f"torchfoo: interrupted; {error}\n")
    except (WorkerError, LaunchError, ValueError) as error:
        if "__main__" in scripts.stand_ins:  # the script has run here, under a launcher
            raise
        code = error.exitcode if isinstance(error, WorkerDiedError) else 1
        parser.exit(128 - code if code < 0 else code or 1, f"torchfoo: {error}\n")
    parser.exit()
