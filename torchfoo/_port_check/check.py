"""Compare a function's gradients on one rank and on several, and say what to do if they differ."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchfoo import _api, _checks
from torchfoo._caller.interface import values_of
from torchfoo._options import LaunchOptions, Options
from torchfoo._payload.call import Call
from torchfoo._port_check.recorder import Difference, Record, record
from torchfoo._system import devices
from torchfoo._system.private import torch_apis
from torchfoo._train import seeds

if TYPE_CHECKING:
    from typing_extensions import Unpack  # Python 3.10 lacks it

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 5e-3  # a GPU's float32 convolutions have 10 bits by default


def assert_same_training(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    steps: int = 3,
    rtol: float | None = None,
    **options: "Unpack[LaunchOptions]",
) -> None:
    """Check that a training function has the same gradients on several ranks as on one.

    The function runs twice in new processes, on copies of its arguments, with the same seed and
    the same kind of device. It needs no GPU. Each run stops at its `steps`-th optimizer step, and
    `save_checkpoint` writes nothing meanwhile.

    Args:
        func: The function, with or without `parallelize`. It may be a generator function.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        steps: How many optimizer steps to compare.
        rtol: The largest norm of a step's difference, over the norm of its gradients. The default
            goes by the narrowest dtype in use: 1e-8 for float64, 1e-3 for float32 (5e-3 on a GPU),
            1e-2 for float16 and 3e-2 for bfloat16.
        **options: Options of `parallelize`. The default `world_size` is 2.

    Raises:
        AssertionError: If the gradients differ, or no optimizer steps. The message has the step,
            the worst parameter, the size of the difference, and the fixes that fit.

    Example:
        >>> def train(data):
        ...     model = tfoo.make_ddp(torch.nn.Linear(4, 1))
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     loader = tfoo.make_loader(data, batch_size=8)
        ...     for batch in loader:
        ...         loss = model(batch.to(tfoo.current_device())).square().mean()
        ...         optimizer.zero_grad()
        ...         (loss * loader.loss_weight).backward()
        ...         optimizer.step()
        >>> tfoo.assert_same_training(train, (torch.randn(30, 4),))
    """
    __tracebackhide__ = True  # for pytest
    torch_apis.require("assert_same_training")
    steps = _checks.integer("steps", steps, 1)
    if rtol is not None and not float(rtol) >= 0:
        raise ValueError(f"rtol must be at least 0, not {rtol!r}")
    call, base = _api.undecorated(_api.checked_call(func, args, kwargs))
    for_one, for_several = _options_for_runs(base, options)
    world_size = for_several.world_size or 2
    saved = seeds.SavedState()  # a seeded caller would go on from where the ranks stop
    try:
        (one,) = _record_runs(for_one, (tuple(call), steps, None, 1))
        if not one.gradients:
            raise AssertionError(
                "the function made no optimizer step, so there is nothing to compare. If it "
                "resumes from the checkpoint of a finished run, give it another path"
            )
        arguments = tuple(call), steps, one.gradients, world_size
        several = _record_runs(for_several, arguments)
    finally:
        saved.restore()
    problem = _find_problem(one, several, _default_rtol(one) if rtol is None else float(rtol))
    if problem:
        raise AssertionError(problem)


def _record_runs(options: Options, arguments: tuple[Any, ...]) -> list[Record]:
    __tracebackhide__ = True
    return values_of(_api.run_on_all(options, Call(record, arguments, {})))


def _options_for_runs(base: Options, given: Mapping[str, Any]) -> tuple[Options, Options]:
    """Return the options for the run on one rank, and for the run on several."""
    if "force" in given:
        raise TypeError("assert_same_training takes no force, since it always starts processes")
    fixed = {"force": True, "in_place": False, "max_restarts": 0}
    one_host = {"launcher": "local", "hostnames": None, "workers_per_host": None}
    own = _api.checked_options(Options(), given)
    world_size = own.world_size or len(own.devices or ()) or 2
    if world_size < 2:
        raise ValueError("assert_same_training needs a world_size of at least 2")
    if own.hostnames or own.workers_per_host:
        raise ValueError("assert_same_training runs on this host, so pass only a world_size")
    gpus = list(own.devices or base.devices or range(devices.usable_count()))
    if own.on_cpu or (base.on_cpu and not own.devices):
        gpus = []

    def for_size(size: int) -> Options:
        # Ranks share GPUs if there are too few, so that both runs have the same kind of device.
        chosen = [gpus[rank % len(gpus)] for rank in range(size)] if gpus else "cpu"
        placed = {"world_size": size, "devices": chosen, "master_port": None}
        return _api.checked_options(base, {**given, **one_host, **placed, **fixed})

    return for_size(1), for_size(world_size)


def _default_rtol(one: Record) -> float:
    tolerances = _TOLERANCES | ({torch.float32: _TF32_TOLERANCE} if one.is_on_gpu else {})
    return max(tolerances.get(dtype.to_real(), 0) for dtype in one.dtypes)


def _find_problem(one: Record, several: list[Record], rtol: float) -> str | None:
    """Return the message for the first step that differs, if one does."""
    world = f"on {len(several)} ranks"
    by_step = zip(*(each.differences for each in several), strict=False)
    for step, by_rank in enumerate(list(by_step)[: len(one.gradients)], 1):
        worst = max(by_rank, key=lambda each: each.size)
        if not worst.size <= rtol:
            fixes = "".join(f"\n- {each}" for each in _advice(one, by_rank))
            return (
                f"{world}, the gradients of optimizer step {step} differ from those on one rank by "
                f"{worst.size:.2g} of their norm, and rtol is {rtol:.2g}. The worst is "
                f"{worst.worst_parameter}.{fixes}"
            )
    for each in several:
        if len(each.differences) != len(one.gradients):
            return (
                f"{world} the function makes {len(each.differences)} optimizer steps, and on one "
                f"rank {len(one.gradients)}. Take the batches from make_loader, whose batch_size "
                "counts all ranks' items"
            )
    return None


def _advice(one: Record, by_rank: Sequence[Difference]) -> list[str]:
    """Return the fixes that fit what the runs have seen."""
    first = by_rank[0]
    if any(abs(each.scale - first.scale) > 1e-6 * first.scale for each in by_rank):
        return ["The ranks' gradients differ from each other. Pass their module to make_ddp."]
    summed = (
        f"The gradient is about 1/{len(by_rank)} as large. If the loss is a sum over the batch, "
        'pass reduction="sum" to make_loader, and multiply the loss by its loss_weight.'
    )
    if first.size_if_summed < 0.2:
        return [summed]
    fixes = [summed] if abs(first.scale * len(by_rank) - 1) < 0.15 else []
    causes = ["BatchNorm"] * one.has_batch_norm + ["random numbers"] * one.draws_in_batches
    if causes and not one.has_micro_batches:
        return [
            *fixes,
            f"A step uses {' and '.join(causes)}, which depend on how a batch is split. Pass "
            "micro_batch_size to make_loader, and loop over step.micro_batches(model).",
        ]
    if one.draws_between_steps:
        fixes.append(
            "Random numbers are drawn outside make_loader's batches, where ranks with one seed get "
            "the same noise. Draw them inside a loader with a micro_batch_size, or give each item "
            "or environment a generator of its own, seeded by its index."
        )
    return [
        *fixes,
        "If the loss is a mean over tokens, or has class weights, pass make_loader a count of what "
        "it divides by.",
        "If it mixes a batch's items, as a contrastive loss or a normalization does, work that out "
        "on loader.gather of them.",
    ]
