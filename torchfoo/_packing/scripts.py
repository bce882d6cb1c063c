"""The user's code: what a rank can import, and what has to be sent to it."""

import ast
import dis
import functools
import linecache
import os
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from torchfoo._private import cpython

_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)

stand_ins: dict[str, ModuleType] = {}  # in a rank: the modules that hold the caller's scripts
in_started_rank = False  # torchfoo started this process, so it has not run the script


def enter_rank() -> None:
    global in_started_rank
    in_started_rank = True


@functools.cache
def is_installed(path: str) -> bool:
    """Whether a file or folder is part of the Python installation, rather than the user's."""
    path = os.path.join(path, "")
    return path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path


def is_script(name: str) -> bool:
    """Whether a rank must not, or can't, import this module.

    Beside `__main__`, those are a module whose import is making the call, one that pytest or
    a path loaded, and one that the user registered with cloudpickle.
    """
    if name == "__main__" or name in stand_ins:
        return True
    module = sys.modules.get(name)
    if type(module) is not ModuleType:
        return False
    if any(f"{name}.".startswith(f"{n}.") for n in cloudpickle.list_registry_pickle_by_value()):
        return True
    file, spec = vars(module).get("__file__"), module.__spec__
    if not file or not file.endswith(".py") or is_installed(file):
        return False
    if spec is None or cpython.is_importing(module):
        return True
    stem = file.removesuffix(".py").removesuffix(f"{os.sep}__init__")
    named_for_file = os.path.basename(stem) == name.rpartition(".")[2]
    return type(spec.loader).__name__ == "AssertionRewritingHook" or not named_for_file


def stand_in(name: str, attributes: dict[str, Any]) -> ModuleType:
    """In a rank, the module in which the caller's script `name` lives on."""
    if name not in stand_ins:
        module = stand_ins[name] = sys.modules[name] = ModuleType(name)
        vars(module).update(attributes)
        # multiprocessing runs a script again in spawned children, unless its spec has this name.
        package = attributes.get("__package__")
        module.__spec__ = ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    return stand_ins[name]


def home(func: FunctionType) -> ModuleType | None:
    """The module whose namespace a function runs in."""
    module = sys.modules.get(func.__globals__.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is func.__globals__ else None


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    names = [
        i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    nested = (_global_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return list(dict.fromkeys([*names, *(name for group in nested for name in group)]))


def used_globals(func: FunctionType) -> dict[str, Any]:
    return {n: func.__globals__[n] for n in _global_names(func.__code__) if n in func.__globals__}


class _Scan(NamedTuple):
    imports: list[tuple[str, str]]  # each with the word that using it takes
    words: set[str]
    assignments: list[list[str]]  # the dotted names that are assigned to, or into


@functools.lru_cache(maxsize=4096)
def _scan(source: str) -> _Scan:
    scan = _Scan([], set(), [])
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell that failed
        return scan
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            scan.imports.extend((a.name, a.asname or a.name.rpartition(".")[2]) for a in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                word = alias.asname or alias.name
                scan.imports.extend([(node.module, word), (f"{node.module}.{alias.name}", word)])
        elif isinstance(node, ast.Name | ast.Attribute):
            scan.words.add(node.id if isinstance(node, ast.Name) else node.attr)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            scan.assignments.append(ast.unparse(node).partition("[")[0].split("."))
    return scan


def _scans() -> list[_Scan]:
    main = vars(sys.modules["__main__"])
    cells = main.get("_ih") or ["".join(linecache.getlines(main.get("__file__") or ""))]
    return list(map(_scan, cells))


def assignments() -> list[list[str]]:
    return [steps for scan in _scans() for steps in scan.assignments]


def side_effect_imports() -> list[str]:
    """The user's own modules, and installed ones that the script imports but never mentions."""
    scans = _scans()
    mentioned = {word for scan in scans for word in scan.words}
    unused = {module for scan in scans for module, word in scan.imports if word not in mentioned}
    return [n for n in list(sys.modules) if is_users(n) or (n in unused and not is_script(n))]


def is_users(name: str) -> bool:
    """Whether this is a module of the user's own that a rank imports."""
    module = sys.modules.get(name)
    loader = vars(module).get("__loader__") if type(module) is ModuleType else None
    if type(loader) is not SourceFileLoader or loader.name != name:
        return False
    return not is_installed(loader.path) and not is_script(name)


def search_path(whole: bool) -> list[str]:
    """`sys.path` for a rank: all of it, or for another interpreter the user's own folders."""
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return folders if whole else [f for f in folders if os.path.isdir(f) and not is_installed(f)]
