"""This module defines a call, and tracks which calls this process is running."""

import inspect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from torchfoo._protocol.messages import CallMode
from torchfoo._train import training_state

_running: list[object] = []  # one entry for each call, the outermost first


class Call(NamedTuple):
    """A call is a function with its arguments."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class MapCall(Call):
    """A map call passes each item of a map to its function, ahead of these arguments."""


def new_number() -> int:
    """Return a random number that identifies a call."""
    return uuid.uuid4().int


def new_mode(**how: bool) -> CallMode:
    """Return a `CallMode` with a new number, by which the ranks can find the call again."""
    return CallMode(new_number(), **how)


def is_running() -> bool:
    """Return whether this process is inside the function of some call."""
    return bool(_running)


def enter(call: object) -> None:
    """Record that this process has entered a call."""
    _running.append(call)


def leave(call: object) -> None:
    """Record that this process has left a call."""
    _running.remove(call)


@contextmanager
def outside_calls() -> Iterator[None]:
    """Hide the running calls, so that a script that is run as a call can make its own calls."""
    running = list(_running)
    _running.clear()
    try:
        with training_state.current().outside_calls():
            yield
    finally:
        _running[:0] = running


def is_generator_function(func: object) -> bool:
    """Return whether `func`, or its class's `__call__`, is a generator function."""
    if type(func) is FunctionType:
        return bool(func.__code__.co_flags & inspect.CO_GENERATOR)
    return inspect.isgeneratorfunction(func) or inspect.isgeneratorfunction(type(func).__call__)
