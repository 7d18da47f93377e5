"""Stops, forecasts and deaths of a made-up process."""

import pytest

from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.interpreter.memory_errors import failure_of
from memguard.records.observations import Release, Restraint, Usage
from memguard.records.scene import Shortage
from memguard.records.units import GIB, MIB
from tests.guard.simulated import Run, keeping, leaking_natively
from tests.simulated import BASE

pytestmark = pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")


def test_a_fast_leak_after_a_long_calm_is_stopped_in_time():
    run = Run(limit=BASE + GIB, on_limit="stop")
    run.fit(1, 20_000, lambda run: run.step > 9000 and run.add(32 * MIB), seconds=1e-5)
    assert run.monitor.halt.save
    assert 9000 < run.step < 9032


def test_the_forecast_counts_what_a_step_needs():
    run = Run(limit=BASE + 24 * GIB)
    run.transient = 16 * GIB
    run.fit(8, 8, lambda run: run.add(64 * MIB))
    assert run.finding.forecast.epoch == pytest.approx(16, abs=0.5)


def test_the_forecast_counts_the_other_ranks_under_one_limit():
    def leak(run):
        run.add(8 * MIB)
        run.siblings += 7 * 8 * MIB

    run = Run(limit=BASE + 8 * GIB).fit(8, 8, leak)
    assert run.finding.forecast.epoch == pytest.approx(16, abs=0.5)


def test_a_leak_in_another_process_under_the_limit_stops_this_one():
    def leak(run):
        run.siblings += 8 * MIB

    run = Run(limit=BASE + 800 * MIB, on_limit="stop").fit(20, 10, leak)
    assert 80 < run.step < 100


@pytest.mark.parametrize(
    ("words", "death"),
    [
        ("DataLoader worker (pid 7) is killed by signal: Killed. ", Shortage.WORKER),
        (
            "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible",
            Shortage.SHARED,
        ),
        ("unable to write to file </torch_7_1_0>: No space left on device (28)", Shortage.SHARED),
        ("unable to allocate shared memory(shm) for file </torch_7>: Success (0)", Shortage.SHARED),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(h)`", Shortage.DEVICE),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", Shortage.DEVICE),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", Shortage.DEVICE),
        (
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
            Shortage.HOST,
        ),
        ("DataLoader worker (pid 7) is killed by signal: Segmentation fault. ", None),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", None),
    ],
)
def test_errors_that_mean_memory_ran_out(words, death):
    error = RuntimeError(words)
    wrapper = RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly")
    wrapper.__cause__ = RuntimeError(words)
    found = [failure_of(each) for each in (error, wrapper)]
    assert [each and each[0].shortage for each in found] == [death, death]


def test_a_leak_from_fit_to_fit_is_stopped_in_the_fit_that_would_not_end():
    run, fits = Run(limit=BASE + 490 * MIB, on_limit="stop"), 0
    while not (fits and run.monitor.halt):
        run.fit(1, 4, end_epoch=lambda run: run.add(20 * MIB))
        fits += 1
        assert run.read().headroom > 0
    assert fits > 20


def test_a_loop_with_no_steps_is_stopped_although_few_epochs_fit():
    run = Run(limit=BASE + 380 * MIB, on_limit="stop")
    monitor = Monitor(run.history, Fit(run.subject))
    for epoch in range(4):
        monitor.begin_epoch(epoch)
        assert bool(monitor.halt) == (epoch == 3)
        run.native += 100 * MIB


@pytest.mark.parametrize(
    ("restraints", "halts"), [((Restraint(Release.INDEXES, "a.py:1"),), False), ((), True)]
)
def test_a_cache_that_has_filled_is_not_expected_to_fill_again(restraints, halts):
    def end_epoch(run):
        run.monitor.look_ahead()

    run = Run(limit=BASE + 320 * MIB, on_limit="restart", usage=Usage("a.py:1", None, restraints))
    run.fit(3, 80, lambda run: run.epoch or run.add(2 * MIB), end_epoch=end_epoch)
    assert bool(run.monitor.halt) == halts


@pytest.mark.parametrize("row", [keeping, leaking_natively])
def test_a_leak_is_stopped_although_it_stays_below_an_earlier_high(row):
    def train(run):
        run.siblings = 1990 * MIB * (run.step < 10)
        run.step >= 40 and row(8 * MIB)(run)

    run = Run(limit=BASE + 2000 * MIB, on_limit="stop").fit(30, 20, train)
    assert run.monitor.halt.save
    assert 16 * MIB < run.read().headroom < 400 * MIB


def test_a_leak_that_each_epochs_end_copies_is_stopped_before_the_copy_that_cannot_fit():
    def concatenate(run):
        assert 2 * run.step * MIB < 500 * MIB, "it ran out"
        run.transient = run.step * MIB
        run.read()
        run.transient = 0

    run = Run(limit=BASE + 500 * MIB, on_limit="stop")
    run.fit(40, 50, keeping(MIB), end_epoch=concatenate)
    assert run.monitor.halt.save
    assert run.step >= 150


@pytest.mark.parametrize(("source", "is_forecast"), [("cgroup", True), ("rlimit", False)])
def test_workers_do_not_fill_the_rlimit_of_their_parent(source, is_forecast):
    def leak(run):
        run.workers = run.step * MIB

    run = Run(limit=BASE + GIB)
    run.source = source
    assert (run.fit(8, 10, leak).finding.forecast is not None) is is_forecast
