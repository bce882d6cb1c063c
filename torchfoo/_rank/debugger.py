"""`breakpoint()` and `input()` in a rank, answered at the caller's terminal or notebook."""

import builtins
import io
import os
import pdb
import sys
from types import FrameType
from typing import Any

from torchfoo._private import cpython
from torchfoo._protocol.requests import Prompt, Resumed
from torchfoo._rank.connection import Rank, RankConnection
from torchfoo._world import invocation


class _Console(io.StringIO):
    """Keeps what pdb writes, and sends it along with its request for a line."""

    def __init__(self, connection: RankConnection, rank: int) -> None:
        super().__init__()
        self.connection, self.rank = connection, rank

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        line = self.connection.ask(Prompt(self.rank, self.take()))
        if line is None:
            raise RuntimeError(
                f"rank {self.rank} stopped at a breakpoint, but the caller has no "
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
    def __init__(self, connection: RankConnection, rank: int) -> None:
        self.console = _Console(connection, rank)
        super().__init__(
            stdin=self.console, stdout=self.console, nosigint=True, skip=["torchfoo.*"]
        )
        self.prompt = f"(Pdb rank {rank}) "

    def stop_here(self, frame: FrameType) -> bool:
        if frame.f_globals is vars(invocation):  # it has stepped out of the user's function
            self.set_continue()
        return super().stop_here(frame)

    def interaction(self, *args: Any) -> None:
        try:
            super().interaction(*args)
        finally:
            print(self.console.take(), end="", flush=True)
            stepping = self.lastcmd not in ("c", "cont", "continue")
            self.console.connection.send(Resumed(self.console.rank, stepping))


def forward_breakpoints(rank: Rank) -> None:
    def set_trace(*, header: str | None = None, **_: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            debugger = _Debugger(rank.connection, rank.setup.rank)
            if header:
                debugger.message(header)
            debugger.set_trace(cpython.calling_frame())

    sys.breakpointhook = pdb.set_trace = set_trace


def forward_input(rank: Rank) -> None:
    def remote_input(prompt: object = "") -> str:
        sys.stdout.flush()
        line = rank.connection.ask(Prompt(rank.setup.rank, str(prompt)))
        rank.connection.send(Resumed(rank.setup.rank, stepping=False))
        if not line:
            raise EOFError("the caller has no input to read")
        return line.removesuffix("\n")

    builtins.input = remote_input
