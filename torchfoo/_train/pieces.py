"""The pieces that loaders have handed out, and the random numbers that go with them.

A *piece* is what one rank gets for one forward pass. This module owns the global generators from
the first piece of an iteration until no iteration is open. Iterations needn't end in the order of
a stack, as `zip` shows.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from numpy.random import mtrand
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchfoo._system.private import pytorch
from torchfoo._train import seeds

Key = tuple[Any, ...]

_UNUSED_WEIGHT = (
    "the loader's piece has a loss_weight of {:.3g}, but the backward pass through make_ddp's "
    "wrapper hasn't used it, so the gradient isn't that of the whole batch. Multiply a mean loss "
    "by loader.loss_weight"
)
_UNUSED_REPEAT = (
    "the loader had no piece left for this rank, and has repeated one so that all ranks take the "
    "same steps. It has been counted like any other. Multiply by loader.loss_weight, which is 0 "
    "for it, or collect results with loader.gather, which leaves it out"
)
_READ_AHEAD = (
    "this backward pass comes after the loader's iteration has ended, so loader.loss_weight is "
    "that of its last batch, and earlier ones had others. Use each batch before taking the next"
)


class Piece:
    """One that is out. With no `place` it is a step, outside its micro-batches."""

    __slots__ = ("had_backward", "is_micro", "is_weighed", "place", "step", "weight")

    def __init__(self, step: Key, place: Key | None, weight: float, is_micro: bool) -> None:
        self.step = step  # alike in all ranks
        self.place = place  # within the step
        self.weight = weight
        self.is_micro = is_micro
        self.is_weighed = False  # its weight has been read, or isn't needed
        self.had_backward = False

    def check_passing(self) -> None:
        """As the next one is asked for."""
        if self.weight == 0 and not self.is_weighed:
            self.is_weighed = True  # so that the error comes once
            raise RuntimeError(_UNUSED_REPEAT)
        _check_backward([self])


class Iteration:
    """It opens as it first reads, and holds the generators until it is closed."""

    def __init__(self) -> None:
        self.piece: Piece | None = None
        self._reseeds = 0  # since the piece went out
        self._unused_weights: set[float] = set()

    @property
    def is_open(self) -> bool:
        return self in _open

    def open(self) -> None:
        global _loan, _left_behind
        if self in _open:
            return
        _watch_optimizers()
        _left_behind = None
        _loan = _loan or seeds.Loan()
        _open.append(self)

    def hand_out(self, piece: Piece) -> None:
        global _optimizer_depth
        self.open()
        if _open[-1] is not self:
            _open.remove(self)
            _open.append(self)
        if self.piece and not self.piece.is_weighed:
            self._unused_weights.add(self.piece.weight)
        self.piece = piece
        self._reseeds = 0
        _optimizer_depth = 0  # a step that has raised never ran its last hook
        self.seed_as_own()

    def seed_as_own(self) -> None:
        """With numbers that this piece hasn't had yet."""
        piece = self.piece
        if piece is None:
            return
        self._reseeds += 1
        own = piece.step, piece.place, self._reseeds
        if piece.is_micro:
            for_python = None
        else:
            for_python = (piece.step, self._reseeds)
        seeds.seed_from(own, for_python, with_gpu=True)

    def seed_as_shared(self) -> None:
        if self.piece is not None:
            self._reseeds += 1
            seeds.seed_from((self.piece.step, "shared", self._reseeds), with_gpu=True)

    def close(self, lingers: bool = False) -> None:
        """With `lingers` its piece is yet to be used, as after `next(iter(loader))`."""
        global _loan, _left_behind
        if self not in _open:
            return
        was_newest = _open[-1] is self
        _open.remove(self)
        if self.piece and (lingers or self._unused_weights - {self.piece.weight}):
            _left_behind = _LeftBehind(self.piece, lingers)
        if _open and was_newest:
            _open[-1].seed_as_own()
        elif not _open and _loan:
            loan = _loan
            _loan = None
            loan.give_back()


class _LeftBehind:
    """The last piece of a closed iteration, whose weight `loader.loss_weight` still gives."""

    def __init__(self, piece: Piece, lingers: bool) -> None:
        self.piece = piece
        self.lingers = lingers
        if not lingers:  # from here on, reading it is a sign of having read the batches ahead
            piece.is_weighed = False


class StepListener(Protocol):
    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None: ...


_open: list[Iteration] = []  # the last has the generators
_loan: seeds.Loan | None = None
_left_behind: _LeftBehind | None = None
_optimizer_depth = 0  # one optimizer may wrap another
_is_watching_optimizers = False
step_listeners = weakref.WeakSet[StepListener]()


def programs_state() -> seeds.State:
    """The random state with which the program goes on, once no iteration is open."""
    if _loan:
        return _loan.state
    return seeds.capture()


def set_programs_state(state: seeds.State) -> None:
    if _loan:
        _loan.state = state
        _loan.torch_seed = torch.Generator().set_state(state.torch).initial_seed()
    else:
        seeds.restore(state)


def programs_torch_seed() -> int:
    if _loan:
        return _loan.torch_seed
    return torch.initial_seed()


def is_numpy_seeded() -> bool:
    """`numpy.random.seed(n)` leaves the bit generator with no sequence of seeds."""
    bit_generator: Any = _loan.bit_generator if _loan else mtrand.get_bit_generator()
    return bit_generator.seed_seq is None


def _pieces_out() -> list[Piece]:
    found = [each.piece for each in _open if each.piece]
    if _left_behind and _left_behind.lingers:
        found.append(_left_behind.piece)
    return found


def note_backward(*_: object) -> None:
    """Through `make_ddp`'s wrapper. The verdict waits, since the weight may yet be used."""
    out = _pieces_out()
    for piece in out:
        piece.had_backward = True
    if not out and _left_behind and _left_behind.piece.is_weighed:
        raise RuntimeError(_READ_AHEAD)


def note_weight_is_needless() -> None:
    """The loss is one of all ranks' items together."""
    for piece in _pieces_out():
        piece.is_weighed = piece.is_weighed or piece.weight != 0


def _check_backward(pieces: list[Piece]) -> None:
    """With two loaders in a `zip`, the weight of either will do."""
    unweighed = [each for each in pieces if each.had_backward and each.weight != 1]
    if unweighed and not any(each.is_weighed for each in (*pieces, *_pieces_out())):
        for piece in unweighed:
            piece.is_weighed = True  # so that the error comes once
        raise RuntimeError(_UNUSED_WEIGHT.format(unweighed[0].weight))
    if unweighed:  # the other loader's piece may pass first
        for piece in _pieces_out():
            piece.had_backward = False


def _watch_optimizers() -> None:
    """For good, since an iteration may be collected while torch is running through its hooks."""
    global _is_watching_optimizers
    if not _is_watching_optimizers:
        _is_watching_optimizers = True
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
        pytorch.skip_frames_of(_before_step, _after_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Noise that an optimizer adds to the weights must be alike in all ranks."""
    global _optimizer_depth, _left_behind
    if torch.compiler.is_compiling():
        return None
    for listener in list(step_listeners):
        listener.note_optimizer_step(optimizer)
    _check_backward(_pieces_out())
    _left_behind = None
    if not _open:
        return None
    _optimizer_depth += 1
    if _optimizer_depth > 1:
        return None
    iteration = _open[-1]
    iteration.seed_as_shared()
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _as_own(kwargs["closure"], iteration)}
    if len(args) == 2 and callable(args[1]):  # the first is the optimizer
        return (args[0], _as_own(args[1], iteration)), kwargs
    return None


def _as_own(closure: Callable[..., Any], iteration: Iteration) -> Callable[..., Any]:
    """A closure makes the forward pass, whose dropout is the piece's own."""

    def closure_with_own_numbers(*args: Any, **kwargs: Any) -> Any:
        iteration.seed_as_own()
        try:
            return closure(*args, **kwargs)
        finally:
            iteration.seed_as_shared()

    return closure_with_own_numbers


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    global _optimizer_depth
    if torch.compiler.is_compiling() or not _optimizer_depth:
        return
    _optimizer_depth -= 1
    if _open and not _optimizer_depth:
        _open[-1].seed_as_own()
