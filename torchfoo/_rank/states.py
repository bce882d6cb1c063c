"""A rank holds the objects of the running call, and of calls that the caller may yet fetch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from torchfoo._errors import debug, summarize
from torchfoo._payload.call import Call
from torchfoo._payload.mirror.unpacker import CallState, UnpackOptions
from torchfoo._payload.state.copies import Copies
from torchfoo._payload.state.shards import gather_shards
from torchfoo._protocol.messages import (
    WITH_CHANGES,
    CallMode,
    Changes,
    EditDigests,
    Fetch,
    Fetched,
    Payload,
    Resume,
    Submit,
)
from torchfoo._rank import invocation
from torchfoo._rank.process import Rank
from torchfoo._train.current_rank import current_device


class _Held(NamedTuple):
    state: CallState | None  # of a generator
    copies: Copies | None  # if its changes come back
    sends_changes: bool


class HeldCalls:
    """This class keeps each call's objects in a rank, and packs their changes for the caller."""

    def __init__(self, rank: Rank) -> None:
        self._setup = rank.setup
        self._unpacker = rank.unpacker
        self._held: dict[int, _Held] = {}  # by the call's number
        self._digests: EditDigests | None = None

    def open(
        self, submit: Submit, device: torch.device
    ) -> tuple[Call, tuple[tuple[str, str], ...]]:
        """Unpack and hold a call, and return it with the globals that this rank couldn't take."""
        mode = submit.mode
        self.forget(mode.number)
        position = self._setup.local_rank if mode.per_host else self._setup.rank
        sends_changes = mode.in_place and position == 0
        options = UnpackOptions(mode.streams, mode.in_place, mode.keeps_globals)
        unpacked = self._unpacker.open(submit.call, device, options)
        if unpacked.copies:
            ranks = self._setup.local_size if mode.per_host else self._setup.world_size
            unpacked.copies.is_compared = ranks > 1
        if unpacked.copies and sends_changes:
            unpacked.copies.mark_changed(submit.written)
            unpacked.copies.arguments.update(
                map(id, (*unpacked.call.args, *unpacked.call.kwargs.values()))
            )
        self._held[mode.number] = _Held(unpacked.state, unpacked.copies, sends_changes)
        return unpacked.call, unpacked.missed

    def resume(self, command: Resume) -> None:
        """Restore a paused generator's state, and apply the edits that the caller has made."""
        held = self._held.get(command.mode.number)
        if held is None:  # the generator has failed in this rank
            return
        self._unpacker.resume(held.state)
        if held.copies:
            if command.edits:
                held.copies.apply_caller_edits(command.edits, current_device())
            held.copies.yielded = None

    def watching(self, mode: CallMode) -> AbstractContextManager[None]:
        """Return a context that watches the call's objects, if their changes go back."""
        held = self._held.get(mode.number)
        return held.copies.watching() if held and held.copies else nullcontext()

    def holds(self, mode: CallMode) -> bool:
        """Return whether this rank still holds the call's objects."""
        return mode.number in self._held

    def forget(self, number: int) -> None:
        """Drop the objects of the call with this number."""
        self._held.pop(number, None)

    def forget_all(self) -> None:
        """Drop the objects of every call."""
        self._held.clear()

    def forget_unless_paused(self, mode: CallMode) -> None:
        """Drop the call's objects, unless it is a paused generator."""
        if not invocation.is_paused(mode):
            self.forget(mode.number)

    def pack(
        self, mode: CallMode, value: Any, yielded: bool
    ) -> tuple[Payload | None, Changes | None]:
        """Pack the step's value if the caller wants it, and the changes if this rank sends them."""
        held = self._held.get(mode.number)
        if held and held.copies and yielded:
            held.copies.yielded = value
        wants_value = self._setup.rank == 0 or mode.gather
        if not (held and held.copies and held.sends_changes):
            payload = self._unpacker.pack(value) if wants_value else None
            self._describe(held, yielded)
            may_have_to_gather = held and held.copies and held.copies.may_hold_shards()
            if not (yielded or may_have_to_gather):
                self.forget(mode.number)
            return payload, None
        if mode.per_host:  # the value is for other hosts' callers too
            payload = self._unpacker.pack(value) if wants_value else None
            changes = self._pack_changes(held.copies, None, yielded)
        else:
            payload = WITH_CHANGES
            changes = self._pack_changes(held.copies, value, yielded)
        self._digests = held.copies.digests
        if not (yielded or changes.has_shards or (mode.per_host and held.copies.may_hold_shards())):
            self.forget(mode.number)
        return payload, changes

    def _describe(self, held: _Held | None, yielded: bool) -> None:
        if not (held and held.copies):
            return
        try:
            held.copies.describe(yielded)
            self._digests = held.copies.digests
        except Exception:  # a comparison mustn't cost a run its result
            debug("can't describe the changes", exc_info=True)
            self._digests = {}

    def take_digests(self) -> EditDigests | None:
        """Return the digests of the edits in the step that has just been packed."""
        digests, self._digests = self._digests, None
        return digests

    def _pack_changes(self, copies: Copies, value: Any, yielded: bool) -> Changes:
        try:
            return copies.pack_yield(value) if yielded else copies.pack_all(value, is_last=True)
        except Exception as error:
            debug("can't pack the changes", exc_info=True)
            payload = self._unpacker.pack(value)  # this raises again if the value is at fault
            return Changes(payload, left_out=(f"the call's objects ({summarize(error)})",))

    def pack_after_error(self, mode: CallMode) -> Changes | None:
        """Pack the changes that a failed call has made, if this rank sends them."""
        held = self._held.get(mode.number)
        if invocation.is_paused(mode):  # what it has yielded can't be pickled; it is yet to close
            return None
        changes = None
        if held and held.copies and held.sends_changes:
            changes = held.copies.pack_all(None, is_last=True)
            self._digests = held.copies.digests
        else:
            self._describe(held, yielded=False)
        self.forget(mode.number)
        return changes

    def fetch(self, request: Fetch, can_gather: bool) -> Fetched | None:
        """Pack the current state of a call's objects, gathering shards first if asked.

        Only the rank that sends the changes returns a message, or a rank that fails.
        """
        held = self._held.get(request.number)
        if request.is_last:
            self.forget(request.number)
        sends_changes = held is not None and held.sends_changes
        if not (sends_changes or request.gathers):
            return None
        try:
            copies = held.copies if held else None
            if held:
                self._unpacker.resume(held.state)
            gathered = None
            if request.gathers and can_gather:
                gathered = gather_shards(copies, sends_changes)
            if not (copies and sends_changes):
                return None
            return Fetched(self._setup.rank, copies.pack_all(None, request.is_last, gathered))
        except Exception as error:
            return Fetched(self._setup.rank, None, f"rank {self._setup.rank}: {summarize(error)}")
