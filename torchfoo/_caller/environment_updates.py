"""This module keeps running ranks in sync with the caller's environment.

That covers environment variables, the module search path and the number of threads.
"""

import os
import sys

import torch

from torchfoo._caller.layout import Layout
from torchfoo._errors import LaunchError
from torchfoo._protocol.messages import EnvironmentUpdate
from torchfoo._system import environment
from torchfoo._system.private import cpython


class EnvironmentTracker:
    """This tracks changes to the caller's environment, to send to running ranks before each call.

    Ranks get the whole environment from the caller as they start.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._snapshot = _snapshot()
        self._threads = torch.get_num_threads()
        self._variables = [host.variables(layout.options) for host in layout.hosts]

    def changes(self) -> list[EnvironmentUpdate]:
        """Return one update for each host, or none if nothing has changed since the last check."""
        snapshot = _snapshot()
        threads = torch.get_num_threads()
        if snapshot == self._snapshot and threads == self._threads:
            return []
        new_threads = None if threads == self._threads else threads
        self._snapshot = snapshot
        self._threads = threads
        messages = []
        for index, host in enumerate(self._layout.hosts):
            variables = host.variables(self._layout.options)
            changed = environment.differences(self._variables[index], variables)
            for name in environment.PER_RANK:
                changed.pop(name, None)
            messages.append(EnvironmentUpdate(changed, host.search_path(), new_threads))
            self._variables[index] = variables
        return messages


def _snapshot() -> object:
    """Return a snapshot of the environment that is quick to read and compare.

    It includes the working directory, since `sys.path` may be relative to it.
    """
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise LaunchError(
            "the working directory has been deleted, so the ranks can't enter it. Change to "
            "another with os.chdir"
        ) from None
    return cpython.raw_environment(), list(sys.path), directory
