"""This module defines the command's flags, and how they may be spelled."""

import argparse
from typing import NoReturn

from torchfoo._protocol.messages import VERSION

# Each option's value, and what it means.
OURS = {
    "world_size": ("N", "the number of ranks (default: one for each GPU)"),
    "devices": ("LIST", "one GPU for each rank, like 2,3, or cpu"),
    "hostnames": ("LIST", "the hosts to run on (default: this one, or the Slurm job's nodes)"),
    "workers_per_host": ("N", "the ranks on each host: one number, one for each host, or gpu"),
    "launcher": ("NAME", "who starts the ranks: auto, local, ssh, slurm or torchrun"),
    "master_addr": ("HOST", "where the ranks meet (default: the first host)"),
    "master_port": ("PORT", "the port on which they meet (default: a free one)"),
    "timeout": ("SECONDS", "how long a rank may keep others waiting (default: torch's)"),
    "grace_period": ("SECONDS", "how long a rank has to stop before it is killed (default: 10)"),
    "max_restarts": ("N", "how often to restart all ranks after a failure"),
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
    "rdzv_backend": ("NAME", "static, or c10d to have the hosts number themselves"),
    "rdzv_endpoint": ("HOST:PORT", "the address of the rendezvous"),
    "rdzv_id": ("NAME", "the job's name, and its ranks' TORCHELASTIC_RUN_ID"),
    "rdzv_conf": ("KEY=VALUE,...", "only is_host and join_timeout are used"),
    "local_addr": ("HOST", "on one machine, like --master-addr"),
    "role": ("NAME", "the ranks' ROLE_NAME"),
    "redirects": ("STREAMS", "keep these only in the log files: 1, 2, 3 for both, or like 0:1,1:3"),
    "tee": ("STREAMS", "keep these in the log files, and show them too"),
    "local_ranks_filter": ("LIST", "show the output of these ranks of each host"),
    "start_method": ("NAME", "spawn starts new interpreters, as profilers need (default: fork)"),
    "monitor_interval": ("SECONDS", "the longest time to notice a rank's end, which is at once"),
    "shutdown_timeout": ("SECONDS", "like --grace-period"),
}
_TORCHRUNS_SWITCHES = {
    "standalone": "run on this machine alone",
    "module": "run a module, like python -m",
    "run_path": "run the script in the rank's own interpreter, as is always done",
}
_SHORT = {"world_size": "-n", "module": "-m", "redirects": "-r", "tee": "-t"}
# torchrun's other flags, and what to do instead.
_REFUSED = {
    "logs_specs": "use --log-dir and --show-ranks",
    "duplicate_stdout_filters": "use --log-dir",
    "duplicate_stderr_filters": "use --log-dir",
    "no_python": "give a Python script, or use torchrun",
    "virtual_local_rank": "use --devices, or torchrun",
    "numa_binding": "use torchrun",
    "event_log_handler": "leave it out",
    "log_line_prefix_template": "leave it out, or use --log-dir for a file for each rank",
    "exit_barrier_timeout": "leave it out, since --timeout limits the wait for the other hosts",
    "print_completion": "ask torchrun itself for that",
    "signals_to_handle": "leave it out, since SIGTERM, SIGUSR1 and SIGUSR2 reach the ranks",
}
_SHARED = ("master_addr", "master_port", "max_restarts", "log_dir", "help")  # torchrun's too
_WITHOUT_VALUE = {*_TORCHRUNS_SWITCHES, "help", "version"}


class Parser(argparse.ArgumentParser):
    """This argument parser reports errors in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        """Print the message, and exit with status 2."""
        self.exit(2, f"torchfoo: {message}\n")


def flag_of(name: str) -> str:
    """Return the flag for an option's name, such as `--world-size` for `world_size`."""
    return "--" + name.replace("_", "-")


def _spellings(name: str) -> list[str]:
    return [_SHORT[name], flag_of(name)] if name in _SHORT else [flag_of(name)]


def make_parser() -> Parser:
    """Build the parser for torchfoo's flags and the supported torchrun flags."""
    parser = Parser(
        "torchfoo",
        "torchfoo [options] (script.py | -m module) [arguments ...]",
        "Run a script on every rank, as torchrun does. By default there is one rank for each GPU.",
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script, and its arguments")
    parser.add_argument("--version", action="version", version=f"torchfoo {VERSION}")
    for name, (value, help_text) in OURS.items():
        action = "append" if name == "env" else "store"
        parser.add_argument(*_spellings(name), action=action, metavar=value, help=help_text)
    torchruns = parser.add_argument_group("torchrun's options")
    for name, help_text in _TORCHRUNS_SWITCHES.items():
        torchruns.add_argument(*_spellings(name), action="store_true", help=help_text)
    for name, (value, help_text) in _TORCHRUNS.items():
        torchruns.add_argument(*_spellings(name), metavar=value, help=help_text)
    return parser


def spelled_out(words: list[str]) -> list[str]:
    """Return the command line with each long flag before the script in full, with hyphens."""
    takes_value = {short for name, short in _SHORT.items() if name not in _WITHOUT_VALUE}
    result: list[str] = []
    is_value = False
    for index, word in enumerate(words):
        if is_value:
            is_value = False
        elif word == "--" or not word.startswith("-"):  # the rest is the script's
            return result + words[index:]
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = _full_name(flag)
            word = flag_of(name) + equals + value
            is_value = not equals and name not in _WITHOUT_VALUE
        elif word[:2] in (*_SHORT.values(), "-h"):
            is_value = word in takes_value
        else:
            raise ValueError(f"unknown option {word[:2]}; see --help")
        result.append(word)
    return result


def _full_name(flag: str) -> str:
    """Return the option name for a flag, or raise if it is unknown, ambiguous or refused.

    Only torchrun's flags can be shortened, so that a command line that works there works here.
    """
    given = flag.removeprefix("--").replace("-", "_")
    torchruns = [*_TORCHRUNS, *_TORCHRUNS_SWITCHES, *_REFUSED, *_SHARED]
    if given in (*OURS, *torchruns, "version"):
        names = [given]
    else:
        names = [name for name in torchruns if name.startswith(given)]
    if not names:
        raise ValueError(f"unknown option {flag}; see --help")
    if len(names) > 1:
        raise ValueError(f"{flag} could be {' or '.join(map(flag_of, names))}")
    (name,) = names
    if name in _REFUSED:
        raise ValueError(f"torchrun's {flag_of(name)} isn't supported; {_REFUSED[name]}")
    return name
