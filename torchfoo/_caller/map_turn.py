"""A map's turn on the ranks, which lasts until it ends or another call needs them."""

import math

from torchfoo._caller.agents import Agents
from torchfoo._caller.feed import Feed
from torchfoo._protocol import messages
from torchfoo._system.clock import Clock
from torchfoo._watch.diagnosis import SETTLE


class MapTurn:
    def __init__(self, feed: Feed, agents: Agents, clock: Clock) -> None:
        self.feed = feed
        self._agents = agents
        self._clock = clock
        self._is_pausing = False
        self._abandon_at = math.inf

    @property
    def needs_user(self) -> bool:
        """Whether the user's thread has something to do, while the ranks work on."""
        if self._is_pausing:
            return False
        return self.feed.has_result or self.feed.wants_items or self.feed.is_finished

    @property
    def is_overdue(self) -> bool:
        return self._clock.now() > self._abandon_at

    def send_items(self) -> None:
        for host, items in self.feed.assign_items():
            self._agents.send_to(host, items)

    def pause(self, is_closing: bool) -> None:
        """Have its step end. Items that nobody wants any more are interrupted, if they are slow."""
        self._agents.send(messages.Pause())
        self._is_pausing = True
        if is_closing:
            self._abandon_at = self._clock.now() + SETTLE
