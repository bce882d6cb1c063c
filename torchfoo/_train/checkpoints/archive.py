"""A checkpoint is the zip archive that `torch.save` makes of the user's dict, and this reads it.

It has a pickle, and a record for each tensor's memory. `torch.save` needs all tensors at once, so
the records are listed here, and `writer.py` writes them one at a time.

Each rank's own state is one more record, and itself a `torch.save` file. `torch.load` skips
these, so the dict has no reserved key.
"""

import io
import mmap
import pickle
import re
import sys
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import torch

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train import containers
from torchfoo._train.containers import is_dtensor

FOLDER = "archive/"  # as torch names it when it is given an open file
_SMALL = 64 << 10  # bytes, below which a loaded tensor is a copy, and keeps no file in memory

Data = Any  # bytes, a memoryview, or a tensor of bytes on any device


class Record(NamedTuple):
    """A record is one file in the archive. That of a sharded tensor has no data yet."""

    name: str
    size: int
    data: Data

    def copy(self) -> "Record":
        """Return a record that training can't change."""
        is_tensor = isinstance(self.data, torch.Tensor)
        return self._replace(data=copy_to_cpu(self.data)) if is_tensor else self


def on_cpu(data: Data) -> memoryview:
    """Return the bytes, which are copied only from a GPU."""
    if not isinstance(data, torch.Tensor):
        return memoryview(data)
    if not data.is_cpu:
        return copy_to_cpu(data)
    return numpy.from_dlpack(data).data  # after `.numpy()` it could never be resized


def copy_to_cpu(data: torch.Tensor) -> memoryview:
    """Return a copy of a tensor of bytes."""
    return devices.scratch(data.shape, data.dtype, devices.CPU).copy_(data).numpy().data


def rank_record(rank: int, data: bytes | memoryview) -> Record:
    """Return the record of a rank's own state."""
    return Record(f"per_rank/{rank}.pt", len(data), data)


def to_records(content: Any) -> tuple[list[Record], dict[int, str]]:
    """Return the records, and the name of each DTensor's by its id. Tied ones share the first's."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(content)
    first = {"data.pkl": file.getvalue(), "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    records = [Record(name, len(data), data) for name, data in first.items()]
    return [*records, *pickler.records.values()], pickler.names_of_shards


class _StoragePlaceholder:
    """This stands for the storage that a DTensor will have once it is gathered."""

    def __init__(self, sharded: Any, empty_storage: Any) -> None:
        self.sharded = sharded
        self.empty_storage = empty_storage


class _Pickler(pickle.Pickler):
    """This pickles as `torch.save` does, but each tensor as a whole one on the CPU."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.records: dict[object, Record] = {}
        self.names_of_shards: dict[int, str] = {}

    def persistent_id(self, obj: Any) -> Any:
        """Add a record for a storage, and return the id that `torch.save` would give it."""
        new_name = f"data/{len(self.records)}"
        if isinstance(obj, _StoragePlaceholder):
            size = obj.sharded.numel() * obj.sharded.dtype.itemsize
            record = self.records.setdefault(_memory_key(obj.sharded), Record(new_name, size, None))
            if record.name == new_name:
                self.names_of_shards[id(obj.sharded)] = new_name
            obj = obj.empty_storage
        elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            # `torch.load` gives a record only one dtype, so memory that has two is stored twice.
            storage, dtype = pytorch.untyped(obj)
            size = storage.nbytes() - storage.nbytes() % dtype.itemsize
            new = Record(new_name, size, devices.as_tensor(storage)[:size])
            record = self.records.setdefault((pytorch.storage_identity(storage), dtype), new)
        else:
            return None
        return pytorch.saved_storage_id(obj, record.name.removeprefix("data/"), record.size)

    def reducer_override(self, obj: Any) -> Any:
        """Pickle a DTensor as a whole tensor, whose data is written later."""
        if not is_dtensor(obj):
            return NotImplemented
        empty = torch.empty(0, dtype=obj.dtype, device=devices.CPU)
        rebuild, (empty_storage, offset, _, _, *rest) = empty.__reduce_ex__(2)
        strides = torch.empty(obj.shape, device="meta").stride()
        return rebuild, (
            _StoragePlaceholder(obj, empty_storage),
            offset,
            tuple(obj.shape),
            strides,
            *rest,
        )


def _memory_key(sharded: Any) -> object:
    """Return a key for a DTensor's memory, which is the same for tied weights."""
    local = sharded.detach().to_local()
    if not local.numel():
        return id(sharded)
    return local.device, local.data_ptr(), local.dtype, sharded.shape, local.stride()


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
    """Return whether the file is a zip archive. Before torch 1.6, it was a series of pickles."""
    file.seek(0)
    return file.read(2) == b"PK"


def check_sums(file: IO[bytes]) -> None:
    """Raise if a record's checksum is wrong. `torch.load` checks none."""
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
    """Return the dict that the file holds.

    With the file's `path`, its tensors are mapped, and only a page that is changed is copied.
    """
    try:
        if path and _can_be_mapped(file):
            with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
                saved = torch.load(path, "cpu", weights_only=True, mmap=True)
            _copy_small_tensors(saved)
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


def _copy_small_tensors(saved: Any) -> None:
    """Give small mapped tensors memory of their own.

    torch refuses to do that as it loads, for a tensor subclass.
    """
    copies: dict[tuple[int, int], torch.UntypedStorage] = {}
    for tensor in containers.leaves(saved).values():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            continue
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            continue
        storage = tensor.untyped_storage()
        if storage.nbytes() < _SMALL and not storage.resizable():
            key = storage.data_ptr(), storage.nbytes()
            if key not in copies:
                copies[key] = storage.clone()
            with torch.no_grad():
                tensor.set_(copies[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def read_rank_record(file: IO[bytes], rank: int, world_size: int) -> dict[str, Any]:
    """Return this rank's own state, or raise unless it was saved at this world size."""
    ranks = 0
    if _is_zip(file):
        with zipfile.ZipFile(file) as archive:
            ranks = sum(name.startswith(f"{FOLDER}per_rank/") for name in archive.namelist())
            if ranks == world_size:
                return read(io.BytesIO(archive.read(f"{FOLDER}per_rank/{rank}.pt")), None)
    raise ValueError(
        f"it has per_rank state for {ranks or 'no'} ranks, and this run has {world_size}. "
        "Leave per_rank out to load the rest"
    )
