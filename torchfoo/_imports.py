"""Importing torch quickly. This module loads first, so it must not import torch."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from typing import Any


@contextmanager
def paused_gc() -> Iterator[None]:
    """Hold the collector off: a big import makes many objects and almost no garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < 1000:  # no more than Python's own
            gc.freeze()
            gc.unfreeze()  # they now count as old, so the next small collection skips them
        if enabled:
            gc.enable()


class QuickDynamo:
    """An import finder. The first optimizer or DDP imports dynamo, which is as big as torch."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch._dynamo" else None
        if spec:
            spec.loader.exec_module = paused_gc()(spec.loader.exec_module)
        return spec
