"""Run a PyTorch function on several devices, and call it like any other function."""

from torchfoo import _imports

with _imports.paused_gc():
    from torchfoo import dist
    from torchfoo._api import Results, launch
    from torchfoo._caller.pool import shutdown
    from torchfoo._errors import LaunchError, WorkerDiedError, WorkerError, WorkerStuckError
    from torchfoo.dist import *  # noqa: F403

__all__ = ["LaunchError", "Results", "WorkerDiedError", "WorkerError", "WorkerStuckError"]
__all__ += ["dist", "launch", "shutdown"]
__all__ += dist.__all__
