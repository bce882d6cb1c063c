"""The calls whose changes are yet to come back to the caller's objects."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchfoo._caller.interface import NOT_UPDATED
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._payload.state.originals import Originals, Received
from torchfoo._protocol.messages import CallMode, Changes, EditDigests, Payload

_STILL_SHARDED = (
    "a sharded tensor hasn't come back, since the ranks' group is gone, or a rank holds no part of "
    "it in the same place"
)


class Arrival:
    """The changes of one step. Its value is needed first, to learn whether they are to be made."""

    def __init__(self, originals: Originals | None, changes: Changes | None) -> None:
        self._originals = originals
        self._changes = changes
        self._received: Received | None = None

    def _read(self) -> Received:
        assert self._originals and self._changes
        if self._received is None:
            self._received = self._originals.read(self._changes)
        return self._received

    def value(self) -> Any:
        return self._read().value

    def apply(
        self,
        is_paused: bool,
        is_gathered: bool = False,
        digests: list[EditDigests | None] | None = None,
    ) -> list[str]:
        """Make the changes, and return what the user must be told. `digests` are by rank."""
        if not (self._originals and self._changes):
            return []
        if not is_paused:
            self._originals.unmark()
            self._originals.note_arrival()
        try:
            received = self._read()
        except Exception:  # the value can't be unpickled, and the changes come after it
            return [NOT_UPDATED]
        notes = self._originals.apply(received, digests or [], not (is_paused or is_gathered))
        if is_gathered and self._changes.has_shards:
            notes.append(_STILL_SHARDED)
        self._received = None  # its file would live as long as the user's traceback
        self._changes = None
        return notes


class PendingChanges:
    def __init__(self) -> None:
        self._originals: dict[int, Originals] = {}  # by the call's number
        self._running: CallMode | None = None

    def add(self, mode: CallMode, originals: Originals) -> None:
        self._originals[mode.number] = originals

    def drop(self, mode: CallMode) -> None:
        self.unmark(mode)
        self._originals.pop(mode.number, None)

    def drop_all(self) -> None:
        while self._originals:
            self._originals.popitem()[1].unmark()

    def is_expected(self, mode: CallMode) -> bool:
        """Whether the user would miss something, if nothing more came back."""
        return mode.number in self._originals and self._originals[mode.number].has_state

    def arrival(self, mode: CallMode, changes: Changes | None) -> Arrival:
        return Arrival(self._originals.get(mode.number), changes)

    @contextmanager
    def running(self, mode: CallMode) -> Iterator[None]:
        self._running = mode
        try:
            yield
        finally:
            self._running = None

    def is_running(self, mode: CallMode | None) -> bool:
        """That call, or with `None` any."""
        if self._running is None:
            return False
        return mode is None or mode.number == self._running.number

    def before_callback(self) -> None:
        if self._running and self._running.number in self._originals:
            self._originals[self._running.number].take_snapshot()

    def pause(self, mode: CallMode, fetch: Callable[[CallMode], None]) -> None:
        if mode.number in self._originals:
            self._originals[mode.number].pause(functools.partial(fetch, mode))

    def is_stale(self, mode: CallMode) -> bool:
        return mode.number in self._originals and self._originals[mode.number].is_stale

    def unmark(self, mode: CallMode) -> None:
        if mode.number in self._originals:
            self._originals[mode.number].unmark()

    def edits_for_ranks(self, mode: CallMode, packer: CallPacker) -> Payload | None:
        originals = self._originals.get(mode.number)
        if originals:
            return originals.edits_for_ranks(packer.pickler_for_edits)
        return None

    def restart(self, mode: CallMode) -> tuple[int, ...]:
        """Returns the numbers of the objects that have had the earlier ranks' state."""
        originals = self._originals.get(mode.number)
        if originals:
            return originals.restart()
        return ()
