"""Growth with a visible bound is a note, for as long as the bound holds and fits."""

import random
from dataclasses import replace

import pytest

from memguard.analysis.evidence import Bound
from memguard.analysis.findings import finding_of
from memguard.records import Forecast, Limit, Phase
from memguard.records.observations import Holding, Release, Restraint, Usage
from memguard.records.units import KIB, MIB
from tests.guard.simulated import Run
from tests.simulated import BASE, OUTPUTS


def source(release, **facts):
    return Usage("train.py:7", restraints=(Restraint(release, "train.py:9", **facts),))


def keep(run):
    run.add(MIB)


def keeping_at_most(entries):
    return lambda run: run.step < entries and run.add(MIB)


def test_a_ring_buffer_that_takes_many_epochs_to_fill_is_a_note_with_its_bound():
    run = Run(usage=source(Release.CAPS, entries=1000)).fit(8, 100, keep)
    assert (run.finding.status, run.warned_at) == ("bounded", [])
    assert run.finding.bound == "train.py:9 caps it at 1,000 entries, about 1,000.0 MiB"
    assert run.closing_line.startswith("memguard: no leak found")


def test_a_full_ring_buffer_settles():
    run = Run(usage=source(Release.CAPS, entries=500)).fit(12, 100, keeping_at_most(500))
    assert (run.finding.status, run.warned_at) == ("settled", [])


def test_a_bound_that_will_not_fit_is_a_leak():
    run = Run(usage=source(Release.CAPS, entries=9000), limit=BASE + 2000 * MIB, on_leak="stop")
    run.fit(90, 100, keep)
    assert run.warned_at[0] < 500
    assert run.finding.bound.endswith("about 8.8 GiB, but the limit comes first")


def test_a_holder_that_outgrows_its_cap_is_a_leak():
    run = Run(usage=source(Release.CAPS, entries=300)).fit(10, 100, keep)
    assert run.finding.status == "confirmed"
    assert run.warned_at[0] > 300


def test_a_list_that_each_epoch_clears_is_no_leak():
    run = Run(usage=source(Release.CLEARS, phase=Phase.EPOCH_END))
    run.fit(6, 200, keep, end_epoch=lambda run: run.holdings.clear())
    assert run.warned_at == []
    assert run.closing_line.startswith("memguard: no leak found")


def test_a_clearing_line_no_longer_counts_once_its_moment_has_passed():
    run = Run(usage=source(Release.CLEARS, phase=Phase.EPOCH_END)).fit(4, 200, keep)
    assert run.finding.status == "confirmed"
    assert 200 < run.warned_at[0] <= 400


def test_a_clearing_line_is_only_a_doubt_where_no_epoch_will_end_to_refute_it():
    seen = []

    def step(run):
        keep(run)
        if run.step == 790:  # an unedited loop gets no look at its end
            seen.append(run.history.summary())

    Run(usage=source(Release.CLEARS)).fit(1, 800, step, sized=False, endless=True)
    (summary,) = seen
    assert [finding.status for finding in summary.findings] == ["suspected"]
    assert min(summary.gains[0].bytes, summary.holders[0].bytes) > 500 * MIB


def test_a_list_that_is_cleared_every_few_epochs_is_no_leak():
    def clear(run):
        if run.epoch % 4 == 3:
            run.holdings.clear()

    usage = source(Release.CLEARS, phase=Phase.EPOCH_END, every=4)
    assert Run(usage=usage).fit(14, 100, keep, end_epoch=clear).warned_at == []


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("samples", [150, 300])
def test_a_cache_under_a_sampler_with_replacement_is_no_leak(samples, seed):
    sampler, seen = random.Random(seed), set()

    def load(run):
        if (index := sampler.randrange(samples)) not in seen:
            seen.add(index)
            run.add(MIB)

    assert Run().fit(12, 300, load).warned_at == []


def test_a_leak_in_a_holder_that_also_filled_at_first_is_confirmed():
    run = Run().fit(8, 100, keeping_at_most(100), end_epoch=keep)
    assert (run.finding.status, run.finding.growth_bytes) == ("confirmed", MIB)


def test_a_cache_keyed_by_index_is_bounded_by_the_dataset_however_little_a_pass_takes():
    def load(run):
        run.add(MIB)
        run.holdings[OUTPUTS] = replace(run.holdings[OUTPUTS], indices=5000)

    run = Run().fit(10, 100, load)
    assert (run.finding.status, run.warned_at) == ("bounded", [])
    assert "5,000 entries" in run.finding.bound


def test_a_buffer_that_has_just_filled_is_not_said_to_grow():
    run = Run(usage=source(Release.CAPS, entries=800)).fit(8, 100, keep)
    assert (run.finding.status, run.finding.growth_bytes) == ("bounded", 0)
    assert "grows" not in run.closing_line


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_graph_that_a_walk_charges_to_another_name_was_not_emptied(is_cut):
    state, output = ("state", "[*]"), ("output",)

    def step(run):
        size = (run.step + 1) * MIB
        graph = Holding(state, size, tensors=1, graph_size=size, units=10 * (run.step + 1))
        run.holdings = {state: graph}
        if run.step >= 150:
            units = 10 if is_cut else graph.units
            run.holdings[state] = replace(graph, size=KIB, graph_size=KIB, units=units)
            run.holdings |= {} if is_cut else {output: replace(graph, route=output)}

    entries = Run().fit(1, 300, step).history.tracker.entries
    (entry,) = (each for each in entries if state in each.cause.routes)
    assert entry.status == ("bounded" if is_cut else "suspected")


@pytest.mark.parametrize(("room", "is_said"), [(100 * MIB, True), (9000 * MIB, False)])
def test_the_limit_is_said_to_come_first_only_if_it_does(room, is_said):
    (entry,) = Run().fit(1, 100, keep).history.tracker.entries
    cause = replace(entry.cause, bound=Bound("its gains are dying away", 500 * MIB))
    forecast = Forecast(Limit("cgroup", BASE + room, BASE), 10, 10, 0)
    finding = finding_of(replace(entry, cause=cause, forecast=forecast))
    assert ("the limit comes first" in finding.bound) == is_said


def test_lists_that_filled_in_step_stay_settled_together():
    def step(run):
        run.native += 5 * MIB  # which brings walks after they are full
        for key in ("['moves']", "['changes']") if run.step < 10 else ():
            run.add(5 * MIB, ("optimizer", ".state", key), entries=20)

    run = Run().fit(1, 60, step, endless=True, sized=False, seconds=1)
    named = [entry for entry in run.history.tracker.entries if entry.cause.holder]
    assert [entry.status for entry in named] == ["settled"]
