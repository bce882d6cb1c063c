"""Private APIs of pytest, which explains a failed `assert a == b` through one hook."""

import sys
from collections.abc import Callable


def pytest_explainer() -> Callable[..., str | None] | None:
    return getattr(sys.modules.get("_pytest.assertion.util"), "_reprcompare", None)


def set_pytest_explainer(explain: Callable[..., str | None]) -> None:
    if util := sys.modules.get("_pytest.assertion.util"):
        util._reprcompare = explain  # type: ignore[attr-defined]
