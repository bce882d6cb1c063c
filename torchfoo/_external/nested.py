"""A call in a process whose group is up already."""

import socket

from torchfoo._external import values
from torchfoo._group.collectives import all_gather
from torchfoo._group.world import LocalWorld, Step, Success
from torchfoo._packing.calls import Call
from torchfoo._protocol.messages import CallMode


class NestedWorld(LocalWorld):
    """A call is a plain call, but `launch` still gathers every rank's value."""

    def __init__(self) -> None:
        super().__init__({})

    def submit(self, call: Call, mode: CallMode) -> Step:
        step = super().submit(call, mode)
        if not (mode.gather and isinstance(step, Success)):
            return step
        pairs = all_gather((values.freeze(step.values[0]), socket.gethostname()))
        return Success([values.thaw(data) for data, _ in pairs], [host for _, host in pairs])
