"""The thread that tells the caller how far this rank has come, and whom it waits for."""

import os
import threading
from contextlib import suppress

from torchfoo._group import teardown, waits
from torchfoo._group.activity import OUR_THREADS, users_threads
from torchfoo._protocol.channel import wait
from torchfoo._protocol.files import File
from torchfoo._protocol.progress import Progress
from torchfoo._rank.connection import Rank


class WatchThread:
    """Sends `Progress` whenever it changes, from `begin` until the rank has finished.

    A rank has finished when its function has ended, and so have the threads that it started.
    From then until the next `begin`, this thread uses no CPU. It also obeys `Abort`, since the
    main thread may be blocked.
    """

    def __init__(self, rank: Rank, aborts: File) -> None:
        self._setup, self._connection, self._aborts = rank.setup, rank.connection, aborts
        self._in_function = False
        self._begun = threading.Event()
        threading.Thread(target=self._report, name=OUR_THREADS, daemon=True).start()

    def begin(self) -> None:
        self._in_function = True
        self._begun.set()

    def end(self) -> Progress:
        self._in_function = False
        return waits.snapshot(self._setup.rank, self._is_finished())

    def _is_finished(self) -> bool:
        return not self._in_function and not users_threads()

    def _report(self) -> None:
        while self._begun.wait():
            watch, sent = waits.Watch(self._setup.rank, self._setup.grace_period), None
            while not (sent and sent.finished):
                if wait([self._aborts.fd], [], waits.TICK) and os.read(self._aborts.fd, 64):
                    with suppress(Exception):
                        teardown.abort_operations()
                self._begun.clear()
                if (progress := watch.sample(self._is_finished)) != sent:
                    self._connection.send(sent := progress)
