"""This module tracks the loaders' open iterations, with their batches and random numbers.

From the first batch of an iteration until no iteration is open, the global random generators
belong to `OpenIterations`. Iterations needn't end in the order of a stack, as `zip` shows.
"""

import itertools
import threading
from typing import Any

import torch
from numpy.random import mtrand

from torchfoo._train import seeds

Key = tuple[Any, ...]

_UNUSED_WEIGHT = (
    "this rank's batch has a loss_weight of {:.3g}, but the backward pass hasn't used it, so the "
    "gradient isn't that of the whole batch. Multiply the loss by loader.loss_weight"
)
_UNUSED_REPEAT = (
    "the loader had no items left for this rank, and has repeated some so that all ranks take the "
    "same steps. They have been counted like any others. Multiply by loader.loss_weight, which is "
    "0 for them, or collect results with loader.gather, which leaves them out. Every rank then has "
    "all results, so don't add those up over the ranks: give a metric of torchmetrics "
    "sync_on_compute=False"
)
_STALE_BATCH = (
    "this backward pass is for a batch of an iteration that has ended, as with "
    "itertools.cycle(loader) or list(loader). Its loss_weight and its random numbers are no longer "
    "that batch's. Use each batch before taking the next. For an endless loop, write "
    "`batches = (batch for _ in itertools.count() for batch in loader)`"
)


class LocalBatch:
    """This is the batch or micro-batch that this rank is working on.

    Attributes:
        step: Names the global batch, and is the same in all ranks.
        id_in_step: Identifies this batch within its step. It is `None` for the code of a step
            that runs outside its micro-batches.
        weight: The batch's `loss_weight`.
        is_micro: Whether it is a micro-batch.
        is_weight_used: Whether its weight has been read, or isn't needed.
        is_gathered: Whether its loss is one of all ranks' items together.
        was_trained_on: Whether a backward pass has run while it was the current batch.
        needs_check: Whether that pass has yet to be checked for its use of the weight.
    """

    is_weight_used = False
    is_gathered = False
    was_trained_on = False
    needs_check = False

    def __init__(self, step: Key, id_in_step: Key | None, weight: float, is_micro: bool) -> None:
        self.step = step
        self.id_in_step = id_in_step
        self.weight = weight
        self.is_micro = is_micro


class Iteration:
    """An iteration is one pass over a loader, and seeds the generators for each of its batches.

    Attributes:
        batch: The current batch, or the last one.
        weights: The distinct weights of its batches so far.
        batches: How many there have been.
        is_used: Whether anything has trained on its batches, or has read a weight.
        created_at: When it was made, by the clock of `OpenIterations`.
        active_at: When it was made or last gave a batch, by that clock.
        state_at_end: The program's random state when it was closed.
    """

    def __init__(self, now: int) -> None:
        self.batch: LocalBatch | None = None
        self.weights: set[float] = set()
        self.batches = 0
        self.is_used = False
        self.created_at = self.active_at = now
        self.state_at_end: seeds.State | None = None
        self._reseeds = 0  # since the current batch began

    def begin_batch(self, batch: LocalBatch, now: int) -> None:
        """Make `batch` the current one, and seed the generators for it."""
        self.batch = batch
        if batch.id_in_step is not None:
            self.weights.add(batch.weight)
            self.batches += 1
        self.active_at = now
        self._reseeds = 0
        self.seed_per_rank()

    def seed_per_rank(self) -> None:
        """Seed the generators with numbers that are this batch's own, and new to it."""
        batch = self.batch
        if batch is None:
            return
        self._reseeds += 1
        for_python = None if batch.is_micro else (batch.step, self._reseeds)
        seeds.seed_from((batch.step, batch.id_in_step, self._reseeds), for_python)

    def seed_identically(self) -> None:
        """Seed the generators with new numbers that are the same in all ranks."""
        if self.batch is not None:
            self._reseeds += 1
            seeds.seed_from((self.batch.step, "shared", self._reseeds))


class OpenIterations:
    """This tracks the iterations that have begun and not ended. The newest seeds the generators."""

    def __init__(self) -> None:
        self._open: list[Iteration] = []
        self._saved: seeds.SavedState | None = None
        self._clock = itertools.count()
        self._peeked_batch: LocalBatch | None = None  # from `next(iter(loader))`, and still in use
        self._stale: Iteration | None = None  # a closed one whose weight has just been read
        self._exhausted: range | None = None  # the lifetime of one that has just run out of batches
        self.main_thread_step: Key | None = None

    def __contains__(self, iteration: Iteration) -> bool:
        return iteration in self._open

    @property
    def newest(self) -> Iteration | None:
        """Return the iteration that has given the latest batch, if any is open."""
        return self._open[-1] if self._open else None

    def create(self) -> Iteration:
        """Return a new iteration, which opens as it first reads."""
        return Iteration(next(self._clock))

    def open(self, iteration: Iteration) -> None:
        """Open an iteration that is about to read. The first one saves the generators' state."""
        if iteration not in self._open:
            self._peeked_batch = None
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
            self.main_thread_step = batch.step
        self._stale = self._exhausted = None
        iteration.begin_batch(batch, next(self._clock))

    def end_batch(self, batch: LocalBatch) -> None:
        """Check how a batch was used, as the user asks for the next one."""
        if batch.weight == 0 and not batch.is_weight_used:
            batch.is_weight_used = True  # so that the error comes once
            raise RuntimeError(_UNUSED_REPEAT)
        if batch.needs_check:
            self._check_weights([batch])

    def close(
        self, iteration: Iteration, is_exhausted: bool = False, is_batch_in_use: bool = False
    ) -> None:
        """Close an iteration. After `next(iter(loader))`, its batch is yet to be used."""
        if iteration not in self._open:
            return
        was_newest = self._open[-1] is iteration
        self._open.remove(iteration)
        self.main_thread_step = None
        if is_exhausted:
            self._exhausted = range(iteration.created_at, next(self._clock))
        if is_batch_in_use:
            self._peeked_batch = iteration.batch
        assert self._saved
        iteration.state_at_end = self._saved.state
        if not self._open:
            saved, self._saved = self._saved, None
            saved.restore()
        elif was_newest:
            self._open[-1].seed_per_rank()

    def has_zip_ended(self, iteration: Iteration) -> bool:
        """Return whether an iteration that ran alongside this one has just run out, as in `zip`.

        An evaluation within a step doesn't count, since it began after this one's last batch.
        """
        return self._exhausted is not None and iteration.active_at in self._exhausted

    def note_weight_read(self, iteration: Iteration, batch: LocalBatch) -> None:
        """Note that the user has read the weight of a loader's last batch."""
        batch.is_weight_used = iteration.is_used = True
        if iteration.state_at_end and iteration.batches > 1:
            self._stale = iteration

    def note_backward(self) -> None:
        """Note a backward pass through an averaged model. The weight may yet be used after it."""
        for iteration in self._open:
            iteration.is_used = True
        for batch in self._current_batches():
            batch.was_trained_on = batch.needs_check = True
        stale, self._stale = self._stale, None
        if stale and stale.state_at_end:
            # Outside an iteration, seeded ranks all draw the same noise.
            has_drawn = not self._open and seeds.has_torch_drawn_since(stale.state_at_end)
            if len(stale.weights) > 1 or has_drawn:
                raise RuntimeError(_STALE_BATCH)

    def note_gathered_loss(self) -> None:
        """Note that the loss is one of all ranks' items together, which needs no weight."""
        for batch in self._current_batches():
            batch.is_gathered = True
            batch.is_weight_used = batch.is_weight_used or batch.weight != 0

    def before_step(self) -> None:
        """Check that the gradients were weighted, as an optimizer is about to step."""
        for iteration in self._open:
            iteration.is_used = True
        self._check_weights(self._current_batches())
        self._peeked_batch = self._stale = None

    def _current_batches(self) -> list[LocalBatch]:
        batches = [*(each.batch for each in self._open), self._peeked_batch]
        return [each for each in batches if each]

    def _check_weights(self, batches: list[LocalBatch]) -> None:
        """Raise if a backward pass has ignored a weight. In a `zip`, either loader's will do."""
        needing = [each for each in batches if each.needs_check and each.weight != 1]
        if not needing:
            return
        current = self._current_batches()
        if not any(each.is_weight_used for each in (*batches, *current)):
            for batch in needing:
                batch.is_weight_used = True  # so that the error comes once
            raise RuntimeError(_UNUSED_WEIGHT.format(needing[0].weight))
        for batch in current:  # the other loader's batch may end first
            batch.needs_check = False

    def user_random_state(self) -> seeds.State:
        """Return the random state with which the program goes on, once no iteration is open."""
        return self._saved.state if self._saved else seeds.capture()

    def set_user_random_state(self, state: seeds.State) -> None:
        """Set the random state with which the program goes on, once no iteration is open."""
        if self._saved:
            self._saved.state = state
            self._saved.torch_seed = torch.Generator().set_state(state.torch).initial_seed()
        else:
            seeds.restore(state)

    def user_torch_seed(self) -> int:
        """Return the program's own `torch.initial_seed()`, and not that of a batch."""
        return self._saved.torch_seed if self._saved else torch.initial_seed()

    def is_numpy_seeded(self) -> bool:
        """Return whether the program has seeded numpy, which leaves it with no seed sequence."""
        generator: Any = self._saved.bit_generator if self._saved else mtrand.get_bit_generator()
        return generator.seed_seq is None
