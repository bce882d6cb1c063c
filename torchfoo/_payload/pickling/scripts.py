"""This module tells the user's own code from installed code.

The user's code is of two kinds. A rank imports a *user module* itself. A *script* has to be sent,
and in the rank its definitions live in a *stand-in* module.
"""

import dis
import functools
import hashlib
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import cloudpickle

from torchfoo import _errors
from torchfoo._system.private import cpython, libraries

_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(_errors.__file__),  # torchfoo's own folder
    )
)

FINDS_GLOBALS = {"globals", "eval", "exec"}  # code that uses one of these may read any global

stand_ins: dict[str, ModuleType] = {}  # in a rank: the modules that hold the caller's scripts
only_in_caller: set[str] = set()  # in a rank: the modules that were sent, as its host has none
in_started_rank = False  # torchfoo started this process, so it has not run the script


def enter_rank() -> None:
    """Record that torchfoo started this process, which therefore hasn't run the script."""
    global in_started_rank
    in_started_rank = True


@functools.lru_cache(maxsize=8192)
def is_installed(path: str) -> bool:
    """Return whether a file or folder belongs to the Python installation, and not to the user."""
    path = os.path.join(path, "")
    if path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path:
        return True
    # `pip install --target` puts a library in any folder, with a record of its files beside it.
    return any(
        each.name in _installed_in(each.parent) for each in (Path(path), *Path(path).parents)
    )


def _installed_in(folder: Path) -> frozenset[str]:
    """Return the names of the files and folders that an installer has put in this folder."""
    try:
        return _read_records(folder, folder.stat().st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(maxsize=1024)
def _read_records(folder: Path, _modified: int) -> frozenset[str]:
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    names = (re.split("[/,]", line)[0] for record in records for line in record.splitlines())
    return frozenset(names) - {"", "..", "__pycache__"}


def origin(name: str) -> Literal["user", "installed"] | None:
    """Return whose file a loaded module, Python or compiled, came from, or `None` if no file."""
    if name in stand_ins:
        return "user"
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType):
        return None
    file = vars(module).get("__file__")
    if not file:
        return None
    if is_installed(file):
        return "installed"
    return "user"


def is_script(name: str, finished: bool = False) -> bool:
    """Return whether a rank must not, or can't, import this module.

    That is true of `__main__`, of a module loaded by pytest or from a path, and of one that the
    user registered with cloudpickle. Unless `finished` is set, it is also true of a module whose
    import is making the call.
    """
    if name == "__main__" or name in stand_ins:
        return True
    module = sys.modules.get(name)
    if type(module) is not ModuleType:
        return False
    for registered in cloudpickle.list_registry_pickle_by_value():
        if f"{name}.".startswith(f"{registered}."):
            return True
    file = vars(module).get("__file__")
    spec = vars(module).get("__spec__")
    if not file or not file.endswith(".py") or is_installed(file):
        return False
    if spec is None or (cpython.is_importing(module) and not finished):
        return True
    stem = file.removesuffix(".py").removesuffix(f"{os.sep}__init__")
    named_for_file = os.path.basename(stem) == name.rpartition(".")[2]
    return libraries.loaded_by_pytest(spec) or not named_for_file


def stand_in(name: str, attributes: dict[str, Any]) -> ModuleType:
    """Return this rank's module for the caller's script `name`, with `attributes` set."""
    if name not in stand_ins:
        stand_ins[name] = sys.modules[name] = ModuleType(name)
    module = stand_ins[name]
    vars(module).update(attributes)
    # multiprocessing runs a script again in spawned children, unless its spec has this name.
    # https://github.com/python/cpython/blob/v3.11.7/Lib/multiprocessing/spawn.py#L256
    package = module.__package__
    module.__spec__ = ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    return module


def namespace_of(name: str, main: dict[str, Any] | None) -> dict[str, Any]:
    """Return a module's globals, or an empty dict. `main` has the script's, in the caller."""
    if name == "__main__" and main:
        return main
    return getattr(sys.modules.get(name), "__dict__", {})


def home(func: FunctionType) -> ModuleType | None:
    """Return the module whose namespace a function runs in, or `None`."""
    module = sys.modules.get(func.__globals__.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is func.__globals__ else None


def find_by_name(obj: Any) -> Any:
    """Return what pickle would find under a function's or class's name."""
    found = sys.modules.get(obj.__module__)
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found


def is_user_file(path: object) -> bool:
    """Return whether the path names a Python file of the user's."""
    return isinstance(path, str) and path.endswith((".py", ".pyc")) and not is_installed(path)


def digest_of(path: str) -> bytes:
    """Return the SHA-1 of the file, or empty bytes if it can't be read."""
    with suppress(OSError):
        return hashlib.sha1(Path(path).read_bytes(), usedforsecurity=False).digest()
    return b""


def is_user_module(name: str, finished: bool = False) -> bool:
    """Return whether this is a user's module that a rank imports, or would once `finished`."""
    module = sys.modules.get(name)
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    if not (spec and spec.name == name and is_user_file(spec.origin)):
        return False
    return not is_script(name, finished)


def is_users(name: Any) -> bool:
    """Return whether a module's code is the user's, as a script or otherwise."""
    return isinstance(name, str) and (is_script(name) or is_user_module(name))


def is_user_code(value: Any) -> bool:
    """Return whether the value is a function, a class or a callable object of the user's."""
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return is_user_code(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return is_user_code(value.func)
    if kind is property:
        return is_user_code(value.fget)
    if kind is FunctionType and is_users(value.__globals__.get("__name__")):
        return True
    named = value if issubclass(kind, type | FunctionType) else kind
    return callable(value) and is_users(getattr(named, "__module__", None))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code object and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=8192)
def global_names(code: CodeType) -> list[str]:
    """Return the global names that must exist for the code to run."""
    return _operands(code, ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL"))


@functools.lru_cache(maxsize=8192)
def assigned_globals(code: CodeType) -> list[str]:
    """Return the global names that the code may assign or delete."""
    return _operands(code, ("STORE_GLOBAL", "DELETE_GLOBAL"))


@functools.lru_cache(maxsize=8192)
def sets_attributes(code: CodeType) -> bool:
    """Return whether the code may set or delete an attribute."""
    by_statement = _operands(code, ("STORE_ATTR", "DELETE_ATTR"))
    return bool(by_statement) or not words_in(code).isdisjoint({"setattr", "vars", "__dict__"})


def _operands(code: CodeType, operations: tuple[str, ...]) -> list[str]:
    instructions = (
        instruction for part in nested_code(code) for instruction in dis.get_instructions(part)
    )
    return list(
        dict.fromkeys(
            instruction.argval for instruction in instructions if instruction.opname in operations
        )
    )


@functools.lru_cache(maxsize=8192)
def words_in(code: CodeType) -> frozenset[str]:
    """Return the names that the code uses, and the words in its short strings."""
    parts = list(nested_code(code))
    strings = [c for part in parts for c in part.co_consts if type(c) is str and len(c) < 100]
    names = [name for part in parts for name in part.co_names]
    return frozenset(names + re.findall(r"[^\W\d]\w*", " ".join(strings)))


def search_path(whole: bool) -> list[str]:
    """Return `sys.path` for a rank: `whole`, or for another interpreter just the user's folders."""
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return folders if whole else [f for f in folders if os.path.isdir(f) and not is_installed(f)]


def is_from_script(obj: Any) -> bool:
    """Return whether a function or class comes from a script.

    A function's globals count too, since `functools.wraps` gives it another's `__module__`.
    """
    home = obj.__globals__.get("__name__", "") if type(obj) is FunctionType else obj.__module__
    return is_script(home) or (home != obj.__module__ and is_script(obj.__module__))
