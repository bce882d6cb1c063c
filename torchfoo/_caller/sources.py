"""This module serves the user's own Python source to ranks that import it on other hosts."""

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from torchfoo._payload.pickling import scripts
from torchfoo._protocol.messages import ListModules, UserModule


def list_modules(question: ListModules) -> dict[str, UserModule]:
    """Return the user's modules in a package, by the last part of their names.

    Nothing is imported.
    """
    prefix = f"{question.package}." if question.package else ""
    folders = [os.path.abspath(folder) for folder in question.folders]
    specs = {stem: PathFinder.find_spec(stem, folders) for stem in _stems_in(folders)}
    for name, module in sys.modules.copy().items():  # what the caller has imported is what counts
        stem = name.removeprefix(prefix)
        if name.startswith(prefix) and "." not in stem and stem != "__main__":
            specs[stem] = getattr(module, "__dict__", {}).get("__spec__")
    found = {stem: _describe(spec, not prefix) for stem, spec in specs.items() if spec}
    return {stem: module for stem, module in found.items() if module}


def _stems_in(folders: list[str]) -> set[str]:
    stems = set()
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            stems |= {e.name for e in entries if e.name.endswith(".py") or e.is_dir()}
    return set(filter(str.isidentifier, (stem.removesuffix(".py") for stem in stems)))


def _describe(spec: ModuleSpec, is_top_level: bool) -> UserModule | None:
    locations = spec.submodule_search_locations
    folders = None if locations is None else [f for f in locations if not scripts.is_installed(f)]
    if spec.origin is None:  # a package with no `__init__.py`
        return UserModule(None, b"", folders, False) if folders else None
    if not spec.origin.endswith(".py") or scripts.is_installed(spec.origin):
        return None
    hides = is_top_level and _hides_installed(spec)
    return UserModule(spec.origin, scripts.digest_of(spec.origin), folders, hides)


def _hides_installed(spec: ModuleSpec) -> bool:
    first = PathFinder.find_spec(spec.name)
    installed = [entry for entry in scripts.search_path(whole=True) if scripts.is_installed(entry)]
    return bool(
        first and first.origin == spec.origin and PathFinder.find_spec(spec.name, installed)
    )


def is_user_package(name: str) -> bool:
    """Return whether a module's top-level package is the user's own code."""
    spec = PathFinder.find_spec(name.partition(".")[0])
    return bool(spec and scripts.is_user_file(spec.origin))


def read(path: str) -> bytes | None:
    """Return a file's contents, or `None` if it can't be read."""
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
