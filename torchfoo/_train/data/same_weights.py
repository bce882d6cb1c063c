"""Detect a module whose random initial weights differ between ranks, and are never synchronized.

That is a target network or an EMA that was copied before `make_ddp`, in a run with no seed.
"""

import math
import weakref
from collections import defaultdict

import torch

from torchfoo._train import training_state
from torchfoo._train.collectives import host

_DIFFER = (
    "a {} that all ranks run has other parameters in each, and nothing syncs or trains it. It may "
    "be part of a target network or an EMA that was copied before make_ddp. Seed torch before "
    "making the model, or copy it after make_ddp"
)
_SAMPLES = 64  # numbers of each parameter


class ModulesCheck:
    """Notes the modules that run on a loader's first batch."""

    def __init__(self) -> None:
        self._modules = weakref.WeakValueDictionary[int, torch.nn.Module]()
        self._trained: set[int] = set()  # ids of parameters
        self._training = training_state.current()
        self._training.step_observers.add(self)
        self._training.set_forward_observer(self._note_module, True)

    def _note_module(self, module: torch.nn.Module, _: object) -> None:
        self._modules[id(module)] = module

    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note which parameters are trained."""
        self._trained.update(id(p) for group in optimizer.param_groups for p in group["params"])

    def stop(self) -> None:
        """Stop noting modules and optimizers."""
        self._training.step_observers.discard(self)
        self._training.set_forward_observer(self._note_module, False)

    def compare(self) -> None:
        """Raise an error if an untrained module differs between ranks. This is a collective."""
        self.stop()
        own = defaultdict(list)
        for module in list(self._modules.values()):
            parameters = list(filter(self._is_untrained, module.parameters(recurse=False)))
            if parameters:
                shapes = tuple(tuple(each.shape) for each in parameters)
                own[type(module).__name__, shapes].append(torch.cat(list(map(_sample, parameters))))
        by_rank = host.gather({kind: torch.stack(rows).tolist() for kind, rows in own.items()})
        for kind, rows in by_rank[0].items():
            # Only their classes and shapes say which are the same modules. One rank may run more.
            if any(len(each.get(kind, ())) != len(rows) for each in by_rank):
                continue
            for index, row in enumerate(rows):
                if not any(_are_close(row, each[kind][index]) for each in by_rank[1:]):
                    raise RuntimeError(_DIFFER.format(kind[0]))

    def _is_untrained(self, parameter: torch.nn.Parameter) -> bool:
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if not is_plain or not parameter.is_floating_point() or parameter.is_meta:
            return False
        # FSDP frees a parameter's memory between passes.
        has_data = parameter.numel() > 0 and parameter.untyped_storage().nbytes() > 0
        return has_data and parameter.grad is None and id(parameter) not in self._trained


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    flat = parameter.detach().flatten()
    return flat[:: len(flat) // _SAMPLES | 1][:_SAMPLES].to("cpu", torch.float32)


def _are_close(first: list[float], second: list[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a, b, rel_tol=1e-2, abs_tol=1e-6) or math.isnan(a) for a, b in pairs)
