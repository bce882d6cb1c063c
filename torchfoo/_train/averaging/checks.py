"""Find the mistakes that would let the ranks' weights differ, by comparing settings and samples.

A sample from a GPU is compared once it has reached the host in every rank, which is usually a step
later. So the host doesn't wait for the GPU.
"""

import enum
import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train.averaging.tracking import Name, Tracked
from torchfoo._train.current_rank import current_device
from torchfoo._train.models.optimizers import all_optimizers

_STEPS_WITH_ALL_WEIGHTS = 3  # of each optimizer. A warm-up's first step may change nothing.
_WEIGHTS_PER_STEP = 8  # after those steps, the weights are sampled in rotation
_NUMBERS_PER_TENSOR = 16
_MAX_PENDING = 4  # samples that are on their way from the GPU


class Mistake(enum.Enum):
    """What it means if a sampled tensor differs between ranks, with the error's text."""

    DRIFT = (
        "the ranks' weights have drifted apart in {}, although their gradients were averaged. "
        "Likely causes are a change to the weights or their gradients that depends on the rank's "
        "own batch or random numbers, an embedding's max_norm, and weights or optimizer state that "
        "only some ranks have loaded. After loading weights, call make_ddp again"
    )
    ASSIGNED = (
        "the gradient of {} differs between ranks at optimizer.step(), since it was assigned, and "
        "not left by backward(). make_ddp never saw it, so average it with tfoo.all_reduce"
    )
    OUTSIDE = (
        "the optimizer also trains {}, which is in no module that was passed to make_ddp. Nothing "
        "averages its gradient, so each rank would train a copy of its own. Put it in the model, "
        "or pass its module to make_ddp"
    )


# A label says what was sampled: the name of a `Mistake`, and what tells the tensor from others.
Label = tuple[str, Name]
# These are some of a tensor's values as float64 bytes, and the precision of its dtype.
Values = tuple[bytes, float]
Sample = dict[Label, Values]


class _PendingSample(NamedTuple):
    """A sample that may still be on its way from the GPU."""

    labels: list[tuple[Label, int, float]]  # each with its number of values, and its precision
    values: devices.Readback
    is_from_optimizer: bool


class Checker:
    """Takes samples of weights and gradients, and compares them with the other ranks'."""

    def __init__(self) -> None:
        self.compares_weights = True
        self._pending = deque[_PendingSample]()
        self._steps = weakref.WeakKeyDictionary[Any, int]()  # by optimizer or averager
        self._samples_taken = 0
        self._compared_gradients: set[Label] = set()

    def take_sample(
        self, stepper: object, weights: list[Tracked], gradients: dict[Label, torch.Tensor]
    ) -> None:
        """Sample some of the `weights` that `stepper` updates, and all of these `gradients`."""
        self._samples_taken += 1
        # Waiting once for the GPU lets a mistake fail before it has changed any weight.
        waits = not gradients.keys() <= self._compared_gradients
        if devices.is_capturing() or (len(self._pending) >= _MAX_PENDING and not waits):
            return
        self._compared_gradients.update(gradients)
        step = self._steps[stepper] = self._steps.get(stepper, 0) + bool(weights)
        if not self.compares_weights:
            weights = []
        elif step > _STEPS_WITH_ALL_WEIGHTS:
            turns = math.ceil(len(weights) / _WEIGHTS_PER_STEP) or 1
            weights = weights[step % turns :: turns]
        weights = [each for each in weights if _can_sample(each.ref())]
        with torch.no_grad():
            rows = {
                (Mistake.DRIFT.name, each.name): _sample_of(each.ref(), step) for each in weights
            }
            rows |= {label: _summary_of(each, step) for label, each in gradients.items()}
            labels = [(label, len(row), torch.finfo(row.dtype).eps) for label, row in rows.items()]
            values = _join(list(rows.values()))
        readback = devices.Readback(values.cpu() if waits else values)
        self._pending.append(
            _PendingSample(labels, readback, isinstance(stepper, torch.optim.Optimizer))
        )

    def arrived_samples(self) -> list[Sample]:
        """Return the oldest samples, as far as they have reached the host."""
        samples: list[Sample] = []
        for labels, values, _ in () if devices.is_capturing() else self._pending:
            if not values.is_ready():
                break
            data = values.value.numpy().tobytes()
            samples.append({})
            start = 0
            for label, count, precision in labels:
                samples[-1][label] = data[start : start + 8 * count], precision
                start += 8 * count
        return samples

    def compare(self, by_rank: Sequence[list[Sample]]) -> None:
        """Raise the error that fits, if the ranks' `arrived_samples` differ."""
        for first, *others in zip(*by_rank, strict=False):
            must_agree = self._pending.popleft().is_from_optimizer or pytorch.has_full_graph_step()
            for other in others:
                # With an optimizer, ranks may perturb the weights for a pass, and restore them.
                if other != first and (must_agree or not all_optimizers()):
                    self._compare_two(first, other)

    def _compare_two(self, first: Sample, second: Sample) -> None:
        # The last bits may differ between unlike GPUs, or with stochastic rounding.
        tolerance = 8 * math.sqrt(self._samples_taken)
        for label in first:  # ranks may split the weights among their optimizers
            if label in second and differ(first[label], second[label], tolerance):
                raise _error_for(label)

    def forget_samples(self) -> None:
        """Drop what a failed call may have left in some ranks only."""
        self._pending.clear()
        self._steps.clear()
        self._compared_gradients.clear()


def _error_for(label: Label) -> RuntimeError:
    mistake, (_, path) = label
    return RuntimeError(f"make_ddp: {Mistake[mistake].value.format(path)}")


def require_same_labels(by_rank: Sequence[list[Label]]) -> None:
    """Raise the error that fits, if only some ranks have a gradient that nothing has averaged."""
    for labels in by_rank[1:]:
        for label in sorted(set(labels) ^ set(by_rank[0])):
            raise _error_for(label)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _sample_of(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """Return evenly spaced values of the tensor, at different offsets in each step."""
    flat = _as_real(tensor).reshape(-1)
    spacing = max(len(flat) // _NUMBERS_PER_TENSOR, 1)
    return flat[step % spacing :: spacing]


def _summary_of(gradient: torch.Tensor, step: int) -> torch.Tensor:
    """Return some values and the norm, since most of an embedding's gradient is zero."""
    return torch.cat([_sample_of(gradient, step), _as_real(gradient).norm()[None]])


def _join(rows: list[torch.Tensor]) -> torch.Tensor:
    if not rows:
        return torch.empty(0, device=devices.CPU)
    if len({row.get_device() for row in rows}) > 1:
        rows = [row.to(current_device(), non_blocking=True) for row in rows]
    return torch.cat(rows).double()


def values_of(tensor: torch.Tensor) -> Values:
    """Return a sample of the tensor at once, which waits for its GPU."""
    row = _sample_of(tensor.detach(), step=0)
    return row.to(devices.CPU, torch.double).numpy().tobytes(), torch.finfo(row.dtype).eps


def differ(first: Values, second: Values, tolerance: float = 8) -> bool:
    """Return whether two samples differ by more than `tolerance` roundings."""
    ours, theirs = (numpy.frombuffer(data) for data, _ in (first, second))
    if ours.shape != theirs.shape:
        return True
    _, precision = first
    with numpy.errstate(all="ignore"):
        return bool((abs(ours - theirs) > tolerance * precision * abs(ours).max(initial=0)).any())


def _can_sample(parameter: Any) -> bool:
    """Return whether this is an ordinary dense parameter of floating-point or complex numbers."""
    if type(parameter) is not torch.nn.Parameter or parameter.is_meta:
        return False
    return parameter.layout == torch.strided and parameter.requires_grad


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Return the settings of each parameter group that are plain numbers, such as `lr`."""
    names = getattr(optimizer, "defaults", ())
    groups = []
    for group in optimizer.param_groups:
        settings = {}
        for name in names:
            value = group.get(name)
            if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1:
                value = value.item()
            if isinstance(value, int | float):
                settings[name] = value
            elif type(value) is tuple and all(isinstance(each, int | float) for each in value):
                settings |= {f"{name}[{index}]": each for index, each in enumerate(value)}
        groups.append(settings)
    return groups


def require_same_settings(by_rank: dict[int, list[dict[str, Any]]]) -> None:
    """Raise an error if the ranks' `settings_of` an optimizer differ by more than rounding."""
    for rank, groups in list(by_rank.items())[1:]:
        for ours, theirs in zip(by_rank[0], groups, strict=False):
            for name in ours:
                if abs(ours[name] - theirs.get(name, ours[name])) > 1e-12 * abs(ours[name]):
                    raise RuntimeError(
                        f"make_ddp: the optimizer's {name} differs between ranks: rank 0 has "
                        f"{ours[name]}, and rank {rank} has {theirs[name]}. If a scheduler goes "
                        "by the loss, as in scheduler.step(loss), pass it tfoo.all_reduce(loss)"
                    )
