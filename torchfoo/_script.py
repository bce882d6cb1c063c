"""The user's code: what a rank can import, and what has to be sent to it."""

import ast
import dis
import functools
import inspect
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from . import _private

_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(__file__),
    )
)

stand_ins: dict[str, ModuleType] = {}  # in a rank: the modules that hold the caller's scripts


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
    if spec is None or _private.is_importing(module):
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


def module_globals(func: object) -> Iterator[tuple[str, str, Any]]:
    """The globals that an importable function uses, itself or through its module's other code.

    A rank's own import would miss whatever the caller has changed since.
    """
    while isinstance(func, functools.partial) or inspect.ismethod(func):
        func = func.func if isinstance(func, functools.partial) else func.__func__
    root = inspect.unwrap(func) if isinstance(func, FunctionType) else None
    module = home(root) if isinstance(root, FunctionType) else None
    if module is None or is_script(module.__name__):
        return
    seen: set[str] = set()
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, type) and item.__module__ == module.__name__:
            pending += (value for value in vars(item).values() if not isinstance(value, type))
        elif isinstance(item, FunctionType) and home(item := inspect.unwrap(item)) is module:
            for name, value in used_globals(item).items():
                if name not in seen:
                    seen.add(name)
                    pending.append(value)
                    yield module.__name__, name, value


def side_effect_imports() -> list[str]:
    """The user's own modules, and installed ones that the script imports but never mentions."""
    main = vars(sys.modules["__main__"])
    cells = main.get("_ih") or ["".join(linecache.getlines(main.get("__file__") or ""))]
    scans = [_scan(cell) for cell in cells]
    mentioned = {word for _, words in scans for word in words}
    unused = {module for imports, _ in scans for module, word in imports if word not in mentioned}
    modules = sys.modules.copy()
    return [
        name
        for name, module in modules.items()
        if (name in unused or _is_users(name, module)) and not is_script(name)
    ]


def _is_users(name: str, module: object) -> bool:
    loader = vars(module).get("__loader__") if type(module) is ModuleType else None
    return type(loader) is SourceFileLoader and loader.name == name and _is_users_file(loader.path)


@functools.cache
def _is_users_file(path: str) -> bool:
    return not is_installed(path)


@functools.lru_cache(maxsize=4096)
def _scan(source: str) -> tuple[list[tuple[str, str]], set[str]]:
    """A source's imports, each with the word that using it takes, and the words it has."""
    imports, words = [], set()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell that failed
        return [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(a.name, a.asname or a.name.rpartition(".")[2]) for a in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                word = alias.asname or alias.name
                imports += [(node.module, word), (f"{node.module}.{alias.name}", word)]
        elif isinstance(node, ast.Name | ast.Attribute):
            words.add(node.id if isinstance(node, ast.Name) else node.attr)
    return imports, words


def search_path(whole: bool) -> list[str]:
    """`sys.path` for a rank: all of it, or for another interpreter the user's own folders."""
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return folders if whole else [f for f in folders if os.path.isdir(f) and not is_installed(f)]
