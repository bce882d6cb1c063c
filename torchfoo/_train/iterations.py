"""The loaders' open iterations: their current batches, and the random numbers that go with them.

From the first batch of an iteration until no iteration is open, the global random generators
belong to `OpenIterations`. Iterations needn't end in the order of a stack, as `zip` shows.
"""

import threading
from typing import Any

import torch
from numpy.random import mtrand

from torchfoo._train import seeds

Key = tuple[Any, ...]

_UNUSED_WEIGHT = (
    "this rank's batch has a loss_weight of {:.3g}, but the backward pass hasn't used it, so the "
    "gradient isn't that of the whole batch. Multiply a mean loss by loader.loss_weight"
)
_UNUSED_REPEAT = (
    "the loader had no items left for this rank, and has repeated some so that all ranks take the "
    "same steps. They have been counted like any others. Multiply by loader.loss_weight, which is "
    "0 for them, or collect results with loader.gather, which leaves them out"
)
_READ_AHEAD = (
    "this backward pass comes after the loader's iteration has ended, so loader.loss_weight is "
    "that of its last batch, and earlier ones had others. Use each batch before taking the next"
)


class LocalBatch:
    """The batch or micro-batch that this rank is working on.

    Attributes:
        step: Names the global batch, and is the same in all ranks.
        place: Tells this batch from the others of its step. It is `None` for the code of a step
            that runs outside its micro-batches.
        weight: The batch's `loss_weight`.
        is_micro: Whether it is a micro-batch.
        is_weight_used: Whether its weight has been read, or isn't needed.
        had_backward: Whether a backward pass has run while it was the current batch.
    """

    __slots__ = ("had_backward", "is_micro", "is_weight_used", "place", "step", "weight")

    def __init__(self, step: Key, place: Key | None, weight: float, is_micro: bool) -> None:
        self.step = step
        self.place = place
        self.weight = weight
        self.is_micro = is_micro
        self.is_weight_used = False
        self.had_backward = False


class Iteration:
    """One pass over a loader, which seeds the generators for each of its batches."""

    def __init__(self) -> None:
        self.batch: LocalBatch | None = None
        self.unused_weights: set[float] = set()
        self._reseeds = 0  # since the current batch began

    def begin_batch(self, batch: LocalBatch) -> None:
        """Make `batch` the current one, and seed the generators for it."""
        if self.batch and not self.batch.is_weight_used:
            self.unused_weights.add(self.batch.weight)
        self.batch = batch
        self._reseeds = 0
        self.seed_per_rank()

    def seed_per_rank(self) -> None:
        """Seed the generators with numbers that are this batch's own, and new to it."""
        batch = self.batch
        if batch is None:
            return
        self._reseeds += 1
        for_python = None if batch.is_micro else (batch.step, self._reseeds)
        seeds.seed_from((batch.step, batch.place, self._reseeds), for_python, with_gpu=True)

    def seed_alike(self) -> None:
        """Seed the generators with new numbers that are the same in all ranks."""
        if self.batch is not None:
            self._reseeds += 1
            seeds.seed_from((self.batch.step, "shared", self._reseeds), with_gpu=True)


class OpenIterations:
    """The iterations that have begun and not ended. The newest one has the generators."""

    def __init__(self) -> None:
        self._open: list[Iteration] = []
        self._saved: seeds.SavedState | None = None
        # The last batch of a closed iteration, whose weight `loader.loss_weight` still gives.
        self._last_batch: LocalBatch | None = None
        self._is_last_batch_in_use = False
        self.main_threads_step: Key | None = None

    def __contains__(self, iteration: Iteration) -> bool:
        return iteration in self._open

    @property
    def newest(self) -> Iteration | None:
        """The iteration that has given the latest batch, if any is open."""
        return self._open[-1] if self._open else None

    def open(self, iteration: Iteration) -> None:
        """Open an iteration that is about to read. The first one saves the generators' state."""
        if iteration not in self._open:
            self._last_batch = None
            self._saved = self._saved or seeds.SavedState()
            self._open.append(iteration)

    def begin_batch(self, iteration: Iteration, batch: LocalBatch) -> None:
        """Note that `iteration` gives this batch to the user."""
        if self.newest is not iteration:
            self.open(iteration)
            self._open.remove(iteration)
            self._open.append(iteration)
        # A thread that reads ahead may be further in one rank than in another.
        if threading.current_thread() is threading.main_thread():
            self.main_threads_step = batch.step
        iteration.begin_batch(batch)

    def end_batch(self, batch: LocalBatch) -> None:
        """Check how a batch was used, as the user asks for the next one."""
        if batch.weight == 0 and not batch.is_weight_used:
            batch.is_weight_used = True  # so that the error comes once
            raise RuntimeError(_UNUSED_REPEAT)
        if batch.had_backward:
            self._check_weights([batch])

    def close(self, iteration: Iteration, is_batch_in_use: bool = False) -> None:
        """Close an iteration. After `next(iter(loader))`, its batch is yet to be used."""
        if iteration not in self._open:
            return
        was_newest = self._open[-1] is iteration
        self._open.remove(iteration)
        self.main_threads_step = None
        batch = iteration.batch
        if batch and (is_batch_in_use or iteration.unused_weights - {batch.weight}):
            self._last_batch = batch
            self._is_last_batch_in_use = is_batch_in_use
            if not is_batch_in_use:  # from here on, reading it shows that batches were read ahead
                batch.is_weight_used = False
        if self._open and was_newest:
            self._open[-1].seed_per_rank()
        elif not self._open and self._saved:
            saved = self._saved
            self._saved = None
            saved.restore()

    def note_backward(self) -> None:
        """Note a backward pass through an averaged model. The weight may yet be used after it."""
        batches = self._current_batches()
        for batch in batches:
            batch.had_backward = True
        if not batches and self._last_batch and self._last_batch.is_weight_used:
            raise RuntimeError(_READ_AHEAD)

    def note_gathered_loss(self) -> None:
        """Note that the loss is one of all ranks' items together, which needs no weight."""
        for batch in self._current_batches():
            batch.is_weight_used = batch.is_weight_used or batch.weight != 0

    def before_step(self) -> None:
        """Check that the gradients were weighted, as an optimizer is about to step."""
        self._check_weights(self._current_batches())
        self._last_batch = None

    def _current_batches(self) -> list[LocalBatch]:
        batches = [each.batch for each in self._open if each.batch]
        if self._last_batch and self._is_last_batch_in_use:
            batches.append(self._last_batch)
        return batches

    def _check_weights(self, batches: list[LocalBatch]) -> None:
        """Raise if a backward pass has ignored a weight. In a `zip`, either loader's will do."""
        needing = [each for each in batches if each.had_backward and each.weight != 1]
        if not needing:
            return
        current = self._current_batches()
        if not any(each.is_weight_used for each in (*batches, *current)):
            for batch in needing:
                batch.is_weight_used = True  # so that the error comes once
            raise RuntimeError(_UNUSED_WEIGHT.format(needing[0].weight))
        for batch in current:  # the other loader's batch may end first
            batch.had_backward = False

    def programs_state(self) -> seeds.State:
        """Return the random state with which the program goes on, once no iteration is open."""
        return self._saved.state if self._saved else seeds.capture()

    def set_programs_state(self, state: seeds.State) -> None:
        """Set the random state with which the program goes on, once no iteration is open."""
        if self._saved:
            self._saved.state = state
            self._saved.torch_seed = torch.Generator().set_state(state.torch).initial_seed()
        else:
            seeds.restore(state)

    def programs_torch_seed(self) -> int:
        """Return the program's own `torch.initial_seed()`, and not that of a batch."""
        return self._saved.torch_seed if self._saved else torch.initial_seed()

    def is_numpy_seeded(self) -> bool:
        """Return whether the program has seeded numpy, which leaves it with no seed sequence."""
        generator: Any = self._saved.bit_generator if self._saved else mtrand.get_bit_generator()
        return generator.seed_seq is None
