"""Cutting a batch into pieces: which ones a rank gets, and what each counts for."""

from typing import NamedTuple

from torchfoo._train.collectives.shares import share_of


class Cut(NamedTuple):
    rank: int
    world_size: int
    micro_batch_size: int | None

    def pieces_of(self, rank: int, size: int) -> list[tuple[int, range]]:
        """That rank's in a batch of `size` items: each one's index, and its items' places."""
        if self.micro_batch_size is None:
            share = share_of(range(size), rank, self.world_size)
            if share:
                return [(rank, share)]
            return []
        starts = range(0, size, self.micro_batch_size)
        indices = range(rank, len(starts), self.world_size)  # the ranks take them in turn
        return [(i, range(size)[starts[i] : starts[i] + self.micro_batch_size]) for i in indices]

    def pieces_to_read(self, size: int) -> list[tuple[int, range]]:
        """A rank that has none reads the batch's first, to repeat it."""
        return self.pieces_of(self.rank, size) or self.pieces_of(0, size)[:1]

    def sizes_by_rank(self, size: int) -> list[list[float]]:
        ranks = range(self.world_size)
        return [[len(places) for _, places in self.pieces_of(rank, size)] for rank in ranks]

    def check_batch_size(self, batch_size: int) -> None:
        if self.micro_batch_size is None and batch_size < self.world_size:
            raise ValueError(
                f"make_loader's batch_size counts all ranks' items, so it must be at least the "
                f"world size, {self.world_size}, not {batch_size}"
            )
        if not self.pieces_of(self.world_size - 1, batch_size):
            raise ValueError(
                f"a batch of {batch_size} has fewer micro-batches of {self.micro_batch_size} than "
                f"there are ranks, {self.world_size}. Lower micro_batch_size, or use fewer ranks"
            )


class Weights(NamedTuple):
    """Of one step that counts for something."""

    own: list[float]  # for each pass. It is 0 where this rank repeats a piece.
    first: tuple[int, int]  # the pass and the rank of the first piece that counts
    is_a_rank_without: bool  # it has no piece that counts


def weigh(counts_by_rank: list[list[float]], rank: int) -> Weights | None:
    """DDP divides the sum of the ranks' gradients by their number, which the weights undo."""
    total = sum(map(sum, counts_by_rank))
    if not total:
        return None
    passes = max(map(len, counts_by_rank))
    own = [count * len(counts_by_rank) / total for count in counts_by_rank[rank]]
    own += [0.0] * (passes - len(own))
    counting = (
        (index, owner)
        for owner, counts in enumerate(counts_by_rank)
        for index, count in enumerate(counts)
        if count
    )
    return Weights(own, min(counting), not all(map(any, counts_by_rank)))
