"""The package's structure, its types, and the ways to install it."""

import ast
import graphlib
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run, write

# From the ground up. A module may import from its own layer and from those below.
LAYERS = {
    "ground": """_call _checks _culprit _environment _errors _globals _imports _launchers
        _messages _network _options _parcel _pickling _placement _private _random _reducers
        _script _settings _slurm _threads _wire""",
    "library": "_checkpoint _collectives _group _helpers _logs _progress",
    "host": "_agent _crew _debugger _process _rank _torchrun _uplink _warm",
    "caller": """_attempt _console _fleet _hosts _jobs _joined _link _peers _relay _rendezvous
        _report _run _screen _signals _verdict""",
    "face": "__init__ _api dist",
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("torchfoo")):
            module = (node.module or "").removeprefix("torchfoo").lstrip(".")
            yield from [module] if module else (alias.name for alias in node.names)


def test_imports_run_one_way():
    height = {name: n for n, names in enumerate(LAYERS.values()) for name in names.split()}
    graph = {path.stem: set(imports_of(path)) for path in (ROOT / "torchfoo").glob("*.py")}
    assert set(graph) == set(height)
    assert [(a, b) for a in graph for b in graph[a] if height[b] > height[a]] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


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
    """
    write("[mypy]\nfollow_imports = silent\n[mypy-torch.*]\nfollow_imports = skip", "mypy.ini", "")
    command = sys.executable, "-m", "mypy", write(source, prelude="")
    output = run(*command, env={"MYPYPATH": str(ROOT)}, check=False).stdout.replace("builtins.", "")
    assert 'Revealed type is "def (epochs: int, *, lr: float =) -> str"' in output
    assert 'Revealed type is "int"' in output
    assert 'Argument 1 to "bare" has incompatible type "int"' in output
    assert "Found 1 error" in output


@pytest.mark.parametrize("way", ["path", "wheel", "git"])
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
