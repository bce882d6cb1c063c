"""Private APIs that tell how code was loaded: importlib's, pytest's and IPython's."""

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def report_import(spec: ModuleSpec, report: Callable[[str, bool], None]) -> None:
    """Call `report(name, running)` as a module's code starts, and again as it ends.

    A wrapped loader would miss an import that is under way, and add a frame to tracebacks.
    """

    class Reporting(ModuleSpec):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing":
                if not value:
                    super().__setattr__("__class__", ModuleSpec)
                report(self.name, value)

    if type(spec) is ModuleSpec:
        spec.__class__ = Reporting


def loaded_by_pytest(spec: ModuleSpec) -> bool:
    return type(spec.loader).__name__ == "AssertionRewritingHook"


def notebook_cells(namespace: dict[str, Any]) -> list[str]:
    """IPython's history. Its public name, `In`, is one that users overwrite."""
    return namespace.get("_ih") or []
