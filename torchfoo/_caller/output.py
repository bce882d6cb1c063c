"""This module relays the ranks' output and logs to the caller's streams, handlers and `log_dir`."""

import codecs
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from torchfoo._options import Options
from torchfoo._payload.mirror import log_records
from torchfoo._protocol.messages import Output, RankSetup, Record

_Decoder = codecs.getincrementaldecoder("utf-8")
_LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
_HOLD_SECONDS = 1.0
_HOLD_SIZE = 1 << 23
_UP = re.compile(r"\x1b\[\d*A")
_ERASE_ROWS = re.compile(r"\r\x1b\[2K(\x1b\[1A\x1b\[2K)*")  # how rich starts each frame
_MOVES = re.compile(r"\x1b\[[\d;?]*[A-Za-ln-z]")  # every escape but colour


def terminals(apart: bool) -> dict[str, tuple[int, int] | None]:
    """Return the caller's streams by name, with the size of those that are terminals.

    If both lead to one place, ranks get a single stream too, which keeps their order, unless the
    two must be kept `apart`.
    """
    found: dict[str, tuple[int, int] | None] = {"stdout": None, "stderr": None}
    with suppress(AttributeError, OSError, ValueError):
        unredirected = (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
        if unredirected and not apart and os.path.sameopenfile(1, 2):
            del found["stderr"]
    for name in found:
        with suppress(AttributeError, OSError, ValueError):
            stream = getattr(sys, name)
            if stream.isatty():
                columns, rows = os.get_terminal_size(stream.fileno())
                found[name] = rows, columns
    return found


class OutputRelay:
    """This shows what the ranks print and log as it arrives, and saves it under `log_dir`."""

    def __init__(self, options: Options) -> None:
        self._show_ranks = options.show_ranks
        self._command = options.command
        self._local_ranks: dict[int, int] = {}
        self._folder: str | None = None
        self._screens = {name: Screen(name, options.is_command) for name in ("stdout", "stderr")}
        self._sources: dict[tuple[int, str], tuple[codecs.IncrementalDecoder, Lines]] = {}
        self._last_logged: dict[int, tuple[object, ...]] = {}

    def note_ranks(self, setups: list[RankSetup]) -> None:
        """Record each rank's local rank, by which the command filters output."""
        self._local_ranks = {setup.rank: setup.local_rank for setup in setups}

    def log_to(self, log_dir: str, name: str) -> None:
        """Create the log folder for one call."""
        try:
            os.makedirs(log_dir, exist_ok=True)
            prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{name.strip('<>')[:40]}-"
            self._folder = os.path.abspath(tempfile.mkdtemp(prefix=prefix, dir=log_dir))
        except OSError as error:
            raise ValueError(f"log_dir can't be used: {error}") from None

    def begin(self, world_size: int) -> None:
        """Create each rank's log file, even if the rank will print nothing."""
        for rank in range(world_size):
            self.keep(rank, b"")

    def log_file(self, rank: int) -> str | None:
        """Return the path of a rank's log file, or `None` if there is no log folder."""
        return os.path.join(self._folder, f"rank{rank}.log") if self._folder else None

    def keep(self, rank: int, data: bytes | str) -> None:
        """Append data to a rank's log file, if it has one."""
        path = self.log_file(rank)
        if path:
            with open(path, "ab") as file:
                file.write(data.encode(errors="replace") if isinstance(data, str) else data)

    def _shows(self, rank: int, stream: str = "stderr") -> bool:
        if self._command and not self._command.shows(self._local_ranks[rank], stream):
            return False
        return self._show_ranks is None or rank in self._show_ranks

    def output(self, message: Output) -> None:
        """Save a chunk of a rank's output, and show it unless it is filtered out."""
        self.keep(message.rank, message.data)
        if self._shows(message.rank, message.stream):
            self._show(*message)

    def _show(self, rank: int, stream: str, data: bytes, last: bool = False) -> None:
        if (rank, stream) not in self._sources:
            self._sources[rank, stream] = _Decoder("surrogateescape"), Lines(rank)
        decoder, lines = self._sources[rank, stream]
        text = decoder.decode(data, last)
        if rank == 0:
            self._screens[stream].write_rank_zero(text)
        else:
            whole_lines = lines.feed(text, last)
            if whole_lines:
                self._screens[stream].write_other_ranks(whole_lines)

    def record(self, message: Record) -> None:
        """Save a rank's log record, and pass it to the caller's handlers if the rank is shown."""
        record = log_records.rebuild(message)
        # A record comes once for each logger with handlers on its way, and the file needs one.
        identity = (record.created, record.name, record.msg)
        if self._folder and not message.handled and self._last_logged.get(message.rank) != identity:
            self._last_logged[message.rank] = identity
            self.keep(message.rank, _LOG_FORMAT.format(record) + "\n")
        if not self._shows(message.rank):
            return
        if message.logger is None:
            with self._bars_cleared():
                log_records.emit_to_loguru(record)
            return
        for handler in log_records.handlers_for(message, record):
            on_screen = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            with self._bars_cleared() if on_screen else nullcontext():
                handler.handle(record)

    @contextmanager
    def _bars_cleared(self) -> Iterator[None]:
        with self._screens["stdout"].cleared(), self._screens["stderr"].cleared():
            yield

    def tick(self) -> None:
        """Write out the lines that have been held for too long."""
        for screen in self._screens.values():
            screen.tick()

    def finish(self) -> None:
        """Write out what is still held, at the end of a call."""
        for rank, stream in sorted(self._sources):
            self._show(rank, stream, b"", last=True)
        self._sources.clear()
        for screen in self._screens.values():
            screen.tick(last=True)


class Screen:
    """A screen is one of the caller's streams, shared by all ranks.

    Rank 0 writes freely, and the other ranks' lines go between its lines.
    """

    def __init__(self, name: str, passes_bytes: bool) -> None:
        self._name = name
        self._passes_bytes = passes_bytes
        self._open_line = ""  # rank 0's unfinished line
        self._held: list[str] = []
        self._held_size = 0
        self._held_at = 0.0

    def _write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        if not text or stream is None:
            return
        data = text.encode(errors="surrogateescape")  # the rank's own bytes
        encoding = getattr(stream, "encoding", None) or "utf-8"
        is_process_stream = stream is getattr(sys, f"__{self._name}__")
        if is_process_stream and (self._passes_bytes or codecs.lookup(encoding).name == "utf-8"):
            stream.flush()
            stream.buffer.write(data)
        else:  # as a notebook's, which takes only text
            stream.write(data.decode(errors="replace").encode(encoding, "replace").decode(encoding))
        stream.flush()

    def _take_held(self) -> str:
        text = "".join(self._held)
        self._held = []
        self._held_size = 0
        return text

    def write_rank_zero(self, text: str) -> None:
        """Write rank 0's text, with held lines after its last newline or rich's frame erase."""
        erased = _ERASE_ROWS.search(text) if self._held else None
        gap = erased.end() if erased else text.rfind("\n") + 1
        held = self._take_held() if gap else ""
        self._write(text[:gap] + held + text[gap:])
        line = (self._open_line + text).rpartition("\n")[2]
        frame = line.rstrip("\r").rfind("\r")
        self._open_line = line[max(frame, 0) :][-4096:] if _MOVES.sub("", line) else ""

    def write_other_ranks(self, lines: str) -> None:
        """Write other ranks' whole lines, or hold them while rank 0 is in the middle of one."""
        if not self._open_line or self._is_bar():
            self._write(
                self._text_to_erase_bar() + self._take_held() + lines + self._text_to_redraw_bar()
            )
            return
        if not self._held:
            self._held_at = time.monotonic()
        self._held.append(lines)
        self._held_size += len(lines)
        self.tick()

    def _is_bar(self) -> bool:
        return "\r" in self._open_line

    def _text_to_erase_bar(self) -> str:
        """Return the text that erases rank 0's progress bar."""
        if not self._is_bar():
            return ""
        stream = getattr(sys, self._name)
        terminal = hasattr(stream, "isatty") and stream.isatty()
        return "\r\x1b[J" if terminal else f"\r{' ' * len(self._open_line)}\r"

    def _text_to_redraw_bar(self) -> str:
        """Return the text that redraws rank 0's progress bar.

        Nested bars, which move the cursor, redraw themselves.
        """
        if self._is_bar() and not _UP.search(_ERASE_ROWS.sub("", self._open_line)):
            return self._open_line
        if self._is_bar():
            self._open_line = ""
        return ""

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Erase the progress bar while something else writes to this stream, then redraw it."""
        self._write(self._text_to_erase_bar())
        yield
        self._write(self._text_to_redraw_bar())

    def tick(self, last: bool = False) -> None:
        """Break rank 0's line, if others have waited for its end too long."""
        late = time.monotonic() - self._held_at > _HOLD_SECONDS
        if self._held and (last or late or self._held_size > _HOLD_SIZE):
            self._write("\n" + self._take_held())
            self._open_line = ""


class Lines:
    """This splits a rank's text into prefixed lines, keeping only a progress bar's last state."""

    def __init__(self, rank: int) -> None:
        self._prefix = f"[rank {rank}] "
        self._partial = ""

    def feed(self, text: str, last: bool = False) -> str:
        """Add text, and return the lines that it completes. If `last`, return the rest too."""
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
