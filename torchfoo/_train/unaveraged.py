"""Warn of weights that are trained on a loader's batches, but whose gradients nothing averages.

That is a second model or a learned temperature that has its own optimizer, and was never passed to
`make_ddp`. The ranks compare such weights as the next iteration starts, which is a collective
anyway. It isn't an error, since a program may keep them apart on purpose.
"""

import weakref
from collections.abc import Sequence

import torch

from torchfoo._errors import warn
from torchfoo._system.private import pytorch
from torchfoo._train.averaging import checks
from torchfoo._train.containers import is_plain_tensor
from torchfoo._train.models.optimizers import parameters_in

_WARNING = (
    "make_loader: {} has been trained on the loader's batches, and now differs between ranks, "
    "since nothing averages its gradient. Each rank has trained a copy of its own, on its share of "
    "the data. Pass its module to make_ddp, or put it in a module that you pass"
)
_WEIGHTS_PER_OPTIMIZER = 8

Samples = list[tuple[str, checks.Values]]  # of some weights, each with its description


class UnaveragedCheck:
    """This follows the optimizers that step in a loader's batches, but not on averaged weights."""

    def __init__(self) -> None:
        self._last_batches = weakref.WeakKeyDictionary[torch.optim.Optimizer, object]()
        self._is_due = weakref.WeakKeyDictionary[torch.optim.Optimizer, bool]()
        self._has_warned = False

    def note_step(self, optimizer: torch.optim.Optimizer, batch: object) -> None:
        """Note a step of the optimizer, in the loader's batch that `batch` names."""
        # An attack on each batch's inputs has a new optimizer each time, or makes several steps.
        if self._last_batches.get(optimizer) == batch:
            self._is_due[optimizer] = False
        elif optimizer in self._last_batches:
            self._is_due.setdefault(optimizer, True)
        self._last_batches[optimizer] = batch

    def take_samples(self) -> Samples:
        """Sample the weights of each optimizer that hasn't been compared yet."""
        samples = []
        for optimizer in [each for each, is_due in self._is_due.items() if is_due]:
            self._is_due[optimizer] = False
            weights = list(filter(_is_whole_and_trained, parameters_in(optimizer.param_groups)))
            for weight in weights[:: len(weights) // _WEIGHTS_PER_OPTIMIZER + 1]:
                words = f"a parameter of shape {tuple(weight.shape)} in {type(optimizer).__name__}"
                samples.append((words, checks.values_of(weight)))
        return samples

    def compare(self, by_rank: Sequence[Samples]) -> None:
        """Warn, once for each call, if all ranks have sampled the same weights, and they differ."""
        first, *others = by_rank
        described = [words for words, _ in first]
        if self._has_warned or any([words for words, _ in each] != described for each in others):
            return
        for (words, own), *theirs in zip(*by_rank, strict=True):
            if any(checks.differ(own, each) for _, each in theirs):
                self._has_warned = True
                warn(_WARNING.format(words))
                return


def _is_whole_and_trained(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is torch.nn.Parameter or is_plain_tensor(weight)
    if not is_plain or weight.layout != torch.strided or pytorch.is_fsdp1_shard(weight):
        return False
    return weight.requires_grad and not weight.is_meta
