"""This module describes an exception of the user's function for another process."""

import traceback

from torchfoo._errors import is_ours, summarize
from torchfoo._protocol.messages import Effects, Raised, Stage
from torchfoo._protocol.progress import Progress


def describe_error(rank: int, error: BaseException, stage: Stage, quickly: bool = False) -> Raised:
    """Build the `Raised` message for an exception, without torchfoo's outer frames.

    `quickly` leaves out all that might wait for a GPU, such as showing a tensor.
    """
    frames = error.__traceback__
    summary = summarize(error)
    while frames and is_ours(frames.tb_frame):
        frames = frames.tb_next
    if quickly:
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frames), summary]
    else:
        lines = traceback.format_exception(type(error), error, frames)
    return Raised(rank, Progress(rank), Effects(), stage, summary, "".join(lines).rstrip(), None)
