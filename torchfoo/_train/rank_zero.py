"""Run code on rank 0 alone, or on rank 0 ahead of the others."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from torchfoo._train import training_state
from torchfoo._train.collectives.basic import barrier
from torchfoo._train.current_rank import get_rank

P = ParamSpec("P")
R = TypeVar("R")


def rank_zero_only(func: Callable[P, R]) -> Callable[P, R | None]:
    """Wrap a function so that it runs on rank 0, and returns `None` on the other ranks.

    The other ranks don't wait, so the function must not call a collective. Its backward passes
    aren't averaged. The rank is read at each call, so you can decorate at import.

    Args:
        func: The function to wrap.

    Returns:
        A function with the same name and signature.

    Raises:
        TypeError: If `func` isn't callable.

    Example:
        >>> log = tfoo.rank_zero_only(print)
        >>> log("this shows once, on any number of ranks")
        this shows once, on any number of ranks
    """
    if not callable(func):
        raise TypeError(f"rank_zero_only takes a function, not {func!r}")

    @functools.wraps(func)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> R | None:
        if get_rank() != 0:
            return None
        with training_state.current().rank_local():
            return func(*args, **kwargs)

    return on_rank_zero


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run a `with` block on rank 0 first, and then on the other ranks, as for a download.

    This is a collective. The block must not call one itself, and its backward passes aren't
    averaged.
    """
    if get_rank() != 0:
        barrier()
    with training_state.current().rank_local():
        yield
    if get_rank() == 0:
        barrier()
