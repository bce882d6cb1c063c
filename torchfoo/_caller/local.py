"""This module runs a world of one rank in the caller's own process."""

import os
import socket
import threading
from contextlib import ExitStack
from typing import Any

from torchfoo._caller.interface import Paused, StepResult, Success, World
from torchfoo._payload.call import Call
from torchfoo._protocol.messages import Action, CallMode
from torchfoo._rank import invocation, silence
from torchfoo._system import devices, environment

_with_env: dict[World, tuple[int, dict[str, str]]] = {}  # each open world's thread and `env`


def is_env_taken(env: dict[str, str]) -> bool:
    """Return whether `env` conflicts with the `env` of another thread's call in this process."""
    others = (e for thread, e in _with_env.copy().values() if thread != threading.get_ident())
    return bool(env) and any(other != env for other in others)


class LocalWorld(World):
    """This world calls the function in the thread that submits it, and copies nothing."""

    def __init__(self, env: dict[str, str], shown: bool = True, gpus: int = 0) -> None:
        self._env = env
        self._shown = shown
        if env:
            _with_env[self] = threading.get_ident(), env
        self._other_gpu: int | None = None  # if other calls use the one that is selected
        if gpus > 1:
            own = devices.selected_index()
            (gpu,) = devices.claim(self, [own, *range(gpus)], 1, os.environ, in_this_thread=True)
            self._other_gpu = None if gpu == own else gpu

    def close(self) -> None:
        """Release this world's hold on the environment and its GPU."""
        _with_env.pop(self, None)
        devices.release_claims(self)

    def run_call(self, call: Call, mode: CallMode) -> StepResult:
        """Run a call in this thread, to its end or its first `yield`."""
        return self._step(invocation.Invocation(call, mode), Action.SEND, None)

    def resume(self, mode: CallMode, action: Action, value: Any) -> StepResult:
        """Resume a paused call in this thread."""
        return self._step(invocation.take_paused(mode), action, value)

    def _step(self, running: invocation.Invocation, action: Action, value: Any) -> StepResult:
        with ExitStack() as stack:
            stack.enter_context(environment.patched(self._env))
            if not self._shown:
                stack.enter_context(silence.hidden())
            if self._other_gpu is not None:
                stack.enter_context(devices.selecting(self._other_gpu))
            yielded, value = running.step(action, value)
        return (Paused if yielded else Success)([value], [socket.gethostname()])
