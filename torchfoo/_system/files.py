"""This module wraps open files, which messages between processes can carry."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Callable, Iterator

# From the C library, since conda's builds of Python lack `os.memfd_create`.
_memfd_create = sys.platform == "linux" and getattr(ctypes.CDLL(None), "memfd_create", None)
_MFD_CLOEXEC = 1


class File:
    """This is an open file. A channel passes on its descriptor or, between hosts, its content.

    It is closed with its last reference, unless it is borrowed from an `owner`.
    """

    def __init__(self, fd: int, owner: object = None) -> None:
        self.fd = fd
        self._owner = owner

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        if self._owner is None:
            close(self.fd)

    def size(self) -> int:
        """Return the file's size in bytes."""
        return os.fstat(self.fd).st_size

    def append(self, data: bytes | bytearray | memoryview) -> None:
        """Write `data` at the end of the file."""
        with open(self.fd, "ab", closefd=False) as out:
            out.write(data)

    def chunks(self, longest: int) -> Iterator[bytes]:
        """Yield the whole content in chunks, without moving the position that processes share."""
        size = self.size()
        for offset in range(0, size, longest):
            yield os.pread(self.fd, min(longest, size - offset), offset)

    def read(self) -> bytes:
        """Return the whole content."""
        return b"".join(self.chunks(1 << 30))  # Linux reads under 2 GiB at a time


def scratch_file(label: str = "torchfoo") -> File:
    """Return a new nameless file.

    On Linux it is memory that the size of /dev/shm doesn't limit, and `label` shows in /proc.
    """
    if _memfd_create:
        fd = _memfd_create(label.encode(), _MFD_CLOEXEC)
        if fd >= 0:  # a sandbox may refuse it
            return File(fd)
    with tempfile.TemporaryFile() as file:
        return File(os.dup(file.fileno()))
