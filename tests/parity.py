"""Runs small programs as scripts inside the test's process, plainly and on two ranks."""

import contextlib
import importlib
import re
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest
import support
import torch

import torchfoo as tfoo


def programs(file):
    """A table's programs as pytest's parameters. A line `## name` starts each."""
    parts = re.split(r"^## (.*)\n", (Path(__file__).parent / file).read_text("utf-8"), flags=re.M)
    return [
        pytest.param(text, id=name) for name, text in zip(parts[1::2], parts[2::2], strict=True)
    ]


@contextlib.contextmanager
def new_script():
    """Gives a function that runs source code in a new `__main__`, and returns its namespace.

    The code has `torch`, `nn`, `tfoo`, pytest's `monkeypatch`, an ExitStack `context`, and
    `module(name, source)`, which writes a module that it can import. Any warning is an error.
    """

    def module(name, source):
        support.write(source, f"{name}.py")
        context.callback(sys.modules.pop, name.removesuffix("/__init__").replace("/", "."), None)
        importlib.invalidate_caches()

    def run(source):
        exec(compile(textwrap.dedent(source), "<program>", "exec"), vars(script))
        return vars(script)

    script = types.ModuleType("__main__")
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.ExitStack() as context:
        context.enter_context(warnings.catch_warnings())
        for category in (UserWarning, RuntimeWarning):
            warnings.simplefilter("error", category)
        monkeypatch.setitem(sys.modules, "__main__", script)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.syspath_prepend(Path.cwd())
        vars(script).update(torch=torch, nn=torch.nn, tfoo=tfoo)
        vars(script).update(module=module, monkeypatch=monkeypatch, context=context)
        yield run


def check(program):
    """Ranks go first, since the plain call changes the program's own objects."""
    with new_script() as run:
        script = run(
            f"{program}\nranks = tfoo.launch(main, globals().get('args', ()), world_size=2)"
        )
        view = script.get("view", lambda result: result)
        expected = view(script["main"](*script.get("args", ())))
        for result in map(view, script["ranks"]):
            assert result == expected, f"a rank gave {result}, and the plain call {expected}"
