"""Supervising one set of ranks: starting them, following each call, and ending them."""

import enum
import logging
import signal
from contextlib import suppress
from typing import Any

from torchfoo._caller import prompts
from torchfoo._caller.agents import Agents, refusal
from torchfoo._caller.connection import Gone
from torchfoo._caller.diagnosis import Cause, Reports, Stuck, after_sigterm, diagnose
from torchfoo._caller.layout import Layout, make_starts
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.report import ErrorBuilder, name_ranks
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._cluster.clock import Clock
from torchfoo._errors import LaunchError, warn
from torchfoo._group.world import Failure, Success
from torchfoo._options import Options
from torchfoo._packing import random_state
from torchfoo._packing.calls import CallPacker
from torchfoo._private import pytest_hooks
from torchfoo._protocol import messages
from torchfoo._protocol.messages import Exited, Returned, Stop
from torchfoo._protocol.requests import Compare, Prompt, Reply, Request, Resumed

_TICK = 0.05


class State(enum.Enum):
    NEW = enum.auto()
    IDLE = enum.auto()
    IN_CALL = enum.auto()
    ENDING = enum.auto()  # the ranks have been told to exit
    CLOSED = enum.auto()


class Supervisor:
    """Runs in the thread that made the call, and only while one of its methods does.

    - `submit` returns once every rank has returned. After a failure it first ends the ranks, so
      that their stacks and exit codes can go into the error.
    - All that a rank printed during a call has been shown by the time `submit` returns.
    - After `close` no process is left but warm agents, in whatever state it was called.
    """

    def __init__(
        self, options: Options, packer: CallPacker, output: OutputRelay, signals: Signals
    ) -> None:
        self.state = State.NEW
        self.cause: Cause | LaunchError | None = None  # of the last failure
        self.terminated = False  # SIGTERM came, to the caller or to an agent
        self._options, self._packer, self._output, self._signals = options, packer, output, signals
        self._agents = Agents(options, signals)
        self._prompts = prompts.PromptQueue()
        self._interrupts = 0
        self._overstayed: set[int] = set()
        self._clock = Clock()

    def start(self, layout: Layout, restarts: int) -> None:
        self._agents.start(layout.hosts)
        self._starts = make_starts(layout, self._agents, restarts)
        self._setup = self._starts[0].ranks[0]
        self._hostnames: list[str] = []
        for index, start in enumerate(self._starts):
            self._agents.send_to(index, start)
            self._hostnames += [layout.hosts[index].name] * len(start.ranks)
        self.state = State.IDLE

    def submit(self, submit: messages.Submit) -> Success | Failure:
        self._reports = Reports(len(self._hostnames), self._clock.now())
        self._output.begin(len(self._hostnames))
        self._agents.send(submit)
        self.state = State.IN_CALL
        while self.state is State.IN_CALL:
            self._listen()
            if self.state is State.IN_CALL:
                self._decide()
        if self.state is State.ENDING:
            self._await_exits()
        self._output.finish()
        return self._conclude()

    def close(self) -> None:
        try:
            if self.state is State.IDLE:
                self._end(messages.Close())
                self._await_slow_exits()
        finally:
            self.state = State.CLOSED
            self._agents.close()

    def _end(self, order: Stop | messages.Close) -> None:
        self.state = State.ENDING
        self._agents.send(order)

    def _await_exits(self) -> None:
        while not self._agents.all_done:
            self._listen()
        self._output.finish()

    def _await_slow_exits(self) -> None:
        slow_from = self._clock.now() + self._options.grace_period + 2
        while not self._agents.all_done and self._clock.now() < slow_from:
            self._listen()
        working = set(range(len(self._hostnames))) - self._reports.exits.keys() - self._overstayed
        if working and not self._agents.all_done:
            logging.getLogger("torchfoo").warning(
                "Waiting up to %g s for %s, where a thread or an exit hook is still working",
                self._setup.timeout,
                name_ranks(working),
            )
        self._await_exits()
        if self._overstayed:
            warn(
                f"{name_ranks(self._overstayed)} returned but didn't exit, and was cut short: a "
                "non-daemon thread or an exit hook was idle for grace_period, or outlasted timeout"
            )

    def _listen(self) -> None:
        while self._signals.pending:
            self._on_signal(self._signals.pending.pop(0))
        for host, message in self._agents.poll(_TICK):
            self._on_message(host, message)
        self._output.tick()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self._agents.send(messages.Forward(number))
        elif number == signal.SIGTERM:
            self.terminated = True
            self._end(Stop(signal.SIGTERM))
        else:
            self._interrupts += 1
            if self._interrupts == 1:
                self._end(Stop(signal.SIGINT, stacks=True))
            elif self._interrupts == 2:
                self._end(Stop(signal.SIGKILL))
            else:  # not even that was answered
                raise Interrupted

    def _on_message(self, host: int, message: Any) -> None:
        connection = self._agents.connections[host]
        match message:
            case messages.Output():
                return self._output.output(message)
            case messages.Record():
                return self._output.record(message)
            case Request(Prompt() as prompt, int(number)):
                self._prompts.add(prompt, host, number)
            case Request(Compare(operands), int(number)):
                self._agents.send_to(host, Reply(number, self._explain(operands)))
            case Resumed():
                self._prompts.resumed(message)
            case messages.Raised():
                self._output.keep(message.rank, message.traceback + "\n")
            case Exited():
                self._output.keep(message.rank, message.dump)
                message = message._replace(stderr=connection.stderr)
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
                message = messages.Lost(first_rank, connection.process.returncode, message.reason)
        # Once the ranks are being ended, what befalls them is our doing.
        self._reports.note(message, self._clock.now(), our_doing=self.state is not State.IN_CALL)

    def _explain(self, operands: messages.Parcel) -> str | None:
        with suppress(Exception):
            if explain := pytest_hooks.pytest_explainer():
                return explain(*self._packer.unpack(operands))
        return None

    def _decide(self) -> None:
        reports = self._reports
        if reports.all_ended_well:
            self.state = State.IDLE
        elif self._prompts.active and not reports.failures:
            self._serve_prompt()
            reports.clock_from = self._clock.now()
        elif cause := diagnose(reports, self._clock.now(), self._setup):
            self.cause = cause
            self._end(Stop(signal.SIGTERM, stacks=isinstance(cause, Stuck)))

    def _serve_prompt(self) -> None:
        if turn := self._prompts.next():
            with suppress(Interrupted):
                line = self._signals.interruptible(prompts.read_line, turn.prompt)
                self._agents.send_to(turn.host, Reply(turn.number, line))

    def _conclude(self) -> Success | Failure:
        errors = ErrorBuilder(self._reports, self._hostnames, self._packer, self._output.log_file)
        if interrupt := self._signals.interrupt:
            if isinstance(interrupt, KeyboardInterrupt):
                interrupt.args = (f"the ranks were here:\n\n{errors.stacks()}",)
            return Failure(interrupt)
        if isinstance(self.cause, LaunchError):
            return Failure(self.cause)
        if self.cause is None and self._reports.all_ended_well:
            return self._success()
        return Failure(
            errors.build(self.cause or after_sigterm(self._reports), self._setup.timeout)
        )

    def _success(self) -> Success | Failure:
        if isinstance(first := self._reports.outcomes[0], messages.Quit):
            return Failure(SystemExit(first.code))
        values: list[Any] = []
        for rank, outcome in sorted(self._reports.outcomes.items()):
            if not isinstance(outcome, Returned):
                values.append(None)
                continue
            if outcome.random:
                random_state.go_on_from(outcome.random)
            if outcome.value:
                try:
                    values.append(self._packer.unpack(outcome.value))
                except Exception as error:
                    raise TypeError(
                        f"rank {rank}'s result can't be unpickled here: {error!r}"
                    ) from error
        return Success(values, self._hostnames)
