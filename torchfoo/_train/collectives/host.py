"""Exchange small Python values between the ranks on the CPU, over a dedicated gloo group.

Through nccl a value would wait for all work that is queued on the GPU. torch's own `all_gather`
and `all_reduce` on gloo are rings, which take N steps for N ranks. This is the dissemination
algorithm of Hensgen, Finkel and Manber, which takes O(log N) rounds of sends and receives.
"""

import enum
import math
import pickle
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._protocol.progress import AVERAGING_TAG
from torchfoo._system import cpu_cores, torch_output
from torchfoo._system.private import pytorch
from torchfoo._system.process_group import can_communicate

_FAN_OUT = 8  # each round multiplies the number of ranks that a rank has heard of by this
_FIRST_PART = 4096  # bytes. A longer message sends its rest separately.
_HEADER = 8  # bytes, which give the message's length

_groups = weakref.WeakKeyDictionary[Any, Any]()  # by the default group


class Channel(enum.IntEnum):
    """A message tag. Each channel keeps its own order, so a loader may run in another thread."""

    AVERAGING = AVERAGING_TAG
    LOADER = AVERAGING_TAG + 1


def group() -> Any:
    """Return the gloo group. The first call is a collective, which makes it."""
    world: Any = dist.group.WORLD
    if world not in _groups:
        seconds = min(map(pytorch.timeout_of, pytorch.backends(world)), default=math.inf)
        timeout = None if seconds == math.inf else timedelta(seconds=seconds)
        # torch 2.8's gloo prints a line for each rank. stderr stays free, for naming a hang.
        with torch_output.dropped(1), cpu_cores.starting_batch_threads():
            _groups[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _groups[world]


def distinct(value: Any, channel: Channel) -> dict[int, Any]:
    """Return the distinct values that the ranks have given, by the lowest rank that gave each.

    Equal values travel as one, so messages stay short when ranks agree. This is a collective.
    """
    found = {_lowest(ranks): data for data, ranks in _exchange(value, channel).items()}
    return {rank: pickle.loads(found[rank]) for rank in sorted(found)}


def gather(value: Any, channel: Channel = Channel.LOADER) -> list[Any]:
    """Return every rank's value, by rank. This is a collective."""
    if not can_communicate():
        return [value]
    values = [None] * dist.get_world_size()
    for data, ranks in _exchange(value, channel).items():
        shared = pickle.loads(data)
        while ranks:
            values[_lowest(ranks)] = shared
            ranks &= ranks - 1
    return values


def is_own_group(candidate: Any) -> bool:
    """Return whether this is the group that `group` has made."""
    return candidate in _groups.values()


def group_for(device: torch.device) -> Any:
    """Return the quickest group for tensors on this device, with `None` for the default one."""
    return group() if device.type == "cpu" and "cpu:gloo" in dist.get_backend_config() else None


def _lowest(ranks: int) -> int:
    return (ranks & -ranks).bit_length() - 1


def _exchange(value: Any, channel: Channel) -> dict[bytes, int]:
    """Return each distinct pickle, with a bit mask of the ranks that gave it."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    known = {pickle.dumps(value): 1 << rank}
    reach = 1  # this rank has heard of this many ranks, itself and those before it
    while reach < size:
        distances = range(reach, min(reach * _FAN_OUT, size), reach)
        targets = [(rank + distance) % size for distance in distances]
        sources = [(rank - distance) % size for distance in distances]
        for message in _send_and_receive(pickle.dumps(known), targets, sources, int(channel)):
            for data, ranks in pickle.loads(message).items():
                known[data] = known.get(data, 0) | ranks
        reach *= _FAN_OUT
    return known


def _send_and_receive(
    message: bytes, targets: list[int], sources: list[int], tag: int
) -> list[bytearray]:
    """Send `message` to each of `targets`, and return one message from each of `sources`."""
    gloo = group()

    def receive(buffer: bytearray, source: int) -> Any:
        return gloo.recv([torch.frombuffer(buffer, dtype=torch.uint8)], source, tag)

    def send(buffer: bytearray) -> list[Any]:
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        return [gloo.send([tensor], target, tag) for target in targets]

    whole = bytearray(len(message).to_bytes(_HEADER, "big") + message).ljust(_FIRST_PART)
    parts = [bytearray(_FIRST_PART) for _ in sources]
    receiving = list(map(receive, parts, sources))
    sending = send(whole[:_FIRST_PART])
    if len(whole) > _FIRST_PART:
        sending += send(whole[_FIRST_PART:])
    messages = []
    for work, part, source in zip(receiving, parts, sources, strict=True):
        work.wait()
        rest = bytearray(max(_HEADER + int.from_bytes(part[:_HEADER], "big") - _FIRST_PART, 0))
        if rest:
            receive(rest, source).wait()
        messages.append(part[_HEADER:] + rest)
    for work in sending:
        work.wait()
    return messages
