"""Run a PyTorch function on several devices, and call it like any other function."""

from torchfoo import _imports

with _imports.paused_gc():
    from torchfoo import dist
    from torchfoo._api import Results, launch
    from torchfoo._caller.agents import shutdown
    from torchfoo._errors import LaunchError, WorkerDiedError, WorkerError, WorkerStuckError
    from torchfoo._payload.kept import Kept
    from torchfoo._port_check.check import assert_same_training
    from torchfoo._protocol.messages import VERSION as _VERSION
    from torchfoo._rank.callbacks import on_caller
    from torchfoo._ranks import Ranks
    from torchfoo.dist import *  # noqa: F403

__version__ = _VERSION
__all__ = ["LaunchError", "Results", "WorkerDiedError", "WorkerError", "WorkerStuckError"]
__all__ += ["Kept", "Ranks", "assert_same_training", "dist", "launch", "on_caller", "shutdown"]
__all__ += dist.__all__
