"""The model of the limit on a card of 10,000 MiB, from an allocator's counters after each step."""

from memguard.analysis.limit_risk import LimitRisk, Outlook
from memguard.measure.counters.cards import Cards
from memguard.records.observations import Reading
from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters


def kept_at_the_stop(counters, polled=0, **facts):
    """``counters`` gives reserved, peak and split MiB for what is kept, 20 more in each step."""
    risk = LimitRisk()
    for step, kept in enumerate(range(0, 10_000, 20)):
        reserved, peak, split = (size and size * MIB for size in counters(kept))
        device = DeviceCounters(kept * MIB, reserved, peak, 10_000 * MIB, split=split, **facts)
        _, gauges = Cards().read({"cuda:0": device})["cuda:0"]
        risk.note(Reading(0, {}, gauges=tuple(gauges)), step)
        risk.note_poll({"cuda:0": polled * MIB})
        if risk.danger(Outlook()):
            return kept
    return None


def test_room_is_kept_for_the_next_segment_that_a_step_will_need():
    """It would die with 6,000 kept: 3,500 for the step leave no whole 1,000 on the card."""

    def by_segments(kept):
        return 3500 + -(-kept // 1000) * 1000 if kept else 0, kept + 3500, 0

    assert 5000 < kept_at_the_stop(by_segments) < 5500


def test_a_polled_step_is_not_charged_for_the_split_blocks_that_serve_it():
    def fragmented(kept):
        return kept + 3000, 9999, 2000

    assert 6900 < kept_at_the_stop(fragmented, polled=3000) < 7000


def test_where_splits_go_uncounted_a_part_of_the_step_is_kept_free():
    assert 5900 < kept_at_the_stop(lambda kept: (10_000, kept + 3000, None)) < 6000


def test_that_margin_leaves_a_crowded_run_half_of_its_room():
    assert 450 < kept_at_the_stop(lambda kept: (10_000, kept + 9000, None)) < 550


def test_the_workspaces_of_trials_are_no_need_of_a_step():
    """Each of the first shapes borrows all that is free, and the cache is emptied after it."""

    def with_trials(kept):
        return kept + 2000, 9900 + min(kept, 200) // 20, 0

    assert kept_at_the_stop(with_trials) < 200
    assert 7800 < kept_at_the_stop(with_trials, runs_trials=True) < 8000


def test_peaks_are_believed_despite_trials_if_the_program_empties_the_cache():
    assert 6900 < kept_at_the_stop(lambda kept: (kept + 2, kept + 3000, 0), runs_trials=True) < 7000
