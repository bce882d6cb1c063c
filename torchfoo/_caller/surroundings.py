"""The caller's variables, `sys.path` and thread count, for ranks that outlive one call."""

import os
import sys

import torch

from torchfoo._caller.layout import Layout
from torchfoo._cluster import environment
from torchfoo._private import cpython
from torchfoo._protocol.messages import Surroundings


class SurroundingsTracker:
    """Ranks take these from the caller as they start. Later calls send what has changed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._summary, self._threads = _summary(), torch.get_num_threads()
        self._variables = [host.variables(layout.options) for host in layout.hosts]

    def changes(self) -> list[Surroundings]:
        """One message for each host, or none if all is as it was when this was last called."""
        summary, threads = _summary(), torch.get_num_threads()
        if (summary, threads) == (self._summary, self._threads):
            return []
        new_threads = None if threads == self._threads else threads
        self._summary, self._threads = summary, threads
        messages = []
        for index, host in enumerate(self._layout.hosts):
            env = host.variables(self._layout.options)
            changed = environment.differences(self._variables[index], env)
            shared = {n: v for n, v in changed.items() if n not in environment.PER_RANK}
            messages.append(Surroundings(shared, host.search_path(), new_threads))
            self._variables[index] = env
        return messages


def _summary() -> object:
    """Quick to read and compare. The directory counts, since `sys.path` may be relative to it."""
    return cpython.raw_environment(), list(sys.path), os.getcwd()
