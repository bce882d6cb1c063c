"""Sending and receiving messages, without blocking."""

import os
import select
import socket
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torchfoo._protocol.files import File
from torchfoo._protocol.frames import Frame, Inbox, dumps, local_frames, remote_frames

# For a rank's socket, which its threads and forks share: the kernel keeps each packet whole.
PACKETS = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM

_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def wait(readers: Collection[int], writers: Collection[int], timeout: float | None) -> set[int]:
    """Wait for any of the descriptors, and return those that can be read."""
    if sys.platform == "darwin":  # its poll() refuses terminals
        return set(select.select(readers, writers, [], timeout)[0])
    poll = select.poll()
    for fd in readers:
        poll.register(fd, select.POLLIN)
    for fd in writers:
        poll.register(fd, select.POLLOUT | (select.POLLIN if fd in readers else 0))
    ready = poll.poll(None if timeout is None else timeout * 1000)
    return {fd for fd, events in ready if events != select.POLLOUT}


def _write(to: socket.socket, data: bytes | memoryview, files: list[File]) -> int:
    return socket.send_fds(to, [data], [file.fd for file in files]) if files else to.send(data)


def send_packet(to: socket.socket, message: object) -> None:
    """Send a message in one write. This needs no lock, and a signal can't cut it in two."""
    for data, files in local_frames(*dumps([message]), packets=True):
        _write(to, data, files)


class Channel:
    """One end of a conversation, for a process that serves several.

    - No method blocks. What doesn't fit is queued, and written by a later `flush`.
    - Messages arrive whole and in order, and a queued message keeps its files open.
    - It owns its descriptors, and they are closed in every fork. So the end of the stream means
      that the other process has closed it, or died.

    `local` says that the stream is a Unix socket, so files pass as descriptors, uncopied.
    """

    def __init__(self, read_fd: int, write_fd: int, *, local: bool) -> None:
        self.read_fd, self.write_fd = read_fd, write_fd
        self.closed = False
        self.backlog = 0  # bytes of messages not yet written
        self._socket = socket.socket(fileno=read_fd) if local else None
        self._packets = bool(self._socket and self._socket.type != socket.SOCK_STREAM)
        for fd in (read_fd, write_fd):
            os.set_blocking(fd, False)
        self._inbox = Inbox(self._socket or read_fd)
        self._outgoing: deque[tuple[Iterator[Frame], int]] = deque()
        self._unwritten, self._attached = memoryview(b""), list[File]()
        _channels.add(self)

    @property
    def writing(self) -> bool:
        return bool(self._outgoing)

    def send(self, *messages: object) -> None:
        self._queue(*dumps(messages))

    def _queue(self, body: bytes, files: list[File]) -> None:
        if self._socket:
            frames = local_frames(body, files, self._packets)
        else:
            frames = remote_frames(body, files)
        if not self.closed:
            self.backlog += len(body)
            self._outgoing.append((frames, len(body)))
        self.flush()

    def flush(self) -> None:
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
            self._unwritten, self._attached = memoryview(frame[0]), frame[1]
        if self._socket:
            written = _write(self._socket, self._unwritten, self._attached)
        else:
            written = os.write(self.write_fd, self._unwritten)
        self._unwritten, self._attached = self._unwritten[written:], []

    def _drop_outgoing(self) -> None:
        self._outgoing.clear()
        self._unwritten, self._attached, self.backlog = memoryview(b""), [], 0

    def receive(self) -> list[Any]:
        """The messages that have come. `EOFError` at the end."""
        try:
            return self._inbox.read()
        except BlockingIOError:
            return []

    def close(self) -> None:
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
    body, files = dumps([message])
    for channel in channels:
        channel._queue(body, files)


def _close_in_child() -> None:
    for channel in list(_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
