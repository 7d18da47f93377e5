"""When the rounds of a fix amount to "fixed"."""

from dataclasses import replace
from itertools import pairwise

import pytest

from memguard.records import FixResult
from memguard.records.observations import Mark, Round
from memguard.records.units import MIB
from tests.guard.simulated import Run

RATE = 8 * MIB


def status_after(epochs, *, comes_back, unexplained=0):
    """Each round takes all that the holder has gained since the one before."""

    def leak(run):
        run.add(RATE)
        run.foreign += unexplained

    tracker = Run().fit(8, 1, leak).history.tracker
    (entry,) = (each for each in tracker.entries if each.cause.holdings)
    results = (FixResult("spill", True, "", freed_bytes=RATE),)
    for earlier, epoch in pairwise(epochs):
        at = replace(entry.cause.trend.end, epoch=epoch, marks=Mark.EPOCH)
        after = RATE * earlier * comes_back
        before = after + RATE * (epoch - earlier)
        tracker.note_round(entry.serial, Round(at, results, before, after, allocated=0))
    return next(each.status for each in tracker.entries if each.serial == entry.serial)


@pytest.mark.parametrize(("comes_back", "status"), [(False, "fixed"), (True, "confirmed")])
def test_rounds_that_get_rarer_do_not_hide_what_comes_back(comes_back, status):
    assert status_after([*range(8, 15), 23], comes_back=comes_back) == status


def test_pages_that_come_back_are_not_excused_as_unexplained_growth():
    assert status_after(range(8, 15), comes_back=True, unexplained=2 * RATE) == "confirmed"
