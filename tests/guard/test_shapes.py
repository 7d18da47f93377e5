"""The verdict for each shape of run, on a made-up process with a made-up clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memguard.records.units import KIB, MIB
from tests.guard.simulated import Run, keeping, leaking_natively
from tests.simulated import BASE

seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)


@seeded
@given(
    st.integers(64 * KIB, 4 * MIB),
    st.sampled_from([2, 3, 4, 6, 10, 24, 60]),
    st.floats(1e-4, 30),
)
def test_the_same_growth_per_step_gets_one_verdict_in_any_epochs_at_any_speed(
    size, epochs, seconds
):
    steps = 600 // epochs
    finding = Run().fit(epochs, steps, keeping(size), seconds=seconds).finding
    assert (finding.status, finding.holder) == ("confirmed", "model.outputs")
    assert (finding.growth_per, finding.phase) == ("epoch", "train")
    assert finding.growth_bytes == pytest.approx(size * steps, rel=0.05)


@seeded
@given(st.integers(64 * KIB, 4 * MIB), st.integers(2, 4), st.floats(1e-4, 30))
def test_speed_does_not_change_the_step_of_the_warning(size, epochs, seconds):
    def warned_at(seconds):
        return Run().fit(epochs, 100, keeping(size), seconds=seconds).warned_at

    assert warned_at(seconds) == warned_at(0.3) != []


@pytest.mark.parametrize("steps", [20, 300, 3000])
@pytest.mark.parametrize("epochs", [2, 10])
def test_a_leak_in_each_step_is_confirmed_within_a_quarter_of_the_second_pass(epochs, steps):
    (step,) = Run().fit(epochs, steps, keeping(256 * KIB)).warned_at
    assert steps < step <= 1.25 * steps


def test_a_loader_with_no_length_is_as_long_as_its_first_pass():
    (step,) = Run().fit(3, 400, keeping(MIB), sized=False).warned_at
    assert 400 < step <= 500


def test_growth_in_the_only_epoch_stays_a_suspect_and_is_in_the_closing_line():
    run = Run().fit(1, 750, keeping(MIB))
    assert (run.finding.status, run.warned_at) == ("suspected", [])
    assert (run.finding.growth_bytes, run.finding.growth_per) == (750 * MIB, "epoch")
    account = "memory grew 750.0 MiB in 1 epoch: 750.0 MiB in model.outputs (suspected)"
    assert run.closing_line == f"memguard: {account}"


def test_growth_in_a_first_pass_is_confirmed_if_the_limit_comes_before_its_end():
    (step,) = Run(limit=BASE + 400 * MIB).fit(1, 390, keeping(2 * MIB)).warned_at
    assert step < 100


def test_on_endless_data_no_cache_can_pay_off():
    run = Run().fit(1, 600, keeping(MIB), sized=False, endless=True)
    assert (run.finding.status, run.finding.growth_per) == ("confirmed", "step")


@pytest.mark.parametrize(("epochs", "every"), [(10, 100), (1, 10)], ids=["epochs", "mid-epoch"])
def test_a_validation_leak_is_confirmed_by_its_third_pass(epochs, every):
    run = Run()
    run.fit(epochs, 100, validate=keeping(MIB), validate_every=every)
    assert run.finding.kind == "validation-leak"
    assert run.warned_at == [3 * every]


@pytest.mark.parametrize("patience", [3, 5, 8])
def test_growth_once_an_epoch_is_confirmed_after_patience_rises(patience):
    run = Run(patience=patience)
    run.fit(12, 50, end_epoch=keeping(4 * MIB))
    assert run.warned_at in ([patience * 50], [(patience + 1) * 50])


def test_growth_below_min_growth_is_confirmed_by_its_total():
    run = Run().fit(400, 4, keeping(16 * KIB))
    (step,) = run.warned_at
    assert 16 * MIB <= step * 16 * KIB <= 20 * MIB


def test_growth_that_nothing_holds_is_searched_for_before_it_is_called_native():
    run = Run().fit(10, 50, leaking_natively(MIB))
    assert (run.finding.kind, run.finding.status) == ("native-growth", "confirmed")
    assert 2 <= run.searches <= 4
    assert "all other modules" in run.finding.evidence


@pytest.mark.parametrize("epochs", [2, 3, 10])
def test_a_cache_that_fills_in_the_first_pass_draws_no_warning(epochs):
    run = Run().fit(epochs, 300, lambda run: run.epoch or run.add(MIB))
    assert [finding.status for finding in run.findings] == ["settled"]
    assert ("no leak found" if epochs > 5 else "too short to judge") in run.closing_line


def test_a_confirmed_leak_settles_inside_one_long_epoch():
    run = Run().fit(1, 3000, lambda r: r.step < 400 and r.add(MIB), sized=False, endless=True)
    assert run.warned_at
    assert run.finding.status == "settled"
    assert "no leak found" not in run.closing_line


def test_each_fit_that_leaks_is_stopped():
    run = Run(on_leak="stop")
    for _ in range(3):
        began = run.step
        assert run.fit(20, 100, keeping(MIB)).monitor.halt
        assert run.step - began < 300


def test_workers_are_followed_through_a_first_pass_that_earns_no_time():
    def leak(run):
        run.workers = run.step * MIB

    run = Run(overhead=1e-9).fit(1, 400, leak, seconds=0, sized=False, endless=True)
    assert run.finding.kind == "worker-growth"


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize(
    ("start", "size", "room"),
    [(0, 4, 1800), (0, 4, 3000), (2050, 4, 1800), (2050, 60, 6000), (1850, 4, 700)],
)
def test_the_epochs_in_which_a_leak_begins_and_is_stopped_do_not_lower_its_rate(start, size, room):
    run = Run(limit=BASE + room * MIB, on_limit="stop")
    run.fit(12, 300, lambda run: run.step >= start and run.add(size * MIB), seconds=0.002)
    steps = 300 if run.finding.growth_per == "epoch" else 1
    assert run.finding.growth_bytes == pytest.approx(steps * size * MIB, rel=0.1)


@pytest.mark.parametrize("epochs", [2, 3, 8])
@pytest.mark.parametrize("burst", [range(1), range(30), range(270, 300)], ids=str)
def test_a_burst_in_each_epoch_is_not_taken_for_its_pace(burst, epochs):
    run = Run().fit(epochs, 300, lambda run: run.step % 300 in burst and run.add(20 * MIB))
    assert run.finding.growth_bytes == pytest.approx(len(burst) * 20 * MIB, rel=0.1)
