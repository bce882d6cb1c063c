"""Putting several ranks' output on one stream, so that lines never mix."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_HOLD_SECONDS, _HOLD_SIZE = 1.0, 1 << 23
_UP = re.compile(r"\x1b\[\d*A")
_ERASE_ROWS = re.compile(r"\r\x1b\[2K(\x1b\[1A\x1b\[2K)*")  # how rich starts each frame
_MOVES = re.compile(r"\x1b\[[\d;?]*[A-Za-ln-z]")  # every escape but colour


class Screen:
    """One of the caller's streams. Rank 0 writes freely; others' lines go between its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open = ""  # rank 0's unfinished line
        self._held: list[str] = []
        self._held_size, self._held_at = 0, 0.0

    def _write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        if text and stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

    def _take_held(self) -> str:
        text, self._held, self._held_size = "".join(self._held), [], 0
        return text

    def write_first(self, text: str) -> None:
        """Rank 0's text. Held lines go after its last newline, or where rich erases a frame."""
        erased = _ERASE_ROWS.search(text) if self._held else None
        gap = erased.end() if erased else text.rfind("\n") + 1
        self._write(text[:gap] + (self._take_held() if gap else "") + text[gap:])
        line = (self._open + text).rpartition("\n")[2]
        frame = line.rstrip("\r").rfind("\r")
        self._open = line[max(frame, 0) :][-4096:] if _MOVES.sub("", line) else ""

    def write_other(self, lines: str) -> None:
        """Other ranks' whole lines. They are held while rank 0 is in the middle of one."""
        if not self._open or self._is_bar():
            self._write(self._lift() + self._take_held() + lines + self._restore())
            return
        if not self._held:
            self._held_at = time.monotonic()
        self._held.append(lines)
        self._held_size += len(lines)
        self.tick()

    def _is_bar(self) -> bool:
        return "\r" in self._open

    def _lift(self) -> str:
        """What takes rank 0's progress bar off the screen."""
        if not self._is_bar():
            return ""
        stream = getattr(sys, self._name)
        terminal = hasattr(stream, "isatty") and stream.isatty()
        return "\r\x1b[J" if terminal else f"\r{' ' * len(self._open)}\r"

    def _restore(self) -> str:
        """What puts it back. Nested bars, which move the cursor, come back by themselves."""
        if self._is_bar() and not _UP.search(_ERASE_ROWS.sub("", self._open)):
            return self._open
        if self._is_bar():
            self._open = ""
        return ""

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Keep the bar out of the way of something else that writes here."""
        self._write(self._lift())
        yield
        self._write(self._restore())

    def tick(self, last: bool = False) -> None:
        """Break rank 0's line, if others have waited for its end too long."""
        late = time.monotonic() - self._held_at > _HOLD_SECONDS
        if self._held and (last or late or self._held_size > _HOLD_SIZE):
            self._write("\n" + self._take_held())
            self._open = ""


class Lines:
    """Cuts a rank's text into prefixed lines. Of a progress bar, only the last state is kept."""

    def __init__(self, rank: int) -> None:
        self._prefix, self._partial = f"[rank {rank}] ", ""

    def feed(self, text: str, last: bool = False) -> str:
        *lines, self._partial = (self._partial + text).split("\n")
        self._partial = self._partial[max(self._partial.rstrip("\r").rfind("\r"), 0) :]
        if self._partial and (last or len(self._partial) > _HOLD_SIZE):
            lines.append(self._partial)
            self._partial = ""
        return "".join(map(self._shown, lines))

    def _shown(self, line: str) -> str:
        if "\r" in line or "\x1b" in line:
            state = _MOVES.sub("", line).rstrip("\r").rpartition("\r")[2]
            if _UP.search(line) or (line != "\r" and not state.strip()):
                return ""
            line = state
        return f"{self._prefix}{line}\n"
