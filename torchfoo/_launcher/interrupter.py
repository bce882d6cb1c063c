"""This module interrupts a launcher's rank when the call has failed in another rank."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchfoo._watch.escalation import Escalation, Measure


class Interrupter:
    """This interrupts the user's function if it runs in the main thread, but never our code."""

    def __init__(self, grace_period: float) -> None:
        self.in_function = False
        self.escalation = Escalation(grace_period)
        self._is_in_main_thread = False

    @property
    def has_interrupted(self) -> bool:
        """Return whether the latest block has been interrupted."""
        return Measure.INTERRUPT in self.escalation.taken

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Allow interrupts in this block, which wraps the user's function.

        They use SIGURG, which is otherwise unused, and harmless if it comes late.
        """
        self.escalation.taken.clear()
        self._is_in_main_thread = threading.current_thread() is threading.main_thread()
        previous = signal.signal(signal.SIGURG, self._raise) if self._is_in_main_thread else None
        try:
            self.in_function = True
            yield
        finally:
            self.in_function = False
            if self._is_in_main_thread:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _raise(self, *_: object) -> None:
        if self.in_function:
            raise KeyboardInterrupt

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the user's function, if it runs in the main thread."""
        if self._is_in_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
