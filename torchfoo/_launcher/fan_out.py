"""This module implements fan-out, which is `workers_per_host` under a launcher.

Each of the launcher's processes is the caller of one host's ranks. They tell each other what their
ranks report. So each follows the whole call as a lone caller would, and comes to the same value,
error or restart.
"""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from torchfoo._caller.agents import Agents
from torchfoo._caller.conclusion import cannot_unpickle
from torchfoo._caller.hosts import choose_hosts
from torchfoo._caller.layout import Layout
from torchfoo._caller.rank_set import State
from torchfoo._caller.signals import Interrupted
from torchfoo._caller.supervisor import TICK, Supervisor
from torchfoo._caller.world import SupervisedWorld
from torchfoo._errors import LaunchError, summarize
from torchfoo._launcher.other_hosts import OtherHosts
from torchfoo._options import Options
from torchfoo._payload.mirror.packer import Packed, Packing
from torchfoo._payload.pickling.payloads import serialize
from torchfoo._protocol import messages
from torchfoo._protocol.messages import (
    Effects,
    Exited,
    Hello,
    Listen,
    Listening,
    Outcome,
    Payload,
    Raised,
    Raising,
    Returned,
    Running,
    Stack,
    Stage,
)
from torchfoo._protocol.progress import Progress
from torchfoo._system import network
from torchfoo._train.current_rank import get_restart_count
from torchfoo._watch.diagnosis import Cause, Lost, Reports
from torchfoo._watch.stuck import Stuck

_PROGRESS_EVERY = 0.5  # seconds
_FIRST_PAUSE = 0.0005  # seconds before asking the store for the other hosts' outcomes
_STACKS_TIME = 2.0  # seconds for which the other hosts' stacks are awaited


class _Batch(NamedTuple):
    """A batch holds the events that one host sends to the others for a step."""

    step: tuple[int, int]  # the restart's number, and the step's within it
    events: list[Any]


class _Diagnosed(NamedTuple):
    """This announces a failure's cause, ahead of the reports that stopping the ranks triggers."""

    cause: Cause


class _CtrlC(NamedTuple):
    """This forwards a Ctrl-C, which may have reached only one host's process."""


class FanOutLayout(Layout):
    """This layout describes the ranks that this host starts, within the whole job."""

    def __init__(self, options: Options, others: OtherHosts) -> None:
        hosts = choose_hosts(options, None)
        super().__init__(options, hosts, None, others.workers, others.index, get_restart_count())
        self.others = others

    def rendezvous_request(self) -> Listen:
        """Request any free port, since the launcher's processes use the one the user chose."""
        processes = self.others.processes
        is_loopback = all(network.is_loopback(each.address or "") for each in processes)
        one_host = is_loopback and len({each.first_address for each in processes}) == 1
        return Listen(self.others.address, 0, one_host, is_required=False)

    def rendezvous_point(self, agents: Agents, hellos: list[Hello]) -> Listening:
        """Have the first host listen for the rendezvous, and share its port with all hosts."""
        own = None if self.others.index else agents.ask_first(self.rendezvous_request(), Listening)
        return Listening(self.others.address, self.others.gather(own)[0].port)

    def hostnames(self, ranks_by_host: list[int]) -> list[str]:
        """Return the name of each rank's host, by rank, for the whole job."""
        pairs = zip(self.others.processes, self.others.workers, strict=True)
        return [process.host for process, count in pairs for _ in range(count)]

    def gpus_by_host(self, hellos: list[Hello]) -> list[int]:
        """Return the number of GPUs on each host of the whole job."""
        return [process.gpus for process in self.others.processes]


class _FanOutSupervisor(Supervisor):
    """This supervisor also exchanges events with the other hosts' callers.

    Hosts may be a step apart, so events carry their restart's and their step's number.
    """

    def start(self, layout: Layout, restarts: int) -> None:
        """Set up the exchange with the other hosts, and start this host's ranks."""
        assert isinstance(layout, FanOutLayout)
        self._others: OtherHosts = layout.others
        self._restarts = restarts
        self._outbox: list[Any] = []
        self._progress: dict[int, Progress] = {}  # the latest, until it is sent
        self._sent_at = 0.0
        self._pause = TICK
        super().start(layout, restarts)

    def follow(self) -> Reports | None:
        """Wait for the step's end, and after a hang or an interrupt for the other hosts' stacks."""
        self._lost: set[int] = set()
        reports = super().follow()
        if reports and (isinstance(self.step.cause, Stuck) or self._signals.interrupt):
            self._await_stacks(reports)
        return reports

    def _await_stacks(self, reports: Reports) -> None:
        """Wait briefly for every rank's stack, since the error shows them all.

        This host's ranks may have been quicker to stop than the others.
        """
        end = time.monotonic() + _STACKS_TIME
        while len({*reports.stacks, *reports.outcomes, *reports.exits}) < reports.world_size:
            if time.monotonic() > end:
                return
            self._listen()

    def _is_group_broken(self) -> bool:
        """Return whether the group is broken, as agreed by all hosts.

        The hosts have the same outcomes, so either all of them call `gather` or none does.
        """
        own = super()._is_group_broken()
        if self.step.reports.all_succeeded and not self.step.reports.saw_sigint:
            return own
        with suppress(LaunchError):  # a host is gone, as the next call will say
            return any(self._others.gather(own))
        return own

    def _note(self, message: Any) -> None:
        if isinstance(message, Outcome):
            try:
                self._outbox.append(self._for_other_hosts(message))
            except Exception as error:  # so that every host fails in the same way
                text = summarize(cannot_unpickle(message.rank, error))
                message = Raised(
                    message.rank, message.progress, Effects(), Stage.RESULT, text, text, None
                )
                self._outbox.append(message)
            self._pause = _FIRST_PAUSE
        super()._note(message)
        if isinstance(message, Progress):
            self._progress[message.rank] = message
        elif isinstance(message, Running | Raising | Stack | Exited | Lost):
            self._outbox.append(message)

    def _fail(self, cause: Cause) -> None:
        shared = self._for_other_hosts(cause) if isinstance(cause, Outcome) else cause
        self._outbox.append(_Diagnosed(shared))
        self._send()
        super()._fail(cause)

    def _on_ctrl_c(self) -> None:
        self._outbox.append(_CtrlC())
        self._send()
        super()._on_ctrl_c()

    def _for_other_hosts(self, outcome: Any) -> Any:
        """Repack an outcome, whose payloads refer to its own caller's classes and functions."""

        def repacked(payload: Payload | None) -> Payload | None:
            return Payload(serialize(self._packer.unpack(payload))) if payload else None

        changes = outcome.effects.changes  # they are for this host's objects alone
        changes = changes and messages.Changes(messages.WITH_CHANGES, changes.has_shards)
        effects = outcome.effects._replace(changes=changes, edit_digests=None)
        if isinstance(outcome, Returned):
            return outcome._replace(effects=effects, value=repacked(outcome.value))
        if isinstance(outcome, Raised):
            with suppress(Exception):
                return outcome._replace(effects=effects, error=repacked(outcome.error))
            return outcome._replace(effects=effects, error=None)
        return outcome._replace(effects=effects)

    def _listen(self, timeout: float = TICK) -> None:
        """Handle local events, and exchange events with the other hosts.

        The store can't be waited on, so poll it often once an outcome is in, and then back off.
        """
        self._pause = min(self._pause * 1.3, timeout)
        super()._listen(self._pause)
        if self._outbox or (self._progress and time.monotonic() - self._sent_at > _PROGRESS_EVERY):
            self._send()
        self._receive()

    def _send(self) -> None:
        events = [*self._progress.values(), *self._outbox]
        self._others.write(_Batch(self._step_id(), events))
        self._progress = {}
        self._outbox = []
        self._sent_at = time.monotonic()

    def _step_id(self) -> tuple[int, int]:
        return self._restarts, self._steps_begun

    def _receive(self) -> None:
        others = self._others
        others.read()
        now = self._step_id()
        for batch in others.take_messages(lambda batch: batch.step <= now):
            for event in batch.events:
                is_death = isinstance(event, Exited | Lost)  # which lasts beyond its step
                if batch.step == now:
                    self._on_other_hosts_event(event)
                elif is_death and batch.step[0] == self._restarts:
                    self.step.note(event)
        if others.has_messages:  # a host that has left after a later step has done its part in this
            return
        for index in others.gone.keys() - self._lost:
            self._lost.add(index)
            first_rank = sum(others.workers[:index])
            self.step.note(Lost(first_rank, 1, others.gone[index]))

    def _on_other_hosts_event(self, event: Any) -> None:
        is_running = self.ranks.state is State.IN_STEP
        match event:
            case _Diagnosed():
                if is_running:
                    self.step.fail(event.cause)
            case _CtrlC():
                if is_running and not self._signals.interrupt:
                    self._signals.note_interrupt(KeyboardInterrupt(), is_pending=False)
                    self.step.interrupt(wants_stacks=True)
            case _:
                self.step.note(event)


class FanOutWorld(SupervisedWorld):
    """This world starts one host's ranks, in step with the callers on the other hosts."""

    _supervisor_class = _FanOutSupervisor
    _is_fan_out = True

    def __init__(self, layout: FanOutLayout, reusable: bool) -> None:
        super().__init__(layout, reusable)
        self._others: OtherHosts | None = layout.others

    def _start_packing(self, packing: Packing) -> Packed:
        """Start packing a call, and raise unless that succeeds on every host.

        Otherwise the hosts' ranks would be in different calls.
        """
        try:
            packed = next(packing)
        except Exception:
            with suppress(LaunchError):
                self._hosts_that_failed(own_failure=True)
            raise
        failed = self._hosts_that_failed(own_failure=False)
        if failed:
            raise LaunchError(f"can't go on without {failed[0]}, which couldn't send this call")
        return packed

    def _hosts_that_failed(self, own_failure: bool) -> list[str]:
        assert self._others
        try:
            failures = self._others.gather(own_failure)
        except Interrupted:  # the others may have this host's answer, and go ahead
            self.ended = "a call was cut short"
            raise
        hosts = zip(self._others.processes, failures, strict=True)
        return [process.host for process, failed in hosts if failed]

    def close(self) -> None:
        """End this host's ranks, and wait for the other hosts to close too."""
        others = None if self.is_inherited else self._others
        self._others = None
        with self._signals, suppress(Interrupted):
            try:
                super().close()
            finally:
                if others:
                    self._signals.interruptible(others.leave)
