"""The caller's signals, caught for the length of a call and handled between two messages."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """A signal broke into a step that it needn't wait for."""


class Signals:
    def __init__(self) -> None:
        self.caught: list[int] = []  # not yet acted on
        self.raised: BaseException | None = None  # by the caller's own handler, as for Ctrl-C
        self.terminated = False
        self._urgent = False
        self._previous: dict[int, Any] = {}

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Afterwards, a SIGTERM that was held back takes its course."""
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        self._previous[number] = signal.signal(number, self._handle)
            yield
        finally:
            for caught, handler in self._previous.items():
                signal.signal(caught, handler)
            if self.terminated:
                signal.raise_signal(signal.SIGTERM)

    def interruptible(self, step: Callable[..., T], *args: Any) -> T:
        """Run a step that may take long, and that `Interrupted` may end at any point."""
        self._urgent = True
        try:
            return step(*args)
        finally:
            self._urgent = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number)
        if number == signal.SIGTERM:
            self.terminated = True
        elif callable(previous):
            try:
                previous(number, frame)
            except BaseException as error:
                self.raised, number = error.with_traceback(None), signal.SIGINT
        elif number == signal.SIGINT:
            self.raised = KeyboardInterrupt()
        if number != signal.SIGINT or self.raised:
            self.caught.append(number)
            if self._urgent and number != signal.SIGUSR1:
                self._urgent = False
                raise Interrupted
