"""One set of ranks, from their start to their end. A restart makes another."""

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
    """Each move is a method of `RankSet`, and nothing else changes the state.

            start       begin_step          recall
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
    """Knows where the ranks are, and sends the orders that change their state."""

    def __init__(self, options: Options, signals: Signals) -> None:
        self.agents = Agents(options, signals)
        self.hostnames: list[str] = []  # by rank
        self._state = State.NEW
        self._starts: list[Start] = []  # by host

    @property
    def state(self) -> State:
        return self._state

    @property
    def setups(self) -> list[RankSetup]:
        """Of the ranks that this process has started. Under fan-out there are others."""
        return [setup for start in self._starts for setup in start.ranks]

    @property
    def first(self) -> RankSetup:
        """Rank 0's, except under fan-out, where it is that of this host's first rank."""
        return self.first_on(0)

    def first_on(self, host: int) -> RankSetup:
        return self._starts[host].ranks[0]

    @property
    def ranks_by_host(self) -> list[int]:
        return [len(start.ranks) for start in self._starts]

    def start(self, layout: Layout, restarts: int) -> None:
        self.agents.start(layout.hosts)
        self._starts = make_starts(layout, self.agents, restarts)
        for host, start in enumerate(self._starts):
            self.agents.send_to(host, start)
        self.hostnames = layout.hostnames(self.ranks_by_host)
        self._state = State.IDLE

    def begin_step(self, command: messages.Submit | messages.Resume) -> None:
        self.agents.send(command)
        self._state = State.IN_STEP

    def interrupt(self, interrupt: messages.Interrupt | None) -> None:
        """Ranks that have all reported already need no `interrupt`."""
        self._state = State.INTERRUPTING
        if interrupt is not None:
            debug("interrupting the ranks")
            self.agents.send(interrupt)

    def end_step(self) -> None:
        self._state = State.IDLE

    def end(self, order: Stop | messages.Close) -> None:
        debug("ending the ranks: %s", order)
        self._state = State.ENDING
        self.agents.send(order)

    def terminate(self) -> None:
        self.end(Stop(signal.SIGTERM))

    def close(self) -> None:
        """No process is left afterwards but warm agents."""
        self._state = State.CLOSED
        self.agents.close()
