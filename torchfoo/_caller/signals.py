"""This module catches the caller's signals while it waits, to handle them between messages."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from torchfoo._protocol.messages import USER_SIGNALS
from torchfoo._system.private import cpython

T = TypeVar("T")


# Python knows only the handlers that it has set itself, and not faulthandler's, say.
_sigaction: Any = os.name == "posix" and ctypes.PyDLL(None).sigaction
_Action = ctypes.c_size_t * 32  # room for a `struct sigaction`, which starts with the handler


def _action_of(number: int) -> Any:
    action = _Action()
    _sigaction(number, None, action)
    return action


_CAUGHT_SIGNALS = tuple(map(int, (signal.SIGINT, signal.SIGTERM, *USER_SIGNALS)))
_OTHER_SIGNALS = sorted(map(int, signal.valid_signals().difference(_CAUGHT_SIGNALS)))


@contextmanager
def deferring_other_signals() -> Iterator[None]:
    """Run the handlers of the signals that `Signals` leaves alone only after this block.

    One that raises, like a timeout's, would otherwise leave the caller's objects half updated.
    """
    handlers = {}
    has_handlers = any(map(callable, map(cpython.get_signal_handler, _OTHER_SIGNALS)))
    if has_handlers and threading.current_thread() is threading.main_thread():
        found = zip(_OTHER_SIGNALS, map(cpython.get_signal_handler, _OTHER_SIGNALS), strict=True)
        handlers = {number: (each, _action_of(number)) for number, each in found if callable(each)}
    came: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            cpython.set_signal_handler(number, came.__setitem__)
        yield
    finally:
        for number, (handler, action) in handlers.items():
            cpython.set_signal_handler(number, handler)
            _sigaction(number, action, None)
        for number, frame in came.items():
            handlers[number][0](number, frame)


class Interrupted(BaseException):
    """This is raised when a signal cuts short work that needn't finish."""


class Signals:
    """This context manager defers SIGINT, SIGTERM and `USER_SIGNALS`.

    It may be nested. In a thread other than the main one it does nothing.

    - Inside it a signal raises nothing, except in `interruptible`. It is listed in `pending`.
    - The caller's own handlers still run, except SIGTERM's. What they raise goes in `interrupt`.
    - No signal is lost. On exit a SIGTERM is delivered again, and an interrupt that nobody has
      taken is raised.
    """

    def __init__(self) -> None:
        self.pending: list[int] = []
        self.interrupt: BaseException | None = None
        self.terminated = False
        self._depth = 0
        self._may_raise = False
        self._previous: dict[int, Any] = {}
        self._actions: dict[int, Any] = {}

    def __enter__(self) -> None:
        if self._depth == 0 and threading.current_thread() is threading.main_thread():
            for number in _CAUGHT_SIGNALS:
                previous = cpython.get_signal_handler(number)
                if previous not in (None, cpython.IGNORE):
                    self._previous[number] = previous
                    self._actions[number] = _action_of(number)
                    cpython.set_signal_handler(number, self._handle)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        for number, handler in reversed(self._previous.items()):  # SIGINT last, as it may raise
            cpython.set_signal_handler(number, handler)
            _sigaction(number, self._actions[number], None)
        self._previous.clear()
        self.pending.clear()
        terminated = self.terminated
        self.terminated = False
        interrupt = self.take_interrupt()
        if terminated:
            signal.raise_signal(signal.SIGTERM)
        if interrupt:
            raise interrupt

    def take_pending(self) -> Iterator[int]:
        """Remove and yield the pending signals' numbers, oldest first."""
        while self.pending:  # a handler may add to it meanwhile
            yield self.pending.pop(0)

    def note_interrupt(self, error: BaseException, is_pending: bool) -> None:
        """Make the call end with `error`. If `is_pending`, it is handled like Ctrl-C."""
        self.interrupt = error
        if is_pending:
            self.pending.append(signal.SIGINT)

    def take_interrupt(self) -> BaseException | None:
        """Remove and return the exception that is to end the call, if any."""
        interrupt = self.interrupt
        self.interrupt = None
        return interrupt

    def interruptible(self, func: Callable[..., T], *args: Any) -> T:
        """Run a function that may take long, and that `Interrupted` may end at any point."""
        self._may_raise = True
        try:
            return func(*args)
        finally:
            self._may_raise = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number)
        if number == signal.SIGTERM:
            self.terminated = True
        elif callable(previous):
            try:
                previous(number, frame)
            except BaseException as error:
                if number in USER_SIGNALS:  # the ranks get it ahead of the interrupt
                    self.pending.append(number)
                self.interrupt = error.with_traceback(None)
                number = signal.SIGINT
        elif number == signal.SIGINT:
            self.interrupt = KeyboardInterrupt()
        elif self._actions[number][0]:  # a handler in C, which runs only while it is installed
            _sigaction(number, self._actions[number], None)
            signal.raise_signal(number)
            cpython.set_signal_handler(number, self._handle)
        if number == signal.SIGINT and not self.interrupt:  # the caller's own handler dealt with it
            return
        self.pending.append(number)
        if self._may_raise and number not in USER_SIGNALS:
            self._may_raise = False
            raise Interrupted
