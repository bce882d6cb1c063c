"""Hand out the batches of one epoch, and tell the loader and the call's state of each."""

import sys
import uuid
from typing import Any

from torchfoo._train import training_state
from torchfoo._train.data.batches import Batch, Batches
from torchfoo._train.data.position import Cursor
from torchfoo._train.data.process_state import ProcessState
from torchfoo._train.data.same_weights import ModulesCheck
from torchfoo._train.data.splits import Split
from torchfoo._train.data.steps import Step
from torchfoo._train.iterations import Key, LocalBatch


class LoaderIterator:
    """The iterator of one epoch. It gives local batches, or with micro-batches a `Step` each."""

    def __init__(
        self, cursor: Cursor, local: ProcessState, batches: Batches, split: Split, seed: int
    ) -> None:
        self._cursor = cursor
        self._local = local
        self._batches: Batches | None = batches
        self._source = batches.source
        self._split = split
        self._key = seed, cursor.position.epoch
        self._training = training_state.current()
        self._iteration = self._training.iterations.create()
        self._collectives_at_start = self._training.ungathered.count_collectives()
        self._modules_check: ModulesCheck | None = None
        self._given = 0
        self._id = uuid.uuid4().int  # the cursor may travel to another process
        cursor.begin(self._id)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if is_finalizing():  # too little of Python is left, and nothing needs the generators
            return
        iterations = self._training.iterations
        if iterations.has_zip_ended(self._iteration):
            self._cursor.note_end(self._id)
        is_peek = self._cursor.note_dropped(self._id)
        # `zip` and `islice` never ask for a batch after the last.
        if not is_peek and self._source.is_at_end(self._cursor.position.items):
            self._cursor.note_end(self._id)
        if self._modules_check:  # after a peek, the next iteration's first batch counts
            self._modules_check.stop()
        iterations.close(self._iteration, is_batch_in_use=self._given == 1 and not is_peek)

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        self._training = training = training_state.current()
        training.install_hooks()
        if self._iteration.batch:
            self._local.end_batch(self._iteration.batch)
        if self._given == 1:
            training.step_observers.discard(self._cursor)
            self._compare_modules()
        training.iterations.open(self._iteration)
        with self._local.lock:
            batch = self._batches.next()
            if batch is None:
                self._end()
                raise StopIteration
            self._cursor.note_batch(self._id, batch.stop, self._source.progress)
        self._given += 1
        if self._given == 1:
            training.step_observers.add(self._cursor)
            self._modules_check = None if self._local.has_compared_weights else ModulesCheck()
        return self._deliver(batch, (*self._key, batch.start))

    def _deliver(self, batch: Batch, key: Key) -> Any:
        iteration = self._iteration
        if self._split.micro_batch_size is not None:
            self._training.iterations.begin_batch(iteration, LocalBatch(key, None, 1.0, False))
            return Step(batch, key, self._split, iteration, self._local)
        local_batch = LocalBatch(key, (self._split.rank,), batch.weights.own[0], is_micro=False)
        self._local.begin_batch(iteration, local_batch, batch.local_batches[0])
        return batch.local_batches[0]

    def _end(self) -> None:
        self._batches = None
        self._cursor.note_end(self._id, self._source.progress_after_epoch())
        self._training.iterations.close(self._iteration, is_exhausted=True)
        if self._given and not self._iteration.is_used and self._split.world_size > 1:
            self._training.ungathered.note_iteration(self._collectives_at_start)

    def _compare_modules(self) -> None:
        check = self._modules_check
        if check:
            self._modules_check = None
            self._local.has_compared_weights = True
            check.compare()
