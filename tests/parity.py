"""Runs small programs as scripts inside the test's process, plainly and on two ranks."""

import contextlib
import importlib
import random
import re
import sys
import textwrap
import types
import warnings
from pathlib import Path

import likeness
import numpy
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
    """Run it twice, with the same seeds: with a plain call, and with one on two ranks.

    Each rank's result must be the plain call's, and so must all that the caller holds afterwards.
    """
    plain = _outcome(program, "plain", "[main(*args)] * 2")
    parallel = _outcome(program, "parallel", "list(tfoo.launch(main, args, world_size=2))")
    found = likeness.differences(parallel, plain)
    assert not found, "two ranks against the plain call:\n" + "\n".join(found[:5])


def _outcome(program, folder, call):
    Path(folder).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with new_script() as run:
            torch.manual_seed(0)
            script = run("context.callback(torch.set_num_threads, torch.get_num_threads())")
            torch.set_num_threads(1)  # or sums would differ in their last bits
            numpy.random.seed(0)
            random.seed(0)
            given = set(script)
            script = run(f"args = ()\n{program}\nresults = {call}")
            own = ["__main__", *likeness.modules_under(Path.cwd())]
            results = script.pop("results")
            held = {name: script[name] for name in script.keys() - given if name[0] != "_"}
            state = likeness.describe((sorted(held.items()), *map(sys.modules.get, own[1:])), own)
            # A view may change its result, which in a plain call is one object.
            view = script.get("view", lambda result: result)
            viewed = {id(result): result for result in results}
            viewed = {key: likeness.describe(view(result), own) for key, result in viewed.items()}
            return {"results": [viewed[id(result)] for result in results], "state": state}
