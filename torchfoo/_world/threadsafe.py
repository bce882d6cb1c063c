"""A world that several threads, and finalizers, may use."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from torchfoo._protocol.messages import CallMode
from torchfoo._world.interface import Step, Success, World
from torchfoo._world.invocation import Call


class ThreadSafeWorld(World):
    """Lets any thread use a world.

    - Calls take turns. A generator takes one for each step, so other calls may come between.
    - `drop` and `close_soon` never wait, since a finalizer may call them in the middle of a turn.
      Whoever has the turn does that work before giving it up.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._chores: deque[Callable[[], None]] = deque()
        self._closed = False
        # A list, so that every process of a launcher closes these generators in the same order.
        self._paused: list[CallMode] = []
        self.kept: set[int] = set()  # the numbers of the objects that the ranks hold

    @property
    def ended(self) -> str | None:  # type: ignore[override]
        return self._world.ended or ("they were closed" if self._closed else None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            raise RuntimeError("these ranks are busy with the call that this is a part of")
        try:
            with self._lock:
                self._holder = threading.get_ident()
                try:
                    yield
                finally:
                    self._holder = None
        finally:
            self._do_chores()

    def _do_chores(self) -> None:
        while self._chores and self._lock.acquire(blocking=False):
            try:
                self._holder = threading.get_ident()
                if self._chores:
                    self._chores.popleft()()
            finally:
                self._holder = None
                self._lock.release()

    def check_open(self) -> None:
        if self.ended:
            raise RuntimeError(f"these ranks have ended: {self.ended}")

    def submit(self, call: Call, mode: CallMode) -> Step:
        with self._turn():
            self.check_open()
            if mode.streams:
                self._paused.append(mode)
            return self._noted(mode, self._world.submit(call, mode))

    def resume(self, mode: CallMode, how: str, value: Any) -> Step:
        if how == "close" and self._holder == threading.get_ident():  # the collector closes it
            self._chores.append(lambda: self._close_generator(mode))
            return Success([None], [])
        with self._turn():
            self.check_open()
            if how == "close":
                self._forget(mode)
            return self._noted(mode, self._world.resume(mode, how, value))

    def _noted(self, mode: CallMode, step: Step) -> Step:
        if isinstance(step, Success):
            self._forget(mode)
        return step

    def _forget(self, mode: CallMode) -> None:
        self._paused = [each for each in self._paused if each != mode]

    def _close_generator(self, mode: CallMode) -> None:
        self._forget(mode)
        if not self._world.ended:
            self._world.resume(mode, "close", None)

    def drop(self, number: int) -> None:
        self.kept.discard(number)
        self._chores.append(lambda: self._world.drop(number))
        self._do_chores()

    def close(self) -> None:
        with self._turn():
            self._close()

    def close_soon(self) -> None:
        self._chores.append(self._close)
        self._do_chores()

    def _close(self) -> None:
        self._closed = True
        with closing(self._world):
            for mode in list(self._paused):
                self._close_generator(mode)
        while self.kept:
            self._world.drop(self.kept.pop())
