"""This module defines torchfoo's exceptions, and issues its warnings and log messages."""

import contextlib
import inspect
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

log = logging.getLogger("torchfoo")


class LaunchError(RuntimeError):
    """The ranks couldn't be started, or failed before the function was called."""

    __module__ = "torchfoo"


class WorkerError(RuntimeError):
    """A rank failed.

    When a rank raises an exception, the caller gets that exception with this as its `__cause__`.

    Args:
        message: The text of the error.
        rank: The rank that failed, which is kept as `.rank`.
        hostname: The host of that rank, which is kept as `.hostname`.
    """

    __module__ = "torchfoo"

    def __init__(self, message: str, rank: int, hostname: str) -> None:
        super().__init__(message)
        self.rank = rank
        self.hostname = hostname

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError.__new__, (type(self),), {**vars(self), "args": self.args}


class WorkerDiedError(WorkerError):
    """A rank crashed, was killed, or exited while others went on.

    Args:
        message: The text of the error.
        rank: The rank that died, which is kept as `.rank`.
        hostname: The host of that rank, which is kept as `.hostname`.
        exitcode: Its exit code, which is kept as `.exitcode`. It is negative for a signal.
    """

    __module__ = "torchfoo"

    def __init__(self, message: str, rank: int, hostname: str, exitcode: int) -> None:
        super().__init__(message, rank, hostname)
        self.exitcode = exitcode


class WorkerStuckError(WorkerError):
    """Ranks wait for one that has returned or isn't coming, or their collectives don't match.

    Args:
        message: The text of the error.
        rank: The rank that the others wait for, which is kept as `.rank`.
        hostname: The host of that rank, which is kept as `.hostname`.
    """

    __module__ = "torchfoo"


def describe_exit(code: int) -> str:
    """Return words for an exit code, like "killed by SIGKILL" or "exit code 1"."""
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"exit code {code}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return words for some ranks, like "rank 1" or "ranks 0, 2"."""
    numbers = sorted(ranks)
    noun = "rank" if len(numbers) == 1 else "ranks"
    return f"{noun} {', '.join(map(str, numbers))}"


def describe_mismatch(doing: Mapping[int, str]) -> str:
    """Return the text of an error about mismatched collectives, to follow the ranks' names."""
    ranks = {text: [rank for rank in doing if doing[rank] == text] for text in doing.values()}
    return (
        "are in collectives that don't match. Every rank must make the same ones in the same "
        "order; look for ranks with different numbers of batches, or an `if` on the rank.\n"
    ) + "".join(f"\n  {name_ranks(each)}: {text}" for text, each in ranks.items())


def summarize(error: BaseException) -> str:
    """Return an exception's type and message, without its traceback."""
    if any(getattr(arg, "is_cuda", False) is True for arg in error.args):
        return type(error).__name__  # showing that tensor may wait for a stuck collective
    return "".join(traceback.format_exception_only(error)).strip()


def attach_or_warn(notes: Iterable[str], error: BaseException | None) -> None:
    """Add the notes to the error that a call raises, or warn of them if there is none."""
    for note in notes:
        if error is None:
            warn(note)
        else:  # Python 3.10 lacks `add_note`
            vars(error).setdefault("__notes__", []).append(note)


def debug(message: str, *args: object, exc_info: bool = False) -> None:
    """Log a debug message about the run. If logging has no handler, print it to stderr."""
    if not log.isEnabledFor(logging.DEBUG):
        return
    if log.hasHandlers():
        log.debug(message, *args, exc_info=exc_info)
    else:
        print(f"torchfoo: {message % args}", file=sys.stderr)
        if exc_info:
            traceback.print_exc()


def is_ours(frame: FrameType) -> bool:
    """Return whether this frame runs torchfoo's own code."""
    return frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep)


def release_our_frames(error: BaseException) -> None:
    """Drop the locals of our own finished frames, which the tracebacks of `error` hold.

    Some of those locals hold the error. In that cycle the user's frames, and all their tensors,
    would stay alive until a collection.
    """
    errors = [error]
    for each in errors:  # it grows
        for linked in (each.__cause__, each.__context__):
            if linked is not None and not any(linked is known for known in errors):
                errors.append(linked)
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        if frames and frames[0].f_back:
            frames += [frame for frame, _ in traceback.walk_stack(frames[0].f_back)]
        for frame in frames:
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # it may only be paused
            if is_ours(frame) and not is_generator:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()


def users_frame(frame: FrameType | None = None) -> FrameType:
    """Return the innermost frame that is neither torchfoo's nor torch's, from `frame` or here."""
    found: Any = frame or inspect.currentframe()
    while found.f_back and _package_of(found) in ("torchfoo", "torch", "contextlib"):
        found = found.f_back
    return found


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def users_line(frame: FrameType | None = None) -> str:
    """Return the file and line of `users_frame`, for a message."""
    frame = users_frame(frame)
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def users_location() -> tuple[str, int, str]:
    """Return the file, line and module of `users_frame`, as `warnings.warn_explicit` takes them."""
    frame = users_frame()
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")


def warn(text: str) -> None:
    """Warn at the user's line that called into torchfoo."""
    frame = inspect.currentframe()
    level = 1
    while frame and (is_ours(frame) or frame.f_globals is vars(contextlib)):
        frame = frame.f_back
        level += 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)
