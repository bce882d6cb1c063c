"""A call: a function with its arguments. And which calls this process is in the middle of."""

import inspect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchfoo._protocol.messages import CallMode
from torchfoo._train import training_state

_running: list[object] = []  # one entry for each call, the outermost first


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class MapCall(Call):
    """Its function gets each item of a map, ahead of these arguments."""


def new_number() -> int:
    return uuid.uuid4().int


def new_mode(**how: bool) -> CallMode:
    """For a call that the ranks must find again."""
    return CallMode(new_number(), **how)


def is_running() -> bool:
    """Whether this process is inside the function of some call."""
    return bool(_running)


def enter(call: object) -> None:
    _running.append(call)


def leave(call: object) -> None:
    _running.remove(call)


@contextmanager
def outside_calls() -> Iterator[None]:
    """For a script that is run as a call, and makes calls of its own."""
    running = list(_running)
    _running.clear()
    try:
        with training_state.current().outside_calls():
            yield
    finally:
        _running[:0] = running


def is_generator_function(func: object) -> bool:
    return inspect.isgeneratorfunction(func) or inspect.isgeneratorfunction(type(func).__call__)
