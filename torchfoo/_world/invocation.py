"""Calling the user's function, in whichever process is the rank. No other file does.

So a traceback or a debugger that reaches this file has left the user's code.
"""

import inspect
import uuid
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

import torch

from torchfoo._checkpoint import background
from torchfoo._helpers import mistakes, pieces, precision, seeds, transfer
from torchfoo._helpers.optimizers import follow_parameters
from torchfoo._protocol.messages import CallMode

# What this process holds as a rank, by the number of the call that made it.
_kept: dict[int, Any] = {}
_paused: dict[int, "Invocation"] = {}
_running: list["Invocation"] = []

R = TypeVar("R", covariant=True)
_PLAIN = CallMode()
_NOTES = {
    "initialize the default process group twice": (
        'torchfoo has made the group already. Delete this call, or pass backend="none".'
    ),
    "Expected more than 1 value per channel": (
        "A short last batch of make_loader's can leave a rank one item, the more likely the larger "
        "the world size is. Pass drop_last=True."
    ),
    "process group has not been initialized": (
        'In a world of one, and with backend="none", torchfoo makes no group. Pass force=True to '
        "get one, or use torchfoo's helpers, which need none."
    ),
    "environment variable RANK expected": (
        "In a world of one, torchfoo makes no group. Pass force=True to get one, or use make_fsdp "
        "and torchfoo's other helpers, which need none."
    ),
}


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def new_number() -> int:
    return uuid.uuid4().int


def new_mode(**how: bool) -> CallMode:
    """For a call that the ranks must find again."""
    return CallMode(new_number(), **how)


def is_running() -> bool:
    """Whether this process is inside the function of some call."""
    return bool(_running)


@contextmanager
def outside_calls() -> Iterator[None]:
    """For a script that is run as a call, and makes calls of its own."""
    running, _running[:] = list(_running), []
    try:
        yield
    finally:
        _running[:0] = running


def is_generator_function(func: object) -> bool:
    return inspect.isgeneratorfunction(func) or inspect.isgeneratorfunction(type(func).__call__)


class Invocation:
    """One call. `step` runs it to its end, or to its next `yield`."""

    def __init__(self, call: Call, mode: CallMode) -> None:
        self.mode, self.call = mode, call
        self._generator: Generator[Any, Any, Any] | None = None
        self._casts = precision.CallsCasts()

    def step(self, how: str = "send", value: Any = None) -> tuple[bool, Any]:
        """Whether it has yielded, and its value. `how` is "send", "throw" or "close"."""
        if not _running:
            transfer.forget_gathered()  # by a step that failed
        _running.append(self)
        try:
            with self._casts:
                yielded, result = self._advance(how, value)
            if not yielded:
                background.finish()
        except BaseException as error:
            if isinstance(error, ValueError | RuntimeError):
                _explain(error)
            self._casts.remove()
            background.finish_after(error)
            raise
        finally:
            _running.remove(self)
        if yielded:
            _paused[self.mode.number] = self
            return True, result
        if self.mode.keep:
            _kept[self.mode.number] = result
            return False, None
        self._casts.remove()
        return False, result

    def _advance(self, how: str, value: Any) -> tuple[bool, Any]:
        if self._generator is None:
            result = self._call()
            if self.mode.keep or not self.mode.streams:
                return False, result
            self._generator = result
        if how == "close":
            self._generator.close()
            return False, None
        try:
            return True, getattr(self._generator, how)(value)
        except StopIteration as stop:
            return False, stop.value

    def _call(self) -> Any:
        if len(_running) == 1:  # not for a nested call, which only one rank may make
            mistakes.start_call()
        func, args, kwargs = self.call
        args = tuple(map(_own_object, args))
        kwargs = {name: _own_object(value) for name, value in kwargs.items()}
        for argument in (*args, *kwargs.values()):
            if issubclass(type(argument), torch.optim.Optimizer):
                follow_parameters(argument)
        if self.mode.maps:
            return _until_closed()
        return func(*args, **kwargs)

    def apply(self, item: Any, index: int, seed: int | None) -> Any:
        """For a map: call the function with `item` in place of its first argument.

        `seed` is rank 0's `draw_seed_for_map()`.
        """
        func, args, kwargs = self.call
        with nullcontext() if seed is None else seeds.seeded(seeds.mixed(seed, index)):
            return Invocation(Call(func, (item, *args[1:]), kwargs), _PLAIN).step()[1]


def take_paused(mode: CallMode) -> Invocation:
    """A rank whose generator has already failed gets one that does nothing."""
    return _paused.pop(mode.number, None) or Invocation(Call(_nothing, (), {}), mode)


def is_paused(mode: CallMode) -> bool:
    return mode.number in _paused


def _nothing() -> Iterator[None]:
    yield from ()


def draw_seed_for_map() -> int | None:
    """Seeded ranks have equal generators, and would give a map's items the same numbers."""
    return seeds.draw() if seeds.is_chosen(pieces.programs_torch_seed()) else None


def _until_closed() -> Any:
    yield draw_seed_for_map()
    while True:
        yield


def close_paused() -> None:
    while _paused:
        _paused.popitem()[1].step("close")


def forget(number: int | None = None) -> None:
    """Free one kept object, or all."""
    for key in list(_kept) if number is None else [number]:
        _kept.pop(key, None)


def _explain(error: Exception) -> None:
    for words, note in _NOTES.items():
        text = error.args[0] if error.args else None
        if isinstance(text, str) and words in text and note not in text:
            error.args = (f"{text}\n{note}", *error.args[1:])


class Kept(Generic[R]):
    """Stands for an object that each rank holds. Dropping it frees them.

    Pass it as an argument of `Ranks.run`, `keep` or `map`, and each rank gets its own object.
    """

    __module__ = "torchfoo"

    def __init__(
        self, number: int, label: str = "", fetch: Callable[["Kept[R]"], R] | None = None
    ) -> None:
        self._number, self._label, self._fetch = number, label, fetch
        _handles[number] = self

    def get(self) -> R:
        """In a rank, its own object. In the caller, a copy of rank 0's."""
        if self._fetch and not (_running and self._number in _kept):
            return self._fetch(self)
        return _own_object(self)

    def __repr__(self) -> str:
        return f"<Kept: {self._label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _handle, (self._number, self._label)

    if not TYPE_CHECKING:  # a type checker should go on refusing these

        def __call__(self, *_: Any, **__: Any) -> NoReturn:
            raise TypeError(_ONLY_A_HANDLE)

        __getitem__ = __iter__ = __call__

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Kept has no {name!r}: {_ONLY_A_HANDLE}")


_ONLY_A_HANDLE = (
    "a Kept only stands for the ranks' objects. Pass it as an argument, as in "
    "ranks.run(func, kept), or take the object with its .get()"
)
_handles: "weakref.WeakValueDictionary[int, Kept[Any]]" = weakref.WeakValueDictionary()


def _handle(number: int, label: str) -> Kept[Any]:
    return _handles.get(number) or Kept(number, label)


def _own_object(argument: Any) -> Any:
    if type(argument) is not Kept:
        return argument
    if argument._number not in _kept:
        raise RuntimeError("this Kept was dropped, or belongs to other ranks; pass its .get()")
    return _kept[argument._number]
