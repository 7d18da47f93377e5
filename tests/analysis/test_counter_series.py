"""Noise, steps, plateaus and sawtooths never confirm. A steady slope always does."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memguard.analysis.thresholds import Rules
from memguard.records.units import KIB, MIB
from tests.analysis.simulated import Run

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sizes = st.integers(MIB, 400 * MIB)
seeds = st.integers(0, 2**32)


def noise(seed, amplitude, count):
    source = random.Random(seed)
    return [source.uniform(0, amplitude) for _ in range(count)]


@seeded
@given(seeds, st.integers(4, 500))
def test_noise_never_confirms(seed, times_the_floor):
    amplitude = times_the_floor * Rules().unnamed_floor
    shown = [amplitude, 0, amplitude, 0]
    assert not Run().counters(shown + noise(seed, amplitude, 40)).ever_confirmed


def test_noise_that_has_yet_to_show_its_range_seldom_confirms():
    """Its first values may come in rising order, which is all that a leak would show by then."""
    runs = [Run().counters(noise(seed, 64 * MIB, 12)) for seed in range(300)]
    assert sum(run.ever_confirmed for run in runs) <= 3


@seeded
@given(st.dictionaries(st.integers(0, 39), sizes, max_size=4))
def test_steps_never_confirm(steps):
    levels = [sum(size for at, size in steps.items() if at <= epoch) for epoch in range(40)]
    assert not Run().counters(levels).ever_confirmed


@seeded
@given(sizes, st.integers(1, 5), seeds)
def test_a_plateau_after_warming_up_never_confirms(size, warming, seed):
    jitter = noise(seed, 64 * KIB, 40)
    levels = [size * min(epoch + 1, warming) + jitter[epoch] for epoch in range(40)]
    assert not Run().counters(levels).ever_confirmed


@seeded
@given(sizes, st.floats(0.05, 0.35))
def test_a_cache_that_fills_ever_more_slowly_never_confirms(size, misses):
    assert not Run().counters(size * (1 - misses**epoch) for epoch in range(40)).ever_confirmed


@seeded
@given(sizes, st.integers(2, 5), st.integers(0, 4))
def test_a_sawtooth_never_confirms(size, teeth, offset):
    assert not Run().counters(size * ((e + offset) % teeth) for e in range(50)).ever_confirmed


@seeded
@given(st.integers(MIB, 100 * MIB), seeds, st.integers(2, 8))
def test_a_steady_slope_confirms_after_patience_with_its_rate(rate, seed, patience):
    jitter = noise(seed, rate / 10, patience + 1)
    levels = [rate * epoch + jitter[epoch] for epoch in range(patience + 1)]
    run = Run(patience=patience).counters(levels[:-1])
    assert not run.ever_confirmed
    finding = run.counters(levels[-1:]).finding
    assert (finding.kind, finding.status) == ("native-growth", "confirmed")
    assert finding.growth_bytes == pytest.approx(rate, rel=0.1)


@seeded
@given(st.integers(2 * MIB, 50 * MIB), seeds)
def test_a_slope_under_noise_of_twice_its_size_confirms(rate, seed):
    jitter = noise(seed, 2 * rate, 40)
    assert Run().counters(rate * epoch + jitter[epoch] for epoch in range(40)).ever_confirmed


@seeded
@given(st.integers(4 * MIB, 50 * MIB), st.integers(2, 5))
def test_a_leak_that_strikes_every_few_epochs_confirms(size, period):
    assert Run().counters(size * (epoch // period) for epoch in range(40)).ever_confirmed


@seeded
@given(st.integers(MIB, 20 * MIB), st.integers(2, 4))
def test_a_slope_under_a_sawtooth_confirms(rate, teeth):
    levels = (rate * epoch + 3 * rate * (epoch % teeth) for epoch in range(40))
    assert Run().counters(levels).ever_confirmed
