"""Split a global batch into local batches, and compute each one's `loss_weight`."""

from typing import NamedTuple

from torchfoo._train.collectives.shares import share_of


class Split(NamedTuple):
    """How a rank's local batches are cut from a global batch.

    Attributes:
        is_summed: Whether the loss is a sum over the items, and not a mean.
    """

    rank: int
    world_size: int
    micro_batch_size: int | None
    is_summed: bool = False

    def parts_of(self, rank: int, size: int) -> list[tuple[int, range]]:
        """Split a batch of `size` items, and return each (index, positions) that `rank` gets."""
        if self.micro_batch_size is None:
            share = share_of(range(size), rank, self.world_size)
            return [(rank, share)] if share else []
        starts = range(0, size, self.micro_batch_size)
        indices = range(rank, len(starts), self.world_size)  # the ranks take them in turn
        return [(i, range(size)[starts[i] : starts[i] + self.micro_batch_size]) for i in indices]

    def parts_to_read(self, size: int) -> list[tuple[int, range]]:
        """Return this rank's parts. If it has none, it reads the first one, to repeat it."""
        return self.parts_of(self.rank, size) or self.parts_of(0, size)[:1]

    def sizes_by_rank(self, size: int) -> list[list[float]]:
        """Return the sizes of each rank's local batches, in a global batch of `size` items."""
        ranks = range(self.world_size)
        return [[len(positions) for _, positions in self.parts_of(rank, size)] for rank in ranks]

    def check_batch_size(self, batch_size: int) -> None:
        """Raise an error if even a full batch would leave some rank without items."""
        if self.micro_batch_size is None and batch_size < self.world_size:
            raise ValueError(
                f"make_loader's batch_size counts all ranks' items, so it must be at least the "
                f"world size, {self.world_size}, not {batch_size}"
            )
        if not self.parts_of(self.world_size - 1, batch_size):
            raise ValueError(
                f"a batch of {batch_size} has fewer micro-batches of {self.micro_batch_size} than "
                f"there are ranks, {self.world_size}. Lower micro_batch_size, or use fewer ranks"
            )


class Weights(NamedTuple):
    """The loss weights of one step.

    Attributes:
        own: This rank's weight for each forward pass. It is 0 where the rank repeats items.
        first: The pass and the rank of the first local batch whose count isn't 0.
        has_empty_rank: Whether some rank has no such batch.
    """

    own: list[float]
    first: tuple[int, int]
    has_empty_rank: bool


def weigh(counts_by_rank: list[list[float]], split: Split) -> Weights | None:
    """Return the weights that turn the mean of the ranks' gradients into the global batch's.

    A weight is `local_count * world_size / global_count`, or `world_size` for a summed loss. The
    result is `None` if all counts are 0.
    """
    total = sum(map(sum, counts_by_rank))
    if not total:
        return None
    passes = max(map(len, counts_by_rank))
    if split.is_summed:
        own = [float(split.world_size) for _ in counts_by_rank[split.rank]]
    else:
        own = [count * split.world_size / total for count in counts_by_rank[split.rank]]
    own += [0.0] * (passes - len(own))
    counting = (
        (index, owner)
        for owner, counts in enumerate(counts_by_rank)
        for index, count in enumerate(counts)
        if count
    )
    return Weights(own, min(counting), not all(map(any, counts_by_rank)))
