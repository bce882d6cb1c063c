"""This module carries messages, and the open files in them, over a socket or a byte stream.

A frame is a kind, a size and a body. On a Unix socket a message's files ride along as descriptors.
Between hosts their content goes ahead of the message, in frames of its own.

The commonest messages have a kind of their own, so that an agent can relay them without unpickling.
"""

import functools
import io
import os
import pickle
import pkgutil
import select
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torchfoo._protocol import flat
from torchfoo._protocol.messages import Answer, Record, Resume, Returned, Submit
from torchfoo._system.files import File, scratch_file

HEADER = struct.Struct("!cQ")
_MESSAGE = b"M"
_MESSAGE_IN_FILE = b"L"  # too large for one packet, so the first file holds the body
_DESCRIPTORS = b"F"
_NEW_FILE = b"N"
_DATA = b"D"
_SEALED: dict[bytes, type] = {
    b"s": Submit,
    b"n": Resume,
    b"r": Returned,
    b"a": Answer,
    b"l": Record,
}
_SEALS = {message: kind for kind, message in _SEALED.items()}
_KINDS = {_MESSAGE, _MESSAGE_IN_FILE, _DESCRIPTORS, _NEW_FILE, _DATA, *_SEALED}
_CHUNK = 1 << 16
_PACKET = 1 << 15
_FILES_PER_FRAME = 128  # Linux takes 253 descriptors at a time
_ROOM_FOR_DESCRIPTORS = 64 + 4 * _FILES_PER_FRAME  # bytes, with a header

Frame = tuple[bytes, list[File]]
# For a rank's socket, which its threads and forks share: the kernel keeps each packet whole.
if sys.platform == "linux":
    PACKETS = socket.SOCK_SEQPACKET
else:
    PACKETS = socket.SOCK_STREAM

_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Sealed(NamedTuple):
    """An agent relays a small message that has no files in this form, without unpickling it."""

    kind: type
    frame: bytes


def type_of(message: object) -> type:
    """Return a message's type, or for a `Sealed` one the type of the message inside."""
    return message.kind if type(message) is Sealed else type(message)


class _Pickler(pickle.Pickler):
    files: list[File]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is File:
            self.files.append(obj)
            return File, ()  # `_Unpickler` takes the next file that it has received
        if isinstance(obj, (int, str)):  # an exit code may be of the user's own enum
            return (int if isinstance(obj, int) else str), obj.__getnewargs__()
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    inbox: "Inbox"

    def find_class(self, module: str, name: str) -> Any:
        return self.inbox.take_file if name == "File" else _find_class(module, name)


@functools.cache
def _find_class(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


def dumps(message: Any) -> tuple[bytes, bytes, list[File]]:
    """Pickle a message, and return its frame's kind, its body and its files."""
    kind = _SEALS.get(type(message))
    is_for_agent = type(message) is Resume and message.mode.maps
    if kind and not is_for_agent:
        body, files = _pickle(flat.flatten(message))
        if not files and len(body) <= _PACKET:
            return kind, body, files
    return _MESSAGE, *_pickle(message)


def _pickle(message: Any) -> tuple[bytes, list[File]]:
    body = io.BytesIO()
    pickler = _Pickler(body, 5)
    pickler.files = []
    pickler.dump(message)
    return body.getvalue(), pickler.files


def local_frames(kind: bytes, body: bytes, files: list[File], packets: bool) -> Iterator[Frame]:
    """Yield a message's frames for a Unix socket, where files pass as descriptors."""
    if packets and len(body) > _PACKET:
        overflow = scratch_file()
        overflow.append(body)
        kind = _MESSAGE_IN_FILE
        body = b""
        files = [overflow, *files]
    while len(files) > _FILES_PER_FRAME:
        yield HEADER.pack(_DESCRIPTORS, 0), files[:_FILES_PER_FRAME]
        files = files[_FILES_PER_FRAME:]
    yield HEADER.pack(kind, len(body)) + body, files


def remote_frames(kind: bytes, body: bytes, files: list[File]) -> Iterator[Frame]:
    """Yield a message's frames for a byte stream, with its files' content first."""
    for file in files:
        yield HEADER.pack(_NEW_FILE, 0), []
        for data in file.chunks(_CHUNK):
            yield HEADER.pack(_DATA, len(data)) + data, []
    yield HEADER.pack(kind, len(body)) + body, []


def frame_of(message: object) -> bytes:
    """Return the bytes that carry a message on a byte stream."""
    return b"".join(data for data, _ in remote_frames(*dumps(message)))


class Inbox:
    """An inbox assembles the frames from a Unix socket or a descriptor into messages."""

    def __init__(self, source: socket.socket | int, relays: bool = False) -> None:
        self._source = source
        self._relays = relays
        self._incoming = bytearray()
        self._files: deque[File] = deque()  # received ahead of their message
        self.waiting: deque[Any] = deque()

    def next(self) -> Any:
        """Wait for one message."""
        while not self.waiting:
            self.waiting += self.read()
        return self.waiting.popleft()

    def read(self) -> list[Any]:
        """Read once, and return the completed messages. Raise `EOFError` at the stream's end."""
        self._incoming += self._read_bytes()
        messages: list[Any] = []
        while len(self._incoming) >= HEADER.size:
            kind, size = HEADER.unpack_from(self._incoming)
            if kind not in _KINDS:
                raise EOFError(f"stray output on the stream: {bytes(self._incoming[:80])!r}")
            end = HEADER.size + size
            if len(self._incoming) < end:
                break
            body = self._incoming[HEADER.size : end]
            del self._incoming[:end]
            if kind in _SEALED and self._relays:
                messages.append(Sealed(_SEALED[kind], HEADER.pack(kind, size) + body))
            elif kind in _SEALED:
                messages.append(flat.rebuild(_SEALED[kind], pickle.loads(body)))
            elif kind == _NEW_FILE:
                self._files.append(scratch_file())
            elif kind == _DATA:
                self._files[-1].append(body)
            elif kind == _MESSAGE_IN_FILE:
                messages.append(self._loads(self.take_file().read()))
            elif kind != _DESCRIPTORS:
                messages.append(self._loads(body))
        return messages

    def _read_bytes(self) -> bytes:
        try:
            if isinstance(self._source, int):
                data = os.read(self._source, _CHUNK)
            else:
                data, extras, _, _ = self._source.recvmsg(_CHUNK, _ROOM_FOR_DESCRIPTORS)
                for _, _, descriptors in extras:
                    for fd in memoryview(descriptors).cast("i"):
                        os.set_inheritable(fd, False)
                        self._files.append(File(fd))
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        return data

    def _loads(self, body: bytes | bytearray) -> Any:
        unpickler = _Unpickler(io.BytesIO(body))
        unpickler.inbox = self
        return unpickler.load()

    def take_file(self) -> File:
        """Remove and return the oldest file that was received ahead of its message."""
        if not self._files:  # the kernel dropped it
            raise OSError("too many open files to receive another; raise `ulimit -n`")
        return self._files.popleft()


def wait(readers: Collection[int], writers: Collection[int], timeout: float | None) -> set[int]:
    """Wait for any of the descriptors, and return those that can be read."""
    if sys.platform != "linux":  # macOS's poll refuses terminals
        return set(select.select(readers, writers, (), timeout)[0])
    poll = select.poll()  # unlike epoll, it holds no descriptor that a fork would share
    for fd in readers:
        poll.register(fd, select.POLLIN)
    for fd in writers:
        poll.register(fd, select.POLLOUT | (select.POLLIN if fd in readers else 0))
    found = poll.poll(timeout and 1000 * max(timeout, 0))
    return {fd for fd, events in found if events & ~select.POLLOUT and fd in readers}


def _write(to: socket.socket, data: bytes | memoryview, files: list[File]) -> int:
    return socket.send_fds(to, [data], [file.fd for file in files]) if files else to.send(data)


def send_packet(to: socket.socket, message: object) -> None:
    """Send a message in one write. This needs no lock, and a signal can't cut it in two."""
    for data, files in local_frames(*dumps(message), packets=True):
        _write(to, data, files)


class Channel:
    """A channel is one end of a connection, for a process that serves several.

    - No method blocks. What doesn't fit is queued, and written by a later `flush`.
    - Messages arrive whole and in order, and a queued message keeps its files open.
    - It owns its descriptors, and they are closed in every fork. So the end of the stream means
      that the other process has closed it, or died.

    `local` says that the stream is a Unix socket, so files pass as descriptors, uncopied. One that
    `relays` gives `Sealed` messages as they are.
    """

    def __init__(self, read_fd: int, write_fd: int, *, local: bool, relays: bool = False) -> None:
        self.read_fd = read_fd
        self.write_fd = write_fd
        self.closed = False
        self.backlog = 0  # bytes of messages not yet written
        self._socket: socket.socket | None = socket.socket(fileno=read_fd) if local else None
        self._packets = bool(self._socket and self._socket.type != socket.SOCK_STREAM)
        for fd in (read_fd, write_fd):
            os.set_blocking(fd, False)
        self._inbox = Inbox(self._socket or read_fd, relays)
        self.held: list[bytes] = []  # sealed frames, which go with the next message or `release`
        self._outgoing: deque[tuple[Iterator[Frame], int]] = deque()
        self._unwritten = memoryview(b"")
        self._attached = list[File]()
        _channels.add(self)

    @property
    def writing(self) -> bool:
        """Return whether queued data has yet to be written."""
        return bool(self._outgoing)

    def send(self, *messages: object) -> None:
        """Queue the messages behind any held ones, and write as much as fits."""
        for message in messages:
            if type(message) is Sealed:
                self.held.append(message.frame)
            else:
                self._queue(*dumps(message))
        self.release()

    def hold(self, messages: Iterable[Sealed]) -> None:
        """Buffer sealed messages until the next `send` or `release`."""
        self.held += [message.frame for message in messages]

    def release(self) -> None:
        """Send the held messages together."""
        if self.held:
            data = b"".join(self.held)
            self.held = []
            self._queue_bytes(data)

    def _queue(self, kind: bytes, body: bytes, files: list[File]) -> None:
        self.release()
        if not files and len(body) <= _PACKET:
            self._queue_bytes(HEADER.pack(kind, len(body)) + body)
        elif self._socket:
            self._queue_frames(local_frames(kind, body, files, self._packets), len(body))
        else:
            self._queue_frames(remote_frames(kind, body, files), len(body))

    def _queue_bytes(self, data: bytes) -> None:
        """Write frames that have no files, and queue only what doesn't fit."""
        if not (self._outgoing or self.closed):
            try:  # noqa: SIM105, since `suppress` would take as long as the write
                data = data[os.write(self.write_fd, data) :]
            except (BlockingIOError, ConnectionError):
                pass
        if data:
            self._queue_frames(iter([(data, list[File]())]), len(data))

    def _queue_frames(self, frames: Iterator[Frame], size: int) -> None:
        if not self.closed:
            self.backlog += size
            self._outgoing.append((frames, size))
        self.flush()

    def flush(self) -> None:
        """Write as much of the queued data as fits without blocking."""
        try:
            while self._outgoing:
                self._write_some()
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will report the end of the stream
            self._drop_outgoing()

    def _write_some(self) -> None:
        if not self._unwritten:
            frame = next(self._outgoing[0][0], None)
            if frame is None:
                self.backlog -= self._outgoing.popleft()[1]
                return
            self._unwritten = memoryview(frame[0])
            self._attached = frame[1]
        if self._socket:
            written = _write(self._socket, self._unwritten, self._attached)
        else:
            written = os.write(self.write_fd, self._unwritten)
        self._unwritten = self._unwritten[written:]
        self._attached = []

    def _drop_outgoing(self) -> None:
        self._outgoing.clear()
        self._unwritten = memoryview(b"")
        self._attached = []
        self.backlog = 0

    def receive(self) -> list[Any]:
        """Return the messages that have arrived. Raise `EOFError` at the stream's end."""
        try:
            return self._inbox.read()
        except BlockingIOError:
            return []

    def close(self) -> None:
        """Close the descriptors, and drop whatever is unsent or partly received."""
        if self.closed:
            return
        self.closed = True
        self._drop_outgoing()
        self._inbox = Inbox(-1)  # drops the files of a message that came in part
        if self._socket:
            self._socket.detach()
        for fd in {self.read_fd, self.write_fd}:
            os.close(fd)


def send_to_all(channels: Iterable[Channel], message: object) -> None:
    """Send a message on every channel, pickling it only once."""
    frame = None if type(message) is Sealed else dumps(message)
    for channel in channels:
        if frame:
            channel._queue(*frame)
        else:
            channel.send(message)


def _close_in_child() -> None:
    for channel in list(_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
