"""A rank on another host imports the caller's version of the user's own modules.

The caller lists each package's modules, with a digest of each. Where the host has the same file, it
is imported as usual. Otherwise its source is fetched, and stays in memory.
"""

import linecache
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from typing import Any, NamedTuple

from torchfoo._payload.pickling import scripts
from torchfoo._protocol.messages import ListModules, ReadSource, UserModule
from torchfoo._rank.process import RankConnection
from torchfoo._system.private import cpython

NOT_SENT = (
    "torchfoo sends other hosts only your own Python source: no data files, compiled extensions or "
    "installed packages. Put those on each host."
)
_SCRIPT = "torchfoo_script"  # the module by which spawned children find a script that was sent

finder: "Finder | None" = None


class _Loader(SourceFileLoader):
    """This loader loads the file `in_caller` from the caller, as if it were at `path`."""

    def __init__(self, name: str, path: str, in_caller: str, connection: RankConnection) -> None:
        super().__init__(name, path)
        self._in_caller = in_caller
        self._connection = connection
        self._source: bytes | None = None

    def path_stats(self, path: str) -> Any:
        """Raise `OSError`, which disables bytecode caching."""
        raise OSError  # so that no bytecode is read or written

    def get_data(self, path: str) -> bytes:
        """Return a file's bytes, fetching the module's own source from the caller."""
        if path != self.path:
            return super().get_data(path)
        if self._source is None:
            skipped_file = f"{socket.gethostname()}:{path}" if os.path.exists(path) else None
            self._source = self._connection.ask(ReadSource(self._in_caller, skipped_file))
        if self._source is None:
            raise ImportError(f"the caller didn't send {self._in_caller}")
        linecache.cache[path] = 0, None, decode_source(self._source).splitlines(True), path
        return self._source


class _Folder(NamedTuple):
    """This finder stands in for a package folder that the host lacks, for `pkgutil` to list."""

    list_modules: Callable[[], dict[str, UserModule]]

    def find_spec(self, name: str, target: Any = None) -> None:
        """Find nothing, since `Finder` locates the modules."""

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each module's name, and whether it is a package."""
        for stem, module in sorted(self.list_modules().items()):
            if module.path and stem != "__init__":
                yield prefix + stem, module.folders is not None


class Finder:
    """This finder locates the caller's version of each of the user's own modules.

    It comes first in `sys.meta_path`, in a rank and in every child that the rank spawns.
    """

    def __init__(self, connection: RankConnection, script: tuple[str, bytes] | None = None) -> None:
        global finder
        self._connection = connection
        self._script = script
        self._listings: dict[ListModules, dict[str, UserModule]] = {}
        self._current: set[ListModules] = set()  # those that were asked for during this call
        self._folders: dict[str, list[str]] = {}  # by package: where the caller has it
        finder = self
        sys.meta_path.insert(0, finder)
        cpython.edit_spawn_data(self._prepare_child)

    def __reduce__(self) -> tuple[Any, ...]:
        return Finder, (self._connection, self._script)

    def _prepare_child(self, start: dict[str, Any]) -> None:
        start["torchfoo"] = self  # unpickling it installs it
        if self._script and start.pop("init_main_from_path", None):
            start["init_main_from_name"] = _SCRIPT

    def invalidate_caches(self) -> None:
        """Mark the caller's module listings as out of date."""
        self._current.clear()

    def script_loader(self, path: str, digest: bytes) -> SourceFileLoader:
        """Return a loader for the script, which fetches it unless this host has the same file."""
        if scripts.digest_of(path) == digest:
            return SourceFileLoader("__main__", path)
        self._script = path, digest
        return _Loader("__main__", path, path, self._connection)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of the caller's version of a module, or else of this host's."""
        if name == _SCRIPT and self._script:
            file = self._script[0]
            return spec_from_file_location(
                name, file, loader=_Loader(name, file, file, self._connection)
            )
        package, _, stem = name.rpartition(".")
        folders = _user_paths(
            [*self._folders.get(package, ()), *(sys.path if path is None else path)]
        )
        if package and not folders:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        host_spec = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        is_installed = bool(
            host_spec
            and host_spec.origin
            and not (host_spec.has_location and _user_paths([host_spec.origin]))
        )
        in_caller = self._list(ListModules(package, folders), may_be_old=is_installed).get(stem)
        if not in_caller or (is_installed and not in_caller.hides_installed):
            return host_spec
        self._folders[name] = in_caller.folders or []
        for folder in self._folders[name]:
            if not os.path.isdir(folder):
                question = ListModules(name, (folder,))
                sys.path_importer_cache[folder] = _Folder(partial(self._list, question, False))
        return self._choose(name, None if is_installed else host_spec, in_caller)

    def _list(self, question: ListModules, may_be_old: bool) -> dict[str, UserModule]:
        if not (question in self._current or (may_be_old and question in self._listings)):
            listing = self._connection.ask(question)
            if listing is None:  # the call is being stopped
                return {}
            self._listings[question] = listing
            self._current.add(question)
        return self._listings[question]

    def _choose(
        self, name: str, host_spec: ModuleSpec | None, in_caller: UserModule
    ) -> ModuleSpec | None:
        if in_caller.path is None:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = in_caller.folders
            return host_spec or spec
        file = in_caller.path
        folders = in_caller.folders
        if not (host_spec and host_spec.origin):
            scripts.only_in_caller.add(name)
        elif scripts.digest_of(host_spec.origin) == in_caller.digest:
            return host_spec
        elif os.path.basename(host_spec.origin) == os.path.basename(file):
            # Its data may lie beside it.
            file = host_spec.origin
            folders = host_spec.submodule_search_locations
        loader = _Loader(name, file, in_caller.path, self._connection)
        return spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders
        )


def _user_paths(paths: Iterable[object]) -> tuple[str, ...]:
    texts = (path for path in paths if isinstance(path, str))
    return tuple(dict.fromkeys(p for p in texts if not scripts.is_installed(os.path.abspath(p))))
