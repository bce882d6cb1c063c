"""This module runs calls in a process that already has a process group."""

import socket
from typing import Any

from torchfoo._caller.interface import Failure, StepResult, World
from torchfoo._caller.local import LocalWorld
from torchfoo._payload.call import Call, is_running
from torchfoo._payload.pickling.payloads import deserialize, serialize
from torchfoo._protocol.messages import Action, CallMode
from torchfoo._rank import invocation
from torchfoo._train.collectives.basic import all_gather


class NestedWorld(LocalWorld):
    """This world calls the function directly, but `launch` still gathers every rank's value."""

    def __init__(self) -> None:
        super().__init__({})

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Run a nested call in this thread."""
        return self._step(invocation.Invocation(call, mode, is_nested=True), Action.SEND, None)

    def _step(self, running: invocation.Invocation, action: Action, value: Any) -> StepResult:
        result = super()._step(running, action, value)
        if isinstance(result, Failure) or not running.mode.gather or action is Action.CLOSE:
            return result
        pairs = all_gather((serialize(result.values[0]), socket.gethostname()))
        return type(result)([deserialize(data) for data, _ in pairs], [host for _, host in pairs])


class SharedLauncherWorld(World):
    """This is a handle on the launcher's world, which stays open until its last handle closes.

    A process has only one default group. So a call that the script makes while a `Ranks` is open,
    or a generator is paused, uses theirs, and still gives every process rank 0's value.
    """

    _handles: "list[SharedLauncherWorld]" = []  # noqa: RUF012

    def __init__(self, world: World) -> None:
        self._world = world
        self._handles.append(self)

    @classmethod
    def another(cls) -> World | None:
        """Return a new handle on the open world, or `None` without one or inside a running call."""
        return cls(cls._handles[-1]._world) if cls._handles and not is_running() else None

    @property
    def ended(self) -> str | None:  # type: ignore[override]
        """Return why this handle can take no more calls, or `None` if it can."""
        return self._world.ended or (None if self in self._handles else "they were closed")

    @property
    def is_inherited(self) -> bool:  # type: ignore[override]
        """Return whether this process is a fork of the one that owns the world."""
        return self._world.is_inherited

    def has_ended(self) -> bool:
        """Return whether this handle is closed or the shared world has ended."""
        return bool(self.ended) or self._world.has_ended()

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Run a call in the shared world."""
        return self._world.run_call(call, mode)

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Resume a paused call in the shared world."""
        return self._world.resume(mode, action, value)

    def close(self) -> None:
        """Release this handle, and close the world if it was the last or the world has ended."""
        if self in self._handles:
            self._handles.remove(self)
            if self._world.ended:  # by a failure, which ends it for all
                self._handles.clear()
            if not any(handle._world is self._world for handle in self._handles):
                self._world.close()
