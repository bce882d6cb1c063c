"""This module detects changes to the bytes of storages and arrays, and overwrites those bytes.

A large object's payload file still holds its bytes as they were sent. So the object is compared
with that file, and is neither copied nor hashed. For any other object, a digest is kept.
"""

import bisect
import ctypes
import functools
import hashlib
import math
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from torchfoo._payload.pickling import payloads
from torchfoo._payload.pickling.reducers import as_array, copy_bytes
from torchfoo._payload.state import parts
from torchfoo._protocol.messages import Payload
from torchfoo._system.devices import CPU, as_tensor, on_cpu
from torchfoo._system.private import pytorch

_CHUNK = 32 << 20  # the bytes copied from a GPU at a time, for a comparison
_MAX_COPIED_BYTES = 1 << 16
_MIN_SEARCHED_BYTES = 1 << 20
# The flags of a page in Linux's /proc/self/pagemap.
_PRESENT, _SWAPPED, _FILE_BACKED = (numpy.uint64(1 << bit) for bit in (63, 62, 61))


def bytes_of(obj: Any) -> Any:
    """Return the bytes of a storage or an array as a flat CPU array, a view if possible."""
    if isinstance(obj, torch.UntypedStorage):
        return as_array(on_cpu(obj))
    view = parts.plain_view(obj)
    if view.dtype.hasobject:  # a structured dtype with an object field, or variable-width strings
        return numpy.frombuffer(repr(view.tolist()).encode(), numpy.uint8)
    return numpy.ascontiguousarray(view.reshape(-1, order="A")).view(numpy.uint8)


def digest(obj: Any) -> bytes:
    """Return the SHA-1 of the bytes of a storage or an array."""
    is_small = isinstance(obj, torch.UntypedStorage) and obj.nbytes() < _MAX_COPIED_BYTES
    data = copy_bytes(on_cpu(obj)) if is_small else bytes_of(obj)
    return hashlib.sha1(data, usedforsecurity=False).digest()


def metadata_of(obj: Any) -> tuple[Any, ...]:
    """Return a storage's size, or an array's shape and dtype."""
    if isinstance(obj, torch.UntypedStorage):
        return (obj.nbytes(),)
    view = parts.plain_view(obj)
    return view.shape, view.dtype


def is_shared(obj: Any) -> bool:
    """Return whether the other side already sees writes to the object, or it has no bytes."""
    if isinstance(obj, torch.UntypedStorage):
        return obj.device.type == "meta" or pytorch.shared_handle(obj) is not None
    if parts.holds_objects(obj):
        return True
    while isinstance(obj, numpy.ndarray):
        if isinstance(obj, numpy.memmap) and isinstance(obj.base, mmap.mmap):
            return obj.mode != "c"
        obj = obj.base
    return False


def may_back_an_array(storage: torch.UntypedStorage) -> bool:
    """Return whether a numpy array may share the storage's memory.

    Both `torch.from_numpy` and `Tensor.numpy` leave a storage that can't be resized.
    """
    return storage.device.type == "cpu" and not storage.resizable()


class Baseline:
    """A baseline records an object's bytes as both sides last agreed on them."""

    def __init__(self, obj: Any, sent: "SentBytes | None", stand_in: Any = None) -> None:
        """Record the bytes. `stand_in` is an object that was sent in place of `obj`, if any."""
        as_sent = obj if stand_in is None else stand_in
        self.metadata = metadata_of(obj)
        self._bytes = sent.of(as_sent) if sent else None
        self._digest: bytes | None = digest(as_sent) if self._bytes is None else None
        self._mapped_at: int | None = _address(obj) if sent and sent.is_mapped(obj) else None

    def forget(self) -> None:
        """Invalidate the baseline, so that nothing matches it."""
        self.metadata = ()

    def matches(self, obj: Any) -> bool:
        """Return whether the object still has the recorded bytes."""
        if metadata_of(obj) != self.metadata:
            return False
        if self._bytes is None:
            return digest(obj) == self._digest
        if _address(obj) == self._mapped_at and _is_unwritten(_address(obj), len(self._bytes)):
            return True
        return _are_equal(obj, self._bytes)


def _address(obj: Any) -> int:
    if isinstance(obj, torch.UntypedStorage):
        return obj.data_ptr()
    return parts.plain_view(obj).ctypes.data


def _is_unwritten(address: int, size: int) -> bool:
    """Return whether a copy-on-write mapping is known to be unwritten, without reading it.

    A page that is written is no longer backed by its file, which Linux's page map shows:
    https://github.com/torvalds/linux/blob/00cba6b60fed/Documentation/admin-guide/mm/pagemap.rst
    """
    first = address // mmap.PAGESIZE
    count = (address + size - 1) // mmap.PAGESIZE - first + 1
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:  # Linux only
        pages = numpy.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), numpy.uint64)
        is_private = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _FILE_BACKED == 0)
        return len(pages) == count and not is_private.any()
    return False


def _are_equal(obj: Any, expected: Any) -> bool:
    if not isinstance(obj, torch.UntypedStorage) or obj.device == CPU:
        return _compare(bytes_of(obj), expected)
    on_gpu = as_tensor(obj)
    for start in range(0, len(expected), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        if not _compare(on_gpu[chunk].cpu().numpy(), expected[chunk]):
            return False
    return True


def _compare(first: Any, second: Any) -> bool:
    """Return whether the bytes are equal. `memcmp` stops early, and allocates no result array."""
    addresses = map(ctypes.c_void_p, (first.ctypes.data, second.ctypes.data))
    return _c_library().memcmp(*addresses, ctypes.c_size_t(len(first))) == 0


@functools.cache
def _c_library() -> Any:
    return ctypes.CDLL(None)


class SentBytes:
    """The bytes of a payload's large storages and buffers, as they were sent in its file."""

    def __init__(self, sent: Payload, large: payloads.LargeParts) -> None:
        """Map the file again. `large` has the parts that this process has packed or unpacked."""
        self._large = large  # keep them alive, so that their addresses aren't reused
        self._storages: dict[int, Any] = {}
        self._buffers: dict[tuple[int, int], Any] = {}
        if not (large.storages or large.buffers):
            return
        in_file = payloads.map_again(sent)
        for key, storage in in_file.storages.items():
            self._storages[pytorch.storage_identity(large.storages[key])] = as_array(storage)
        for own, again in zip(large.buffers, in_file.buffers, strict=True):
            span = numpy.asarray(own).ctypes.data, own.nbytes
            self._buffers[span] = numpy.asarray(again)

    def of(self, obj: Any) -> Any:
        """Return a storage's or an array's bytes as sent, or `None` if the file lacks them."""
        if isinstance(obj, torch.UntypedStorage):
            found = self._storages.get(pytorch.storage_identity(obj))
            return self._part_of_a_buffer(obj) if found is None else found
        view = parts.plain_view(obj)
        return self._buffers.get((view.ctypes.data, view.nbytes)) if view.flags.forc else None

    def _part_of_a_buffer(self, storage: torch.UntypedStorage) -> Any:
        """Return the sent bytes of a storage inside a buffer, as after `from_numpy(array[:n])`.

        Small storages are skipped, since they are quicker to hash than to find.
        """
        if storage.device != CPU or storage.nbytes() < _MIN_SEARCHED_BYTES:
            return None
        for (address, size), sent in self._buffers.items():
            start = storage.data_ptr() - address
            end = start + storage.nbytes()
            if start >= 0 and end <= size:
                return sent[start:end]
        return None

    def note_copy(self, array: Any, sent: Any) -> None:
        """Record that `array` has been overwritten with `sent`, an array from the payload."""
        view = parts.plain_view(array)
        if view.strides == sent.strides and self.of(sent) is not None:
            self._buffers[view.ctypes.data, view.nbytes] = self.of(sent)

    def is_mapped(self, obj: Any) -> bool:
        """Return whether the object is itself a copy-on-write mapping of the file."""
        return _address(obj) in self._large.mapped and self.of(obj) is not None


def value_to_send(obj: Any) -> Any:
    """Return the contents of a storage or an array, in the form that `write` takes."""
    if isinstance(obj, torch.UntypedStorage | bytearray):
        return bytes_of(obj)
    return parts.plain_view(obj)


def write(obj: Any, sent: Any) -> None:
    """Overwrite a storage or an array with `sent`, which comes from `value_to_send`."""
    if isinstance(obj, bytearray):
        obj[:] = sent.data
    elif isinstance(obj, torch.UntypedStorage):
        if obj.nbytes() != len(sent):
            obj.resize_(len(sent))
        as_tensor(obj).copy_(torch.from_numpy(sent))
    else:
        if obj.shape != sent.shape:  # as after `array.shape = ...`
            obj.resize(sent.shape, refcheck=obj.size != sent.size)
        parts.plain_view(obj)[...] = sent


class MappedFiles:
    """This process's memory-mapped files, which could take minutes to read and hash."""

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int, bytes, int, bytes]]:
        """List each mapping's first and last address, flags, offset in its file, and path."""
        spans = []
        with suppress(OSError):  # only Linux lists them
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, flags, offset, _, inode, *path = line.split(maxsplit=5)
                if inode != b"0" and not line.endswith(b"(deleted)"):
                    start, end = (int(number, 16) for number in span.split(b"-"))
                    spans.append((start, end, flags, int(offset, 16), b"".join(path)))
        return spans

    def file_of(self, obj: Any) -> tuple[bytes, int] | None:
        """Return the path and offset of the file that a storage or an array maps, or `None`."""
        if _owns_its_memory(obj):
            return None
        address = _address(obj)
        index = bisect.bisect(self._spans, (address, math.inf)) - 1
        if index < 0 or address >= self._spans[index][1]:
            return None
        start, end, flags, offset, path = self._spans[index]
        is_private = b"p" in flags and b"w" in flags
        if is_private and not _is_unwritten(start, end - start):
            return None
        return path, offset + address - start


def _owns_its_memory(obj: Any) -> bool:
    if isinstance(obj, torch.UntypedStorage):
        return obj.resizable()
    return isinstance(obj, bytearray) or parts.plain_view(obj).base.base is None
