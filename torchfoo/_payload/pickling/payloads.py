"""A payload holds an object in one file, whose large tensors and arrays are mapped copy-on-write.

The file holds a zero byte, the storages and buffers, the pickle, an index, and last the index's
offset. A small object with no large parts needs no file: its payload is just the pickle.
"""

import ctypes
import enum
import functools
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

from torchfoo._payload.pickling import definitions
from torchfoo._payload.pickling.checks import naming_failure
from torchfoo._payload.pickling.pickler import Pickler, stored
from torchfoo._payload.pickling.reducers import Purpose, as_array, is_atom
from torchfoo._protocol.messages import Payload
from torchfoo._system.devices import CPU, copy_storage, on_cpu
from torchfoo._system.files import File, scratch_file
from torchfoo._system.private import pytorch

# No pickle starts with these.
_FILE_PREFIX = b"\0"
_PLAIN_PREFIX = b"\1"
_TRAILER = struct.Struct("!Q")
_ALIGNMENT = 64
_MIN_FILE_SIZE = 1 << 15
# A mapped tensor keeps the whole file alive, and Linux allows a process 65,530 mappings. A caller
# may keep many results, and for long.
_MIN_MAPPED_ARGUMENT = 1 << 16
_MIN_MAPPED_RESULT = 1 << 20


class _Transport(enum.Enum):
    """This says how a storage gets into the process that unpacks it."""

    MAP = enum.auto()
    COPY = enum.auto()
    SHARE = enum.auto()


class _Entry(NamedTuple):
    """An entry says where one storage or buffer is in a payload, and how to load it."""

    how: _Transport
    where: Any  # an offset; for `SHARE`, an index into the payload's files, or a name
    size: int
    device: str = "cpu"


class LargeParts(NamedTuple):
    """This holds one process's own copies of the storages and buffers in a payload's file."""

    storages: dict[int, torch.UntypedStorage]  # by key
    buffers: list[Any]
    mapped: set[int]  # the addresses of those that are mappings of the file


class Notes(NamedTuple):
    """The notes are metadata that a payload stores ahead of its pickle."""

    parts: int
    globals: list[tuple[str, str]]  # the scripts' globals that the definitions use
    assigned: list[tuple[str, str]]  # and those that they may assign
    sources: dict[str, list[str]]
    next_hook_id: int


class Unpacked(NamedTuple):
    """This holds the objects that were loaded from a payload, and what was noted on the way."""

    parts: list[Any]
    definitions: list[Any]  # those that came by value
    notes: Notes
    error: Exception | None  # why a part after the first, and so all later ones, are missing
    unpickler: pickle.Unpickler | None  # its memo holds every object
    large: LargeParts


def pack(pickler: Pickler, may_map: bool = True) -> Payload:
    """Return a payload with all that the pickler has dumped."""
    names = list(pickler.globals), list(pickler.assigned)
    notes = pickler.parts, *names, pickler.sources, RemovableHandle.next_id
    head = pickle.dumps(notes)
    body = pickler.file
    packing = pickler.packing
    if not (pickler.storages or pickler.buffers or len(head) + body.tell() >= _MIN_FILE_SIZE):
        return Payload(head + body.getvalue())
    min_mapped = (
        _MIN_MAPPED_RESULT if packing.purpose is Purpose.FROM_RANK else _MIN_MAPPED_ARGUMENT
    )
    file = scratch_file()
    shared = list[File]()
    entries = {}
    with open(file.fd, "wb", closefd=False) as out:
        out.write(_FILE_PREFIX)
        for key, storage in pickler.storages.items():
            size = storage.nbytes()
            handle = pytorch.shared_handle(storage) if packing.share else None
            if isinstance(handle, int):
                entries[key] = _Entry(_Transport.SHARE, len(shared), size)
                shared.append(File(handle, owner=storage))
            elif handle:
                entries[key] = _Entry(_Transport.SHARE, handle, size)
            else:
                is_mapped = may_map and size >= min_mapped and key not in packing.resizable
                how = _Transport.MAP if is_mapped else _Transport.COPY
                offset = _append(out, as_array(on_cpu(storage)).data)
                entries[key] = _Entry(how, offset, size, storage.device.type)
        buffers = []
        for data in pickler.buffers:
            how = _Transport.MAP if data.nbytes >= min_mapped else _Transport.COPY
            buffers.append(_Entry(how, _append(out, data), data.nbytes))
        index = entries, buffers, _append(out, head)
        out.write(body.getbuffer())
        out.write(_TRAILER.pack(_append(out, pickle.dumps(index))))
    return Payload(file, tuple(shared))


def large_parts_of(pickler: Pickler) -> LargeParts:
    """Return the storages and buffers that the pickler has left out of its pickle."""
    return LargeParts(pickler.storages, pickler.buffers, set())


def pack_if_plain(value: Any) -> Payload | None:
    """Return a payload for a number or a short string, and `None` for a value that needs more.

    Such a value needs no `Pickler`, which would take ten times as long.
    """
    if is_atom(value) and sys.getsizeof(value) < 1000:
        return Payload(_PLAIN_PREFIX + pickle.dumps(value))
    return None


def _append(out: BinaryIO, data: Any) -> int:
    out.write(bytes(-out.tell() % _ALIGNMENT))
    offset = out.tell()
    out.write(data)
    return offset


class _Unpickler(pickle.Unpickler):
    """This unpickler resolves a payload's storages, and the keys of a `KeyedPickler`."""

    def __init__(
        self, file: Any, large: LargeParts, device: torch.device, find: Callable[[Any], Any] | None
    ) -> None:
        self._find = find
        self._lookup = functools.partial(_look_up_storage, large.storages, device)
        super().__init__(file, buffers=large.buffers)

    def find_class(self, module: str, name: str) -> Any:
        """Find a global as usual, but replace `stored` with this payload's storage lookup."""
        found = super().find_class(module, name)
        return self._lookup if found is stored else found

    def persistent_load(self, key: Any) -> Any:
        """Return the object that a key names."""
        assert self._find
        return self._find(key)


def _look_up_storage(
    large: dict[int, torch.UntypedStorage],
    device: torch.device,
    where: int | bytes,
    origin: str = "cpu",
) -> torch.UntypedStorage:
    """Return a large storage by its key, or build a small one from its bytes."""
    if isinstance(where, int):
        return large[where]
    storage = torch.UntypedStorage(len(where), device=CPU)
    ctypes.memmove(storage.data_ptr(), where, len(where))
    return storage if origin != device.type or device == CPU else copy_storage(storage, device)


def unpack(
    payload: Payload,
    device: torch.device = CPU,
    refill: bool = False,
    find: Callable[[Any], Any] | None = None,
) -> Unpacked:
    """Load a payload, and put its GPU tensors on `device`.

    With `refill`, as for a call, definitions that this process already has are updated. `find`
    returns the object for a key of a `KeyedPickler`.
    """
    large = LargeParts({}, [], set())
    if not isinstance(payload.content, File) and payload.content[:1] == _PLAIN_PREFIX:
        value = pickle.loads(payload.content[1:])
        return Unpacked([value], [], Notes(1, [], [], {}, 0), None, None, large)
    content = _file_of(payload)
    if content is None:
        assert not isinstance(payload.content, File)
        file = io.BytesIO(payload.content)
        return _load(file, _Unpickler(file, large, device, find), large, refill)
    mapping = _map(content)

    def storage_of(entry: _Entry) -> torch.UntypedStorage:
        if entry.how is _Transport.SHARE:
            handle = payload.shared[entry.where].fd if isinstance(entry.where, int) else entry.where
            return pytorch.open_shared(handle, entry.size)
        storage = mapping[entry.where : entry.where + entry.size]
        target = device if entry.device == device.type else CPU
        if entry.how is _Transport.MAP and target == CPU:
            large.mapped.add(storage.data_ptr())
            return storage
        return copy_storage(storage, target)

    with mmap.mmap(content.fd, mapping.nbytes(), access=mmap.ACCESS_READ) as mapped:
        entries, buffers, start = _read_index(mapped)
        large.storages.update((key, storage_of(entry)) for key, entry in entries.items())
        large.buffers.extend(as_array(storage_of(entry)).data for entry in buffers)
        mapped.seek(start)
        return _load(mapped, _Unpickler(mapped, large, device, find), large, refill)


def _load(file: Any, unpickler: _Unpickler, large: LargeParts, refill: bool) -> Unpacked:
    notes = Notes(*pickle.load(file))
    for name, lines in notes.sources.items():  # a notebook's cells, or a script on another host
        linecache.cache[name] = (0, None, lines, name)
    if notes.next_hook_id > RemovableHandle.next_id:  # or a new hook would replace one that came
        RemovableHandle.next_id = notes.next_hook_id
    with definitions.unpacking(refill) as arrived:
        parts = [unpickler.load()]
        try:
            parts.extend(unpickler.load() for _ in range(notes.parts - 1))
        except Exception as error:
            return Unpacked(parts, arrived, notes, error, unpickler, large)
    return Unpacked(parts, arrived, notes, None, unpickler, large)


def _file_of(payload: Payload) -> File | None:
    if isinstance(payload.content, File):
        return payload.content
    if payload.content[:1] != _FILE_PREFIX:
        return None
    file = scratch_file()  # the payload came from `to_bytes`
    file.append(payload.content)
    return file


def _map(file: File) -> Any:
    """Map the file copy-on-write. Unlike `mmap.mmap`, this keeps no descriptor open."""
    return torch.UntypedStorage.from_file(f"/dev/fd/{file.fd}", False, file.size())


def _read_index(file: Any) -> tuple[dict[int, _Entry], list[_Entry], int]:
    (offset,) = _TRAILER.unpack(file[-_TRAILER.size :])
    return pickle.loads(file[offset:])


def map_again(payload: Payload) -> LargeParts:
    """Map the large parts as they were sent, whatever has been written to their copies since."""
    content = _file_of(payload)
    assert content
    mapping = _map(content)
    entries, buffers, _ = _read_index(as_array(mapping).data)
    large = LargeParts({}, [], set())
    for key, entry in entries.items():
        if entry.how is not _Transport.SHARE:
            large.storages[key] = mapping[entry.where : entry.where + entry.size]
    for entry in buffers:
        large.buffers.append(as_array(mapping[entry.where : entry.where + entry.size]).data)
    return large


def pack_result(value: Any, known: Container[Any], copies_small_views: bool = False) -> Payload:
    """Pack a value from a rank. The `known` definitions are sent as tokens."""
    plain = pack_if_plain(value)
    if plain:
        return plain
    pickler = Pickler(Purpose.FROM_RANK, known)
    pickler.packing.copies_small_views = copies_small_views
    with naming_failure([("the result", value)], pickler):
        pickler.dump(value)
    return pack(pickler)


def serialize(value: Any) -> bytes:
    """Serialize a value to bytes. It will load on the CPU, as a result does in the caller."""
    return to_bytes(pack_result(value, []))


def deserialize(data: bytes | memoryview) -> Any:
    """Load a value that `serialize` has serialized."""
    return unpack(Payload(data)).parts[0]


def size(payload: Payload) -> int:
    """Return the size of the payload's content in bytes."""
    return payload.content.size() if isinstance(payload.content, File) else len(payload.content)


def to_bytes(payload: Payload) -> bytes:
    """Return the payload's content as bytes, for where no file descriptor can be sent."""
    return payload.content.read() if isinstance(payload.content, File) else bytes(payload.content)
