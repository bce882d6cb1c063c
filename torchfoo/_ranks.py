"""`Ranks`: ranks that stay alive between calls."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, ParamSpec, TypeVar

from torchfoo._api import at_the_end, checked_options, undecorated
from torchfoo._dispatch import choose_world
from torchfoo._options import Options
from torchfoo._protocol.messages import CallMode
from torchfoo._world.interface import Failure, Step, Success, World, stream
from torchfoo._world.invocation import Call, Kept, is_generator_function, new_number

P = ParamSpec("P")
R = TypeVar("R")


class Ranks:
    """Ranks that are started once, and then serve many calls.

    `world_size` and `options` are those that `help(parallelize)` explains, less `max_restarts`.
    They end with `close`, with a `with` block, when this is collected, or with the caller.
    """

    __module__ = "torchfoo"

    def __init__(self, world_size: int | str | None = None, **options: Any) -> None:
        checked = checked_options(Options(), {"world_size": world_size, **options})
        if checked.max_restarts:
            raise ValueError("Ranks takes no max_restarts, since a restart would lose what is kept")
        self._in_place = checked.in_place
        self._world = ThreadSafeWorld(choose_world(checked, reusable=True))
        at_the_end(self, self._world.close_soon)
        try:
            self._call(Call(_start, (), {}), CallMode(logged=False))
        except BaseException:
            self.close()
            raise

    def run(self, func: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `func(*args, **kwargs)` on every rank, and return rank 0's value.

        Among the arguments, a `Kept` becomes each rank's own object.
        """
        __tracebackhide__ = True  # for pytest
        call = self._checked_call(func, args, kwargs)
        if is_generator_function(call.func):
            return self._stream(call)
        return self._call(call, CallMode(in_place=self._in_place))

    def keep(self, func: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Kept:
        """Call `func(*args, **kwargs)` on every rank, and have each hold on to its own value."""
        __tracebackhide__ = True
        call, number = self._checked_call(func, args, kwargs), new_number()
        kept = Kept(number, self._fetch)
        self._world.kept.add(number)
        finalizer = at_the_end(kept, self._world.drop, number)
        try:
            self._call(call, CallMode(number, keep=True, in_place=self._in_place))
        except BaseException:
            finalizer()  # some ranks may have made their object
            raise
        return kept

    def close(self) -> None:
        """End the ranks, and free all that they keep."""
        self._world.close()

    @property
    def closed(self) -> bool:
        """Whether the ranks have ended. Using them is then an error that says why."""
        return self._world.ended is not None

    def __enter__(self) -> "Ranks":
        self._world.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Ranks stays in the caller; give its calls the Kept objects alone")

    def _checked_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._world.check_open()
        for value in (*args, *kwargs.values()):
            if isinstance(value, Kept) and value._number not in self._world.kept:
                raise ValueError("this Kept belongs to other ranks; pass its .get()")
        return undecorated(Call(func, args, kwargs))[0]

    def _call(self, call: Call, mode: CallMode) -> Any:
        __tracebackhide__ = True
        step = self._world.submit(call, mode)
        if isinstance(step, Failure):
            raise step.error
        assert isinstance(step, Success)
        return step.values[0]

    def _stream(self, call: Call) -> Any:
        """A method, so that a running generator keeps its ranks alive."""
        __tracebackhide__ = True
        mode = CallMode(new_number(), streams=True, in_place=self._in_place)
        return (yield from stream(self._world, call, mode))

    def _fetch(self, kept: Kept) -> Any:
        return self._call(Call(_same, (kept,), {}), CallMode(logged=False))


def _start() -> None:
    """The first call, which makes the group."""


def _same(value: Any) -> Any:
    return value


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
