"""Memory that a fit lets go of once, such as its raw data, neither hides a leak nor makes one."""

import pytest

from memguard.records.units import GIB, KIB, MIB
from tests.guard.simulated import Run, keeping, leaking_natively

ENDLESS = {"sized": False, "endless": True}
RAW = 2 * GIB


def freeing_at(step, train, *, warm_up=0):
    """A run that starts with raw data, and its training step."""
    run = Run()
    run.native = RAW

    def free_and_train(run):
        run.native += warm_up * (run.step == 0) - RAW * (run.step == step)
        train(run)

    return run, free_and_train


@pytest.mark.parametrize(
    ("step", "warm_up"), [(0, 0), (3, 0), (30, 0), (70, 0), (130, 0), (3, 3 * GIB), (70, 3 * GIB)]
)
def test_a_holder_is_confirmed_as_soon_as_without_it_and_stays_so(step, warm_up):
    (usual,) = Run().fit(1, 600, keeping(MIB), **ENDLESS).warned_at
    run, train = freeing_at(step, keeping(MIB), warm_up=warm_up)
    (warned,) = run.fit(1, 600, train, **ENDLESS).warned_at
    assert warned <= 1.25 * usual
    assert (run.finding.holder, run.finding.status) == ("model.outputs", "confirmed")
    assert run.finding.growth_bytes == pytest.approx(MIB, rel=0.05)


@pytest.mark.parametrize("step", [0, 3, 30, 70, 130])
def test_growth_with_no_holder_is_counted_from_there(step):
    (usual,) = Run().fit(1, 600, leaking_natively(MIB), **ENDLESS).warned_at
    run, train = freeing_at(step, leaking_natively(MIB))
    (warned,) = run.fit(1, 600, train, **ENDLESS).warned_at
    assert warned <= step + 2 * usual
    assert (run.finding.kind, run.finding.status) == ("native-growth", "confirmed")
    assert run.finding.phase == "train"


def test_slow_growth_is_still_confirmed_by_its_total():
    run, train = freeing_at(130, keeping(16 * KIB))
    (warned,) = run.fit(300, 4, train).warned_at
    assert 16 * MIB <= warned * 16 * KIB <= 20 * MIB


@pytest.mark.parametrize("step", [0, 30, 130])
def test_a_list_of_what_exists_anyway_is_still_no_leak(step):
    def borrow(run):
        run.add(MIB, borrowed=True)
        run.native -= MIB

    run, train = freeing_at(step, borrow)
    assert not run.fit(3, 200, train).findings


@pytest.mark.parametrize("step", [0, 30, 130])
def test_a_healthy_run_is_hardly_walked_more_for_it(step):
    run, train = freeing_at(step, lambda run: None)
    assert not run.fit(10, 50, train).findings
    assert run.walks <= Run().fit(10, 50).walks + 2


@pytest.mark.parametrize("epochs", [2, 3, 4])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_entries_that_may_be_old_are_new_if_nothing_else_accounts_for_the_gain(epochs, share):
    run, train = freeing_at(int(share * epochs * 200), lambda run: run.add(MIB, borrowed=True))
    findings = run.fit(epochs, 200, train).findings
    assert [(f.holder, f.status) for f in findings] == [("model.outputs", "confirmed")]
