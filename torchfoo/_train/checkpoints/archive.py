"""A checkpoint's format: the zip archive that `torch.save` makes of the user's dict.

It has a pickle, and a record for each tensor's memory. `torch.save` needs all tensors at once, so
the archive is written here, a record at a time.

Each rank's own state is one more record, and itself a `torch.save` file. `torch.load` passes over
these, so the dict has no reserved key.
"""

import io
import mmap
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import torch

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dtensor
from torchfoo._train.storages import StoragePickler

_FOLDER = "archive/"  # as torch names it when it is given an open file
_ALIGNMENT = 64  # of each record's start, since tensors are mapped where they lie
_HEADER_SIZE = 54  # of a zip64 record, without its name and its padding's bytes
_CHUNK = 4 << 20
_SMALL = 64 << 10  # bytes, below which a loaded tensor is a copy, and keeps no file in memory


class Record(NamedTuple):
    name: str
    data: bytes | memoryview | torch.Tensor  # a tensor is of bytes, and may be on a GPU

    def copy(self) -> "Record":
        """One that training can't change."""
        if not isinstance(self.data, torch.Tensor):
            return self
        return Record(self.name, _copy_to_cpu(self.data))

    def on_cpu(self) -> memoryview:
        if not isinstance(self.data, torch.Tensor):
            return memoryview(self.data)
        if not self.data.is_cpu:
            return _copy_to_cpu(self.data)
        return numpy.from_dlpack(self.data).data  # after `.numpy()` it could never be resized


def _copy_to_cpu(data: torch.Tensor) -> memoryview:
    return devices.scratch(data.shape, data.dtype, devices.CPU).copy_(data).numpy().data


def rank_record(rank: int, data: bytes | memoryview) -> Record:
    return Record(f"per_rank/{rank}.pt", data)


def to_records(content: Any, gathered: Iterable[tuple[Any, torch.Tensor]]) -> Iterator[Record]:
    """`gathered` gives each DTensor of `content` with its whole tensor. None of those is kept."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(content)
    yield Record("data.pkl", file.getvalue())
    yield Record("byteorder", sys.byteorder.encode())
    yield Record("version", b"3\n")
    for key, storage in enumerate(pickler.storages):
        yield Record(f"data/{key}", devices.as_tensor(storage))
    for sharded, whole in gathered:
        stand_in = pickler.stand_ins.pop(_identity(sharded), None)
        if stand_in:  # of tied weights, only the first is written
            yield Record(f"data/{stand_in.key}", whole.reshape(-1).view(torch.uint8))
        del whole  # before the next is gathered


class _StandIn:
    """For the storage that a DTensor will have once it is gathered."""

    def __init__(self, key: str, empty_storage: Any, size: int) -> None:
        self.key = key
        self.empty_storage = empty_storage
        self.size = size


class _Pickler(StoragePickler):
    """Pickles as `torch.save` does, but each tensor as a whole one on the CPU."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.stand_ins: dict[object, _StandIn] = {}

    def name_storage(self, storage: Any, index: int) -> Any:
        untyped, _ = pytorch.untyped(storage)
        return pytorch.saved_storage_id(storage, str(index), untyped.nbytes())

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, _StandIn):
            return pytorch.saved_storage_id(obj.empty_storage, obj.key, obj.size)
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not is_dtensor(obj):
            return NotImplemented
        empty = torch.empty(0, dtype=obj.dtype, device=devices.CPU)
        rebuild, (empty_storage, offset, _, _, *rest) = empty.__reduce_ex__(2)
        key = f"gathered{len(self.stand_ins)}"
        new = _StandIn(key, empty_storage, obj.numel() * obj.dtype.itemsize)
        stand_in = self.stand_ins.setdefault(_identity(obj), new)
        strides = torch.empty(obj.shape, device="meta").stride()
        return rebuild, (stand_in, offset, tuple(obj.shape), strides, *rest)


def _identity(sharded: Any) -> object:
    """Tied weights have the same."""
    local = sharded.detach().to_local()
    if not local.numel():
        return id(sharded)
    return local.device, local.data_ptr(), local.dtype, sharded.shape, local.stride()


def write(file: IO[bytes], records: Iterable[Record]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for record in records:
            entry = zipfile.ZipInfo(_FOLDER + record.name)
            padding = -(file.tell() + _HEADER_SIZE + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # as torch pads
            data = record.on_cpu()
            with archive.open(entry, "w", force_zip64=True) as out:
                for start in range(0, len(data), _CHUNK):
                    out.write(data[start : start + _CHUNK])
            del record, data  # before the next is made


def check_kind(path: Path) -> None:
    """Raise if this is another kind of checkpoint, and say what reads it."""
    if (path / ".metadata").exists():
        raise ValueError(
            "it is a folder of torch.distributed.checkpoint's. Read it with "
            "torch.distributed.checkpoint.load"
        )
    if (path / "config.json").exists():
        raise ValueError(
            "it is the folder of a Hugging Face model. Read it with the model's from_pretrained"
        )
    if path.is_dir():
        raise ValueError(
            "it is a folder, and a checkpoint is one file. Name that file, or read a folder of "
            "shards with what wrote it, such as torch.distributed.checkpoint or from_pretrained"
        )
    with open(path, "rb") as file:
        start = file.read(9)
    if start[4:] == b"\0\0\0\0{":  # the length of a JSON header, and then that header
        raise ValueError(
            "it is a safetensors file. Read it with safetensors.torch.load_file, and pass that to "
            "the model's load_state_dict"
        )


def _is_zip(file: IO[bytes]) -> bool:
    """Before torch 1.6, a file was a series of pickles."""
    file.seek(0)
    return file.read(2) == b"PK"


def check_sums(file: IO[bytes]) -> None:
    """`torch.load` checks none."""
    if not _is_zip(file):
        return
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if any(entry.file_size and not entry.CRC for entry in entries):
            return  # torch can be told to write no checksums
        corrupt = archive.testzip()
        if corrupt:
            raise ValueError(f"its record {corrupt} is corrupt")


def read(file: IO[bytes], path: str | None) -> dict[str, Any]:
    """With the file's `path`, its tensors are mapped, and only a page that is changed is copied."""
    try:
        if path and _can_be_mapped(file):
            with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
                saved = torch.load(path, _copy_if_small, weights_only=True, mmap=True)
        else:
            file.seek(0)
            saved = torch.load(file, "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:  # torch's advice names an option that we lack
        refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
        if not refused:
            raise
        raise ValueError(
            f"loading its {refused[1]} would run pickled code. If you trust the file, allow that "
            "with torch.serialization.add_safe_globals"
        ) from None
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, not a dict")
    return saved


def _can_be_mapped(file: IO[bytes]) -> bool:
    if not _is_zip(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _copy_if_small(storage: Any, location: str) -> Any:
    if storage.nbytes() < _SMALL:
        return storage.clone()
    return storage


def read_rank_record(file: IO[bytes], rank: int, world_size: int) -> dict[str, Any]:
    ranks = 0
    if _is_zip(file):
        with zipfile.ZipFile(file) as archive:
            ranks = sum(name.startswith(f"{_FOLDER}per_rank/") for name in archive.namelist())
            if ranks == world_size:
                return read(io.BytesIO(archive.read(f"{_FOLDER}per_rank/{rank}.pt")), None)
    raise ValueError(
        f"it has per_rank state for {ranks or 'no'} ranks, and this run has {world_size}. "
        "Leave per_rank out to load the rest"
    )
