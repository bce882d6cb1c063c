"""Live ranks store a function that is called again and again, and still see every change."""

import functools
import operator

import parity
import pytest
import torch

from torchfoo._payload.mirror.packer import CallPacker
from torchfoo._payload.pickling import payloads

PROGRAM = """
    import abc, dataclasses, enum, functools, importlib, json, logging, os, pathlib, sys, warnings
    import collections, numpy, random, types
    module("conf", '''
        import numpy
        LR, TABLE, SMALL, BIG = 1, {"a": [1]}, numpy.zeros(2), numpy.zeros(100_000)
        def helper(): return 1
    ''')
    import conf

    @dataclasses.dataclass
    class Config:
        width: int = 8
        @property
        def double(self): return 2 * self.width
    class Color(enum.Enum):
        RED = 1
    class Base(abc.ABC): pass
    class Packed:
        def __init__(self, items): self.items = items
        def __reduce__(self): return Packed, (list(self.items),)
        def __hash__(self): return 0
    class WithState:
        def __getstate__(self): return dict(vars(self))
    class Slots:
        __slots__ = "a", "b"
    def constant(value): return lambda: value
    state, slots, log = WithState(), Slots(), logging.getLogger("stored")
    state.read, slots.a = constant(1), []
    record, rng = numpy.zeros(1, [("a", "i4")])[0], random.Random(0)
    queues = collections.deque([1]), collections.deque([2])
    dynamic = types.ModuleType("dynamic")
    dynamic.LR = 1

    SCALE, SHAPE, NAMES, PATH = 0.5, (1, [2]), {"a": {1}}, pathlib.Path("a")
    config, packed, bound = Config(), Packed([1]), functools.partial(max, key=abs)
    def helper(x=1, *, y=2): return x + y
    def counter():
        count = 0
        def read(): return count
        def add():
            nonlocal count
            count += 1
        return read, add
    read, add = counter()
    def late():
        try:
            return LATE
        except NameError:
            return "undefined"
    def twice(name):  # the second new object may get the id of the original
        for _ in range(2):
            globals()[name] = globals()[name] * 3
"""

# Each has an expression, and a change that gives it another value.
CHANGES = [
    ("SCALE", "SCALE = 2.5"),
    ("SCALE", "twice('SCALE')"),
    ("SHAPE", "twice('SHAPE')"),
    ("SHAPE[1][:]", "SHAPE[1].append(3)"),
    ("list(NAMES)", "NAMES['b'] = NAMES.pop('a')"),
    ("sorted(NAMES['a'])", "NAMES['a'].add(2)"),
    ("list(map(len, queues))", "queues[1].appendleft(queues[0].pop())"),
    ("str(PATH)", "PATH /= 'b'"),
    ("config.double", "config.width = 3"),
    ("config.double", "Config.double = property(lambda self: 0)"),
    ("Config().width", "Config.__init__.__defaults__ = (5,)"),
    ("getattr(Color.RED, 'weight', 0)", "Color.RED.weight = 2"),
    ("issubclass(int, Base)", "Base.register(int)"),
    ("log.level", "log.setLevel(log.level + 1)"),
    ("bound(1, -2)", "bound.keywords['key'] = None"),
    ("helper()", "def helper(): return 0"),
    ("helper()", "helper.__code__ = (lambda x, *, y: x - y).__code__"),
    ("helper()", "helper.__kwdefaults__['y'] = 5"),
    ("vars(helper).copy()", "helper.note = 1"),
    ("read()", "add()"),
    ("late()", "LATE = 1"),
    ("conf.LR", "conf.LR = 2"),
    ("conf.TABLE['a'][:]", "conf.TABLE['a'].append(2)"),
    ("conf.SMALL.sum()", "conf.SMALL[1] = 1"),
    ("conf.BIG.sum()", "conf.BIG[777] = 1"),
    ("conf.helper()", "conf.helper = lambda: 2"),
    ("conf.LR", "module('conf', 'LR = 333'); importlib.reload(conf)"),
    ("json.dumps(1)", "monkeypatch.setattr(json, 'dumps', lambda _: 'patched')"),
    ("os.environ.get('SOME')", "monkeypatch.setenv('SOME', '1')"),
    ("torch.is_grad_enabled()", "context.enter_context(torch.no_grad())"),
    ("torch.initial_seed() == 77", "torch.manual_seed(77)"),
    ("len(warnings.filters)", "warnings.filterwarnings('ignore', 'some text')"),
    (
        "logging.getLogger('torch').propagate",
        "monkeypatch.setattr(logging.getLogger('torch'), 'propagate', True)",
    ),
]
# A watch could miss these, so such a function isn't stored.
HIDDEN_CHANGES = [
    ("packed.items[:]", "packed.items.append(2)"),
    ("state.read()", "state.read = constant(2)"),
    ("rng.getstate()[1][:2]", "rng.seed(5)"),
    ("int(record['a'])", "record['a'] = 3"),
    ("hasattr(slots, 'a')", "slots.b = slots.a; del slots.a"),
    ("dynamic.LR", "dynamic.LR = 2"),
]


@pytest.fixture
def sent(monkeypatch):
    """Lists the size of each call's payload."""
    sizes, pack_call = [], CallPacker.pack_call

    def recording(*args):
        packing, answer = pack_call(*args), None
        while True:
            packed = packing.send(answer)
            sizes.append(payloads.size(packed.call.payload))
            answer = yield packed

    monkeypatch.setattr(CallPacker, "pack_call", recording)
    return sizes


@pytest.fixture
def script(shared_ranks, sent):
    ranks = shared_ranks(2)
    with parity.new_script() as run:
        run("").update(ranks=ranks, sent=sent)
        run(PROGRAM)
        yield run


@pytest.mark.parametrize(("expression", "change"), CHANGES + HIDDEN_CHANGES)
def test_a_change_reaches_a_stored_function(script, expression, change):
    script(f"""
        def look(n): return n, tfoo.all_gather({expression})
        def check():
            for n in range(8):
                assert ranks.run(look, n) == (n, look(n)[1] * 2)
            assert (sent[-1] == 0) is {(expression, change) in CHANGES}
            return look(0)
        before = check()
        {change}
        assert check() != before
    """)


def test_functions_take_turns_with_new_arguments(script):
    script("""
        def first(kept, text, scale=1): return len(kept), text, scale
        def second(kept): kept.append(0)
        kept = ranks.keep(list)
        for n in range(40):
            assert ranks.run(first, kept, f"text {n}", scale=n / 2) == (n, f"text {n}", n / 2)
            ranks.run(second, kept)
        assert sent[-50:] == [0] * 50
        assert ranks.run(first, [1], "list") == (1, "list", 1)
    """)
    with pytest.raises(TypeError, match="can't take these arguments"):
        script("ranks.run(second)")


def test_a_stored_function_has_its_changes_come_back(script):
    script("""
        def grow(is_due):
            global SCALE
            if is_due:
                SCALE, config.width = SCALE * 2, config.width + 1
            return config
        for n in range(16):
            assert ranks.run(grow, n % 8 == 7) is config
            assert n % 8 != 7 or sent[-1] == 0
        assert (SCALE, config.width) == (2, 10)
    """)


def test_each_call_starts_with_the_callers_globals(script):
    script("""
        class Meddler:
            def run(self):
                global SCALE
                SCALE = -1
        def step(kept):
            seen = SCALE
            kept.run()
            return seen
        kept = ranks.keep(Meddler)
        assert [ranks.run(step, kept) for _ in range(6)] == [0.5] * 6
        assert sent[-1] == 0
    """)


def test_what_a_kept_object_does_to_a_function_comes_back(script):
    script("""
        def counted(): pass
        class Counter:
            def tick(self): counted.calls = getattr(counted, "calls", 0) + 1
        def step(kept, is_due):
            if is_due:
                kept.tick()
            return vars(counted).get("calls")
        kept = ranks.keep(Counter)
        assert [ranks.run(step, kept, n > 6) for n in range(10)] == [None] * 7 + [1, 2, 3]
        assert counted.calls == 3
    """)


def test_a_ranks_own_change_to_a_global_lasts_only_for_its_call(script):
    script("""
        def step():
            seen = config.width
            if tfoo.get_rank() == 1:
                config.width += 1
            return tfoo.all_gather(seen)
        warnings.filterwarnings("ignore", "the ranks have changed")
        assert [ranks.run(step) for _ in range(8)] == [[8, 8]] * 8
        assert sent[-1] == 0
    """)


def test_a_map_of_a_stored_function_keeps_its_modes_and_globals(script):
    script("""
        def item(x, y=1): return torch.is_grad_enabled(), SCALE
        with torch.no_grad():
            for _ in range(6):
                ranks.keep(item, 1)
            for _ in range(6):
                results = ranks.map(item, range(3000), args=(1,))
                next(results)
        SCALE = 2
        assert ranks.run(lambda: SCALE) == 2
        assert set(results) == {(False, 0.5)}
    """)


def test_a_mode_that_an_import_sets_is_undone(script):
    script("""
        module("site-packages/inferring", "import torch; torch.set_grad_enabled(False); X = 1")
        monkeypatch.syspath_prepend("site-packages")
        context.callback(sys.modules.pop, "inferring")
        ranks.run(int)
        with torch.enable_grad():
            import inferring
        assert ranks.run(lambda: (inferring.X, torch.is_grad_enabled())) == (1, True)
    """)


def test_an_unused_function_is_dropped_with_its_objects(script):
    script("""
        import gc, weakref
        def width(): return config.width
        def ping(): pass
        for _ in range(6):
            ranks.run(width)
        assert sent[-1] == 0
        reference, config = weakref.ref(config), None
        for _ in range(32):
            ranks.run(ping)
        gc.collect()
        assert reference() is None
    """)


def test_the_random_state_comes_back_whenever_it_differs_from_the_callers(script):
    script("""
        def draw(count): return torch.rand(count).tolist(), numpy.random.randn(count).tolist()
        def seed(number): torch.manual_seed(number)
        def story(run):
            torch.manual_seed(0), numpy.random.seed(0)
            drawn = [run(draw, count) for count in (0, 0, 1, 0, 0, 1, 0)] + [draw(1)]
            for _ in range(3):
                run(seed, 5)
                drawn.append(draw(1))
            return drawn
        assert story(ranks.run) == story(lambda func, number: func(number))
    """)


def test_a_stored_function_runs_again_after_it_has_raised(script):
    script("""
        def invert(x): return 1 / x
        for _ in range(4):
            assert ranks.run(invert, 2) == 0.5
    """)
    with pytest.raises(ZeroDivisionError):
        script("ranks.run(invert, 0)")
    script("assert ranks.run(invert, 4) == 0.25")


def test_storing_a_function_keeps_no_kept_object_or_tensor_alive(script):
    script("""
        import gc, weakref
        def use(kept, tensor):
            def closure(): return len(kept.get()) + len(tensor)
            for _ in range(4):
                assert (ranks.run(closure), ranks.run(size, kept)) == (1, 0)
            return weakref.ref(kept), weakref.ref(tensor)
        def size(kept): return len(kept)
        references = use(ranks.keep(list), torch.ones(1))
        gc.collect()
        assert [each() for each in references] == [None, None]
    """)


@pytest.mark.parametrize(
    "path",
    [
        *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
        *(f"cuda.matmul.allow_{n}16_reduced_precision_reduction" for n in ("fp", "bf")),
        *("mkldnn.enabled", "cuda.matmul.allow_tf32"),
    ],
)
def test_each_backend_flag_follows_the_caller_and_comes_back(shared_ranks, path):
    ranks, (*owners, name) = shared_ranks(2), path.split(".")

    def read():
        return operator.attrgetter(path)(torch.backends)

    def flip():
        setattr(functools.reduce(getattr, owners, torch.backends), name, not read())

    before = read()
    assert [ranks.run(read) for _ in range(3)] == [before] * 3
    flip()
    assert ranks.run(read) is not before
    ranks.run(flip)
    assert read() is before
