"""This module puts one copy of a checkpoint in each host's memory, for all its ranks to read.

Mapping the file itself would need a shared file system, and would change the loaded tensors if the
user then wrote to that file.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from torchfoo._system.files import scratch_file
from torchfoo._train.checkpoints import archive
from torchfoo._train.checkpoints.agreement import failing_together
from torchfoo._train.collectives import transfer
from torchfoo._train.current_rank import get_local_rank

_CHUNK = 8 << 20


class HostCopy(NamedTuple):
    """This is the open copy of a checkpoint on this host."""

    file: IO[bytes]
    path: str | None  # under /proc, if the system has that


class FileLocation(NamedTuple):
    """This tells another rank on the same host how to open a file that this one has open."""

    path: str
    label: str  # unique, since a process on another host may have the same id

    @classmethod
    def of(cls, file: IO[bytes], label: str) -> "FileLocation":
        """Return the location of a file whose name has the unique `label` in it."""
        return cls(f"/proc/{os.getpid()}/fd/{file.fileno()}", label)

    def can_be_opened(self) -> bool:
        """Return whether this process can open the file."""
        with suppress(OSError):
            return self.label in os.readlink(self.path)
        return False


@contextmanager
def opened(path: Path, reader: int, prefix: str) -> Iterator[HostCopy]:
    """Yield this host's copy of the file, with its checksums verified.

    This is a collective, in which only rank `reader` reads `path`.
    """
    rank, _ = transfer.rank_and_size()
    label = f"torchfoo-{uuid.uuid4().hex}"
    own = scratch_file(label)
    with ExitStack() as closing:
        file: IO[bytes] = closing.enter_context(open(own.fd, "r+b", closefd=False))
        size = 0
        with failing_together(prefix):
            if rank == reader:
                archive.check_kind(path)
                _copy_and_check(path, file)
                size = file.tell()

        shares_file = rank == reader or get_local_rank() == 0
        location = FileLocation.of(file, label) if shares_file else None
        locations = transfer.gather_small(location, "load_checkpoint")
        holder = _first_that_opens(locations, reader)
        if holder is None:  # this rank is in a container of its own, say
            holder = rank
        holders, sizes = zip(*transfer.gather_small((holder, size), "load_checkpoint"), strict=True)

        if set(holders) != {reader}:
            receives = rank in holders and rank != reader
            with failing_together(prefix):
                if receives:
                    file.truncate(sizes[reader])  # which fails now, if writing would
            _broadcast(file, sizes[reader], reader, receives)
        with failing_together(prefix):
            if holder != rank:
                file = closing.enter_context(open(locations[holder].path, "rb"))
        own_path = f"/proc/self/fd/{file.fileno()}"
        yield HostCopy(file, own_path if os.path.exists(own_path) else None)


def _copy_and_check(path: Path, copy: IO[bytes]) -> None:
    """Copy the file and verify its checksums at once, since each takes about as long."""
    with open(path, "rb") as source, open(path, "rb") as duplicate, ThreadPoolExecutor(1) as thread:
        before = os.fstat(source.fileno())
        checking = thread.submit(archive.check_sums, duplicate)
        shutil.copyfileobj(source, copy, _CHUNK // 32)
        copy.flush()
        checking.exception()  # this waits
        after = os.fstat(duplicate.fileno())
    if os.path.samestat(before, after) and before.st_mtime_ns == after.st_mtime_ns:
        checking.result()
    else:  # a save came in between, so what was checked may not be what was copied
        archive.check_sums(copy)
        copy.seek(0, os.SEEK_END)


def _first_that_opens(locations: list[FileLocation | None], reader: int) -> int | None:
    """Return the first rank whose file this process can open, or `None`.

    The reader comes first, since its copy is there already.
    """
    for rank in (reader, *range(len(locations))):
        location = locations[rank]
        if location and location.can_be_opened():
            return rank
    return None


def _broadcast(file: IO[bytes], size: int, reader: int, receives: bool) -> None:
    rank, _ = transfer.rank_and_size()
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    file.seek(0)
    for start in range(0, size, _CHUNK):
        chunk = buffer[: size - start]
        if rank == reader:
            chunk[:] = file.read(len(chunk))
        transfer.broadcast_into([chunk], reader)
        if receives:
            file.write(chunk)
    file.flush()
