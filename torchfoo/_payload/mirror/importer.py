"""A rank, or the control process, imports the user's modules."""

import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourcelessFileLoader

import numpy
import torch

from torchfoo._errors import debug
from torchfoo._payload.mirror.changes import ImportRequest
from torchfoo._payload.pickling import scripts
from torchfoo._train import seeds


class Importer:
    """The importer imports each module once, and again when the caller has reloaded it."""

    def __init__(self) -> None:
        self.lacking: dict[str, Exception] = {}  # the modules that this host doesn't have
        self._numbers: dict[str, int] = {}

    def import_modules(self, request: ImportRequest) -> dict[str, Exception]:
        """Import the new modules, and return the errors of those that have failed."""
        importlib.invalidate_caches()
        new = [name for name, n in request.modules.items() if self._numbers.get(name) != n]
        with _same_draws(request.seed):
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
                lack = import_if_present(name, again=name in self._numbers)
            except Exception as error:
                errors[name] = error
                continue
            self._numbers[name] = request.modules[name]
            if lack:
                self.lacking[name] = lack
        return errors


def import_if_present(name: str, again: bool = False) -> Exception | None:
    """Import a module. If this host lacks it or what it needs, return the error instead.

    A host needn't have all that the caller uses. A call that needs the module raises that error.
    """
    try:
        module = importlib.import_module(name)
        if again:
            importlib.reload(module)
    except SyntaxError:
        if not _import_bytecode(name):
            raise
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not any(f"{name}.".startswith(f"{e}.") for e in (missing, *scripts.only_in_caller)):
            raise
        debug("passing over the module %s", name, exc_info=True)
        return error
    return None


def _import_bytecode(name: str) -> bool:
    """Import a file that is being edited from the bytecode that an earlier import has cached."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.cached and os.path.exists(spec.cached)):
        return False
    code = SourcelessFileLoader(name, spec.cached).get_code(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(code, vars(module))  # type: ignore[arg-type]
    package, _, stem = name.rpartition(".")
    if package:
        setattr(sys.modules[package], stem, module)
    return True


@contextmanager
def _same_draws(seed: int) -> Iterator[None]:
    """Give the imports the same random numbers in the ranks and in the control process.

    Otherwise a coin that falls alike in the caller and the control would pass for a rank's own.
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
