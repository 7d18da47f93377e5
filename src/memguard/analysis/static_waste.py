"""Waste that need not grow, recognised by direct evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from memguard.analysis.evidence import Cause, Source
from memguard.analysis.growing_holders import deepest
from memguard.analysis.thresholds import Thresholds
from memguard.observations import BatchPair, Census, Garbage, Holding, Observation
from memguard.paths import Route, variable
from memguard.records import HOST, Phase, Unit
from memguard.units import KIB

_SHARP = 3  # times a usual batch's rise
_FEWEST_STEPS_KEPT = 3


def stale_state(census: Census) -> Iterator[Cause]:
    """State dicts that alias the live model and also own tensors that it has since replaced."""
    by_variable: dict[Route, list[Holding]] = defaultdict(list)
    for holding in census.holdings.values():
        if holding.stale:
            by_variable[variable(holding.route)].append(holding)
    for holdings in by_variable.values():
        yield Cause(
            Source.HOLDER,
            retained=sum(holding.stale for holding in holdings),
            phase=Phase.CHECKPOINT,
            device=holdings[0].stale_device,
            sightings_needed=1,
            holdings=tuple(holdings),
        )


def waiting_garbage(
    census: Census, rules: Thresholds, phase: Phase, *, fits: int, gained: int, inherited: int = 0
) -> Iterator[Cause]:
    """Garbage from before the run is not its fault.

    ``inherited`` is what is known to be such; ``gained`` is the run's own that no variable holds.
    """
    garbage = census.garbage
    own = min(garbage.likely_size - inherited, 2 * gained) if garbage else 0
    if garbage and own >= _garbage_floor(garbage, rules):
        unit: Unit = "epoch"
        if garbage.models and fits > 1:
            phase, unit = Phase.BETWEEN_FITS, "fit"
        size = garbage.likely_size
        yield Cause(Source.GARBAGE, size, phase, garbage.device, unit, garbage=garbage)


def _garbage_floor(garbage: Garbage, rules: Thresholds) -> int:
    """The collector counts objects, so it soon comes for garbage made of many small ones."""
    is_light = garbage.size < KIB * garbage.objects and not garbage.models
    return rules.garbage_floor * (8 if is_light else 1)


def may_keep_graphs(late: Census, rules: Thresholds) -> bool:
    """Whether a walk late in an epoch makes one early in the next worth its cost."""
    return any(
        h.graph_size and (h.graph_size >= rules.graph_floor / 2 or not h.sized)
        for h in late.holdings.values()
    )


def graphs_kept_for_an_epoch(
    last_late: Census, early: Observation, late: Observation, rules: Thresholds
) -> Iterator[Cause]:
    """Holders that let go of their graphs between two epochs, and gather them again."""
    assert early.census is not None
    assert late.census is not None
    start, previous_end = early.census.holdings, last_late.holdings
    refilled, gatherers = {}, set()
    for route, holding in late.census.holdings.items():
        nothing = Holding(route, 0)
        at_start, at_previous_end = start.get(route, nothing), previous_end.get(route, nothing)
        times_over = max(
            min(holding.units, at_previous_end.units) / max(1, at_start.units),
            min(holding.graph_size, at_previous_end.graph_size) / max(1, at_start.graph_size),
        )
        if holding.graph_size and times_over >= _FEWEST_STEPS_KEPT:
            refilled[route] = holding
            if holding.entries > at_start.entries:
                gatherers.add(route)
    for route in deepest(dict.fromkeys(refilled, 1), gatherers):
        holding = refilled[route]
        hidden = 0 if holding.sized else max(0, _unsized(late) - _unsized(early))
        if (size := holding.graph_size + hidden) >= rules.graph_floor and not holding.bounded:
            yield Cause(Source.HOLDER, size, device=holding.device, holdings=(holding,))


def _unsized(observation: Observation) -> int:
    assert observation.census is not None
    return observation.reading.in_use - sum(observation.census.totals.values())


def spike(pair: BatchPair, rules: Thresholds) -> Iterator[Cause]:
    """A last batch that is no larger than the usual ones, and yet needs far more memory."""
    usual, last = pair.usual, pair.last
    if last.rise < max(_SHARP * usual.rise, usual.rise + rules.spike_floor) or _is_larger(pair):
        return
    # A first pass also traces and compiles for the new shape. On an accelerator that is the very
    # spike to report, as kernels are tried out once, and the allocator's peak is exact.
    once = pair.device != HOST and last.record
    if once or not pair.first_pass:
        yield Cause(
            Source.SPIKE,
            last.rise - usual.rise,
            pair.phase,
            pair.device,
            sightings_needed=1 if once else 2,
            batches=pair,
        )


def _is_larger(pair: BatchPair) -> bool:
    return any(
        ours > theirs
        for last, usual in zip(pair.last.shapes, pair.usual.shapes, strict=False)
        for ours, theirs in zip(last, usual, strict=False)
    )
