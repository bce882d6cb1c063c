"""In the caller: reading input for ranks that ask for it, one rank at a time."""

import math
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from torchfoo._protocol.requests import Prompt, Resumed

_STEP_TIME = 1.0  # a stepping rank keeps its turn this long; its step may need the other ranks


class Turn(NamedTuple):
    prompt: Prompt
    host: int
    number: int  # of the request


class PromptQueue:
    """A rank that has been served keeps the turn until it resumes, so prompts never interleave."""

    def __init__(self) -> None:
        self._waiting: dict[int, Turn] = {}  # by rank
        self._owner: int | None = None
        self._owned_until = 0.0

    @property
    def active(self) -> bool:
        return bool(self._waiting) or time.monotonic() < self._owned_until

    def add(self, prompt: Prompt, host: int, number: int) -> None:
        self._waiting[prompt.rank] = Turn(prompt, host, number)

    def clear(self) -> None:
        self._waiting.clear()
        self._owned_until = 0.0

    def resumed(self, message: Resumed) -> None:
        if message.rank == self._owner:
            self._owned_until = time.monotonic() + (_STEP_TIME if message.stepping else 0)

    def next(self) -> Turn | None:
        if self._waiting and time.monotonic() >= self._owned_until:
            self._owner = next(iter(self._waiting))
        if self._owner is None or self._owner not in self._waiting:
            return None
        self._owned_until = math.inf
        return self._waiting.pop(self._owner)


def someone_can_answer() -> bool:
    """Whether the caller reads from a terminal or a notebook."""
    with suppress(AttributeError, OSError, ValueError):  # no stdin, or a closed one
        return in_notebook() or sys.stdin.isatty()
    return False


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def read_line(prompt: Prompt) -> str | None:
    """A line, `""` for Ctrl-D at a terminal, or `None` if there is no input to read."""
    text, newline, question = prompt.text.rpartition("\n")
    print(text, end=newline, flush=True)
    try:
        return input(question) + "\n"
    except EOFError:
        return "" if sys.stdin.isatty() else None
    except (OSError, RuntimeError, ValueError):  # pytest's capture, a kernel without stdin
        return None
