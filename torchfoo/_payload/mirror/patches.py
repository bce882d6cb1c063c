"""The caller finds the user's patches of installed modules and classes, and libraries' settings.

Looking through everything that is installed would take 50 ms a call. So this finds the names that
the user's code mentions, and checks only those attributes for patches.
"""

import dis
import inspect
import operator
import re
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torchfoo._errors import warn
from torchfoo._payload.mirror.changes import Change, cannot_pickle
from torchfoo._payload.mirror.inspection import Path
from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._system.private import cpython, libraries

_STORE_ATTR = dis.opmap["STORE_ATTR"]
_SETTERS = {"setattr", "patch"}
_LEFT_ALONE = ("sys", "torchfoo")  # `sys` holds each process's own streams and hooks


class RunningCode:
    """This collects what the user's code mentions, assigns and imports, from each call's stack."""

    def __init__(self) -> None:
        self.words: set[str] = set()  # every name and short string
        self.assigned: set[tuple[str, str]] = set()  # each `owner.name = ...`
        # The names that it may set on any owner, through a local variable or with `setattr`.
        self.settable: set[str] = set()
        self._imported: dict[tuple[str, str], None] = {}  # by `__main__`: a module, and its word
        self._used: set[str] = set()  # the words that `__main__` uses
        self._read = weakref.WeakValueDictionary[int, CodeType]()
        self._cells_read = 0
        self._unused: tuple[object, list[str]] = None, []  # the last `side_effect_imports`

    def read_stack(self) -> list[dict[str, Any]]:
        """Read the user's code that is running, and return its namespaces, the script's first."""
        main = None
        namespaces = {}
        frame: FrameType | None
        for frame in (inspect.currentframe(), cpython.main_frame()):
            while frame:
                code = frame.f_code
                namespace = frame.f_globals
                frame = frame.f_back
                if scripts.is_installed(code.co_filename) or code.co_filename.startswith("<frozen"):
                    continue
                is_main = namespace.get("__name__") == "__main__"
                if is_main and main is None and code.co_name == "<module>":
                    main = namespace  # under cProfile, it isn't that of the module `__main__`
                namespaces[id(namespace)] = namespace
                if id(code) not in self._read:
                    self._read_code(code, is_main)
                    self._read[id(code)] = code
        main = main or vars(sys.modules["__main__"])
        self._read_cells(libraries.notebook_cells(main))
        return [main, *namespaces.values()]

    def read_functions(self, functions: list[CodeType]) -> None:
        """Read a module's functions. Its top level is skipped, since a rank's import runs that."""
        for code in functions:
            self.words.update(code.co_names)
            if _STORE_ATTR in code.co_code[::2] or not _SETTERS.isdisjoint(code.co_names):
                self._read_code(code, is_main=False)

    def _read_cells(self, cells: list[str]) -> None:
        is_new_history = self._cells_read > len(cells)
        first_unread = 0 if is_new_history else self._cells_read
        for cell in cells[first_unread:]:
            if re.search(r"\bimport\b|\.\w+ *=[^=]", cell):
                with suppress(SyntaxError, ValueError):  # a cell that failed
                    self._read_code(compile(cell, "<cell>", "exec"), is_main=True)
            else:  # compiling thousands would take a second
                found = re.findall(r"[^\W\d]\w*", cell)
                self.words.update(found)
                self._used.update(found)
        self._cells_read = len(cells)

    def _read_code(self, code: CodeType, is_main: bool) -> None:
        self.words.update(scripts.words_in(code))
        for part in scripts.nested_code(code):
            last = ""  # the name that was loaded last, which owns an attribute that is stored
            module = member = ""  # of the import statement that this is in
            if not _SETTERS.isdisjoint(part.co_names):
                tuples = (each if type(each) is tuple else (each,) for each in part.co_consts)
                texts = (each for constants in tuples for each in constants if type(each) is str)
                names = {text.rpartition(".")[2] for text in texts}
                self.settable |= names
                self.words |= names
            for instruction in dis.get_instructions(part):
                name = instruction.opname
                word = instruction.argval
                if name == "STORE_ATTR":
                    self.assigned.add((last, word))
                    if last != "self":
                        self.settable.add(word)
                elif name == "IMPORT_NAME" and is_main:
                    module = word
                    member = ""
                elif name == "IMPORT_FROM":
                    member = word
                elif name.startswith("STORE_") and module and isinstance(word, str):
                    # `import a.b` binds `a`, but only a mention of `b` uses it.
                    if module.startswith(f"{word}."):
                        word = module.rpartition(".")[2]
                    self._imported |= {(module, word): None, (f"{module}.{member}", word): None}
                elif name.startswith("LOAD_"):
                    last = word if isinstance(word, str) else ""
                    module = ""
                    if is_main and name != "LOAD_CONST":
                        self._used.add(last)

    def side_effect_imports(self) -> list[str]:
        """Return the installed modules that the script imports but never uses, such as plug-ins."""
        sizes = len(self._imported), len(self._used), len(sys.modules)
        if sizes != self._unused[0]:
            unused = dict.fromkeys(n for n, word in self._imported if word not in self._used)
            found = [n for n in unused if n in sys.modules and not scripts.is_users(n)]
            self._unused = sizes, found
        return self._unused[1]


class Patches:
    """This is the result of one search for patches, valid until something that it read changes."""

    def __init__(self, code: RunningCode, namespaces: list[dict[str, Any]]) -> None:
        self._code = code
        self._tables: list[Mapping[str, Any]] = []  # the namespaces that were searched
        self._names: list[str] = []  # those that were found in them
        self._homes: list[Mapping[str, Any]] = []  # the namespace of each name
        pending = [item for namespace in namespaces for item in list(namespace.items())]
        pending += [(name, sys.modules[name]) for name in code.words & sys.modules.keys()]
        found = {}
        seen = set()
        while pending:
            word, owner = pending.pop()
            if (word, id(owner)) in seen:
                continue
            path = _path_of(owner)
            if not path:
                continue
            seen.add((word, id(owner)))
            table = object.__getattribute__(owner, "__dict__")
            self._tables.append(table)
            for name in code.words.intersection(table) - {"_"}:
                value = table[name]
                self._names.append(name)
                self._homes.append(table)
                pending.append((name, value))
                # If the assignment has never run, a rank only gets the value that it has anyway.
                is_assigned = (word, name) in code.assigned or (
                    name in code.settable and is_atom(value)
                )
                if is_assigned or scripts.is_user_code(value):
                    found[path, name] = Change(path, name, value)
        self.found = list(found.values())
        self._sizes = self._current_sizes()
        self._values = self._current_values()

    def _current_sizes(self) -> list[int]:
        code = self._code
        sized: list[Any] = [code.words, code.assigned, code.settable, sys.modules, *self._tables]
        return list(map(len, sized))

    def _current_values(self) -> list[Any]:
        try:
            return list(map(operator.getitem, self._homes, self._names))
        except KeyError:  # one has been deleted
            return [object()]

    def are_current(self) -> bool:
        """Return whether nothing that the search looked at has changed."""
        return self._sizes == self._current_sizes() and all(
            map(operator.is_, self._values, self._current_values())
        )


def _path_of(owner: Any) -> Path | None:
    """Return the path of an installed module or class, and `None` for anything else."""
    kind = type(owner)
    if issubclass(kind, ModuleType):
        path: Path = (object.__getattribute__(owner, "__dict__").get("__name__", ""),)
    elif issubclass(kind, type) and scripts.find_by_name(owner) is owner:
        path = (owner.__module__, *owner.__qualname__.split("."))
    else:
        return None
    name = path[0]
    if name not in sys.modules or name.partition(".")[0] in _LEFT_ALONE or scripts.is_users(name):
        return None
    return path


def sendable(found: list[Change], pickler: Pickler) -> list[Change]:
    """Return the patches that can be pickled, warn of the others, and prepare the pickler."""
    if found and not pickler.can_pickle(found):
        found = [change for change in found if _can_travel(change, pickler)]
    # `functools.wraps` gives a patch the name of the function that a rank still has there.
    patch_ids = {id(each.value) for each in found if _has_name_of_patched(each)}
    is_new = pickler.by_value
    pickler.by_value = lambda key: key in patch_ids or is_new(key)
    return found


def _can_travel(change: Change, pickler: Pickler) -> bool:
    if pickler.can_pickle(change):
        return True
    warn(cannot_pickle(change.name, change.value))
    return False


def _has_name_of_patched(change: Change) -> bool:
    is_named = type(change.value) is FunctionType and change.value.__name__ == change.accessor
    return is_named and scripts.is_user_code(change.value)


def library_settings() -> list[Change]:
    """Return the settings of the loaded libraries that `libraries.STATE` lists."""
    found = []
    for name in filter(sys.modules.__contains__, libraries.STATE):
        try:
            entries = list(libraries.STATE[name](sys.modules[name]))
        except (AttributeError, KeyError) as error:
            warn(f"the settings in {name} can't be read, and stay in the caller: {error!r}")
            continue
        for accessors, accessor, value in entries:
            found.append(Change((name, *accessors), accessor, value))
    return found
