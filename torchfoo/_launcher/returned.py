"""This module packs a step's value under a launcher, so that a model keeps its identity.

A model that was passed in and is returned is the same object. Each process keeps its own rank's
state. But all must get the same value, so a model that rank 0 returns takes rank 0's `state_dict()`
in the others.
"""

from typing import Any

import torch

from torchfoo._payload.pickling import payloads, reducers
from torchfoo._payload.pickling.checks import naming_failure
from torchfoo._payload.pickling.pickler import KeyedPickler
from torchfoo._payload.pickling.reducers import Purpose
from torchfoo._protocol.messages import Payload
from torchfoo._rank.invocation import Invocation


def models_of(running: Invocation) -> list[torch.nn.Module]:
    """Return the models among a call's arguments, or none if the call isn't `in_place`."""
    _, args, kwargs = running.call
    arguments = [*args, *kwargs.values()] if running.mode.in_place else []
    return [each for each in arguments if isinstance(each, torch.nn.Module)]


class _Models:
    """This gives the pickler a key for each of the call's models, which is its index."""

    def __init__(self, models: list[torch.nn.Module]) -> None:
        self._models = models
        self._indices = {id(model): index for index, model in enumerate(models)}
        self.seen: dict[int, torch.nn.Module] = {}

    def key_of(self, obj: Any) -> int | None:
        """Return the index of `obj` if it is one of the models, and record that it was seen."""
        index = self._indices.get(id(obj))
        if index is not None:
            self.seen[index] = obj
        return index

    def for_probe(self) -> "_Models":
        """Return a fresh copy for a trial pickling, which leaves this one's `seen` unchanged."""
        return _Models(self._models)


def pack(value: Any, running: Invocation, rank: int) -> Payload | None:
    """Pack this rank's value, or return `None` if no other rank needs it."""
    if rank > 0 and not running.mode.gather:
        return None
    if rank > 0 or not models_of(running):
        return Payload(payloads.serialize(value))
    models = _Models(models_of(running))
    pickler = KeyedPickler(Purpose.FROM_RANK, keys=models)
    with naming_failure([("the result", value)], pickler):
        pickler.dump(value)
        unsharded = {index: model for index, model in models.seen.items() if not _is_sharded(model)}
        pickler.dump({index: model.state_dict() for index, model in unsharded.items()})
    return Payload(payloads.to_bytes(payloads.pack(pickler)))


def _is_sharded(model: torch.nn.Module) -> bool:
    return any(reducers.is_sharded(type(each)) for each in (*model.modules(), *model.parameters()))


def unpack(sent: Payload, running: Invocation, rank: int) -> Any:
    """Unpack a value, and load rank 0's state into this rank's copies of the models in it."""
    models = models_of(running)
    value, *states = payloads.unpack(sent, find=models.__getitem__).parts
    if states and rank > 0:  # rank 0's own models have that state
        for index, state in states[0].items():
            models[index].load_state_dict(state, strict=False)
    return value
