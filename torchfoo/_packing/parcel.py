"""An object as one file, whose large tensors and arrays are mapped copy-on-write, not read.

The file holds the storages and buffers, the pickle, an index, and last the index's offset.
"""

import io
import linecache
import mmap
import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import torch

from torchfoo._packing import scripts
from torchfoo._packing.pickler import Pickler, Unpickler
from torchfoo._private import torch_tensors
from torchfoo._protocol.channel import scratch_file
from torchfoo._protocol.messages import File, Parcel

_TRAILER = struct.Struct("!Q")
_ALIGNMENT = 64
# A mapped tensor keeps the whole file alive, and a caller may keep a result for long.
_MAP_ARGUMENTS_FROM, _MAP_RESULTS_FROM = 1 << 16, 1 << 20
_CPU = torch.device("cpu")


class _Entry(NamedTuple):
    how: str  # "map", "copy" or "share"
    where: Any  # an offset; for "share", an index into the parcel's files, or a name
    size: int
    device: str = "cpu"


def pack(
    obj: object, known: Sequence[Any] | None = None, share: bool = False
) -> tuple[Parcel, list[Any]]:
    """Pack a call, or with `known` an answer. Also returns the definitions sent by value."""
    body = io.BytesIO()
    pickler = Pickler(body, known, share)
    pickler.dump(obj)
    definitions = list(pickler.definitions)
    pickler.dump([(item, item.__qualname__) for item in definitions])
    map_from = _MAP_ARGUMENTS_FROM if known is None else _MAP_RESULTS_FROM
    file, shared, entries = scratch_file(), list[File](), {}
    with open(file.fd, "wb", closefd=False) as out:
        for key, storage in pickler.storages.items():
            size = storage.nbytes()
            handle = torch_tensors.shared_handle(storage) if share else None
            if isinstance(handle, int):
                entries[key] = _Entry("share", len(shared), size)
                shared.append(File(handle, owner=storage))
            elif handle:
                entries[key] = _Entry("share", handle, size)
            else:
                how = "map" if size >= map_from and key not in pickler.resizable else "copy"
                offset = _append(out, _as_buffer(storage.cpu()))
                entries[key] = _Entry(how, offset, size, storage.device.type)
        buffers = [_Entry("map", _append(out, data), data.nbytes) for data in pickler.buffers]
        index = entries, buffers, _append(out, body.getbuffer()), pickler.sources
        out.write(_TRAILER.pack(_append(out, pickle.dumps(index))))
    return Parcel(file, tuple(shared)), definitions


def _append(out: BinaryIO, data: Any) -> int:
    out.write(bytes(-out.tell() % _ALIGNMENT))
    offset = out.tell()
    out.write(data)
    return offset


def _as_buffer(storage: Any) -> Any:
    # Through a slice, since `numpy()` forbids resizing the storage that it is called on.
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage[:]).numpy().data


def unpack(
    parcel: Parcel, known: Sequence[Any] | None = None, device: torch.device = _CPU
) -> tuple[Any, list[Any]]:
    """The object, and the definitions that came by value. GPU tensors land on `device`."""
    content = _as_file(parcel.content)
    fd = content.fd
    size = os.fstat(fd).st_size
    # Unlike `mmap.mmap`, this mapping keeps no descriptor open while its tensors live.
    whole: Any = torch.UntypedStorage.from_file(f"/dev/fd/{fd}", False, size)

    def load(entry: _Entry) -> torch.UntypedStorage:
        if entry.how == "share":
            handle = parcel.shared[entry.where].fd if isinstance(entry.where, int) else entry.where
            return torch_tensors.open_shared(handle, entry.size)
        storage = whole[entry.where : entry.where + entry.size]
        target = device if entry.device == device.type else _CPU
        if entry.how == "map" and target == _CPU:
            return storage
        return torch.UntypedStorage(entry.size, device=target).copy_(storage)

    with mmap.mmap(fd, size, access=mmap.ACCESS_READ) as file:
        (offset,) = _TRAILER.unpack(file[-_TRAILER.size :])
        entries, buffers, start, sources = pickle.loads(file[offset:])
        for name, lines in sources.items():  # a notebook's cells, or a script on another host
            linecache.cache[name] = (0, None, lines, name)
        storages = {key: load(entry) for key, entry in entries.items()}
        file.seek(start)
        unpickler = Unpickler(file, buffers=[_as_buffer(load(entry)) for entry in buffers])
        unpickler.lookups = {"stored": storages.__getitem__}
        unpickler.lookups["known_definition"] = (known or ()).__getitem__
        obj, named = unpickler.load(), unpickler.load()
    for item, qualname in named:
        item.__qualname__ = qualname
        # Plain pickle, as in torch.save and DataLoader, looks definitions up by name.
        if known is None and qualname.isidentifier() and item.__module__ in scripts.stand_ins:
            vars(scripts.stand_ins[item.__module__]).setdefault(qualname, item)
    return obj, [item for item, _ in named]


def _as_file(content: File | bytes) -> File:
    if isinstance(content, File):
        return content
    file = scratch_file()
    with open(file.fd, "wb", closefd=False) as out:
        out.write(content)
    return file


def to_bytes(parcel: Parcel) -> bytes:
    """A parcel's content, for where no descriptor can go."""
    if isinstance(parcel.content, bytes):
        return parcel.content
    with open(parcel.content.fd, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()
