"""A rank's line to its agent: it sends a message, and waits for the answer."""

import fcntl
import os
import queue
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from torchfoo._group.waits import TICK, Watch
from torchfoo._protocol.channel import Channel
from torchfoo._protocol.messages import Assignment, Compare, Outcome, Progress, Prompt, Reply


class RankConnection:
    """A side thread does the talking, so that no signal handler can break into a message.

    While it has nothing else to send, it reports the rank's progress.
    """

    def __init__(self, channel: Channel, assignment: Assignment) -> None:
        self.rank = assignment.rank
        self._channel = channel
        self._lock_file = assignment.dump.fd
        self._start(watch=True)

    def _start(self, watch: bool) -> None:
        self._pid = os.getpid()
        self._requests: queue.SimpleQueue[tuple[object, queue.SimpleQueue[Any]]] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._serve, args=(watch,), name="torchfoo", daemon=True).start()

    def ask(self, message: object) -> Any:
        if self._pid != os.getpid():  # a fork, such as a DataLoader worker that logs
            self._channel = self._channel.copy()
            self._start(watch=False)
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((message, answer))
        return answer.get()

    def _serve(self, watch: bool) -> None:
        progress, sent, due = Watch(self.rank), Progress(self.rank), time.monotonic() + TICK
        while True:
            with suppress(queue.Empty):
                message, answer = self._requests.get(timeout=max(due - time.monotonic(), 0))
                answer.put(self._exchange(message))
                watch = watch and not isinstance(message, Outcome)
            if time.monotonic() >= due:
                with suppress(Exception):  # the rank can't report without this thread
                    if watch and (sample := progress.sample()) != sent:
                        self._exchange(sent := sample)
                due = time.monotonic() + TICK

    def _exchange(self, message: object) -> Any:
        fcntl.lockf(self._lock_file, fcntl.LOCK_EX)  # forks share the socket
        try:
            self._channel.send(message)
            while True:
                # Most messages only get a receipt, and a killed fork may have left one unread.
                for answer in reversed(self._channel.receive()):
                    if isinstance(answer, Reply):
                        return answer.value
                    if not isinstance(message, Outcome | Prompt | Compare):
                        return None
        except EOFError:  # the agent is gone
            os.killpg(0, signal.SIGKILL)
        finally:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN)
