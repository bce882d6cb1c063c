"""Track which modules and parameters are averaged, while the user goes on changing the model.

Everything is held weakly, and nothing is stored on a module, so a copy is an ordinary module.
Ranks refer to a parameter by a number that they have agreed on. Its index in a list won't do, since
a discarded model may be collected sooner in one rank than in another.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dense, is_dtensor, is_wrapper_subclass

Name = tuple[int, str]  # a model's number, and the path to a module or a tensor within it


def dead_reference() -> None:
    """Stand in for a weak reference whose object is gone."""


@dataclasses.dataclass(eq=False)
class ModelRecord:
    """A module that was passed to `make_ddp`.

    Attributes:
        number: Its index among the models, which is the same in all ranks.
        call: The call at whose end its averaging stops, or `None` if it goes on.
    """

    number: int
    call: object | None


@dataclasses.dataclass(eq=False, slots=True)
class Tracked:
    """A module or a parameter of a model.

    Attributes:
        is_averaged: This is false once torch's DDP or FSDP has taken it over.
        number: The ranks' shared id for this parameter. A new one gets it with its first gradient.
        averaged_gradient: A weak reference to the `.grad` that was last averaged.
    """

    ref: Callable[[], Any]
    model: ModelRecord
    name: Name
    is_averaged: bool = True
    number: int | None = None
    averaged_gradient: Callable[[], Any] = dead_reference


class Tracker:
    """The averaged modules and parameters, by their ids. It puts `hook` on each parameter."""

    def __init__(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._hook = hook
        self.modules: dict[int, Tracked] = {}
        self.parameters: dict[int, Tracked] = {}
        self.by_number: dict[int, Tracked] = {}
        self.uncompared: set[Tracked] = set()  # the new parameters, which may differ by rank
        self.own_storages = weakref.WeakSet[torch.UntypedStorage]()  # of the modules' buffers
        self.next_model_number = 0
        self._added: list[Tracked] = []  # since `find_additions` began

    def add_model(self, root: nn.Module, model: ModelRecord) -> None:
        """Track all of `root`. What an earlier model has tracked stays with that model."""
        self.next_model_number = model.number + 1
        self._set_averaged(root, True)
        self._add_module(root, model, "")
        self.find_additions()

    def stop_averaging(self, root: nn.Module) -> None:
        """Stop averaging `root`, which torch's DDP or FSDP takes over."""
        self._set_averaged(root, False)

    def _set_averaged(self, root: nn.Module, is_averaged: bool) -> None:
        for module in root.modules():
            if id(module) in self.modules:
                self.modules[id(module)].is_averaged = is_averaged
        for parameter in root.parameters():
            if id(parameter) in self.parameters:
                self.parameters[id(parameter)].is_averaged = is_averaged
                pytorch.set_own_hook(parameter, self._hook if is_averaged else None)

    def end_call(self, call: object, goes_on: bool) -> None:
        """Forget the models of this call and remove their hooks, unless averaging `goes_on`."""
        has_forgotten = False
        for table in (self.parameters, self.modules):
            for key, tracked in list(table.items()):
                if tracked.model.call is not call:
                    continue
                if goes_on:
                    tracked.model.call = None
                    continue
                target = tracked.ref()
                self._forget(table, key)
                has_forgotten = True
                if isinstance(target, torch.Tensor):
                    pytorch.set_own_hook(target, None)
        if has_forgotten:  # a remaining model may share a module with a forgotten one
            self.find_additions()

    def note_attribute(self, parent: nn.Module, name: str, value: Any) -> None:
        """Track a module or a parameter that is being assigned to a tracked module."""
        tracked = self.modules.get(id(parent))
        if tracked and tracked.is_averaged and not pytorch.is_fsdp_managed(parent):
            self._add_children(tracked, {name: value})

    def find_additions(self) -> list[Tracked]:
        """Track what came with no assignment, as by `Sequential.insert`. Return new parameters."""
        self._added = []
        for tracked, module in self.averaged_modules():
            parameters, children = pytorch.members_of(module)
            if not all(map(self.parameters.__contains__, map(id, parameters.values()))):
                self._add_children(tracked, parameters)
            if children and not all(map(self.modules.__contains__, map(id, children.values()))):
                self._add_children(tracked, children)
        return self._added

    def averaged_modules(self) -> list[tuple[Tracked, nn.Module]]:
        """Return the modules that are alive, and that nothing else averages or shards."""
        pairs = [(each, each.ref()) for each in list(self.modules.values()) if each.is_averaged]
        return [
            (tracked, module)
            for tracked, module in pairs
            if module is not None and not pytorch.is_fsdp_managed(module)
        ]

    def assign_numbers(self, parameters: Iterable[Tracked], taken: set[int]) -> None:
        """Give each parameter the lowest number that is free in all ranks."""
        free = (number for number in itertools.count() if number not in taken)
        for tracked, number in zip(parameters, free, strict=False):
            self.by_number.pop(tracked.number, None)  # type: ignore[arg-type]
            tracked.number = number
            self.by_number[number] = tracked

    def _add_children(self, parent: Tracked, children: dict[str, Any]) -> None:
        _, prefix = parent.name
        for name, child in children.items():
            if isinstance(child, nn.Module):
                self._add_module(child, parent.model, f"{prefix}{name}.")
            elif isinstance(child, nn.Parameter) and id(child) not in self.parameters:
                self._add_parameter(child, parent.model, f"{prefix}{name}")

    def _add_module(self, module: nn.Module, model: ModelRecord, prefix: str) -> None:
        if id(module) in self.modules:
            return
        tracked = self._track(self.modules, module, model, prefix)
        tracked.is_averaged = not pytorch.is_data_parallel_wrapper(module)
        if tracked.is_averaged and not pytorch.is_fsdp_managed(module):
            buffers = filter(is_dense, module.buffers(recurse=False))
            self.own_storages.update(each.untyped_storage() for each in buffers)
            for members in pytorch.members_of(module):
                self._add_children(tracked, members)

    def _add_parameter(self, parameter: nn.Parameter, model: ModelRecord, path: str) -> None:
        # `Module.to` swaps a wrapper subclass, such as a quantized weight, unless it has a weakref.
        if is_dtensor(parameter) or (
            is_wrapper_subclass(parameter) and not parameter.requires_grad
        ):
            return
        tracked = self._track(self.parameters, parameter, model, path)
        self._added.append(tracked)
        self.uncompared.add(tracked)
        pytorch.set_own_hook(parameter, self._hook)

    def _track(
        self, table: dict[int, Tracked], target: Any, model: ModelRecord, path: str
    ) -> Tracked:
        key = id(target)
        ref = weakref.ref(target, lambda _: self._forget(table, key))
        table[key] = Tracked(ref, model, (model.number, path))
        return table[key]

    def _forget(self, table: dict[int, Tracked], key: int) -> None:
        tracked = table.pop(key, None)
        if tracked:
            self.uncompared.discard(tracked)
            tracked.ref = dead_reference  # which also cancels the weak reference's callback
            self.by_number.pop(tracked.number, None)  # type: ignore[arg-type]
