"""A rank as a process: tying its life to the agent's, its streams, and its exit."""

import faulthandler
import fcntl
import gc
import io
import multiprocessing
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from torchfoo._private import cpython
from torchfoo._protocol.channel import scratch_file
from torchfoo._protocol.messages import Assignment

STACK_SIGNAL = signal.SIGURG  # harmless to a rank that has no handler yet
_CHATTER = re.compile(rb".*(hostname of the client socket cannot|\[Gloo\] Rank \d+ is conn).*\n")


def tie_to_parent() -> None:
    """Lead a process group, which dies as a whole when the parent does."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    parent = multiprocessing.parent_process()
    if hasattr(fcntl, "F_SETSIG") and parent:  # Linux
        # The kernel sends the signal when the parent's end of this pipe closes. Unlike the
        # parent-death signal it reaches the rank's children, and unlike a thread it needs no GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def redirect(assignment: Assignment) -> None:
    os.dup(2)  # held open: the end of the agent's stderr tells the caller that no rank is left
    os.dup2(assignment.stdout.fd, 1)
    os.dup2(assignment.stderr.fd, 2)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        file = io.FileIO(fd, "w", closefd=False)  # unbuffered, so that a crash loses nothing
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(assignment.dump.fd)
    faulthandler.register(STACK_SIGNAL, assignment.dump.fd, all_threads=False)


@contextmanager
def without_chatter() -> Iterator[None]:
    """Drop what torch prints when it makes a group and all is well."""
    held = [(fd, os.dup(fd), scratch_file()) for fd in (1, 2) if "NCCL_DEBUG" not in os.environ]
    for fd, _, scratch in held:
        os.dup2(scratch.fd, fd)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the caller has given those about placement
            yield
    finally:
        for fd, original, scratch in held:
            os.dup2(original, fd)
            os.write(fd, _CHATTER.sub(b"", os.pread(scratch.fd, 1 << 20, 0)))
            os.close(original)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _depth(file: object) -> tuple[bool, ...]:
    """Outermost first: text, then the likes of gzip, then what they write to."""
    kind = type(file)
    return kind is not io.TextIOWrapper, kind.__module__ == "_io", kind is io.FileIO


def leave() -> NoReturn:
    """Exit as the interpreter would, less the second that it takes to tear torch down."""
    try:
        cpython.run_exit_hooks()
        flush()
        objects = gc.get_objects()
        kinds = {k for k in set(map(type, objects)) if io.IOBase.__base__ in k.__mro__}
        files = sorted((obj for obj in objects if type(obj) in kinds), key=_depth)
        for file in files:
            with suppress(Exception):
                file.close()
    finally:
        os._exit(0)
