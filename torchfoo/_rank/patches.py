"""Every patch that a rank applies to Python or to a library.

The caller's own settings, patches and log handlers are not these: they travel with each call, in
`_packing`.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torchfoo import _imports
from torchfoo._group import operations
from torchfoo._group.helpers import current_device
from torchfoo._private import pytest_hooks, torch_runtime
from torchfoo._protocol.requests import Callback, Compare
from torchfoo._rank import debugger, notebook
from torchfoo._rank.connection import Rank
from torchfoo._world import callbacks

Patch = Callable[[Rank], None]
_for_good = ExitStack()  # never closed


def _count_sends_and_receives(rank: Rank) -> None:
    _for_good.enter_context(operations.counting_messages())


@functools.cache
def track_collectives() -> None:
    """From the rank's first generator on."""
    _for_good.enter_context(operations.tracking_collectives())


def _give_subgroups_the_timeout(rank: Rank) -> None:
    if rank.setup.subgroups_too:
        _for_good.enter_context(torch_runtime.default_timeout(rank.setup.torch_timeout))


def _import_dynamo_quickly(rank: Rank) -> None:
    _imports.around_import(torch_runtime.DYNAMO, _imports.paused_gc)


def _correct_lightnings_rank(rank: Rank) -> None:
    """It reads the rank at import, so a preloaded copy believes that it is rank 0."""
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = rank.setup.rank


def _forward_on_caller(rank: Rank) -> None:
    def call_in_caller(token: callbacks.Token, args: Any, kwargs: Any) -> Any:
        reply = rank.connection.ask(Callback(token, rank.opener.pack((args, kwargs))))
        if reply is None:
            raise RuntimeError("the caller didn't answer, as the call is being stopped")
        returned, value = reply[0], rank.opener.unpack(reply[1], current_device())
        if not returned:
            raise value
        return value

    callbacks.forward = call_in_caller


def _forward_pytests_comparisons(rank: Rank) -> None:
    def explain(*operands: Any) -> str | None:
        with suppress(Exception):
            return rank.connection.ask(Compare(rank.opener.pack(operands)))
        return None

    pytest_hooks.set_pytest_explainer(explain)


AT_START: list[Patch] = [
    _count_sends_and_receives,
    _give_subgroups_the_timeout,
    _import_dynamo_quickly,
    _correct_lightnings_rank,
    _forward_on_caller,
    debugger.forward_breakpoints,
    debugger.forward_input,
    notebook.forward_display,
]
BEFORE_EACH_CALL: list[Patch] = [_forward_pytests_comparisons]  # opening it may import pytest


def apply(patches: list[Patch], rank: Rank) -> None:
    for patch in patches:
        patch(rank)
