"""Under a launcher: bringing this rank back from a call that has failed in another."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchfoo._system import process_group


class Interrupter:
    """It interrupts the user's function, and no code of ours, if that runs in the main thread."""

    def __init__(self) -> None:
        self.in_function = False
        self.has_interrupted = False
        self.has_aborted = False
        self._is_in_main_thread = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Around the user's function. SIGURG is otherwise unused, and harmless if it comes late."""
        self.has_interrupted = False
        self.has_aborted = False
        self._is_in_main_thread = threading.current_thread() is threading.main_thread()
        previous = None
        if self._is_in_main_thread:
            previous = signal.signal(signal.SIGURG, self._raise)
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
        self.has_interrupted = True
        if self._is_in_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def abort(self) -> None:
        """For a rank that waits in a collective, and so can't notice a signal."""
        self.has_aborted = True
        process_group.abort_operations()
