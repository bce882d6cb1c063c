"""In the caller: ranks' output and log records, to its streams, its handlers and `log_dir`."""

import codecs
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from torchfoo._caller.screen import Lines, Screen
from torchfoo._packing import log_records
from torchfoo._protocol.messages import Output, Record

_Decoder = codecs.getincrementaldecoder("utf-8")
_LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


def terminals() -> dict[str, tuple[int, int] | None]:
    """The caller's streams, with the size of those that are terminals.

    If both lead to one place, ranks get a single stream too, which keeps their order.
    """
    found: dict[str, tuple[int, int] | None] = {"stdout": None, "stderr": None}
    with suppress(AttributeError, OSError, ValueError):
        unredirected = (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
        if unredirected and os.path.sameopenfile(1, 2):
            del found["stderr"]
    for name in found:
        with suppress(AttributeError, OSError, ValueError):
            if (stream := getattr(sys, name)).isatty():
                columns, rows = os.get_terminal_size(stream.fileno())
                found[name] = rows, columns
    return found


class OutputRelay:
    """Shows what the ranks print and log as it comes, and keeps all of it under `log_dir`."""

    def __init__(self, show_ranks: frozenset[int] | None) -> None:
        self._show_ranks = show_ranks
        self._folder: str | None = None
        self._screens = {name: Screen(name) for name in ("stdout", "stderr")}
        self._sources: dict[tuple[int, str], tuple[codecs.IncrementalDecoder, Lines]] = {}
        self._last_logged: dict[int, tuple[object, ...]] = {}

    def log_to(self, log_dir: str, name: str) -> None:
        """Make the folder for one call."""
        try:
            os.makedirs(log_dir, exist_ok=True)
            prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{name.strip('<>')[:40]}-"
            self._folder = os.path.abspath(tempfile.mkdtemp(prefix=prefix, dir=log_dir))
        except OSError as error:
            raise ValueError(f"log_dir can't be used: {error}") from None

    def begin(self, world_size: int) -> None:
        """Give each rank its file, even one that will print nothing."""
        for rank in range(world_size):
            self.keep(rank, b"")

    def log_file(self, rank: int) -> str | None:
        return os.path.join(self._folder, f"rank{rank}.log") if self._folder else None

    def keep(self, rank: int, data: bytes | str) -> None:
        if path := self.log_file(rank):
            with open(path, "ab") as file:
                file.write(data.encode(errors="replace") if isinstance(data, str) else data)

    def _shows(self, rank: int) -> bool:
        return self._show_ranks is None or rank in self._show_ranks

    def output(self, message: Output) -> None:
        self.keep(message.rank, message.data)
        if self._shows(message.rank):
            self._show(*message)

    def _show(self, rank: int, stream: str, data: bytes, last: bool = False) -> None:
        if (rank, stream) not in self._sources:
            self._sources[rank, stream] = _Decoder("replace"), Lines(rank)
        decoder, lines = self._sources[rank, stream]
        text = decoder.decode(data, last)
        if rank == 0:
            self._screens[stream].write_first(text)
        elif text := lines.feed(text, last):
            self._screens[stream].write_other(text)

    def record(self, message: Record) -> None:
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
                log_records.give_to_loguru(record)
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
        for screen in self._screens.values():
            screen.tick()

    def finish(self) -> None:
        """Write out what is still held, at the end of a call."""
        for rank, stream in sorted(self._sources):
            self._show(rank, stream, b"", last=True)
        self._sources.clear()
        for screen in self._screens.values():
            screen.tick(last=True)
