from itertools import pairwise

import pytest

from memguard.records.units import GIB
from memguard.reporting.series import SampleSeries
from tests.reporting.made_up import START, sample


def test_a_short_run_is_kept_whole():
    samples = [sample(n) for n in range(2000)]
    assert list(SampleSeries(samples)) == samples


@pytest.mark.parametrize("devices", [("cpu",), ("cpu", *(f"cuda:{n}" for n in range(8)))])
def test_a_long_run_keeps_its_span_its_spike_and_its_end(devices):
    length, spike = 20_000, 1234
    series = SampleSeries()
    for n in range(length):
        series.append(sample(n, 9 * GIB if n == spike else GIB + n * 7919 % 1000, devices=devices))
        assert len(series) <= 2000
    kept = [int(each.time - START) for each in series]
    assert kept[0] == 0
    assert spike in kept
    assert kept[-250:] == list(range(length - 250, length))
    assert all(0 < later - earlier < length / 25 for earlier, later in pairwise(kept))
