"""The names in the user's running code. They tell where to look; what is there decides."""

import dis
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from torchfoo._pickling import scripts
from torchfoo._private import cpython, importing

words: set[str] = set()  # every name and short string in the user's code
assigned: dict[tuple[str, str], bool] = {}  # each `owner.name = ...`, and whether at top level
imported: dict[tuple[str, str], None] = {}  # `__main__`'s imports, with the word that uses each
used: set[str] = set()  # the words that `__main__` uses

_read: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_cells_read = 0


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=8192)
def global_names(code: CodeType) -> list[str]:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return list(dict.fromkeys(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")))


@functools.lru_cache(maxsize=8192)
def words_in(code: CodeType) -> frozenset[str]:
    parts = list(_nested(code))
    strings = [c for part in parts for c in part.co_consts if type(c) is str and len(c) < 100]
    names = [name for part in parts for name in part.co_names]
    return frozenset(names + re.findall(r"[^\W\d]\w*", " ".join(strings)))


def _read_code(code: CodeType, is_main: bool) -> None:
    """Add its words, assignments to attributes and imports to the tables above."""
    words.update(words_in(code))
    for part in _nested(code):
        last = ""  # the name that was loaded last, which owns an attribute that is stored
        module = member = ""  # of the import statement that this is in
        for step in dis.get_instructions(part):
            name, word = step.opname, step.argval
            if name == "STORE_ATTR":
                assigned[last, word] = assigned.get((last, word)) or part.co_name == "<module>"
            elif name == "IMPORT_NAME" and is_main:
                module, member = word, ""
            elif name == "IMPORT_FROM":
                member = word
            elif name.startswith("STORE_") and module and isinstance(word, str):
                # `import a.b` binds `a`, but only a mention of `b` uses it.
                word = module.rpartition(".")[2] if module.startswith(f"{word}.") else word
                imported.update({(module, word): None, (f"{module}.{member}", word): None})
            elif name.startswith("LOAD_"):
                last, module = word if isinstance(word, str) else "", ""
                if is_main and name != "LOAD_CONST":
                    used.add(last)


def read_stack() -> list[dict[str, Any]]:
    """Read the user's code that is running. Returns its namespaces, the script's first."""
    global _cells_read
    main, namespaces = None, {}
    frame: FrameType | None
    for frame in (inspect.currentframe(), cpython.main_frame()):
        while frame:
            code, namespace, frame = frame.f_code, frame.f_globals, frame.f_back
            if scripts.is_installed(code.co_filename) or code.co_filename.startswith("<frozen"):
                continue
            is_main = namespace.get("__name__") == "__main__"
            if is_main and main is None and code.co_name == "<module>":
                main = namespace  # under cProfile, it isn't that of the module `__main__`
            namespaces[id(namespace)] = namespace
            if id(code) not in _read:
                _read_code(code, is_main)
                _read[id(code)] = code
    main = main or vars(sys.modules["__main__"])
    cells = importing.notebook_cells(main)
    for cell in cells[_cells_read if _cells_read <= len(cells) else 0 :]:
        if re.search(r"\bimport\b|\.\w+ *=[^=]", cell):
            with suppress(SyntaxError, ValueError):  # a cell that failed
                _read_code(compile(cell, "<cell>", "exec"), is_main=True)
        else:  # compiling thousands would take a second
            words.update(found := re.findall(r"[^\W\d]\w*", cell))
            used.update(found)
    _cells_read = len(cells)
    return [main, *namespaces.values()]


def side_effect_imports() -> list[str]:
    """The installed modules that the script imports but never mentions, such as plug-ins."""
    unused = [name for name, word in imported if word not in used and name in sys.modules]
    return [name for name in dict.fromkeys(unused) if not scripts.is_own(name)]
