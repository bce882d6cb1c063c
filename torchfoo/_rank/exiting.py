"""A rank exits with all of Python's cleanup, but skips the half second of tearing torch down."""

import ctypes
import functools
import gc
import io
import math
import os
import signal
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

from torchfoo._errors import debug
from torchfoo._payload import kept
from torchfoo._payload.pickling import scripts
from torchfoo._protocol.messages import ExitTimedOut, Imported, RankSetup
from torchfoo._rank import invocation
from torchfoo._rank.process import RankConnection, flush
from torchfoo._system import environment, process_group
from torchfoo._system.private import cpython, pytorch
from torchfoo._system.process_group import OUR_THREADS
from torchfoo._watch import waits

_C_HANDLERS_TIME = 60
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, str, int, float)


@functools.cache
def skip_earlier_c_handlers() -> None:
    """Make C's `exit` skip the handlers that are registered by now, which are torch's own."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc. Elsewhere the exit is just slower.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # handlers run last to first


class Exiting:
    """This class runs a rank's exit steps.

    It is created before any of the user's code runs, so that it can tell their objects from ours.

    Each step of `run` goes on for as long as it works, and is interrupted when it is idle.
    """

    def __init__(self, setup: RankSetup, connection: RankConnection) -> None:
        self._setup = setup
        self._connection = connection
        self._ours = {id(obj): obj for obj in _objects_with_finalizers()}
        self._last_inherited = next(reversed(sys.modules))
        self._variables = dict(os.environ)
        skip_earlier_c_handlers()

    def run(self, after_failure: bool) -> NoReturn:
        """Run the exit hooks and finalizers, leave the process group, and end the process."""
        # Freeing a gloo group takes 15 ms, or for ever if an operation is unfinished.
        _held = pytorch.groups()
        threading.Thread(target=self._guard, name=OUR_THREADS, daemon=True).start()
        steps: list[Callable[[], object]] = [
            invocation.close_paused,
            self._report_imports,
            *cpython.exit_steps(),  # threads and hooks may still need the group
            self._finalize_objects,
            functools.partial(
                process_group.leave_group, self._setup.grace_period / 2, after_failure
            ),
            kept.forget,
            self._clear_modules,
            flush,
        ]
        for step in steps:
            with suppress(Exception):  # the user's handlers may have been finalized
                debug("rank %d exits: %s", self._setup.rank, getattr(step, "func", step).__name__)
            with suppress(BaseException):
                signal.signal(signal.SIGINT, signal.default_int_handler)
                step()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # With the GIL held: some C++ destructors need it, and it stops daemon threads. It also
        # stops `_guard`, so an alarm takes over.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(max(self._setup.grace_period, _C_HANDLERS_TIME)))
        libc = ctypes.PyDLL(None)
        libc.fflush(None)
        libc.exit(0)
        os._exit(0)

    def _new_modules(self) -> list[str]:
        """Return the names of the modules that were imported after this object was created.

        Going through all modules would make a fork copy the pages that they are on.
        """
        with suppress(RuntimeError):  # another thread is importing
            return list(takewhile(self._last_inherited.__ne__, reversed(sys.modules)))[::-1]
        return list(sys.modules)

    def _report_imports(self) -> None:
        if self._setup.local_rank == 0:
            names = [name for name in self._new_modules() if scripts.origin(name) == "installed"]
            changed = environment.differences(self._variables, dict(os.environ))
            self._connection.send(Imported(names, changed))

    def _guard(self) -> None:
        """Interrupt an exit step that has been idle for the grace period. If it goes on, exit."""
        while True:
            watch = waits.Watch(self._setup.rank, self._setup.grace_period)
            while not watch.sample().idle:
                time.sleep(waits.TICK)
            self._connection.send(ExitTimedOut(self._setup.rank))
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(1)
            if watch.sample().idle:
                os._exit(0)

    def _finalize_objects(self) -> None:
        """Run each `__del__` while all globals are intact, and a writer's before its file's."""
        warnings.simplefilter("ignore", ResourceWarning)
        threading.excepthook = lambda _: None  # Python would have frozen daemon threads by now
        flush()
        objects = [obj for obj in _objects_with_finalizers() if id(obj) not in self._ours]
        for obj in _holders_first(objects):
            cpython.finalize(obj)

    def _clear_modules(self) -> None:
        """Free what the user's globals hold. Many C types close their files only then."""
        own = [name for name in self._new_modules() if scripts.origin(name) == "user"]
        for name in {*scripts.stand_ins, *own}:
            namespace = vars(sys.modules[name])
            for key, value in reversed(list(namespace.items())):
                if not issubclass(type(value), _DEFINITIONS):
                    namespace[key] = None


def _objects_with_finalizers() -> list[Any]:
    """Return the objects that have a `__del__`, other than generators.

    A warm process has frozen its own objects, so the collector lists none of those.
    """
    objects = gc.get_objects()
    kinds = {k for k in set(map(type, objects)) if any("__del__" in vars(c) for c in k.__mro__)}
    kinds.discard(types.GeneratorType)  # another thread may be running it
    return [obj for obj in objects if type(obj) in kinds]


def _holders_first(objects: list[Any]) -> list[Any]:
    """Sort the objects so that each precedes those it refers to, and otherwise files come last."""
    wanted = set(map(id, objects))
    seen = set[int]()
    finished = []  # depth first: an object comes after all that it refers to
    # The stack's top is visited first, and so ends up last.
    stack = [(obj, False) for obj in sorted(objects, key=lambda o: issubclass(type(o), io.IOBase))]
    while stack:
        obj, visited = stack.pop()
        if visited:
            finished.append(obj)
        elif id(obj) not in seen and not issubclass(type(obj), _DEFINITIONS):
            seen.add(id(obj))
            if id(obj) in wanted:
                stack.append((obj, True))
            stack += [(part, False) for part in gc.get_referents(obj) if gc.is_tracked(part)]
    return finished[::-1]
