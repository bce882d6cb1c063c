"""`parallelize`, `launch` and `Results`."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torchfoo import _checks
from torchfoo._cluster import identity
from torchfoo._dispatch import choose_world
from torchfoo._group.world import Failure
from torchfoo._options import Options
from torchfoo._packing.calls import Call

P = ParamSpec("P")
R = TypeVar("R")


class Results(Sequence[R], Generic[R]):
    """Every rank's value, by rank."""

    __module__ = "torchfoo"

    def __init__(self, values: Iterable[R], hostnames: Iterable[str]) -> None:
        self._values, self._hostnames = tuple(values), tuple(hostnames)

    @property
    def hostnames(self) -> list[str]:
        """The host of each rank."""
        return list(self._hostnames)

    def rank(self, i: int) -> R:
        """The value that rank `i` returned."""
        if not 0 <= i < len(self):
            raise IndexError(f"there is no rank {i} in a world of {len(self)}")
        return self._values[i]

    @overload
    def __getitem__(self, index: int) -> R: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[R]: ...
    def __getitem__(self, index: int | slice) -> R | Sequence[R]:
        return self._values[index]

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Results({list(self._values)!r})"


@overload
def parallelize(func: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def parallelize(
    world_size: int | str | None = None,
    master_addr: str | None = None,
    master_port: int | str | None = None,
    backend: str = "auto",
    force: bool = False,
    **options: Any,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def parallelize(  # type: ignore[misc]
    world_size: Any = None,
    master_addr: str | None = None,
    master_port: int | str | None = None,
    backend: str = "auto",
    force: bool = False,
    *,
    timeout: float | timedelta | None = None,
    grace_period: float | timedelta = 10,
    max_restarts: int = 0,
    env: Mapping[str, Any] | None = None,
    show_ranks: int | Iterable[int] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    start_method: str | None = None,
    preload: str | Iterable[str] | None = None,
    launcher: str | None = None,
    hostnames: str | Iterable[str] | None = None,
    workers_per_host: int | Sequence[int] | None = None,
    ssh_command: str | Sequence[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    rank_env: Mapping[str, str] | None = None,
) -> Any:
    """Make a function run on every rank of a process group, by default one per GPU.

    A call returns rank 0's value, and raises what a rank raised. `docs/api.md` has the options.
    """
    given = dict(locals())
    bare = given.pop("world_size") if callable(world_size) else None
    options = _checked(Options(), given)

    def decorate(func: Callable[P, R]) -> Callable[P, R]:
        _check_function(func)

        @functools.wraps(func)
        def parallel(*args: P.args, **kwargs: P.kwargs) -> R:
            __tracebackhide__ = True  # for pytest
            with choose_world(options) as world:
                outcome = world.submit(Call(func, args, kwargs), gather=False)
            if isinstance(outcome, Failure):
                raise outcome.error
            return outcome.values[0]

        # It names its owner, since `functools.wraps` copies it on to outer decorators.
        vars(parallel)["_torchfoo"] = parallel, func, options
        return parallel

    return decorate if bare is None else decorate(bare)


def launch(
    func: Callable[..., R],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Results[R]:
    """Run `func(*args, **kwargs)` on every rank of a new group, and return every rank's value.

    It takes the options of `parallelize`. Given a decorated function, it starts from its options.
    """
    __tracebackhide__ = True
    _check_function(func)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, like (value,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    owner, inner, base = getattr(func, "_torchfoo", (None, func, Options()))
    if func is owner:
        func = inner
    elif inspect.ismethod(func) and func.__func__ is owner:
        args = (func.__self__, *args)
        func = inner
    else:
        base = Options()
    _checks.flag("force", options.get("force", True))
    checked = _checked(base, {**options, "force": True})
    with choose_world(checked) as world:
        outcome = world.submit(Call(func, tuple(args), dict(kwargs or {})), gather=True)
    if isinstance(outcome, Failure):
        raise outcome.error
    return Results(*outcome)


def _checked(base: Options, given: Mapping[str, Any]) -> Options:
    options = base.updated(given)
    if options.rank_env:
        identity.register(options.rank_env)
    return options


def _check_function(func: object) -> None:
    if not callable(func):
        raise TypeError(f"func must be a function, not {func!r}")
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_kind(candidate) for candidate in (func, type(func).__call__) for is_kind in kinds):
        raise TypeError(
            f"{getattr(func, '__name__', func)} is a generator or async function, which ranks "
            "can't run; wrap it in a plain function that returns its result"
        )
