"""Describes a graph of objects, so that two runs' graphs can be compared with `==`.

It uses nothing of torchfoo's. The description shows which objects are one and the same, and which
tensors and arrays share memory.
"""

import collections
import io
import random
import sys
import types
import weakref

import numpy
import torch

ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)
SEQUENCES = (list, tuple, collections.deque)


def describe(value, own_modules=("__main__",)):
    """Functions, classes and modules are entered only if they are of the `own_modules`."""
    return _Describer(own_modules).describe(value)


def differences(first, second, path="value"):
    """Where two descriptions differ, for an assertion's message."""
    if type(first) is type(second) is dict and list(first) == list(second):
        return [d for key in first for d in differences(first[key], second[key], f"{path}.{key}")]
    if type(first) is type(second) in (list, tuple) and len(first) == len(second):
        pairs = enumerate(zip(first, second, strict=True))
        return [d for index, pair in pairs for d in differences(*pair, f"{path}[{index}]")]
    return [] if first == second else [f"{path}: {first!r:.300} != {second!r:.300}"]


class _Describer:
    def __init__(self, own_modules):
        self.own_modules = own_modules
        self.seen = {}
        self.memory = {}

    def describe(self, x):
        if isinstance(x, ATOMS) and not hasattr(x, "__dict__"):
            return repr(x)
        if x is sys.path:
            return "sys.path"
        if type(x) is tuple:
            return [*map(self.describe, x)]
        if id(x) in self.seen:
            return f"the same as object {self.seen[id(x)][0]}"
        self.seen[id(x)] = len(self.seen), x
        return {"class": type(x).__qualname__, **self.contents(x)}

    def contents(self, x):
        if isinstance(x, types.ModuleType | type | types.FunctionType):
            return self.definition(x)
        if isinstance(x, types.MethodType):
            return {"method": x.__name__, "of": self.describe(x.__self__)}
        if isinstance(x, weakref.ref):
            return {"target": self.describe(x())}
        if isinstance(x, io.IOBase):
            is_open_to_read = not x.closed and x.readable() and not x.writable()
            return {"unread": x.read() if is_open_to_read else None}
        if isinstance(x, random.Random):
            return {"state": hash(x.getstate()[1])}
        if isinstance(x, numpy.random.Generator):
            return {"state": repr(x.bit_generator.state)}
        if isinstance(x, torch.Generator):
            return {"state": hash(x.get_state().numpy().tobytes())}
        if isinstance(x, torch.Tensor):
            return self.tensor(x)
        if isinstance(x, numpy.ndarray):
            return self.array(x)
        found = {}
        if isinstance(x, bytearray):
            found["bytes"] = bytes(x)
        elif isinstance(x, dict):
            found["items"] = [self.describe(pair) for pair in self.items(x)]
        elif isinstance(x, SEQUENCES):
            found["members"] = [*map(self.describe, x)]
        elif isinstance(x, set | frozenset):
            found["members"] = sorted(map(repr, map(self.describe, x)))
        if self.is_entered(type(x)):
            found |= self.attributes(x)
        return found

    def items(self, mapping):
        """The keys of hooks are numbered by a count that goes on from run to run."""
        is_hooks = type(mapping) is collections.OrderedDict and all(type(k) is int for k in mapping)
        return enumerate(mapping.values()) if is_hooks else list(mapping.items())

    def is_entered(self, cls):
        packages = ("torch.nn", "torch.optim", "types", "argparse", "sklearn")
        return cls.__module__ in self.own_modules or cls.__module__.startswith(packages)

    def attributes(self, x):
        found = dict(getattr(x, "__dict__", {}))
        for cls in type(x).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(x, name):
                    found[name] = slot.__get__(x)
        names = sorted(name for name in found if name[:2] != "__" and name != "_inverted_")
        return {f".{name}": self.describe(found[name]) for name in names}

    def definition(self, x):
        module = x.__name__ if isinstance(x, types.ModuleType) else x.__module__
        found = {"name": getattr(x, "__qualname__", module)}
        is_patch = isinstance(x, types.FunctionType) and x.__globals__.get("__name__") != module
        if module not in self.own_modules or is_patch:
            return found
        for name, value in sorted(vars(x).items()):
            is_bookkeeping = name.startswith("__") and name.endswith("__")
            is_hooked = name == "step" and hasattr(value, "hooked")  # torch does so in each process
            if not (is_bookkeeping or is_hooked or name in ("_abc_impl", "_value2member_map_")):
                found[f".{name}"] = self.describe(value)
        if isinstance(x, types.FunctionType):
            found["defaults"] = self.describe((x.__defaults__, x.__kwdefaults__))
            found["closure"] = [self.describe(cell.cell_contents) for cell in x.__closure__ or ()]
        return found

    def tensor(self, x):
        if torch.nn.parameter.is_lazy(x):
            return {}
        data = x.detach()
        found = {"dtype": str(x.dtype), "shape": list(x.shape), "requires_grad": x.requires_grad}
        if x.layout == torch.strided and x.numel():
            address = x.untyped_storage().data_ptr()
            found["memory"] = self.memory.setdefault(address, len(self.memory)), x.storage_offset()
        found["values"] = None if x.is_meta else _summary(data.to_dense().flatten().tolist())
        found["grad"] = self.describe(x.grad if x.is_leaf else None)
        found["hooks"] = len(x._backward_hooks or ())
        return found | self.attributes(x)

    def array(self, x):
        if x.dtype == object:
            return {"members": self.describe(tuple(x.flat))}
        arrays = [each for _, each in self.seen.values() if isinstance(each, numpy.ndarray)]
        shared = [self.seen[id(each)][0] for each in arrays if numpy.shares_memory(each, x)]
        return {"shape": x.shape, "values": _summary(x.flatten().tolist()), "shares with": shared}


def _summary(values):
    return repr(values) if len(values) < 20 else hash(repr(values))


def modules_under(folder):
    """The names of the imported modules whose files are there."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in sys.modules.items()
    }
    return sorted(name for name, file in files.items() if str(file).startswith(str(folder)))
