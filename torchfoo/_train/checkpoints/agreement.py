"""This module raises one rank's failure on all, so that none waits in the next collective."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torchfoo._train.collectives import transfer

_PROGRESS_EVERY = 0.5  # seconds


class _Report(NamedTuple):
    kind: type[Exception]  # a built-in one that other ranks can raise
    name: str
    text: str


def _report(error: Exception) -> _Report:
    kinds = (kind for kind in (TypeError, ValueError, OSError) if isinstance(error, kind))
    return _Report(next(kinds, RuntimeError), type(error).__name__, str(error))


def _exchange(is_done: bool, own: _Report | None) -> list[tuple[bool, _Report | None]]:
    return transfer.gather_small((is_done, own), "saving or loading a checkpoint")


def _first_report(own: _Report | None) -> _Report | None:
    """Wait until every rank is done, and return the first one's failure, if any has failed."""
    while True:
        are_done, reports = zip(*_exchange(True, own), strict=True)
        if all(are_done):
            return next(filter(None, reports), None)


@contextmanager
def failing_together(prefix: str | None = None) -> Iterator[Callable[[], None]]:
    """Raise on every rank if the block fails on any. With `prefix`, raise a `RuntimeError`.

    This gives a function that slow work calls whenever it makes progress. That keeps the ranks that
    wait for it from timing out.
    """
    last_heard = time.monotonic()

    def on_progress() -> None:
        nonlocal last_heard
        if time.monotonic() - last_heard > _PROGRESS_EVERY:
            _exchange(False, None)
            last_heard = time.monotonic()

    try:
        yield on_progress
    except Exception as error:
        first = _first_report(_report(error))
        if first and prefix:
            raise RuntimeError(f"{prefix}: {first.name}: {first.text}") from error
        raise
    first = _first_report(None)
    if first and prefix:
        raise RuntimeError(f"{prefix}: {first.name}: {first.text}")
    if first:
        raise first.kind(first.text)
