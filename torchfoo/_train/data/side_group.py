"""A gloo group of all ranks, made at first need.

Through nccl, a number would have to wait for the GPU's queue. And a thread that reads batches ahead
would mix its collectives with DDP's, on any backend.
"""

import weakref
from typing import Any

import torch.distributed as dist

from torchfoo._system import chatter
from torchfoo._system.process_group import can_communicate

_groups = weakref.WeakKeyDictionary[Any, Any]()  # by the default group


def _group() -> Any:
    world = dist.group.WORLD
    if world not in _groups:
        # torch 2.8's gloo prints a line for each rank. stderr stays free, for naming a hang.
        with chatter.dropped(1):
            group: Any = dist.new_group(backend="gloo")
        _groups[world] = group
    return _groups[world]


def gather(value: Any) -> list[Any]:
    if not can_communicate() or dist.get_world_size() == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _group())
    return values


def broadcast(value: Any, src: int) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src, _group())
    return box[0]
