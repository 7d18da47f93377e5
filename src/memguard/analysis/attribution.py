"""Sharing the growth in one view of the series out among its causes.

Holders get what the walks size. What the counters show beyond that goes to a holder that a walk
cannot size and whose count rises in step, then to garbage or orphans, and last to native code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise, starmap
from statistics import median

from memguard.analysis import thresholds
from memguard.analysis.evidence import Bound, Cause, Source
from memguard.analysis.garbage import is_garbage
from memguard.analysis.growing_holders import Grower, find_growers
from memguard.analysis.model_growth import growing_parts
from memguard.analysis.thresholds import COUNT, SUSPICION, Thresholds, explains
from memguard.analysis.trend import Point, Trend
from memguard.analysis.views import Series, View, Walked
from memguard.observations import Census, Clues, Holding, Mark, Moment, Observation, Reading, Usage
from memguard.records import HOST, Phase

_TOUCHING = "its pages belong to blocks that were allocated earlier"


def counter_trends(view: View, rules: Thresholds) -> dict[str, Trend]:
    devices, floor = view.last.reading.memory, rules.named_floor / 2
    return {device: view.of_device(device, Reading.allocated, floor) for device in devices}


def diagnose(view: View, series: Series, rules: Thresholds, clues: Clues) -> list[Cause]:
    """The causes of growth as a view ends, be it only one rise."""
    return list(_Attribution(view, series, rules, clues).run())


class _Attribution:
    def __init__(self, view: View, series: Series, rules: Thresholds, clues: Clues) -> None:
        self._view, self._series, self._rules, self._clues = view, series, rules, clues
        self._exact = view.last.reading.exact
        self._noise = rules.batch_noise if view.unit == "step" else 1.0
        self._counters = counter_trends(view, rules)
        self._growers: list[Grower] = []
        self._believed: list[Holding] = []
        self._doubted: list[Holding] = []

    def run(self) -> Iterator[Cause]:
        if (view := self._view).last.census:
            self._growers = find_growers(view, view.walked, self._rules, self._clues.phases)
            yield from self._walked_causes()
            parts = growing_parts(view, self._rules, self._clues)
            yield from filter(None, map(self._sized, parts))
        yield from self._counter_causes()

    def _walked_causes(self) -> Iterator[Cause]:
        causes = {id(grower): self._sized(grower) for grower in self._growers}
        self._believed = [h for cause in causes.values() if cause for h in cause.holdings]
        rejected = (h for g in self._growers if not causes[id(g)] for h in g.holdings)
        self._doubted = list(filter(self._is_inflated, rejected))
        for device in self._counters:
            rest = [self._view.point(o, self._unowned(o, device)) for o, _ in self._view.walked]
            claims = self._charge(rest, device)
            causes |= claims
            if not claims:
                sized = sum(cause.trend.per_window for cause in causes.values() if cause)
                yield from self._unexplained(rest, device, sized)
        yield from filter(None, causes.values())

    def _is_inflated(self, rejected: Holding) -> bool:
        """Whether a sample makes it grow all the same, as one unusual entry in it can."""
        view, route = self._view, rejected.route
        on_the_way = (view.walked[-1][1].holdings.get(route[: n + 1]) for n in range(len(route)))
        if not any(each and each.sampled for each in on_the_way):
            return False
        sizes = [view.point(o, census.size_at([route])) for o, census in view.walked]
        return view.trend(sizes, self._rules.named_floor).windows > 0

    def _unowned(self, o: Observation, device: str) -> int:
        """An inflated sample spoils the walk's total. Then only what is believed comes off."""
        if not o.census or all(holding.device != device for holding in self._doubted):
            return o.unowned(device)
        believed = o.census.size_at(h.route for h in self._believed if h.device == device)
        return o.unowned(device) + o.census.totals.get(device, 0) - believed

    def _sized(self, grower: Grower) -> Cause | None:
        trend = self._view.trend(grower.sizes, self._rules.named_floor)
        if not trend.windows:
            return None
        cause = self._holder_cause(grower, self._with_counted_windows(trend, grower.sizes))
        return cause if self._is_new_memory(cause) else None

    def _charge(self, rest: Sequence[Point], device: str) -> dict[int, Cause]:
        """Give the remainder to the holders that rise in step with it and that hide memory."""
        trend_of, is_comparable = self._view.trend, self._view.is_comparable
        if not trend_of([p for p in rest if is_comparable(p.at)], self._rules.part_floor).windows:
            return {}
        in_step = [(g, trend) for g in self._growers if (trend := trend_of(g.units, COUNT)).windows]
        longest = max((trend.windows for _, trend in in_step), default=0)
        in_step = [pair for pair in in_step if pair[1].windows >= min(longest, SUSPICION + 1)]
        claims = {}
        for grower, units in in_step:
            levels = [
                own._replace(level=own.level + other.level / len(in_step))
                for own, other in zip(grower.sizes, rest, strict=True)
                # The first step's warm-up is not the holder's.
                if Mark.START not in own.at.marks and is_comparable(own.at)
            ]
            trend = trend_of(levels, self._rules.named_floor)
            if not trend.windows or (
                grower.sized and not explains(trend_of(grower.sizes, 1).rate, trend.rate)
            ):
                continue  # a graph that was walked whole cannot hide that much
            trend = replace(trend, windows=min(trend.windows, units.windows))
            cause = self._holder_cause(grower, self._with_counted_windows(trend, levels, device))
            claims[id(grower)] = replace(
                cause,
                charged=True,
                levels=tuple(levels),
                retained=max(cause.retained, round(trend.rise + trend.per_window)),
                device=cause.device if grower.sized else device,
            )
        return claims

    def _unexplained(self, rest: Sequence[Point], device: str, sized: float) -> Iterator[Cause]:
        view, rules = self._view, self._rules
        if view.unit == "step":  # a fit's first step traces, compiles and fills buffers
            fit = view.last.at.fit
            rest = [p for p in rest if p.at.fit == fit and Mark.START not in p.at.marks]
            rest = [p for p in rest if view.is_comparable(p.at)]
        floor = rules.unnamed_floor if self._exact else rules.resident_floor
        estimated = view.counted(lambda o: o.reading.estimated, 1).per_window
        error = thresholds.SIZING_ERROR * sized + min(sized, thresholds.ESTIMATE_ERROR * estimated)
        trend = view.trend(rest, max(floor * self._noise, error), steady=True)
        if not trend.windows:
            return
        cause = self._cause(Source.NATIVE, self._with_counted_windows(trend, rest, device), device)
        if _has_an_estimate_fallen(view.walked, trend.start) and not self._is_new_memory(cause):
            return
        if not self._exact:
            cause = self._if_touching(cause)
        walks = [(o, o.heap) for o in self._series if o.heap and o.at.serial >= trend.start.serial]
        if is_garbage(trend, self._series, rules):  # which is reported by itself
            return
        if not walks:
            yield cause
        else:
            cause = replace(cause, gaps=walks[-1][1].gaps)
            whole = [pair for pair in walks if pair[1].has_libraries]
            is_recent = whole and whole[-1][0].at.serial >= trend.highs[-2].at.serial
            yield self._found_in_heap(cause, whole[-2:]) if is_recent and len(whole) > 1 else cause

    def _found_in_heap(self, unexplained: Cause, walks: Walked) -> Cause:
        (then, before), (now, after) = walks
        earlier, latest = (self._unowned(o, unexplained.device) for o in (then, now))
        so_far, expected = earlier - unexplained.trend.highs[0].level, latest - earlier
        head_start = so_far / max(1, expected)
        view = View("step", [o for o, _ in walks])
        known = {holding.route for grower in self._growers for holding in grower.holdings}
        if explains(sum(after.totals.values()) - sum(before.totals.values()), expected):
            known -= {holding.route for holding in self._doubted}  # its bytes have not just moved
        growers = [
            grower
            for grower in find_growers(view, walks, self._rules, self._clues.phases)
            if known.isdisjoint(holding.route for holding in grower.holdings)
        ]
        least = max(expected, self._rules.named_floor)
        sized = [g for g in growers if explains(g.gain, least) and _in_step(g.sizes, head_start)]
        hiding = [
            g
            for g in growers
            if not g.sized
            and _in_step(g.units, head_start)
            and not any(_is_extrapolated(h, before, after) for h in g.holdings)
            and (g.gain >= thresholds.VISIBLE_IN_LIBRARY or any(h.models for h in g.holdings))
        ]
        if sized or hiding:
            grower = max(sized or hiding, key=lambda g: g.gain)
            cause = self._holder_cause(grower, unexplained.trend)
            retained = max(cause.retained, unexplained.retained)
            return replace(
                cause, charged=True, levels=(), retained=retained, device=unexplained.device
            )
        orphaned = before.orphans and after.orphans and after.orphans.size - before.orphans.size
        if orphaned and explains(orphaned, max(1, expected)):
            unexplained = replace(unexplained, source=Source.ORPHANS, orphans=after.orphans)
        elif self._clues.layer and unexplained.unit != "fit":
            layer, note = self._clues.layer
            unexplained = replace(unexplained, layer=layer, layer_note=note)
        return replace(unexplained, searched=after.objects)

    def _counter_causes(self) -> Iterator[Cause]:
        view, rules = self._view, self._rules
        workers = view.counted(lambda o: o.reading.workers, rules.unnamed_floor * self._noise)
        if workers.windows:
            yield replace(self._cause(Source.WORKERS, workers, HOST), phase=Phase.TRAIN)
        for device, in_use in self._counters.items():
            slack = view.of_device(device, Reading.slack, rules.resident_floor * self._noise)
            if slack.windows and not explains(in_use.rate, slack.rate):
                is_taken = view.of_device(device, lambda r, d: r.memory[d].resident, 1).windows > 0
                is_ours = any(o.heap and o.at.serial >= slack.start.serial for o in self._series)
                if is_taken and not is_ours:
                    cause = self._if_touching(self._cause(Source.SLACK, slack, device))
                    yield replace(cause, phase=self._counted_phase(in_use.per_window or 1))

    def _if_touching(self, cause: Cause) -> Cause:
        """Resident memory that rises while nothing more is mapped was allocated earlier."""
        start, now = self._since(cause.trend.highs[0])[0], self._view.last.reading
        if cause.device != HOST or start.mapped is None or now.mapped is None:
            return cause
        if explains(now.mapped - start.mapped, cause.trend.rise):
            return cause
        untouched = now.memory[HOST].in_use - now.memory[HOST].resident
        return replace(cause, bound=Bound(_TOUCHING, cause.retained + max(0, untouched)))

    def _with_counted_windows(
        self, trend: Trend, points: Sequence[Point], device: str | None = None
    ) -> Trend:
        """Add the windows that only the counters saw, as far back as no walk speaks against it."""
        trends = [self._counters[device]] if device else self._counters.values()
        counted = max(trends, key=lambda each: each.rate)
        if self._view.unit == "step" or trend.span > 1 or not explains(trend.rate, counted.rate):
            return trend
        flat = [point.position for point in points if point.position < trend.highs[0].position]
        unopposed = points[-1].position - flat[-1] - 1 if flat else counted.windows
        return replace(trend, windows=max(trend.windows, min(counted.windows, unopposed)))

    def _is_new_memory(self, cause: Cause) -> bool:
        """A list of things that exist anyway, such as a dataset's samples, costs nothing."""
        highs = cause.trend.highs
        if cause.unit == "step" and not (highs := _between_cleanups(highs)):
            return True
        first = highs[(len(highs) - 1) // 2 if cause.unit == "step" else 0]  # after any warm-up
        since = self._since(first)
        if not self._exact or any(cause.device not in reading.memory for reading in since):
            return True
        # Entries that look old need more to speak for them than the creep of resident memory.
        creep = self._rules.resident_floor if any(h.borrowed for h in cause.holdings) else 0
        rise = partial(_rise_at_most, device=cause.device, creep=creep)
        rises = list(starmap(rise, pairwise(since)))
        # By the typical window too, since one collection of unrelated garbage may undo them all.
        whole = max(rise(since[0], since[-1]), median(rises) * len(rises))
        return explains(whole, highs[-1].level - first.level)

    def _since(self, point: Point) -> list[Reading]:
        """Step by step, only up to the next clean-up."""
        later = (o for o in self._view.observations if o.at.serial >= point.at.serial)
        return [o.reading for o in later if self._view.is_comparable(o.at, to=point.at)]

    def _holder_cause(self, grower: Grower, trend: Trend) -> Cause:
        largest, phases = max(grower.holdings, key=lambda h: h.size), self._clues.phases
        cause = self._cause(Source.HOLDER, trend, largest.device)
        probed = (phases[h.route] for h in (largest, *grower.holdings) if h.route in phases)
        phase = next(probed, cause.phase)
        since = [n for n, point in enumerate(grower.sizes) if point.level][:1] or [0]
        counts = (grower.entries, grower.units, grower.tensors)
        return replace(
            cause,
            holdings=grower.holdings,
            levels=grower.sizes,
            entry_rate=self._view.trend(grower.entries, COUNT).rate,
            gains_parts=any(each[-1].level > each[since[0]].level for each in counts),
            retained=sum(holding.size for holding in grower.holdings),
            phase=phase,
            usage=self._clues.usages.get((largest.route, phase), Usage()),
        )

    def _cause(self, source: Source, trend: Trend, device: str) -> Cause:
        phase = self._counted_phase(trend.per_window, trend)
        return Cause(source, round(trend.rise), phase, device, self._view.unit, trend)

    def _counted_phase(self, growth: float, trend: Trend | None = None) -> Phase:
        """The phase whose net change is most like the growth.

        The largest would not do: training may fill a list that the epoch's end clears.
        """
        view = self._view
        if view.unit == "fit":
            return Phase.BETWEEN_FITS
        recent = view.observations
        if view.unit == "step" and trend:
            recent = [o for o in recent if any(o.at is high.at for high in trend.highs)]
        mismatch = {}
        for phase in view.last.by_phase:
            changes = [
                b.by_phase.get(phase, 0) - a.by_phase.get(phase, 0)
                for a, b in pairwise(recent[-self._rules.patience - 1 :])
                if a.at.cleanups == b.at.cleanups
            ]
            active = [change for change in changes if change]  # validation may skip epochs
            if active and (typical := median(active) * len(active) / len(changes)) > 0:
                mismatch[phase] = max(typical / growth, growth / typical)
        return min(mismatch, key=mismatch.__getitem__, default=Phase.TRAIN)


def _between_cleanups(highs: tuple[Point, ...]) -> tuple[Point, ...]:
    """The latest stretch of a rise that no clean-up interrupts, if there is any."""
    stretches = (tuple(each) for _, each in groupby(highs, lambda high: high.at.cleanups))
    return [(), *(stretch for stretch in stretches if len(stretch) > 1)][-1]


def _in_step(levels: Sequence[Point], head_start: float) -> bool:
    """Whether it rose between two heap walks, and had its share of the leak before the first.

    The walks differ in their roots, so what is shared may only have moved to another route.
    """
    first, gain = levels[0].level, levels[-1].level - levels[0].level
    return gain > 0 and explains(first, gain * head_start)


def _has_an_estimate_fallen(walked: Walked, since: Moment) -> bool:
    """Then the remainder rises by as much, although only the sample may have changed."""
    censuses = [census.holdings for o, census in walked if o.at.serial >= since.serial]
    return any(
        now.sampled and now.size < then.size
        for route, now in censuses[-1].items()
        if (then := censuses[0].get(route))
    )


def _is_extrapolated(holding: Holding, before: Census, after: Census) -> bool:
    """Below a sampled container that has gained nothing, a count moves with the sample."""
    above = (holding.route[:depth] for depth in range(1, len(holding.route)))
    pairs = ((before.holdings.get(route), after.holdings.get(route)) for route in above)
    return any(then and now and now.sampled and now.entries <= then.entries for then, now in pairs)


def _rise_at_most(before: Reading, after: Reading, device: str, creep: int) -> int:
    """Small objects may be several times larger than the counters take them for."""
    unsure = 2 * max(0, after.estimated - before.estimated)
    return max(
        after.allocated(device) - before.allocated(device) + unsure,
        after.memory[device].resident - before.memory[device].resident - creep,
    )
