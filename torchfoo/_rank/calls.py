"""This module runs and watches a call in a rank that torchfoo started, and reports the outcome."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torchfoo._errors import attach_or_warn, debug
from torchfoo._payload.mirror import random_state
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import (
    ABORT_BYTE,
    DESCRIBE_BYTE,
    Action,
    Answer,
    Attach,
    CallMode,
    Changes,
    Compared,
    Effects,
    Fetch,
    Fetched,
    Items,
    Outcome,
    Payload,
    Quit,
    Raised,
    Raising,
    Resume,
    Returned,
    ReturnItems,
    Running,
    Stage,
    Submit,
)
from torchfoo._protocol.progress import Progress, StepEnd
from torchfoo._rank import callbacks, patches, process, sources
from torchfoo._rank.errors import describe_error
from torchfoo._rank.invocation import Invocation, take_paused
from torchfoo._rank.process import Rank
from torchfoo._rank.states import HeldCalls
from torchfoo._system import devices, network, process_group
from torchfoo._system.files import File
from torchfoo._system.private import cpython
from torchfoo._system.process_group import OUR_THREADS, START_TIME
from torchfoo._train import world_of_one
from torchfoo._train.current_rank import current_device
from torchfoo._watch import waits
from torchfoo._watch.activity import users_threads

_LONGEST_CHUNK = 0.05  # seconds, after which a map's items go back, for any free rank to take


class WatchThread:
    """This thread sends `Progress` whenever it changes, from `begin` until the rank has finished.

    A rank has finished when its function has ended, and so have the threads that it started.
    From then until the next `begin`, this thread uses no CPU. It handles `Abort` and
    `Describe`, since the main thread may be blocked.
    """

    def __init__(self, rank: Rank, commands: File) -> None:
        self._setup = rank.setup
        self._connection = rank.connection
        self._commands = commands
        self._in_function = False
        self._begun = threading.Event()
        self._wakeups, self._waker = map(File, os.pipe())
        self._needs_waking = False
        threading.Thread(target=self._report, name=OUR_THREADS, daemon=True).start()

    def begin(self) -> None:
        """Start reporting progress for a new step."""
        self._in_function = True
        if not self._begun.is_set():
            self._begun.set()
        if self._needs_waking:
            os.write(self._waker.fd, b"!")

    def end(self) -> Progress:
        """Record that the function has ended its step, and return the rank's current counts."""
        self._in_function = False
        return waits.snapshot(self._setup.rank, self._is_finished())

    def _is_finished(self) -> bool:
        return not self._in_function and not users_threads()

    def _report(self) -> None:
        while self._begun.wait():
            watch = waits.Watch(self._setup.rank, self._setup.grace_period)
            sent = None
            while not (sent and sent.finished):
                self._handle_commands(watch, waits.TICK)
                self._begun.clear()
                progress = watch.sample(self._is_finished)
                if progress != sent:
                    self._connection.send(progress)
                    sent = progress
            if devices.has_started():
                self._describe_while_idle(watch)

    def _describe_while_idle(self, watch: waits.Watch) -> None:
        """Keep answering `Describe` until the next step begins.

        Under nccl, a peer may still be stuck in this rank's last collectives.
        """
        self._needs_waking = True
        while not self._begun.is_set():
            ready = wait([self._commands.fd, self._wakeups.fd], [], None)
            if self._wakeups.fd in ready:
                os.read(self._wakeups.fd, 4096)
            if self._handle_commands(watch, wait_limit=0):
                self._connection.send(watch.sample(self._is_finished))
        self._needs_waking = False

    def _handle_commands(self, watch: waits.Watch, wait_limit: float) -> bool:
        """Carry out the agent's commands, and return whether any came in `wait_limit` seconds."""
        if not wait([self._commands.fd], [], wait_limit):
            return False
        commands = os.read(self._commands.fd, 4096)
        if DESCRIBE_BYTE in commands:
            watch.describe_collectives()
        if ABORT_BYTE in commands:
            try:
                process_group.abort_operations()
            except Exception:
                debug("rank %d can't abort", self._setup.rank, exc_info=True)
        return True


class CallRunner:
    """The runner turns each `Submit` or `Resume` into exactly one `Outcome`, whatever is raised.

    SIGINT reaches the user's code alone, and is ignored outside it. One that comes too early isn't
    lost: the agent sends `Interrupt` ahead of it, and `_interruptibly` looks for that.
    """

    def __init__(self, rank: Rank, attach: Attach, watch: WatchThread) -> None:
        self._rank = rank
        self._watch = watch
        self._setup, self._connection, self._unpacker = rank
        self._listener = None
        if attach.listener:
            self._listener = socket.socket(fileno=os.dup(attach.listener.fd))
        self._on_sigint: Any = self._raise_interrupt
        self._pid = os.getpid()
        self._group_was_reset = False
        self._is_first = True
        self._saw_sigint = False
        self._seeded: list[str] = []  # the parts of the random state that the caller sent
        self._random_number = 0
        self._reported: random_state.State | None = None  # the state last sent to the caller
        self._missed: tuple[tuple[str, str], ...] = ()  # the globals that this rank couldn't set
        self.states = HeldCalls(rank)

    def run(self, command: Submit | Resume) -> Outcome:
        """Run one step of a call, and return its outcome."""
        rank = self._setup.rank
        stage = Stage.START
        self._saw_sigint = False
        self._missed = ()
        try:
            self._watch.begin()
            if isinstance(command, Submit):
                running = self._unpack_call(command)
                command = command._replace(mode=running.mode)
                action = Action.SEND
                sent = None
            else:
                if self._group_was_reset:
                    self._join_group()
                stage = Stage.CALL
                running = take_paused(command.mode)
                action = command.action
                running.change_mode(command.mode)
                self.states.resume(command)
                sent = self._unpacker.unpack(command.value, current_device())
            stage = Stage.CALL
            if action is Action.WORK:
                action = Action.SEND
                self._work(running, seed=sent)
            with self.states.watching(command.mode):
                yielded, value = self._interruptibly(running.step, action, sent)
            ending = StepEnd.YIELDED if yielded else StepEnd.RETURNED
            waits.await_gpu(ending, command.mode.awaits_all_streams and not yielded)
            stage = Stage.RESULT
            payload, changes = self.states.pack(command.mode, value, yielded)
            effects = self._effects(command.mode, changes, finished=not yielded)
            return Returned(rank, self._watch.end(), effects, payload, yielded)
        except BaseException as error:
            return self._failed(error, stage, command.mode)
        finally:
            process.flush()

    def fetch(self, request: Fetch) -> Fetched | None:
        """Answer a `Fetch`, or return `None` if this rank has nothing to send."""
        # The shards of a group that has been aborted can't be gathered.
        return self.states.fetch(request, can_gather=not self._group_was_reset)

    def reset_group(self) -> None:
        """Abort the process group, so that the next step joins a new one."""
        process_group.leave_group(self._setup.grace_period, abort=True)
        self._group_was_reset = True

    def _unpack_call(self, submit: Submit) -> Invocation:
        if sources.finder:
            sources.finder.invalidate_caches()
        # Any other backend may be registered by one of the user's imports.
        is_built_in = self._setup.backend in ("gloo", "nccl")
        self._unpacker.prepare(submit.call, imports_first=not is_built_in)
        joined = self._join_group()
        try:
            device = devices.CPU if self._setup.runs_script else current_device()
            while submit.call.import_request:
                comparison = self._unpacker.compare(submit.call, device)
                self._connection.send(Compared(self._setup.rank, comparison))
                if not isinstance(self._connection.peek(None), Submit):
                    raise KeyboardInterrupt  # the call is being stopped
                submit = self._connection.next_command()
                self._unpacker.prepare(submit.call, imports_first=False)
            self._seeded = list(submit.call.random)
            if submit.call.random_number != self._random_number:
                self._random_number, self._reported = submit.call.random_number, None
            call, self._missed = self.states.open(submit, device)
        finally:
            # The others are waiting for the caller if this rank has failed in an import.
            if joined and not submit.call.import_request:
                process_group.await_all(joined)  # so slow imports don't count against `timeout`
        debug("rank %d has unpacked the call, on %s", self._setup.rank, device)
        patches.apply(patches.BEFORE_EACH_CALL, self._rank)
        if submit.mode.streams:
            patches.track_collectives()
        return Invocation(call, submit.mode)

    def _join_group(self) -> process_group.GroupInfo | None:
        setup = self._setup
        self._group_was_reset = False
        if process_group.is_distributed() or not setup.joins:
            return None
        address = setup.env["MASTER_ADDR"]
        port = int(setup.env["MASTER_PORT"])
        endpoint = network.RendezvousPoint(address, port, self._listener, setup.is_store_served)
        position = setup.rank, setup.world_size, setup.local_rank
        device = None if setup.gpu is None else devices.gpu(setup.gpu)
        with process.without_torch_output():
            if setup.runs_script:
                process_group.prepare_for_script(*position, endpoint)
                return None
            return process_group.join(
                *position,
                endpoint,
                setup.backend,
                setup.torch_timeout,
                local_size=setup.local_size,
                start_time=START_TIME,
                device=device,
            )

    def _work(self, running: Invocation, seed: int | None) -> None:
        """Answer the items of a map, until another command comes."""
        rank = self._setup.rank
        device = current_device()
        connection = self._connection

        def attempt(index: int, item: Payload) -> Payload | Raised:
            try:
                value = self._unpacker.unpack(item, device)
                value = self._interruptibly(running.apply, value, index, seed)
                return self._unpacker.pack(value, copies_small_views=True)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                return self._describe(error, Stage.CALL)

        with world_of_one.entered():
            while isinstance(connection.peek(None), Items):
                end = time.monotonic() + _LONGEST_CHUNK
                was_large = False
                for count, (index, item) in enumerate(connection.next_command().items):
                    # The agent decides whether there is room for more large results.
                    if count and (was_large or time.monotonic() > end):
                        connection.send(ReturnItems())
                        break
                    value = attempt(index, item)
                    was_large = isinstance(value, Payload) and isinstance(value.content, File)
                    connection.send(Answer(rank, index, value))
                    del value

    def _interruptibly(self, func: Callable[..., Any], *args: Any) -> Any:
        try:
            cpython.set_signal_handler(signal.SIGINT, self._on_sigint)
            if self._is_first:
                self._is_first = False
                rank = self._setup.rank
                self._connection.send(Running(rank, waits.snapshot(rank, finished=False)))
            if self._connection.is_interrupted():
                raise KeyboardInterrupt
            return func(*args)
        finally:
            if os.getpid() != self._pid:
                _end_fork(sys.exc_info()[1])
            # The function may have set its own handler, which its next step gets back.
            handler = cpython.set_signal_handler(signal.SIGINT, cpython.IGNORE)
            self._on_sigint = handler or cpython.DEFAULT

    def _raise_interrupt(self, *_: object) -> None:
        self._saw_sigint = True
        raise KeyboardInterrupt

    def _effects(self, mode: CallMode, changes: Changes | None, finished: bool) -> Effects:
        random = None
        if self._setup.rank == 0 and finished and self._seeded:
            random = random_state.capture(self._seeded)
            # Send only a changed state. A map's doesn't count as sent, as the caller may drop it.
            reported, self._reported = self._reported, None if mode.maps else random
            if random == reported:
                random = None
        has_own_handler = self._on_sigint != self._raise_interrupt  # so one may have come unseen
        return Effects(
            random=random,
            changes=changes,
            callbacks=tuple(callbacks.by_token) if callbacks.by_token else (),
            saw_sigint=self._saw_sigint or has_own_handler,
            awaits_fetch=finished and self.states.holds(mode),
            missed=self._missed,
            edit_digests=self.states.take_digests(),
            settings=self._unpacker.take_changed_settings()
            if self._setup.local_rank == 0
            else None,
        )

    def _failed(self, error: BaseException, stage: Stage, mode: CallMode) -> Outcome:
        rank = self._setup.rank
        effects = Effects()
        quits = isinstance(error, SystemExit) and stage is Stage.CALL
        try:
            if not quits and devices.has_started():
                # Packing may wait for a GPU that is stuck, so the error is named first.
                self._connection.send(Raising(describe_error(rank, error, stage, quickly=True)))
            elif isinstance(error, SystemExit) and not error.code:
                # An exit counts as a return.
                waits.await_gpu(StepEnd.RETURNED, mode.awaits_all_streams)
            changes = self.states.pack_after_error(mode)
            effects = self._effects(mode, changes, finished=stage is not Stage.START)
        except Exception:  # as after an error that has left the GPU unusable
            debug("rank %d can't pack its changes", rank, exc_info=True)
        self.states.forget_unless_paused(mode)
        if quits and isinstance(error, SystemExit):
            if isinstance(error.code, int | None):
                code: int | str | None = error.code
            else:
                code = str(error.code)
            return Quit(rank, self._watch.end(), effects, code)
        return self._describe(error, stage)._replace(progress=self._watch.end(), effects=effects)

    def _describe(self, error: BaseException, stage: Stage) -> Raised:
        raised = describe_error(self._setup.rank, error, stage)
        if sources.finder and isinstance(error, ModuleNotFoundError | FileNotFoundError):
            attach_or_warn([sources.NOT_SENT], error)
            raised = raised._replace(traceback=f"{raised.traceback}\n{sources.NOT_SENT}")
        with suppress(Exception):  # the caller then shows only the text
            if not self._setup.runs_script:  # the command only prints it
                raised = raised._replace(error=self._unpacker.pack(error))
        return raised


def _end_fork(error: BaseException | None) -> NoReturn:
    """Exit a child of the user's `os.fork()` that has left their code.

    It must not go on running as the rank.
    """
    status = 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif isinstance(error, SystemExit):  # with a message
        print(error.code, file=sys.stderr)
        status = 1
    elif error is not None:
        traceback.print_exception(error)
        status = 1
    process.flush()
    os._exit(status)
