"""A rank keeps what a fresh import reproduces, and takes the caller's value of all else."""

import sys

import parity
import pytest
from support import ROOT, run, write

CONFIG = """
    import argparse, dataclasses, numpy, random, time, uuid
    def from_environment(name, default): return int(os.environ.get(name, default))
    RANK, WORLD = from_environment("RANK", 0), from_environment("WORLD_SIZE", 1)
    IS_MAIN, BATCH = RANK == 0, 64 // WORLD
    args = argparse.Namespace(n=20, local_rank=RANK)
    VALIDATION = numpy.random.permutation(args.n)[:5].tolist()
    RUN, STARTED, COINS = uuid.uuid4().hex, time.time(), [random.random() < 0.5 for _ in "abcdefgh"]
    COIN0, COIN1, COIN2, COIN3, COIN4, COIN5, COIN6, COIN7 = COINS
    BY_RUN = {uuid.uuid4().hex: 1}
    FILES, ROWS = list(range(6))[RANK::WORLD], numpy.arange(6)[RANK::WORLD]
    if RANK:
        HELPER = "only in rank 1"
    def own(): return IS_MAIN, BATCH, args.local_rank, FILES, ROWS.tolist(), "HELPER" in globals()
    def shared():
        coins = COIN0, COIN1, COIN2, COIN3, COIN4, COIN5, COIN6, COIN7
        return VALIDATION, RUN, STARTED, coins, BY_RUN, args.n
"""
OWN = [(True, 32, 0, [0, 2, 4], [0, 2, 4], False), (False, 32, 1, [1, 3, 5], [1, 3, 5], True)]


@pytest.fixture
def script():
    with parity.new_script() as run:
        run("import pytest").update(CONFIG=CONFIG, OWN=OWN)
        yield run


@pytest.mark.usefixtures("start_method")
def test_each_value_is_the_ranks_own_or_the_callers(script):
    script("""
        module("conf", CONFIG)
        import conf
        from conf import ROWS
        conf.args.n = 30
        found = tfoo.launch(lambda: (conf.own(), conf.shared(), ROWS.tolist()), world_size=2)
        assert list(found) == [(own, conf.shared(), own[4]) for own in OWN]
    """)


def test_it_holds_for_a_module_that_live_ranks_import_later(script):
    script("""
        with tfoo.Ranks(2) as ranks:
            ranks.run(int)
            module("conf", CONFIG)
            import conf
            look = lambda: tfoo.all_gather((conf.own(), conf.shared()))
            for conf.args.n in (20, 30):
                assert ranks.run(look) == [(own, conf.shared()) for own in OWN]
    """)


def test_it_holds_after_a_restart(script):
    script("""
        module("conf", CONFIG)
        import conf, os
        def look():
            if tfoo.get_restart_count() == 0:
                os._exit(1)
            return conf.own(), conf.shared()
        found = tfoo.launch(look, world_size=2, max_restarts=1)
        assert list(found) == [(own, conf.shared()) for own in OWN]
    """)


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("X = tfoo.get_rank()", "conf.X = 7"),
        ("import random\nX = random.random() + tfoo.get_rank()", ""),
        ("import uuid\nX = [uuid.uuid4() for _ in 'abcd'][:: tfoo.get_world_size()]", ""),
        ("import uuid\nX = tfoo.get_rank(), uuid.uuid4()", ""),
        ("X = torch.randperm(8)[tfoo.get_rank() :: tfoo.get_world_size()]", ""),
    ],
)
def test_a_value_that_is_both_is_the_callers_and_is_named(script, source, change):
    script(f"module('conf', {source!r})\nimport conf\n{change}")
    script("""
        with pytest.warns(RuntimeWarning, match=r"conf\\.X depends on the rank") as told:
            found = tfoo.launch(lambda: repr(conf.X), world_size=2)
        assert (list(found), len(told)) == ([repr(conf.X)] * 2, 1)
    """)


def test_a_cached_getter_has_the_callers_changes_and_its_own_rank(script):
    script('''
        module("conf", """
            import functools, types
            @functools.cache
            def get_rank(): return tfoo.get_rank()
            @functools.lru_cache(4)
            def get_config(name, size=1): return types.SimpleNamespace(lr=1, rank=tfoo.get_rank())
            @functools.cache
            def get_model(): return torch.nn.Linear(1, 1)
        """)
        import conf
        conf.get_config("a", size=2).lr = [2, conf.get_rank()]
        model = conf.get_model()
        def look():
            config = conf.get_config("a", size=2)
            return conf.get_rank(), vars(config), conf.get_model() is model, model.bias.item()
        for rank, found in enumerate(tfoo.launch(look, world_size=2)):
            assert found == (rank, {"lr": [2, 0], "rank": rank}, True, model.bias.item())
    ''')


def test_ranks_run_the_code_that_the_caller_imported(script):
    script('''
        SOURCE = """
            import functools
            RANK = tfoo.get_rank()
            class Net:
                @property
                def size(self): return {0}
                @staticmethod
                def scale(x, by={0}): return x * by
            @functools.cache
            def cached(): return {0}
            def {1}(): return {0}
            def look(): return RANK, Net().size, Net.scale(1), cached(), {1}()
        """
        module("net", SOURCE.format(2, "helper"))
        import net
        module("net", SOURCE.format(300, "renamed"))
        assert list(tfoo.launch(net.look, world_size=2)) == [(0, 2, 2, 2, 2), (1, 2, 2, 2, 2)]
    ''')


@pytest.mark.slow
def test_a_file_that_no_longer_compiles_is_run_from_its_bytecode():
    write("RANK = tfoo.get_rank()", "conf.py")
    source = """
        import conf
        open("conf.py", "a").write("def half_written(")
        print(*tfoo.launch(lambda: conf.RANK, world_size=2))
    """
    env = {"PYTHONDONTWRITEBYTECODE": ""}
    assert run(sys.executable, write(source), env=env).stdout == "0 1\n"


def test_an_import_may_need_what_the_caller_set_before_it(script):
    script("""
        module("conf", "PATH = None")
        module("data", "import conf\\nTEXT, RANK = open(conf.PATH).read(), tfoo.get_rank()")
        module("first", "import second\\nA = 1")
        module("second", "import first\\nB = 2")
        import conf
        conf.PATH = "conf.py"
        import data, first
        found = tfoo.launch(lambda: (data.TEXT, data.RANK, first.A), world_size=2)
        assert list(found) == [(data.TEXT, 0, 1), (data.TEXT, 1, 1)]
    """)


def test_one_element_of_a_large_array_arrives_though_no_name_leads_to_it(script):
    script("""
        module("words", "import numpy\\nBAD = numpy.zeros(300_000)\\ncount = lambda: BAD.sum()")
        import pkgutil, words
        words.BAD[12_345] = 1
        assert tfoo.parallelize(2)(lambda name: pkgutil.resolve_name(name)())("words:count") == 1
    """)


def test_a_mapped_file_is_not_read(script):
    script('''
        import numpy, os
        numpy.zeros(1 << 20).tofile("rows")
        module("corpus", """
            import numpy
            rows = numpy.asarray(numpy.memmap("rows", "u1", "r"))
            more = [torch.from_file("rows", False, 1 << 20), numpy.memmap("rows", "u1", "c")[:9]]
        """)
        import corpus, psutil
        assert tfoo.parallelize(2)(lambda: len(corpus.rows))() == 8 << 20
        assert not any(m.rss for m in psutil.Process().memory_maps() if m.path.endswith("/rows"))
    ''')


@pytest.mark.slow
def test_a_library_in_a_target_folder_counts_as_installed():
    write("print('imported')", "target/library/__init__.py", prelude="")
    write("library/__init__.py,,", "target/library-1.dist-info/RECORD", prelude="")
    write("LR = 1", "target/own.py")
    source = """
        import library, own
        own.LR = len(library.__name__)
        print(tfoo.parallelize(2)(lambda: own.LR)())
    """
    done = run(sys.executable, write(source), env={"PYTHONPATH": f"target:{ROOT}"})
    assert done.stdout == "imported\n7\n"


def test_cached_numbers_defaults_and_enum_members_follow_the_rule(script):
    script('''
        module("conf", """
            import dataclasses, enum, functools, uuid
            @functools.lru_cache(maxsize=2)
            def run_id(size): return uuid.uuid4().hex[:size]
            @dataclasses.dataclass
            class Config:
                rank: int = tfoo.get_rank()
                run: str = uuid.uuid4().hex
            class Task(enum.Enum):
                A = 1
            def look(size): return run_id(size), Config().run, Task.A.weight, Config().rank
        """)
        import conf
        conf.Task.A.weight = 7
        with tfoo.Ranks(2) as ranks:
            for size in (8, 9, 8):
                expected = conf.look(size)[:3]
                found = ranks.run(lambda: tfoo.all_gather(conf.look(size)))
                assert found == [(*expected, 0), (*expected, 1)]
    ''')


def test_an_argument_replaces_the_ranks_own_values_for_that_call_alone(script):
    script("""
        module("conf", "CONFIG = {'rank': tfoo.get_rank()}")
        import conf
        with tfoo.Ranks(2) as ranks:
            look = lambda config=None: tfoo.all_gather(conf.CONFIG["rank"])
            assert [ranks.run(look, conf.CONFIG), ranks.run(look)] == [[0, 0], [0, 1]]
    """)
