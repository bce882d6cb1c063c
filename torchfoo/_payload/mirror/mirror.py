"""This module caches facts about the caller's process, which all sets of ranks share."""

import os
import sys
import threading
from typing import Any

from torchfoo._payload.mirror.changes import Change
from torchfoo._payload.mirror.patches import Patches, RunningCode, library_settings
from torchfoo._payload.mirror.random_state import CudaState
from torchfoo._payload.mirror.unreferenced import UnreferencedDefinitions
from torchfoo._payload.pickling import scripts


class Mirror:
    """The one instance, `MIRROR`, caches what is known about the caller's process.

    A thread holds `lock` for as long as it packs a call.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.code = RunningCode()
        self.cuda = CudaState()
        self.unreferenced: dict[str, UnreferencedDefinitions] = {}  # by script
        self._patches: Patches | None = None
        self._specs: dict[str, Any] = {}
        self._listed: object = None  # the state of `sys.modules` when `_specs` was made
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))

    def user_modules(self) -> dict[str, Any]:
        """Return the `__spec__` of each module of the user's, in the order that they finished.

        The same dict is returned until the set of modules changes.
        """
        state = len(sys.modules), next(reversed(sys.modules))
        if state == self._listed and all(map(_is_loaded, self._specs.values())):
            return self._specs
        own = [name for name in list(sys.modules) if scripts.is_user_module(name, finished=True)]
        specs = {name: sys.modules[name].__spec__ for name in own if scripts.is_user_module(name)}
        self._listed = state if len(specs) == len(own) else None  # an import may be under way
        if list(map(id, specs.values())) != list(map(id, self._specs.values())):
            self._specs = specs
        return self._specs

    def patches(self, namespaces: list[dict[str, Any]]) -> list[Change]:
        """Return the user's patches of installed modules, and the settings of libraries."""
        if not (self._patches and self._patches.are_current()):
            own = [vars(sys.modules[name]) for name in self._specs]
            self._patches = Patches(self.code, namespaces + own)
        return [*self._patches.found, *library_settings()]


def _is_loaded(spec: Any) -> bool:
    return getattr(sys.modules.get(spec.name), "__spec__", None) is spec


MIRROR = Mirror()
