"""Keep track of a loader's epoch, and of how far the user has got in it."""

from typing import Any, NamedTuple

from torchfoo._train.data.streams import Progress


class Position(NamedTuple):
    """Where the next iteration of a resumed loader begins.

    Attributes:
        epoch: The number of the epoch.
        items: How many of the epoch's items all ranks together have been given.
        streams: The progress of each rank's own stream if they are presplit, or else of the one.
        is_loaded: Whether `streams` is from a checkpoint, so that the streams aren't there yet.
    """

    epoch: int
    items: int = 0
    streams: list[Progress] | None = None
    is_loaded: bool = False


class Cursor:
    """Moves a loader's position as the user takes batches, however far its workers have read.

    Each iteration is an epoch, even one that is left early. The exception is a peek, as in
    `next(iter(loader))`: a first iteration that is left after one batch, with no optimizer step.
    """

    def __init__(self, position: Position) -> None:
        self.position = position
        self._iteration: object = None  # the newest one, until it ends. Only that moves the cursor.
        self._may_peek = True
        self._before_peek: Position | None = None  # while the first iteration looks like a peek
        self._is_peek_left = False

    @property
    def may_peek(self) -> bool:
        """Whether the next batch is the first since the loader was made or loaded."""
        return self._may_peek

    def position_to_save(self) -> Position:
        """Return the position for a checkpoint, which a peek doesn't move."""
        return self._before_peek if self._before_peek and self._is_peek_left else self.position

    def leave_iteration(self) -> None:
        """Move past the last iteration, or undo a peek, as a new iteration is about to begin."""
        if self._before_peek:
            self.position = self._before_peek
            self._before_peek = None
        elif self._iteration is not None:  # it was left early
            self.position = Position(self.position.epoch + 1)
        self._iteration = None

    def begin(self, iteration: object) -> None:
        """Let this iteration move the cursor from now on."""
        self._iteration = iteration

    def note_batch(self, iteration: object, items: int, streams: list[Progress] | None) -> None:
        """Move on to `items`, since the user has got a batch."""
        if iteration != self._iteration:
            return
        self._before_peek = self.position if self._may_peek else None
        self._may_peek = self._is_peek_left = False
        self.position = Position(self.position.epoch, items, streams)

    def note_optimizer_step(self, optimizer: Any) -> None:
        """Mark the first batch as consumed, so that the next `iter()` doesn't rewind."""
        self._before_peek = None

    def note_end(self, iteration: object, streams: list[Progress] | None = None) -> None:
        """Move on to the next epoch, which a stream's readers begin with `streams`."""
        if iteration == self._iteration:
            self.position = Position(self.position.epoch + 1, 0, streams)
            self._iteration = None
            self._may_peek = False
            self._before_peek = None

    def note_dropped(self, iteration: object) -> bool:
        """Note that an iterator has been dropped, and return whether it looks like a peek."""
        is_peek = iteration == self._iteration and self._before_peek is not None
        self._is_peek_left |= is_peek
        return is_peek
