"""`breakpoint()` and `input()` in a rank, answered at the caller's terminal or notebook."""

import builtins
import io
import os
import pdb
import sys
from types import FrameType
from typing import Any

from torchfoo._protocol.messages import Prompt, Resumed
from torchfoo._rank.connection import Uplink


class _Console(io.StringIO):
    """Keeps what pdb writes, and sends it along with its request for a line."""

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self.uplink = uplink

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        line = self.uplink.ask(Prompt(self.uplink.rank, self.take()))
        if line is None:
            raise RuntimeError(
                f"rank {self.uplink.rank} stopped at a breakpoint, but the caller has no input to "
                "read. Run it in a terminal or notebook (under pytest, with -s), or set "
                "PYTHONBREAKPOINT=0"
            )
        return line

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class _Debugger(pdb.Pdb):
    def __init__(self, uplink: Uplink) -> None:
        self.console = _Console(uplink)
        super().__init__(
            stdin=self.console, stdout=self.console, nosigint=True, skip=["torchfoo.*"]
        )
        self.prompt = f"(Pdb rank {uplink.rank}) "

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
            self.console.uplink.ask(Resumed(self.console.uplink.rank, stepping))


def install(uplink: Uplink) -> None:
    def set_trace(*, header: str | None = None, **_: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            debugger = _Debugger(uplink)
            if header:
                debugger.message(header)
            debugger.set_trace(sys._getframe(1))

    def remote_input(prompt: object = "") -> str:
        sys.stdout.flush()
        line = uplink.ask(Prompt(uplink.rank, str(prompt)))
        uplink.ask(Resumed(uplink.rank, stepping=False))
        if not line:
            raise EOFError("the caller has no input to read")
        return line.removesuffix("\n")

    sys.breakpointhook = pdb.set_trace = set_trace
    builtins.input = remote_input
