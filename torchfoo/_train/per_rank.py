"""What is a rank's own, though it sits in the caller's objects: a share, the device, DDP's wrapper.

A call's state comes back from rank 0, and goes to every rank with the next call. These three would
then be rank 0's in all of them.
"""

import weakref
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchfoo._system.private import cpython

# In the caller, this very object stands for `current_device()`.
DEVICE = torch.device("cpu")

_unwrapped = weakref.WeakValueDictionary[int, torch.nn.Module]()  # in the caller, by id
_recording: list["Shares"] = []


class Shares:
    """What `shard` has given in one call. This keeps none of it alive for long."""

    def __init__(self) -> None:
        self._weak = weakref.WeakValueDictionary[int, Any]()
        self._strong: dict[int, Any] = {}  # a list takes no weak reference
        self._lengths: dict[int, int] = {}  # by the id of the whole
        self.ids: set[int] = set()  # a quick first test. It has those of dead ones too.

    @contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def add(self, whole: Sized, share: Sized) -> None:
        if len(share) == len(whole):
            return
        cpython.drop_unreferenced(self._strong)
        try:
            self._weak[id(share)] = share
        except TypeError:
            self._strong[id(share)] = share
        self._lengths[id(whole)] = len(share)
        self.ids.add(id(share))

    def is_share(self, value: object) -> bool:
        return id(value) in self._weak or id(value) in self._strong

    def is_share_of(self, whole: object, value: Any) -> bool:
        """By its length, which also shows a share that has been moved, as by `.to(device)`."""
        if id(whole) in self._lengths:
            with suppress(TypeError):
                return len(value) == self._lengths[id(whole)]
        return False


def note_share(whole: Sized, share: Sized) -> None:
    for shares in _recording:
        shares.add(whole, share)


def note_unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """In the caller: this module has come back in the place of its wrapper."""
    _unwrapped[id(module)] = module
    return module


def was_unwrapped(module: torch.nn.Module) -> bool:
    return id(module) in _unwrapped


class WrapperCheck:
    """In a rank: makes it an error to train these modules, until DDP has wrapped them again."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._modules = weakref.WeakValueDictionary({id(each): each for each in modules})

    @contextmanager
    def checking(self) -> Iterator[None]:
        if not self._modules:
            yield
            return
        with (
            register_module_module_registration_hook(self._on_submodule),
            register_optimizer_step_pre_hook(self._before_step),
        ):
            yield

    def _on_submodule(self, parent: torch.nn.Module, name: str, child: Any) -> None:
        if isinstance(parent, DistributedDataParallel):
            wrapped = set(map(id, child.parameters()))
            for key, module in list(self._modules.items()):
                if not wrapped.isdisjoint(map(id, module.parameters())):
                    del self._modules[key]

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        modules = list(self._modules.values())
        if not modules:
            return
        groups = optimizer.param_groups
        trained = {id(p) for group in groups for p in group["params"] if p.grad is not None}
        for module in modules:
            # FSDP2 replaces the parameters with those of another class, and averages by itself.
            plain = [p for p in module.parameters() if type(p) is torch.nn.Parameter]
            if not trained.isdisjoint(map(id, plain)):
                raise RuntimeError(
                    f"this {type(module).__name__} was stored in DDP's wrapper by an earlier call, "
                    "and has come back without it, so each rank would train a copy of its own. A "
                    "wrapper lasts for one call: call make_ddp in every call that trains."
                )
