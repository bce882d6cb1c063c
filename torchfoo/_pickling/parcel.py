"""An object as one file, whose large tensors and arrays are mapped copy-on-write, not read.

The file holds a zero byte, the storages and buffers, the pickle, an index, and last the index's
offset. A small object with no large parts needs no file: its parcel is just the pickle.
"""

import io
import linecache
import mmap
import pickle
import struct
import sys
from collections.abc import Callable, Container
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from torchfoo._cluster.devices import CPU, copy_storage, on_cpu
from torchfoo._pickling import definitions
from torchfoo._pickling.checks import naming_failure
from torchfoo._pickling.pickler import Pickler, stored
from torchfoo._pickling.reducers import Purpose, as_array, is_atom
from torchfoo._private import pytorch
from torchfoo._protocol.files import File, scratch_file
from torchfoo._protocol.messages import Parcel

_FILE_MARK, _PLAIN_MARK = b"\0", b"\1"  # no pickle starts with these
_TRAILER = struct.Struct("!Q")
_ALIGNMENT = 64
_FILE_FROM = 1 << 15
# A mapped tensor keeps the whole file alive, and a caller may keep a result for long.
_MAP_ARGUMENTS_FROM, _MAP_RESULTS_FROM = 1 << 16, 1 << 20


class _Entry(NamedTuple):
    how: str  # "map", "copy" or "share"
    where: Any  # an offset; for "share", an index into the parcel's files, or a name
    size: int
    device: str = "cpu"


class Unpacked(NamedTuple):
    parts: list[Any]
    definitions: list[Any]  # those that came by value
    globals: list[tuple[str, str]]  # the scripts' globals that those use
    error: Exception | None  # why a part after the first, and so all later ones, are missing


def pack(pickler: Pickler) -> Parcel:
    """The parcel of all that the pickler has dumped."""
    notes = pickler.parts, list(pickler.globals), pickler.sources, RemovableHandle.next_id
    head, body, packing = pickle.dumps(notes), pickler.file, pickler.packing
    if not (pickler.storages or pickler.buffers or len(head) + body.tell() >= _FILE_FROM):
        return Parcel(head + body.getvalue())
    map_from = _MAP_RESULTS_FROM if packing.purpose is Purpose.ANSWER else _MAP_ARGUMENTS_FROM
    file, shared, entries = scratch_file(), list[File](), {}
    with open(file.fd, "wb", closefd=False) as out:
        out.write(_FILE_MARK)
        for key, storage in pickler.storages.items():
            size = storage.nbytes()
            handle = pytorch.shared_handle(storage) if packing.share else None
            if isinstance(handle, int):
                entries[key] = _Entry("share", len(shared), size)
                shared.append(File(handle, owner=storage))
            elif handle:
                entries[key] = _Entry("share", handle, size)
            else:
                how = "map" if size >= map_from and key not in packing.resizable else "copy"
                offset = _append(out, as_array(on_cpu(storage)).data)
                entries[key] = _Entry(how, offset, size, storage.device.type)
        buffers = [_Entry("map", _append(out, data), data.nbytes) for data in pickler.buffers]
        index = entries, buffers, _append(out, head)
        out.write(body.getbuffer())
        out.write(_TRAILER.pack(_append(out, pickle.dumps(index))))
    return Parcel(file, tuple(shared))


def pack_if_plain(value: Any) -> Parcel | None:
    """A number or a short text needs none of the pickler's care, which takes ten times as long."""
    if is_atom(value) and sys.getsizeof(value) < 1000:
        return Parcel(_PLAIN_MARK + pickle.dumps(value))
    return None


def _append(out: BinaryIO, data: Any) -> int:
    out.write(bytes(-out.tell() % _ALIGNMENT))
    offset = out.tell()
    out.write(data)
    return offset


class _Unpickler(pickle.Unpickler):
    lookup: Callable[..., torch.UntypedStorage]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.lookup if found is stored else found


def unpack(parcel: Parcel, device: torch.device = CPU, refill: bool = False) -> Unpacked:
    """GPU tensors land on `device`. With `refill`, as for a call, known definitions are updated."""
    if not isinstance(parcel.content, File) and parcel.content[:1] == _PLAIN_MARK:
        return Unpacked([pickle.loads(parcel.content[1:])], [], [], None)
    storages: dict[int, torch.UntypedStorage] = {}

    def lookup(where: int | bytes, origin: str = "cpu") -> torch.UntypedStorage:
        """A large storage by its key, or a small one from its bytes."""
        if isinstance(where, int):
            return storages[where]
        storage = torch.UntypedStorage(len(where), device=CPU)
        as_array(storage).data[:] = where
        if origin != device.type or device == CPU:
            return storage
        return copy_storage(storage, device)

    def load(file: Any, buffers: list[Any]) -> Unpacked:
        count, names, sources, hook_id = pickle.load(file)
        for name, lines in sources.items():  # a notebook's cells, or a script on another host
            linecache.cache[name] = (0, None, lines, name)
        if hook_id > RemovableHandle.next_id:  # or a new hook would replace one that came along
            RemovableHandle.next_id = hook_id
        unpickler = _Unpickler(file, buffers=buffers)
        unpickler.lookup = lookup
        with definitions.unpacking(refill) as arrived:
            parts = [unpickler.load()]
            try:
                parts.extend(unpickler.load() for _ in range(count - 1))
            except Exception as error:
                return Unpacked(parts, arrived, names, error)
        return Unpacked(parts, arrived, names, None)

    if isinstance(parcel.content, File):
        content = parcel.content
    elif parcel.content[:1] == _FILE_MARK:  # it came from `to_bytes`
        content = scratch_file()
        content.append(parcel.content)
    else:
        return load(io.BytesIO(parcel.content), [])
    size = content.size()
    # Unlike `mmap.mmap`, this mapping keeps no descriptor open while its tensors live.
    whole: Any = torch.UntypedStorage.from_file(f"/dev/fd/{content.fd}", False, size)

    def storage_of(entry: _Entry) -> torch.UntypedStorage:
        if entry.how == "share":
            handle = parcel.shared[entry.where].fd if isinstance(entry.where, int) else entry.where
            return pytorch.open_shared(handle, entry.size)
        storage = whole[entry.where : entry.where + entry.size]
        target = device if entry.device == device.type else CPU
        if entry.how == "map" and target == CPU:
            return storage
        return copy_storage(storage, target)

    with mmap.mmap(content.fd, size, access=mmap.ACCESS_READ) as file:
        (offset,) = _TRAILER.unpack(file[-_TRAILER.size :])
        entries, buffers, start = pickle.loads(file[offset:])
        storages.update((key, storage_of(entry)) for key, entry in entries.items())
        file.seek(start)
        return load(file, [as_array(storage_of(entry)).data for entry in buffers])


def pack_result(value: Any, known: Container[Any], cuts_views: bool = False) -> Parcel:
    if plain := pack_if_plain(value):
        return plain
    pickler = Pickler(Purpose.ANSWER, known)
    pickler.packing.cuts_views = cuts_views
    with naming_failure([("the result", value)], pickler):
        pickler.dump(value)
    return pack(pickler)


def freeze(value: Any) -> bytes:
    """For a process that gets it as a caller would: on the CPU."""
    return to_bytes(pack_result(value, []))


def thaw(data: bytes | memoryview) -> Any:
    return unpack(Parcel(data)).parts[0]


def size(parcel: Parcel) -> int:
    return parcel.content.size() if isinstance(parcel.content, File) else len(parcel.content)


def to_bytes(parcel: Parcel) -> bytes:
    """A parcel's content, for where no descriptor can go."""
    return parcel.content.read() if isinstance(parcel.content, File) else bytes(parcel.content)
