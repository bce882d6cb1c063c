"""Sharded state is saved and loaded a tensor at a time."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchfoo as tfoo


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth(action):
    """The most that `action` adds to this process's private memory, as any Python call returns."""
    before = peak = private_bytes()
    calls = 0

    def sample(frame, event, argument):
        nonlocal peak, calls
        calls += 1
        if calls % 50 == 0:
            peak = max(peak, private_bytes())

    sys.setprofile(sample)
    try:
        result = action()
    finally:
        sys.setprofile(None)
    return max(peak, private_bytes()) - before, result


@pytest.mark.slow
@pytest.mark.cpu
@tfoo.parallelize(2)
def test_a_rank_takes_a_tenth_of_the_file_at_most():
    with torch.device("meta" if tfoo.get_rank() else "cpu"):
        model = nn.Sequential(*(nn.Linear(1600, 1600, bias=False) for _ in range(100)))
    state = {"model": tfoo.make_fsdp(model)}
    last = model[-1].weight.to_local().clone()
    saving, _ = growth(lambda: tfoo.save_checkpoint("last.pt", state))
    model[-1].weight.detach().zero_()
    loading, loaded = growth(lambda: tfoo.load_checkpoint("last.pt", state))
    assert max(saving, loading) < Path("last.pt").stat().st_size / 10
    assert (len(loaded["model"]), torch.equal(model[-1].weight.to_local(), last)) == (100, True)
    tfoo.barrier()
    Path("last.pt").unlink(missing_ok=True)
