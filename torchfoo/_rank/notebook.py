"""Rank 0's `display()`, and with it `plt.show()`, shown in the caller's notebook."""

import builtins
import importlib
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchfoo import _imports
from torchfoo._protocol.requests import Display
from torchfoo._rank.connection import Rank

_MODULE = "IPython.core.display_functions"


def forward_display(rank: Rank) -> None:
    if not rank.setup.in_notebook:
        return

    def display(*objects: Any, raw: bool = False, **options: Any) -> Any:
        handle = None
        if options.get("display_id"):
            given = None if options["display_id"] is True else options["display_id"]
            handle = importlib.import_module(_MODULE).DisplayHandle(given)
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
        """Also where a preloaded module has imported the originals by name."""
        for new in (display, clear_output):
            old = vars(sys.modules[_MODULE])[new.__name__]
            for name, module in sys.modules.copy().items():
                ipythons = name.startswith(("IPython", "matplotlib_inline"))
                if ipythons and vars(module).get(new.__name__) is old:
                    setattr(module, new.__name__, new)

    @contextmanager
    def replace_afterwards() -> Iterator[None]:
        yield
        replace()

    vars(builtins)["display"] = display  # a notebook needn't import it
    if _MODULE in sys.modules:
        replace()
    else:  # importing IPython now would cost every call half a second
        _imports.around_import(_MODULE, replace_afterwards)


def _render(obj: Any) -> dict[str, Any]:
    """The object in each format that a notebook could show."""
    formatter = importlib.import_module("IPython.core.formatters").DisplayFormatter()
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _as_png)
    return formatter.format(obj)[0]


def _as_png(figure: Any) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
    return image.getvalue()
