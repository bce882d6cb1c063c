"""What we read from CPython's private structures."""

import functools

import pytest

from torchfoo._system.private import cpython


@pytest.mark.parametrize("typed", [False, True])
def test_a_caches_keys_give_back_the_arguments_of_its_calls(typed):
    cached = functools.lru_cache(typed=typed)(lambda *args, **kwargs: None)
    calls = [
        ((), ()),
        ((1,), ()),
        (("a", 2.5), ()),
        ((int, 3), ()),
        ((), (("kind", float),)),
        ((str, 4), (("kind", int), ("size", 5))),
    ]
    for args, kwargs in calls:
        cached(*args, **dict(kwargs))
    assert list(cpython.cached_arguments(cached)) == calls
