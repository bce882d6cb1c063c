"""This module runs the command line as a call, and turns its result into an exit status."""

import os
import re
import signal
import sys
import warnings
from importlib.util import find_spec
from pkgutil import get_importer
from typing import Any, NoReturn

from torchfoo._caller.interface import values_of
from torchfoo._command import flags, translation
from torchfoo._dispatch import choose_world
from torchfoo._errors import LaunchError, WorkerDiedError, WorkerError
from torchfoo._payload.call import Call
from torchfoo._payload.pickling import scripts
from torchfoo._protocol.messages import CallMode
from torchfoo._rank.script import Script

_OPTION_NAME = re.compile(rf"^({'|'.join(flags.OURS)})\b")  # in an error that is worded for Python
_BAD_INPUT = 2


def _find_script(argv: list[str], is_module: bool) -> Script:
    """Find the script or module to run, and set `sys.path[0]` as Python would."""
    if argv[:1] == ["--"]:
        argv = argv[1:]
    if not argv:
        raise ValueError("give a script, or -m and a module; see --help")
    path = None if is_module else os.path.join(os.getcwd(), argv[0])
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path)) if path else os.getcwd()
    if not (os.path.isfile(path) if path else _module_exists(argv[0])):
        raise ValueError(f"there is no {'script' if path else 'module'} {argv[0]!r} to run")
    return Script(argv, path)


def _module_exists(name: str) -> bool:
    """Return whether a module can be run, without importing its packages.

    Importing them may need a rank's environment variables.
    """
    first, *parts = name.split(".")
    spec: Any = find_spec(first) if first else None
    for part in parts:
        finders = map(get_importer, (spec and spec.submodule_search_locations) or ())
        spec = next(filter(None, (each and each.find_spec(part) for each in finders)), None)
    is_package = spec and spec.submodule_search_locations is not None
    return _module_exists(f"{name}.__main__") if is_package else spec is not None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"torchfoo: {message}", file=sys.stderr)


def _exit(status: int, text: object) -> NoReturn:
    text = _OPTION_NAME.sub(lambda name: flags.flag_of(name[0]), str(text))
    print(f"torchfoo: {text}", file=sys.stderr)
    sys.exit(status)


def _status_of(error: Exception) -> int:
    if isinstance(error, ValueError):  # the script's own errors come as a `WorkerError`
        return _BAD_INPUT
    if not isinstance(error, WorkerDiedError):
        return 1
    was_killed = error.exitcode < 0
    return 128 - error.exitcode if was_killed else error.exitcode or 1


def main() -> NoReturn:
    """Run the `torchfoo` command, and exit with its status."""
    try:
        given = flags.make_parser().parse_args(flags.spelled_out(sys.argv[1:]))
        script = _find_script(given.command, given.module)
        world = choose_world(translation.checked_options(given))
    except (TypeError, ValueError, LaunchError) as error:
        _exit(_BAD_INPUT, error)
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT, "interrupted")
    warnings.showwarning = _show_warning
    try:
        with world:
            result = world.run_call(Call(script, (), {}), CallMode())
        values_of(result)
    except KeyboardInterrupt as error:
        _exit(128 + signal.SIGINT, f"interrupted; {error}")
    except (WorkerError, LaunchError, ValueError, OSError) as error:
        if "__main__" in scripts.stand_ins:  # the script has run here, under a launcher
            raise
        if isinstance(error, OSError):  # as for a closed pipe, or a full disk
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
            _exit(1, f"can't write the ranks' output: {error}")
        _exit(_status_of(error), error)
    sys.exit(0)
