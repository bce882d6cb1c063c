"""The seam between the public functions and whoever runs the ranks: start, submit, close."""

import socket
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any, NamedTuple

from torchfoo._cluster import devices, environment, gpu_claims
from torchfoo._group import invocation, silence
from torchfoo._packing.calls import Call
from torchfoo._protocol.messages import CallMode

REMADE = (
    "The process group was left in the middle of a collective, and has been made afresh. Wrappers "
    "of the old one, such as DDP's, must be made again."
)


class Success(NamedTuple):
    values: list[Any]  # every rank's, or rank 0's alone
    hostnames: list[str]


class Paused(NamedTuple):
    value: Any  # what rank 0 has yielded


class Failure(NamedTuple):
    """Returned and not raised, so that the user's traceback has just one frame of ours."""

    error: BaseException


Step = Success | Paused | Failure


class World:
    """A set of ranks. They start with the first `submit`, and end with `close` or a `with` block.

    Its kinds are `LocalWorld` below, `SupervisedWorld`, `LauncherWorld` and `NestedWorld`. One
    thread uses it at a time.
    """

    ended: str | None = None  # why it can take no more calls

    def submit(self, call: Call, mode: CallMode) -> Step:
        """Run a call on every rank, to its end or its first `yield`."""
        raise NotImplementedError

    def resume(self, mode: CallMode, how: str, value: Any) -> Step:
        """Go on with a paused call, by "send", "throw" or "close"."""
        raise NotImplementedError

    def drop(self, number: int) -> None:
        """Free the objects that a call has kept."""
        invocation.forget(number)

    def close(self) -> None:
        """Leave nothing behind. This may be called twice."""

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(world: World, call: Call, mode: CallMode) -> Generator[Any, Any, Any]:
    """A call of a generator function, as a generator."""
    __tracebackhide__ = True  # for pytest
    step = world.submit(call, mode)
    try:
        while isinstance(step, Paused):
            try:
                how, value = "send", (yield step.value)
            except GeneratorExit:
                if world.ended:
                    raise
                how, value = "close", None
            except BaseException as error:
                how, value = "throw", error
            step = world.resume(mode, how, value)
    finally:
        if not isinstance(step, Success) and not world.ended:  # some ranks may be paused still
            world.resume(mode, "close", None)
    if isinstance(step, Failure):
        raise step.error
    return step.values[0]


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


class LocalWorld(World):
    """A world of one, in the caller's own process. Nothing is copied."""

    def __init__(self, env: dict[str, str], shown: bool = True, gpus: int = 0) -> None:
        self._env, self._shown = env, shown
        self._other_gpu: int | None = None  # if other calls use the one that is selected
        if gpus > 1:
            own = devices.selected_index()
            (gpu,) = gpu_claims.take(self, socket.gethostname(), [own, *range(gpus)], 1, here=True)
            self._other_gpu = None if gpu == own else gpu

    def close(self) -> None:
        gpu_claims.release(self)

    def submit(self, call: Call, mode: CallMode) -> Step:
        return self._step(invocation.Invocation(call, mode._replace(in_place=False)), "send", None)

    def resume(self, mode: CallMode, how: str, value: Any) -> Step:
        return self._step(invocation.take_paused(mode), how, value)

    def _step(self, running: invocation.Invocation, how: str, value: Any) -> Step:
        output = nullcontext() if self._shown else silence.hidden()
        gpu = nullcontext() if self._other_gpu is None else devices.selecting(self._other_gpu)
        with environment.patched(self._env), output, gpu:
            yielded, value = running.step(how, value)
        return Paused(value) if yielded else Success([value], [socket.gethostname()])
