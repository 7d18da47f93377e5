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
    assert (short.walks, long.walks) == (6, 11)  # the start, and epochs 1, 2, 4 and so on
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


def test_optional_work_waits_until_all_work_is_paid_for():
    clock = Process()
    budget = Budget(0.01, lambda: clock.seconds)
    with budget.doing("walk"):
        clock.seconds += 1
    budget.seconds += 1
    clock.seconds = 99
    assert not budget.affords("another task", share=1)
    clock.seconds = 199
    assert budget.affords("another task", share=1)
    assert not budget.affords("walk", share=1)
    clock.seconds = 201
    assert budget.affords("walk", share=1)


def warm_up(size):
    def train(run):
        run.native += size * (run.step == 0)

    return train


@pytest.mark.parametrize(("room", "walks"), [(64_000, 0), (1000, 1)])
def test_warm_up_earns_a_walk_only_where_it_matters_against_the_room(room, walks):
    runs = [Run(limit=BASE + room * MIB).fit(1, 50, warm_up(size)) for size in (0, 100 * MIB)]
    assert runs[1].walks - runs[0].walks == walks


def fill_a_deque(run):
    run.add(MIB // 16, capacity=10_000)


def test_a_container_with_a_capacity_is_not_followed_as_it_fills():
    run = Run().fit(15, 20, fill_a_deque)
    assert (run.finding.status, run.finding.growth_bytes) == ("bounded", 20 * MIB // 16)
    assert run.walks <= Run().fit(15, 20).walks + 3


def test_a_leak_beside_such_a_container_is_confirmed_in_its_usual_time():
    def leak(run):
        run.epoch >= 4 and run.add(MIB, ("model", ".history"))

    run = Run().fit(9, 20, fill_a_deque, end_epoch=leak)
    statuses = {finding.holder: finding.status for finding in run.findings}
    assert statuses == {"model.outputs": "bounded", "model.history": "confirmed"}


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


def test_a_slower_leak_that_strikes_now_and_then_is_confirmed_beside_such_a_container():
    def leak(run):
        run.epoch >= 40 and run.epoch % 2 and run.add(MIB, ("model", ".history"))

    run = Run().fit(80, 20, fill_a_deque, end_epoch=leak)
    assert {f.holder: f.status for f in run.findings}["model.history"] == "confirmed"
