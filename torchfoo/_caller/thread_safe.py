"""This module shares one world between the caller's threads and finalizers."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

from torchfoo._caller.interface import StepResult, Success, World
from torchfoo._payload.call import Call
from torchfoo._protocol.messages import Action, CallMode


class ThreadSafeWorld(World):
    """This wraps a world so that any thread can use it.

    - Calls take turns. A generator takes one for each step, so other calls may come between.
    - `drop` and `close_soon` never wait, since a finalizer may call them in the middle of a turn.
      Whoever has the turn does that work before giving it up.
    """

    def __init__(self, world: World) -> None:
        self.inner = world
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._deferred: deque[Callable[[], None]] = deque()
        self._closed = False
        # A list, so that every process of a launcher closes these generators in the same order.
        self._paused: list[CallMode] = []
        self.kept: set[int] = set()  # the numbers of the objects that the ranks hold
        world.set_fetch_guard(self._turn_unless_held)

    def _turn_unless_held(self) -> AbstractContextManager[None]:
        """Return a context manager that takes the turn, unless this thread has it.

        Packing a call uses its tensors too, so a fetch may begin during a turn.
        """
        return nullcontext() if self._holder == threading.get_ident() else self.turn()

    @property
    def ended(self) -> str | None:  # type: ignore[override]
        """Return why the world can take no more calls, or `None` if it can."""
        return self.inner.ended or ("they were closed" if self._closed else None)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the world's lock for a block, and then run any deferred work."""
        if self.inner.is_inherited:  # another thread may have had the lock at the fork
            self.check_open()
        if self._holder == threading.get_ident():
            raise RuntimeError(
                "these ranks can't take a call from inside one that they are running"
            )
        try:
            with self._lock:
                self._holder = threading.get_ident()
                try:
                    yield
                finally:
                    self._holder = None
        finally:
            self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred and not self.inner.is_inherited and self._lock.acquire(blocking=False):
            try:
                self._holder = threading.get_ident()
                if self._deferred:
                    self._deferred.popleft()()
            finally:
                self._holder = None
                self._lock.release()

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Wait for the turn, and run a call on every rank."""
        with self.turn():
            self.check_open()
            if mode.streams:
                self._paused.append(mode)
            return self._noted(mode, self.inner.run_call(call, mode))

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Wait for the turn and resume a call, or defer a close that comes during this turn."""
        is_in_turn = self._holder == threading.get_ident()
        if action is Action.CLOSE and is_in_turn:  # the garbage collector closes it
            self._deferred.append(lambda: self._close_generator(mode))
            return Success([None], [])
        with self.turn():
            self.check_open()
            if action is Action.CLOSE:
                self._forget(mode)
            return self._noted(mode, self.inner.resume(mode, action, value))

    def _noted(self, mode: CallMode, result: StepResult) -> StepResult:
        if isinstance(result, Success):
            self._forget(mode)
        return result

    def _forget(self, mode: CallMode) -> None:
        self._paused = [each for each in self._paused if each != mode]

    def _close_generator(self, mode: CallMode) -> None:
        self._forget(mode)
        if not self.inner.ended:
            self.inner.resume(mode, Action.CLOSE, None)

    def drop(self, number: int) -> None:
        """Free the objects that a call has kept, now or when the current turn ends."""
        self.kept.discard(number)
        self._deferred.append(lambda: self.inner.drop(number))
        self._run_deferred()

    def has_ended(self) -> bool:
        """Return whether the ranks have ended, without waiting for the turn.

        While another thread has the turn, that thread notices a death.
        """
        if self.ended or not self._lock.acquire(blocking=False):
            return bool(self.ended)
        try:
            self._holder = threading.get_ident()
            return self.inner.has_ended()
        finally:
            self._holder = None
            self._lock.release()
            self._run_deferred()

    def close(self) -> None:
        """Wait for the turn, and close the paused generators and the world."""
        if not self.inner.is_inherited:
            with self.turn():
                self._close()

    def close_soon(self) -> None:
        """Close the world now, or when the current turn ends."""
        self._deferred.append(self._close)
        self._run_deferred()

    def _close(self) -> None:
        self._closed = True
        with closing(self.inner):
            for mode in list(self._paused):
                self._close_generator(mode)
        while self.kept:
            self.inner.drop(self.kept.pop())
