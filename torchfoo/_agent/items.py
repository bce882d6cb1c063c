"""The items of `Ranks.map`, which wait in the agent until a rank is free."""

import math
import time
from collections import deque
from collections.abc import Hashable

from torchfoo._protocol.messages import Items, Parcel, Resume

# Quick items go to a rank several at a time: as many as it gets through in about this long.
_HANDFUL_SECONDS, _LARGEST_HANDFUL = 0.002, 64


class ItemQueue:
    """Hands items out in their order, while the ranks are in a map's "work" step.

    A map's items stay here between its steps, until it is closed.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._waiting: dict[int, deque[tuple[int, Parcel]]] = {}  # by map
        self._current = 0  # the map of the last "work" step
        self._stop_at = -1.0  # only items before this index are handed out
        self._unanswered: dict[Hashable, deque[tuple[int, Parcel]]] = {}  # by rank
        self._last: dict[Hashable, tuple[int, float]] = {}  # by rank: how many it got, and when

    def add(self, items: Items) -> None:
        self._waiting.setdefault(items.number, deque()).extend(items.items)

    def note_command(self, command: object) -> None:
        """One that has gone to all ranks. Any but "work" ends their work."""
        self._stop_at = -1
        if isinstance(command, Resume) and command.how == "work":
            self._current, self._stop_at = command.mode.number, math.inf
        elif isinstance(command, Resume) and command.how == "close":
            self._waiting.pop(command.mode.number, None)

    def note_answer(self, rank: Hashable) -> None:
        self._unanswered[rank].popleft()

    def take_back(self, rank: Hashable) -> None:
        waiting = *self._unanswered.pop(rank), *self._waiting[self._current]
        self._waiting[self._current] = deque(sorted(waiting, key=lambda each: each[0]))

    def note_leaving(self, rank: Hashable) -> int | None:
        """A rank has ended its step, or died. Returns the item that it was at, if any.

        The results before a dead rank's item are still due, so those items are still handed out.
        """
        unanswered = self._unanswered.pop(rank, None)
        index = unanswered[0][0] if unanswered else None
        self._stop_at = min(self._stop_at, -1 if index is None else index)
        return index

    def take(self, rank: Hashable) -> Items | None:
        """The next for this rank, if it is free."""
        waiting = self._waiting.get(self._current)
        if not waiting or waiting[0][0] >= self._stop_at or self._unanswered.get(rank):
            return None
        count, given_at = self._last.get(rank, (0, 0.0))
        now = time.monotonic()
        by_speed = min(count * _HANDFUL_SECONDS / (now - given_at), 2 * count, _LARGEST_HANDFUL)
        count = max(min(int(by_speed), math.ceil(len(waiting) / self._ranks)), 1)
        taken = [waiting.popleft() for _ in range(count)]
        self._last[rank] = count, now
        self._unanswered[rank] = deque(taken)
        return Items(self._current, taken)
