"""Calls in a process whose group is up already."""

import socket
from typing import Any

from torchfoo._caller.interface import Failure, StepResult, World
from torchfoo._caller.local import LocalWorld
from torchfoo._payload.call import Call, is_running
from torchfoo._payload.pickling.payloads import freeze, thaw
from torchfoo._protocol.messages import Action, CallMode
from torchfoo._rank import invocation
from torchfoo._train.collectives.basic import all_gather


class NestedWorld(LocalWorld):
    """A call is a plain call, but `launch` still gathers every rank's value."""

    def __init__(self) -> None:
        super().__init__({})

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        return self._step(invocation.Invocation(call, mode, is_nested=True), Action.SEND, None)

    def _step(self, running: invocation.Invocation, action: Action, value: Any) -> StepResult:
        result = super()._step(running, action, value)
        if isinstance(result, Failure) or not running.mode.gather or action is Action.CLOSE:
            return result
        pairs = all_gather((freeze(result.values[0]), socket.gethostname()))
        return type(result)([thaw(data) for data, _ in pairs], [host for _, host in pairs])


class SharedLauncherWorld(World):
    """One user's hold on the launcher's ranks, which stay joined until the last has let go.

    A process has only one default group. So a call that the script makes while a `Ranks` is open,
    or a generator is paused, uses theirs, and still gives every process rank 0's value.
    """

    _holds: "list[SharedLauncherWorld]" = []  # noqa: RUF012

    def __init__(self, world: World) -> None:
        self._world = world
        self._holds.append(self)

    @classmethod
    def another(cls) -> World | None:
        """A new hold on the open world, unless this call comes from inside one of its functions."""
        if cls._holds and not is_running():
            return cls(cls._holds[-1]._world)
        return None

    @property
    def ended(self) -> str | None:  # type: ignore[override]
        if self not in self._holds:
            return self._world.ended or "they were closed"
        return self._world.ended

    @property
    def is_inherited(self) -> bool:  # type: ignore[override]
        return self._world.is_inherited

    def has_ended(self) -> bool:
        return bool(self.ended) or self._world.has_ended()

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        return self._world.run_call(call, mode)

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        return self._world.resume(mode, action, value)

    def close(self) -> None:
        if self in self._holds:
            self._holds.remove(self)
            if self._world.ended:  # by a failure, which ends it for all
                self._holds.clear()
            if not any(hold._world is self._world for hold in self._holds):
                self._world.close()
