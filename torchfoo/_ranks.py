"""This module defines `Ranks`, whose processes stay alive between calls."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from torchfoo import _checks
from torchfoo._api import checked_call, checked_options, finalize_unless_forked, undecorated
from torchfoo._caller.interface import stream, values_of
from torchfoo._caller.map import results_of
from torchfoo._caller.thread_safe import ThreadSafeWorld
from torchfoo._dispatch import choose_world
from torchfoo._options import Options, RanksOptions
from torchfoo._payload.call import Call, MapCall, is_generator_function, new_mode
from torchfoo._payload.kept import Kept
from torchfoo._protocol.messages import CallMode
from torchfoo._system.private import torch_apis

if TYPE_CHECKING:
    from typing_extensions import Unpack  # Python 3.10 lacks it

R = TypeVar("R")


class Ranks:
    """A `Ranks` starts its ranks once, and then runs many calls on them.

    The ranks end with `close`, with a `with` block, when this object is collected, or with the
    caller. Any later use raises `RuntimeError`.

    Args:
        world_size: The number of ranks. The default is one for each GPU.
        **options: The options that `help(parallelize)` explains, except `max_restarts`.

    Raises:
        ValueError: If an option's value is invalid, or `max_restarts` is given.
        LaunchError: If the ranks can't be started.

    Example:
        >>> with tfoo.Ranks(2) as ranks:
        ...     own = ranks.keep(tfoo.get_rank)
        ...     print(ranks.run(tfoo.all_gather, own))
        [0, 1]
    """

    __module__ = "torchfoo"

    def __init__(
        self, world_size: int | str | None = None, **options: "Unpack[RanksOptions]"
    ) -> None:
        checked = checked_options(Options(), {"world_size": world_size, **options})
        if checked.max_restarts:
            raise ValueError("Ranks takes no max_restarts, since a restart would lose what is kept")
        self._in_place = checked.in_place
        self._size = 0
        self._world = ThreadSafeWorld(choose_world(checked, reusable=True))
        finalize_unless_forked(self, self._world.close_soon)
        try:
            start = self._world.run_call(Call(_start, (), {}), CallMode(gather=True, logged=False))
            self._size = len(values_of(start))
        except BaseException:
            self.close()
            raise

    def run(self, func: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Call `func(*args, **kwargs)` on every rank, and return rank 0's value.

        Args:
            func: The function to run. A generator function gives a generator.
            *args: Its positional arguments. A `Kept` among them becomes each rank's own object.
            **kwargs: Its keyword arguments, which may be `Kept` too.

        Raises:
            RuntimeError: If the ranks have ended.
            ValueError: If a `Kept` belongs to other ranks.
        """
        __tracebackhide__ = True  # for pytest
        call = self._checked_call(Call(func, args, kwargs))
        if is_generator_function(call.func):
            mode = new_mode(streams=True, in_place=self._in_place)
            return self._keeping_alive(stream(self._world, call, mode))
        return values_of(self._world.run_call(call, CallMode(in_place=self._in_place)))[0]

    def keep(self, func: Callable[..., R], /, *args: Any, **kwargs: Any) -> Kept[R]:
        """Call `func(*args, **kwargs)` on every rank, and have each hold on to its own value.

        Args:
            func: The function to run.
            *args: Its positional arguments. A `Kept` among them becomes each rank's own object.
            **kwargs: Its keyword arguments, which may be `Kept` too.

        Returns:
            A `Kept`, which stands for the ranks' values as an argument of later calls.

        Raises:
            RuntimeError: If the ranks have ended.
            ValueError: If a `Kept` belongs to other ranks.
        """
        __tracebackhide__ = True
        call = self._checked_call(Call(func, args, kwargs))
        mode = new_mode(keep=True)
        name = getattr(func, "__name__", type(func).__name__)
        kept = Kept(mode.number, f"what {name} returned, on {self._ranks}", self._fetch)
        self._world.kept.add(mode.number)
        finalizer = finalize_unless_forked(kept, self._world.drop, mode.number)
        try:
            values_of(self._world.run_call(call, mode))
        except BaseException:
            finalizer()  # some ranks may have made their object
            raise
        return kept

    def map(
        self,
        func: Callable[..., Any],
        items: Iterable[Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        batch_size: int | None = None,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """Iterate over `func(item, *args, **kwargs)`, in the order of `items`.

        Each item runs once, on whichever rank is free, and sees that rank as a world of one. Its
        exception is raised at the item's position. Other calls may come between two results.

        Args:
            func: The function to apply to each item.
            items: Any iterable. This thread reads it, a bounded way ahead of the results.
            args: More positional arguments, sent once. A `Kept` becomes each rank's own object.
            kwargs: Keyword arguments, which are treated like `args`.
            batch_size: Give `func` lists of up to this many items. It returns an entry for each.
            return_exceptions: Give an item's exception as its value, and go on.

        Returns:
            A generator of one result for each item.

        Raises:
            TypeError: If `func` is a generator function.
            RuntimeError: If the ranks have ended.
        """
        call = self._checked_call(checked_call(func, args, kwargs))
        if is_generator_function(call.func):
            raise TypeError("map can't take a generator function; have func return a list")
        if len(call.args) > len(args):  # a decorated method, whose `self` must stay first
            call = Call(MethodType(call.func, call.args[0]), call.args[1:], call.kwargs)
        size = None if batch_size is None else _checks.integer("batch_size", batch_size, 1)
        torch_apis.require("Ranks.map")
        return_exceptions = _checks.flag("return_exceptions", return_exceptions)
        return results_of(self, self._world, MapCall(*call), iter(items), size, return_exceptions)

    def close(self) -> None:
        """End the ranks, and free all that they keep."""
        self._world.close()

    @property
    def closed(self) -> bool:
        """Return whether the ranks have ended, as when one has died.

        Any use then raises a `RuntimeError` that says why.
        """
        return self._world.has_ended()

    @property
    def _ranks(self) -> str:
        return "1 rank" if self._size == 1 else f"{self._size} ranks"

    def __repr__(self) -> str:
        return f"<Ranks: {self._ranks}{', closed' if self.closed else ''}>"

    def __enter__(self) -> "Ranks":
        self._world.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Ranks stays in the caller; give its calls the Kept objects alone")

    def _checked_call(self, call: Call) -> Call:
        self._world.check_open()
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, Kept) and value._number not in self._world.kept:
                raise ValueError("this Kept belongs to other ranks; pass its .get()")
        return undecorated(call)[0]

    def _keeping_alive(self, values: Generator[Any, Any, Any]) -> Any:
        """Yield from `values` while holding `self`, so that a running generator keeps its ranks."""
        __tracebackhide__ = True
        return (yield from values)

    def _fetch(self, kept: Kept[Any]) -> Any:
        return values_of(
            self._world.run_call(Call(_identity, (kept,), {}), CallMode(logged=False))
        )[0]


def _start() -> None:
    """Do nothing. Running this as the first call makes the group."""


def _identity(value: Any) -> Any:
    return value
