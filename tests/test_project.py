"""The package's structure, its types, and the ways to install it."""

import ast
import graphlib
import inspect
import json
import logging
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run, write

import torchfoo as tfoo
from torchfoo import _options
from torchfoo._system.private import torch_apis

PACKAGE = ROOT / "torchfoo"
SOURCES = sorted(PACKAGE.rglob("*.py"))
BASICS = {"_checks", "_errors", "_imports"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    modules = set(map(module_name, SOURCES))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchfoo"):
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield full if full in modules else node.module


def test_imports_run_one_way():
    graph = {module_name(path): set(imports_of(path)) for path in SOURCES}
    assert graph["torchfoo._api"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


@pytest.mark.parametrize("init", sorted(PACKAGE.glob("*/**/__init__.py")), ids=module_name)
def test_a_folder_imports_only_what_it_says(init):
    text = ast.get_docstring(ast.parse(init.read_text()))
    assert "Runs in: " in text
    rule = text.partition("May import: ")[2]
    allowed = {init.relative_to(PACKAGE).parts[0], *re.findall(r"\b_\w+", rule)}
    if "the basics" in rule:
        allowed |= BASICS
    used = {name.split(".")[1] for path in init.parent.glob("*.py") for name in imports_of(path)}
    assert used <= allowed


def test_a_type_checker_sees_the_decorated_functions_signature():
    pytest.importorskip("mypy")
    source = """
        import torchfoo as tfoo

        @tfoo.parallelize(2, timeout=5)
        def train(epochs: int, *, lr: float = 0.1) -> str: return ""

        @tfoo.parallelize
        def bare(name: str) -> int: return 0

        reveal_type(train)
        reveal_type(tfoo.launch(bare, ("a",)).rank(0))
        bare(1)

        ranks = tfoo.Ranks(2, backend="gloo", timeout=5)
        kept = ranks.keep(lambda: 0.5)
        reveal_type(kept.get())
        ranks.run(bare, kept)
        tfoo.Ranks(timout=5), tfoo.launch(bare, timout=5), tfoo.parallelize(2, timout=5)
    """
    write("[mypy]\nfollow_imports = silent\n[mypy-torch.*]\nfollow_imports = skip", "mypy.ini", "")
    command = sys.executable, "-m", "mypy", write(source, prelude="")
    output = run(*command, env={"MYPYPATH": str(ROOT)}, check=False).stdout.replace("builtins.", "")
    assert 'Revealed type is "def (epochs: int, *, lr: float =) -> str"' in output
    assert 'Revealed type is "int"' in output
    assert 'Argument 1 to "bare" has incompatible type "int"' in output
    assert 'Revealed type is "float"' in output
    assert output.count('Unexpected keyword argument "timout"') == 3
    assert set(re.findall(r":(\d+): error", output)) == {"12", "18"}


def test_the_lists_of_options_agree():
    names = inspect.signature(tfoo.parallelize).parameters.keys()
    assert names == _options._CHECKS.keys()
    assert names - _options.LaunchOptions.__annotations__.keys() == {"force"}
    assert names - _options.RanksOptions.__annotations__.keys() == {"world_size", "max_restarts"}


@pytest.mark.parametrize("way", ["path", "wheel", "git"])
@pytest.mark.slow
def test_it_installs_and_runs_outside_the_checkout(way):
    pytest.importorskip("hatchling")
    source = Path("source").absolute()
    shutil.copytree(ROOT / "torchfoo", source / "torchfoo")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if way == "wheel":
        run(*pip, "wheel", *offline, source)
        source = next(Path().glob("torchfoo-*.whl"))
    elif way == "git":
        for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run("git", "-c", "user.name=a", "-c", "user.email=a@localhost", *command, cwd=source)
        source = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target=site", source)
    code = "import torchfoo as t; print(*t.launch(lambda: t.__file__, world_size=2), sep='\\n')"
    files = run(sys.executable, "-c", code, env={"PYTHONPATH": "site"}).stdout.splitlines()
    assert files == [str(Path("site/torchfoo/__init__.py").absolute())] * 2
    assert Path("site/torchfoo/py.typed").exists()


def test_private_apis_and_cuda_are_used_in_one_place():
    own = {
        node.attr
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    own |= {"_replace", "_asdict", "_exit"}  # public, despite their names
    found = []
    for path in (path for path in SOURCES if path.parent.name != "private"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                private = re.fullmatch(r"_[a-zA-Z]\w*", node.attr) and node.attr not in own
                if private or (ast.unparse(node) == "torch.cuda" and path.name != "devices.py"):
                    found.append(f"{module_name(path)}: {ast.unparse(node)}")
    assert found == []


@pytest.mark.slow
def test_a_missing_private_api_stops_only_its_own_feature():
    source = """
        del torch._C._distributed_c10d._dump_fr_trace_json, torch.TypedStorage._pickle_storage_type
        print(tfoo.parallelize(2)(str)("ran"))
        tfoo.save_checkpoint("last.pt", {})
    """
    done = run(sys.executable, write(source), check=False)
    assert re.search(r"Warning: .* doesn't support torch .*hang in.*_dump_fr_trace", done.stderr)
    assert re.search(r"LaunchError: .* doesn't support torch .*for checkpoints", done.stderr)
    assert done.stdout == "ran\n"


def test_every_private_api_of_torch_is_listed_and_is_there():
    groups = (*torch_apis.BY_FEATURE.values(), *torch_apis.UNCHECKED.values())
    listed = {word for names in groups for name in names for word in name.split(".")}
    text = (PACKAGE / "_system/private/pytorch.py").read_text()
    text = re.sub(r"from torchfoo.*", "", text)
    used = set(re.findall(r'[."](_[a-z]\w*[a-z]|_[A-Z][a-z]\w*)\b', text))
    # These are Python's own, or parts of longer names.
    assert used - listed == {"_getframe", "_cupti_monitor", "_hooks", "_is_fsdp_managed"}
    assert all(map(torch_apis.has, torch_apis.BY_FEATURE))


def test_help_explains_every_option():
    for name in set(tfoo.__all__) - {"dist"}:
        public = getattr(tfoo, name)
        methods = [v for k, v in vars(public).items() if k[0] != "_" and inspect.isfunction(v)]
        for each in (public, *methods):
            text, is_error = inspect.getdoc(each), name.endswith("Error")
            assert text, each
            names = (
                ()
                if is_error or name in ("Kept", "Results")
                else inspect.signature(each).parameters
            )
            missing = [n for n in names if n != "self" and not re.search(rf"\b{n}\b", text)]
            assert missing == [], each


def test_the_debug_log_has_each_stage_of_a_call(caplog):
    with caplog.at_level("DEBUG", "torchfoo"):
        tfoo.launch(tfoo.barrier, world_size=2)
    story = "chose a Sup.*an agent on.*gets ranks 0, 1, on the"
    story += ".*rank 1 has unpacked.*has returned.*ending the ranks.*leaves the group.*code 0"
    assert re.search(story, caplog.text, re.DOTALL), caplog.text


@pytest.mark.cpu
def test_with_no_handler_the_debug_log_goes_to_stderr(caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchfoo"), "propagate", False)
    with caplog.at_level("DEBUG", "torchfoo"):
        tfoo.parallelize(1)(int)()
    assert capsys.readouterr().err.startswith("torchfoo: chose a ")


@pytest.mark.slow
def test_the_benchmark_of_private_modules_ends_with_its_result():
    """The script uses internals that may move, and `benchmarks/run.py` reads only its last line."""
    output = run(sys.executable, ROOT / "benchmarks/packing.py").stdout
    assert json.loads(output.splitlines()[-1])["500 modules"]["later calls"] > 0
