"""What a healthy run is spared, counted in searches and polled batches, and never in time."""

import ctypes
import gc

import numpy as np
import pytest

import memguard
from memguard.guard.probes import walks
from memguard.measure.counters.peaks import PeakWatch
from memguard.measure.walk.heap_search import HeapSearch
from tests.findings import the_finding

MIB = 2**20


@pytest.fixture
def calls(monkeypatch):
    made = []

    def note(cls, name):
        method = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, **k: (made.append(name), method(*a, **k))[1])

    note(walks, "can_list_old_objects")
    note(HeapSearch, "walk")
    note(PeakWatch, "stop")
    return made


@pytest.fixture
def no_full_collection():
    gc.collect()
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10**6)
    yield
    gc.set_threshold(young, middle, old)
    gc.collect()


def leave_old_garbage(contents):
    figure = {"contents": contents}
    figure["canvas"] = figure
    gc.collect(1)


def leave_small_cycles(count):
    cycles = [[bytes(60)] for _ in range(count)]
    for cycle in cycles:
        cycle.append(cycle)
    gc.collect(1)


@pytest.mark.usefixtures("no_full_collection")
@pytest.mark.parametrize(
    ("contents", "scans"),
    [
        (lambda: np.ones(3 * MIB, "uint8"), 2),
        (lambda: [[bytes(400), float(number)] for number in range(4000)], 3),
    ],
    ids=["arrays", "small objects"],
)
def test_harmless_garbage_costs_a_few_scans_and_no_search(contents, scans, calls):
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(18)):
            leave_old_garbage(contents())
    assert 1 <= calls.count("can_list_old_objects") <= scans
    assert "walk" not in calls
    assert not guard.report.findings


@pytest.mark.usefixtures("no_full_collection")
@pytest.mark.parametrize("idle", [(), (5, 6, 7), (2, 3, 6)], ids=str)
def test_more_small_garbage_than_a_scan_takes_in_costs_no_search(idle, calls):
    with memguard.watch(None) as guard:
        for epoch in guard.epochs(range(16)):
            if epoch not in idle:
                leave_small_cycles(16_000)
    assert "can_list_old_objects" in calls
    assert "walk" not in calls
    assert not guard.report.findings


@pytest.mark.usefixtures("no_full_collection")
def test_garbage_that_outgrows_its_note_is_still_confirmed():
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(11)):
            leave_old_garbage(np.ones(8 * MIB, "uint8"))
        assert the_finding(guard).kind == "cycle-garbage"


@pytest.mark.slow
@pytest.mark.usefixtures("no_full_collection")
def test_garbage_that_is_only_part_of_a_rise_does_not_spare_the_search(calls):
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    with memguard.watch(None) as guard:
        blocks = []
        for _ in guard.epochs(range(7)):
            blocks.append(libc.malloc(3 * MIB // 2))
            leave_old_garbage(np.ones(MIB, "uint8"))
    list(map(libc.free, blocks))
    assert "walk" in calls


def run_batches(need, wait_for_poll, epochs):
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(epochs)):
            for batch in range(12):
                scratch = np.ones(need(batch), "uint8")
                wait_for_poll()
                del scratch
                guard.step()
    return guard


@pytest.mark.parametrize(
    ("need", "polls"),
    [(lambda _: MIB, 2), (lambda _: 40 * MIB, 4), (lambda n: 40 * MIB * (n % 4 == 3), 7)],
    ids=["light", "all heavy", "accumulating"],
)
def test_few_batches_of_a_healthy_run_are_polled(need, polls, calls, wait_for_poll):
    guard = run_batches(need, wait_for_poll, epochs=8)
    assert calls.count("stop") <= polls
    assert not guard.report.findings + guard.report.notes


def test_a_hungry_last_batch_is_confirmed_in_the_third_pass(wait_for_poll):
    guard = run_batches(lambda batch: 40 * MIB * (batch == 11), wait_for_poll, epochs=3)
    assert the_finding(guard).kind == "batch-spike"


def test_trials_that_are_left_to_the_collector_draw_no_suspicion_and_no_search(calls):
    suspected = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(8):
            trial = {"weights": np.ones(2 * MIB, "uint8")}
            trial["trainer"] = trial
            with memguard.watch(trial, on_finding=suspected.append) as guard:
                list(guard.epochs(range(2)))
    finally:
        gc.enable()
    assert [finding for finding in suspected if finding.status != "bounded"] == []
    assert not {"can_list_old_objects", "walk"} & set(calls)


@pytest.mark.parametrize("collected_in", [(5, 6, 8), (4, 7), (2, 6), (3, 7)], ids=str)
def test_trials_that_pile_up_are_confirmed_whenever_the_collector_comes(collected_in):
    torch = pytest.importorskip("torch")

    def trial(number):
        model = torch.nn.Module()
        model.register_buffer("table", torch.ones(34 * MIB // 4))
        model.trainer = [model]
        if number in collected_in:
            gc.collect(1)
        with memguard.watch(model) as guard:
            list(guard.epochs(range(1)))
        return guard

    gc.collect()
    gc.disable()
    try:
        guard = [trial(number) for number in range(1, 9)][-1]
    finally:
        gc.enable()
        gc.collect()
    finding = the_finding(guard)
    assert (finding.kind, finding.status) == ("cycle-garbage", "confirmed")
