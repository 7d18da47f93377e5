"""The rows of the ledger that rise, each with its evidence.

Holders get what the walks size. What is unexplained goes to a holder that a walk cannot size and
whose count rises in step, or to garbage, or to what a search of the heap finds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from memguard.analysis import growing_holders as holders
from memguard.analysis.evidence import Bound, Cause, Row
from memguard.analysis.garbage import is_garbage
from memguard.analysis.growing_holders import Group, counted
from memguard.analysis.in_libraries import with_search
from memguard.analysis.ledger import Ledger, bytes_per_unit
from memguard.analysis.model_growth import growing_parts
from memguard.analysis.thresholds import LEEWAY, SHARE_THAT_EXPLAINS, SUSPICION, explains
from memguard.analysis.timeline import Growth, Levels, growth_of
from memguard.records import HOST, Phase
from memguard.records.observations import Clues, Holding, Observation, Usage
from memguard.records.paths import ANY_ITEM, Route

_UNWRITTEN = "the pages may be those of blocks that were allocated earlier"


class Causes:
    def __init__(self, ledger: Ledger, groups: Sequence[Group], clues: Clues) -> None:
        self._ledger, self._groups, self._clues = ledger, groups, clues
        self._rules, self._last = ledger.rules, ledger.last
        self._doubted: list[Route] = []  # they seem to grow, and the counters do not bear it out

    def __iter__(self) -> Iterator[Cause]:
        """Be it only by one rise."""
        causes = {n: self._sized(group) for n, group in enumerate(self._groups)}
        unnamed: list[Cause | None] = []
        for device in self._last.reading.memory:
            rest, growth = self._rest(device, self._doubted)
            charged = self._charged(rest, growth, device) if growth.rises else {}
            causes |= charged
            unnamed += (
                None if charged else self._unexplained(rest, growth, device),
                self._slack(device),
                self._outside(device),
            )
        yield from filter(None, (*causes.values(), *unnamed, self._workers()))
        for parts, group, levels in growing_parts(self._ledger, self._clues):
            yield from filter(None, [self._of_holders(parts, group, levels)])

    def _sized(self, group: Group) -> Cause | None:
        ledger = self._ledger
        cause = self._of_holders(ledger, group, ledger.dated(ledger.held(group, holders.size)))
        if cause is None:
            return self._filling(group)
        if not self._may_be_old(cause) or self._is_borne_out(cause):
            return cause
        others, self._doubted = self._doubted, [*self._doubted, *cause.routes]
        if self._is_needed(cause.device, others):
            self._doubted = others
            return cause
        return None

    def _filling(self, group: Group) -> Cause | None:
        """Blocks that were allocated whole take memory only as they are written to."""
        if not any(o.holdings.get(group[0].route, group[0]).unwritten for o in self._ledger.series):
            return None
        cause = self._of_holders(self._ledger, group, self._ledger.held(group, holders.written))
        if cause is None or not self._is_in_the_total(cause.trend, HOST):
            return None
        bound = Bound("it was allocated whole, and its pages fill", cause.retained)
        written = cause.retained - cause.total("unwritten")
        return replace(cause, bound=bound, retained=written, gains_parts=True)

    def _is_in_the_total(self, growth: Growth, device: str) -> bool:
        return explains(_gain_since(self._ledger.total(device), growth), growth.gain)

    def _may_be_old(self, cause: Cause) -> bool:
        """A list of things that exist anyway costs nothing, and one entry can inflate a sample."""
        route, known = cause.largest.route, self._last.holdings
        above = (known.get(route[:depth]) for depth in range(1, len(route)))
        is_sample = cause.largest.sampled and not cause.entry_rate
        is_sample = is_sample or any(each and each.sampled for each in above)
        return is_sample or cause.largest.borrowed or cause.usage.is_selection

    def _is_borne_out(self, cause: Cause) -> bool:
        """Whether the process gained it: in all, or in the typical rise, whatever fell beside."""
        highs = cause.trend.highs[cause.trend.rises > 1 :]  # after any warm-up
        seen = {o.at.serial: o for o in self._ledger.series}
        if any(cause.device not in seen[high.at.serial].reading.memory for high in highs):
            return True
        shares = [
            self._gain(seen[a.at.serial], seen[b.at.serial], cause) / (b.level - a.level)
            for a, b in ((highs[0], highs[-1]), *pairwise(highs))
        ]
        return explains(max(shares[0], median(shares[1:])), 1)

    def _is_needed(self, device: str, others: Sequence[Route]) -> bool:
        """Whether the latest doubt opens a gap that doubting only the ``others`` just closes."""
        rest, growth = self._rest(device, self._doubted)
        if not growth.rises:
            return False
        gap = self._of_counters(Row.UNEXPLAINED, rest, growth, device)
        anyway = _gain_since(self._rest(device, others)[0], growth)
        return self._is_borne_out(gap) and not explains(abs(anyway), growth.gain)

    def _gain(self, start: Observation, end: Observation, cause: Cause) -> float:
        """What the counters leave for this cause.

        Small objects may be several times larger than they are counted, which only a holder may
        claim. Growth with no holder has what the holders that are believed have not gained.
        """
        before, after, device = start.reading, end.reading, cause.device
        pages = after.charged(device) - before.charged(device) - self._rules.resident_floor
        in_use = after.allocated(device) - before.allocated(device)
        if cause.holdings:
            unsure = max(0, after.estimated - before.estimated) / SHARE_THAT_EXPLAINS
            return max(in_use + unsure, pages)
        believed = {h.route for group in self._groups for h in group}.difference(self._doubted)
        known = believed & start.holdings.keys() & end.holdings.keys()
        named = sum(max(0, end.holdings[r].size - start.holdings[r].size) for r in known)
        return max(in_use, pages) - named

    def _rest(self, device: str, doubted: Sequence[Route]) -> tuple[Levels, Growth]:
        """The unexplained row by the allocator's count, unless the kernel's shows much more."""
        rules, rest = self._rules, self._ledger.unexplained(device, doubted)
        is_current = bool(rest) and rest[-1][0] is self._last.at
        growth = growth_of(rest if is_current else (), rules.unnamed_floor, rules.resident_floor)
        if device == HOST:
            pages = self._ledger.unexplained_pages(doubted)
            in_pages = growth_of(pages, rules.resident_floor)
            counted_gain = _gain_since(rest, in_pages) if is_current else 0
            # The allocator's free space need not have been resident, so its use may be no growth.
            sure_gain = in_pages.gain + min(0, _gain_since(self._ledger.slack(HOST), in_pages))
            if explains(sure_gain, in_pages.gain) and not explains(counted_gain, in_pages.gain):
                return pages, in_pages
        return rest, growth

    def _charged(self, rest: Levels, growth: Growth, device: str) -> dict[int, Cause]:
        """Give the rest to the holders that hide memory, and whose count rises in step with it.

        The count is the evidence, since no fall elsewhere hides it, and the counters give the rate.
        """
        counts = {n: self._ledger.held(g, holders.units) for n, g in enumerate(self._groups)}
        shares = {n: share for n, units in counts.items() if (share := bytes_per_unit(units, rest))}
        charged = {}
        for number, share in shares.items():
            group, each = self._groups[number], share / len(shares)
            sizes = self._ledger.held(group, holders.size)
            pairs = zip(sizes, counts[number], strict=True)
            levels = [(at, size + each * units) for (at, size), (_, units) in pairs]
            if (cause := self._of_holders(self._ledger, group, levels)) is None:
                continue
            trend, is_sized = cause.trend, all(holding.sized for holding in group)
            own = _gain_since(sizes, trend) / trend.gain
            if is_sized and not explains(own, 1):
                continue  # a graph that was walked whole cannot hide that much
            if growth.window is trend.window and growth.rises >= SUSPICION:
                trend = replace(trend, rate=own * trend.rate + growth.rate / len(shares))
            retained = round(max(cause.retained, trend.gain + trend.per_rise * trend.start.is_warm))
            cause = replace(cause, trend=trend, charged=True, retained=retained)
            charged[number] = cause if is_sized else replace(cause, device=device)
        return charged

    def _unexplained(self, rest: Levels, growth: Growth, device: str) -> Cause | None:
        if not growth.rises or growth.gain <= self._sizing_error(growth, device):
            return None
        cause = self._of_counters(Row.UNEXPLAINED, rest, growth, device)
        is_unsure = bool(self._doubted) or self._has_an_estimate_fallen(growth)
        if is_unsure and not self._is_borne_out(cause):
            return None
        if is_garbage(rest, growth, self._ledger):  # which is reported by itself
            return None
        start, now = self._ledger.since(growth.start)[0].reading, self._last.reading
        is_in_heap = explains(now.allocated(device) - start.allocated(device), growth.gain)
        if not is_in_heap and now.allocated(device) > start.charged(device):
            cause = replace(cause, bound=Bound(_UNWRITTEN))
        known = [h.route for group in self._groups for h in group if h.route not in self._doubted]
        found = with_search(cause, self._ledger, known, self._clues)
        return self._with_source(found) if found.holdings else found

    def _sizing_error(self, growth: Growth, device: str) -> float:
        """The rest also moves by what walks and counters get wrong about all that is named."""
        named = abs(_gain_since(self._ledger.named(device, self._doubted), growth))
        first = self._ledger.since(growth.start)[0].reading
        small = abs(self._last.reading.estimated - first.estimated)
        return SHARE_THAT_EXPLAINS * named + min(named, (1 - SHARE_THAT_EXPLAINS) * small)

    def _has_an_estimate_fallen(self, growth: Growth) -> bool:
        """Then the rest rises by as much, although only the sample may have changed."""
        walks = [o.holdings for o in self._ledger.since(growth.start) if o.census] or [{}]
        pairs = ((walks[0].get(route, now), now) for route, now in walks[-1].items())
        return any(now.sampled and now.size < then.size for then, now in pairs)

    def _slack(self, device: str) -> Cause | None:
        """What the allocator says is free, as far as the process has gained it."""
        ledger, slack = self._ledger, self._ledger.slack(device)
        growth = growth_of(slack, self._rules.resident_floor)
        if not (growth.rises and self._is_in_the_total(growth, device)):
            return None
        first = ledger.since(growth.start)[0].reading
        in_use = self._last.reading.allocated(device) - first.allocated(device)
        if explains(in_use, growth.gain):
            return None
        cause = self._of_counters(Row.SLACK, slack, growth, device)
        phase, now = self._counted_phase(growth, max(1, in_use / growth.rises)), self._last.reading
        is_pinned = device == HOST and explains(now.pinned_cache - first.pinned_cache, growth.gain)
        return replace(cause, phase=phase, card=now.cards.get(device), is_pinned=is_pinned)

    def _outside(self, device: str) -> Cause | None:
        levels = self._ledger.outside(device)
        growth = growth_of(levels, self._rules.resident_floor)
        return _of_others(Row.OUTSIDE, levels, growth, device)

    def _workers(self) -> Cause | None:
        rules, levels = self._rules, self._ledger.workers()
        if self._last.reading.workers is None:
            return None
        growth = growth_of(levels, rules.unnamed_floor, rules.resident_floor)
        return _of_others(Row.WORKERS, levels, growth, HOST)

    def _of_holders(self, ledger: Ledger, group: Group, levels: Levels) -> Cause | None:
        if not (growth := growth_of(levels, self._rules.named_floor)).rises:
            return None

        def gain(measure: str) -> float:
            """Since it first held anything."""
            counts = ledger.held(group, lambda then, _: getattr(then, measure))
            return counts[-1][1] - next((count for _, count in counts if count), 0)

        gained = _gain_since(ledger.held(group, holders.entries), growth)
        cause = Cause(
            Row.HOLDER,
            retained=sum(holding.size for holding in group),
            phase=self._counted_phase(growth, growth.per_rise),
            device=max(group, key=lambda holding: holding.size).device,
            trend=growth,
            holdings=tuple(self._with_slots(h) if gain("count") > 0 else h for h in group),
            levels=tuple(levels),
            entry_rate=growth.rate * gained / growth.gain,
            gains_parts=any(gain(each) > 0 for each in ("entries", "units", "tensors", "count")),
        )
        return self._with_source(cause)

    def _with_slots(self, holding: Holding) -> Holding:
        """Items that get more, in a container that does not, are filling its slots.

        That expires once they grow without getting more.
        """
        above = self._last.holdings.get(holding.route[:-1])
        if above is None or holding.route[-1] != ANY_ITEM:
            return holding
        has_grown = counted(self._ledger, [above], holders.entries).rises
        walked = (o.holdings.get(holding.route) for o in self._ledger.series if o.census)
        as_many = [each.size for each in walked if each and each.count == holding.count]
        has_expired = bool(as_many) and as_many[-1] > (1 + LEEWAY) * as_many[0]
        return holding if has_grown or has_expired else replace(holding, slots=above.entries)

    def _with_source(self, cause: Cause) -> Cause:
        routes: Sequence[Route] = (cause.largest.route, *cause.routes)
        phase = next(filter(None, map(self._clues.phases.get, routes)), cause.phase)
        usage = self._clues.usages.get((cause.largest.route, phase), Usage())
        return replace(cause, phase=phase, usage=usage)

    def _of_counters(self, row: Row, levels: Levels, growth: Growth, device: str) -> Cause:
        phase = self._counted_phase(growth, growth.per_rise)
        return Cause(row, round(growth.gain), phase, device, growth, levels=tuple(levels))

    def _counted_phase(self, growth: Growth, per_rise: float) -> Phase:
        """The phase whose net change is most like a rise.

        The largest would not do: training may fill a list that the epoch's end clears.
        """
        if growth.window.phase:
            return growth.window.phase
        serials = {high.at.serial for high in growth.highs}
        totals = [o.by_phase for o in self._ledger.series if o.at.serial in serials]
        mismatch = {}
        for phase in self._last.by_phase:
            changes = [
                after.get(phase, 0) - before.get(phase, 0) for before, after in pairwise(totals)
            ]
            # Of those that were read: on a spent budget, phases pass unseen.
            latest = [change for change in changes if change][-self._rules.patience :]
            if (typical := median(latest or [0])) > 0:
                mismatch[phase] = max(typical / per_rise, per_rise / typical)
        return min(mismatch, key=mismatch.__getitem__, default=Phase.TRAIN)


def _of_others(row: Row, levels: Levels, growth: Growth, device: str) -> Cause | None:
    """For a row that is not read at each change of phase."""
    phase = growth.window.phase or Phase.TRAIN
    cause = Cause(row, round(growth.gain), phase, device, growth, levels=tuple(levels))
    return cause if growth.rises else None


def _gain_since(levels: Levels, growth: Growth) -> float:
    """Of another row, over the same stretch."""
    if not (growth.rises and levels):
        return 0
    first, last = (
        next((level for at, level in reversed(levels) if at.serial <= end.serial), levels[0][1])
        for end in (growth.start, growth.end)
    )
    return last - first
