"""This module replaces functions in a rank, such as `breakpoint()`, `input()` and `display()`."""

import builtins
import functools
import importlib
import io
import os
import pdb
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from torchfoo import _imports
from torchfoo._protocol.messages import Callback, Compare, Display, Prompt, Resumed
from torchfoo._rank import callbacks, invocation, sources
from torchfoo._rank.process import Rank, RankConnection
from torchfoo._system.private import cpython, libraries, pytorch
from torchfoo._train import training_state
from torchfoo._train.current_rank import current_device
from torchfoo._watch import operations

_DISPLAY_MODULE = "IPython.core.display_functions"
Patch = Callable[[Rank], None]
_permanent_patches = ExitStack()  # never closed


class _Console(io.StringIO):
    """This stream buffers what pdb writes, and sends it along with pdb's request for a line."""

    def __init__(self, connection: RankConnection, rank: int) -> None:
        super().__init__()
        self.connection = connection
        self.rank = rank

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


def _forward_breakpoints(rank: Rank) -> None:
    def set_trace(*, header: str | None = None, **_: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            debugger = _Debugger(rank.connection, rank.setup.rank)
            if header:
                debugger.message(header)
            debugger.set_trace(cpython.calling_frame())

    sys.breakpointhook = pdb.set_trace = set_trace


def _forward_input(rank: Rank) -> None:
    def remote_input(prompt: object = "") -> str:
        sys.stdout.flush()
        line = rank.connection.ask(Prompt(rank.setup.rank, str(prompt)))
        rank.connection.send(Resumed(rank.setup.rank, stepping=False))
        if not line:
            raise EOFError("the caller has no input to read")
        return line.removesuffix("\n")

    builtins.input = remote_input


def _forward_display(rank: Rank) -> None:
    """Show rank 0's `display()`, and with it `plt.show()`, in the caller's notebook."""
    if not rank.setup.in_notebook:
        return

    def display(*objects: Any, raw: bool = False, **options: Any) -> Any:
        handle = None
        if options.get("display_id"):
            given = None if options["display_id"] is True else options["display_id"]
            handle = importlib.import_module(_DISPLAY_MODULE).DisplayHandle(given)
            options["display_id"] = handle.display_id
        for obj in objects:
            data = obj if raw else _render(obj)
            if rank.setup.rank == 0:
                rank.connection.ask(Display("display", (data,), {**options, "raw": True}))
            else:
                print(data.get("text/plain", ""))
        return handle

    def clear_output(wait: bool = False) -> None:
        if rank.setup.rank == 0:
            rank.connection.ask(Display("clear_output", (wait,), {}))

    def replace() -> None:
        """Patch IPython, including preloaded modules that imported the originals by name."""
        for new in (display, clear_output):
            old = vars(sys.modules[_DISPLAY_MODULE])[new.__name__]
            for name, module in sys.modules.copy().items():
                ipythons = name.startswith(("IPython", "matplotlib_inline"))
                if ipythons and vars(module).get(new.__name__) is old:
                    setattr(module, new.__name__, new)

    vars(builtins)["display"] = display  # a notebook needn't import it
    _after_import(_DISPLAY_MODULE, replace)  # importing IPython now would take half a second


def _draw_notebook_bars_as_text(rank: Rank) -> None:
    """Make `tqdm.notebook` draw text bars, since a widget needs a kernel of its own."""

    def replace() -> None:
        module = sys.modules["tqdm.notebook"]
        text = sys.modules["tqdm.std"]
        vars(module).update(tqdm=text.tqdm, tqdm_notebook=text.tqdm)

    if rank.setup.in_notebook:
        _after_import("tqdm.notebook", replace)


def _after_import(name: str, action: Callable[[], None]) -> None:
    @contextmanager
    def afterwards() -> Iterator[None]:
        yield
        action()

    if name in sys.modules:
        action()
    else:
        _imports.around_import(name, afterwards)


def _render(obj: Any) -> dict[str, Any]:
    """Return the object in each format that a notebook could show."""
    formatter = importlib.import_module("IPython.core.formatters").DisplayFormatter()
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _as_png)
    return formatter.format(obj)[0]


def _as_png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()


def _import_the_callers_modules(rank: Rank) -> None:
    if not rank.setup.own_host:
        sources.Finder(rank.connection)


def _count_sends_and_receives(rank: Rank) -> None:
    _permanent_patches.enter_context(operations.counting_messages())


@functools.cache
def track_collectives() -> None:
    """Track collectives for the rest of the process, from the rank's first generator on."""
    _permanent_patches.enter_context(operations.tracking_collectives())


def _give_subgroups_the_timeout(rank: Rank) -> None:
    if rank.setup.has_user_timeout:
        _permanent_patches.enter_context(pytorch.default_timeout(rank.setup.torch_timeout))


def _import_dynamo_quickly(rank: Rank) -> None:
    _imports.around_import(pytorch.DYNAMO, _imports.paused_gc)


def _correct_lightnings_rank(rank: Rank) -> None:
    """Tell Lightning this process's rank.

    Lightning reads the rank at import, so a preloaded copy believes that it is rank 0.
    """
    lightning = sys.modules.get("lightning_utilities.core.rank_zero")
    if lightning:
        lightning.rank_zero_only.rank = rank.setup.rank


def _forward_on_caller(rank: Rank) -> None:
    def call_in_caller(token: callbacks.Token, args: Any, kwargs: Any) -> Any:
        training_state.current().ungathered.forget()  # each rank may be sending its results
        reply = rank.connection.ask(Callback(token, rank.unpacker.pack((args, kwargs))))
        if reply is None:
            raise RuntimeError("the caller didn't answer, as the call is being stopped")
        returned = reply[0]
        value = rank.unpacker.unpack(reply[1], current_device())
        if not returned:
            raise value
        return value

    callbacks.forward = call_in_caller


def _forward_pytests_comparisons(rank: Rank) -> None:
    def explain(*operands: Any) -> str | None:
        with suppress(Exception):
            return rank.connection.ask(Compare(rank.unpacker.pack(operands)))
        return None

    libraries.set_pytest_explainer(explain)


AT_START: list[Patch] = [
    _import_the_callers_modules,
    _count_sends_and_receives,
    _give_subgroups_the_timeout,
    _import_dynamo_quickly,
    _correct_lightnings_rank,
    _forward_on_caller,
    _forward_breakpoints,
    _forward_input,
    _forward_display,
    _draw_notebook_bars_as_text,
]
BEFORE_EACH_CALL: list[Patch] = [_forward_pytests_comparisons]  # a call may import pytest


def apply(patches: list[Patch], rank: Rank) -> None:
    """Apply each of the patches to this rank."""
    for patch in patches:
        patch(rank)
