"""This module runs the writes of `wait=False`. Each one's error is raised once, by `finish`."""

import atexit
import ctypes
import os
import threading
import traceback
from collections.abc import Callable

from torchfoo._errors import attach_or_warn, log, summarize


class _Write(threading.Thread):
    """This thread writes one checkpoint, and touches no GPU. Python waits for it at exit."""

    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__(name="torchfoo's checkpoint", daemon=False)
        self._write: Callable[[], None] | None = write
        self.has_ended = threading.Event()  # Ctrl-C in `join` can mark a live thread as ended
        self.error: Exception | None = None

    def run(self) -> None:
        """Write the checkpoint, and keep any error for `finish`."""
        try:
            assert self._write
            self._write()
        except Exception as error:
            self.error = _without_frames(error)
            # This process may be killed before it can raise, as when another rank fails.
            log.error("%s", summarize(error))
        finally:
            self._write = None  # and with it the copy of the state
            self.has_ended.set()


def _without_frames(error: Exception) -> Exception:
    """Return the error without its traceback and causes, whose frames hold the copied state."""
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)


_writes: list[_Write] = []


def start(write: Callable[[], None]) -> None:
    """Run `write` in a background thread."""
    thread = _Write(write)
    thread.start()
    _writes.append(thread)


def finish() -> None:
    """Wait for this process's writes, and raise the error of one that has failed."""
    for write in list(_writes):
        write.has_ended.wait()
        try:
            _writes.remove(write)
        except ValueError:  # another thread has waited for it too
            continue
        if write.error:
            raise write.error


def finish_after(error: BaseException) -> None:
    """Call `finish` at the end of a call that has raised `error`, and note any failure on that."""
    try:
        finish()
    except Exception as failure:
        if isinstance(error, SystemExit):  # which would show no note
            raise
        attach_or_warn(
            [f"Before that, a save with wait=False had failed: {summarize(failure)}"], error
        )


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish()
    except Exception:
        traceback.print_exc()
        _set_failing_status()


def _set_failing_status() -> None:
    """Make the process exit with status 1, from an exit hook.

    Python ignores what an exit hook raises. C's hooks run once Python has closed its files.
    """
    if os.name == "posix":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # hooks run last to first


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writes.clear)  # the child lacks their threads
