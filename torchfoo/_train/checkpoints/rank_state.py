"""This module saves and restores `per_rank`: the user's dict, and the rank's random state."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchfoo._system.private import pytorch
from torchfoo._train import containers, seeds, training_state
from torchfoo._train.checkpoints import archive, restore, values, writer

Loaders = dict[str, Any]  # by their labels


def to_bytes(per_rank: Mapping[str, Any]) -> bytes:
    """Return this rank's dict and random state, as the bytes of a `torch.save` file."""
    content = values.unsharded("per_rank", per_rank)  # first, since a loader may draw a seed
    random = _capture_random(_loaders(per_rank))
    file = io.BytesIO()
    writer.write(file, archive.to_records({"state": content, "random": random})[0])
    return file.getvalue()


def resume(per_rank: Mapping[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Restore this rank's dict and random state from `record`, and return the saved dict."""
    restore.restore("per_rank", per_rank, record["state"])
    loaders = _loaders(per_rank)
    _restore_random(record["random"], loaders)
    # A loader draws a seed as it resumes, which the unbroken run didn't, and dropout would drift.
    for label, loader in loaders.items():
        pytorch.resume_within(loader, _undoing_draws({label: loader}))
    return record["state"]


def _loaders(per_rank: Mapping[str, Any]) -> Loaders:
    found = values.find(per_rank, lambda value: values.has_method(value, "load_state_dict"))
    return {
        containers.label("", path): value
        for path, value in found.items()
        if isinstance(value, torch.utils.data.DataLoader)
    }


def _capture_random(loaders: Loaders) -> dict[str, Any]:
    """Return the global and the loaders' random states. Saved files depend on this form."""
    state = training_state.current().iterations.user_random_state()
    generators = {label: each.generator for label, each in loaders.items() if each.generator}
    return {
        "torch": state.torch,
        "gpu": state.gpu,
        "numpy": seeds.with_lists(state.numpy),
        "python": state.python,
        "loaders": {label: generator.get_state() for label, generator in generators.items()},
    }


@contextmanager
def _undoing_draws(loaders: Loaders) -> Iterator[None]:
    state = _capture_random(loaders)
    yield
    _restore_random(state, loaders)


def _restore_random(state: dict[str, Any], loaders: Loaders) -> None:
    saved = seeds.State(state["torch"], state["gpu"], state["numpy"], state["python"])
    training_state.current().iterations.set_user_random_state(saved)
    for label, loader in loaders.items():
        if loader.generator and label in state["loaders"]:
            loader.generator.set_state(state["loaders"][label])
