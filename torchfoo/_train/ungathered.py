"""Warn of an iteration over a loader whose results are never gathered across ranks.

An accuracy that is computed that way covers only rank 0's share of the data.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from torchfoo._errors import users_location
from torchfoo._system.private import pytorch
from torchfoo._system.process_group import is_distributed
from torchfoo._train.collectives import host

_WARNING = (
    "make_loader: this loop's results were never gathered, so a metric computed from it covers "
    "only one rank's share of the data. Collect the results with loader.gather, or use a plain "
    "DataLoader where every rank needs all items, as for update_bn"
)


class UngatheredCheck:
    """This remembers the last iteration with no backward pass, until a collective follows it."""

    def __init__(self) -> None:
        self._loop_location: tuple[str, int, str] | None = None  # of the user's loop
        self._collectives = 0  # at that iteration's start, with torchfoo's own since then

    @staticmethod
    def count_collectives() -> int:
        """Return how many operations this rank has issued, in any group but torchfoo's own."""
        groups = pytorch.groups().values() if is_distributed() else ()
        backends = (pytorch.backends(each) for each in groups if not host.is_own_group(each))
        return sum(pytorch.sequence_number(each) for some in backends for each in some)

    def note_iteration(self, collectives_at_start: int) -> None:
        """Note that an iteration has ended with no backward pass, `gather` or `loss_weight`."""
        if is_distributed() and self.count_collectives() == collectives_at_start:
            self._loop_location = users_location()
            self._collectives = collectives_at_start

    def forget(self) -> None:
        """Note that the ranks have shared their results by other means."""
        self._loop_location = None

    def pause_counting(self) -> None:
        """Note that torchfoo is about to issue collectives of its own, which share no result."""
        if self._loop_location and self.count_collectives() != self._collectives:
            self._loop_location = None

    def resume_counting(self) -> None:
        """Note that torchfoo's own collectives have been issued."""
        if self._loop_location:
            self._collectives = self.count_collectives()

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leave out the collectives of this block."""
        self.pause_counting()
        try:
            yield
        finally:
            self.resume_counting()

    def warn(self) -> None:
        """Warn in rank 0 if no collective has followed the iteration, as the call ends."""
        self.pause_counting()
        location, self._loop_location = self._loop_location, None
        if location and is_distributed() and dist.get_rank() == 0:
            warnings.warn_explicit(_WARNING, RuntimeWarning, *location)
