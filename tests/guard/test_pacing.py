"""When the guard reads and walks, and what that may cost."""

from copy import deepcopy

import pytest

from memguard.analysis import thresholds
from memguard.analysis.requests import WalkOwners
from memguard.guard.diagnoser import Diagnoser
from memguard.guard.fit import Fit
from memguard.guard.pacing.batches import Batches
from memguard.guard.pacing.budget import Budget
from memguard.observations import Progress
from memguard.records import Phase
from memguard.units import MIB
from tests.guard.simulated import Run
from tests.simulated import BASE, Process


def test_walks_of_a_healthy_run_get_ever_rarer():
    short, long = Run().fit(16, 20), Run().fit(512, 20)
    assert long.walks == short.walks + 5
    assert (long.findings, long.searches) == ((), 0)


def test_asking_the_walk_policy_spends_and_changes_nothing():
    run = Run().fit(3, 100, lambda run: run.add(MIB))
    history, walks = run.history, run.walks
    before = deepcopy((history.series.observations, history.tracker.entries))
    policy = Diagnoser(history, Fit(run.subject)).policy
    answers = [policy(Progress(steps_per_epoch=100)).requests() for _ in range(2)]
    assert answers[0] == answers[1]
    assert any(isinstance(request, WalkOwners) for request in answers[0])
    assert (history.series.observations, history.tracker.entries) == before
    assert run.walks == walks


def test_the_series_stays_bounded_in_a_long_run():
    run = Run().fit(250, 2, lambda run: run.add(MIB))
    assert len(run.history.series.observations) < 3 * thresholds.WINDOWS_KEPT
    assert run.finding.growth_bytes == 2 * MIB


def test_optional_work_waits_until_the_run_has_earned_it():
    clock = Process()
    budget = Budget(0.01, lambda: clock.seconds)
    with budget.doing("walk", optional=False):
        clock.seconds += 1
    budget.seconds += 1
    clock.seconds = 99
    assert not budget.affords("walk", share=1)
    assert budget.affords("another task", share=1)
    clock.seconds = 101
    assert budget.affords("walk", share=1)


def strides(process, step, steps=4000):
    batches, taken = Batches(Phase.TRAIN, Fit(list)), []
    batches.begin_pass(process.read(), steps, endless=False)
    for batches.index in range(steps):
        if batches.index >= batches.due:
            batches.pace(process.read(), {}, 0.0, 8 * MIB)
            taken.append(batches.due - batches.index)
        process.seconds += 0.01
        process.native += step
    return taken


@pytest.mark.parametrize(
    ("step", "room", "stride"),
    [(0, 64_000, 100), (MIB, 64_000, 8), (0, 100, thresholds.CALM_STRIDE)],
    ids=["calm: once a second", "climbing", "little room"],
)
def test_the_counters_are_read_sooner_as_memory_climbs_or_room_runs_out(step, room, stride):
    assert strides(Process(BASE + room * MIB), step)[-1] == pytest.approx(stride, abs=1)


@pytest.mark.parametrize(
    ("fit", "planned", "left"),
    [({"epochs": 10}, 10, 750), ({"epochs": 10, "steps": 400}, 4, 150), ({}, None, None)],
)
def test_a_fit_ends_at_its_epochs_or_its_steps_whichever_is_first(fit, planned, left):
    fit = Fit(list, **fit)
    batches = Batches(Phase.TRAIN, fit)
    for batches.index in (0, 100, 100):
        batches.begin_pass(Process().read(), 100, endless=False)
    batches.index = 50
    progress = batches.progress(2, fit.epochs, in_pass=True)
    assert (progress.planned_epochs, progress.steps_left) == (planned, left)


@pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")
@pytest.mark.parametrize("seconds", [0.001, 5])
def test_a_run_is_stopped_before_its_limit_at_any_speed(seconds):
    run = Run(limit=BASE + 600 * MIB, on_limit="stop")
    run.fit(1, 5000, lambda run: run.add(MIB), seconds=seconds)
    assert run.monitor.halt.save
    assert 500 < run.step < 600


def dear_readings(run):
    """Each takes a millisecond of the made-up clock."""
    read = run.read

    def slowly(**options):
        run.seconds, run.readings = run.seconds + 0.001, run.readings + 1
        return read(**options)

    run.read, run.readings = slowly, 0
    return run


def test_very_short_and_calm_epochs_are_mostly_left_unread():
    run = dear_readings(Run()).fit(1000, 4, validate=lambda run: None, seconds=0.002)
    assert run.readings < 500
    assert run.closing_line == "memguard: no leak found in 1,000 epochs"


@pytest.mark.parametrize("size", [MIB, MIB // 64], ids=["fast", "slow"])
def test_a_leak_that_begins_among_unread_epochs_is_confirmed_with_its_rate(size):
    run = dear_readings(Run())
    run.fit(1200, 4, lambda run: run.epoch >= 300 and run.add(size), seconds=0.002)
    assert (run.finding.status, run.finding.growth_bytes) == ("confirmed", 4 * size)
