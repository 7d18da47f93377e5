"""Waste that need not grow, recognised by direct evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from memguard.analysis import thresholds
from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Cause, Row
from memguard.analysis.garbage import waiting_garbage
from memguard.analysis.growing_holders import deepest
from memguard.analysis.ledger import Ledger
from memguard.analysis.thresholds import Rules
from memguard.analysis.timeline import Series
from memguard.records import HOST, Phase
from memguard.records.observations import Batch, BatchPair, Census, Clues, Holding, Mark, Usage
from memguard.records.paths import Route, variable


def find_waste(ledger: Ledger, clues: Clues) -> Iterator[Cause]:
    """What the latest observation shows."""
    series, rules = ledger.series, ledger.rules
    for pair in series[-1].batches:
        yield from spike(pair, rules)
    if census := series[-1].census:
        yield from waiting_garbage(ledger)
        for cause in (*stale_state(census), *graphs_kept_for_an_epoch(series, rules)):
            usage = clues.usages.get((cause.largest.route, cause.phase), Usage())
            yield replace(cause, usage=usage)


def stale_state(census: Census) -> Iterator[Cause]:
    """State dicts that alias the live model and also own tensors that it has since replaced."""
    by_variable: dict[Route, list[Holding]] = defaultdict(list)
    for holding in census.holdings.values():
        if holding.stale:
            by_variable[variable(holding.route)].append(holding)
    for holdings in by_variable.values():
        yield Cause(
            Row.HOLDER,
            retained=sum(holding.stale for holding in holdings),
            phase=Phase.CHECKPOINT,
            device=holdings[0].stale_device,
            sightings_needed=1,
            holdings=tuple(holdings),
        )


def awaits_waste(ledger: Ledger, entries: Sequence[Entry], epoch: int) -> bool:
    """Whether this epoch may show what its end would hide: graphs, or a state dict gone stale."""
    walks = [(o.at, o.census) for o in ledger.series if o.census]
    if not walks:
        return False
    at, census = next((walk for walk in reversed(walks) if walk[0].is_boundary), walks[-1])
    is_new = at.is_boundary and at.epoch == epoch - 1
    if is_new and census.state_dicts and not any(e.cause.total("stale") for e in entries):
        return True
    ends = [census for at, census in walks if Mark.PASS in at.marks]
    is_known = any(entry.is_leak and entry.cause.has_graph for entry in entries)
    if not ends or is_known or epoch > 1 + thresholds.TRUST:  # the first is warm-up
        return False
    graphs = (holding for holding in ends[-1].holdings.values() if holding.graph_size)
    return any(h.graph_size >= ledger.rules.notable / 2 or not h.sized for h in graphs)


def graphs_kept_for_an_epoch(series: Series, rules: Rules) -> Iterator[Cause]:
    """Holders that let go of their graphs between two epochs, and gather them again."""
    walked = [(o, o.census.holdings) for o in series if o.census]
    late, at_end = walked[-1]
    earlier_ends = [holdings for o, holdings in walked[:-1] if Mark.PASS in o.at.marks]
    starts = [pair for pair in walked[:-1] if pair[0].at.epoch == late.at.epoch]
    if Mark.PASS not in late.at.marks or not (earlier_ends and starts):
        return
    early, start = starts[0]
    refilled, gatherers = {}, set()
    for route, holding in at_end.items():
        nothing = Holding(route, 0)
        at_start, before = start.get(route, nothing), earlier_ends[-1].get(route, nothing)
        times_over = max(
            min(holding.units, before.units) / max(1, at_start.units),
            min(holding.graph_size, before.graph_size) / max(1, at_start.graph_size),
        )
        if holding.graph_size and early.at.index and times_over >= thresholds.TRUST:
            refilled[route] = holding
            if holding.entries > at_start.entries:
                gatherers.add(route)
    for holding in deepest(list(refilled.values()), lambda each: each.route in gatherers):
        hidden = 0 if holding.sized else max(0, late.unowned() - early.unowned())
        if (size := holding.graph_size + hidden) >= rules.notable and holding.capacity is None:
            yield Cause(Row.HOLDER, size, device=holding.device, holdings=(holding,))


def is_odd(usual: Batch, last: Batch) -> bool:
    """Of another shape than the usual ones and no larger, as far as the framework shows that."""
    is_larger = any(
        ours > theirs
        for shapes in zip(last.shapes, usual.shapes, strict=False)
        for ours, theirs in zip(*shapes, strict=False)
    )
    return not last.shapes or (last.shapes != usual.shapes and not is_larger)


def stands_out(usual: Batch, last: Batch, rules: Rules) -> bool:
    return last.rise >= usual.rise + rules.substantial and (
        usual.rise <= thresholds.SHARE_THAT_EXPLAINS * last.rise
    )


def spike(pair: BatchPair, rules: Rules) -> Iterator[Cause]:
    """An odd last batch that needs far more memory than the usual ones."""
    usual, last = pair.usual, pair.last
    # A first pass also traces and compiles for the new shape. On an accelerator that is the very
    # spike to report, as kernels are tried out once, and the allocator's peak is exact.
    once = pair.device != HOST and last.record
    if is_odd(usual, last) and stands_out(usual, last, rules) and (once or not pair.first_pass):
        size, sightings = last.rise - usual.rise, 1 if once or pair.again else thresholds.SUSPICION
        yield Cause(
            Row.SPIKE, size, pair.phase, pair.device, sightings_needed=sightings, batches=pair
        )
