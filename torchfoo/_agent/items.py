"""The items of `Ranks.map` wait here, in the agent, until a rank is free."""

import math
import time
from collections import deque
from collections.abc import Hashable

from torchfoo._protocol.messages import MAX_BYTES, Action, Items, Payload, Resume

# Quick items go to a rank several at a time: as many as it gets through in about this long.
_CHUNK_SECONDS = 0.002
_LARGEST_CHUNK = 64


class ItemQueue:
    """The queue hands items out in order, while the ranks are in a map's step.

    A map's items stay here between its steps, until it is closed.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._waiting: dict[int, deque[tuple[int, Payload]]] = {}  # by map
        self._current = 0  # the map of the last step of `Action.WORK`
        self._stop_at = -1.0  # only items before this index are handed out
        self._unanswered: dict[Hashable, deque[tuple[int, Payload]]] = {}  # by rank
        self._last: dict[Hashable, tuple[int, float]] = {}  # by rank: how many it got, and when
        self._taken: dict[int, int] = {}  # by map: how many of its results the user has had
        self._untaken: dict[int, dict[int, int]] = {}  # by map and item: a large result's bytes

    def add(self, items: Items) -> None:
        """Queue a map's new items, and record how many results the user has consumed."""
        self._taken[items.number] = items.taken
        untaken = self._untaken.get(items.number, {}).items()
        self._untaken[items.number] = {item: size for item, size in untaken if item >= items.taken}
        self._waiting.setdefault(items.number, deque()).extend(items.items)

    def note_command(self, command: object) -> None:
        """Record a command that was sent to all ranks.

        Any command but `Action.WORK` stops items from being handed out.
        """
        self._stop_at = -1
        if isinstance(command, Resume) and command.action is Action.WORK:
            self._current = command.mode.number
            self._stop_at = math.inf
        elif isinstance(command, Resume) and command.action is Action.CLOSE:
            for table in (self._waiting, self._taken, self._untaken):
                table.pop(command.mode.number, None)

    def note_answer(self, rank: Hashable, size: int) -> None:
        """Record the result of a rank's oldest item. `size` is 0 for a small result."""
        index, _ = self._unanswered[rank].popleft()
        if size:
            self._untaken[self._current][index] = size

    def take_back(self, rank: Hashable) -> None:
        """Put a rank's unanswered items back in the queue, in order."""
        waiting = *self._unanswered.pop(rank), *self._waiting[self._current]
        self._waiting[self._current] = deque(sorted(waiting, key=lambda each: each[0]))

    def note_leaving(self, rank: Hashable) -> int | None:
        """Record that a rank has ended its step or died, and return the item it was on, if any.

        The results before a dead rank's item are still due, so those items are still handed out.
        """
        unanswered = self._unanswered.pop(rank, None)
        index = unanswered[0][0] if unanswered else None
        self._stop_at = min(self._stop_at, -1 if index is None else index)
        return index

    def _has_too_many_results(self) -> bool:
        """Return whether the results that the user hasn't consumed take too much memory.

        This allows for one more result in progress in each rank, of the largest size.
        """
        sizes = self._untaken[self._current].values()
        if len(sizes) <= self._ranks:
            return False
        return sum(sizes) + self._ranks * max(sizes) > self._ranks * MAX_BYTES

    def take(self, rank: Hashable) -> Items | None:
        """Return the next chunk of items for this rank, or `None` if it should get none now."""
        waiting = self._waiting.get(self._current)
        if not waiting or waiting[0][0] >= self._stop_at or self._unanswered.get(rank):
            return None
        if self._has_too_many_results() and waiting[0][0] > self._taken[self._current]:
            return None
        count, given_at = self._last.get(rank, (0, 0.0))
        now = time.monotonic()
        by_speed = min(count * _CHUNK_SECONDS / (now - given_at), 2 * count, _LARGEST_CHUNK)
        count = max(min(int(by_speed), math.ceil(len(waiting) / self._ranks)), 1)
        taken = [waiting.popleft() for _ in range(count)]
        self._last[rank] = count, now
        self._unanswered[rank] = deque(taken)
        return Items(self._current, taken)
