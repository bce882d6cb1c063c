"""Run a training function for a few optimizer steps, and note its gradients and what it uses."""

import dataclasses
import gc
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchfoo._system.private import pytorch
from torchfoo._train import containers, seeds, training_state
from torchfoo._train.current_rank import current_device
from torchfoo._train.models import optimizers, sharded

Gradients = list[torch.Tensor | None]  # for each parameter of the optimizer that steps


class Difference(NamedTuple):
    """How one step's gradients differ from one rank's. Sizes are norms over that rank's norm."""

    size: float
    size_if_summed: float  # after multiplying by the world size
    scale: float  # of the gradients themselves
    worst_parameter: str


@dataclasses.dataclass
class Record:
    """What one rank has seen.

    Attributes:
        gradients: Those of each step, in the run on one rank.
        differences: Those of each step, in the run on several.
        dtypes: The floating-point types that were computed in.
    """

    gradients: list[Gradients] = dataclasses.field(default_factory=list)
    differences: list[Difference] = dataclasses.field(default_factory=list)
    dtypes: set[torch.dtype] = dataclasses.field(default_factory=set)
    is_on_gpu: bool = False
    has_batch_norm: bool = False
    has_micro_batches: bool = False
    draws_in_batches: bool = False  # random numbers, while it has a batch from `make_loader`
    draws_between_steps: bool = False  # from generators that start with one state in all ranks


class _StopTraining(BaseException):
    """Ends the user's function, past any `except Exception` of its own."""


def record(
    call: tuple[Any, Any, Any], steps: int, expected: list[Gradients] | None, world_size: int
) -> Record:
    """Run the call in this rank until its `steps`-th step, and compare with any `expected`."""
    func, args, kwargs = call
    recorder = _Recorder(steps, expected, world_size)
    training = training_state.current()
    training.is_checking_port = True
    training.install_hooks()  # ahead of ours, since they may still average a gradient
    seeds.seed_all(0)
    # Compiling would take longer than these few steps, and would hide the modules.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
    with (
        torch.compiler.set_stance("force_eager"),
        register_optimizer_step_pre_hook(recorder.before_step),
        register_module_forward_hook(recorder.after_forward),
        pytorch.observing_clipping(recorder.note_clipping),
        suppress(_StopTraining),
    ):
        training.step_observers.add(recorder)
        result = func(*args, **kwargs)
        for _ in result if inspect.isgenerator(result) else ():
            pass
    return recorder.record


class _Recorder:
    """The hooks that fill a `Record`."""

    def __init__(self, steps: int, expected: list[Gradients] | None, world_size: int) -> None:
        self.record = Record(is_on_gpu=current_device().type != "cpu")
        self._steps_left = steps
        self._expected = None if expected is None else iter(expected)
        self._world_size = world_size
        self._clip_factors: dict[int, float] = {}  # by parameter id, until its next step
        self._user_random_state: seeds.State | None = None  # at the last step

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        device_type = current_device().type
        if torch.is_autocast_enabled(device_type):
            self.record.dtypes.add(torch.get_autocast_dtype(device_type))
        if isinstance(output, torch.Tensor):  # which shows FSDP2's mixed precision
            self.record.dtypes.add(output.dtype)
        self.record.has_batch_norm |= module.training and pytorch.is_local_batch_norm(module)

    def note_clipping(self, parameters: list[Any], max_norm: float, total_norm: Any) -> None:
        """Note the factor that clipping applies, since it would hide a loss of the wrong scale."""
        factor = float(max_norm) / (float(_full_copy(total_norm)) + 1e-6)  # as torch computes it
        if 0 < factor < 1:
            for key in map(id, parameters):  # a loop may clip one layer, and then the whole model
                self._clip_factors[key] = factor * self._clip_factors.get(key, 1)

    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note who has drawn random numbers, before the step reseeds the generators."""
        iterations = training_state.current().iterations
        batch = iterations.newest.batch if iterations.newest else None
        if batch:
            self.record.has_micro_batches |= batch.is_micro or batch.id_in_step is None
            self.record.draws_in_batches |= seeds.has_drawn_since_seeding()
        before, self._user_random_state = self._user_random_state, iterations.user_random_state()
        self.record.draws_between_steps |= bool(
            before and not before.equals(self._user_random_state)
        )

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if pytorch.is_in_nested_step() or not training_state.current().may_average():
            return None
        parameters = optimizers.parameters_in(optimizer.param_groups)
        for parameter in parameters:
            if parameter.is_cpu and not containers.is_dtensor(parameter) and parameter.is_shared():
                parameter.data = parameter.data.clone()  # the caller's has the same memory
        closure = optimizers.closure_among(args, kwargs)
        if closure is None:
            return self._note_gradients(parameters)
        return optimizers.with_closure(args, kwargs, self._noting(closure, parameters))

    def _noting(self, closure: Callable[..., Any], parameters: list[Any]) -> Callable[..., Any]:
        """Wrap a closure, so that the gradients of its first call are noted."""
        pending = [parameters]

        def noting(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if pending:
                self._note_gradients(pending.pop())
            return loss

        return noting

    @torch.no_grad()
    def _note_gradients(self, parameters: list[Any]) -> None:
        factors = [self._clip_factors.pop(id(each), 1) for each in parameters]
        found = [
            None if each.grad is None else _full_copy(each.grad) / factor
            for each, factor in zip(parameters, factors, strict=True)
        ]
        self.record.dtypes.update(each.dtype for each in parameters)
        if self._expected is None:
            self.record.gradients.append(found)
        else:
            expected = next(self._expected, [])
            self.record.differences.append(_compare(parameters, found, expected, self._world_size))
            # Both runs go on from the same weights. Adam would otherwise amplify their rounding.
            rows = zip(parameters, factors, found, expected, strict=False)
            for parameter, factor, own, reference in rows:
                fits = own is not None and reference is not None and own.shape == reference.shape
                if fits and not parameter.grad.is_sparse:
                    sharded.fill(parameter.grad, reference * factor)  # type: ignore[arg-type, operator]
        self._steps_left -= 1
        if not self._steps_left:
            raise _StopTraining


def _full_copy(gradient: torch.Tensor) -> torch.Tensor:
    full = sharded.gather(gradient) if containers.is_dtensor(gradient) else gradient
    return full.detach().to("cpu", copy=True).to_dense()


def _compare(
    parameters: list[Any], found: Gradients, expected: Gradients, world_size: int
) -> Difference:
    if len(found) != len(expected):
        return Difference(torch.inf, torch.inf, 1, "an optimizer that has other parameters")
    rows = []
    for pair in zip(found, expected, strict=True):
        own, reference = map(_widened, pair)
        parts = own - reference, own * world_size - reference, own, reference
        rows.append([float(each.norm()) for each in parts])
    norms = torch.tensor(rows, dtype=torch.double)
    if not norms[:, -1].isfinite().all():  # a gradient scaler skips this step, as it should
        return Difference(0, 0, 1, "")
    totals = norms.norm(dim=0)
    size, size_if_summed, scale, _ = (totals / totals[-1].clamp(min=1e-30)).tolist()
    return Difference(size, size_if_summed, scale, _name_of(parameters[int(norms[:, 0].argmax())]))


def _widened(gradient: torch.Tensor | None) -> torch.Tensor:
    if gradient is None:
        return torch.zeros((), dtype=torch.double)
    return gradient.to(torch.promote_types(gradient.dtype, torch.double))


def _name_of(parameter: torch.Tensor) -> str:
    """Return the parameter's name in the outermost module that has it."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    complete = (each for each in modules if hasattr(each, "training"))  # its `__init__` has run
    named = (pair for each in complete for pair in each.named_parameters())
    names = [name for name, each in named if each is parameter]
    return max(names, key=len, default=f"a parameter of shape {tuple(parameter.shape)}")
