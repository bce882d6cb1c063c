"""Making an agent fit to fork ranks from: imports done, and CUDA untouched."""

import gc
import importlib.util
import os
import sys
from contextlib import suppress

from torchfoo import _imports
from torchfoo._cluster import devices
from torchfoo._private import cpython, torch_runtime
from torchfoo._rank.exiting import skip_earlier_c_handlers

_ALWAYS = (torch_runtime.DYNAMO, "numpy.random")


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


class WarmImports:
    """Imports what every rank would, and knows when that no longer holds."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self.spoiled_by: str | None = None
        with _imports.paused_gc():
            for name in _ALWAYS:
                self._load(name)
            for name in filter(importlib.util.find_spec, torch_runtime.LAZY_IMPORTS):
                self._load(name)
            skip_earlier_c_handlers()
            before = set(sys.modules)
            for name in preload:
                self._load(name)
            gc.freeze()  # or a fork's collector would touch, and so copy, every page
        new = (getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - before)
        self._stamps = {path: _stamp(path) for module in new if (path := module.get("__file__"))}
        cpython.prepare_exit_hooks_for_forks()

    def _load(self, name: str) -> None:
        importlib.import_module(name)
        if not self.spoiled_by and devices.driver_started():
            self.spoiled_by = name

    def is_stale(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())
