"""Making one rank's failure every rank's, so that none is left waiting in the next collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torchfoo._train.collectives import transfer


class _Report(NamedTuple):
    kind: type[Exception]  # a built-in one that other ranks can raise
    name: str
    text: str


def _report(error: Exception) -> _Report:
    kinds = (kind for kind in (TypeError, ValueError, OSError) if isinstance(error, kind))
    return _Report(next(kinds, RuntimeError), type(error).__name__, str(error))


def _first_report(own: _Report | None) -> _Report | None:
    reports = transfer.gather_small(own, "saving or loading a checkpoint")
    return next(filter(None, reports), None)


@contextmanager
def together(prefix: str | None = None) -> Iterator[None]:
    """If the block fails on any rank, it fails on all: with `prefix`, as a `RuntimeError`."""
    try:
        yield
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
