"""This module tracks the period for which a map occupies the ranks."""

import math

from torchfoo._caller.agents import Agents
from torchfoo._caller.feed import Feed
from torchfoo._protocol import messages
from torchfoo._system.clock import Clock
from torchfoo._watch.diagnosis import REPORT_WAIT


class RunningMap:
    """A map occupies the ranks until the map ends or another call needs them."""

    def __init__(self, feed: Feed, agents: Agents, clock: Clock) -> None:
        self.feed = feed
        self._agents = agents
        self._clock = clock
        self._is_pausing = False
        self._abandon_at = math.inf

    @property
    def needs_user(self) -> bool:
        """Return whether the user's thread has something to do, while the ranks keep working."""
        if self._is_pausing:
            return False
        return self.feed.has_result or self.feed.wants_items or self.feed.is_finished

    @property
    def is_overdue(self) -> bool:
        """Return whether a closed map's remaining items should now be interrupted."""
        return self._clock.now() > self._abandon_at

    def send_items(self) -> None:
        """Send each host the items that the feed assigns to it."""
        for host, items in self.feed.assign_items():
            self._agents.send_to(host, items)

    def pause(self, is_closing: bool) -> None:
        """Ask the ranks to end the map's step. If `is_closing`, slow items get interrupted."""
        self._agents.send(messages.Pause())
        self._is_pausing = True
        if is_closing:
            self._abandon_at = self._clock.now() + REPORT_WAIT
