"""Make-believe GPUs, in every Python that has this folder on its path.

Each name in CUDA_VISIBLE_DEVICES counts as a GPU, and can be selected. No tensor can go there, so
ranks need gloo. With BROKEN_DRIVER set, the GPUs can be counted but CUDA can't start.
"""

import importlib.machinery
import os
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

_selected = threading.local()


def names():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]


def init():
    raise RuntimeError(os.environ["BROKEN_DRIVER"])


def set_device(device):
    assert device.index < len(names())
    _selected.index = device.index


@contextmanager
def device(index):
    before, _selected.index = getattr(_selected, "index", 0), index
    try:
        yield
    finally:
        _selected.index = before


def replacements(torch):
    """For the names in `torchfoo._cluster.devices`."""
    cuda = vars(torch.cuda) | {
        "device_count": lambda: len(names()),
        "is_available": lambda: "BROKEN_DRIVER" not in os.environ,
        "get_device_properties": lambda index: SimpleNamespace(uuid=names()[index]),
        "init": init,
        "set_device": set_device,
        "device": device,
    }
    return {
        "torch": SimpleNamespace(device=torch.device, cuda=SimpleNamespace(**cuda)),
        "count_in_fork": cuda["device_count"],
        "selected_index": lambda: getattr(_selected, "index", 0),
    }


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "torchfoo._cluster.devices":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_replace(module):
            load(module)
            vars(module).update(replacements(module.torch))

        spec.loader.exec_module = load_and_replace
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder())
