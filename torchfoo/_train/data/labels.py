"""Warn of training on labels of -100 with no `count`.

torch's losses leave such labels out of their mean. The ranks' means are then over different numbers
of tokens, which a `loss_weight` that goes by items doesn't make up for.
"""

from typing import Any

import torch

from torchfoo._train import containers

_IGNORED = -100
_FIRST_BATCHES = 32  # these are all checked, and after them one in this many
WARNING = (
    "make_loader: this batch has labels of -100, which a loss leaves out of its mean, but "
    "loss_weight goes by the number of items. So the gradient depends on the number of ranks. Pass "
    "make_loader a count of the labels that the loss is over. For a causal language model that is "
    'count=lambda batch: (batch["labels"][:, 1:] != -100).sum()'
)


class LabelsCheck:
    """Looks at the labels of the batches that one loader gives to rank 0."""

    def __init__(self) -> None:
        self._batches = 0
        self._tensors: dict[containers.Path, torch.Tensor] = {}
        self._counts: dict[containers.Path, set[int]] = {}  # of the labels that count in one item

    def note_batch(self, batch: Any) -> None:
        """Hold on to what may be labels, before the user pops them. A GPU's are left alone."""
        self._batches += 1
        self._tensors = {}
        if self._batches <= _FIRST_BATCHES or self._batches % _FIRST_BATCHES == 0:
            for path, leaf in containers.leaves(batch).items():
                if containers.is_plain_tensor(leaf) and leaf.is_cpu and leaf.dtype == torch.int64:
                    self._tensors[path] = leaf

    def is_count_missing(self) -> bool:
        """Return whether the items that were trained on have unequal numbers of labels."""
        for path, tensor in self._tensors.items():
            is_ignored = tensor == _IGNORED
            if tensor.ndim and is_ignored.any() and not (tensor[~is_ignored] < 0).any():
                counts = self._counts.setdefault(path, set())
                counts.update((~is_ignored).reshape(len(tensor), -1).sum(1).tolist())
                if len(counts) > 1:
                    return True
        return False
