"""This module tracks one set of ranks from start to end. A restart makes a new set."""

import enum
import signal

from torchfoo._caller.agents import Agents
from torchfoo._caller.layout import Layout, make_starts
from torchfoo._caller.signals import Signals
from torchfoo._errors import debug
from torchfoo._options import Options
from torchfoo._protocol import messages
from torchfoo._protocol.messages import RankSetup, Start, Stop


class State(enum.Enum):
    """The ranks are in one of these states, which only these methods of `RankSet` change.

            start       begin_step        interrupt
        NEW ─────▶ IDLE ─────────▶ IN_STEP ───────▶ INTERRUPTING
                    ▲                 │                 │
                    └──── end_step ───┴─────────────────┘

    From any of those, `end` leads to ENDING. From any state, `close` leads to CLOSED.
    """

    NEW = enum.auto()
    IDLE = enum.auto()
    IN_STEP = enum.auto()
    INTERRUPTING = enum.auto()  # the ranks have been interrupted, and may yet come back to idle
    ENDING = enum.auto()  # they have been told to exit
    CLOSED = enum.auto()


class RankSet:
    """This tracks the ranks' state, and sends the messages that change it."""

    def __init__(self, options: Options, signals: Signals) -> None:
        self.agents = Agents(options, signals)
        self.hostnames: list[str] = []  # by rank
        self._state = State.NEW
        self._starts: list[Start] = []  # by host

    @property
    def state(self) -> State:
        """Return the ranks' current state."""
        return self._state

    @property
    def setups(self) -> list[RankSetup]:
        """Return the setups of the ranks that this process started. Fan-out has others too."""
        return [setup for start in self._starts for setup in start.ranks]

    @property
    def first(self) -> RankSetup:
        """Return rank 0's setup, or under fan-out that of this host's first rank."""
        return self.first_on(0)

    def first_on(self, host: int) -> RankSetup:
        """Return the setup of a host's first rank."""
        return self._starts[host].ranks[0]

    @property
    def ranks_by_host(self) -> list[int]:
        """Return the number of ranks on each host."""
        return [len(start.ranks) for start in self._starts]

    def start(self, layout: Layout, restarts: int) -> None:
        """Start the agents, and tell each to start its ranks."""
        self.agents.start(layout.hosts)
        self._starts = make_starts(layout, self.agents, restarts)
        for host, start in enumerate(self._starts):
            self.agents.send_to(host, start)
        self.hostnames = layout.hostnames(self.ranks_by_host)
        self._state = State.IDLE

    def begin_step(self, command: messages.Submit | messages.Resume) -> None:
        """Send the command that starts a step."""
        self.agents.send(command)
        self._state = State.IN_STEP

    def interrupt(self, interrupt: messages.Interrupt | None) -> None:
        """Enter INTERRUPTING, and send `interrupt`, which is `None` if all ranks have reported."""
        self._state = State.INTERRUPTING
        if interrupt is not None:
            debug("interrupting the ranks")
            self.agents.send(interrupt)

    def end_step(self) -> None:
        """Mark the ranks as idle."""
        self._state = State.IDLE

    def end(self, message: Stop | messages.Close) -> None:
        """Tell the ranks to exit."""
        debug("ending the ranks: %s", message)
        self._state = State.ENDING
        self.agents.send(message)

    def terminate(self) -> None:
        """Stop the ranks with SIGTERM."""
        self.end(Stop(signal.SIGTERM))

    def close(self) -> None:
        """Close the agents, which leaves no process but warm agents."""
        self._state = State.CLOSED
        self.agents.close()
