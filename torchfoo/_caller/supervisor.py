"""Supervising one attempt at a call, from starting the agents to choosing its outcome.

caller ── one byte stream ──▶ agent (one per host) ── torch.multiprocessing ──▶ ranks

Prepare, Listen, Job ───────▶ start the ranks ──── Assignment ────────────────▶ join, call
relay output and logs ◀────── Output, Record ◀──── pipes, Record, Progress ────┤
diagnose ◀────────────────────── Returned, Raised, Quit; Exited ◀─────────────────┘ report
Release, or Stop ───────────▶ give leave, or signal, wait and kill ───────────▶ clean up
return or raise ◀──────────── Done, once no process is left
"""

import signal
import time
from contextlib import suppress
from typing import Any, NamedTuple

from torchfoo._caller import prompts
from torchfoo._caller.agents import Agents, refusal
from torchfoo._caller.connection import Gone
from torchfoo._caller.diagnosis import Cause, Reports, Stuck, diagnose, is_knock_on
from torchfoo._caller.layout import Order, make_jobs
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.report import ErrorBuilder, Failure, name_ranks
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._errors import LaunchError, warn
from torchfoo._packing import random_state
from torchfoo._private import pytest_hooks
from torchfoo._protocol.messages import (
    Compare,
    Done,
    Exited,
    Forward,
    Lost,
    Output,
    Prompt,
    Raised,
    Record,
    Refused,
    Release,
    Reply,
    Resumed,
    Returned,
    Stop,
    Terminated,
)

_TICK = 0.05


class Success(NamedTuple):
    values: list[Any]  # every rank's, or rank 0's alone
    hostnames: list[str]


def attempt(order: Order, relay: OutputRelay, signals: Signals, restarts: int) -> Success | Failure:
    agents = Agents(order.options, signals)
    with agents.started(order.hosts):
        return _Attempt(order, agents, relay, signals, restarts).run()


class _Attempt:
    def __init__(
        self, order: Order, agents: Agents, relay: OutputRelay, signals: Signals, restarts: int
    ) -> None:
        self.order, self.agents, self.relay, self.signals = order, agents, relay, signals
        self.jobs = make_jobs(order, agents, restarts)
        self.hostnames = [
            h.name for h, job in zip(order.hosts, self.jobs, strict=True) for _ in job.ranks
        ]
        self.reports = Reports(len(self.hostnames))
        self.turns = prompts.PromptQueue()
        self.cause: Cause | LaunchError | None = None
        self.interrupts = 0
        self.terminated = False

    def run(self) -> Success | Failure:
        for link, job in zip(self.agents.links, self.jobs, strict=True):
            link.channel.send(job)
        for rank in range(self.reports.world_size):
            self.relay.keep(rank, b"")
        while not all(link.spent or link.broken for link in self.agents.links):
            self._on_signals()
            for host, message in self.agents.poll(_TICK):
                self._on_message(host, message)
            self.relay.tick()
            if not self.reports.stopping:
                self._decide()
        self.relay.finish()
        return self._conclude()

    def _stop(self, order: Stop | Release) -> None:
        self.reports.stopping = True
        self.agents.send(order)

    def _on_signals(self) -> None:
        while self.signals.caught:
            number = self.signals.caught.pop(0)
            if number == signal.SIGUSR1:
                self.agents.send(Forward(number))
            elif number == signal.SIGTERM:
                self._terminate()
            else:
                self.interrupts += 1
                first = self.interrupts == 1
                self._stop(Stop(signal.SIGINT if first else signal.SIGKILL, stacks=first))
                if self.interrupts > 2:  # not even that was answered
                    raise KeyboardInterrupt

    def _terminate(self) -> None:
        self.terminated = True
        self._stop(Stop(signal.SIGTERM))

    def _on_message(self, host: int, message: Any) -> None:
        link, ranks = self.agents.links[host], self.jobs[host].ranks
        match message:
            case Output():
                self.relay.output(message)
            case Record():
                self.relay.record(message)
            case Prompt() | Resumed():
                self.turns.note(message)
            case Compare():
                self._reply(message.rank, self._explain(message))
            case Raised():
                self.relay.keep(message.rank, message.traceback + "\n")
            case Exited():
                self.relay.keep(message.rank, message.dump)
                message = message._replace(stderr=link.stderr)
            case Terminated():
                self._terminate()
            case Done():
                link.spent = True
            case Refused() if not self.reports.stopping or isinstance(self.cause, Exited):
                self.cause = refusal(link, message)
                self._stop(Stop(signal.SIGKILL))
            case Gone() if not link.spent:
                message = Lost(ranks.start, link.process.returncode, str(message))
        self.reports.note(message, time.monotonic())

    def _reply(self, rank: int, value: object) -> None:
        self.agents.send(Reply(rank, value))  # the other hosts ignore it

    def _explain(self, message: Compare) -> str | None:
        with suppress(Exception):
            if explain := pytest_hooks.pytest_explainer():
                return explain(*self.order.packer.unpack(message.operands))
        return None

    def _decide(self) -> None:
        now, job = time.monotonic(), self.jobs[0]
        if self.reports.all_returned:
            self._stop(Release())
        elif self.turns.active and not self.reports.failures:
            self._serve_prompt()
            self.reports.clock_from = time.monotonic()
        elif cause := diagnose(self.reports, now, job.timeout, job.grace_period):
            self.cause = cause
            self._stop(Stop(signal.SIGTERM, stacks=isinstance(cause, Stuck)))

    def _serve_prompt(self) -> None:
        if prompt := self.turns.next():
            with suppress(Interrupted):
                self._reply(prompt.rank, self.signals.interruptible(prompts.read_line, prompt))

    def _conclude(self) -> Success | Failure:
        report = ErrorBuilder(self.reports, self.hostnames, self.order.packer, self.relay.log_file)
        if isinstance(interrupt := self.signals.raised, KeyboardInterrupt):
            interrupt.args = (f"the ranks were here:\n\n{report.stacks()}",)
        if interrupt:
            return Failure(interrupt, may_restart=False)
        if isinstance(self.cause, LaunchError):
            return Failure(self.cause, may_restart=False)
        if self.cause is None and self.reports.all_returned:
            return self._success()
        failure = report.failure(self.cause or self._after_sigterm(), self.jobs[0].timeout)
        return failure._replace(may_restart=False) if self.terminated else failure

    def _after_sigterm(self) -> Cause:
        """What became of the first rank that didn't return."""
        outcomes, exits = self.reports.outcomes, self.reports.exits
        ends = (
            outcomes.get(rank) or exits.get(rank) or Lost(rank, -signal.SIGTERM, "it got SIGTERM")
            for rank in range(self.reports.world_size)
        )
        return min((end for end in ends if not isinstance(end, Returned)), key=is_knock_on)

    def _success(self) -> Success:
        if late := [end.rank for end in self.reports.exits.values() if end.overstayed]:
            warn(
                f"{name_ranks(late)} returned but didn't exit within grace_period, and had to be "
                "killed; look for a non-daemon thread, or an exit hook that blocks"
            )
        values = []
        for rank, outcome in sorted(self.reports.outcomes.items()):
            assert isinstance(outcome, Returned)
            if outcome.random:
                random_state.go_on_from(outcome.random)
            if outcome.value:
                try:
                    values.append(self.order.packer.unpack(outcome.value))
                except Exception as error:
                    raise TypeError(
                        f"rank {rank}'s result can't be unpickled here: {error!r}"
                    ) from error
        return Success(values, self.hostnames)
