"""Importing torch quickly. This module loads first, so it must not import torch."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import PathFinder
from typing import Any


@contextmanager
def paused_gc() -> Iterator[None]:
    """Hold the collector off: a big import makes many objects and almost no garbage."""
    with without_collections():
        try:
            yield
        finally:
            if gc.get_freeze_count() < 1000:  # no more than Python's own
                gc.freeze()
                gc.unfreeze()  # they now count as old, so the next small collection skips them


@contextmanager
def without_collections() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def around_import(name: str, manager: Callable[[], AbstractContextManager[object]]) -> None:
    """If the module `name` is imported from here on, run its code inside `manager()`."""

    class Finder:
        @staticmethod
        def find_spec(wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != name:
                return None
            spec: Any = PathFinder.find_spec(name, path)
            if spec:
                load = spec.loader.exec_module

                def load_inside(module: Any) -> None:
                    with manager():
                        load(module)

                spec.loader.exec_module = load_inside
            return spec

    sys.meta_path.insert(0, Finder)
