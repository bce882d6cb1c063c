"""The ranks that torchfoo starts, across restarts."""

import logging
import sys
from contextlib import suppress

from torchfoo._caller.diagnosis import Stuck
from torchfoo._caller.layout import Layout
from torchfoo._caller.output import OutputRelay
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._caller.supervisor import Supervisor
from torchfoo._errors import LaunchError
from torchfoo._group.world import Failure, Success, World
from torchfoo._packing.calls import Call, CallPacker
from torchfoo._protocol.messages import Exited, Lost, Raised, Submit

_log = logging.getLogger("torchfoo")


class SupervisedWorld(World):
    """Packs each call, and has a `Supervisor` run it: a new one for each restart.

    - A call is packed before any process starts, so bad input costs nothing.
    - The caller's signals are caught while a method runs, or for the whole of a `with` block.
    """

    def __init__(self, layout: Layout) -> None:
        if sys.platform == "win32":
            raise LaunchError(
                "on Windows torchfoo runs only a world of one, in this process; use WSL"
            )
        layout.meeting_request()  # refuses a bad MASTER_PORT
        self._layout, self._options = layout, layout.options
        self._packer = CallPacker(layout.all_here)
        self._signals = Signals()
        self._output = OutputRelay(self._options.show_ranks)
        self._supervisor: Supervisor | None = None
        self._restarts = 0

    def __enter__(self) -> World:
        self._signals.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self._signals.__exit__()

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        with self._signals:
            try:
                submit = Submit(self._signals.interruptible(self._packer.pack_call, call), gather)
                if self._options.log_dir:
                    self._output.log_to(
                        self._options.log_dir, getattr(call.func, "__name__", "call")
                    )
                outcome = self._started().submit(submit)
                while isinstance(outcome, Failure) and self._may_restart(outcome.error):
                    self._restart(outcome.error)
                    outcome = self._started().submit(submit)
            except Interrupted:
                outcome = Failure(LaunchError("SIGTERM came before the ranks had started"))
            interrupt = self._signals.take_interrupt()
            return Failure(interrupt) if interrupt else outcome

    def close(self) -> None:
        with self._signals:
            if self._supervisor:
                with suppress(Interrupted):  # Ctrl-C itself is raised on the way out
                    self._supervisor.close()

    def _started(self) -> Supervisor:
        if self._supervisor is None:
            self._supervisor = Supervisor(self._options, self._packer, self._output, self._signals)
            self._supervisor.start(self._layout, self._restarts)
        return self._supervisor

    def _may_restart(self, error: BaseException) -> bool:
        """Only a mishap is worth another try, and not what somebody asked for."""
        assert self._supervisor
        asked_to_end = self._signals.interrupt or self._signals.terminated
        if asked_to_end or self._supervisor.terminated:
            return False
        if self._restarts == self._options.max_restarts:
            return False
        match self._supervisor.cause:
            case Raised(stage="call"):
                return isinstance(error, Exception) and type(error).__name__ != "BdbQuit"
            case Exited() | Lost() | Stuck():
                return True
        return False

    def _restart(self, error: BaseException) -> None:
        self.close()
        self._supervisor = None
        self._restarts += 1
        limit, cause = self._options.max_restarts, error.__cause__ or error
        _log.warning("Restarting all ranks (%d of %d), because %s", self._restarts, limit, cause)
