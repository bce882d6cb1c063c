"""This module runs a call on ranks that torchfoo starts, restarting them if need be."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._caller import control
from torchfoo._caller.conclusion import conclude, error_of, stacks, why_ended
from torchfoo._caller.environment_updates import EnvironmentTracker
from torchfoo._caller.feed import Feed
from torchfoo._caller.interface import (
    GROUP_RECREATED,
    NOT_GATHERED,
    NOT_UPDATED,
    WEIGHTS_MAY_BE_AHEAD,
    Failure,
    Paused,
    StepResult,
    Success,
    World,
    worlds_with_processes,
)
from torchfoo._caller.layout import Layout
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.signals import Interrupted, Signals, deferring_other_signals
from torchfoo._caller.states import PendingChanges, StepChanges
from torchfoo._caller.supervisor import Supervisor
from torchfoo._errors import LaunchError, attach_or_warn, debug, log
from torchfoo._payload.call import Call
from torchfoo._payload.mirror.packer import CallPacker, Packed, Packing
from torchfoo._protocol import messages
from torchfoo._protocol.messages import (
    Action,
    CallMode,
    Exited,
    Fetch,
    Raised,
    Resume,
    Returned,
    Stage,
    Submit,
)
from torchfoo._rank import callbacks
from torchfoo._system import devices
from torchfoo._train.checkpoints import background
from torchfoo._watch.diagnosis import Cause, Lost, Reports, after_sigterm
from torchfoo._watch.stuck import Stuck

Command = Submit | Resume


class SupervisedWorld(World):
    """This world packs each call and has a `Supervisor` run it, a new one for each restart.

    - A call is packed before any process starts, so bad input costs nothing.
    - The caller's signals are caught while a method runs, or for the whole of a `with` block.
    - A failure ends the ranks, unless they are `reusable` and have all come back to idle.
    """

    # `_launcher/fan_out.py` overrides these two, and `_start_packing`.
    _supervisor_class = Supervisor
    _is_fan_out = False  # each host has a caller

    def __init__(self, layout: Layout, reusable: bool) -> None:
        if sys.platform == "win32":
            raise LaunchError(
                "on Windows torchfoo runs only a world of one, in this process; use WSL"
            )
        layout.rendezvous_request()  # refuses a bad MASTER_PORT
        self._layout = layout
        self._options = layout.options
        self._reusable = reusable
        self._packer = CallPacker(layout.all_here, layout.is_one_rank, reusable)
        self._packing: Packing | None = None  # while a call waits for the ranks' imports
        self._signals = Signals()
        self._output = OutputRelay(self._options)
        self._supervisor: Supervisor | None = None  # until the first call, which starts the ranks
        self._restarts = 0
        self._restart_command: Submit | None = None  # while the call may still be restarted
        self._states = PendingChanges()
        self._lock = threading.RLock()  # any thread's use of a tensor may fetch
        self._held_by_ranks: list[object] = []  # `on_caller` wrappers, which must outlive the call
        self._environment = EnvironmentTracker(layout)
        worlds_with_processes.add(self)

    def __enter__(self) -> World:
        self._signals.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self._signals.__exit__()

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Pause any running map, then pack a call and run it on every rank."""
        background.finish()  # the ranks may load what the caller is still writing
        mode = mode._replace(keeps_globals=self._reusable, per_host=self._is_fan_out)
        failure = self._pause_map()
        if failure:
            return failure
        self._send_environment()
        return self._run_step(lambda: self._prepare_call(call, mode), mode)

    def _prepare_call(self, call: Call, mode: CallMode) -> Submit:
        self._packing = self._packer.pack_call(call, mode.in_place, self._ask_control)
        submit = self._submit_of(self._start_packing(self._packing), mode)
        if self._options.log_dir and mode.logged:
            self._output.log_to(self._options.log_dir, getattr(call.func, "__name__", "call"))
        return submit

    def _start_packing(self, packing: Packing) -> Packed:
        return next(packing)

    def _next_submit(self, mode: CallMode, comparisons: list[bytes]) -> Submit:
        assert self._packing
        return self._submit_of(self._packing.send(comparisons), mode)

    def _submit_of(self, packed: Packed, mode: CallMode) -> Submit:
        if packed.call.import_request:
            return Submit(packed.call, mode)
        self._packing = None
        if self._restart_command:
            return self._restart_command
        # If nothing can change, the ranks needn't take a snapshot.
        command = Submit(packed.call, mode._replace(in_place=packed.originals is not None))
        if self._options.max_restarts:
            self._restart_command = command
        if packed.originals:
            self._states.add(mode, packed.originals)
        return command

    def _ask_control(self, requests: list[messages.PackedCall]) -> bytes:
        assert self._supervisor
        return control.ask(self._supervisor.ranks.agents.connections, requests)

    def _send_environment(self) -> None:
        if self._supervisor:
            for host, change in enumerate(self._environment.changes()):
                self._supervisor.ranks.agents.send_to(host, change)

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Pause any running map, then resume a paused call with the caller's edits."""
        is_closing = action is Action.CLOSE
        failure = self._pause_map(closing=mode if is_closing else None)
        if failure:
            return failure
        if action is not Action.SEND:  # no restart follows `throw` or `close`
            self._restart_command = None
        mode = mode._replace(per_host=self._is_fan_out)

        def pack() -> Resume:
            sent = self._packer.pack(value)
            return Resume(mode, action, sent, self._states.edits_for_ranks(mode, self._packer))

        try:
            return self._run_step(pack, mode)
        finally:
            if is_closing:
                self._states.drop(mode)

    def has_ended(self) -> bool:
        """Return whether the ranks have ended or one has died, without waiting."""
        if self.ended:
            return True
        death = self._supervisor.notice_death() if self._supervisor else None
        if not (self._supervisor and death):
            return False
        if not self._supervisor.map:  # or else that map has yet to give its results, and raise
            error = error_of(death, self._supervisor.ranks.hostnames, self._packer.unpack)
            self.ended = str(error).partition("\n")[0]
        return True

    def drop(self, number: int) -> None:
        """Tell the ranks to free the objects that a call has kept."""
        if self._supervisor and not self.ended:
            self._supervisor.ranks.agents.send(messages.Drop(number))

    def close(self) -> None:
        """End the ranks, and stop tracking their changes."""
        self.ended = self.ended or "they were closed"
        self._restart_command = None
        self._states.drop_all()
        if self.is_inherited or sys.is_finalizing():  # then an exit hook has closed them
            return
        with self._signals, suppress(Interrupted):  # Ctrl-C itself is raised on the way out
            if self._supervisor:
                self._supervisor.close()

    # One step, with its restarts

    def _run_step(
        self, make_command: Callable[[], Command | None], mode: CallMode, feed: Feed | None = None
    ) -> StepResult:
        """Run one step with its restarts, leaving the ranks idle, gone, or working on a map.

        `make_command` runs under the lock, and a signal can interrupt it. If it gives no command,
        this goes on following a map's step.
        """
        with self._lock, self._signals:
            try:
                command = self._signals.interruptible(make_command)  # packing may take long
                result = self._attempt(command, mode, feed)
                while isinstance(result, Failure) and self._may_restart(result.error):
                    result = self._attempt(self._restart(result.error), mode, feed)
            except Interrupted:
                # After Ctrl-C, the interrupt below takes this error's place.
                result = Failure(LaunchError("SIGTERM came before the ranks had started"))
            finally:
                command = self._packing = None  # they would live as long as the user's traceback
                if self._supervisor and not self._supervisor.can_go_unsupervised:
                    self.ended = self.ended or "a call was cut short"
                    self._supervisor.close()
            interrupt = self._signals.take_interrupt()
            if interrupt:
                result = Failure(interrupt)
            # A generator that has failed isn't over yet: closing it brings its state.
            is_over = isinstance(result, Success) or not mode.streams or self.ended
            if is_over:
                self._states.drop(mode)
            elif isinstance(result, Paused):
                self._states.pause(mode, result.values[0] if result.values else None, self._fetch)
            if self._supervisor:
                self._supervisor.forget_cause()
            return result

    def _attempt(self, command: Command | None, mode: CallMode, feed: Feed | None) -> StepResult:
        """Run the step on the current ranks, starting them if there are none."""
        supervisor = self._supervisor or self._start_ranks()
        if command:
            self._output.begin(len(supervisor.ranks.hostnames))
            # Only a rank that has come back to idle can send its changes. This holds even if
            # it has none, so that the function's `finally` blocks run in either case.
            may_interrupt = self._reusable or mode.in_place
            supervisor.begin(
                command, may_interrupt, feed, functools.partial(self._next_submit, mode)
            )
        with self._states.running(mode):
            reports = supervisor.follow()
        if reports is None:  # the ranks are still working on a map
            return Paused([], [])
        if supervisor.step.is_abandoned and supervisor.is_idle:
            return Paused([], [])
        with deferring_other_signals():
            try:
                self._apply_effects(reports, is_new_call=isinstance(command, Submit))
                return self._result_of(supervisor, mode)
            finally:
                reports.drop_payloads()

    def _result_of(self, supervisor: Supervisor, mode: CallMode) -> StepResult:
        first = supervisor.step.reports.outcomes.get(supervisor.ranks.first.rank)
        # Rank 0's value is in the payload of its changes, so that `return model` gives the
        # caller's own model. That payload is read now, and applied only if no restart follows.
        step_changes = self._states.step_changes(mode, first.effects.changes if first else None)
        result = self._conclude(supervisor, mode, step_changes)
        will_restart = isinstance(result, Failure) and self._may_restart(result.error)
        if not will_restart:
            self._apply_changes(supervisor, mode, result, step_changes)
        return result

    def _start_ranks(self) -> Supervisor:
        self._supervisor = self._supervisor_class(
            self._options,
            self._packer,
            self._output,
            self._signals,
            self._states.before_callback,
            self._reusable,
        )
        self._supervisor.start(self._layout, self._restarts)
        return self._supervisor

    def _apply_effects(self, reports: Reports, is_new_call: bool) -> None:
        """Apply the ranks' side effects to the caller, however the step has ended."""
        effects = [outcome.effects for outcome in reports.outcomes.values()]
        has_failed_early = any(each.stage is Stage.START for each in reports.raised.values())
        if is_new_call and reports.all_reported and not has_failed_early:
            # The ranks now have the values of the caller's modules.
            self._packer.confirm({name for each in effects for name in each.missed})
        tokens = {token for each in effects for token in each.callbacks}
        self._held_by_ranks = [callbacks.by_token.get(token) for token in tokens]
        rank_zero = reports.outcomes.get(0)
        if rank_zero and rank_zero.effects.random:
            # The caller goes on from rank 0's random state, as after a plain call.
            self._packer.random_state_sync.continue_from(rank_zero.effects.random)

    def _conclude(
        self, supervisor: Supervisor, mode: CallMode, step_changes: StepChanges
    ) -> StepResult:
        """Return the step's value or error, and ready the ranks for another step or end them."""

        def unpack(payload: messages.Payload) -> Any:
            if payload == messages.WITH_CHANGES:
                return step_changes.value()
            return self._packer.unpack(payload)

        ranks = supervisor.ranks
        reports = supervisor.step.reports
        cause = self._cause(supervisor)
        timeout = ranks.first.timeout
        result = conclude(reports, cause, ranks.hostnames, unpack, timeout, self._output.log_file)
        error = result.error if cause and isinstance(result, Failure) else None
        debug("the step ends with %s", repr(error)[:200] if error else type(result).__name__)

        self._prepare_or_end_ranks(supervisor, mode, error)
        return result

    def _prepare_or_end_ranks(
        self, supervisor: Supervisor, mode: CallMode, error: BaseException | None
    ) -> None:
        """Ready the ranks for another step, or after an error end them if none will come.

        The ranks of a plain call that went well end later, in `close`.
        """
        reports = supervisor.step.reports
        # A generator that is paused in rank 0 gives its state only as it is closed.
        more_steps_may_come = self._reusable or (mode.streams and (mode.in_place or error is None))
        keeps_ranks = more_steps_may_come and supervisor.is_idle
        notes = []
        # Even ranks that are about to exit must give up a broken group, or wait in destroying it.
        may_use_group = supervisor.is_idle and (more_steps_may_come or error is None)
        if may_use_group and supervisor.reset_group_if_broken():
            has_caught_ctrl_c = reports.saw_sigint and error is None
            if self._reusable or (keeps_ranks and has_caught_ctrl_c):
                notes.append(GROUP_RECREATED)
        if error or reports.saw_sigint:
            notes += self._notes_on_weights(supervisor, mode)
        attach_or_warn(notes, error)
        if error and not keeps_ranks:
            supervisor.close(after_failure=True)
            self.ended = why_ended(reports, error)

    def _cause(self, supervisor: Supervisor) -> Cause | BaseException | None:
        """Return why the step has failed, or `None` if it hasn't."""
        reports = supervisor.step.reports
        cause = supervisor.step.cause
        interrupt = self._signals.interrupt
        if isinstance(interrupt, KeyboardInterrupt):
            if cause is None and reports.all_succeeded and reports.saw_sigint:
                self._signals.take_interrupt()  # the function has dealt with it
                return None
            interrupt.args = (f"the ranks were here:\n\n{stacks(reports)}",)
        if interrupt or cause:
            return interrupt or cause
        return None if reports.all_succeeded else after_sigterm(reports)

    def _notes_on_weights(self, supervisor: Supervisor, mode: CallMode) -> list[str]:
        """Return notes for the user on the weights left by a call that was cut short."""
        reports = supervisor.step.reports
        first = reports.outcomes.get(supervisor.ranks.first.rank)
        expects_state = self._states.is_expected(mode)
        is_paused = isinstance(first, Returned) and first.yielded  # its state comes as it is closed
        has_state = first is not None and first.effects.changes is not None
        if expects_state and not (is_paused or has_state):
            return [] if reports.starting else [NOT_UPDATED]
        backend = supervisor.ranks.first.backend
        may_use_nccl = backend == "none" or devices.uses_nccl(backend)
        weights_live_on = self._reusable or expects_state
        if supervisor.step.has_aborted and may_use_nccl and weights_live_on:
            return [WEIGHTS_MAY_BE_AHEAD]
        return []

    def _may_restart(self, error: BaseException) -> bool:
        """Return whether to restart: after a failure, but not Ctrl-C, SIGTERM or `sys.exit`."""
        if not self._restart_command or self._restarts == self._options.max_restarts:
            return False
        assert self._supervisor
        if self._signals.interrupt or self._signals.terminated or self._supervisor.was_terminated:
            return False
        match self._supervisor.step.cause:
            case Raised(stage=Stage.CALL):
                has_quit_debugger = type(error).__name__ == "BdbQuit"
                return isinstance(error, Exception) and not has_quit_debugger
            case Exited() | Lost() | Stuck():
                return True
        return False

    def _restart(self, error: BaseException) -> Submit:
        """End the current ranks, and return the command for the next ones."""
        assert self._supervisor and self._restart_command
        self._supervisor.close(after_failure=True)
        self._supervisor = None
        self.ended = None
        self._restarts += 1
        log.warning(
            "Restarting all ranks (%d of %d), because %s",
            self._restarts,
            self._options.max_restarts,
            error.__cause__ or error,
        )
        command = self._restart_command
        self._restart_command = command._replace(written=self._states.restart(command.mode))
        self._packing = self._packer.pack_again(command.call, self._ask_control)
        return self._submit_of(next(self._packing), command.mode)

    # Maps

    def new_feed(self, mode: CallMode, most: int, seed: int | None) -> Feed:
        """Create the feed for the map whose call has just begun."""
        assert self._supervisor
        ranks = self._supervisor.ranks
        output = self._output
        packer = self._packer

        def rebuild(raised: Raised) -> BaseException:
            output.keep(raised.rank, raised.traceback + "\n")
            return error_of(raised, ranks.hostnames, packer.unpack, output.log_file)

        return Feed(mode, seed, most, ranks.ranks_by_host, packer, rebuild)

    def advance(self, feed: Feed) -> None:
        """Keep the ranks at work on a map, until it has a result, wants items or has failed."""
        assert self._supervisor
        command = None
        running_map = self._supervisor.map
        if running_map is None or running_map.feed is not feed:
            if feed.has_result or feed.is_finished:  # don't restart ranks that a call has paused
                return
            failure = self._pause_map()
            if failure:
                raise failure.take()
            command = Resume(feed.mode, Action.WORK, self._packer.pack(feed.seed))
        result = self._run_step(lambda: command, feed.mode, feed)
        if isinstance(result, Failure):
            feed.failure = result.take()

    def _pause_map(self, closing: CallMode | None = None) -> Failure | None:
        """Bring the ranks back to idle, if they work on a map. A failure ends that map too."""
        running_map = self._supervisor.map if self._supervisor else None
        if running_map is None:
            return None
        running_map.pause(is_closing=closing == running_map.feed.mode)
        result = self._run_step(lambda: None, running_map.feed.mode)
        if not isinstance(result, Failure):
            return None
        running_map.feed.failure = result.error
        return result

    # The state that comes back

    def _apply_changes(
        self, supervisor: Supervisor, mode: CallMode, result: StepResult, step_changes: StepChanges
    ) -> None:
        """Apply rank 0's changes to the caller's objects, however the step has ended."""
        outcomes = supervisor.step.reports.outcomes
        error = result.error if isinstance(result, Failure) else None
        first = outcomes.get(supervisor.ranks.first.rank)
        if first and first.effects.settings and mode.in_place:
            self._packer.settings.take_from_rank(first.effects.settings)
        # After an error the ranks have stopped at different points, so none counts as reported.
        digests = [
            outcomes[setup.rank].effects.edit_digests
            if setup.rank in outcomes and (error is None or outcomes[setup.rank] is first)
            else None
            for setup in supervisor.ranks.setups
        ]
        is_paused = isinstance(first, Returned) and first.yielded
        notes = step_changes.apply(is_paused, digests=digests)
        # Rank 0's outcome decides, since the callers of several hosts must act in the same way.
        changes = outcomes[0].effects.changes if 0 in outcomes else None
        has_shards = changes is not None and changes.has_shards
        if has_shards and isinstance(result, Success):
            notes += self._fetch_last(mode)
        else:
            if has_shards and error:
                notes.append(NOT_GATHERED)
            awaits_fetch = any(each.effects.awaits_fetch for each in outcomes.values())
            if awaits_fetch and supervisor.is_idle:
                supervisor.ranks.agents.send(messages.Forget(mode.number))
        attach_or_warn(notes, error)

    def _fetch_last(self, mode: CallMode) -> list[str]:
        """Gather sharded state after a successful call, and return notes for the user.

        The call has succeeded, so a failure here is only a warning.
        """
        try:
            changes = self._ask_for_state(Fetch(mode.number, gathers=True, is_last=True))
        except RuntimeError as error:
            return [f"a sharded model couldn't be gathered into the caller's: {error}"]
        return self._states.step_changes(mode, changes).apply(is_paused=False, is_gathered=True)

    def _fetch(self, mode: CallMode) -> None:
        """Fetch a paused generator's state, as the caller is about to use one of its objects."""
        with self._fetch_guard(), self._lock:
            if not self._states.is_stale(mode):  # another thread has fetched meanwhile
                return
            if self._states.is_running(mode) or self.is_inherited:
                self._states.unmark(mode)  # `on_caller`, or a fork, has the state of the last fetch
                return
            if self._states.is_running(None):
                raise RuntimeError(
                    "this object belongs to a paused generator, whose state can't be fetched "
                    "from inside another call on the same ranks"
                )
            failure = self._pause_map()
            if failure:
                raise failure.take()
            self._states.unmark(mode)
            with self._signals, deferring_other_signals():
                notes = self._fetch_paused(mode)
        attach_or_warn(notes, None)

    def _fetch_paused(self, mode: CallMode) -> list[str]:
        changes = self._ask_for_state(Fetch(mode.number, gathers=False, is_last=False))
        notes = self._states.step_changes(mode, changes).apply(is_paused=True)
        if not changes.has_shards:
            return notes
        if mode.per_host:
            raise RuntimeError(
                "a sharded model can't be fetched from a paused generator under a launcher with "
                "workers_per_host, since every host would have to ask at once. Gather it in the "
                "function, and yield that"
            )
        changes = self._ask_for_state(Fetch(mode.number, gathers=True, is_last=False))
        return notes + self._states.step_changes(mode, changes).apply(
            is_paused=True, is_gathered=True
        )

    def _ask_for_state(self, request: Fetch) -> messages.Changes:
        self.check_open()
        assert self._supervisor
        fetched = self._supervisor.fetch(request)
        if not self._supervisor.is_idle:
            self.ended = "they failed, or were stopped, as they sent their state"
            self._supervisor.close()
        if fetched is None or fetched.changes is None:
            reason = fetched.error if fetched else self.ended
            raise RuntimeError(f"the ranks' state can't be fetched: {reason}")
        return fetched.changes
