"""What a script sets at its top level holds in the ranks."""

import random
import sys
import warnings

import numpy
import pytest
import torch
from support import run, script, write

import torchfoo as tfoo


@pytest.mark.slow
def test_top_level_settings_travel(start_method):
    source = """
        import logging, warnings
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        sys.path.append("/nowhere/special")
        os.environ["SET_LATE"] = "yes"
        logging.getLogger("noisy").setLevel(logging.ERROR)
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False

        def look():
            cudnn = torch.backends.cudnn
            return (
                os.getcwd(), "/nowhere/special" in sys.path, sys.argv, os.environ["SET_LATE"],
                logging.getLogger("noisy").level, torch.ones(1).dtype, torch.is_grad_enabled(),
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
                torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32,
                cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32,
            )

        print(look())
        print(tfoo.launch(look, world_size=2)[1])
        if hasattr(torch.backends, "fp32_precision"):
            torch.backends.cuda.matmul.fp32_precision = "ieee"
            assert tfoo.launch(lambda: torch.backends.cuda.matmul.fp32_precision)[0] == "ieee"
    """
    here, there = script(source, "--lr", "0.1").stdout.splitlines()
    assert there == here


class Custom(UserWarning):
    pass


def test_warning_filters_travel(capsys):
    def warn(text, category):
        warnings.warn(text, category, stacklevel=1)

    warnings.filterwarnings("ignore", message="never mind")
    warnings.simplefilter("error", Custom)
    tfoo.launch(warn, ("never mind", UserWarning))
    assert capsys.readouterr().err == ""
    with pytest.raises(Custom):
        tfoo.launch(warn, ("mind", Custom))


@pytest.mark.slow
def test_modules_imported_for_their_side_effects(module):
    module("registry", "MODELS = {}")
    module("my_models", "import registry; registry.MODELS['tiny'] = 1")
    done = script("""
        import registry, my_models
        import colorsys  # stands for an installed plug-in

        print(*tfoo.launch(lambda: (registry.MODELS, "colorsys" in sys.modules))[0])
    """)
    assert done.stdout == "{'tiny': 1} True\n"


def draw():
    split = torch.utils.data.random_split(range(50), [25, 25])[0].indices
    return split, numpy.random.rand(), random.random()


def seed(number):
    torch.manual_seed(number)
    numpy.random.seed(number)
    random.seed(number)


def test_a_seeded_caller_gives_every_rank_its_state_and_goes_on_from_rank_zero(start_method):
    seed(1)
    expected = [draw() for _ in range(3)]
    seed(1)
    assert list(tfoo.launch(draw, world_size=2)) == [expected[0]] * 2
    assert tfoo.parallelize(2)(draw)() == expected[1]
    assert draw() == expected[2]


def test_seeding_inside_the_function_leaves_an_unseeded_caller_alone():
    state = torch.get_rng_state()
    tfoo.launch(seed, (1,))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_an_argparse_app():
    source = """
        import argparse

        @tfoo.parallelize(2)
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", type=float)
            return parser.parse_args().lr

        print(main())
    """
    assert script(source, "--lr", "0.5").stdout == "0.5\n"
    refused = script(source, "--lr", "fast", check=False)
    assert refused.returncode == 2
    assert "script.py: error: argument --lr" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.slow
def test_python_flags_travel():
    path = write("print(tfoo.launch(lambda: sys.flags.optimize)[0])")
    assert run(sys.executable, "-O", path).stdout == "1\n"


@pytest.mark.slow
@pytest.mark.warm
def test_deterministic_mode_is_on_before_the_group_is_made(module):
    source = """
        original, SEEN = torch.distributed.init_process_group, []
        def init_process_group(*args, **kwargs):
            SEEN.append(torch.are_deterministic_algorithms_enabled())
            original(*args, **kwargs)
        torch.distributed.init_process_group = init_process_group
    """
    module("spy", source)
    torch.use_deterministic_algorithms(True)
    try:
        assert tfoo.launch(lambda: sys.modules["spy"].SEEN, preload="spy")[0] == [True]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_a_module_that_the_caller_has_compiled_compiles_in_the_ranks(module):
    source = """
        def run():
            return torch.compile(lambda x: x.sin() + 1, backend="eager")(torch.zeros(())).item()
    """
    module("compiled_here", source)
    import compiled_here

    assert compiled_here.run() == 1
    with tfoo.Ranks(2) as ranks:
        assert [ranks.run(compiled_here.run), compiled_here.run()] == [1, 1]
    assert [tfoo.parallelize(2)(compiled_here.run)(), compiled_here.run()] == [1, 1]
