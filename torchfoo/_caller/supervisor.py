"""This module is the caller's event loop, which dispatches agents' messages and signals.

The events go to objects with three lifetimes: the ranks (`RankSet`), one step (`RunningStep`), and
a running map (`RunningMap`).
"""

import logging
import signal
from collections.abc import Callable
from typing import Any

from torchfoo._caller.agents import refusal
from torchfoo._caller.connection import Gone
from torchfoo._caller.feed import Feed
from torchfoo._caller.layout import Layout
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.rank_set import RankSet, State
from torchfoo._caller.running_map import RunningMap
from torchfoo._caller.services import Services
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.step import RunningStep
from torchfoo._errors import debug, log, name_ranks, warn
from torchfoo._options import Options
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._protocol import messages
from torchfoo._protocol.messages import Action, Exited, Raised, Request, Resumed, Stop
from torchfoo._protocol.progress import Progress
from torchfoo._system.clock import Clock
from torchfoo._watch.activity import log_slow_exit
from torchfoo._watch.diagnosis import Cause, Lost, Reports, diagnose
from torchfoo._watch.stuck import UnmatchedTracker, left_unmatched

TICK = 0.05  # seconds
_LOG_LINES = {
    messages.Running: "rank {m.rank} has started",
    messages.Returned: "rank {m.rank} has returned or yielded",
    messages.Raised: "rank {m.rank} has raised, at the stage {m.stage.name}",
    messages.Quit: "rank {m.rank} has called sys.exit",
    messages.Exited: "rank {m.rank} has exited, with the code {m.code}",
    messages.Done: "no rank is left on {host}",
}


class Supervisor:
    """A supervisor runs the event loop for one set of ranks.

    It runs in the thread that made the call, and only while one of its methods does.

    - A step ends with the ranks either all idle, or all gone. A third Ctrl-C raises instead.
    - All that a rank printed during the step has been shown by then.
    - Only a map's step goes on in the ranks while no method runs.
    - After `close` no process is left but warm agents, in whatever state it was called.
    """

    step: RunningStep  # the latest, from the first `begin` on

    def __init__(
        self,
        options: Options,
        packer: CallPacker,
        output: OutputRelay,
        signals: Signals,
        before_callback: Callable[[], None],
        reusable: bool,
    ) -> None:
        self.ranks = RankSet(options, signals)
        self.map: RunningMap | None = None
        self.was_terminated = False  # SIGTERM came, to the caller or to an agent
        self._options = options
        self._packer = packer
        self._output = output
        self._signals = signals
        self._reusable = reusable
        self._services = Services(packer, signals, self.ranks.agents.send_to, before_callback)
        self._clock = Clock()
        self._unmatched = UnmatchedTracker()
        self._steps_begun = 0
        self._ctrl_c_count = 0  # in this step
        self._fetched: messages.Fetched | None = None
        self._exit_timed_out: set[int] = set()  # the ranks whose exit was cut short
        self._warnings_given: set[str] = set()
        self._next_submit: Callable[[list[bytes]], messages.Submit] | None = None
        self._comparisons: list[bytes] = []  # the answers to an import request, so far

    @property
    def is_idle(self) -> bool:
        """Return whether the ranks are alive and between steps."""
        return self.ranks.state is State.IDLE

    @property
    def can_go_unsupervised(self) -> bool:
        """Return whether the ranks can be left unsupervised: idle, or working on a map."""
        is_at_map = self.map is not None and self.ranks.state is State.IN_STEP
        return self.is_idle or is_at_map

    def start(self, layout: Layout, restarts: int) -> None:
        """Start the ranks."""
        self.ranks.start(layout, restarts)
        self._output.note_ranks(self.ranks.setups)

    def begin(
        self,
        command: messages.Submit | messages.Resume,
        may_interrupt: bool,
        feed: Feed | None,
        next_submit: Callable[[list[bytes]], messages.Submit],
    ) -> None:
        """Start one step, which is a map's if there is a `feed`.

        With `may_interrupt`, a failure needn't end the ranks. If the command is an import request,
        `next_submit` takes the ranks' answers, and gives the command that follows.
        """
        now = self._clock.now()
        if self._steps_begun:
            reports = self.step.reports.for_next_step(now)
        else:
            reports = Reports(len(self.ranks.hostnames), now, first=True)
        self._steps_begun += 1
        number = command.mode.number
        action = command.action if isinstance(command, messages.Resume) else Action.SEND
        self.step = RunningStep(self.ranks, reports, self._clock, number, action, may_interrupt)
        if feed:
            self.map = RunningMap(feed, self.ranks.agents, self._clock)
        self._next_submit = next_submit
        self._comparisons = []
        self._send_command(command)

    def _send_command(self, command: messages.Submit | messages.Resume) -> None:
        # If a paused generator has left operations running, no rank may wait for all of its GPU.
        if not self._unmatched.expects_idle_gpu(self.step.call_number, self.step.action):
            command = command._replace(mode=command.mode._replace(awaits_all_streams=False))
        self.ranks.begin_step(command)

    def _on_compared(self, comparison: bytes) -> None:
        self._comparisons.append(comparison)
        is_last = len(self._comparisons) == len(self.ranks.setups)
        if not (is_last and self._next_submit and self.ranks.state is State.IN_STEP):
            return
        comparisons, self._comparisons = self._comparisons, []
        try:
            self._send_command(self._signals.interruptible(self._next_submit, comparisons))
        except Interrupted:  # the signal is pending, and will end the step
            pass
        except Exception as error:  # end the step as Ctrl-C does, but with this error
            self._signals.note_interrupt(error, is_pending=True)
        self.step.reports.restart_clock(self._clock.now())  # the caller kept the ranks waiting

    def follow(self) -> Reports | None:
        """Wait for the step's end. In a map, return `None` early if the user has work to do."""
        while self.ranks.state in (State.IN_STEP, State.INTERRUPTING):
            if self.map:
                self.map.send_items()
            self._listen(0 if self._map_needs_user() else TICK)
            if self.ranks.state is State.IN_STEP:
                self._decide()
            if self.ranks.state is State.INTERRUPTING:
                self._services.prompts.clear()  # the ranks that asked have been interrupted
                self.step.follow_interrupt()
            if self._map_needs_user():
                return None
        if self.ranks.state is State.ENDING:
            self._await_exits()
        self._output.finish()
        self._ctrl_c_count = 0
        self.map = self._next_submit = None
        return self.step.reports

    def _map_needs_user(self) -> bool:
        return self.map is not None and self.ranks.state is State.IN_STEP and self.map.needs_user

    def _decide(self) -> None:
        """Check whether the step has succeeded or failed, and act on that."""
        reports = self.step.reports
        if reports.all_succeeded:
            self._end_step()
            return
        if self._services.prompts.active and not reports.failures:
            self._services.serve_prompt()
            reports.restart_clock(self._clock.now())  # a wait for the user is no hang
            return
        if self._awaits_earlier_items():
            return
        cause = diagnose(reports, self._clock.now(), self.ranks.first)
        if cause:
            self._fail(cause)
        elif self.map and self.map.is_overdue:
            self.step.abandon()
        else:
            self.step.ask_about_stall()

    def _end_step(self) -> None:
        """End a step that succeeded in every rank, or fail it for an unmatched operation."""
        step = self.step
        ends = [outcome.progress for outcome in step.reports.outcomes.values()]
        unmatched = left_unmatched(ends, self._reusable)
        has_yielded = bool(step.reports.yielded)
        stuck = self._unmatched.check(step.call_number, step.action, has_yielded, unmatched)
        if stuck:
            self._fail(stuck)
        else:
            self.ranks.end_step()

    def _awaits_earlier_items(self) -> bool:
        """Return whether to wait for a map's results that precede a dead rank's item."""
        if not self.map:
            return False
        reports = self.step.reports
        if reports.outcomes or self._services.prompts.active or isinstance(reports.death, Lost):
            return False
        return self.map.feed.awaits_earlier_items

    def _fail(self, cause: Cause) -> None:
        """Fail the step. `_launcher/fan_out.py` overrides this, to tell the other hosts."""
        self.step.fail(cause)

    def forget_cause(self) -> None:
        """Drop the latest step's failure record, to release any file that it holds."""
        if self._steps_begun:
            self.step.cause = None

    def notice_death(self) -> Cause | None:
        """Poll between calls, without waiting, and return a rank's death if there is one.

        After a death the other ranks are stopped, unless they are working on a map.
        """
        self._listen(0)
        death = self.step.reports.death
        if death and self.is_idle:
            self.ranks.terminate()
        return death

    def fetch(self, request: messages.Fetch) -> messages.Fetched | None:
        """Fetch state from idle ranks. They end if they die, fail to gather, or are stopped."""
        self._fetched = None
        self.ranks.agents.send(request)
        while self.is_idle and not (self._fetched or self.step.reports.death):
            self._listen()
        fetched = self._fetched
        self._fetched = None
        # A rank that has failed to gather leaves the others waiting for it.
        is_broken = fetched is None or (fetched.error and request.gathers)
        if is_broken and self.is_idle:
            self.ranks.terminate()
        if self.ranks.state is State.ENDING:
            self._await_exits()
        return fetched

    def reset_group_if_broken(self) -> bool:
        """Discard the idle ranks' process group if it is broken, and return whether it was.

        Their next step makes a new one.
        """
        if not self._is_group_broken():
            return False
        debug("giving up the group")
        self.step.note_abort()
        self._unmatched.forget()
        self.ranks.agents.send(messages.ResetGroup())
        return True

    def _is_group_broken(self) -> bool:
        if self.step.was_interrupted:
            return self.step.has_broken_group
        return self._unmatched.abandoned

    def close(self, after_failure: bool = False) -> None:
        """End the ranks and close the agents. Idle ranks exit normally, unless `after_failure`."""
        try:
            if self.is_idle and after_failure:
                self.ranks.terminate()
                self._await_exits()
            elif self.is_idle:
                self.ranks.end(messages.Close())
                self._await_slow_exits()
        finally:
            self.ranks.close()

    def _await_exits(self) -> None:
        while not self.ranks.agents.all_done:
            self._listen()
        self._output.finish()

    def _await_slow_exits(self) -> None:
        """Wait for the ranks' threads and exit hooks, and report slow or incomplete exits."""
        agents = self.ranks.agents
        exits = self.step.reports.exits
        own_ranks = {setup.rank for setup in self.ranks.setups}
        slow_from = self._clock.now() + self._options.grace_period + 2
        while not agents.all_done and self._clock.now() < slow_from:
            self._listen()
        still_working = own_ranks - exits.keys() - self._exit_timed_out
        if still_working and not agents.all_done:
            log_slow_exit(still_working, self.ranks.first.timeout)
        self._await_exits()

        exited_well = {rank for rank, each in exits.items() if each.code == 0}
        died = own_ranks - exited_well - self._exit_timed_out
        was_stopped = self._signals.interrupt or self.was_terminated
        if died and not was_stopped:
            warn(
                f"{name_ranks(died)} returned, but died before finishing its exit; what its "
                "threads and exit hooks were writing may be incomplete"
            )
        if self._exit_timed_out:
            warn(
                f"{name_ranks(self._exit_timed_out)} returned but didn't exit, and was cut short: "
                "a non-daemon thread or an exit hook was idle for grace_period, or outlasted "
                "timeout"
            )

    def _listen(self, timeout: float = TICK) -> None:
        for number in self._signals.take_pending():
            self._on_signal(number)
        for host, message in self.ranks.agents.poll(timeout):
            self._on_message(host, message)
        self._output.tick()

    def _on_signal(self, number: int) -> None:
        if number in messages.USER_SIGNALS:
            self.ranks.agents.send(messages.Forward(number))
        elif number == signal.SIGTERM:
            self.was_terminated = True
            self.ranks.terminate()
        else:
            self._on_ctrl_c()

    def _on_ctrl_c(self) -> None:
        """Interrupt the ranks on the first Ctrl-C, kill them on the second, raise on the third."""
        self._ctrl_c_count += 1
        if self._ctrl_c_count > 2:
            raise Interrupted
        if self._ctrl_c_count == 2:
            self.ranks.end(Stop(signal.SIGKILL))
        elif self.ranks.state is State.IN_STEP and not self.step.reports.starting:
            self.step.interrupt(wants_stacks=True)
        elif self.step.is_abandoned:
            self.step.start_grace_period()
        elif self.ranks.state is not State.INTERRUPTING:
            self.ranks.end(Stop(signal.SIGINT, stacks=True))

    def _on_message(self, host: int, message: Any) -> None:
        connection = self.ranks.agents.connections[host]
        if log.isEnabledFor(logging.DEBUG) and type(message) in _LOG_LINES:
            debug("%s", _LOG_LINES[type(message)].format(m=message, host=connection.host.name))
        match message:
            case messages.Returned():  # it comes first, since every step ends with these
                self._note(message)
            case messages.Answer() | messages.Unanswered():
                if self.map:
                    self.map.feed.note(host, message)
            case messages.Output():
                self._output.output(message)
            case messages.Record():
                self._output.record(message)
            case Request():
                self._serve(host, message)
            case Resumed():
                self._services.prompts.resumed(message)
            case messages.Fetched():
                self._fetched = self._fetched or message
            case messages.Compared():
                self._on_compared(message.comparison)
            case messages.RankWarning():
                self._give_warning(message.text)
            case messages.ExitTimedOut():
                self._exit_timed_out.add(message.rank)
            case messages.Terminated():
                self._on_signal(signal.SIGTERM)
            case messages.Refused():
                # Under torchrun, the ranks' exits come ahead of the reason for them.
                if self.ranks.state is State.IN_STEP or isinstance(self.step.cause, Exited):
                    self.step.fail_to_start(refusal(connection, message))
            case Raised():
                self._output.keep(message.rank, message.traceback + "\n")
                self._note(message)
            case messages.Stack():
                self._output.keep(message.rank, message.dump)
                self._note(message)
            case Exited() if self._is_a_scripts_end(message):
                self._note_scripts_end(message)
            case Exited():
                self._note(message._replace(stderr=connection.stderr))
            case Gone():
                rank = self.ranks.first_on(host).rank
                self._note(Lost(rank, connection.process.returncode, message.reason))
            case _:  # Running, Progress, Raising and Quit go into the step's reports
                self._note(message)

    def _note(self, event: Any) -> None:
        """Record an event in the step. `_launcher/fan_out.py` overrides this, to share it."""
        self.step.note(event)

    def _is_a_scripts_end(self, exited: Exited) -> bool:
        """Return whether this is a script's `os._exit(0)`, which torchrun counts as a success."""
        is_code_known = self._options.launcher != "torchrun"  # which hides it from the agent
        if not (self._options.is_command and is_code_known and exited.code == 0):
            return False
        reports = self.step.reports
        return exited.rank in reports.running and exited.rank not in reports.outcomes

    def _note_scripts_end(self, exited: Exited) -> None:
        last = self.step.reports.progress.get(exited.rank, Progress(exited.rank))
        effects = messages.Effects()
        self._note(messages.Returned(exited.rank, last.counts_only(), effects, None, False))
        self.step.note(exited, is_expected=True)

    def _give_warning(self, text: str) -> None:
        if text in self._warnings_given:
            return
        self._warnings_given.add(text)
        try:
            warn(text)
        except Warning as error:  # the user's filter raised it, so end the call as Ctrl-C does
            self._signals.note_interrupt(error, is_pending=True)

    def _serve(self, host: int, request: Request) -> None:
        began = self._clock.now()
        self._services.serve(host, request)
        ended = self._clock.now()
        if ended - began > 1:  # the caller kept the ranks waiting, and no rank did
            self.step.reports.restart_clock(ended)
