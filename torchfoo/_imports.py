"""This module speeds up the import of torch. It loads first, so it must not import torch."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import PathFinder
from typing import Any


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause garbage collection for a big import, which makes many objects and little garbage."""
    with without_collections():
        try:
            yield
        finally:
            if gc.get_freeze_count() < 1000:  # no more than Python's own
                gc.freeze()
                gc.unfreeze()  # they now count as old, so the next small collection skips them


class without_collections:
    """Disable the garbage collector for this block. A class is quicker than a generator here."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()


def around_import(name: str, manager: Callable[[], AbstractContextManager[object]]) -> None:
    """Run the code of the module `name` inside `manager()`, if it is imported from here on."""

    class Finder:
        """This import hook wraps the loader of that one module."""

        @staticmethod
        def find_spec(wanted: str, path: Any = None, target: Any = None) -> Any:
            """Return the module's spec with a wrapped loader, or `None` for any other module."""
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
