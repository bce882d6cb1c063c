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
    "make_loader: each rank got only its share of this iteration's items, and no backward pass, "
    "loader.gather, loss_weight or later collective has joined them. So a score or a statistic "
    "from it covers one rank's share. Collect the results with loader.gather, or use a plain "
    "DataLoader where every rank needs all items, as for update_bn"
)


class UngatheredCheck:
    """This remembers the last iteration with no backward pass, until a collective follows it."""

    def __init__(self) -> None:
        self._line: tuple[str, int, str] | None = None  # of the user's loop
        self._collectives = 0  # at that iteration's start, with torchfoo's own since then

    @staticmethod
    def count_collectives() -> int:
        """Return how many operations this rank has posted, in any group but torchfoo's own."""
        groups = pytorch.groups().values() if is_distributed() else ()
        backends = (pytorch.backends(each) for each in groups if not host.is_own_group(each))
        return sum(pytorch.sequence_number(each) for some in backends for each in some)

    def note_iteration(self, collectives_at_start: int) -> None:
        """Note that an iteration has ended with no backward pass, `gather` or `loss_weight`."""
        if is_distributed() and self.count_collectives() == collectives_at_start:
            self._line = users_location()
            self._collectives = collectives_at_start

    def forget(self) -> None:
        """Note that the ranks have shared their results by other means."""
        self._line = None

    def stop_counting(self) -> None:
        """Note that torchfoo is about to post collectives of its own, which share no result."""
        if self._line and self.count_collectives() != self._collectives:
            self._line = None

    def resume_counting(self) -> None:
        """Note that torchfoo's own collectives have been posted."""
        if self._line:
            self._collectives = self.count_collectives()

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leave out the collectives of this block."""
        self.stop_counting()
        yield
        self.resume_counting()

    def warn(self) -> None:
        """Warn in rank 0 if no collective has followed the iteration, as the call ends."""
        self.stop_counting()
        line, self._line = self._line, None
        if line and is_distributed() and dist.get_rank() == 0:
            warnings.warn_explicit(_WARNING, RuntimeWarning, *line)
