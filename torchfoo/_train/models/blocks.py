"""This module chooses the blocks of a model: the parts that FSDP2 gathers one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList


def choose(root: nn.Module, blocks: Any) -> list[nn.Module]:
    """Return the modules to shard for the user's `blocks`. A block comes after those inside it."""
    wanted = list(_members_of_outermost_lists(root)) if blocks is None else _named_by(root, blocks)
    ids = {id(block) for each in wanted for block in _with_forward(each)} - {id(root)}
    paths_to_module = Counter(id(part) for _, part in root.named_modules(remove_duplicate=False))
    paths_to_parameter = _paths_to_parameters(root)

    def owns_its_parameters(block: nn.Module) -> bool:
        """Return whether the block has parameters, and none is also used outside it.

        A tied weight stays tied only if one block, or the root, has all its uses.
        """
        inside = _paths_to_parameters(block).items()
        copies = paths_to_module[id(block)]
        return bool(inside) and all(paths_to_parameter[key] == n * copies for key, n in inside)

    candidates = (part for part in _innermost_first(root, set()) if id(part) in ids)
    return list(filter(owns_its_parameters, candidates))


def _paths_to_parameters(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _innermost_first(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen:
            yield from _innermost_first(child, seen)
    yield module


def _members_of_outermost_lists(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, ParametrizationList):  # which is a part of a weight
        return
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            yield child
        else:
            yield from _members_of_outermost_lists(child)


def _with_forward(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module if it has a `forward`, and otherwise its members that have one.

    A block is gathered when it is called, so a mere container stands for its members.
    """
    if type(module).forward is not nn.Module.forward:
        yield module
        return
    for child in module.children():
        yield from _with_forward(child)


def _named_by(root: nn.Module, blocks: Any) -> list[nn.Module]:
    is_one = isinstance(blocks, type | str) or not isinstance(blocks, Iterable)
    parts = list(root.modules())
    found = []
    for each in [blocks] if is_one else blocks:
        if isinstance(each, type) and issubclass(each, nn.Module):
            matches = [part for part in parts if isinstance(part, each)]
            name = each.__name__
        elif isinstance(each, nn.Module):
            matches = [part for part in parts if part is each]
            name = f"such {type(each).__name__}"
        else:
            raise TypeError(
                f"blocks must be a class of module, or a list of classes or modules, not {each!r}"
            )
        if not matches:
            raise ValueError(f"blocks: the {type(root).__name__} holds no {name}")
        found += matches
    return found
