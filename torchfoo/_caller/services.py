"""This module answers the ranks' requests to the caller.

Those are for a prompt, pytest's comparison, `on_caller`, `display`, and source code.
"""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torchfoo._caller import sources
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._errors import log
from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._protocol.messages import (
    Callback,
    Compare,
    Display,
    ListModules,
    Payload,
    Prompt,
    ReadSource,
    Reply,
    Request,
    Resumed,
)
from torchfoo._rank import callbacks
from torchfoo._system.private import libraries

_STEP_TIME = 1.0  # a stepping rank keeps its turn this long; its step may need the other ranks


class Services:
    """This sends one `Reply` for every request, unless a signal interrupts it.

    Only prompts are ever queued.
    """

    def __init__(
        self,
        packer: CallPacker,
        signals: Signals,
        send: Callable[[int, Reply], None],
        before_callback: Callable[[], None],
    ) -> None:
        self._before_callback = before_callback
        self._packer = packer
        self._signals = signals
        self._send = send
        self.prompts = PromptQueue()
        self._skipped_files: set[str] = set()

    def serve(self, host: int, request: Request) -> None:
        """Answer a request at once, or queue it if it is a prompt."""
        number = request.reply_to
        assert isinstance(number, int)
        if isinstance(request.question, Prompt):
            self.prompts.add(request.question, host, number)
        elif not (self._signals.pending and self._signals.interrupt):
            self._reply(host, number, self._answer, request.question)

    def serve_prompt(self) -> None:
        """Read and send the user's answer to the next prompt, if one is due."""
        queued = self.prompts.next()
        if queued:
            self._reply(queued.host, queued.number, read_line, queued.prompt)

    def _reply(self, host: int, number: int, answer: Callable[[Any], Any], question: Any) -> None:
        with suppress(Interrupted):
            self._send(host, Reply(number, self._signals.interruptible(answer, question)))

    def _answer(self, question: object) -> Any:
        match question:
            case ListModules():
                return sources.list_modules(question)
            case ReadSource(path, skipped_file):
                if skipped_file and skipped_file not in self._skipped_files:
                    self._skipped_files.add(skipped_file)
                    log.warning(
                        "%s differs from the caller's, which ranks run instead", skipped_file
                    )
                return sources.read(path)
            case Callback():
                return self._call(question)
            case Display(function, args, kwargs):
                getattr(sys.modules["IPython.display"], function)(*args, **kwargs)
            case Compare(operands):
                with suppress(Exception):
                    explain = libraries.pytest_explainer()
                    if explain:
                        return explain(*self._packer.unpack(operands))
        return None

    def _call(self, question: Callback) -> tuple[bool, Payload]:
        """Run an `on_caller` function, and return whether it succeeded, and its value or error."""
        try:
            args, kwargs = self._packer.unpack(question.arguments)
            self._before_callback()
            return True, self._packer.pack(callbacks.find(question.token)(*args, **kwargs))
        except Interrupted:
            raise
        except BaseException as error:
            try:
                return False, self._packer.pack(error)
            except Exception:
                return False, self._packer.pack(RuntimeError(f"the caller raised {error!r}"))


class QueuedPrompt(NamedTuple):
    """This is a prompt that waits, with the host and request number to reply to."""

    prompt: Prompt
    host: int
    number: int  # of the request


class PromptQueue:
    """This queues the ranks' prompts so that they never interleave.

    A rank that has been served keeps the turn until it resumes.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, QueuedPrompt] = {}  # by rank
        self._owner: int | None = None
        self._owned_until = 0.0

    @property
    def active(self) -> bool:
        """Return whether a prompt is waiting, or a rank still has the turn."""
        return bool(self._waiting) or time.monotonic() < self._owned_until

    def add(self, prompt: Prompt, host: int, number: int) -> None:
        """Queue a rank's prompt."""
        self._waiting[prompt.rank] = QueuedPrompt(prompt, host, number)

    def clear(self) -> None:
        """Drop all waiting prompts, and release the turn."""
        self._waiting.clear()
        self._owned_until = 0.0

    def resumed(self, message: Resumed) -> None:
        """Release the turn of a rank that has resumed, after a delay if it is stepping."""
        if message.rank == self._owner:
            seconds = _STEP_TIME if message.stepping else 0
            self._owned_until = time.monotonic() + seconds

    def next(self) -> QueuedPrompt | None:
        """Remove and return the next prompt to serve, or `None` if none is due."""
        if self._waiting and time.monotonic() >= self._owned_until:
            self._owner = next(iter(self._waiting))
        if self._owner is None or self._owner not in self._waiting:
            return None
        self._owned_until = math.inf
        return self._waiting.pop(self._owner)


def is_interactive() -> bool:
    """Return whether the caller reads from a terminal or a notebook."""
    with suppress(AttributeError, OSError, ValueError):  # no stdin, or a closed one
        return in_notebook() or sys.stdin.isatty()
    return False


def in_notebook() -> bool:
    """Return whether this process is an IPython kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def read_line(prompt: Prompt) -> str | None:
    """Prompt for a line, and return it, `""` for Ctrl-D at a terminal, or `None` if no input."""
    text, newline, question = prompt.text.rpartition("\n")
    print(text, end=newline, flush=True)
    try:
        return input(question) + "\n"
    except EOFError:
        return "" if sys.stdin.isatty() else None
    except (OSError, RuntimeError, ValueError):  # pytest's capture, a kernel without stdin
        return None
