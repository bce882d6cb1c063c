"""An object as pieces to transfer: its pickle, then its tensors' and arrays' memory, uncopied."""

import io
import pickle
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from torchfoo._cluster.devices import CPU, as_tensor
from torchfoo._errors import warn
from torchfoo._group.helpers import current_device
from torchfoo._group.transfer import Piece
from torchfoo._private import torch_state, torch_tensors

Layout = list[tuple[int, str | None]]  # each piece's size and, for a tensor's, its type of device


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.storages: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self.need_grad: dict[int, torch.Tensor] = {}
        self.in_modules: set[int] = set()

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            storage, dtype = torch_tensors.untyped(obj)
            identity = torch_tensors.storage_identity(storage)  # tied tensors stay tied
            return self.storages.setdefault(identity, (len(self.storages), storage))[0], dtype
        if isinstance(obj, torch.nn.Module):
            self.in_modules.update(map(id, obj.parameters(recurse=False)))
        elif isinstance(obj, torch.Tensor) and obj.requires_grad and torch.is_grad_enabled():
            self.need_grad[id(obj)] = obj
        return None


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, key: Any) -> Any:
        index, dtype = key
        return torch_tensors.typed(self.tensors[index].untyped_storage(), dtype)


def to_pieces(obj: object, watch_leaves: bool) -> tuple[list[Piece], Layout]:
    """The copy of a tensor that was computed with gradients will warn if a gradient reaches it.

    So will a leaf's with `watch_leaves`, but not a module's parameter: its copy may be trained.
    """
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, buffers)
    pickler.dump(obj)
    loose = [t for key, t in pickler.need_grad.items() if key not in pickler.in_modules]
    pickler.dump([tensor for tensor in loose if watch_leaves or not tensor.is_leaf])
    pieces: list[Piece] = [memoryview(file.getvalue()), *(buffer.raw() for buffer in buffers)]
    pieces += [as_tensor(storage) for _, storage in pickler.storages.values()]
    return pieces, [(len(p), None if isinstance(p, memoryview) else p.device.type) for p in pieces]


def allocate(layout: Layout) -> list[Piece]:
    """Room for another rank's pieces. What was on its GPU goes to this rank's device."""
    return [
        torch.empty(size, dtype=torch.uint8, device=CPU if kind == "cpu" else current_device())
        if kind
        else memoryview(bytearray(size))
        for size, kind in layout
    ]


def from_pieces(pieces: list[Any]) -> Any:
    """Takes the pickle out of `pieces`, to free it early."""
    buffers = [piece for piece in pieces[1:] if isinstance(piece, memoryview)]
    unpickler = _Unpickler(io.BytesIO(pieces.pop(0)), buffers=buffers)
    unpickler.tensors = pieces[len(buffers) :]
    obj = unpickler.load()
    for tensor in unpickler.load():
        tensor.register_hook(_warn_of_lost_gradient)
    torch_state.release_sparse_tensors()
    return obj


@unserializable_hook  # type: ignore[untyped-decorator]
def _warn_of_lost_gradient(gradient: torch.Tensor) -> None:
    warn(
        "a gradient stops at a copy that all_gather or broadcast made, and never reaches the "
        "original tensor. Use all_concat on the tensor, which passes gradients back, or .detach() "
        "it first"
    )
