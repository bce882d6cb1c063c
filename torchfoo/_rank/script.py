"""This module runs a script or a module as `__main__`, for the `torchfoo` command."""

import builtins
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from torchfoo._payload.call import outside_calls
from torchfoo._payload.pickling import scripts
from torchfoo._rank import callbacks, sources
from torchfoo._system.private import cpython


class Script:
    """Calling this object runs a script or a module as `__main__`.

    `argv` starts with the name of the script or module. For a module, `path` is `None`.
    """

    def __init__(self, argv: list[str], path: str | None) -> None:
        self.argv = argv
        self.path = path
        self.digest = scripts.digest_of(path) if path else b""
        self.__name__ = os.path.basename(argv[0])  # for the folder in `log_dir`

    def __call__(self) -> None:
        sys.argv = list(self.argv)
        default_hook = None
        if scripts.in_started_rank:
            _become_a_launchers_process()
            sys.excepthook = default_hook = _DefaultHook()
        with outside_calls():
            if self.path:
                main, code = self._load_file(self.path)
            else:
                main, code = self._load_module()
            vars(main).update(__name__="__main__", __builtins__=builtins)
            sys.modules["__main__"] = sys.modules["__mp_main__"] = main
            scripts.stand_ins["__main__"] = main  # so that the exit frees its globals
            try:
                exec(code, vars(main))
            except SystemExit as error:
                if error.code not in (None, 0):  # a success mustn't end the other ranks
                    raise
            except Exception as error:
                if default_hook:
                    default_hook.reported = error
                    sys.excepthook(type(error), error, error.__traceback__)
                raise

    def _load_file(self, path: str) -> tuple[ModuleType, CodeType]:
        loader = SourceFileLoader("__main__", path)
        if sources.finder:
            loader = sources.finder.script_loader(path, self.digest)
        main = ModuleType("__main__")
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        return main, compile(loader.get_data(path), path, "exec", dont_inherit=True)

    def _load_module(self) -> tuple[ModuleType, CodeType]:
        name = self.argv[0]
        spec: Any = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        sys.argv[0] = spec.origin
        return importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)


class _DefaultHook:
    """This default `sys.excepthook` skips the error that the command will print.

    A hook that the script installs must still run. Python's own would print the error again.
    """

    reported: BaseException | None = None

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if error is not self.reported:
            sys.__excepthook__(kind, error, traceback)


def _become_a_launchers_process() -> None:
    """Make this rank look to torchfoo like a process that torchrun started.

    The script may use torchfoo itself, and must find it as it would under torchrun.
    """
    scripts.in_started_rank = False
    callbacks.forward = None
    cpython.send_to_children("torchfoo", None)
    cpython.become_main_process()
