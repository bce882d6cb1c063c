"""A rank's random state, as checkpoints store it. Files on disk depend on this form."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from torchfoo._cluster import devices
from torchfoo._group import containers
from torchfoo._private import torch_state

Loaders = dict[str, Any]  # by their labels


def capture(loaders: Loaders) -> dict[str, Any]:
    state = numpy.random.get_state(legacy=False)
    arrays = {
        p: v.tolist() for p, v in containers.leaves(state).items() if type(v) is numpy.ndarray
    }
    return {
        "torch": torch.get_rng_state(),
        "gpu": devices.random_state(),
        "numpy": containers.replaced(state, arrays),
        "python": random.getstate(),
        "loaders": {k: v.generator.get_state() for k, v in loaders.items() if v.generator},
    }


def resume(state: dict[str, Any], loaders: Loaders) -> None:
    _restore(state, loaders)
    # A loader draws a seed as it resumes, which the unbroken run didn't, and dropout would drift.
    for label, loader in loaders.items():
        torch_state.resume_within(loader, _undoing_draws({label: loader}))


@contextmanager
def _undoing_draws(loaders: Loaders) -> Iterator[None]:
    state = capture(loaders)
    yield
    _restore(state, loaders)


def _restore(state: dict[str, Any], loaders: Loaders) -> None:
    torch.set_rng_state(state["torch"])
    if state["gpu"] is not None:
        devices.set_random_state(state["gpu"])
    numpy.random.set_state(state["numpy"])
    random.setstate(state["python"])
    for label, loader in loaders.items():
        if loader.generator and label in state["loaders"]:
            loader.generator.set_state(state["loaders"][label])
