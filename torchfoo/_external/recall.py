"""Under a launcher, bringing this rank back from a call that has failed in another."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchfoo._group import teardown


class Recall:
    """Interrupts the user's function, and no code of ours, if it runs in the main thread."""

    def __init__(self) -> None:
        self.in_function = False
        self.interrupted = self.aborted = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Around the user's function. SIGURG is otherwise unused, and harmless if it comes late."""
        self.interrupted = self.aborted = False
        self._in_main = threading.current_thread() is threading.main_thread()
        previous = signal.signal(signal.SIGURG, self._raise) if self._in_main else None
        try:
            self.in_function = True
            yield
        finally:
            self.in_function = False
            if self._in_main:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _raise(self, *_: object) -> None:
        if self.in_function:
            raise KeyboardInterrupt

    def press(self, blocked: bool) -> None:
        """Called again and again from another thread, for as long as the function goes on."""
        if not self.interrupted:
            self.interrupted = True
            if self._in_main:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        elif blocked and not self.aborted:  # it waits in a collective, and can't notice a signal
            self.aborted = True
            teardown.abort_operations()
