"""Tests that are decorated, under a real pytest."""

import sys

import pytest
from support import run, write

SAMPLE = """
    import pytest

    @pytest.fixture
    def numbers():
        return [1, 2]

    @pytest.mark.parametrize("scale", [1, 2])
    @tfoo.parallelize(2)
    def test_passes(numbers, scale, tmp_path):
        assert tmp_path.is_dir()
        assert tfoo.all_reduce(numbers[tfoo.get_rank()] * scale, "sum") == 3 * scale

    @tfoo.parallelize(2)
    def test_fails(numbers):
        assert [1, 2 + tfoo.get_rank()] == numbers

    @tfoo.parallelize(2)
    def test_skips():
        pytest.skip("not today")

    @tfoo.parallelize(2)
    def test_xfails():
        pytest.xfail("known")

    @tfoo.parallelize(2)
    def test_calls_fail():
        pytest.fail("by hand")

    @tfoo.parallelize(2)
    def test_patches(monkeypatch):
        monkeypatch.setenv("PATCHED", "1")
        assert os.environ["PATCHED"] == "1"

    class TestInAClass:
        @tfoo.parallelize(2)
        def test_method(self):
            assert tfoo.get_world_size() == 2

    def test_capsys(capsys):
        tfoo.parallelize(2, show_ranks=1)(print)("hello")
        assert capsys.readouterr().out == "[rank 1] hello\\n"
"""


@pytest.mark.slow
def test_decorated_tests_pass_fail_and_skip():
    path = write(SAMPLE, "test_sample.py")
    output = run(
        sys.executable, "-m", "pytest", "-rsf", "--basetemp=inner", path, check=False
    ).stdout
    assert "2 failed, 5 passed, 1 skipped, 1 xfailed" in output, output
    assert "assert [1, 3] == [1, 2]" in output
    assert "At index 1 diff: 3 != 2" in output
    assert "not today" in output
    assert "Failed: by hand" in output
