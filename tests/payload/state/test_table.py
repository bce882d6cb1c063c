"""The table of a rank's objects answers as a dict would, however many it has."""

import io
import pickle
import random

import pytest

from torchfoo._payload.state.table import ObjectTable
from torchfoo._system.private import cpython


@pytest.mark.parametrize("size", [5, 20_000])
def test_random_changes_and_lookups_match_a_dict(size):
    rng, unknown = random.Random(size), []
    expected = {3 * n: [] for n in range(size)}
    table = ObjectTable([*expected, 3 * size], [*expected.values(), unknown], [unknown])
    for _ in range(300):
        number = rng.randrange(-5, 3 * size)
        old = expected.get(number)
        assert table.get(number) is old
        assert table.number_of(id(old)) == (None if old is None else number)
        if rng.random() < 0.2:
            expected[number] = rng.choice([None, []])
            table.put(number, expected[number])
            assert id(old) not in table
            assert expected[number] is None or table.number_of(id(expected[number])) == number
        assert id(unknown) not in table


def test_the_memo_is_read_in_order():
    value = [{"text": str(n), "items": [n]} for n in range(100)]
    unpickler = pickle.Unpickler(io.BytesIO(pickle.dumps(value)), buffers=[])
    unpickler.load()
    expected = unpickler.memo.copy()
    assert list(map(id, cpython.unpickled_objects(unpickler))) == [
        id(expected[n]) for n in range(len(expected))
    ]
