"""A finding's life, its kind and its forecast, on plain records."""

import pytest

from memguard.records import FixResult, Phase
from memguard.records.observations import Holding, Round
from memguard.records.units import KIB, MIB
from tests.analysis.simulated import Run
from tests.simulated import BASE, OUTPUTS, kept, ramp


def test_growth_is_suspected_after_two_windows_and_confirmed_after_five():
    run, statuses = Run(), []
    for size in ramp(6):
        statuses.append([finding.status for finding in run.window(kept(size)).findings])
    assert statuses == [[], [], ["suspected"], ["suspected"], ["suspected"], ["confirmed"]]
    assert (run.finding.holder, run.finding.growth_bytes) == ("model.outputs", 4 * MIB)
    assert run.finding.retained_bytes == 24 * MIB


def test_growth_that_stops_is_settled_and_may_come_back():
    run = Run().holder(ramp(8) + [32 * MIB] * 4)
    assert run.finding.status == "settled"
    assert run.holder(32 * MIB + size for size in ramp(5)).finding.status == "confirmed"


def spill(run, after):
    """A round that moves all there is, and leaves the process at ``after``."""
    (entry, *_), last = run.tracker.entries, run.series[-1]
    result = FixResult("spill", True, "", freed_bytes=192 * MIB)
    before = last.reading.total
    run.tracker.note_round(entry.serial, Round(last.at, (result,), before, after, after))
    return run.findings[0].status


def test_a_fix_is_proven_though_each_window_leaves_a_different_remainder():
    run = Run().holder(ramp(6, 32 * MIB))
    assert spill(run, BASE) == "confirmed"
    assert spill(run.holder([32 * MIB]), BASE + 2 * MIB) == "confirmed"
    assert spill(run.holder([34 * MIB]), BASE + 15 * MIB) == "fixed"
    assert run.finding.growth_bytes == 32 * MIB


def test_one_round_does_not_prove_a_fix():
    run = Run().holder(ramp(6))
    spill(run, BASE)
    assert (run.finding.status, run.finding.fixes[0].applied) == ("confirmed", True)


def test_memory_that_comes_back_between_rounds_is_not_fixed():
    run = Run().holder(ramp(6, 32 * MIB))
    spill(run, BASE)
    for size in ramp(14, 32 * MIB)[6:]:
        assert spill(run.window(kept(32 * MIB), slack=size), BASE + size) != "fixed"


def test_growth_below_min_growth_is_not_reported():
    assert Run().holder(ramp(20, 128 * KIB)).findings == []
    assert Run(min_growth=64 * KIB).holder(ramp(20, 128 * KIB)).ever_confirmed


def test_a_bounded_container_is_no_leak_while_it_fills():
    finding = Run().holder(ramp(20), capacity=2000).finding
    assert (finding.status, finding.bound) == ("bounded", "it keeps 2,000 entries, about 125.0 MiB")


@pytest.mark.parametrize("pattern", ["model.outputs", "model", "*outputs", "holder-growth"])
def test_ignored_growth_does_not_come_back_as_native_growth(pattern):
    assert Run(ignore=(pattern,)).holder(ramp(20)).findings == []


def test_a_pattern_does_not_cover_a_longer_name():
    assert Run(ignore=("model.out",)).holder(ramp(6)).ever_confirmed


@pytest.mark.parametrize(
    ("phase", "facts", "unit", "kind"),
    [
        (Phase.TRAIN, {}, "epoch", "holder-growth"),
        (Phase.VALIDATION, {}, "epoch", "validation-leak"),
        (Phase.CHECKPOINT, {}, "epoch", "checkpoint-retained"),
        (Phase.VALIDATION, {"weights": True}, "epoch", "checkpoint-retained"),
        (Phase.TRAIN, {"weights": True}, "epoch", "holder-growth"),
        (Phase.TRAIN, {"buffer": True, "graph_size": 99 * MIB}, "epoch", "buffer-growth"),
        (Phase.VALIDATION, {"graph_size": 99 * MIB}, "epoch", "graph-retained"),
        (Phase.TRAIN, {"traces": 9, "units": 9}, "epoch", "retracing"),
        (Phase.BETWEEN_FITS, {"models": 3, "weights": True}, "fit", "fit-leftover"),
    ],
)
def test_a_cause_gets_the_first_kind_that_fits(phase, facts, unit, kind):
    run = Run(unit=unit)
    run.clues.phases[OUTPUTS] = phase
    finding = run.holder(ramp(6), **facts).finding
    assert (finding.kind, finding.phase, finding.growth_per) == (kind, phase, unit)
    assert finding.help
    assert finding.evidence


def test_the_same_buffers_in_many_layers_are_one_finding_that_can_be_ignored_by_its_name():
    def findings(**rules):
        run = Run(**rules)
        for size in ramp(6, 100 * KIB):
            routes = [("model", f"[{n}]", name) for n in range(3) for name in (".mean", ".var")]
            facts = {"owner": "Norm", "buffer": True, "entries": 0, "graph_size": size}
            run.window(*(kept(size, route, **facts) for route in routes))
        return run.findings

    (finding,) = findings()
    assert (finding.holder, finding.growth_bytes) == ("model[*].{mean,var}", 600 * KIB)
    assert findings(ignore=(finding.holder,)) == []


def test_growth_in_a_compilers_cache_is_retracing():
    finding = Run().holder(ramp(6), route=("jax._src.pjit.cache",)).finding
    assert (finding.kind, finding.fix_hints) == ("retracing", ())


def test_a_collection_of_unrelated_garbage_hides_no_leak():
    run = Run()
    for epoch, size in enumerate(ramp(6)):
        run.window(kept(size), native=0 if epoch > 1 else 200 * MIB)
    assert run.finding.status == "confirmed"


def test_a_list_of_things_that_exist_anyway_is_no_leak():
    run = Run()
    for size in ramp(10):
        run.window(kept(size, borrowed=True), native=-size)
    assert run.findings == []


@pytest.mark.parametrize("borrowed", [True, False])
def test_a_creep_of_resident_memory_speaks_only_for_entries_with_no_other_owner(borrowed):
    run = Run()
    for size in ramp(6, MIB // 2):
        run.window(kept(size, borrowed=borrowed), native=-size, slack=size)
    assert run.ever_confirmed != borrowed


@pytest.mark.parametrize("leak", [0, 4 * MIB])
def test_an_estimate_that_falls_is_no_native_growth_unless_the_counters_rise(leak):
    run = Run()
    for epoch, lost in enumerate(ramp(8, 4 * MIB)):
        pool = Holding(("pool",), 100 * MIB - lost, entries=30_000, sampled=True)
        run.window(pool, native=lost + epoch * leak)
    assert run.ever_confirmed == bool(leak)


def test_steady_growth_in_bursts_is_not_dying_away():
    run = Run()
    for bursts in (0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5):
        run.window(kept(MIB + bursts * 28 * MIB))
    assert run.finding.status == "confirmed"


@pytest.mark.parametrize("joins_at", [4, 8])
def test_two_holders_that_fall_into_step_become_one_finding(joins_at):
    run = Run()
    for epoch in range(1, joins_at + 4):
        uneven = 3 * epoch if epoch < joins_at else 2 * joins_at + epoch
        run.window(
            Holding(("metric", ".preds"), epoch * 4 * MIB, entries=epoch),
            Holding(("metric", ".target"), uneven * MIB, entries=uneven),
        )
    assert (run.finding.holder, run.finding.status) == ("metric.{preds,target}", "confirmed")


def test_freeing_memory_is_no_fragmentation():
    run = Run()
    for size in ramp(8, 32 * MIB):
        run.window(native=-size, slack=size)
    assert run.findings == []


def test_two_causes_are_two_findings():
    run = Run()
    for size in ramp(6):
        run.window(kept(size), kept(2 * size, ("CACHE",)))
    assert {(f.holder, f.growth_bytes) for f in run.findings} == {
        ("model.outputs", 4 * MIB),
        ("CACHE", 8 * MIB),
    }


def test_a_native_leak_is_told_apart_from_a_holder_beside_it():
    run = Run()
    for size in ramp(6):
        run.window(kept(size), native=2 * size)
    assert {(f.kind, f.growth_bytes) for f in run.findings} == {
        ("holder-growth", 4 * MIB),
        ("native-growth", 8 * MIB),
    }


def test_unsized_memory_is_charged_to_the_holder_whose_count_rises_with_it():
    run = Run()
    for count in range(1, 7):
        figures = kept(count * 8 * KIB, ("figures",), entries=count, units=count, sized=False)
        run.window(figures, native=count * 3 * MIB)
    assert run.finding.holder == "figures"
    assert run.finding.growth_bytes == pytest.approx(3 * MIB, rel=0.01)


REGISTRY = ("library.registry",)


def test_a_holder_in_a_library_is_named_and_stays_confirmed_while_the_counters_rise():
    run = Run()
    for size in ramp(20):
        run.window(libraries=[kept(size, REGISTRY)])
    assert (run.finding.holder, run.finding.status) == ("library.registry", "confirmed")


def test_what_only_moves_between_two_routes_of_a_heap_walk_takes_no_blame():
    run = Run()
    for epoch, size in enumerate(ramp(6)):
        shared = Holding(REGISTRY, 40 * KIB, entries=48, units=48, sized=False)
        run.window(native=size, libraries=[shared] if epoch == 5 else [])
    assert (run.finding.kind, run.finding.holder) == ("native-growth", None)


def test_a_count_that_moves_with_a_sample_takes_no_blame():
    run = Run()
    for epoch, size in enumerate(ramp(6)):
        units = 1000 + 100 * epoch
        table = Holding(REGISTRY, 99 * units, entries=5000, units=units, sized=False, sampled=True)
        below = Holding((*REGISTRY, "[*]"), 72 * units, units=units, sized=False)
        run.window(native=size, libraries=[table, below])
    assert (run.finding.kind, run.finding.holder) == ("native-growth", None)


def test_a_registry_that_outgrows_its_sample_is_named_by_its_entries():
    """Entries as intricate as figures look shared, so the sample stands for no others."""
    run = Run()
    for epoch, size in enumerate(ramp(6)):
        table = Holding(REGISTRY, 6 * MIB, entries=80 + epoch, units=70, sized=False, sampled=True)
        run.window(native=size, libraries=[table])
    assert (run.finding.holder, run.finding.status) == ("library.registry", "confirmed")


def test_workers_are_judged_apart_from_the_main_process():
    run = Run()
    for size in ramp(6):
        run.window(workers=size)
    assert (run.finding.kind, run.finding.status) == ("worker-growth", "confirmed")


@pytest.mark.parametrize(("room", "status"), [(60_000, "suspected"), (1000, "confirmed")])
def test_fragmentation_is_a_note_unless_it_threatens_the_limit(room, status):
    run = Run(limit=BASE + room * MIB)
    for size in ramp(8, 32 * MIB):
        run.window(slack=size)
    assert (run.finding.kind, run.finding.status) == ("fragmentation", status)


def test_a_near_limit_confirms_sooner():
    assert Run(limit=BASE + 24 * MIB).holder(ramp(3)).finding.status == "confirmed"


@pytest.mark.parametrize(("planned", "before_end"), [(50, False), (200, True), (None, None)])
def test_the_forecast_is_in_epochs_and_seconds_against_the_planned_end(planned, before_end):
    forecast = Run(limit=BASE + 400 * MIB, planned=planned).holder(ramp(6)).finding.forecast
    assert (forecast.left, forecast.epoch, forecast.seconds) == (94, 100, 94 * 60)
    assert (forecast.limit.source, forecast.before_end) == ("cgroup", before_end)


def test_each_forecast_counts_all_that_grows():
    run = Run(limit=BASE + 1200 * MIB)
    for size in ramp(6):
        run.window(kept(size), kept(2 * size, ("CACHE",)))
    assert [finding.forecast.epoch for finding in run.findings] == [100, 100]


METRICS = ("trainer", "._logger_connector", "._callback_metrics")


def test_a_path_through_lightnings_internals_is_spelt_as_the_user_would():
    assert Run().holder(ramp(6), route=METRICS).finding.holder == "trainer.callback_metrics"


@pytest.mark.parametrize("pattern", ["trainer.callback_metrics", "".join(METRICS), "*_connector"])
def test_a_shortened_path_is_ignored_by_either_spelling(pattern):
    assert Run(ignore=(pattern,)).holder(ramp(6), route=METRICS).findings == []
