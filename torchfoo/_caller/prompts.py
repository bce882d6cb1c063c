"""In the caller: reading input for ranks that ask for it, one rank at a time."""

import math
import sys
import time

from torchfoo._protocol.messages import Prompt, Resumed

_STEP_TIME = 1.0  # a stepping rank keeps its turn this long; its step may need the other ranks


class PromptQueue:
    def __init__(self) -> None:
        self._prompts: dict[int, Prompt] = {}
        self._owner: int | None = None
        self._until = 0.0

    @property
    def active(self) -> bool:
        return bool(self._prompts) or time.monotonic() < self._until

    def note(self, message: Prompt | Resumed) -> None:
        if isinstance(message, Prompt):
            self._prompts[message.rank] = message
        elif message.rank == self._owner:
            self._until = time.monotonic() + _STEP_TIME * message.stepping

    def next(self) -> Prompt | None:
        if self._prompts and time.monotonic() >= self._until:
            self._owner = next(iter(self._prompts))
        if self._owner is None or self._owner not in self._prompts:
            return None
        self._until = math.inf
        return self._prompts.pop(self._owner)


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
