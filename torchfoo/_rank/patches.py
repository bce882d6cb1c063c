"""Every patch that a rank applies to Python or to a library.

The caller's own settings, patches and log handlers are not these: they travel with each call, in
`_packing`. pytest's hook for comparisons is set with each call too, by `CallRunner`.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack

from torchfoo import _imports
from torchfoo._group import waits
from torchfoo._private import torch_runtime
from torchfoo._protocol.messages import RankSetup
from torchfoo._rank import debugger
from torchfoo._rank.connection import RankConnection

Patch = Callable[[RankConnection, RankSetup], None]
_for_good = ExitStack()  # never closed


def _import_dynamo_quickly(connection: RankConnection, setup: RankSetup) -> None:
    _imports.around_import(torch_runtime.DYNAMO, _imports.paused_gc)


def _correct_lightnings_rank(connection: RankConnection, setup: RankSetup) -> None:
    """It reads the rank at import, so a preloaded copy believes that it is rank 0."""
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = setup.rank


def _count_sends_and_receives(connection: RankConnection, setup: RankSetup) -> None:
    _for_good.enter_context(waits.counting())


def _give_subgroups_the_timeout(connection: RankConnection, setup: RankSetup) -> None:
    if setup.subgroups_too:
        _for_good.enter_context(torch_runtime.default_timeout(setup.torch_timeout))


_PATCHES: list[Patch] = [
    _count_sends_and_receives,
    _give_subgroups_the_timeout,
    _import_dynamo_quickly,
    _correct_lightnings_rank,
    debugger.forward_breakpoints,
    debugger.forward_input,
]


def apply(connection: RankConnection, setup: RankSetup) -> None:
    for patch in _PATCHES:
        patch(connection, setup)
