"""What is said of a run is true, on a made-up process."""

from dataclasses import replace

import pytest

from memguard.records.observations import Release, Restraint, Usage
from memguard.records.units import GIB, MIB
from memguard.reporting import text
from tests.guard.simulated import Run, keeping, leaking_natively
from tests.simulated import BASE, OUTPUTS

MAY_EVICT = Usage("train.py:7", restraints=(Restraint(Release.EVICTS, "train.py:8"),))


def test_source_that_may_evict_is_a_doubt_with_an_account_and_no_warning():
    run = Run(usage=MAY_EVICT).fit(20, 10, keeping(2 * MIB))
    assert (run.finding.status, run.warned_at) == ("suspected", [])
    assert run.closing_line.startswith("memguard: memory grew ")
    assert run.closing_line.endswith("MiB in model.outputs (suspected)")


def test_that_doubt_is_confirmed_once_it_takes_a_share_of_the_room():
    run = Run(limit=BASE + GIB, usage=MAY_EVICT).fit(20, 10, keeping(2 * MIB))
    assert run.finding.status == "confirmed"


def test_that_doubt_settles_once_it_is_seen_to_level_off():
    run = Run(usage=MAY_EVICT).fit(30, 10, lambda run: run.step < 100 and run.add(2 * MIB))
    assert run.finding.status == "settled"
    assert "no leak found" in run.closing_line


def test_memory_that_no_allocator_counts_is_growth_and_not_a_cache():
    def leak(run):
        run.foreign += 4 * MIB

    assert Run().fit(12, 10, leak).finding.kind == "native-growth"


def test_a_leak_into_free_space_that_was_given_back_is_counted_once():
    def leak(run):
        run.add(4 * MIB)
        run.slack, run.foreign = run.slack - 4 * MIB, run.foreign + 4 * MIB

    run = Run()
    run.slack, run.foreign = 500 * MIB, -500 * MIB  # trimmed: free to malloc, and not resident
    assert run.fit(12, 10, leak).finding.holder == "model.outputs"


def test_a_line_that_has_heard_of_one_rank_says_so():
    summary = replace(Run().fit(12, 10).history.summary(), ranks=2)
    assert text.format_closing(summary, None) == "memguard: no leak found in 12 epochs on rank 0"


def test_a_process_that_is_over_its_limit_is_told_so():
    run = Run(limit=BASE // 2)
    run.source = "memory_limit"
    run.fit(12, 10)
    assert any("already over its limit" in remark for remark in run.history.summary().remarks)
    assert "no leak found" not in run.closing_line


@pytest.mark.parametrize("room", [200 * MIB, 4 * GIB])
def test_a_list_that_is_emptied_before_each_validation_stops_no_run(room):
    def validate(run):
        if run.monitor.position.validation.index == 0:
            run.holdings.pop(OUTPUTS, None)
        run.add(32 * MIB)

    run = Run(limit=BASE + room, on_limit="stop").fit(12, 10, validate=validate)
    assert (run.step, run.warned_at) == (120, [])
    assert all(finding.status in ("bounded", "settled") for finding in run.findings)


def test_a_forecast_does_not_run_past_the_end_of_the_data():
    assert Run(limit=BASE + GIB).fit(1, 100, keeping(MIB), sized=False).finding.forecast is None


def test_a_backlog_is_never_to_be_cleared():
    run = Run().fit(8, 10, lambda run: run.add(MIB, feeds=True, waits=True))
    assert "the producer outruns the consumer" in run.finding.help
    assert not any("drop" in hint for hint in run.finding.fix_hints)


def test_a_probe_that_always_has_news_does_not_hang_the_run():
    run = Run()
    for probe in run.history.probes[:3]:
        probe.reply = lambda request, reply=probe.reply: reply(request) or True
    assert run.fit(8, 10, leaking_natively(4 * MIB)).step == 80


def test_the_breakdown_adds_up_to_what_the_limit_counts():
    run = Run()
    run.slack, run.foreign, run.workers = 30 * MIB, 20 * MIB, 0
    parts = run.fit(8, 10, keeping(MIB)).history.summary().breakdown["cpu"]
    assert parts.total == run.read().gauges[0].limit.used
    assert (parts.other_objects, parts.allocator_cache) == (80 * MIB, 30 * MIB)


def test_the_holders_of_a_running_job_are_at_most_a_minute_old():
    ages = []

    def step(run):
        run.history.run_log.written = True
        ages.append(run.seconds - run.history.summary().walked_at)

    Run().fit(1, 600, step, seconds=0.5)
    assert 30 < max(ages) <= 60


def test_a_leak_that_begins_once_the_budget_is_spent_still_shows_its_phase():
    def validate(run):
        if run.epoch >= 1000:
            run.add(MIB // 4)

    run = Run().fit(1500, 3, validate=validate, seconds=0.001)
    assert (run.finding.phase, run.finding.status) == ("validation", "confirmed")


def test_a_holder_that_gains_early_in_every_fit_has_not_settled():
    run = Run()
    for _ in range(3):
        run.fit(4, 20, lambda run: run.epoch or run.add(10 * MIB))
    assert (run.finding.status, run.finding.growth_per) == ("suspected", "fit")
    assert "no leak found" not in run.closing_line
