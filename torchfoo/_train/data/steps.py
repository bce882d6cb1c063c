"""What a loader with a `micro_batch_size` gives: a step, and its micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfoo._train import training_state
from torchfoo._train.data.batches import Batch
from torchfoo._train.data.buffers import Buffers
from torchfoo._train.data.cuts import Cut
from torchfoo._train.iterations import Iteration, Key, LocalBatch
from torchfoo._train.models.ddp import ids_of

_NO_BATCH = (
    "with micro_batch_size, the loader gives steps, and not batches. Take each one's with "
    "`for batch in step.micro_batches(model)`"
)


class Step:
    """One batch of all ranks together, after which the optimizer steps."""

    def __init__(
        self,
        batch: Batch,
        key: Key,
        cut: Cut,
        iteration: Iteration,
        note_piece: Callable[[LocalBatch], None],
    ) -> None:
        self._batch = batch
        self._key = key
        self._cut = cut
        self._iteration = iteration
        self._note_piece = note_piece
        self._rounds = 0  # a GAN goes through the micro-batches twice

    def micro_batches(self, module: torch.nn.Module, *others: torch.nn.Module) -> Iterator[Any]:
        """This rank's micro-batches. Each sets the loader's `loss_weight`.

        The gradients of `module` and the `others` are averaged only after the last. Each pass
        starts from the same buffers, and they end as the step's first micro-batch has left them.
        """
        for each in (module, *others):
            if not isinstance(each, torch.nn.Module):
                raise TypeError(
                    f"micro_batches takes what make_ddp gave, or a module, not {each!r}"
                )
        parts = {id(part): part for each in (module, *others) for part in each.modules()}
        return self._round(list(parts.values()))

    def _round(self, modules: list[torch.nn.Module]) -> Iterator[Any]:
        self._rounds += 1
        number = self._rounds
        # The step may have outlived its iteration, as after `next(iter(loader))`.
        iterations = training_state.current().iterations
        iteration = self._iteration if self._iteration in iterations else Iteration()
        iterations.open(iteration)
        try:
            yield from self._passes(modules, iteration, number)
        finally:
            if iteration is not self._iteration:
                iterations.close(iteration)
            elif iteration in iterations:
                outside = LocalBatch((*self._key, number), None, 1.0, is_micro=False)
                iterations.begin_batch(iteration, outside)

    def _passes(
        self, modules: list[torch.nn.Module], iteration: Iteration, number: int
    ) -> Iterator[Any]:
        rank, world_size, _ = self._cut
        weights = self._batch.weights
        passes = len(weights.own)
        # FSDP2 is left to average after each pass, since waiting would take a whole gradient.
        wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        # So is a static graph, whose first backward pass fails an assertion under `no_sync`.
        wrappers = [each for each in wrappers if not each.static_graph]
        training = training_state.current()
        ids = ids_of(modules) if training.averager else set()
        at_start = None
        if passes > 1:
            at_start = Buffers(modules)
        at_end = None
        first_pass, first_rank = weights.first
        for index, weight in enumerate(weights.own):
            if at_start and index > 0:
                at_start.restore()
            piece = LocalBatch(
                self._key, (index * world_size + rank, number), weight, is_micro=True
            )
            with ExitStack() as stack:
                for wrapper in wrappers if index < passes - 1 else ():
                    stack.enter_context(wrapper.no_sync())
                if training.averager:
                    stack.enter_context(training.averager.micro_batch(ids, index == passes - 1))
                self._note_piece(piece)
                training.iterations.begin_batch(iteration, piece)
                yield self._batch.pieces[index]
            training.iterations.end_batch(piece)
            if index == first_pass and (passes > 1 or world_size > 1):
                at_end = Buffers(modules)
        if at_end:
            at_end.take_from(first_rank)
            at_end.restore()

    def __iter__(self) -> NoReturn:
        raise TypeError(_NO_BATCH)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(_NO_BATCH)
