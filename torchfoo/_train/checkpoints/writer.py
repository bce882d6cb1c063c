"""This writes a checkpoint's zip archive, in which each record's offset is known from the start.

So several ranks can write their own parts of one record. The checksums and the waiting for the disk
overlap the writing, which they don't in `torch.save`.
"""

import functools
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from torchfoo._train.checkpoints.archive import FOLDER, Data, Record, on_cpu

_ALIGNMENT = 64  # of each record's start, since tensors are mapped where they lie
_HEADER_SIZE = 54  # of a zip64 record, without its name and its padding's bytes
_CHUNK = 8 << 20  # bytes
_SYNC_EVERY = 32 << 20  # bytes
_CRC_POLYNOMIAL = 0xEDB88320  # with the coefficient of x**0 in the highest bit


class Span(NamedTuple):
    """A span is a byte range of the file that has been written."""

    start: int
    size: int
    checksum: int


class Output:
    """An output writes spans of one file. It calls `on_progress` after each few megabytes."""

    def __init__(self, file: IO[bytes], on_progress: Callable[[], None] = lambda: None) -> None:
        self._file = file
        self._on_progress = on_progress
        self._threads = ThreadPoolExecutor(2, "torchfoo's checkpoint")
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._threads.shutdown()
        if kind is None:
            self._file.flush()
            self._await_disk()

    def write(self, start: int, data: Data) -> Span:
        """Write the data at this offset."""
        view = on_cpu(data)
        summing = self._in_thread(zlib.crc32, view) if len(view) > _CHUNK // 8 else None
        self._file.seek(start)
        for offset in range(0, len(view), _CHUNK):
            self._unsynced += self._file.write(view[offset : offset + _CHUNK])
            # Little is then left for the last `fsync`, during which no progress shows.
            if self._unsynced > _SYNC_EVERY and not isinstance(self._file, io.BytesIO):
                self._await_disk()
                self._syncing = self._in_thread(os.fsync, self._file.fileno())
                self._unsynced = 0
            self._on_progress()
        return Span(start, len(view), summing.result() if summing else zlib.crc32(view))

    def _in_thread(self, func: Callable[..., Any], argument: object) -> "Future[Any]":
        try:
            return self._threads.submit(func, argument)
        except RuntimeError:  # Python is exiting, as it may be during a save with wait=False
            done: Future[Any] = Future()
            done.set_result(func(argument))
            return done

    def _await_disk(self) -> None:
        if self._syncing:
            self._syncing.result()


class Layout:
    """The layout has the offset of each record in the file."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.starts: dict[str, int] = {}  # of each record's data, by name
        self._entries: list[zipfile.ZipInfo] = []
        self._end = 0
        for record in records:
            entry = zipfile.ZipInfo(FOLDER + record.name)
            header_end = self._end + _HEADER_SIZE + len(entry.filename)
            padding = -header_end % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # as torch pads
            entry.header_offset = self._end
            entry.file_size = entry.compress_size = record.size
            self._entries.append(entry)
            self.starts[record.name] = header_end + padding
            self._end = header_end + padding + record.size

    def write_data(self, output: Output) -> list[Span]:
        """Write the records that have their data."""
        ready = (record for record in self.records if record.data is not None)
        return [output.write(self.starts[record.name], record.data) for record in ready]

    def write_directory(self, file: IO[bytes], spans: Iterable[Span]) -> None:
        """Write the headers and the directory, once the `spans` cover all records."""
        by_start = {span.start: span for span in spans if span.size}
        with zipfile.ZipFile(file, "w") as archive:
            for entry, position in zip(self._entries, self.starts.values(), strict=True):
                entry.CRC = 0
                end = position + entry.file_size
                while position < end:
                    _, size, checksum = by_start[position]
                    entry.CRC = _shifted(entry.CRC, size) ^ checksum
                    position += size
                file.seek(entry.header_offset)
                file.write(entry.FileHeader(zip64=True))
            archive.filelist += self._entries
            archive.start_dir = self._end


def write(file: IO[bytes], records: list[Record]) -> None:
    """Write a whole archive from this process alone."""
    layout = Layout(records)
    with Output(file) as output:
        spans = layout.write_data(output)
    layout.write_directory(file, spans)


def _shifted(checksum: int, size: int) -> int:
    """Return what a CRC-32 adds to that of the next `size` bytes, to give the CRC-32 of both."""
    return _multiply(checksum, _power_of_x(8 * size)) if checksum else 0


@functools.lru_cache(maxsize=4096)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << (31 - exponent)
    half = _power_of_x(exponent // 2)
    return _multiply(_multiply(half, half), _power_of_x(exponent % 2))


def _multiply(first: int, second: int) -> int:
    """Multiply two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product
