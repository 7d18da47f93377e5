"""The approach of a limit, on plain readings."""

from memguard.analysis.limit_risk import LimitRisk, Stopping
from memguard.observations import Reading
from memguard.records import Limit, Memory
from memguard.units import MIB


def first_danger(levels, *, length=None, **stopping):
    risk = LimitRisk()
    for step, level in enumerate(levels):
        memory = Memory(level, level, limit=Limit("cgroup", 1000 * MIB, level))
        left = None if length is None else length - step
        if risk.check(Reading(0, {"cpu": memory}), step, left, Stopping(**stopping)):
            return level
    return None


def test_the_stop_leaves_room_for_the_save():
    rising = range(500 * MIB, 1000 * MIB, 10 * MIB)
    assert 950 * MIB <= first_danger(rising) <= 980 * MIB
    assert 750 * MIB <= first_danger(rising, save_size=200 * MIB) <= 780 * MIB


def test_the_stop_leaves_room_for_two_validation_passes_and_for_slow_ranks():
    rising = range(500 * MIB, 1000 * MIB, 10 * MIB)
    assert 750 * MIB <= first_danger(rising, validation={"cpu": 100 * MIB}) <= 780 * MIB
    assert 870 * MIB <= first_danger(rising, steps=8) <= 890 * MIB


def test_one_large_allocation_is_no_danger():
    assert first_danger(size * MIB for size in [200] * 4 + [202, 204] + [800] * 9) is None


def test_a_run_that_is_full_but_flat_is_in_no_danger():
    assert first_danger([995 * MIB] * 100) is None


def test_a_run_that_ends_before_the_limit_is_left_to_finish():
    assert first_danger(range(900 * MIB, 980 * MIB, 10 * MIB), length=8) is None
