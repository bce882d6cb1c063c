"""Framing: messages, and the files in them, over a socket or a byte stream.

A frame is a kind, a size and a body. On a Unix socket a message's files ride along as descriptors.
Between hosts their content goes ahead of the message, in frames of its own.
"""

import functools
import io
import os
import pickle
import pkgutil
import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torchfoo._protocol.files import File, scratch_file

HEADER = struct.Struct("!cQ")
_MESSAGES = b"M"
_MESSAGES_IN_FILE = b"L"  # too large for one packet, so the first file holds them
_DESCRIPTORS, _NEW_FILE, _DATA = b"F", b"N", b"D"
_CHUNK = 1 << 16
_PACKET = 1 << 15
_FILES_PER_FRAME = 128  # Linux takes 253 descriptors at a time

Frame = tuple[bytes, list[File]]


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


def dumps(messages: Sequence[object]) -> Frame:
    body = io.BytesIO()
    pickler = _Pickler(body, 5)
    pickler.files = []
    pickler.dump(messages)
    return body.getvalue(), pickler.files


def local_frames(body: bytes, files: list[File], packets: bool) -> Iterator[Frame]:
    kind = _MESSAGES
    if packets and len(body) > _PACKET:
        overflow = scratch_file()
        overflow.append(body)
        kind, body, files = _MESSAGES_IN_FILE, b"", [overflow, *files]
    while len(files) > _FILES_PER_FRAME:
        yield HEADER.pack(_DESCRIPTORS, 0), files[:_FILES_PER_FRAME]
        files = files[_FILES_PER_FRAME:]
    yield HEADER.pack(kind, len(body)) + body, files


def remote_frames(body: bytes, files: list[File]) -> Iterator[Frame]:
    for file in files:
        yield HEADER.pack(_NEW_FILE, 0), []
        for data in file.chunks(_CHUNK):
            yield HEADER.pack(_DATA, len(data)) + data, []
    yield HEADER.pack(_MESSAGES, len(body)) + body, []


def frame_of(message: object) -> bytes:
    return b"".join(data for data, _ in remote_frames(*dumps([message])))


class Inbox:
    """Puts the frames that come from a Unix socket, or a descriptor, together into messages."""

    def __init__(self, source: socket.socket | int) -> None:
        self._source = source
        self._incoming = bytearray()
        self._files: deque[File] = deque()  # received ahead of their message
        self.waiting: deque[Any] = deque()

    def next(self) -> Any:
        """Wait for one message."""
        while not self.waiting:
            self.waiting += self.read()
        return self.waiting.popleft()

    def read(self) -> list[Any]:
        """Read once, and return the messages that are now whole. `EOFError` at the end."""
        self._incoming += self._read_bytes()
        messages: list[Any] = []
        while len(self._incoming) >= HEADER.size:
            kind, size = HEADER.unpack_from(self._incoming)
            if kind not in (_MESSAGES, _MESSAGES_IN_FILE, _DESCRIPTORS, _NEW_FILE, _DATA):
                raise EOFError(f"stray output on the stream: {bytes(self._incoming[:80])!r}")
            end = HEADER.size + size
            if len(self._incoming) < end:
                break
            body = self._incoming[HEADER.size : end]
            del self._incoming[:end]
            if kind == _NEW_FILE:
                self._files.append(scratch_file())
            elif kind == _DATA:
                self._files[-1].append(body)
            elif kind == _MESSAGES:
                messages += self._loads(body)
            elif kind == _MESSAGES_IN_FILE:
                messages += self._loads(self.take_file().read())
        return messages

    def _read_bytes(self) -> bytes:
        try:
            if isinstance(self._source, int):
                data = os.read(self._source, _CHUNK)
            else:
                data, fds, _, _ = socket.recv_fds(self._source, _CHUNK, _FILES_PER_FRAME)
                for fd in fds:
                    os.set_inheritable(fd, False)
                    self._files.append(File(fd))
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        return data

    def _loads(self, body: bytes | bytearray) -> Sequence[Any]:
        unpickler = _Unpickler(io.BytesIO(body))
        unpickler.inbox = self
        return unpickler.load()

    def take_file(self) -> File:
        if not self._files:  # the kernel dropped it
            raise OSError("too many open files to receive another; raise `ulimit -n`")
        return self._files.popleft()
