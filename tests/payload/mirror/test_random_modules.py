"""Random modules, changed at random between calls: live ranks see what the plain call sees."""

import random

import likeness
import parity
import pytest

import torchfoo as tfoo

HEADER = """
import collections, numpy, random, types
class Box:
    def __init__(self, **parts): vars(self).update(parts)
def view(x):
    if isinstance(x, torch.Tensor): return x.tolist(), x.requires_grad, view(x.grad)
    if isinstance(x, numpy.ndarray): return x.tolist()
    if isinstance(x, random.Random): return x.getstate()[1][-1]
    if isinstance(x, set): return sorted(x)
    if isinstance(x, dict): return [(key, view(value)) for key, value in x.items()]
    if isinstance(x, list | tuple | collections.deque): return type(x).__name__, [*map(view, x)]
    return sorted(view(vars(x))) if hasattr(x, "__dict__") else x
"""
LEAVES = [
    "1",
    "'text'",
    "2.5",
    "'long' * 999",
    "{1, 2}",
    "bytearray(b'ab')",
    "list(range(2000))",
    "random.Random(0)",
    "torch.zeros(3)",
    "torch.zeros(300, 99)[:, ::2]",
    "numpy.zeros(3)",
    "numpy.zeros(9000)[::-1]",
]
HOLDERS = [
    "[{}, {}]",
    "({}, {})",
    "dict(a={}, b={})",
    "{{(0, 1): {}, 2: {}}}",
    "Box(a={}, b={})",
    "types.SimpleNamespace(a={}, b={})",
    "collections.OrderedDict(a={}, b={})",
    "collections.deque([{}, {}])",
]


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(LEAVES)
    return rng.choice(HOLDERS).format(expression(rng, depth - 1), expression(rng, depth - 1))


def change(rng, module):
    """Make one change, somewhere under one global."""
    x, table, key = None, vars(module), rng.choice("ABC")
    while True:
        holder, x = table, table[key]
        inner = vars(x) if type(x).__name__ in ("Box", "SimpleNamespace") else x
        is_sequence = type(x).__name__ in ("list", "tuple", "deque")
        keys = list(inner) if isinstance(inner, dict) else range(len(x)) if is_sequence else []
        if not keys or rng.random() < 0.25:
            break
        table, key = inner, rng.choice(keys)
    new = eval(expression(rng, 1), vars(module))
    edits = {
        "Tensor": lambda: x.data[-1].add_(1) if rng.random() < 0.7 else x.data.zero_(),
        "ndarray": lambda: x.__setitem__(rng.randrange(len(x)), rng.randint(0, 1)),
        "Random": lambda: x.random(),
        "set": lambda: x.add(rng.randint(0, 9)),
        "bytearray": lambda: x.append(7),
        "list": lambda: x.insert(rng.randint(0, 2), new) if rng.random() < 0.7 else x.reverse(),
        "deque": lambda: x.rotate(),
        "dict": lambda: x.pop(keys[0]) if keys and rng.random() < 0.5 else x.update(c=new),
        "OrderedDict": lambda: x.move_to_end(keys[0]),
        "Box": lambda: setattr(x, "c", new),
    }
    if type(x).__name__ in edits and rng.random() < 0.7:
        edits[type(x).__name__]()
    elif not isinstance(holder, tuple):
        holder[key] = None  # so that the new object may get the old one's id
        del x, inner
        holder[key] = eval(expression(rng, 1), vars(module))


@pytest.mark.parametrize("first_seed", [0, 100])
@pytest.mark.slow
def test_ranks_see_a_random_module_as_the_caller_does(first_seed):
    with parity.new_script() as run, tfoo.Ranks(2) as ranks:
        for seed in range(first_seed, first_seed + 15):
            rng, name = random.Random(seed), f"random{seed}"
            source = HEADER + "".join(f"{n} = {expression(rng, 3)}\n" for n in "ABC")
            source += (
                "SAME = A\ndef read(): return view([A, B, C, SAME]), int(os.getenv('RANK', 0))"
            )
            script = run(f"module({name!r}, {source!r})\nimport {name} as m")
            run("def direct(): return m.read()[0]\ndef by_name(): return m.view([m.A, m.B, m.C])")
            for _ in range(6):
                change(rng, script["m"])
                func = script[rng.choice(["direct", "by_name"])]
                found = likeness.differences(ranks.run(func), func())
                assert not found, seed
