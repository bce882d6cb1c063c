"""The ranks that torchfoo starts: from a call to its value or error, across restarts."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torchfoo._caller.feed import Feed
from torchfoo._caller.layout import Layout
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.supervisor import State, Supervisor
from torchfoo._cluster import devices, environment
from torchfoo._errors import LaunchError, debug, log, tell
from torchfoo._mirror.packer import CallPacker
from torchfoo._private import cpython
from torchfoo._protocol import messages
from torchfoo._protocol.messages import (
    CallMode,
    Exited,
    Raised,
    Resume,
    Returned,
    Submit,
    Surroundings,
)
from torchfoo._watch.diagnosis import Cause, Lost, Reports, after_sigterm
from torchfoo._watch.stuck import Stuck
from torchfoo._world import callbacks
from torchfoo._world.conclusion import conclude, error_of, stacks, why_ended
from torchfoo._world.interface import (
    NOT_UPDATED,
    REMADE,
    UNSURE,
    Failure,
    Paused,
    Step,
    Success,
    World,
    with_processes,
)
from torchfoo._world.invocation import Call, stateful_arguments


class SupervisedWorld(World):
    """Packs each call, and has a `Supervisor` run it: a new one for each restart.

    - A call is packed before any process starts, so bad input costs nothing.
    - The caller's signals are caught while a method runs, or for the whole of a `with` block.
    - A failure ends the ranks, unless they are `reusable` and have all come back to idle.
    """

    def __init__(self, layout: Layout, reusable: bool) -> None:
        if sys.platform == "win32":
            raise LaunchError(
                "on Windows torchfoo runs only a world of one, in this process; use WSL"
            )
        layout.meeting_request()  # refuses a bad MASTER_PORT
        self._layout, self._options, self._reusable = layout, layout.options, reusable
        self._packer = CallPacker(layout.all_here, layout.is_one_rank)
        self._signals = Signals()
        self._output = OutputRelay(self._options.show_ranks)
        self._supervisor: Supervisor | None = None
        self._restarts = 0
        self._restart_command: Submit | None = None
        self._stateful: dict[int, list[Any]] = {}  # by call, the arguments for `in_place`
        self._held_by_ranks: list[object] = []  # `on_caller` wrappers, which must outlive the call
        self._surroundings = SurroundingsTracker(layout)
        with_processes.add(self)

    def __enter__(self) -> World:
        self._signals.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self._signals.__exit__()

    def submit(self, call: Call, mode: CallMode) -> Step:
        def pack() -> Submit:
            submit = Submit(self._pack_call(call), mode)
            if self._options.log_dir and mode.logged:
                self._output.log_to(self._options.log_dir, getattr(call.func, "__name__", "call"))
            if self._options.max_restarts:
                self._restart_command = submit
            if mode.in_place:
                self._stateful[mode.number] = list(stateful_arguments(call))
            return submit

        if failure := self._pause_map():
            return failure
        self._send_surroundings()
        return self._step(pack, mode)

    def resume(self, mode: CallMode, how: str, value: Any) -> Step:
        if failure := self._pause_map(closing=mode if how == "close" else None):
            return failure
        if how != "send":  # no restart after `throw` or `close`
            self._restart_command = None
        step = self._step(lambda: Resume(mode, how, self._packer.pack(value)), mode)
        if how == "close":
            self._stateful.pop(mode.number, None)
        return step

    def new_feed(self, mode: CallMode, most: int) -> Feed:
        """For the map that has just been submitted."""
        assert self._supervisor
        about = self._supervisor.hostnames, self._packer.unpack, self._output.log_file

        def rebuild(raised: Raised) -> BaseException:
            self._output.keep(raised.rank, raised.traceback + "\n")
            return error_of(raised, *about)

        return Feed(mode, most, self._supervisor.ranks_by_host, self._packer, rebuild)

    def advance(self, feed: Feed) -> None:
        """Keep the ranks at work on a map, until it has a result, wants items or has failed."""
        assert self._supervisor
        command = None
        if self._supervisor.feed is not feed:
            if feed.has_result or feed.is_finished:  # don't restart ranks that a call has paused
                return
            if failure := self._pause_map():
                raise failure.error
            self._supervisor.feed = feed
            command = Resume(feed.mode, "work", self._packer.pack(None))
        if isinstance(step := self._step(lambda: command, feed.mode), Failure):
            feed.failure = step.error
        if self._supervisor.state is not State.IN_CALL:  # as when Ctrl-C came before the step began
            self._supervisor.feed = None

    def _pause_map(self, closing: CallMode | None = None) -> Failure | None:
        """Bring the ranks back to idle, if they work on a map. A failure ends that map too."""
        if not (self._supervisor and (feed := self._supervisor.feed)):
            return None
        self._supervisor.pause_map(for_good=closing == feed.mode)
        if isinstance(step := self._step(lambda: None, feed.mode), Failure):
            feed.failure = step.error
            return step
        return None

    def has_ended(self) -> bool:
        supervisor = self._supervisor
        if self.ended or not (supervisor and (death := supervisor.notice_death())):
            return self.ended is not None
        if not supervisor.feed:  # or else that map has yet to give its results, and raise
            error = error_of(death, supervisor.hostnames, self._packer.unpack)
            self.ended = str(error).partition("\n")[0]
        return True

    def drop(self, number: int) -> None:
        if self._supervisor and not self.ended:
            self._supervisor.agents.send(messages.Drop(number))

    def close(self) -> None:
        self.ended, self._restart_command = self.ended or "they were closed", None
        if self.is_inherited or sys.is_finalizing():  # then an exit hook has closed them
            return
        with self._signals, suppress(Interrupted):  # Ctrl-C itself is raised on the way out
            if self._supervisor:
                self._supervisor.close()

    def _send_surroundings(self) -> None:
        if self._supervisor:
            for host, change in enumerate(self._surroundings.changes()):
                self._supervisor.agents.send_to(host, change)

    def _step(self, pack: Callable[[], Submit | Resume | None], mode: CallMode) -> Step:
        """Run one step, with its restarts. Afterwards the ranks are idle, gone, or in a map.

        With no command, this goes on following a map's step.
        """
        with self._signals:
            try:
                step = self._run(self._signals.interruptible(pack), mode)
                while isinstance(step, Failure) and self._may_restart(step.error):
                    step = self._run(self._restart(step.error), mode)
            except Interrupted:
                step = Failure(LaunchError("SIGTERM came before the ranks had started"))
            finally:
                if self._supervisor and not self._supervisor.can_be_left:
                    self.ended = self.ended or "a call was cut short"
                    self._supervisor.close()
            if interrupt := self._signals.take_interrupt():
                step = Failure(interrupt)
            # A generator that has failed is yet to be closed, which brings its state.
            if isinstance(step, Success) or not mode.streams:
                self._stateful.pop(mode.number, None)
            if self._supervisor:
                self._supervisor.cause = None  # it may hold a file
            return step

    def _run(self, command: Submit | Resume | None, mode: CallMode) -> Step:
        if self._supervisor is None:
            self._supervisor = self._new_supervisor()
            self._supervisor.start(self._layout, self._restarts, self._reusable)
        supervisor = self._supervisor
        if command:
            self._output.begin(len(supervisor.hostnames))
            supervisor.begin(command, recall=self._reusable or mode.in_place)
        reports = supervisor.follow()
        if reports is None or (supervisor.gave_up and supervisor.state is State.IDLE):
            return Paused([], [])
        try:
            self._apply_effects(reports, mode)
            return self._conclude(supervisor, reports, mode)
        finally:
            reports.outcomes.clear()  # their files would live as long as the user's traceback
            reports.failures.clear()
            reports.raised.clear()

    def _pack_call(self, call: Call) -> messages.PackedCall:
        return self._packer.pack_call(call)

    def _new_supervisor(self) -> Supervisor:
        return Supervisor(self._options, self._packer, self._output, self._signals)

    def _conclude(self, supervisor: Supervisor, reports: Reports, mode: CallMode) -> Step:
        cause, hostnames = self._cause(supervisor, reports), supervisor.hostnames
        about = self._packer.unpack, supervisor.setup.timeout, self._output.log_file
        step = conclude(reports, cause, hostnames, *about)
        error = step.error if cause and isinstance(step, Failure) else None
        debug("the step ends with %s", repr(error)[:200] if error else type(step).__name__)
        # A generator that is paused in rank 0 gives its `in_place` state only as it is closed.
        wanted = self._reusable or (mode.streams and (mode.in_place or error is None))
        goes_on = wanted and supervisor.state is State.IDLE
        notes = []
        # Even ranks that are about to exit must give up a broken group, or wait in destroying it.
        is_idle = supervisor.state is State.IDLE
        if is_idle and (wanted or error is None) and supervisor.reset_group_if_broken():
            notes += [REMADE] * (self._reusable or (goes_on and reports.saw_sigint and not error))
        if error or reports.saw_sigint:
            notes += self._doubts(supervisor, reports, mode)
        tell(notes, error)
        if error and not goes_on:
            supervisor.close(after_failure=True)
            self.ended = why_ended(reports, error)
        return step

    def _doubts(self, supervisor: Supervisor, reports: Reports, mode: CallMode) -> list[str]:
        """What the user must know of the weights that a call has left, if it was cut short."""
        first, wanted = reports.outcomes.get(0), self._stateful.get(mode.number)
        paused = isinstance(first, Returned) and first.yielded  # they come as it is closed
        if wanted and not paused and not (first and first.effects.states):
            return [] if reports.starting else [NOT_UPDATED]
        on_gpus = supervisor.setup.backend == "none" or devices.uses_nccl(supervisor.setup.backend)
        return [UNSURE] * bool(supervisor.aborted and on_gpus and (self._reusable or wanted))

    def _apply_effects(self, reports: Reports, mode: CallMode) -> None:
        """What the ranks leave behind in the caller, however the call has ended."""
        tokens = {token for each in reports.outcomes.values() for token in each.effects.callbacks}
        self._held_by_ranks = [callbacks.by_token.get(token) for token in tokens]
        if first := reports.outcomes.get(0):
            if first.effects.random:
                self._packer.streams.go_on_from(first.effects.random)
            if first.effects.states:
                states = self._packer.unpack(first.effects.states)
                for target, state in zip(self._stateful.get(mode.number, ()), states, strict=False):
                    target.load_state_dict(state)

    def _cause(self, supervisor: Supervisor, reports: Reports) -> Cause | BaseException | None:
        """Why the step has failed, if it has."""
        interrupt, cause = self._signals.interrupt, supervisor.cause
        if isinstance(interrupt, KeyboardInterrupt):
            if cause is None and reports.all_went_well and reports.saw_sigint:
                self._signals.take_interrupt()  # the function has dealt with it
                return None
            interrupt.args = (f"the ranks were here:\n\n{stacks(reports)}",)
        if interrupt or cause or reports.all_went_well:
            return interrupt or cause
        return after_sigterm(reports)

    def _may_restart(self, error: BaseException) -> bool:
        """Restart after a failure, but not after Ctrl-C, SIGTERM or `sys.exit`."""
        assert self._supervisor
        if self._signals.interrupt or self._signals.terminated or self._supervisor.terminated:
            return False
        if not self._restart_command or self._restarts == self._options.max_restarts:
            return False
        match self._supervisor.cause:
            case Raised(stage="call"):
                return isinstance(error, Exception) and type(error).__name__ != "BdbQuit"
            case Exited() | Lost() | Stuck():
                return True
        return False

    def _restart(self, error: BaseException) -> Submit:
        """End these ranks. Returns the command for the next."""
        assert self._supervisor and self._restart_command
        self._supervisor.close(after_failure=True)
        self._supervisor, self.ended = None, None
        self._restarts += 1
        limit, cause = self._options.max_restarts, error.__cause__ or error
        log.warning("Restarting all ranks (%d of %d), because %s", self._restarts, limit, cause)
        return self._restart_command


class SurroundingsTracker:
    """Ranks take these from the caller as they start. Later calls send what has changed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._summary, self._threads = _summary(), torch.get_num_threads()
        self._variables = [host.variables(layout.options) for host in layout.hosts]

    def changes(self) -> list[Surroundings]:
        """One message for each host, or none if all is as it was when this was last called."""
        summary, threads = _summary(), torch.get_num_threads()
        if (summary, threads) == (self._summary, self._threads):
            return []
        new_threads = None if threads == self._threads else threads
        self._summary, self._threads = summary, threads
        messages = []
        for index, host in enumerate(self._layout.hosts):
            env = host.variables(self._layout.options)
            changed = environment.differences(self._variables[index], env)
            shared = {n: v for n, v in changed.items() if n not in environment.PER_RANK}
            messages.append(Surroundings(shared, host.search_path(), new_threads))
            self._variables[index] = env
        return messages


def _summary() -> object:
    """Quick to read and compare. The directory counts, since `sys.path` may be relative to it."""
    return cpython.raw_environment(), list(sys.path), os.getcwd()
