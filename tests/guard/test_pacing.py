"""When the guard reads and walks, and what that may cost."""

from dataclasses import replace

import pytest

from memguard.analysis import thresholds
from memguard.guard.budget import Bucket, Budget
from memguard.guard.fit import Fit
from memguard.guard.position import Position
from memguard.records.observations import Moment
from memguard.records.units import MIB
from tests.guard.simulated import Run, leaking_natively
from tests.simulated import BASE, Process


def test_walks_of_a_healthy_run_get_ever_rarer():
    short, long = Run().fit(16, 20), Run().fit(512, 20)
    assert (short.walks, long.walks) == (6, 11)  # the start, and epochs 1, 2, 4 and so on
    assert (long.findings, long.searches) == ((), 0)


def test_the_series_stays_bounded_in_a_long_run():
    run = Run().fit(250, 2, lambda run: run.add(MIB))
    assert len(run.history.timeline.observations) < 3 * thresholds.KEPT
    assert run.finding.growth_bytes == 2 * MIB


def test_a_task_runs_freely_on_what_is_saved_up_and_then_rests_in_proportion_to_its_cost():
    clock = Process()
    budget = Budget(0.01, Bucket(0.25), lambda: clock.seconds, lambda: clock.seconds)
    for allowed in (True, False):
        with budget.doing("reading"):
            clock.seconds += 0.2
        assert budget.allows("reading") == allowed
    assert budget.allows("another task")
    with budget.doing("search"):
        clock.seconds += 9
    clock.seconds = 640
    assert not budget.allows("reading")
    clock.seconds = 641
    assert budget.allows("reading")
    assert not budget.allows("search")
    clock.seconds, budget.has_credit = 9.4 + 9 * 400 + 1, True
    budget.spend(100)
    assert budget.allows("search")


def test_a_debt_leaves_the_opening_whole_and_is_paid_before_more_is_saved():
    clock = Process()
    budget = Budget(0.01, Bucket(), lambda: clock.seconds, lambda: clock.seconds)
    budget.owe(0.4)
    assert budget.has_plenty
    budget.spend(thresholds.OPENING_SECONDS)
    for clock.seconds, is_refilled in ((80, False), (129, False), (131, True)):
        assert budget.has_plenty == is_refilled


def test_a_task_inside_another_is_paid_for_once():
    clock = Process()
    budget = Budget(0.01, Bucket(), lambda: clock.seconds, lambda: clock.seconds)
    with budget.doing("reading"), budget.doing("walk"):
        clock.seconds += 1
    assert (budget.seconds, budget.allows("reading"), budget.allows("walk")) == (1, True, False)


@pytest.mark.parametrize(
    ("epochs", "steps", "seconds"),
    [(8000, 1, 0.01), (2000, 4, 0.002), (20, 2000, 0.002), (1, 30_000, 0.005), (40, 50, 0.5)],
)
@pytest.mark.parametrize(("leak", "fixed", "share"), [(0, 1, 0.01), (MIB // 8, 3, 0.02)])
def test_a_run_costs_what_is_promised(epochs, steps, seconds, leak, fixed, share):
    run = Run().fit(epochs, steps, lambda run: leak and run.add(leak), seconds=seconds)
    assert run.spent < fixed + share * epochs * steps * seconds
    assert bool(run.findings) == bool(leak)


def test_the_hooks_of_quick_steps_count_towards_the_share():
    short, long = (Run().fit(n, 100, fill_a_deque, seconds=0.002) for n in (800, 1600))
    assert long.spent - short.spent < 0.01 * 800 * 100 * 0.002


def test_those_hooks_leave_the_credit_for_a_verdict():
    clock = Process()
    budget = Budget(0.01, Bucket(), lambda: clock.seconds, lambda: clock.seconds)
    budget.unpaid_batches = 10**9
    assert not budget.has_plenty
    budget.has_credit = True
    assert budget.has_plenty


def test_one_rise_in_a_healthy_run_does_not_earn_what_a_leak_may_cost():
    def rise_once(run):
        run.native += 2 * MIB * (run.epoch == 3000)

    def creep(run):
        run.native += MIB // 4000

    for end_epoch in (rise_once, creep):
        run = Run().fit(8000, 1, end_epoch=end_epoch, seconds=0.01)
        assert run.spent < thresholds.OPENING_SECONDS + 0.01 * 80
        assert not run.findings


def test_the_second_is_for_the_process_and_not_for_each_fit():
    run = Run()
    for _ in range(300):
        run.fit(2, 50, validate=lambda run: None, seconds=0.005)
    assert run.spent < 1 + 0.01 * 300 * 100 * 0.005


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


@pytest.mark.parametrize(
    ("step", "room", "stride"),
    [(0, 64_000, 100), (MIB, 64_000, 8), (0, 600, 9)],
    ids=["calm: once a second", "climbing", "little room"],
)
def test_the_counters_are_read_sooner_as_memory_climbs_or_room_runs_out(step, room, stride):
    run, counts = Run(limit=BASE + room * MIB), []

    def train(run):
        run.native += step
        counts.append(run.readings)

    run.fit(1, 1500, train, seconds=0.01)
    assert 1000 / (counts[1400] - counts[400]) == pytest.approx(stride, rel=0.2)


@pytest.mark.parametrize(
    ("fit", "planned", "left"),
    [({"epochs": 10}, 10, 750), ({"epochs": 10, "steps": 400}, 4, 150), ({}, None, None)],
)
def test_a_fit_ends_at_its_epochs_or_its_steps_whichever_is_first(fit, planned, left):
    position = Position(Fit(list, **fit), Moment())
    for position.training.index in (0, 100, 100):
        position.training.begin_pass(100, endless=False)
    position.epoch, position.in_epoch, position.training.index = 2, True, 50
    progress = position.progress()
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


class Fragmented(Run):
    """malloc's counters take 10 ms, so unless the guard insists they are read every 4 s."""

    next_count = 0

    def read(self, *, thorough=False, insist=False):
        if exact := insist or self.seconds >= self.next_count:
            self._spend(0.01)
            self.next_count = self.seconds + 4
        return replace(super().read(), exact=exact)


@pytest.mark.parametrize("epochs", [12, 30])
def test_a_small_native_leak_is_confirmed_and_stays_so_while_malloc_is_slow(epochs):
    run = Fragmented().fit(epochs, 20, end_epoch=leaking_natively(2 * MIB), seconds=0.02)
    assert (run.finding.kind, run.finding.status) == ("native-growth", "confirmed")
