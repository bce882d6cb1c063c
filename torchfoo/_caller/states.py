"""This module tracks the calls whose changes have yet to be copied to the caller's objects."""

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


class StepChanges:
    """This holds one step's changes, and the value that is pickled with them.

    The value is needed first, to learn whether the changes are to be applied.
    """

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
        """Unpickle and return the step's value, without applying the changes."""
        return self._read().value

    def apply(
        self,
        is_paused: bool,
        is_gathered: bool = False,
        digests: list[EditDigests | None] | None = None,
    ) -> list[str]:
        """Apply the changes, and return notes for the user. `digests` are by rank."""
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
    """This holds the caller's original objects for each call that may still change them."""

    def __init__(self) -> None:
        self._originals: dict[int, Originals] = {}  # by the call's number
        self._running: CallMode | None = None

    def add(self, mode: CallMode, originals: Originals) -> None:
        """Start tracking a call's original objects."""
        self._originals[mode.number] = originals

    def drop(self, mode: CallMode) -> None:
        """Unmark a call's objects, and stop tracking them."""
        self.unmark(mode)
        self._originals.pop(mode.number, None)

    def drop_all(self) -> None:
        """Unmark every call's objects, and stop tracking them."""
        while self._originals:
            self._originals.popitem()[1].unmark()

    def is_expected(self, mode: CallMode) -> bool:
        """Return whether the call has state that the user expects to come back."""
        return mode.number in self._originals and self._originals[mode.number].has_state

    def step_changes(self, mode: CallMode, changes: Changes | None) -> StepChanges:
        """Pair a step's changes with the call's original objects."""
        return StepChanges(self._originals.get(mode.number), changes)

    @contextmanager
    def running(self, mode: CallMode) -> Iterator[None]:
        """Mark a call as the running one for the duration of the block."""
        self._running = mode
        try:
            yield
        finally:
            self._running = None

    def is_running(self, mode: CallMode | None) -> bool:
        """Return whether this call is running, or any call if `mode` is `None`."""
        if self._running is None:
            return False
        return mode is None or mode.number == self._running.number

    def before_callback(self) -> None:
        """Take a snapshot of the running call's objects, before an `on_caller` function runs."""
        if self._running and self._running.number in self._originals:
            self._originals[self._running.number].take_snapshot()

    def pause(self, mode: CallMode, yielded: Any, fetch: Callable[[CallMode], None]) -> None:
        """Mark a paused call's objects as stale, so that using one calls `fetch`."""
        if mode.number in self._originals:
            self._originals[mode.number].pause(yielded, functools.partial(fetch, mode))

    def is_stale(self, mode: CallMode) -> bool:
        """Return whether a paused call's objects must be fetched before they are used."""
        return mode.number in self._originals and self._originals[mode.number].is_stale

    def unmark(self, mode: CallMode) -> None:
        """Remove the stale marks from a call's objects, so that using them fetches nothing."""
        if mode.number in self._originals:
            self._originals[mode.number].unmark()

    def edits_for_ranks(self, mode: CallMode, packer: CallPacker) -> Payload | None:
        """Pack the caller's edits to a paused call's objects, to send to the ranks."""
        originals = self._originals.get(mode.number)
        return originals.edits_for_ranks(packer.pickler_for_edits) if originals else None

    def restart(self, mode: CallMode) -> tuple[int, ...]:
        """Note a restart, and return the numbers of the objects that got the old ranks' state."""
        originals = self._originals.get(mode.number)
        return originals.restart() if originals else ()
