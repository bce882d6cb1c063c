"""The caller's variables, search path and number of threads, which live ranks follow."""

import os
import sys

import torch

from torchfoo._caller.layout import Layout
from torchfoo._protocol.messages import EnvironmentUpdate
from torchfoo._system import environment
from torchfoo._system.private import cpython


class EnvironmentTracker:
    """Ranks take these from the caller as they start. Later calls send what has changed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._summary = _summary()
        self._threads = torch.get_num_threads()
        self._variables = [host.variables(layout.options) for host in layout.hosts]

    def changes(self) -> list[EnvironmentUpdate]:
        """One message for each host, or none if all is as it was when this was last called."""
        summary = _summary()
        threads = torch.get_num_threads()
        if summary == self._summary and threads == self._threads:
            return []
        new_threads = None if threads == self._threads else threads
        self._summary = summary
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


def _summary() -> object:
    """Quick to read and compare. The directory counts, since `sys.path` may be relative to it."""
    return cpython.raw_environment(), list(sys.path), os.getcwd()
