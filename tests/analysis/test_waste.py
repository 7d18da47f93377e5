"""Waste that does not grow, and the approach of a limit."""

import pytest

from memguard.analysis import static_waste as waste
from memguard.analysis.limit_risk import LimitRisk, Stopping
from memguard.analysis.thresholds import Thresholds
from memguard.analysis.tracker import Tracker
from memguard.observations import Batch, BatchPair, Census, Garbage, Holding, Reading
from memguard.records import Limit, Memory, Phase
from memguard.units import GIB, MIB

RULES = Thresholds()
USUAL = Batch(50 * MIB, ((32, 3),))


def statuses(causes, sightings=3):
    tracker, causes, seen = Tracker(RULES), list(causes), []
    for epoch in range(sightings):
        tracker.note_waste(causes, epoch)
        tracker.note_waste(causes, epoch)  # a second look in one epoch is no second sighting
        seen += [entry.status for entry in tracker.entries]
    return seen


def test_a_stale_state_dict_is_confirmed_at_once_however_small():
    state = Holding(("Saver", ".state", "['net']"), 9000, stale=416)
    (cause,) = waste.stale_state(Census({state.route: state}))
    assert (cause.holder, cause.retained) == ("Saver.state", 416)
    assert statuses([cause], sightings=1) == ["confirmed"]


@pytest.mark.parametrize(
    ("size", "gained", "expected"),
    [(MIB, MIB, []), (GIB, MIB, []), (GIB, GIB, ["suspected", "confirmed", "confirmed"])],
)
def test_garbage_must_be_large_the_runs_own_and_seen_twice(size, gained, expected):
    census = Census(garbage=Garbage(size, objects=10))
    causes = waste.waiting_garbage(census, RULES, Phase.TRAIN, fits=1, gained=gained)
    assert statuses(causes) == expected


def test_garbage_of_small_objects_is_left_to_the_collector_for_longer():
    census = Census(garbage=Garbage(20 * MIB, objects=100_000))
    assert list(waste.waiting_garbage(census, RULES, Phase.TRAIN, fits=1, gained=GIB)) == []


def test_a_spike_is_worded_with_both_shapes_and_both_peaks():
    tracker = Tracker(RULES)
    pair = BatchPair(Phase.TRAIN, "cpu", USUAL, Batch(3 * GIB, ((7, 3),)))
    for epoch in range(2):
        tracker.note_waste(waste.spike(pair, RULES), epoch)
    finding = tracker.entries[0].finding()
    assert (finding.kind, finding.status) == ("batch-spike", "confirmed")
    assert all(part in finding.evidence for part in ("[7, 3]", "[32, 3]", "3.0 GiB", "50.0 MiB"))
    assert "drop_last=True" in finding.help


@pytest.mark.parametrize(
    "pair",
    [
        BatchPair(Phase.TRAIN, "cpu", USUAL, Batch(3 * GIB, ((7, 900),))),
        BatchPair(Phase.TRAIN, "cpu", USUAL, Batch(100 * MIB, ((7, 3),))),
        BatchPair(Phase.TRAIN, "cpu", USUAL, Batch(3 * GIB, ((7, 3),)), first_pass=True),
    ],
    ids=["a longer batch", "a mild rise", "compiling for the new shape"],
)
def test_what_is_no_spike(pair):
    assert list(waste.spike(pair, RULES)) == []


def test_a_device_spike_counts_the_first_time_since_kernels_are_tried_out_once():
    last = Batch(3 * GIB, ((7, 3),), record=True)
    pair = BatchPair(Phase.VALIDATION, "cuda:0", USUAL, last, first_pass=True)
    assert statuses(waste.spike(pair, RULES), sightings=1) == ["confirmed"]


def first_danger(levels, *, length=None, **stopping):
    brink = LimitRisk()
    for step, level in enumerate(levels):
        memory = Memory(level, level, limit=Limit("cgroup", 1000 * MIB, level))
        left = None if length is None else length - step
        if brink.check(Reading(0, {"cpu": memory}), step, left, Stopping(**stopping)):
            return level
    return None


def test_the_brink_leaves_room_for_the_save():
    rising = range(500 * MIB, 1000 * MIB, 10 * MIB)
    assert 950 * MIB <= first_danger(rising) <= 980 * MIB
    assert 750 * MIB <= first_danger(rising, save_size=200 * MIB) <= 780 * MIB


def test_the_brink_leaves_room_for_two_validation_passes_and_for_slow_ranks():
    rising = range(500 * MIB, 1000 * MIB, 10 * MIB)
    assert 750 * MIB <= first_danger(rising, validation={"cpu": 100 * MIB}) <= 780 * MIB
    assert 870 * MIB <= first_danger(rising, steps=8) <= 890 * MIB


def test_one_large_allocation_is_no_danger():
    assert first_danger(size * MIB for size in [200] * 4 + [202, 204] + [800] * 9) is None


def test_a_run_that_is_full_but_flat_is_in_no_danger():
    assert first_danger([995 * MIB] * 100) is None


def test_a_run_that_ends_before_the_limit_is_left_to_finish():
    assert first_danger(range(900 * MIB, 980 * MIB, 10 * MIB), length=8) is None
