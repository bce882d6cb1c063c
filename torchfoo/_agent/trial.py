"""Finding out, in a fork, which modules can be imported once for all ranks."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from torchfoo._cluster import devices
from torchfoo._packing import scripts
from torchfoo._protocol.channel import wait

_PATIENCE = 60  # seconds for one import


@contextmanager
def reading_environment(on_read: Callable[[str], object]) -> Iterator[None]:
    """`get`, `in`, `copy` and `os.getenv` all come through this one method."""
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def read(self: Any, name: Any) -> Any:
        on_read(os.fsdecode(name))
        return original(self, name)

    kind.__getitem__ = read
    try:
        yield
    finally:
        kind.__getitem__ = original


def count_fit(
    names: list[str],
    refused: Collection[str],
    in_rank: dict[str, str | None],
    tick: Callable[[], None],
) -> int:
    """How many of `names`, from the first on, load here just as they would in any rank.

    `in_rank` has the variables that had another value in the rank; `None` if each rank has its own.
    """
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        _try(names, refused, in_rank, writer)
    os.close(writer)
    fit = silence = 0
    while silence < _PATIENCE:
        tick()
        if not wait([reader], [], 1):
            silence += 1
        elif marks := os.read(reader, 1 << 16):
            fit, silence = fit + len(marks), 0
        else:
            break
    os.close(reader)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return fit


def _try(
    names: list[str], refused: Collection[str], in_rank: dict[str, str | None], marks: int
) -> NoReturn:
    """Write a byte for each module that is fit, and exit at the first that isn't."""

    class Refuser:
        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name in refused:
                os._exit(0)

    def on_read(name: str) -> None:
        if name in in_rank:
            read.add(name)
            if in_rank[name] is None:
                os._exit(0)

    try:
        for fd in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        os.environ["RANK"] = "0"  # so that a copy of the whole environment reads it
        sys.meta_path.insert(0, Refuser)
        threads, read = _thread_count(), set[str]()
        for name in names:
            if name not in sys.modules:
                before = set(sys.modules)
                with reading_environment(on_read):
                    importlib.import_module(name)
                if (
                    any(os.environ.get(variable) != in_rank[variable] for variable in read)
                    or _thread_count() != threads
                    or devices.driver_started()
                    or "user" in map(scripts.origin, sys.modules.keys() - before)
                ):
                    break
            os.write(marks, b".")
    finally:
        os._exit(0)


def _thread_count() -> int:
    with suppress(OSError):  # Linux also shows those of C libraries
        return len(os.listdir("/proc/self/task"))
    return threading.active_count()
