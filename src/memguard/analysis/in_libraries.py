"""What two walks of the whole heap make of growth that no variable of the program explains."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from memguard.analysis import growing_holders as holders
from memguard.analysis.evidence import Cause, Row
from memguard.analysis.growing_holders import Group, by_cause, growing_holders
from memguard.analysis.ledger import Ledger, Measure
from memguard.analysis.thresholds import VISIBLE_IN_LIBRARY, explains
from memguard.records.observations import Census, Clues, Holding, Mark
from memguard.records.paths import Route


def with_search(cause: Cause, ledger: Ledger, known: Collection[Route], clues: Clues) -> Cause:
    """``known`` are the holders whose growth has come off already."""
    searches = [(o, o.heap) for o in ledger.since(cause.trend.start) if o.heap]
    whole = [(o, heap) for o, heap in searches if heap.has_libraries][-2:]
    cause = replace(cause, gaps=searches[-1][1].gaps) if searches else cause
    levels = {at.serial: level for at, level in cause.levels}
    if len(whole) < 2 or any(o.at.serial not in levels for o, _ in whole):
        return cause
    (then, before), (now, after) = whole
    so_far = levels[then.at.serial] - cause.trend.highs[0].level
    expected = levels[now.at.serial] - levels[then.at.serial]
    if not explains(expected, cause.trend.per_rise):  # there was nothing to find between the two
        return cause
    cause = replace(cause, searched=after.objects)
    # As two steps of one pass, whatever lay between them.
    moments = (replace(now.at, marks=Mark.NONE, validating=False, trained=n) for n in (0, 1))
    pair = [replace(o, at=at, census=heap) for (o, heap), at in zip(whole, moments, strict=True)]
    heaps = Ledger(pair, ledger.rules)

    def gain(group: Group, measure: Measure) -> float:
        """Nothing, unless it had its share of the leak before the first walk.

        The walks differ in their roots, so what is shared may only have moved to another route.
        """
        (_, first), (_, last) = heaps.held(group, measure)
        return last - first if explains(first, (last - first) * so_far / expected) else 0

    def hides_memory(group: Group) -> bool:
        if any(_is_extrapolated(holding, before, after) for holding in group):
            return False
        if any(h.cut for h in group):  # all but its count moves with where each walk stopped
            return gain(group, holders.entries) > 0
        is_visible = gain(group, holders.size) >= VISIBLE_IN_LIBRARY or any(h.models for h in group)
        return is_visible and not all(h.sized for h in group)

    groups = by_cause([h for h in growing_holders(heaps) if h.route not in known], heaps, clues)
    least = max(expected, ledger.rules.named_floor)
    found = [group for group in groups if explains(gain(group, holders.size), least)]
    found = found or [g for g in groups if gain(g, holders.units) > 0 and hides_memory(g)]
    if found:
        group = max(found, key=lambda each: gain(each, holders.size))
        retained = max(cause.retained, sum(holding.size for holding in group))
        entry_rate = gain(group, holders.entries) * cause.trend.rate / expected
        facts = replace(cause, row=Row.HOLDER, holdings=group, charged=True)
        return replace(facts, retained=retained, entry_rate=entry_rate)
    orphaned = before.orphans and after.orphans and after.orphans.size - before.orphans.size
    if orphaned and explains(orphaned, expected):
        return replace(cause, row=Row.ORPHANS, orphans=after.orphans)
    return cause


def _is_extrapolated(holding: Holding, before: Census, after: Census) -> bool:
    """Below a sampled container that has gained nothing, a count moves with the sample."""
    above = (holding.route[:depth] for depth in range(1, len(holding.route)))
    pairs = ((before.holdings.get(route), after.holdings.get(route)) for route in above)
    return any(then and now and now.sampled and now.entries <= then.entries for then, now in pairs)
