"""A call of spill does a bounded amount of work, and the next one goes on from there."""

from collections import deque

import numpy as np
import pytest

from memguard.fixes.base import Protected
from memguard.fixes.spill import Spiller, spiller
from memguard.fixes.spill.arrays import Arrays
from tests.fixes.spill_support import on_disk


@pytest.fixture
def screened(monkeypatch):
    """Each call stops after one slice of 50 values. The list counts the values looked at."""
    looks, screen = [], Arrays.screen
    monkeypatch.setattr(spiller, "_SECONDS_PER_CALL", -1)
    monkeypatch.setattr(spiller, "_VALUES_PER_SLICE", 50)
    monkeypatch.setattr(Arrays, "screen", lambda *arguments: looks.append(1) or screen(*arguments))
    return looks


def arrays(count, size=256):
    return [np.ones(size) for _ in range(count)]


def finish(one, holder):
    """The number of calls that it takes."""
    calls = 1
    while one.spill([holder], Protected()).unfinished:
        calls += 1
    return calls


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (list, list),
        (deque, list),
        (lambda values: dict(enumerate(values)), dict.values),
        (lambda v: [[v[:70], v[70:300]], {"a": v[300:]}], lambda h: h[0][0] + h[0][1] + h[1]["a"]),
    ],
)
def test_a_backlog_moves_a_slice_at_a_time(wrap, unwrap, screened):
    kept = wrap(arrays(500))

    assert finish(Spiller(None), kept) == 10
    assert len(screened) == 500
    assert all(map(on_disk, unwrap(kept)))


def test_values_that_cannot_move_end_a_slice_too_and_are_seldom_read_again(screened):
    kept, one = arrays(2000, size=8), Spiller(None)
    assert one.spill([kept], Protected()).unfinished
    assert len(screened) <= 400

    for _ in range(64):
        kept += arrays(1)
        finish(one, kept)

    assert len(screened) < 8 * len(kept)
    assert all(map(on_disk, kept[2000:]))


def test_a_value_that_was_in_use_moves_in_the_next_call(screened):
    kept, one = arrays(200), Spiller(None)
    for _ in range(9):
        kept += arrays(2)
        newest = kept[-1]
        finish(one, kept)
        assert [on_disk(kept[-3]), on_disk(kept[-2]), on_disk(newest)] == [True, True, False]


@pytest.mark.parametrize(
    "grow",
    [lambda kept: kept[7].extend(arrays(1)), lambda kept: kept.insert(0, arrays(1))],
    ids=["inside an entry", "at the front"],
)
def test_growth_elsewhere_than_at_the_end_is_found(grow, screened):
    kept, one = [arrays(1) for _ in range(200)], Spiller(None)
    for _ in range(5):
        grow(kept)
        finish(one, kept)

    assert all(on_disk(array) for entry in kept for array in entry)
