"""A calm run is read less often than it has phases and epochs, and loses no verdict by that."""

import pytest

from memguard.records import Phase
from memguard.records.units import MIB
from tests.guard.simulated import Run
from tests.simulated import BASE


def test_very_short_and_calm_epochs_are_mostly_left_unread():
    run = Run().fit(4000, 4, validate=lambda run: None, seconds=0.002)
    assert run.readings < 2000
    assert run.closing_line == "memguard: no leak found in 4,000 epochs"


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize("start", [5998, 6003, *range(6000, 7000, 143)])
@pytest.mark.parametrize(("size", "room"), [(1, 2000), (24, 2000), (48, 1000), (64, 1000)])
def test_a_leak_that_begins_between_two_readings_is_stopped(start, size, room):
    run = Run(limit=BASE + room * MIB, on_limit="stop")
    run.fit(12, 1000, lambda run: run.step >= start and run.add(size * MIB), seconds=0.0002)
    assert run.monitor.halt.save
    assert run.read().headroom > 0


@pytest.mark.parametrize("size", [MIB, MIB // 64], ids=["fast", "slow"])
def test_a_leak_that_begins_among_unread_epochs_is_confirmed_with_its_rate(size):
    run = Run()
    run.fit(1200, 4, lambda run: run.epoch >= 300 and run.add(size), seconds=0.002)
    assert (run.finding.status, run.finding.growth_bytes) == ("confirmed", 4 * size)


def test_the_size_of_confirmed_native_growth_stays_current():
    def validate(run):
        run.native += MIB // 2 * (run.epoch >= 400)

    run = Run().fit(500, 10, validate=validate, seconds=0.002)
    assert run.finding.retained_bytes == pytest.approx(run.native, rel=0.15)


def test_a_leak_in_a_late_fit_is_confirmed_in_that_fit():
    run = Run()
    for _ in range(6):
        run.fit(2, 50, seconds=0.002)
    run.fit(2, 50, lambda run: run.add(MIB), seconds=0.002)
    assert run.finding.status == "confirmed"


@pytest.mark.parametrize("seconds", [0.002, 0.05])
@pytest.mark.parametrize("every", [1, 3])
def test_the_phase_of_native_growth_that_begins_in_a_calm(seconds, every):
    def validate(run):
        run.native += 2 * MIB * (run.epoch >= 20 and run.epoch % every == 0)

    run = Run().fit(250, 10, validate=validate, seconds=seconds)
    assert (run.finding.status, run.finding.phase) == ("confirmed", Phase.VALIDATION)
    assert run.finding.growth_bytes == pytest.approx(8 * MIB / every, rel=0.1)


def test_readings_inside_a_pass_do_not_put_off_the_next_end_of_an_epoch():
    def leak(run):
        run.epoch >= 20 and run.add(MIB)

    run = Run(overhead=0.001).fit(30, 400, end_epoch=leak, seconds=0.005)
    assert run.finding.status == "confirmed"


def test_a_confirmed_leak_is_read_as_rarely_and_keeps_its_rate():
    run = Run().fit(2000, 4, lambda run: run.add(MIB // 4), seconds=0.002)
    assert (run.finding.status, run.finding.growth_bytes) == ("confirmed", MIB)
    assert run.readings < 500


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize("size", [MIB // 2, 8 * MIB, 48 * MIB])
@pytest.mark.parametrize("calm_epochs", [5, 300])
def test_a_leak_after_a_calm_is_stopped_before_the_limit(size, calm_epochs):
    run = Run(limit=BASE + 2000 * MIB, on_limit="stop")
    run.fit(2000, 4, lambda run: run.epoch >= calm_epochs and run.add(size), seconds=0.002)
    assert run.monitor.halt.save
    assert 1000 * MIB < run.read().in_use - BASE < 2000 * MIB


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize("start", range(84, 124, 6))
def test_a_large_leak_at_each_epochs_end_is_stopped_wherever_in_a_calm_it_begins(start):
    def end_epoch(run):
        run.add(MIB, ("model", ".replay"), capacity=1000)
        run.epoch >= start and run.add(150 * MIB)

    run = Run(limit=BASE + 1500 * MIB, on_limit="stop")
    run.fit(start + 20, 1, end_epoch=end_epoch, seconds=0.002)
    assert run.monitor.halt.save
    assert run.read().headroom > 0


@pytest.mark.parametrize("epochs", range(70, 130, 7))
def test_a_leak_in_the_last_epochs_of_a_calm_run_is_confirmed(epochs):
    def end_epoch(run):
        run.native += 2 * MIB * (run.epoch >= epochs - 24)

    run = Run().fit(epochs, 4, end_epoch=end_epoch, seconds=0.002)
    assert (run.finding.kind, run.finding.status) == ("native-growth", "confirmed")


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize("start", [11, 12, 13])
def test_the_stride_follows_room_that_other_processes_take(start):
    def train(run):
        run.siblings = 30_000 * MIB * (run.epoch >= 10)
        run.epoch >= start and run.add(32 * MIB)

    run = Run(limit=BASE + 32_000 * MIB, on_limit="stop")
    run.fit(40, 100, train, seconds=0.002)
    assert run.monitor.halt.save
    assert run.read().headroom > 0
