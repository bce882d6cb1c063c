"""Give the micro-batches of one step, for a loader that has a `micro_batch_size`."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfoo._train import training_state
from torchfoo._train.data.batches import Batch
from torchfoo._train.data.buffers import SavedBuffers
from torchfoo._train.data.process_state import ProcessState
from torchfoo._train.data.splits import Split
from torchfoo._train.iterations import Iteration, Key, LocalBatch
from torchfoo._train.models.ddp import ids_of

_NO_BATCH = (
    "with micro_batch_size, the loader gives steps, and not batches. Take each one's with "
    "`for batch in step.micro_batches(model)`"
)


class Step:
    """One global batch, after whose micro-batches the optimizer steps."""

    def __init__(
        self, batch: Batch, key: Key, split: Split, iteration: Iteration, local: ProcessState
    ) -> None:
        self._batch = batch
        self._key = key
        self._split = split
        self._iteration = iteration
        self._local = local
        self._rounds = 0  # a GAN goes through the micro-batches twice

    def micro_batches(self, module: torch.nn.Module, *others: torch.nn.Module) -> Iterator[Any]:
        """Iterate over this rank's micro-batches. Each one sets the loader's `loss_weight`.

        The models' gradients are averaged only after the last. Each micro-batch starts from the
        same buffers, and the step ends with those that its first micro-batch has left. This is a
        collective.

        Args:
            module: The model that is trained.
            *others: Any other models that the micro-batches go through.

        Raises:
            TypeError: If one of them isn't a `torch.nn.Module`.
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
        iterations = training_state.current().iterations
        # The step may have outlived its iteration, as after `next(iter(loader))`.
        iteration = self._iteration if self._iteration in iterations else iterations.create()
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
        rank, world_size, *_ = self._split
        weights = self._batch.weights
        passes = len(weights.own)
        averager = training_state.current().averager
        ids = ids_of(modules) if averager else set()
        # FSDP2 is left to average after each pass, since waiting would take a whole gradient.
        wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        # So is a static graph, whose first backward pass fails an assertion under `no_sync`.
        wrappers = [each for each in wrappers if not each.static_graph]
        at_start = SavedBuffers(modules) if passes > 1 else None
        at_end = None
        first_pass, first_rank = weights.first
        for index, content in enumerate(self._batch.local_batches):
            if at_start and index > 0:
                at_start.restore()
            id_in_step = index * world_size + rank, number
            micro_batch = LocalBatch(self._key, id_in_step, weights.own[index], is_micro=True)
            with ExitStack() as stack:
                for wrapper in wrappers if index < passes - 1 else ():
                    stack.enter_context(wrapper.no_sync())
                if averager:
                    stack.enter_context(averager.micro_batch(ids, is_last=index == passes - 1))
                self._local.begin_batch(iteration, micro_batch, content)
                yield content
            self._local.end_batch(micro_batch)
            if index == first_pass and (passes > 1 or world_size > 1):
                at_end = SavedBuffers(modules)
        if at_end:
            at_end.take_from(first_rank)
            at_end.restore()

    def __iter__(self) -> NoReturn:
        raise TypeError(_NO_BATCH)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(_NO_BATCH)
