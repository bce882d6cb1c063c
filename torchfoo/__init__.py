"""Run a PyTorch function on several devices, and call it like any other function."""

from . import _imports

with _imports.paused_gc():
    from . import dist
    from ._api import Results, launch
    from ._errors import LaunchError, WorkerDiedError, WorkerError, WorkerStuckError
    from ._link import shutdown
    from .dist import *  # noqa: F403

__all__ = ["LaunchError", "Results", "WorkerDiedError", "WorkerError", "WorkerStuckError"]
__all__ += ["dist", "launch", "shutdown"]
__all__ += dist.__all__
