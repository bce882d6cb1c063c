"""Answering the ranks' requests: a prompt, pytest's comparison, `on_caller` and `display`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._caller import prompts
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._packing.calls import CallPacker
from torchfoo._private import pytest_hooks
from torchfoo._protocol.messages import Parcel
from torchfoo._protocol.requests import Callback, Compare, Display, Prompt, Reply, Request
from torchfoo._world import callbacks


class Services:
    """Every request gets one `Reply`, unless a signal breaks in. Only prompts are ever queued."""

    def __init__(
        self, packer: CallPacker, signals: Signals, send: Callable[[int, Reply], None]
    ) -> None:
        self._packer, self._signals, self._send = packer, signals, send
        self.prompts = prompts.PromptQueue()

    def serve(self, host: int, request: Request) -> None:
        number = request.reply_to
        assert isinstance(number, int)
        if isinstance(request.question, Prompt):
            self.prompts.add(request.question, host, number)
        elif not (self._signals.pending and self._signals.interrupt):
            self._reply(host, number, self._answer, request.question)

    def serve_prompt(self) -> None:
        if turn := self.prompts.next():
            self._reply(turn.host, turn.number, prompts.read_line, turn.prompt)

    def _reply(self, host: int, number: int, answer: Callable[[Any], Any], question: Any) -> None:
        with suppress(Interrupted):
            self._send(host, Reply(number, self._signals.interruptible(answer, question)))

    def _answer(self, question: Callback | Compare | Display) -> Any:
        match question:
            case Callback():
                return self._call(question)
            case Display(function, args, kwargs):
                getattr(sys.modules["IPython.display"], function)(*args, **kwargs)
            case Compare(operands):
                with suppress(Exception):
                    if explain := pytest_hooks.pytest_explainer():
                        return explain(*self._packer.unpack(operands))
        return None

    def _call(self, question: Callback) -> tuple[bool, Parcel]:
        """Whether the function has returned, and its value or exception."""
        try:
            args, kwargs = self._packer.unpack(question.arguments)
            return True, self._packer.pack(callbacks.find(question.token)(*args, **kwargs))
        except Interrupted:
            raise
        except BaseException as error:
            try:
                return False, self._packer.pack(error)
            except Exception:
                return False, self._packer.pack(RuntimeError(f"the caller raised {error!r}"))
