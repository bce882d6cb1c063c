"""Have the ranks tell each other what they are about to do, without waiting for a GPU."""

import enum
from typing import Any

from torchfoo._errors import attach_or_warn
from torchfoo._train.collectives import host

_FIX = (
    "Every rank must make the same backward passes and optimizer steps, so don't skip one. Wrap "
    "any that only some ranks make in tfoo.no_sync(model). A backward pass counts only if it "
    "reaches one of the model's parameters, so in place of a constant loss use 0 * model(x).sum()"
)


class Phase(enum.Enum):
    """What a rank is doing when it exchanges a report."""

    MAKE_DDP = "make_ddp"
    BACKWARD = "a backward pass"
    STEP = "an optimizer step"


def exchange(phase: Phase, batch: object, report: Any) -> dict[int, Any]:
    """Return the ranks' distinct reports, by the lowest rank that gave each.

    Args:
        phase: What this rank is doing.
        batch: Names the loader's batch that this rank is working on, or is `None`.
        report: Any value that can be pickled.

    Raises:
        RuntimeError: In every rank, if they differ in `phase` or `batch`.
    """
    try:
        found = host.distinct((phase.value, batch, report), host.Channel.AVERAGING)
    except RuntimeError as error:  # gloo's, when a rank has left or has timed out
        attach_or_warn([f"This rank was waiting for the others in {phase.value}. {_FIX}."], error)
        raise
    first_doing, first_batch, _ = found[0]
    for rank, (doing, its_batch, _) in found.items():
        if doing != first_doing:
            difference = f"rank 0 is in {first_doing}, while rank {rank} is in {doing}"
        elif its_batch != first_batch and None not in (its_batch, first_batch):
            difference = f"ranks 0 and {rank} are in {doing} for different batches of the loader"
        else:
            continue
        raise RuntimeError(
            f"make_ddp: the ranks have made different numbers of backward passes or optimizer "
            f"steps: {difference}. {_FIX}"
        )
    return {rank: report for rank, (_, _, report) in found.items()}
