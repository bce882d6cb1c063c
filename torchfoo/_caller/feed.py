"""This module tracks the read-ahead and the results of a map on ranks that torchfoo started."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torchfoo._caller.conclusion import cannot_unpickle
from torchfoo._caller.rounds import ItemResult
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._protocol.messages import (
    MAX_BYTES,
    Answer,
    CallMode,
    Items,
    Payload,
    Raised,
    Unanswered,
)

_READING_TIME = 0.002  # seconds, after which the items that have been read are sent
_RECENT = 0.1  # seconds
_LARGE = 1 << 14  # bytes. An agent counts no result that is smaller.


class Feed:
    """A feed reads and packs a map's items in order, and hands out their results in that order.

    It reads at most `max_ahead` items for each rank ahead of the results taken, and fewer if recent
    items or results are large. It starts with two for each rank, as those sizes are unknown.
    """

    def __init__(
        self,
        mode: CallMode,
        seed: int | None,
        max_ahead: int,
        ranks_by_host: list[int],
        packer: CallPacker,
        rebuild_error: Callable[[Raised], BaseException],
    ) -> None:
        self.mode = mode
        self.seed = seed  # for the items' random numbers
        self.failure: BaseException | None = None  # why there will be no more answers
        self.unanswered: dict[int, int] = {}  # by rank: the item at which it died or was stopped
        self._max_ahead = max_ahead
        self._ranks_by_host = ranks_by_host
        self._ranks = sum(ranks_by_host)
        self._packer = packer
        self._known = packer.definitions
        self._rebuild_error = rebuild_error
        self._read = self._answered = self.taken = 0
        self._has_read_all = False
        self._largest = 1.0  # in bytes, of the recent items and results
        self._unsent = deque[tuple[int, Payload]]()
        self._results: dict[int, ItemResult] = {}
        self._at_host = [0] * len(ranks_by_host)
        self._told_taken = [0] * len(ranks_by_host)
        self._last_large = -1  # the last item whose result was large
        self._answered_at = [deque[float](maxlen=max_ahead * ranks) for ranks in ranks_by_host]

    @property
    def has_result(self) -> bool:
        """Return whether the next result in order has arrived."""
        return self.taken in self._results

    @property
    def is_finished(self) -> bool:
        """Return whether every item has been read and every result taken."""
        return self._has_read_all and self.taken == self._read

    @property
    def wants_items(self) -> bool:
        """Return whether there is room to read another item ahead."""
        if self._has_read_all or self.unanswered:
            return False
        ahead = self._ranks * max(min(self._max_ahead, MAX_BYTES // self._largest), 2)
        return self._read - self.taken < min(ahead, 2 * self._ranks + self._answered)

    @property
    def awaits_earlier_items(self) -> bool:
        """Return whether a rank has died, and items before its own still lack results."""
        earlier = range(self.taken, min(self.unanswered.values(), default=0))
        return any(index not in self._results for index in earlier)

    def read(self, items: Iterator[Any]) -> None:
        """Read items until the read-ahead limit or the time limit is reached.

        Each item is packed at once, since its source may go on to change it.
        """
        end = time.monotonic() + _READING_TIME
        while self.wants_items and time.monotonic() < end:
            try:
                item = next(items)
            except StopIteration:
                self._has_read_all = True
                return
            try:
                packed = self._packer.pack_item(item, self._known)
                self._unsent.append((self._read, self._note_size(packed)))
            except TypeError as error:
                self._results[self._read] = ItemResult(None, error)
            self._read += 1

    def _note_size(self, packed: Payload) -> Payload:
        self._largest = max(packed.weight(), 0.99 * self._largest)
        return packed

    def assign_items(self) -> Iterator[tuple[int, Items]]:
        """Yield host indices, each with the `Items` message to send to that host.

        With several hosts, each gets only what it can soon finish.
        """
        hosts = enumerate(self._ranks_by_host)
        for host, ranks in sorted(hosts, key=lambda each: self._at_host[each[0]] / each[1]):
            times = self._answered_at[host]
            now = time.monotonic()
            while times and times[0] < now - _RECENT:
                times.popleft()
            limit = math.inf if ranks == self._ranks else 2 * ranks + len(times)
            count = int(max(min(len(self._unsent), limit - self._at_host[host]), 0))
            # An agent holds items back while too many large results haven't been taken.
            may_hold_back = self._told_taken[host] < min(self.taken, self._last_large + 1)
            if count or may_hold_back:
                self._at_host[host] += count
                self._told_taken[host] = self.taken
                items = [self._unsent.popleft() for _ in range(count)]
                yield host, Items(self.mode.number, items, self.taken)

    def note(self, host: int, message: Answer | Unanswered) -> None:
        """Record an item's result, or that a rank has left an item unanswered."""
        if isinstance(message, Unanswered):
            self.unanswered[message.rank] = message.item
            return
        self._answered += 1
        self._at_host[host] -= 1
        self._answered_at[host].append(time.monotonic())
        if isinstance(message.value, Payload) and message.value.weight() >= _LARGE:
            self._last_large = max(self._last_large, message.item)
        self._results[message.item] = self._unpack(message)

    def _unpack(self, answer: Answer) -> ItemResult:
        if isinstance(answer.value, Raised):
            return ItemResult(None, self._rebuild_error(answer.value))
        try:
            return ItemResult(self._packer.unpack(self._note_size(answer.value)))
        except Exception as error:
            return ItemResult(None, cannot_unpickle(answer.rank, error))

    def take(self) -> ItemResult:
        """Remove and return the next result in order."""
        self.taken += 1
        return self._results.pop(self.taken - 1)

    def take_failure(self) -> BaseException:
        """Remove and return the map's error, for raising.

        Its traceback will hold this feed, so keeping the error would make a reference cycle.
        """
        failure = self.failure
        self.failure = None
        assert failure
        return failure
