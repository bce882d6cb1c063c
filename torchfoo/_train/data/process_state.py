"""Hold what a loader has in one process alone, such as its workers and its current batch."""

import dataclasses
import threading
from typing import Any

from torchfoo._errors import warn
from torchfoo._train import training_state
from torchfoo._train.data import labels
from torchfoo._train.data.workers import Workers
from torchfoo._train.iterations import Iteration, LocalBatch


@dataclasses.dataclass
class ProcessState:
    """What a loader has in this process alone. It stays behind when the loader is pickled.

    Attributes:
        workers: The workers, if they are persistent.
        iteration: The iteration that has given the last batch.
        batch: That batch.
        labels_check: This is set only in rank 0 of several, and only if there is no `count`.
        lock: This keeps a save from seeing a stream that another thread is reading.
    """

    workers: Workers | None = None
    iteration: Iteration | None = None
    batch: LocalBatch | None = None
    has_compared_data: bool = False
    has_compared_weights: bool = False
    labels_check: labels.LabelsCheck | None = None
    lock: Any = dataclasses.field(default_factory=threading.RLock)

    def begin_batch(self, iteration: Iteration, batch: LocalBatch, content: Any) -> None:
        """Make this the loader's current local batch, as its `content` goes to the user."""
        self.iteration = iteration
        self.batch = batch
        if self.labels_check:
            self.labels_check.note_batch(content)
        training_state.current().iterations.begin_batch(iteration, batch)

    def end_batch(self, batch: LocalBatch) -> None:
        """Check how the user has used a local batch."""
        training = training_state.current()
        needs_weight = batch.was_trained_on and not batch.is_gathered
        if self.labels_check and needs_weight and self.labels_check.is_count_missing():
            self.labels_check = None
            if not training.has_warned_of_labels:
                training.has_warned_of_labels = True
                warn(labels.WARNING)
        training.iterations.end_batch(batch)

    def use_weight(self) -> float:
        """Return the current batch's `loss_weight`, and note that it has been used."""
        if self.batch is None or self.iteration is None:
            return 1.0
        training_state.current().iterations.note_weight_read(self.iteration, self.batch)
        return self.batch.weight
