"""Supervising one set of ranks: starting them, following each call, and ending them."""

import enum
import logging
import math
import signal
from collections.abc import Callable
from typing import Any

from torchfoo._caller.agents import Agents, refusal
from torchfoo._caller.connection import Gone
from torchfoo._caller.feed import Feed
from torchfoo._caller.layout import Layout, make_starts
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.services import Services
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._cluster.clock import Clock
from torchfoo._errors import LaunchError, debug, log, name_ranks, warn
from torchfoo._mirror.packer import CallPacker
from torchfoo._options import Options
from torchfoo._protocol import messages
from torchfoo._protocol.messages import Exited, Raised, Request, Resumed, Stop
from torchfoo._protocol.progress import Progress
from torchfoo._watch.activity import log_slow_exit
from torchfoo._watch.diagnosis import SETTLE, Cause, Lost, Reports, diagnose
from torchfoo._watch.stuck import LeftRunning, Stuck, are_in_step, is_stalled_on_gpu, left_unmatched

TICK = 0.05
_EVENTS = {
    messages.Running: "rank {m.rank} has started",
    messages.Returned: "rank {m.rank} has returned or yielded",
    messages.Raised: "rank {m.rank} has raised, at the stage {m.stage}",
    messages.Quit: "rank {m.rank} has called sys.exit",
    messages.Exited: "rank {m.rank} has exited, with the code {m.code}",
    messages.Done: "no rank is left on {host}",
}


class State(enum.Enum):
    NEW = enum.auto()
    IDLE = enum.auto()
    IN_CALL = enum.auto()
    RECALLING = enum.auto()  # the ranks have been interrupted, and may yet come back to idle
    ENDING = enum.auto()  # they have been told to exit
    CLOSED = enum.auto()


class Supervisor:
    """Runs in the thread that made the call, and only while one of its methods does.

    - A step ends with the ranks either all idle, or all gone. A third Ctrl-C raises instead.
    - All that a rank printed during the step has been shown by then.
    - Only a map's step goes on in the ranks while no method runs.
    - After `close` no process is left but warm agents, in whatever state it was called.
    """

    def __init__(
        self,
        options: Options,
        packer: CallPacker,
        output: OutputRelay,
        signals: Signals,
        before_callback: Callable[[], None],
    ) -> None:
        self.state = State.NEW
        self.hostnames: list[str] = []  # by rank
        self.cause: Cause | LaunchError | None = None  # of the last call's failure
        self.terminated = False  # SIGTERM came, to the caller or to an agent
        self.aborted = False  # in the last call, unfinished operations were made to fail
        self.feed: Feed | None = None  # while the ranks work on a map
        self.gave_up = False  # the last step was a map's, and its last items were interrupted
        self.agents = Agents(options, signals)
        self._options, self._output, self._signals = options, output, signals
        self._services = Services(packer, signals, self.agents.send_to, before_callback)
        self._fetched: messages.Fetched | None = None
        self._packer = packer
        self._overstayed: set[int] = set()
        self._cautions: set[str] = set()  # those that have been given
        self._clock, self._steps, self._interrupts = Clock(), 0, 0
        self._recalled_at: float | None = None
        self._described_at = 0.0
        self._last_progress: dict[int, Progress] = {}

    def start(self, layout: Layout, restarts: int, reusable: bool) -> None:
        self.agents.start(layout.hosts)
        self._starts = make_starts(layout, self.agents, restarts)
        self.setup = self._starts[0].ranks[0]
        for index, start in enumerate(self._starts):
            self.agents.send_to(index, start)
            self.hostnames += [layout.hosts[index].name] * len(start.ranks)
        self._output.note_ranks([setup for start in self._starts for setup in start.ranks])
        self._left_running = LeftRunning()
        self._reusable = reusable
        self.state = State.IDLE

    @property
    def ranks_by_host(self) -> list[int]:
        return [len(start.ranks) for start in self._starts]

    @property
    def first_rank(self) -> int:
        """Of those that this process has started."""
        return self.setup.rank

    @property
    def can_be_left(self) -> bool:
        return self.state is State.IDLE or bool(self.feed and self.state is State.IN_CALL)

    def begin(self, command: messages.Submit | messages.Resume, recall: bool) -> None:
        """Start one step of a call. With `recall`, a failure needn't end the ranks."""
        self._reports = Reports(len(self.hostnames), self._clock.now(), self._steps == 0)
        self._steps += 1
        self._reports.progress = self._last_progress
        self.cause, self._recalled_at, self.aborted, self.gave_up = None, None, False, False
        self._may_recall, self._give_up_at = recall, math.inf
        self._is_pausing = False
        how = command.how if isinstance(command, messages.Resume) else "send"
        self._step = command.mode.number, how
        if not self._left_running.may_await_all(*self._step):
            command = command._replace(mode=command.mode._replace(awaits_all=False))
        self.agents.send(command)
        self.state = State.IN_CALL

    def follow(self) -> Reports | None:
        """Wait for the step's end. In a map, return `None` early if it has or wants something."""
        while self.state in (State.IN_CALL, State.RECALLING):
            for host, items in self.feed.deal() if self.feed else ():
                self.agents.send_to(host, items)
            self._listen(0 if self._map_is_ready() else TICK)
            if self.state is State.IN_CALL:
                self._decide()
            if self.state is State.RECALLING:
                self._follow_recall()
            if self._map_is_ready():
                return None
        if self.state is State.ENDING:
            self._await_exits()
        self._output.finish()
        self._interrupts, self.feed = 0, None
        # A rank reports only what changes, and nothing at all while it holds the GIL.
        self._last_progress = {
            rank: Progress(rank, each.counts, taken_at=each.taken_at)
            for rank, each in self._reports.progress.items()
        }
        return self._reports

    def _map_is_ready(self) -> bool:
        if not self.feed or self._is_pausing or self.state is not State.IN_CALL:
            return False
        return self.feed.has_result or self.feed.wants_items or self.feed.is_finished

    def pause_map(self, for_good: bool) -> None:
        """Have its step end. Items that nobody wants any more are interrupted, if they are slow."""
        self.agents.send(messages.Pause())
        self._is_pausing = True
        self._give_up_at = self._clock.now() + (SETTLE if for_good else math.inf)

    def notice_death(self) -> Cause | None:
        """Between calls, and without waiting. Unless they work on a map, the other ranks end."""
        self._listen(0)
        if self.state is State.IDLE and self._reports.death:
            self._end(Stop(signal.SIGTERM))
        return self._reports.death

    def fetch(self, request: messages.Fetch) -> messages.Fetched | None:
        """For idle ranks. If they fail at it, or are stopped, they end."""
        self._fetched = None
        self.agents.send(request)
        while self.state is State.IDLE and not (self._fetched or self._reports.death):
            self._listen()
        fetched, self._fetched = self._fetched, None
        # A rank that has failed to gather leaves the others waiting for it.
        is_broken = fetched is None or (fetched.error and request.gathers)
        if is_broken and self.state is State.IDLE:
            self._end(Stop(signal.SIGTERM))
        if self.state is State.ENDING:
            self._await_exits()
        return fetched

    def reset_group_if_broken(self) -> bool:
        """For idle ranks. Their next step makes a new one."""
        if broken := self._is_group_broken():
            self.aborted = True
            self._left_running.forget()
            debug("giving up the group")
            self.agents.send(messages.ResetGroup())
        return broken

    def _is_group_broken(self) -> bool:
        if self._recalled_at is None:
            return self._left_running.abandoned
        failed = self.aborted or self._reports.has_knock_on
        return failed or not are_in_step(self._reports.progress.values())

    def close(self, after_failure: bool = False) -> None:
        try:
            if self.state is State.IDLE and after_failure:
                self._end(Stop(signal.SIGTERM))
                self._await_exits()
            elif self.state is State.IDLE:
                self._end(messages.Close())
                self._await_slow_exits()
        finally:
            self.state = State.CLOSED
            self.agents.close()

    def _decide(self) -> None:
        reports = self._reports
        if reports.all_went_well:
            ends = [outcome.progress for outcome in reports.outcomes.values()]
            found = left_unmatched(ends, self._reusable)
            if stuck := self._left_running.check(*self._step, bool(reports.yielded), found):
                self._fail(stuck)
            else:
                self.state = State.IDLE
        elif self._services.prompts.active and not reports.failures:
            self._services.serve_prompt()
            reports.clock_from = self._clock.now()
        elif self._awaits_earlier_items():
            pass
        elif cause := diagnose(reports, self._clock.now(), self.setup):
            self._fail(cause)
        elif self._clock.now() > self._give_up_at:
            self._recall(stacks=False)
            self.gave_up = True
        elif self._clock.now() > self._described_at + 0.5:
            self._described_at = self._clock.now()
            if is_stalled_on_gpu(reports.progress.values(), reports.progress):
                self.agents.send(messages.Describe())

    def _awaits_earlier_items(self) -> bool:
        """A map's results up to a dead rank's item are still given, if they can still come."""
        reports = self._reports
        stopped = reports.outcomes or self._services.prompts.active or type(reports.death) is Lost
        return bool(self.feed and not stopped and self.feed.awaits_earlier_items)

    def _fail(self, cause: Cause) -> None:
        self.cause, stacks = cause, isinstance(cause, Stuck)
        if self._may_recall and not self._reports.death:
            self._recall(stacks)
        else:
            self._end(Stop(signal.SIGTERM, stacks))

    def _recall(self, stacks: bool) -> None:
        self.state, self._recalled_at = State.RECALLING, self._clock.now()
        self._services.prompts.clear()
        if not self._reports.all_reported:
            debug("interrupting the ranks")
            self.agents.send(messages.Interrupt(stacks))

    def _follow_recall(self) -> None:
        reports, grace_period = self._reports, self._options.grace_period
        waited = self._clock.now() - (self._recalled_at or 0)
        if reports.death:
            self._end(Stop(signal.SIGTERM))
        elif reports.all_reported:
            self.state = State.IDLE
        elif self.gave_up:
            pass  # a mere `break` mustn't cost the ranks their lives, however long an item takes
        elif waited > grace_period:
            self._end(Stop(signal.SIGKILL, spare_idle=True))
        elif not self.aborted and (reports.all_blocked or waited > grace_period * 0.8):
            self.aborted = True  # a rank that waits in a collective can't notice a signal
            debug("aborting the ranks' unfinished operations")
            self.agents.send(messages.Abort())

    def _end(self, order: Stop | messages.Close) -> None:
        debug("ending the ranks: %s", order)
        self.state = State.ENDING
        self.agents.send(order)

    def _await_exits(self) -> None:
        while not self.agents.all_done:
            self._listen()
        self._output.finish()

    def _await_slow_exits(self) -> None:
        slow_from = self._clock.now() + self._options.grace_period + 2
        while not self.agents.all_done and self._clock.now() < slow_from:
            self._listen()
        # Under fan-out, other hosts' ranks have a supervisor of their own.
        own = {setup.rank for start in self._starts for setup in start.ranks}
        working = own - self._reports.exits.keys() - self._overstayed
        if working and not self.agents.all_done:
            log_slow_exit(working, self.setup.timeout)
        self._await_exits()
        exits = self._reports.exits
        died = [rank for rank in own - self._overstayed if rank not in exits or exits[rank].code]
        if died and not (self._signals.interrupt or self.terminated):
            warn(
                f"{name_ranks(died)} returned, but died before finishing its exit; what its "
                "threads and exit hooks were writing may be incomplete"
            )
        if self._overstayed:
            warn(
                f"{name_ranks(self._overstayed)} returned but didn't exit, and was cut short: a "
                "non-daemon thread or an exit hook was idle for grace_period, or outlasted timeout"
            )

    def _listen(self, timeout: float = TICK) -> None:
        while self._signals.pending:
            self._on_signal(self._signals.pending.pop(0))
        for host, message in self.agents.poll(timeout):
            self._on_message(host, message)
        self._output.tick()

    def _on_signal(self, number: int) -> None:
        if number in messages.USER_SIGNALS:
            self.agents.send(messages.Forward(number))
        elif number == signal.SIGTERM:
            self.terminated = True
            self._end(Stop(signal.SIGTERM))
        else:
            self._on_ctrl_c()

    def _on_ctrl_c(self) -> None:
        self._interrupts += 1
        if self._interrupts > 2:  # not even a kill was answered
            raise Interrupted
        if self._interrupts == 2:
            self._end(Stop(signal.SIGKILL))
        elif self.state is State.IN_CALL and not self._reports.starting:
            self._recall(stacks=True)
        elif self.gave_up:
            self.gave_up, self._recalled_at = False, self._clock.now()
        elif self.state is not State.RECALLING:
            self._end(Stop(signal.SIGINT, stacks=True))

    def _on_message(self, host: int, message: Any) -> None:
        connection = self.agents.connections[host]
        if log.isEnabledFor(logging.DEBUG) and type(message) in _EVENTS:
            debug("%s", _EVENTS[type(message)].format(m=message, host=connection.host.name))
        match message:
            case messages.Answer() | messages.Unanswered() if self.feed:
                return self.feed.note(host, message)
            case messages.Output():
                return self._output.output(message)
            case messages.Record():
                return self._output.record(message)
            case Request():
                return self._serve(host, message)
            case messages.Fetched():
                self._fetched = self._fetched or message
                return None
            case Resumed():
                self._services.prompts.resumed(message)
            case Raised():
                self._output.keep(message.rank, message.traceback + "\n")
            case messages.Stack():
                self._output.keep(message.rank, message.dump)
            case Exited(rank, 0) if self._is_a_scripts_end(rank):
                last = self._reports.progress.get(rank, Progress(rank))
                last = Progress(rank, last.counts, taken_at=last.taken_at)
                self._note(messages.Returned(rank, last, messages.Effects(), None, False))
                return self._reports.note(message, self._clock.now(), our_doing=True)
            case Exited():
                message = message._replace(stderr=connection.stderr)
            case messages.Caution(text) if text not in self._cautions:
                self._cautions.add(text)
                self._warn(text)
            case messages.Overstayed(rank):
                self._overstayed.add(rank)
            case messages.Terminated():
                self._on_signal(signal.SIGTERM)
            # Under torchrun, the ranks' exits come ahead of the reason for them.
            case messages.Refused() if self.state is State.IN_CALL or type(self.cause) is Exited:
                self.cause = refusal(connection, message)
                self._end(Stop(signal.SIGKILL))
            case Gone():
                first_rank = self._starts[host].ranks[0].rank
                message = Lost(first_rank, connection.process.returncode, message.reason)
        self._note(message)

    def _is_a_scripts_end(self, rank: int) -> bool:
        """torchrun counts `os._exit(0)` as a success. But as a launcher it hides the real code."""
        has_code = self._options.is_command and self._options.launcher != "torchrun"
        return has_code and rank in self._reports.running - self._reports.outcomes.keys()

    def _warn(self, text: str) -> None:
        try:
            warn(text)
        except Warning as error:  # the user's filter raised it, so end the call as Ctrl-C does
            self._signals.interrupt = error
            self._signals.pending.append(signal.SIGINT)

    def _note(self, message: Any) -> None:
        # Once the ranks have been interrupted, what befalls them is our doing.
        self._reports.note(message, self._clock.now(), our_doing=self.state is not State.IN_CALL)

    def _serve(self, host: int, request: Request) -> None:
        began = self._clock.now()
        self._services.serve(host, request)
        if self._clock.now() - began > 1:  # the caller kept the ranks waiting, and no rank did
            self._reports.clock_from = self._clock.now()
