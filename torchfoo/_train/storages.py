"""This module pickles an object without its tensors' memory, for collectives and checkpoints."""

import pickle
from typing import Any

import torch

from torchfoo._system.private import pytorch


class StoragePickler(pickle.Pickler):
    """This pickler lists each storage once, so that tied tensors stay tied.

    A subclass says how the pickle names a storage.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.storages: list[torch.UntypedStorage] = []
        self._indices: dict[int, int] = {}  # by identity

    def name_storage(self, storage: Any, index: int) -> Any:
        """Return what the pickle has in the place of this storage, which may be a typed one."""
        raise NotImplementedError

    def persistent_id(self, obj: Any) -> Any:
        """Record a storage and return its name, or return `None` for any other object."""
        if not isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            return None
        storage, _ = pytorch.untyped(obj)
        identity = pytorch.storage_identity(storage)
        if identity not in self._indices:
            self._indices[identity] = len(self.storages)
            self.storages.append(storage)
        return self.name_storage(obj, self._indices[identity])
