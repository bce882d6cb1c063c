"""A rank exits as any Python program does, but no idle thread or exit hook can hold it up."""

import atexit
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import NoReturn

from torchfoo._errors import debug
from torchfoo._payload import kept
from torchfoo._payload.pickling import scripts
from torchfoo._protocol.messages import ExitTimedOut, Imported
from torchfoo._rank import invocation
from torchfoo._rank.process import Rank
from torchfoo._system import environment, process_group
from torchfoo._system.private import cpython, pytorch
from torchfoo._system.process_group import OUR_THREADS
from torchfoo._watch import waits

_KEPT_TO_THE_END = (type, ModuleType, FunctionType, str, int, float)  # a `__del__` may use them
_after_users_hooks: list[Callable[[], None]] = []
_libc = ctypes.PyDLL(None)  # it holds the GIL, which some C++ destructors need


@functools.cache
def prepare() -> None:
    """Register the exit handlers that must run last. Call this before any code of the user's."""
    atexit.register(lambda: [hook() for hook in _after_users_hooks])
    # C's `exit` then skips torch's own handlers, which can abort while gloo's threads are alive.
    if hasattr(_libc, "on_exit"):  # glibc
        _libc.on_exit(_libc["_exit"], None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)  # handlers run last to first


def _park_late_threads() -> None:
    """Make a thread of torch's sleep for ever if it asks for the GIL during finalization.

    Python before 3.14 ends such a thread, which makes C++ abort the process. Later versions park
    it, as we do here. See https://github.com/python/cpython/pull/105805.
    """
    with suppress(OSError):  # only GNU's runtime unwinds the stack of a thread that is ended
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(_libc.pause)


class _ExitWhenFreed:
    """An instance ends the process when Python frees it."""

    def __del__(self) -> None:
        gc.collect()
        _libc.exit(0)


_marker = ModuleType("torchfoo._exit_marker")


def skip_teardown_of_earlier_modules() -> None:
    """End a forked rank once Python has torn down the modules that are imported after this.

    Python clears modules from the last to the first. Clearing torch's would take longer than all
    the rest of a warm call.
    """
    vars(_marker)["exit"] = _ExitWhenFreed()
    sys.modules[_marker.__name__] = _marker


class Exiting:
    """This class ends a rank. It is created before any of the user's code runs."""

    def __init__(self, rank: Rank) -> None:
        self._setup, self._connection, self._unpacker = rank
        self._last_inherited = next(reversed(sys.modules))
        self._variables = dict(os.environ)
        prepare()
        gc.freeze()  # or each collection of the exit would go through all of torch

    def run(self, after_failure: bool) -> NoReturn:
        """Have Python join the threads, run the exit hooks, finalize the objects and exit."""
        # Freeing a gloo group takes 15 ms, or for ever if an operation is unfinished.
        _held = pytorch.groups()
        threading.Thread(target=self._limit_idle_time, name=OUR_THREADS, daemon=True).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(BaseException):
            invocation.close_paused()
        self._report_imports()
        _after_users_hooks.append(functools.partial(self._release, after_failure))
        # Returning won't do, since multiprocessing ends a fork with `os._exit`.
        # https://github.com/python/cpython/blob/v3.11.7/Lib/multiprocessing/popen_fork.py#L73
        ctypes.pythonapi.Py_Exit(0)
        os._exit(1)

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

    def _limit_idle_time(self) -> None:
        """Interrupt what has been idle for the grace period. If it stays idle, exit at once."""
        while True:
            watch = waits.Watch(self._setup.rank, self._setup.grace_period)
            while not watch.sample().idle:
                time.sleep(waits.TICK)
            self._connection.send(ExitTimedOut(self._setup.rank))
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(1)
            if watch.sample().idle:
                os._exit(0)

    def _release(self, after_failure: bool) -> None:
        """Leave the group, which threads and hooks may have needed, and free the user's objects."""
        with suppress(KeyboardInterrupt):
            cpython.join_child_processes()
        debug("rank %d leaves the group", self._setup.rank)
        with suppress(KeyboardInterrupt):
            process_group.leave_group(self._setup.grace_period / 2, after_failure)
        # As in Python's own exit, this orders holders first, so a file is flushed before it closes.
        gc.collect()
        kept.forget()
        self._unpacker.close()
        threading.excepthook = lambda _: None  # a daemon thread may still use these globals
        # A function that torch or torchfoo still holds would keep its module's globals alive.
        own = [name for name in self._new_modules() if scripts.origin(name) == "user"]
        for name in {*scripts.stand_ins, *own}:
            namespace = vars(sys.modules[name])
            for key, value in reversed(list(namespace.items())):
                if not issubclass(type(value), _KEPT_TO_THE_END):
                    namespace[key] = None
        _park_late_threads()
