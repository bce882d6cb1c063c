"""Under FSDP2, a weight that no rank has used gets no gradient, as on one device.

Every rank reduces zeros for the weights that it hasn't used. At the end of the backward pass the
ranks find out which ones none has used, and drop those gradients again.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._system.private import pytorch


class UnusedWeights:
    """This drops the gradients of unused weights, for one model that `make_fsdp` has sharded."""

    def __init__(self) -> None:
        # By mesh: whether this rank knows each parameter to have a real gradient.
        self._has_gradient: dict[Any, dict[Any, bool]] = defaultdict(dict)
        self._backward: int | None = None

    def follow(self, module: Any) -> None:
        """Track the parameters that `fully_shard` has just sharded in this module."""
        for group in pytorch.fsdp_groups(module):
            pytorch.filling_in_gradients(group, self._note)

    def _note(self, mesh: Any, used: dict[Any, bool]) -> None:
        if pytorch.backward_id() is None:  # a pipeline reduces outside any backward pass
            return
        if self._backward != pytorch.backward_id():
            self._backward = pytorch.backward_id()
            pytorch.queue_callback(self._drop_unused)
        known = self._has_gradient[mesh]
        for parameter, is_used in used.items():
            known[parameter] = is_used or known.get(parameter, parameter.grad is not None)

    def _drop_unused(self) -> None:
        self._backward = None
        by_mesh, self._has_gradient = self._has_gradient, defaultdict(dict)
        for mesh, known in by_mesh.items():
            # A rank that has used every weight needn't read the answer, and so doesn't wait for it.
            if all(known.values()):
                flags = torch.ones(len(known), device=mesh.device_type)
            else:
                flags = torch.tensor(
                    list(known.values()), dtype=torch.float32, device=mesh.device_type
                )
            for group in mesh.get_all_groups():
                dist.all_reduce(flags, group=group)
            if not all(known.values()):
                for parameter, count in zip(known, flags.tolist(), strict=True):
                    if not count:
                        parameter.grad = None
