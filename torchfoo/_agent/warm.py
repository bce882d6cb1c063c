"""This module prepares an agent to fork ranks from: imports done, and CUDA untouched."""

import gc
import importlib
import importlib.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from torchfoo import _imports
from torchfoo._payload.pickling import scripts
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import Imported
from torchfoo._rank import exiting
from torchfoo._system import devices, environment
from torchfoo._system.private import cpython, pytorch

_ALWAYS = (pytorch.DYNAMO, "numpy.random")
_LEARNING_TIME = 60  # seconds, after which the remaining modules are left to the ranks
_IMPORT_TIMEOUT = 60  # seconds for one import


class WarmImports:
    """This class imports what every rank would, and detects when those imports are stale.

    - `preload` is the user's choice. `cuda_started_by` names any of them that starts CUDA.
    - Other modules are learned from the last call, and only if a trial shows them to be harmless.
    - It is stale once a module's file has changed, or a variable that a learned one has read.
    """

    def __init__(self, preload: tuple[str, ...]) -> None:
        self.cuda_started_by: str | None = None
        self.written: dict[str, str] = {}  # variables that learned modules set as they loaded
        self._read: dict[str, str | None] = {}
        self._file_versions: dict[str, tuple[int, int] | None] = {}
        self._refused: set[str] = set()
        with _importing():
            for name in (*_ALWAYS, *filter(importlib.util.find_spec, pytorch.LAZY_IMPORTS)):
                self._load(name)
            exiting.prepare()
            exiting.skip_teardown_of_earlier_modules()
            before = set(sys.modules)
            for name in preload:
                self._load(name)
        self._record_versions(sys.modules.keys() - before)

    def _load(self, name: str) -> None:
        importlib.import_module(name)
        if not self.cuda_started_by and devices.driver_started():
            self.cuda_started_by = name

    def _record_versions(self, names: Iterable[str]) -> None:
        for name in names:
            path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if path:
                self._file_versions[path] = _version_of(path)

    def is_stale(self, env: dict[str, str | None]) -> bool:
        """Return whether a module's file, or a variable that an import read, has changed.

        `env` has the variables that the next call's ranks will have, where they differ.
        """
        for name, value in self._read.items():
            now = env.get(name, os.environ.get(name))
            if now not in (value, self.written.get(name, value)):
                return True
        return any(_version_of(path) != version for path, version in self._file_versions.items())

    def learn(self, last: Imported, env: dict[str, str | None], tick: Callable[[], None]) -> None:
        """Import the installed modules that the last call's first rank imported, where safe."""
        in_rank = {**last.variables, **dict.fromkeys(environment.PER_RANK)}
        names = _parents_first(last.modules)
        end = time.monotonic() + _LEARNING_TIME
        if not any(map(self._may_try, names)):
            return
        with environment.patched({**env, **self.written}), _importing():
            before = dict(os.environ)
            while (names := [n for n in names if self._may_try(n)]) and time.monotonic() < end:
                safe = count_safe_imports(names, self._refused, in_rank, tick)
                with environment.watching_reads(lambda n: self._read.setdefault(n, before.get(n))):
                    for name in names[:safe]:
                        with suppress(Exception):  # then the rank's own import will say why
                            self._load(name)
                        tick()
                self._record_versions({name.partition(".")[0] for name in names[:safe]})
                self._refused.update(names[safe : safe + 1])
                names = names[safe + 1 :]
            self.written |= {n: v for n, v in os.environ.items() if before.get(n) != v}

    def _may_try(self, name: str) -> bool:
        return name not in sys.modules and self._refused.isdisjoint(_parents_first([name]))


@contextmanager
def _importing() -> Iterator[None]:
    with _imports.paused_gc():
        yield
        gc.freeze()  # or a fork's collector would touch, and so copy, every page
    cpython.prepare_exit_hooks_for_forks()


def _parents_first(names: Iterable[str]) -> list[str]:
    paths = (name.split(".") for name in names)
    return list(dict.fromkeys(".".join(p[: n + 1]) for p in paths for n in range(len(p))))


def _version_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def count_safe_imports(
    names: list[str],
    refused: Collection[str],
    in_rank: dict[str, str | None],
    tick: Callable[[], None],
) -> int:
    """Return how many of `names`, from the first on, load here just as they would in any rank.

    `in_rank` has the variables that had another value in the rank; `None` if each rank has its own.
    """
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _try_imports(names, refused, in_rank, writer)
    os.close(writer)
    safe = silence = 0
    while silence < _IMPORT_TIMEOUT:
        tick()
        if not wait([reader], [], 1):
            silence += 1
        elif progress := os.read(reader, 1 << 16):
            safe = safe + len(progress)
            silence = 0
        else:
            break
    os.close(reader)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return safe


def _try_imports(
    names: list[str], refused: Collection[str], in_rank: dict[str, str | None], progress: int
) -> NoReturn:
    """Import each module and write a byte for it, and exit at the first that isn't safe."""

    class ImportBlocker:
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
        sys.meta_path.insert(0, ImportBlocker)
        threads = _thread_count()
        read = set[str]()
        for name in names:
            if name not in sys.modules:
                before = set(sys.modules)
                with environment.watching_reads(on_read):
                    importlib.import_module(name)
                if (
                    any(os.environ.get(variable) != in_rank[variable] for variable in read)
                    or _thread_count() != threads
                    or devices.driver_started()
                    or "user" in map(scripts.origin, sys.modules.keys() - before)
                ):
                    break
            os.write(progress, b".")
    finally:
        os._exit(0)


def _thread_count() -> int:
    with suppress(OSError):  # Linux also shows those of C libraries
        return len(os.listdir("/proc/self/task"))
    return threading.active_count()
