"""Private APIs behind saving and loading: torch's modules and pickles, and torchdata's loader."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch


def without_compile_steps(key: str) -> str:
    """`torch.compile` keeps the module as a child, whose name gets into the keys of its state."""
    return re.sub(r"(?<![^.])_orig_mod(\.|$)", "", key).rstrip(".")


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A module's state also has its layers' versions by name, which their loading consults."""
    result: Any = OrderedDict((rename(key), value) for key, value in weights.items())
    if hasattr(weights, "_metadata"):
        result._metadata = {rename(key): value for key, value in weights._metadata.items()}
    return result


def release_sparse_tensors() -> None:
    """torch keeps every unpickled sparse tensor in a list, until `torch.load` calls this."""
    torch._utils._validate_loaded_sparse_tensors()


def set_step_hook(optimizer: Any, hook: Callable[..., None]) -> None:
    """Have it run before each step. `register_step_pre_hook` would add it again at each call."""
    optimizer._optimizer_step_pre_hooks["torchfoo"] = hook


def resume_within(loader: Any, context: AbstractContextManager[None]) -> None:
    """A `StatefulDataLoader` takes up its loaded state at its next `iter()`, with no hook there."""

    def get_iterator() -> Any:
        del loader._get_iterator
        with context:
            return loader._get_iterator()

    if getattr(loader, "next_iter_state", None) is not None:
        loader._get_iterator = get_iterator
