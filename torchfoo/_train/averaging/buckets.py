"""Average gradients in place, with asynchronous all-reduces of a few large buckets."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfoo._system.private import pytorch
from torchfoo._train.collectives import host, transfer
from torchfoo._train.collectives.basic import all_gather

BUCKET_BYTES = 25 << 20  # as in torch's DDP
# A gradient of this size is a bucket by itself, and isn't copied. Copies on a GPU are faster.
_LARGE_BYTES = 2 << 20
_LARGE_GPU_BYTES = 8 << 20
_MAX_COPIES = 2  # the copied buckets that may be in flight, which bounds the extra memory


class _Bucket(NamedTuple):
    """An all-reduce in flight. `gradients` is empty if `flat` is a gradient's own memory."""

    work: Any
    flat: torch.Tensor
    gradients: list[torch.Tensor]


class Reduction:
    """The all-reduces of one backward pass."""

    def __init__(self) -> None:
        self._copied = deque[_Bucket]()
        self._in_place: list[_Bucket] = []

    @torch.no_grad()
    def start(self, gradients: list[torch.Tensor]) -> None:
        """Start averaging these dense gradients, which every rank must list in the same order."""
        world_size = dist.get_world_size()
        for members in _cut_into_buckets(gradients):
            device = transfer.backend_device(members[0].device)
            is_in_place = len(members) == 1 and _can_reduce_in_place(members[0], device)
            if not is_in_place and len(self._copied) == _MAX_COPIES:
                _finish(self._copied.popleft())
            flat = pytorch.flatten(members).to(device).resolve_conj()
            flat.div_(world_size)  # ahead of the sum, which could overflow in float16
            work = dist.all_reduce(flat, group=host.group_for(device), async_op=True)
            if is_in_place:
                self._in_place.append(_Bucket(work, flat, []))
            else:
                self._copied.append(_Bucket(work, flat, members))

    @torch.no_grad()
    def finish(self) -> None:
        """Wait until the gradients hold their means. On a GPU it is the stream that waits."""
        while self._copied:
            _finish(self._copied.popleft())
        while self._in_place:
            _finish(self._in_place.pop())


def _can_reduce_in_place(gradient: torch.Tensor, device: torch.device) -> bool:
    return gradient.is_contiguous() and gradient.device == device and not gradient.is_conj()


def _cut_into_buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Group the gradients by dtype and type of device, in buckets of at most `BUCKET_BYTES`."""
    filling: dict[object, list[torch.Tensor]] = {}
    room: dict[object, int] = {}
    for gradient in gradients:
        size = gradient.nbytes
        if size >= (_LARGE_BYTES if gradient.is_cpu else _LARGE_GPU_BYTES):
            yield [gradient]
            continue
        kind = gradient.dtype, gradient.get_device()
        if size > room.get(kind, -1):
            if kind in filling:
                yield filling[kind]
            filling[kind] = []
            room[kind] = BUCKET_BYTES
        filling[kind].append(gradient)
        room[kind] -= size
    yield from filling.values()


def _finish(bucket: _Bucket) -> None:
    work, flat, gradients = bucket
    work.wait()
    if gradients:
        pytorch.unflatten_into(gradients, flat)
        if flat.is_cuda:  # the backward pass may have allocated it on another stream
            flat.record_stream(torch.accelerator.current_stream(flat.device))


def average_sparse(gradient: torch.Tensor | None) -> torch.Tensor:
    """Return the mean of the ranks' sparse gradients. nccl has no all-reduce for those."""
    own = None if gradient is None else gradient.detach().coalesce()
    first, *others = (each for each in all_gather(own) if each is not None)
    return (sum(others, first) / dist.get_world_size()).coalesce()
