"""A rank, or the control process, imports the user's modules."""

import importlib
import importlib.util
import os
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from typing import Any

import numpy
import torch

from torchfoo._errors import debug
from torchfoo._payload.mirror.changes import ImportRequest
from torchfoo._payload.pickling import scripts
from torchfoo._train import seeds


class Importer:
    """The importer imports each module once, and again when the caller has reloaded it."""

    def __init__(self) -> None:
        self.missing: dict[str, Exception] = {}  # the modules that this host doesn't have
        self._numbers: dict[str, int] = {}

    def import_modules(self, request: ImportRequest) -> dict[str, Exception]:
        """Import the new modules, and return the errors of those that have failed."""
        importlib.invalidate_caches()
        new = [name for name, n in request.modules.items() if self._numbers.get(name) != n]
        with _same_random_numbers(request.seed):
            errors = self._import_all(new, request)
            # Modules that import each other may do so only if the right one comes first.
            circular = [n for n, e in errors.items() if isinstance(e, ImportError | AttributeError)]
            if circular and len(errors) < len(new):
                errors = {name: error for name, error in errors.items() if name not in circular}
                errors |= self._import_all(circular, request)
        return errors

    def _import_all(self, names: list[str], request: ImportRequest) -> dict[str, Exception]:
        errors = {}
        for name in names:
            try:
                import_error = import_if_present(name, again=name in self._numbers)
            except Exception as error:
                errors[name] = error
                continue
            self._numbers[name] = request.modules[name]
            if import_error:
                self.missing[name] = import_error
        return errors


def import_if_present(name: str, again: bool = False) -> Exception | None:
    """Import a module. If this host lacks it or what it needs, return the error instead.

    A host needn't have all that the caller uses. A call that needs the module raises that error.
    """
    try:
        if not (again or name in sys.modules) and _has_outdated_bytecode(name):
            _import_edited(name)
        module = importlib.import_module(name)
        if again:
            importlib.reload(module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not any(f"{name}.".startswith(f"{e}.") for e in (missing, *scripts.only_in_caller)):
            raise
        debug("skipping the module %s", name, exc_info=True)
        return error
    return None


def _has_outdated_bytecode(name: str) -> bool:
    """Return whether the module's file has been edited since an import cached its bytecode."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin and spec.cached and type(spec.loader) is SourceFileLoader):
        return False
    with suppress(OSError), open(spec.cached, "rb") as file:
        source = os.stat(spec.origin)
        # The header's layout is that of https://peps.python.org/pep-0552/.
        return file.read(16)[4:] != struct.pack("<3I", 0, int(source.st_mtime), source.st_size)
    return False


def _import_edited(name: str) -> None:
    """Import a module from its file or else, as in the middle of an edit, from its old bytecode."""
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # other ranks need it too
    try:
        importlib.import_module(name)
        return
    except Exception:
        debug("the edited module %s fails, so its bytecode is used", name, exc_info=True)
    finally:
        sys.dont_write_bytecode = was_off
    spec: Any = importlib.util.find_spec(name)
    code = SourcelessFileLoader(name, spec.cached).get_code(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(code, vars(module))  # type: ignore[arg-type]
    package, _, stem = name.rpartition(".")
    if package:
        setattr(sys.modules[package], stem, module)


@contextmanager
def _same_random_numbers(seed: int) -> Iterator[None]:
    """Give the imports the same random numbers in the ranks and in the control process.

    Otherwise a draw that happens to match in the caller and the control would look per-rank.
    """
    saved = seeds.SavedState()
    torch.default_generator.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    random.seed(seed)
    random.gauss(0, 1)  # this leaves a second number in the state, until the next seeding
    try:
        yield
    finally:
        if random.getstate()[2] is None:  # an import has seeded `random`, which must last
            saved.state = saved.state._replace(python=random.getstate())
        saved.restore()
