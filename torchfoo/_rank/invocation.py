"""This module calls the user's function, in whichever process is the rank. No other file does.

A traceback or a debugger that reaches this file has therefore left the user's code.
"""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from torchfoo._payload import call as running_calls
from torchfoo._payload import kept
from torchfoo._payload.call import Call
from torchfoo._protocol.messages import Action, CallMode
from torchfoo._train import seeds, training_state
from torchfoo._train.checkpoints import background
from torchfoo._train.collectives import transfer
from torchfoo._train.models import precision
from torchfoo._train.models.optimizers import follow_parameters

_paused: dict[int, "Invocation"] = {}  # by the call's number
_PLAIN = CallMode()
_NOTES = {
    "initialize the default process group twice": (
        'torchfoo has made the group already. Delete this call, or pass backend="none".'
    ),
    "Expected more than 1 value per channel": (
        "A short last batch of make_loader's can leave a rank one item, the more likely the larger "
        "the world size is. Pass drop_last=True."
    ),
    "process group has not been initialized": (
        'In a world of one, and with backend="none", torchfoo makes no group. Pass force=True to '
        "get one, or use torchfoo's helpers, which need none."
    ),
    "environment variable RANK expected": (
        "In a world of one, torchfoo makes no group. Pass force=True to get one, or use make_fsdp "
        "and torchfoo's other helpers, which need none."
    ),
}


class Invocation:
    """An invocation is one call, which `step` runs to its end or to its next `yield`.

    A call that `is_nested` in a live group is a plain call, so its models outlast it.
    """

    def __init__(self, call: Call, mode: CallMode, is_nested: bool = False) -> None:
        self._scope = None if is_nested else training_state.CallScope(mode.gather, mode.keep)
        self.mode = mode
        self.call = call
        self._generator: Generator[Any, Any, Any] | None = None
        self._casts = precision.PrecisionScope()  # make_fsdp's mixed precision, in a world of one

    def step(self, action: Action = Action.SEND, value: Any = None) -> tuple[bool, Any]:
        """Run the call to its end or next `yield`, and return `(yielded, value)`."""
        if not running_calls.is_running():
            transfer.forget_gathered()  # by a step that failed
        running_calls.enter(self)
        training = training_state.current()
        yielded = False
        try:
            with self._casts, training.running(self._scope) if self._scope else nullcontext():
                yielded, result = self._advance(action, value)
                if self._scope and not yielded:
                    training.note_return(self._scope)
            if not yielded:
                background.finish()  # saves with wait=False
        except BaseException as error:
            if isinstance(error, ValueError | RuntimeError):
                _explain(error)
            self._casts.remove()
            background.finish_after(error)
            raise
        finally:
            running_calls.leave(self)
            if self._scope and not yielded:
                training.end(self._scope)
        if yielded:
            _paused[self.mode.number] = self
            return True, result
        if self.mode.keep:
            kept.hold(self.mode.number, result)
            return False, None
        self._casts.remove()
        return False, result

    def _advance(self, action: Action, value: Any) -> tuple[bool, Any]:
        if self._generator is None:
            result = self._call()
            if self.mode.keep or not self.mode.streams:
                return False, result
            self._generator = result
        if action is Action.CLOSE:
            self._generator.close()
            return False, None
        try:
            if action is Action.THROW:
                return True, self._generator.throw(value)
            return True, self._generator.send(value)
        except StopIteration as stop:
            return False, stop.value

    def _call(self) -> Any:
        func, args, kwargs = self.call
        # A `Kept` becomes this rank's own object.
        args = tuple(map(kept.resolve_kept, args))
        kwargs = {name: kept.resolve_kept(value) for name, value in kwargs.items()}
        for argument in (*args, *kwargs.values()):
            if issubclass(type(argument), torch.optim.Optimizer):
                follow_parameters(argument)  # if the function moves its model to the GPU
        return _until_closed() if self.mode.maps else func(*args, **kwargs)

    def change_mode(self, mode: CallMode) -> None:
        """Replace the call's mode for the steps that follow."""
        self.mode = mode

    def apply(self, item: Any, index: int, seed: int | None) -> Any:
        """Call the function on one item of a map, with `item` ahead of its other arguments.

        `seed` is rank 0's `draw_seed_for_map()`.
        """
        func, args, kwargs = self.call
        call = Invocation(Call(func, (item, *args), kwargs), _PLAIN)
        if seed is None:
            return call.step()[1]
        with seeds.seeded(seeds.mixed(seed, index)):
            return call.step()[1]


def take_paused(mode: CallMode) -> Invocation:
    """Remove and return the paused invocation of a generator.

    A rank whose generator has already failed gets one that does nothing.
    """
    return _paused.pop(mode.number, None) or Invocation(Call(_nothing, (), {}), mode)


def is_paused(mode: CallMode) -> bool:
    """Return whether the call is a generator that is paused at a `yield`."""
    return mode.number in _paused


def _nothing() -> Iterator[None]:
    yield from ()


def draw_seed_for_map() -> int | None:
    """Draw a base seed for a map's items, or return `None` if the user hasn't seeded torch.

    Seeded ranks have equal generators, and would give a map's items the same numbers.
    """
    if seeds.is_user_seed(training_state.current().iterations.user_torch_seed()):
        return seeds.draw()
    return None


def _until_closed() -> Any:
    yield draw_seed_for_map()
    while True:
        yield


def close_paused() -> None:
    """Close every paused generator."""
    while _paused:
        _paused.popitem()[1].step(Action.CLOSE)


def _explain(error: Exception) -> None:
    for words, note in _NOTES.items():
        text = error.args[0] if error.args else None
        if isinstance(text, str) and words in text and note not in text:
            error.args = (f"{text}\n{note}", *error.args[1:])
