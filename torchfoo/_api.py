"""This module defines the entry points `parallelize` and `launch`, and `Results`."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from torchfoo._caller.interface import Failure, Success, World, stream
from torchfoo._dispatch import choose_world
from torchfoo._options import LaunchOptions, Options, ParallelizeOptions, with_all_options
from torchfoo._payload.call import Call, is_generator_function, new_mode
from torchfoo._payload.kept import Kept
from torchfoo._protocol.messages import CallMode
from torchfoo._system import identity

if TYPE_CHECKING:
    from typing_extensions import Unpack  # Python 3.10 lacks it

P = ParamSpec("P")
R = TypeVar("R")
_DEFAULTS = Options()


class Results(Sequence[R], Generic[R]):
    """This read-only sequence holds the value that each rank returned to `launch`, by rank."""

    __module__ = "torchfoo"

    def __init__(self, values: Iterable[R], hostnames: Iterable[str]) -> None:
        self._values = tuple(values)
        self._hostnames = tuple(hostnames)

    @property
    def hostnames(self) -> list[str]:
        """Return the host name of each rank, by rank."""
        return list(self._hostnames)

    def rank(self, i: int) -> R:
        """Return the value that rank `i` returned.

        Args:
            i: The rank, from 0 to the world size less one.

        Raises:
            IndexError: If there is no such rank.
        """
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
    **options: "Unpack[ParallelizeOptions]",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def parallelize(
    world_size: Any = None,
    master_addr: str | None = None,
    master_port: int | str | None = None,
    backend: str = "auto",
    force: bool = False,
    **options: Any,
) -> Any:
    """Decorate a function so that it runs on every rank of a process group, by default one per GPU.

    Use it with or without parentheses. Calling the decorated function returns rank 0's value, and
    raises what a rank raised, with a `WorkerError` as the cause. If the ranks can't start, it
    raises `LaunchError`. A generator function still gives a generator.

    Args:
        world_size: The number of ranks. If there are too few GPUs, all run on the CPU.
        master_addr: The address of the rendezvous. The default is `MASTER_ADDR`, or the first host.
        master_port: The port of the rendezvous. The default is `MASTER_PORT`, or a free port.
        backend: `"auto"` is nccl on GPUs and else gloo. `"none"` leaves the group to the function.
        force: Give even a lone rank a process and a group. Otherwise it runs in the caller.
        devices: One GPU for each rank, like `[2, 3]`, or `"cpu"`.
        in_place: Make rank 0's changes in the caller's objects. With `False`, ranks have copies.
        timeout: Seconds for which a rank may keep others waiting. The default is torch's.
        grace_period: Seconds that a rank has to stop when asked, before it is killed.
        max_restarts: How often to start all ranks from scratch after a failure.
        show_ranks: The ranks whose output and log records reach the caller. The default is all.
        log_dir: Where each call gets a folder, with a complete log file for each rank.
        env: More environment variables for the ranks.
        start_method: `"spawn"`, or `"forkserver"` to keep a warm process for quick repeated calls.
        preload: Modules for that warm process to import once.
        launcher: Who starts the ranks: `"auto"`, `"local"`, `"ssh"`, `"slurm"` or `"torchrun"`.
        hostnames: The hosts to run on. The default is this one, or the nodes of the Slurm job.
        workers_per_host: The ranks on each host: one number, one for each host, or `"gpu"`.
        ssh_command: The command that reaches another host, with its options.
        python: The interpreter to run on each host. The default has the path of the caller's.
        rank_env: An unknown launcher's variables, like `{"RANK": "ME", "WORLD_SIZE": "US"}`.
        **options: The options from `devices` on, which are keyword-only.

    Returns:
        A decorator, or without parentheses the decorated function. That function keeps its name,
        docstring and signature.

    Raises:
        TypeError: If an option is unknown or has the wrong type, or the function is async.
        ValueError: If an option's value is invalid, or two options conflict.

    Example:
        >>> @tfoo.parallelize(world_size=2)
        ... def total(x):
        ...     return tfoo.all_reduce(x + tfoo.get_rank(), "sum")
        >>> total(10)
        21
    """
    options.update(master_addr=master_addr, master_port=master_port, backend=backend, force=force)
    if callable(world_size):  # it is used without parentheses
        return _decorated(world_size, checked_options(_DEFAULTS, options))
    checked = checked_options(_DEFAULTS, {"world_size": world_size, **options})
    return functools.partial(_decorated, options=checked)


vars(parallelize)["__signature__"] = with_all_options(inspect.signature(parallelize))


def _decorated(func: Callable[..., Any], options: Options) -> Callable[..., Any]:
    _check_function(func)

    def parallel(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # for pytest
        with choose_world(options) as world:
            result = world.run_call(Call(func, args, kwargs), CallMode(in_place=options.in_place))
        if isinstance(result, Failure):  # `values_of` would add a frame to the user's traceback
            raise result.take()
        return result.values[0]

    def parallel_generator(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        mode = new_mode(streams=True, in_place=options.in_place)
        with closing(choose_world(options)) as world:  # a `with world` would hold the signals
            values = stream(world, Call(func, args, kwargs), mode)
            at_exit = finalize_unless_forked(world, _close_if_paused, values, world)
            try:
                return (yield from values)
            finally:
                at_exit.detach()

    wrapper = parallel_generator if is_generator_function(func) else parallel
    functools.update_wrapper(wrapper, func)
    # The tuple names its wrapper, since `functools.wraps` copies it on to outer decorators.
    vars(wrapper)["_torchfoo"] = wrapper, func, options
    return wrapper


def launch(
    func: Callable[..., R],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: "Unpack[LaunchOptions]",
) -> Results[R]:
    """Run `func(*args, **kwargs)` on every rank of a new group, and return every rank's value.

    If a rank raises an exception, so does this, with a `WorkerError` as the cause.

    Args:
        func: The function to run. If `parallelize` has decorated it, its options are the defaults.
        args: Its positional arguments, as a tuple or a list.
        kwargs: Its keyword arguments.
        **options: The options that `help(parallelize)` explains, except `force`.

    Returns:
        A `Results`, which is a sequence of the ranks' values.

    Raises:
        TypeError: If `func` is a generator or async function, or an option is unknown.
        ValueError: If an option's value is invalid.
        LaunchError: If the ranks can't be started.
        WorkerError: If a rank dies, or keeps the others waiting.

    Example:
        >>> list(tfoo.launch(tfoo.get_rank, world_size=2))
        [0, 1]
    """
    __tracebackhide__ = True
    call, base = undecorated(checked_call(func, args, kwargs))
    if is_generator_function(call.func):
        raise TypeError(
            f"{getattr(func, '__name__', func)} is a generator function, which launch can't run; "
            "decorate it with parallelize"
        )
    if "force" in options:
        raise TypeError("launch takes no force, since it always makes a group")
    result = run_on_all(checked_options(base, {**options, "force": True}), call)
    if isinstance(result, Failure):
        raise result.take()  # here, so that the traceback has only one frame of torchfoo's
    return Results(*result)


def run_on_all(options: Options, call: Call) -> Success | Failure:
    """Run a call that has been checked, and return every rank's value or the error."""
    __tracebackhide__ = True
    with choose_world(options) as world:
        result = world.run_call(call, CallMode(gather=True, in_place=options.in_place))
    assert isinstance(result, Success | Failure)
    return result


def checked_call(func: Any, args: object, kwargs: object) -> Call:
    """Check the types of `args` and `kwargs`, and return the `Call`."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, like (value,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return Call(func, tuple(args), dict(kwargs or {}))


def undecorated(call: Call) -> tuple[Call, Options]:
    """Return the call without the function's own `parallelize`, and that decorator's options."""
    func, args, kwargs = call
    _check_function(func)
    owner, inner, options = getattr(func, "_torchfoo", (None, func, _DEFAULTS))
    if func is owner:
        return Call(inner, args, kwargs), options
    if inspect.ismethod(func) and func.__func__ is owner:
        return Call(inner, (func.__self__, *args), kwargs), options
    return call, _DEFAULTS


def finalize_unless_forked(
    owner: object, action: Callable[..., object], *args: Any
) -> "weakref.finalize[Any, Any]":
    """Call `action` when `owner` is collected or the caller exits, but never in a fork."""
    pid = os.getpid()

    def act_unless_forked() -> None:
        if os.getpid() == pid:
            action(*args)

    return weakref.finalize(owner, act_unless_forked)


def _close_if_paused(values: Any, world: World) -> None:
    """Close a paused generator and its ranks at exit.

    By the time that Python collects the generator, too much of the interpreter is shut down.
    """
    if not values.gi_running:
        with closing(world):
            values.close()


def checked_options(base: Options, given: Mapping[str, Any]) -> Options:
    """Return `base` updated with the `given` options, and register their `rank_env`, if any."""
    options = base.updated(given)
    if options.rank_env:
        identity.register(options.rank_env)
    return options


def _check_function(func: object) -> None:
    is_async = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    if inspect.isfunction(func) and not (func.__code__.co_flags & is_async or vars(func)):
        return
    if isinstance(func, Kept):
        raise TypeError(
            "func is a Kept, which only stands for the ranks' objects. Pass it as an argument, as "
            "in ranks.run(lambda model, x: model(x), kept, x), or take the object with its .get()"
        )
    if not callable(func):
        raise TypeError(f"func must be a function, not {func!r}")
    for candidate in (func, type(func).__call__):
        if inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(
                f"{getattr(func, '__name__', func)} is an async function, which ranks can't run; "
                "wrap it in a plain function that returns its result"
            )
