"""Framing: messages, and the files in them, over a byte stream."""

import ctypes
import io
import os
import pickle
import select
import socket
import struct
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from torchfoo._protocol.messages import File

_HEADER = struct.Struct("!cQ")
_MESSAGE, _DESCRIPTOR, _NEW_FILE, _DATA = b"M", b"F", b"N", b"D"
_CHUNK = 1 << 18

# From the C library, since conda's builds of Python lack `os.memfd_create`.
_memfd_create = sys.platform == "linux" and getattr(ctypes.CDLL(None), "memfd_create", None)
_MFD_CLOEXEC = 1

_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def scratch_file() -> File:
    """A nameless file. On Linux it is memory that the size of /dev/shm doesn't limit."""
    if _memfd_create and (fd := _memfd_create(b"torchfoo", _MFD_CLOEXEC)) >= 0:
        return File(fd)
    with tempfile.TemporaryFile() as file:
        return File(os.dup(file.fileno()))


def wait(readers: Collection[int], writers: Collection[int], timeout: float) -> set[int]:
    """Wait for any of the descriptors, and return those that can be read."""
    timeout = max(timeout, 0)
    if sys.platform == "darwin":  # its poll() refuses terminals
        return set(select.select(readers, writers, [], timeout)[0])
    poll = select.poll()
    for fd in readers:
        poll.register(fd, select.POLLIN)
    for fd in writers:
        poll.register(fd, select.POLLOUT | (select.POLLIN if fd in readers else 0))
    return {fd for fd, events in poll.poll(timeout * 1000) if events != select.POLLOUT}


class _Pickler(pickle.Pickler):
    files: list[File]

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) is not File:
            return None
        self.files.append(obj)
        return len(self.files)

    def reducer_override(self, obj: Any) -> Any:
        for base in (int, str):  # an exit code or a log level may be of the user's own enum
            if isinstance(obj, base):
                return base, base.__getnewargs__(obj)  # type: ignore[arg-type]
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    channel: "Channel"

    def persistent_load(self, pid: object) -> File:
        return self.channel._claim_file()


class Channel:
    """One end of a conversation. It owns its descriptors.

    `local` says that the stream is a Unix socket, so files pass as descriptors, uncopied.
    """

    def __init__(self, read_fd: int, write_fd: int, *, local: bool, blocking: bool = False) -> None:
        self.read_fd, self.write_fd = read_fd, write_fd
        self.closed = False
        self.backlog = 0  # bytes of messages not yet written
        self._socket = socket.socket(fileno=read_fd) if local else None
        for fd in (read_fd, write_fd):
            os.set_blocking(fd, blocking)
        self._lock = threading.Lock()
        self._outgoing: deque[Iterator[tuple[bytes, File | None]]] = deque()
        self._unwritten, self._attached = memoryview(b""), list[int]()
        self._incoming = bytearray()
        self._files: deque[File] = deque()  # received ahead of their message
        if not blocking:
            _channels.add(self)

    def copy(self) -> "Channel":
        """For a fork of a rank: the same socket, without the parent's lock and buffers."""
        fd = os.dup(self.read_fd)
        return Channel(fd, fd, local=True, blocking=True)

    def send(self, message: object) -> None:
        """Queue a message and write what fits."""
        body = io.BytesIO()
        pickler = _Pickler(body, 5)
        pickler.files = []
        pickler.dump(message)
        with self._lock:
            if not self.closed:
                self.backlog += body.tell()
                self._outgoing.append(self._frames(body.getvalue(), pickler.files))
        self.flush()

    def _frames(self, body: bytes, files: list[File]) -> Iterator[tuple[bytes, File | None]]:
        for file in files:
            if self._socket:
                yield _HEADER.pack(_DESCRIPTOR, 0), file
                continue
            yield _HEADER.pack(_NEW_FILE, 0), None
            for offset in range(0, os.fstat(file.fd).st_size, _CHUNK):
                data = os.pread(file.fd, _CHUNK, offset)
                yield _HEADER.pack(_DATA, len(data)) + data, None
        yield _HEADER.pack(_MESSAGE, len(body)) + body, None
        self.backlog -= len(body)

    def flush(self) -> None:
        with self._lock:
            try:
                while self._outgoing:
                    if self._attached and self._socket:
                        written = socket.send_fds(self._socket, [self._unwritten], self._attached)
                    elif self._unwritten:
                        written = os.write(self.write_fd, self._unwritten)
                    elif frame := next(self._outgoing[0], None):
                        self._unwritten = memoryview(frame[0])
                        self._attached = [frame[1].fd] if frame[1] else []
                        continue
                    else:
                        self._outgoing.popleft()
                        continue
                    self._unwritten, self._attached = self._unwritten[written:], []
            except BlockingIOError:
                pass
            except ConnectionError:  # `receive` will report the end of the stream
                self._outgoing.clear()
                self.backlog = 0

    def receive(self) -> list[Any]:
        """Read once, and return the messages that are now whole. `EOFError` at the end."""
        try:
            if self._socket:
                data, fds, _, _ = socket.recv_fds(self._socket, _CHUNK, 16)
                for fd in fds:
                    os.set_inheritable(fd, False)
                self._files += map(File, fds)
            else:
                data = os.read(self.read_fd, _CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._incoming += data
        messages = []
        while len(self._incoming) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._incoming)
            if kind not in (_MESSAGE, _DESCRIPTOR, _NEW_FILE, _DATA):
                raise EOFError(f"stray output on the stream: {bytes(self._incoming[:80])!r}")
            end = _HEADER.size + size
            if len(self._incoming) < end:
                break
            body = self._incoming[_HEADER.size : end]
            del self._incoming[:end]
            if kind == _NEW_FILE:
                self._files.append(scratch_file())
            elif kind == _DATA:
                with open(self._files[-1].fd, "ab", closefd=False) as file:
                    file.write(body)
            elif kind == _MESSAGE:
                unpickler = _Unpickler(io.BytesIO(body))
                unpickler.channel = self
                messages.append(unpickler.load())
        return messages

    def _claim_file(self) -> File:
        if not self._files:  # the kernel dropped it
            raise OSError("too many open files to receive another; raise `ulimit -n`")
        return self._files.popleft()

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._outgoing.clear()
            self.backlog = 0
            if self._socket:
                self._socket.detach()
            for fd in {self.read_fd, self.write_fd}:
                os.close(fd)

    @property
    def writing(self) -> bool:
        return bool(self._outgoing)


def _close_in_child() -> None:
    # The end of a stream tells of a process's death, so no fork may keep one open.
    for channel in list(_channels):
        channel._lock = threading.Lock()
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
