"""This module implements `show_ranks` for a world of one, whose rank is the caller's process."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

_undo: list[ExitStack] = []  # has one entry while output is hidden


@functools.cache
def _nowhere() -> TextIO:
    """Return a shared handle to the null device.

    It is never closed, since the function may keep `sys.stderr`, as a new log handler does.
    """
    return open(os.devnull, "w")


def _hide() -> None:
    undo = ExitStack()
    _undo.append(undo)
    nowhere = _nowhere()
    undo.enter_context(redirect_stdout(nowhere))
    undo.enter_context(redirect_stderr(nowhere))
    for fd in (1, 2):  # for C code and child processes
        original = os.dup(fd)
        undo.callback(os.close, original)
        undo.callback(os.dup2, original, fd)
        os.dup2(nowhere.fileno(), fd)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(_refuse)
            undo.callback(handler.removeFilter, _refuse)


def _refuse(record: logging.LogRecord) -> bool:
    return False


@contextmanager
def hidden() -> Iterator[None]:
    """Hide this process's stdout, stderr and log records inside the block."""
    if _undo:
        yield
        return
    _hide()
    try:
        yield
    finally:
        _undo.pop().close()


@contextmanager
def lifted() -> Iterator[None]:
    """Show output again for the caller's own code, in the middle of a hidden call."""
    if not _undo:
        yield
        return
    _undo.pop().close()
    try:
        yield
    finally:
        _hide()
