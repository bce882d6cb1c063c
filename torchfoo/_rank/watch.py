"""The thread that tells the caller how far this rank has come, and whom it waits for."""

import threading
import time
from contextlib import suppress

from torchfoo._group import waits
from torchfoo._protocol.messages import Progress
from torchfoo._rank.connection import RankConnection


class WatchThread:
    """Sends `Progress` whenever it changes, while a call runs. When paused it uses no CPU."""

    def __init__(self, rank: int, connection: RankConnection) -> None:
        self._rank, self._connection = rank, connection
        self._active = threading.Event()
        threading.Thread(target=self._report, name="torchfoo", daemon=True).start()

    def resume(self) -> None:
        self._active.set()

    def pause(self) -> None:
        self._active.clear()

    def _report(self) -> None:
        watch, sent = waits.Watch(self._rank), Progress(self._rank)
        while self._active.wait():
            time.sleep(waits.TICK)
            with suppress(Exception):  # the main thread may be changing the groups
                if self._active.is_set() and (progress := watch.sample()) != sent:
                    self._connection.send(sent := progress)
