"""The ranks that torchfoo starts: from a call to its value or error, across restarts."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torchfoo._caller.feed import Feed
from torchfoo._caller.layout import Layout
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.states import Arrival, CallStates
from torchfoo._caller.supervisor import State, Supervisor
from torchfoo._checkpoint import background
from torchfoo._cluster import devices, environment
from torchfoo._errors import LaunchError, debug, log, tell
from torchfoo._mirror.packer import CallPacker
from torchfoo._private import cpython
from torchfoo._protocol import messages
from torchfoo._protocol.messages import (
    CallMode,
    Exited,
    Fetch,
    Raised,
    Resume,
    Returned,
    Submit,
    Surroundings,
)
from torchfoo._state.originals import Originals
from torchfoo._watch.diagnosis import Cause, Lost, Reports, after_sigterm
from torchfoo._watch.stuck import Stuck
from torchfoo._world import callbacks
from torchfoo._world.conclusion import conclude, error_of, stacks, why_ended
from torchfoo._world.interface import (
    NOT_GATHERED,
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
from torchfoo._world.invocation import Call


class SupervisedWorld(World):
    """Packs each call, and has a `Supervisor` run it: a new one for each restart.

    - A call is packed before any process starts, so bad input costs nothing.
    - The caller's signals are caught while a method runs, or for the whole of a `with` block.
    - A failure ends the ranks, unless they are `reusable` and have all come back to idle.
    """

    _supervisor_class = Supervisor
    _is_one_of_several = False  # each host has a caller

    def __init__(self, layout: Layout, reusable: bool) -> None:
        if sys.platform == "win32":
            raise LaunchError(
                "on Windows torchfoo runs only a world of one, in this process; use WSL"
            )
        layout.meeting_request()  # refuses a bad MASTER_PORT
        self._layout, self._options, self._reusable = layout, layout.options, reusable
        self._packer = CallPacker(layout.all_here, layout.is_one_rank, reusable, self._options.env)
        self._signals = Signals()
        self._output = OutputRelay(self._options)
        self._supervisor: Supervisor | None = None
        self._restarts = 0
        self._restart_command: Submit | None = None
        self._states = CallStates()
        self._lock = threading.RLock()  # any thread's use of a tensor may fetch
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
        background.finish()  # the ranks may load what the caller is still writing
        mode = mode._replace(keeps_globals=self._reusable, per_host=self._is_one_of_several)

        def pack() -> Submit:
            packed, originals = self._pack_call(call, mode.in_place)
            submit = Submit(packed, mode._replace(in_place=originals is not None))
            if self._options.log_dir and mode.logged:
                self._output.log_to(self._options.log_dir, getattr(call.func, "__name__", "call"))
            if self._options.max_restarts:
                self._restart_command = submit
            if originals:
                self._states.add(mode, originals)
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
        mode = mode._replace(per_host=self._is_one_of_several)

        def pack() -> Resume:
            sent = self._packer.pack(value)
            return Resume(mode, how, sent, self._states.edits_for_ranks(mode, self._packer))

        try:
            return self._step(pack, mode)
        finally:
            if how == "close":
                self._states.drop(mode)

    def new_feed(self, mode: CallMode, most: int, seed: int | None) -> Feed:
        """For the map that has just been submitted."""
        assert self._supervisor
        about = self._supervisor.hostnames, self._packer.unpack, self._output.log_file

        def rebuild(raised: Raised) -> BaseException:
            self._output.keep(raised.rank, raised.traceback + "\n")
            return error_of(raised, *about)

        return Feed(mode, seed, most, self._supervisor.ranks_by_host, self._packer, rebuild)

    def advance(self, feed: Feed) -> None:
        """Keep the ranks at work on a map, until it has a result, wants items or has failed."""
        assert self._supervisor
        command = None
        if self._supervisor.feed is not feed:
            if feed.has_result or feed.is_finished:  # don't restart ranks that a call has paused
                return
            if failure := self._pause_map():
                raise failure.take()
            self._supervisor.feed = feed
            command = Resume(feed.mode, "work", self._packer.pack(feed.seed))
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
        self._states.drop_all()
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
        with self._lock, self._signals:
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
            if isinstance(step, Success) or not mode.streams or self.ended:
                self._states.drop(mode)
            elif isinstance(step, Paused):
                self._states.pause(mode, self._fetch)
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
        with self._states.running(mode):
            reports = supervisor.follow()
        if reports is None or (supervisor.gave_up and supervisor.state is State.IDLE):
            return Paused([], [])
        try:
            self._apply_effects(reports, is_a_call=isinstance(command, Submit))
            first = reports.outcomes.get(supervisor.first_rank)
            arrival = self._states.arrival(mode, first.effects.changes if first else None)
            step = self._conclude(supervisor, reports, mode, arrival)
            if not (isinstance(step, Failure) and self._may_restart(step.error)):
                self._take_state(reports, mode, step, arrival)
            return step
        finally:
            reports.outcomes.clear()  # their files would live as long as the user's traceback
            reports.failures.clear()
            reports.raised.clear()

    def _take_state(self, reports: Reports, mode: CallMode, step: Step, arrival: Arrival) -> None:
        """Make rank 0's changes in the caller's objects, however the step has ended."""
        assert self._supervisor
        error = step.error if isinstance(step, Failure) else None
        own = reports.outcomes.get(self._supervisor.first_rank)
        notes = arrival.apply(is_paused=isinstance(own, Returned) and own.yielded)
        # Rank 0 speaks for all, since the callers of several hosts must act alike.
        changes = reports.outcomes[0].effects.changes if 0 in reports.outcomes else None
        has_shards = changes is not None and changes.has_shards
        if has_shards and isinstance(step, Success):
            notes += self._fetch_last(mode)
        else:
            if has_shards and error:
                notes.append(NOT_GATHERED)
            if any(each.effects.awaits_fetch for each in reports.outcomes.values()):
                self._forget(mode)
        tell(notes, error)

    def _forget(self, mode: CallMode) -> None:
        if self._supervisor and self._supervisor.state is State.IDLE:
            self._supervisor.agents.send(messages.Forget(mode.number))

    def _fetch_last(self, mode: CallMode) -> list[str]:
        """The call has ended well, so a failure here is only a warning."""
        try:
            changes = self._ask_for_state(Fetch(mode.number, gathers=True, is_last=True))
        except RuntimeError as error:
            return [f"a sharded model couldn't be gathered into the caller's: {error}"]
        return self._states.arrival(mode, changes).apply(is_paused=False, is_gathered=True)

    def _fetch(self, mode: CallMode) -> None:
        """The caller is about to use an object of a generator that is paused."""
        with self.turn_to_fetch(), self._lock:
            if not self._states.is_stale(mode):  # another thread has fetched meanwhile
                return
            if self._states.is_running(mode) or self.is_inherited:
                self._states.unmark(mode)  # `on_caller`, or a fork, has the state of the last fetch
                return
            if self._states.is_running(None):
                raise RuntimeError(
                    "this object belongs to a paused generator, whose state can't be fetched "
                    "while its ranks are busy with the call that this is a part of"
                )
            if failure := self._pause_map():
                raise failure.take()
            self._states.unmark(mode)
            with self._signals:
                notes = self._fetch_paused(mode)
        tell(notes, None)

    def _fetch_paused(self, mode: CallMode) -> list[str]:
        changes = self._ask_for_state(Fetch(mode.number, gathers=False, is_last=False))
        notes = self._states.arrival(mode, changes).apply(is_paused=True)
        if not changes.has_shards:
            return notes
        if mode.per_host:
            raise RuntimeError(
                "a sharded model can't be fetched from a paused generator under a launcher with "
                "workers_per_host, since every host would have to ask at once. Gather it in the "
                "function, and yield that"
            )
        changes = self._ask_for_state(Fetch(mode.number, gathers=True, is_last=False))
        return notes + self._states.arrival(mode, changes).apply(is_paused=True, is_gathered=True)

    def _ask_for_state(self, request: Fetch) -> messages.Changes:
        self.check_open()
        assert self._supervisor
        fetched = self._supervisor.fetch(request)
        if self._supervisor.state is not State.IDLE:
            self.ended = "they failed, or were stopped, as they sent their state"
            self._supervisor.close()
        if fetched is None or fetched.changes is None:
            reason = fetched.error if fetched else self.ended
            raise RuntimeError(f"the ranks' state can't be fetched: {reason}")
        return fetched.changes

    def _pack_call(
        self, call: Call, in_place: bool
    ) -> tuple[messages.PackedCall, Originals | None]:
        return self._packer.pack_call(call, in_place)

    def _new_supervisor(self) -> Supervisor:
        about = self._options, self._packer, self._output, self._signals
        return self._supervisor_class(*about, self._states.before_callback)

    def _conclude(
        self, supervisor: Supervisor, reports: Reports, mode: CallMode, arrival: Arrival
    ) -> Step:
        def unpack(parcel: messages.Parcel) -> Any:
            is_with_changes = parcel == messages.WITH_CHANGES
            return arrival.value() if is_with_changes else self._packer.unpack(parcel)

        cause, hostnames = self._cause(supervisor, reports), supervisor.hostnames
        about = unpack, supervisor.setup.timeout, self._output.log_file
        step = conclude(reports, cause, hostnames, *about)
        error = step.error if cause and isinstance(step, Failure) else None
        debug("the step ends with %s", repr(error)[:200] if error else type(step).__name__)
        # A generator that is paused in rank 0 gives its state only as it is closed.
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
        first = reports.outcomes.get(supervisor.first_rank)
        wanted = self._states.is_expected(mode)
        paused = isinstance(first, Returned) and first.yielded  # they come as it is closed
        if wanted and not paused and not (first and first.effects.changes):
            return [] if reports.starting else [NOT_UPDATED]
        on_gpus = supervisor.setup.backend == "none" or devices.uses_nccl(supervisor.setup.backend)
        return [UNSURE] * bool(supervisor.aborted and on_gpus and (self._reusable or wanted))

    def _apply_effects(self, reports: Reports, is_a_call: bool) -> None:
        """What the ranks leave behind in the caller, however the step has ended."""
        outcomes = reports.outcomes.values()
        has_failed_early = any(each.stage == "start" for each in reports.raised.values())
        if is_a_call and reports.all_reported and not has_failed_early:
            self._packer.confirm({name for each in outcomes for name in each.effects.missed})
        tokens = {token for each in reports.outcomes.values() for token in each.effects.callbacks}
        self._held_by_ranks = [callbacks.by_token.get(token) for token in tokens]
        first = reports.outcomes.get(0)
        if first and first.effects.random:
            self._packer.streams.go_on_from(first.effects.random)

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
        written = self._states.restart(self._restart_command.mode)
        return self._restart_command._replace(written=written)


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
