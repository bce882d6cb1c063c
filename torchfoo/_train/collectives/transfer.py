"""This module moves bytes and objects between ranks in chunks, since nccl needs them on a GPU.

An object moves as buffers: its pickle, and then its tensors' and arrays' memory, uncopied.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import unserializable_hook

from torchfoo._errors import WorkerStuckError, attach_or_warn, describe_mismatch, users_line, warn
from torchfoo._system.devices import CPU, Readback, as_tensor, scratch
from torchfoo._system.private import pytorch
from torchfoo._system.process_group import can_communicate, group_info
from torchfoo._train.current_rank import current_device

Buffer = torch.Tensor | memoryview  # of bytes, in one dimension

_CHUNK = 8 << 20
_MIN_UNPADDED_BYTES = 1 << 17  # bytes; shorter parts travel faster padded, all in one
_SLOT = 256  # bytes for each rank in `gather_small`'s one collective
_MAGIC = b"tfoo"  # starts a slot. Four bytes of length follow, and then the data.
Layout = list[tuple[int, str | None]]  # each buffer's size and, for a tensor's, its type of device
_unchecked = deque[tuple[Readback, str, Callable[[list[Any]], object], str]]()


def rank_and_size() -> tuple[int, int]:
    """Return the rank and the world size that collectives see.

    With no group that is a world of one, whatever a launcher's variables say.
    """
    return (dist.get_rank(), dist.get_world_size()) if can_communicate() else (0, 1)


def backend_device(device: torch.device) -> torch.device:
    """Return the device on which the group's backend needs a tensor that is now on `device`."""
    config = dist.get_backend_config()
    if device.type != "cpu" and device == current_device() and f"{device.type}:" in config:
        return device
    if "cpu:" in config:
        return CPU
    return current_device()


def count_collectives() -> int:
    """Return how many collectives this rank has posted to the default group."""
    return sum(map(pytorch.sequence_number, pytorch.backends(dist.group.WORLD)))


def broadcast_bytes(data: Any, src: int, group: Any = None) -> memoryview:
    """Give every rank the bytes of rank `src`. `group` may be a bare gloo group."""
    size = memoryview(bytearray(len(data).to_bytes(8, "big")))
    broadcast_into([size], src, group)
    rank = rank_and_size()[0] if group is None else group.rank()
    buffer = memoryview(data) if rank == src else memoryview(bytearray(int.from_bytes(size, "big")))
    broadcast_into([buffer], src, group)
    return buffer


def broadcast_into(buffers: Sequence[Buffer], src: int, group: Any = None) -> None:
    """Fill every rank's `buffers` with those of rank `src`."""
    if group is None and not can_communicate():
        return
    if group is None:
        rank = dist.get_rank()
        device = backend_device(CPU)
    else:
        rank = group.rank()
        device = CPU
    staging = scratch([min(sum(map(len, buffers)), _CHUNK)], torch.uint8, device)
    for chunk in _chunks(buffers, len(staging)):
        if rank == src:
            _pack(chunk, staging)
        if group is None:
            dist.broadcast(staging, src)
        else:
            group.broadcast(staging, src).wait()
        if rank != src:
            _unpack(staging, chunk)


def gather_into(
    by_rank: Sequence[Sequence[Buffer]], own: Sequence[Buffer], device: torch.device = CPU
) -> None:
    """Fill `by_rank[r]` with rank r's `own`. All ranks must name the same type of device."""
    longest = max(sum(map(len, buffers)) for buffers in by_rank)
    width = min(longest, _CHUNK // len(by_rank))
    sent, *rows = torch.empty(
        1 + len(by_rank), width, dtype=torch.uint8, device=backend_device(device)
    )
    for mine, *chunks in zip_longest(*(_chunks(p, width) for p in (own, *by_rank)), fillvalue=()):
        _pack(mine, sent)
        dist.all_gather(rows, sent)
        for row, chunk in zip(rows, chunks, strict=True):
            _unpack(row, chunk)


def gather_in_place(parts: list[torch.Tensor]) -> None:
    """Fill `parts[r]` with that of rank r. All are on the CPU, or all on the rank's device."""
    own = parts[dist.get_rank()]
    sizes = list(map(len, parts))
    if max(sizes) < _MIN_UNPADDED_BYTES or backend_device(own.device) != own.device:
        gather_into([[part] for part in parts], [own], own.device)
    elif not own.is_cpu and len(set(sizes)) == 1:
        dist.all_gather(parts, own)
    else:  # these need no padding and no copy
        filled = [(src, part) for src, part in enumerate(parts) if len(part)]
        works: list[Any] = [dist.broadcast(part, src, async_op=True) for src, part in filled]
        for work in works:
            work.wait()


def gather_small(value: Any, purpose: str) -> list[Any]:
    """Return every rank's `value`, which holds no tensor, in one collective if all are short.

    Every helper starts with this, so `purpose`, the helper's name, must be the same in all ranks.
    """
    if not can_communicate():
        return [value]
    data = pickle.dumps((purpose, value))
    slots = _rows(_post_slots(data))
    check_gathered()
    found = _unpickle_slots(slots, purpose)
    if found is None:
        buffers = [[memoryview(bytearray(_size_in(slot)))] for slot in slots]
        gather_into(buffers, [memoryview(data)])
        found = [pickle.loads(buffer) for (buffer,) in buffers]
    return _values_for_one_purpose(found)


def gather_later(value: Any, purpose: str, check: Callable[[list[Any]], object]) -> None:
    """Call `check(gather_small(...))`, or defer it to `check_gathered` if a GPU would block."""
    data = pickle.dumps((purpose, value))
    if backend_device(CPU) == CPU or len(data) > _SLOT - 8:
        check(gather_small(value, purpose))
    else:
        check_gathered()
        _unchecked.append((Readback(_post_slots(data)), purpose, check, users_line()))


def check_gathered() -> None:
    """Run the checks of `gather_later` whose values have arrived."""
    while _unchecked and _unchecked[0][0].is_ready():
        slots, purpose, check, line = _unchecked.popleft()
        try:
            found = _unpickle_slots(_rows(slots.value), purpose)
            if found is None:
                raise ValueError("the ranks differ in what they gave to a collective")
            check(_values_for_one_purpose(found))
        except Exception as error:
            _unchecked.clear()  # what followed a mismatch is meaningless
            attach_or_warn([f"That call was at {line}."], error)
            raise


def forget_gathered() -> None:
    """Drop the checks of `gather_later` that haven't run yet."""
    _unchecked.clear()


def _post_slots(data: bytes) -> torch.Tensor:
    """Gather a fixed-size slot from each rank, with the length and the start of its `data`."""
    device = backend_device(CPU)
    ranks = dist.get_world_size()
    slot = bytearray((_MAGIC + len(data).to_bytes(4, "big") + data)[:_SLOT].ljust(_SLOT))
    table = torch.empty(ranks * _SLOT, dtype=torch.uint8, device=device)
    if device == CPU:  # gloo does this in one step, and all_gather in several
        dist.all_to_all_single(table, _as_tensor(memoryview(slot * ranks)))
    else:
        own = _as_tensor(memoryview(slot)).pin_memory().to(device, non_blocking=True)
        dist.all_gather(list(table.split(_SLOT)), own)
    return table


def _rows(table: torch.Tensor) -> list[bytes]:
    data = (table if table.is_cpu else table.cpu()).numpy().tobytes()
    return [data[start : start + _SLOT] for start in range(0, len(data), _SLOT)]


def _size_in(slot: bytes) -> int:
    return int.from_bytes(slot[4:8], "big")


def _unpickle_slots(slots: list[bytes], purpose: str) -> list[Any] | None:
    """Return the unpickled slots, or `None` if a rank's data was too long for its slot."""
    # nccl pairs collectives by their order alone, and may finish one paired with another kind.
    mismatched = [rank for rank, slot in enumerate(slots) if not slot.startswith(_MAGIC)]
    if mismatched:
        doing = dict.fromkeys(mismatched, "another collective, such as DDP's all_reduce")
        raise _mismatch(mismatched[0], {**doing, dist.get_rank(): f"{purpose}, at {users_line()}"})
    if max(map(_size_in, slots)) > _SLOT - 8:
        return None
    return [pickle.loads(slot[8:]) for slot in slots]


def _values_for_one_purpose(found: list[Any]) -> list[Any]:
    purposes = [purpose for purpose, _ in found]
    if len(set(purposes)) == 1:
        return [value for _, value in found]
    doing = dict(enumerate(purposes))
    if backend_device(CPU) == CPU:  # on a GPU, a rank may have gone on to other collectives
        lines = gather_small(users_line(), "naming a mismatch")
        doing = {rank: f"{doing[rank]}, at {line}" for rank, line in enumerate(lines)}
    raise _mismatch(min(doing, key=lambda rank: purposes.count(purposes[rank])), doing)


def _mismatch(odd: int, doing: dict[int, str]) -> WorkerStuckError:
    info = group_info()
    host = info.rank_table.locations[odd].host if info else ""
    return WorkerStuckError(f"the ranks {describe_mismatch(doing)}", odd, host)


def _chunks(buffers: Sequence[Buffer], width: int) -> Iterator[list[tuple[int, Buffer]]]:
    """Lay `buffers` end to end, and cut them every `width` bytes. Parts come with their offsets."""
    chunk = []
    offset = 0
    for buffer in buffers:
        while len(buffer):
            part = buffer[: width - offset]
            buffer = buffer[width - offset :]
            chunk.append((offset, part))
            offset += len(part)
            if offset == width:
                yield chunk
                chunk = []
                offset = 0
    if chunk:
        yield chunk


def _as_tensor(buffer: Buffer) -> torch.Tensor:
    if isinstance(buffer, torch.Tensor):
        return buffer
    if buffer.readonly:  # torch would warn
        buffer = memoryview(bytearray(buffer))
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _pack(chunk: Sequence[tuple[int, Buffer]], staging: torch.Tensor) -> None:
    for offset, part in chunk:
        staging[offset : offset + len(part)].copy_(_as_tensor(part))


def _unpack(staging: torch.Tensor, chunk: Sequence[tuple[int, Buffer]]) -> None:
    for offset, part in chunk:
        _as_tensor(part).copy_(staging[offset : offset + len(part)])


class _Pickler(pickle.Pickler):
    """This pickler leaves storages out, and notes which tensors need gradients."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.need_grad: dict[int, torch.Tensor] = {}
        self.in_modules: set[int] = set()
        self.storages: list[torch.UntypedStorage] = []  # each once, so that tied tensors stay tied
        self._indices: dict[int, int] = {}  # by identity

    def persistent_id(self, obj: Any) -> Any:
        """Return a storage's index and dtype, or `None` for any other object."""
        if isinstance(obj, torch.nn.Module):
            self.in_modules.update(map(id, obj.parameters(recurse=False)))
        elif isinstance(obj, torch.Tensor) and obj.requires_grad and torch.is_grad_enabled():
            self.need_grad[id(obj)] = obj
        elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            storage, dtype = pytorch.untyped(obj)
            identity = pytorch.storage_identity(storage)
            if identity not in self._indices:
                self._indices[identity] = len(self.storages)
                self.storages.append(storage)
            return self._indices[identity], dtype
        return None


class _Unpickler(pickle.Unpickler):
    """This unpickler takes its storages from `tensors`."""

    tensors: list[torch.Tensor]

    def persistent_load(self, key: Any) -> Any:
        """Return the received storage that `key` names."""
        index, dtype = key
        return pytorch.typed(self.tensors[index].untyped_storage(), dtype)


def to_buffers(obj: object, watch_leaves: bool) -> tuple[list[Buffer], Layout]:
    """Pickle an object into buffers, and return them with their layout.

    The copy of a tensor that was computed with gradients will warn if a gradient reaches it.

    So will a leaf's with `watch_leaves`, but not a module's parameter: its copy may be trained.
    """
    file = io.BytesIO()
    arrays = list[pickle.PickleBuffer]()
    pickler = _Pickler(file, arrays)
    pickler.dump(obj)
    loose = [t for key, t in pickler.need_grad.items() if key not in pickler.in_modules]
    pickler.dump([tensor for tensor in loose if watch_leaves or not tensor.is_leaf])
    buffers: list[Buffer] = [memoryview(file.getvalue()), *(each.raw() for each in arrays)]
    buffers += [as_tensor(storage) for storage in pickler.storages]
    return buffers, [
        (len(p), None if isinstance(p, memoryview) else p.device.type) for p in buffers
    ]


def allocate(layout: Layout) -> list[Buffer]:
    """Allocate buffers for another rank's layout. Its GPU data goes to this rank's device."""
    return [
        torch.empty(size, dtype=torch.uint8, device=CPU if kind == "cpu" else current_device())
        if kind
        else memoryview(bytearray(size))
        for size, kind in layout
    ]


def from_buffers(buffers: list[Any]) -> Any:
    """Rebuild an object from its buffers. This pops the pickle from `buffers`, to free it early."""
    arrays = [buffer for buffer in buffers[1:] if isinstance(buffer, memoryview)]
    unpickler = _Unpickler(io.BytesIO(buffers.pop(0)), buffers=arrays)
    unpickler.tensors = buffers[len(arrays) :]
    obj = unpickler.load()
    for tensor in unpickler.load():
        tensor.register_hook(_warn_of_lost_gradient)
    pytorch.release_sparse_tensors()
    return obj


@unserializable_hook  # type: ignore[untyped-decorator]
def _warn_of_lost_gradient(gradient: torch.Tensor) -> None:
    warn(
        "a gradient stops at a copy that all_gather or broadcast made, and never reaches the "
        "original tensor. Use all_concat on the tensor, which passes gradients back, or .detach() "
        "it first"
    )
