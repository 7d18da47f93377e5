"""Waste that does not grow."""

import pytest

from memguard.records import Phase
from memguard.records.observations import Batch, BatchPair, Garbage, Holding
from memguard.records.units import GIB, MIB
from tests.analysis.simulated import Run
from tests.simulated import BASE

USUAL = Batch(50 * MIB, ((32, 3),))


def statuses(run, epochs=3, **window):
    return [f.status for _ in range(epochs) for f in run.window(**window).findings]


def test_a_stale_state_dict_is_confirmed_at_once_however_small():
    state = Holding(("Saver", ".state", "['net']"), 9000, stale=416)
    finding = Run().window(state).finding
    assert (finding.holder, finding.retained_bytes) == ("Saver.state", 416)
    assert (finding.kind, finding.status) == ("checkpoint-retained", "confirmed")


@pytest.mark.parametrize(
    ("size", "gained", "room", "expected"),
    [
        (MIB, MIB, GIB, []),
        (GIB, MIB, 8 * GIB, []),
        (32 * MIB, 32 * MIB, GIB, ["bounded"] * 3),
        (32 * MIB, 32 * MIB, 100 * MIB, ["suspected", "confirmed", "confirmed"]),
        (GIB, GIB, 8 * GIB, ["suspected", "confirmed", "confirmed"]),
    ],
    ids=["small", "from before the run", "a note", "room is short", "large"],
)
def test_garbage_must_matter_be_the_runs_own_and_be_seen_twice(size, gained, room, expected):
    run = Run(limit=BASE + room).window()
    assert statuses(run, native=gained, garbage=Garbage(size, objects=10)) == expected


def test_garbage_of_small_objects_is_left_to_the_collector_for_longer():
    garbage = Garbage(20 * MIB, objects=100_000)
    assert statuses(Run().window(), native=20 * MIB, garbage=garbage) == []


def test_a_spike_is_worded_with_both_shapes_and_both_peaks():
    run, pair = Run(), BatchPair(Phase.TRAIN, "cpu", USUAL, Batch(3 * GIB, ((7, 3),)))
    assert statuses(run, 2, batches=(pair,)) == ["suspected", "confirmed"]
    finding = run.finding
    assert finding.kind == "batch-spike"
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
    assert statuses(Run(), batches=(pair,)) == []


def test_a_device_spike_counts_the_first_time_since_kernels_are_tried_out_once():
    last = Batch(3 * GIB, ((7, 3),), record=True)
    pair = BatchPair(Phase.VALIDATION, "cuda:0", USUAL, last, first_pass=True)
    assert statuses(Run(), 1, batches=(pair,)) == ["confirmed"]
