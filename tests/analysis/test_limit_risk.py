"""The model of the limit, on plain readings. Sizes are in MiB, under a limit of 1,000."""

import random

import pytest

from memguard.analysis.limit_risk import LimitRisk, Outlook
from memguard.analysis.save_size import Saving, save_size
from memguard.records import Breakdown, Limit
from memguard.records.observations import SHARED_MEMORY, Census, Gauge, Reading
from memguard.records.units import MIB
from tests.simulated import BASE, Process

RISING = range(100, 1000, 10)


def readings(levels, needs=lambda step: 0, old_peak=0, source="cgroup"):
    peak = old_peak
    for step, level in enumerate(levels):
        peak = max(peak, level + needs(step))
        limit = Limit(source, 1000 * MIB, round(level * MIB))
        gauge = Gauge(source, "cpu", limit, round(peak * MIB), round((peak - level) * MIB))
        yield step, level, Reading(0, {}, gauges=(gauge,))


def first_danger(levels, *, length=None, polled=0, process=None, **outlook):
    risk = LimitRisk()
    for step, level, reading in readings(levels, **process or {}):
        risk.note(reading, step)
        risk.note_poll({"cpu": polled * MIB})
        if risk.danger(Outlook(None if length is None else length - step, **outlook)):
            return level
    return None


def test_the_stop_leaves_room_for_the_save():
    assert 950 <= first_danger(RISING) <= 980
    assert 750 <= first_danger(RISING, save={"cpu": 200 * MIB}) <= 780


def test_the_stop_leaves_room_for_two_validation_passes_and_for_slow_ranks():
    assert 750 <= first_danger(RISING, validation={"cpu": 100 * MIB}) <= 780
    assert 870 <= first_danger(RISING, steps_to_halt=8) <= 890


def test_the_stop_leaves_room_for_what_a_step_needs_for_a_moment():
    assert 350 <= first_danger(RISING, process={"needs": lambda step: 600}) <= 380


def test_a_save_may_use_the_room_of_a_step():
    hungry = {"needs": lambda step: 600}
    assert 350 <= first_danger(RISING, process=hungry, save={"cpu": 500 * MIB}) <= 380


def test_polling_shows_a_need_that_an_old_record_hides():
    hidden = {"needs": lambda step: 600, "old_peak": 999}
    assert 350 <= first_danger(RISING, process=hidden, polled=600) <= 380


@pytest.mark.parametrize("at", [1, 9])
def test_a_need_that_came_once_is_not_kept_free(at):
    assert first_danger(RISING, process={"needs": lambda step: 700 * (step == at)}) >= 950


def test_one_large_allocation_is_no_danger():
    assert first_danger([200] * 4 + [202, 204] + [800] * 9) is None


def test_a_run_that_is_full_but_flat_is_in_no_danger():
    assert first_danger([995] * 100) is None
    assert first_danger([100] * 100, process={"needs": lambda step: 800 + step}) is None


def test_a_run_that_ends_before_the_limit_is_left_to_finish():
    assert first_danger(range(900, 980, 10), length=8) is None


def test_a_little_warm_up_is_no_reason_to_save_a_large_model():
    warm_up = [100 + min(2 * step, 24) for step in range(100)]
    assert first_danger(warm_up, save={"cpu": 950 * MIB}) is None
    assert first_danger(warm_up, save={"cpu": 950 * MIB}, leaking={"cpu"}) is not None


def test_a_save_that_could_never_fit_does_not_end_the_run_early():
    assert first_danger(RISING, save={"cpu": 5000 * MIB}, leaking={"cpu"}) >= 950


def test_noise_near_the_limit_is_seldom_taken_for_a_climb():
    """As of batches on their way from workers. It may rise by chance before it has ever fallen."""

    def noise(seed):
        draw = random.Random(seed)
        return [draw.uniform(700, 900) for _ in range(300)]

    assert sum(first_danger(noise(seed)) is not None for seed in range(100)) <= 5


def test_shared_memory_needs_no_room_for_a_save():
    shared = {"source": SHARED_MEMORY}
    assert first_danger(RISING, process=shared, save={"cpu": 200 * MIB}) >= 970


def test_an_epoch_that_would_not_end_is_not_begun():
    risk = LimitRisk()
    for step, _, reading in readings(RISING):
        risk.note(reading, step)
        assert not risk.danger(Outlook())
        if step % 20 == 19:
            risk.end_epoch()
            if risk.danger(Outlook(whole_epoch=True)):
                break
    assert RISING[step] == 890


def test_a_save_is_sized_where_it_puts_its_copy():
    census = Census(breakdown={"cuda:0": Breakdown(parameters=10, optimizer_state=20)})
    assert +save_size(census, Saving(), has_stepped=True) == {"cpu": 60}
    assert save_size(census, Saving(clones=True), has_stepped=True) == {"cpu": 60, "cuda:0": 30}
    assert +save_size(census, Saving(shards=8), has_stepped=True) == {"cpu": 480}
    by_units = Saving(copies=0, pieces={"cuda:0": 7})
    assert +save_size(census, by_units, has_stepped=True) == {"cuda:0": 7}


def test_optimizer_state_is_assumed_only_before_the_first_step():
    frozen = Census(breakdown={"cpu": Breakdown(parameters=10)})
    assert save_size(frozen, Saving(), has_stepped=False) == {"cpu": 60}
    assert save_size(frozen, Saving(), has_stepped=True) == {"cpu": 20}


def test_one_large_fall_does_not_hide_a_later_climb():
    assert first_danger([100] * 4 + [700] + list(RISING)) >= 900


@pytest.mark.parametrize(("steps_per_rise", "is_near"), [(1, False), (60, True)])
def test_below_an_old_high_a_leak_leaps_no_further_than_memory_has(steps_per_rise, is_near):
    risk, process = LimitRisk(), Process(BASE + 500 * MIB)
    for step in range(1, 402):
        process.native = 3 * MIB * (step % 140 // steps_per_rise * steps_per_rise)
        process.native += 20 * MIB * (step == 139)  # the old high
        risk.note(process.read(), step)
    outlook = Outlook(leaking={"cpu"}, leaks={"cpu": (180 * MIB, MIB)})
    assert (risk.danger(outlook) is not None) is is_near
