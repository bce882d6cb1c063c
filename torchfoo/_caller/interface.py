"""This module defines `World`, the interface between the public functions and the ranks."""

import os
import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torchfoo._errors import release_our_frames
from torchfoo._payload import kept
from torchfoo._payload.call import Call
from torchfoo._protocol.messages import Action, CallMode

GROUP_RECREATED = (
    "The process group was left in the middle of a collective, and has been recreated. Wrappers "
    "of the old one, such as DDP's, must be made again."
)
WEIGHTS_MAY_BE_AHEAD = (
    "The GPUs went on with the work that was queued behind an aborted collective, perhaps an "
    "optimizer's step. So the weights may not be those of the last whole step."
)
NOT_UPDATED = "The caller's objects lack what the call has changed, since rank 0 couldn't send it."
NOT_GATHERED = (
    "A sharded model can't come back from a call that has failed, so the caller's is as it was."
)


class Success(NamedTuple):
    """This is the result of a step in which the call has returned."""

    values: list[Any]  # by rank. Without `gather`, only rank 0's counts.
    hostnames: list[str]


class Paused(NamedTuple):
    """This is the result of a step after which the call can be resumed, as after a `yield`."""

    values: list[Any]  # what the ranks have yielded, indexed as in `Success`
    hostnames: list[str]


class Failure:
    """This is the result of a step that has failed.

    It is returned and not raised, so that the user's traceback has just one frame of ours.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def take(self) -> BaseException:
        """Remove and return the error, for raising.

        Keeping it would make a reference cycle through its traceback and a frame, which would keep
        the call's arguments alive.
        """
        release_our_frames(self.error)
        return vars(self).pop("error")


StepResult = Success | Paused | Failure


def values_of(result: StepResult) -> list[Any]:
    """Return a step's values by rank, or raise its error."""
    __tracebackhide__ = True  # for pytest
    if isinstance(result, Failure):
        raise result.take()
    return result.values


class World:
    """A world is a set of ranks that run calls.

    The ranks start with the first `run_call`, and end with `close` or a `with` block.
    `_dispatch.choose_world` picks the subclass. One thread uses a world at a time.
    """

    ended: str | None = None  # why it can take no more calls
    is_inherited = False  # this process is a fork of the one that owns the ranks

    # Guards fetches of a paused generator's state, which any use of a tensor may trigger.
    _fetch_guard: Callable[[], AbstractContextManager[object]] = staticmethod(nullcontext)

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Run a call on every rank, to its end or its first `yield`."""
        raise NotImplementedError

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Resume a paused call with `action`."""
        raise NotImplementedError

    def set_fetch_guard(self, turn: Callable[[], AbstractContextManager[object]]) -> None:
        """Set the context manager that guards each fetch of a paused generator's state."""
        self._fetch_guard = turn

    def disown(self) -> None:
        """Mark this world as unusable, in a forked child of the process that owns it."""
        self.is_inherited = True
        self.ended = "this process is a fork, and only its parent can use them"

    def drop(self, number: int) -> None:
        """Free the objects that a call has kept."""
        kept.forget(number)

    def check_open(self) -> None:
        """Raise if the ranks have ended."""
        if self.ended:
            raise RuntimeError(f"these ranks have ended: {self.ended}")

    def has_ended(self) -> bool:
        """Return whether the ranks have ended or one has died.

        This is for use between calls, and doesn't wait.
        """
        return self.ended is not None

    def close(self) -> None:
        """End the ranks and release all resources. This may be called twice."""

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


worlds_with_processes = weakref.WeakSet[World]()  # the worlds that a fork can't use


def _disown_in_fork() -> None:
    for world in worlds_with_processes:
        world.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_fork)


def stream(world: World, call: Call, mode: CallMode) -> Generator[Any, Any, Any]:
    """Run a generator function on the ranks, and act as its generator in the caller."""
    __tracebackhide__ = True  # for pytest
    result = world.run_call(call, mode)
    try:
        while isinstance(result, Paused):
            try:
                action = Action.SEND
                value = yield result.values[0]
            except GeneratorExit:
                if world.ended:
                    raise
                action = Action.CLOSE
                value = None
            except BaseException as error:
                action = Action.THROW
                value = error
            world.check_open()
            result = world.resume(mode, action, value)
    finally:
        if not isinstance(result, Success) and not world.ended:  # some ranks may be paused still
            world.resume(mode, Action.CLOSE, None)
    if isinstance(result, Failure):
        raise result.take()
    return result.values[0]
