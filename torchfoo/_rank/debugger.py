"""`breakpoint()` and `input()` in a rank, answered at the caller's terminal or notebook."""

import builtins
import io
import os
import pdb
import sys
from types import FrameType
from typing import Any

from torchfoo._protocol.messages import Prompt, Resumed
from torchfoo._rank.connection import RankConnection


class _Console(io.StringIO):
    """Keeps what pdb writes, and sends it along with its request for a line."""

    def __init__(self, connection: RankConnection) -> None:
        super().__init__()
        self.connection = connection

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        line = self.connection.ask(Prompt(self.connection.rank, self.take()))
        if line is None:
            raise RuntimeError(
                f"rank {self.connection.rank} stopped at a breakpoint, but the caller has no "
                "input to read. Run it in a terminal or notebook (under pytest, with -s), or set "
                "PYTHONBREAKPOINT=0"
            )
        return line

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class _Debugger(pdb.Pdb):
    def __init__(self, connection: RankConnection) -> None:
        self.console = _Console(connection)
        super().__init__(
            stdin=self.console, stdout=self.console, nosigint=True, skip=["torchfoo.*"]
        )
        self.prompt = f"(Pdb rank {connection.rank}) "

    def stop_here(self, frame: FrameType) -> bool:
        if frame.f_code.co_name == "_live":  # stepped out of the function: nothing is left to see
            self.set_continue()
        return super().stop_here(frame)

    def interaction(self, *args: Any) -> None:
        try:
            super().interaction(*args)
        finally:
            print(self.console.take(), end="", flush=True)
            stepping = self.lastcmd not in ("c", "cont", "continue")
            self.console.connection.ask(Resumed(self.console.connection.rank, stepping))


def install(connection: RankConnection) -> None:
    def set_trace(*, header: str | None = None, **_: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            debugger = _Debugger(connection)
            if header:
                debugger.message(header)
            debugger.set_trace(sys._getframe(1))

    def remote_input(prompt: object = "") -> str:
        sys.stdout.flush()
        line = connection.ask(Prompt(connection.rank, str(prompt)))
        connection.ask(Resumed(connection.rank, stepping=False))
        if not line:
            raise EOFError("the caller has no input to read")
        return line.removesuffix("\n")

    sys.breakpointhook = pdb.set_trace = set_trace
    builtins.input = remote_input
