"""This module tracks what is rank-specific in the caller's objects: data shares and averaging.

A call's state comes back from rank 0, and goes to every rank with the next call. These would
then be rank 0's in all of them.
"""

import weakref
from collections.abc import Container, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch

from torchfoo._system.private import cpython, pytorch

# The modules whose gradients an earlier call has averaged, by id. A later call has to ask again.
once_averaged = weakref.WeakValueDictionary[int, torch.nn.Module]()
_recording: list["ShardResults"] = []


class ShardResults:
    """This records what `shard` has returned in one call, and keeps none of it alive for long."""

    def __init__(self) -> None:
        self._weak = weakref.WeakValueDictionary[int, Any]()
        self._strong: dict[int, Any] = {}  # a list takes no weak reference
        self.ids: set[int] = set()  # a quick first test. It has those of dead ones too.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the results of `shard` during this block."""
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def add(self, whole: Sized, share: Sized) -> None:
        """Record a share, unless it is as long as the whole."""
        if len(share) == len(whole):
            return
        for key in cpython.unreferenced(self._strong, self._strong.values()):
            del self._strong[key]
        try:
            self._weak[id(share)] = share
        except TypeError:
            self._strong[id(share)] = share
        self.ids.add(id(share))

    def is_share(self, value: object) -> bool:
        """Return whether this very object is a recorded share."""
        return id(value) in self._weak or id(value) in self._strong


def note_share(whole: Sized, share: Sized) -> None:
    """Tell every `ShardResults` that is recording of a result of `shard`."""
    for shares in _recording:
        shares.add(whole, share)


def note_averaged(module: torch.nn.Module) -> torch.nn.Module:
    """Note that a call has averaged this module's gradients, here or in a rank, and return it."""
    once_averaged[id(module)] = module
    return module


def is_trained_unaveraged(
    module: torch.nn.Module, parameters: list[Any], taken_over: Container[int]
) -> bool:
    """Return whether a step of these parameters trains the module, with no DDP or FSDP in charge.

    `taken_over` has the ids of the modules that torch's DDP has wrapped.
    """
    trained = {id(each) for each in parameters if each.grad is not None}
    return any(
        not trained.isdisjoint(map(id, part.parameters(recurse=False)))
        for part in module.modules()
        if id(part) not in taken_over and not pytorch.is_fsdp_managed(part)
    )
