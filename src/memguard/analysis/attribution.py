"""Sharing a series' growth out among its causes.

Holders get what the walks size. What the counters show beyond that goes to a holder that a walk
cannot size and whose count rises in step, then to garbage or orphans, and last to native code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median

from memguard.analysis.evidence import Cause, Source
from memguard.analysis.growing_holders import Grower, Walked, find_growers
from memguard.analysis.thresholds import SUSPICION, Thresholds
from memguard.analysis.trend import Point, Trend, rising
from memguard.observations import Observation, Reading, Series
from memguard.paths import Route
from memguard.records import HOST, Phase
from memguard.units import KIB

_SIZING_ERROR = 0.3  # of what the walks sized: a remainder this small is no leak of its own
_ESTIMATE_ERROR = 0.6  # the counters take a float for as large as any other small object
_VISIBLE_IN_LIBRARY = 4 * KIB  # per window; libraries are full of tiny registries that grow


def counters_rise(series: Series, rules: Thresholds) -> bool:
    """Whether the counters alone give reason to look closer."""
    shared = _trend(series, lambda o: o.reading.shared, rules.named_floor / 2)
    trends = (shared, *_counter_trends(series, rules).values())
    return any(trend.windows >= SUSPICION for trend in trends)


def latest_rise(series: Series) -> int:
    levels = [observation.reading.in_use for observation in series.observations[-2:]]
    return levels[-1] - levels[0]


def busiest_phase(series: Series) -> Phase:
    """The phase in which memory rose most during the last window."""
    before = series.observations[-2].by_phase if len(series.observations) > 1 else {}
    changes = {phase: net - before.get(phase, 0) for phase, net in series.last.by_phase.items()}
    changes.pop(Phase.BETWEEN_FITS, None)
    return max(changes, key=changes.__getitem__, default=Phase.TRAIN)


def diagnose(series: Series, rules: Thresholds, phases: Mapping[Route, Phase]) -> list[Cause]:
    """The causes of growth as a series ends. ``phases`` says when holders were stored into."""
    return _Attribution(series, rules, phases).run()


class _Attribution:
    def __init__(self, series: Series, rules: Thresholds, phases: Mapping[Route, Phase]) -> None:
        self._series = series
        self._rules = rules
        self._phases = phases
        self._walked: Walked = [(o, o.census) for o in series.observations if o.census]
        self._heap_walked: Walked = [(o, o.heap) for o in series.observations if o.heap]
        self._exact = series.last.reading.exact
        self._counters = _counter_trends(series, rules)

    def run(self) -> list[Cause]:
        walked_now = self._series.last.census is not None
        causes = list(self._walked_causes()) if walked_now else []
        return [*causes, *self._counter_causes()]

    def _walked_causes(self) -> Iterator[Cause]:
        growers = find_growers(self._walked, self._rules, self._phases)
        causes = {grower: self._sized(grower) for grower in growers}
        for device in self._counters:
            rest = self._remainder(self._walked, device)
            claims = self._charge(growers, rest, device)
            causes |= claims
            if not claims:
                sized = sum(cause.trend.per_window for cause in causes.values() if cause)
                yield from self._unexplained(rest, device, sized)
        yield from filter(None, causes.values())

    def _sized(self, grower: Grower) -> Cause | None:
        trend = rising(grower.sizes, self._rules.named_floor)
        if not trend.windows:
            return None
        cause = self._holder_cause(grower, self._with_counted_windows(trend, grower.sizes))
        return cause if self._is_new_memory(cause) else None

    def _charge(
        self, growers: Sequence[Grower], rest: Sequence[Point], device: str
    ) -> dict[Grower, Cause]:
        """Give the remainder to the holders that rise in step with it and that hide memory."""
        if not rising(rest, self._rules.part_floor).windows:
            return {}
        in_step = [(g, trend) for g in growers if (trend := rising(g.units, 0.1)).windows]
        longest = max((trend.windows for _, trend in in_step), default=0)
        in_step = [pair for pair in in_step if pair[1].windows >= min(longest, SUSPICION + 1)]
        claims = {}
        for grower, units in in_step:
            levels = [
                own._replace(level=own.level + other.level / len(in_step))
                for own, other in zip(grower.sizes, rest, strict=True)
            ]
            trend = rising(levels, self._rules.named_floor)
            if not trend.windows or (
                grower.sized and trend.rate > 2 * rising(grower.sizes, 1).rate
            ):
                continue  # a graph that was walked whole cannot hide that much
            trend = replace(trend, windows=min(trend.windows, units.windows))
            cause = self._holder_cause(grower, self._with_counted_windows(trend, levels, device))
            retained = max(cause.retained, round(trend.rise + trend.per_window))
            claims[grower] = replace(
                cause,
                charged=True,
                retained=retained,
                device=cause.device if grower.sized else device,
            )
        return claims

    def _unexplained(self, rest: Sequence[Point], device: str, sized: float) -> Iterator[Cause]:
        floor = self._rules.unnamed_floor if self._exact else self._rules.resident_floor
        estimated = _trend(self._series, lambda o: o.reading.estimated, 1).per_window
        error = _SIZING_ERROR * sized + min(sized, _ESTIMATE_ERROR * estimated)
        trend = rising(rest, max(floor, error), steady=True)
        if not trend.windows:
            return
        trend = self._with_counted_windows(trend, rest, device)
        cause = self._cause(Source.NATIVE, trend, device)
        walks = [pair for pair in self._heap_walked if pair[0].index >= trend.start]
        if walks and (garbage := walks[-1][1].garbage) and garbage.likely_size >= trend.rise / 4:
            return  # it is reported from its sightings
        if walks:
            cause = replace(cause, gaps=walks[-1][1].gaps)
        walks = [pair for pair in walks if pair[1].has_libraries]
        if len(walks) < 2:
            yield cause
        else:
            yield from self._found_in_heap(cause, walks)

    def _found_in_heap(self, unexplained: Cause, walks: Walked) -> Iterator[Cause]:
        (then, before), (now, after) = walks[0], walks[-1]
        expected = unexplained.trend.per_window * (now.index - then.index)
        growers = self._beyond_owner_walk(walks)
        sized = [g for g in growers if g.sizes[-1].level - g.sizes[0].level >= expected / 2]
        hiding = [g for g in growers if not g.sized and rising(g.units, 0.1).windows]
        hiding = [g for g in hiding if _is_model(g) or rising(g.sizes, _VISIBLE_IN_LIBRARY).windows]
        if sized or hiding:
            grower = max(sized or hiding, key=lambda g: g.sizes[-1].level - g.sizes[0].level)
            cause = self._holder_cause(grower, unexplained.trend)
            retained = max(cause.retained, unexplained.retained)
            yield replace(cause, charged=True, retained=retained, device=unexplained.device)
        elif (
            before.orphans
            and after.orphans
            and after.orphans.size - before.orphans.size >= expected / 4
        ):
            yield replace(
                unexplained, source=Source.ORPHANS, orphans=after.orphans, searched=after.objects
            )
        else:
            yield replace(unexplained, searched=after.objects)

    def _beyond_owner_walk(self, walks: Walked) -> list[Grower]:
        """Growers that only the heap walk shows: in libraries, or too deep for the owner walk."""
        known = {h.route for g in find_growers(self._walked, self._rules, {}) for h in g.holdings}
        growers = find_growers(walks, self._rules, self._phases)
        return [g for g in growers if not any(h.route in known for h in g.holdings)]

    def _counter_causes(self) -> Iterator[Cause]:
        workers = _trend(self._series, lambda o: o.reading.workers, self._rules.unnamed_floor)
        if workers.windows:
            yield replace(self._cause(Source.WORKERS, workers, HOST), phase=Phase.TRAIN)
        for device, in_use in self._counters.items():
            slack = _trend(self._series, partial(_slack, device), self._rules.resident_floor)
            if slack.windows and in_use.per_window < slack.per_window / 4:
                is_taken = _trend(self._series, partial(_resident, device), 1).windows > 0
                is_ours = any(o.index >= slack.start for o, _ in self._heap_walked)
                if is_taken and not is_ours:
                    cause = self._cause(Source.SLACK, slack, device)
                    yield replace(cause, phase=self._counted_phase(in_use.per_window or 1))

    def _remainder(self, walked: Walked, device: str) -> list[Point]:
        return [
            Point(o.index, o.position, (_in_use(device, o) or 0) - census.totals.get(device, 0))
            for o, census in walked
        ]

    def _with_counted_windows(
        self, trend: Trend, points: Sequence[Point], device: str | None = None
    ) -> Trend:
        """Add the windows that only the counters saw, as far back as no walk speaks against it."""
        counted = (
            self._counters[device]
            if device
            else max(self._counters.values(), key=lambda t: t.per_window)
        )
        if trend.period > 1 or trend.per_window < counted.per_window / 2:
            return trend
        flat_at = max(
            (point.window for point in points if point.window < trend.start), default=None
        )
        unopposed = counted.windows if flat_at is None else self._series.last.index - flat_at - 1
        return replace(trend, windows=max(trend.windows, min(counted.windows, unopposed)))

    def _is_new_memory(self, cause: Cause) -> bool:
        """A list of things that exist anyway, such as a dataset's samples, costs nothing."""
        since = [o.reading for o in self._series.observations if o.index >= cause.trend.start]
        if not self._exact or any(cause.device not in reading.memory for reading in since):
            return True
        rises = [_rise_at_most(before, after, cause.device) for before, after in pairwise(since)]
        # By the typical window too, since one collection of unrelated garbage may undo them all.
        whole = _rise_at_most(since[0], since[-1], cause.device)
        return max(whole, median(rises) * len(rises)) >= cause.trend.rise / 4

    def _holder_cause(self, grower: Grower, trend: Trend) -> Cause:
        largest = max(grower.holdings, key=lambda holding: holding.size)
        cause = self._cause(Source.HOLDER, trend, largest.device)
        probed = (
            self._phases[h.route] for h in (largest, *grower.holdings) if h.route in self._phases
        )
        return replace(
            cause,
            holdings=grower.holdings,
            entries_per_window=rising(grower.entries, 0.1).per_window * trend.period,
            retained=sum(holding.size for holding in grower.holdings),
            phase=next(probed, cause.phase),
        )

    def _cause(self, source: Source, trend: Trend, device: str) -> Cause:
        phase = self._counted_phase(trend.per_window)
        return Cause(source, round(trend.rise), phase, device, self._series.unit, trend)

    def _counted_phase(self, growth: float) -> Phase:
        """The phase whose net change is most like the growth.

        The largest would not do: training may fill a list that the epoch's end clears.
        """
        if self._series.unit == "fit":
            return Phase.BETWEEN_FITS
        recent = self._series.observations[-self._rules.patience - 1 :]
        mismatch = {}
        for phase in self._series.last.by_phase:
            changes = [
                b.by_phase.get(phase, 0) - a.by_phase.get(phase, 0) for a, b in pairwise(recent)
            ]
            active = [change for change in changes if change]  # validation may skip epochs
            if active and (typical := median(active) * len(active) / len(changes)) > 0:
                mismatch[phase] = max(typical / growth, growth / typical)
        return min(mismatch, key=mismatch.__getitem__, default=Phase.TRAIN)


def _counter_trends(series: Series, rules: Thresholds) -> dict[str, Trend]:
    return {
        device: _trend(series, partial(_in_use, device), rules.named_floor / 2)
        for device in series.last.reading.memory
    }


def _trend(series: Series, level: Callable[[Observation], float | None], floor: float) -> Trend:
    levels = ((o, level(o)) for o in series.observations)
    points = [Point(o.index, o.position, value) for o, value in levels if value is not None]
    if not points or points[-1].window != series.last.index:
        return Trend()
    return rising(points, floor, steady=True)


def _rise_at_most(before: Reading, after: Reading, device: str) -> int:
    """Small objects may be several times larger than the counters take them for."""
    then, now = before.memory[device], after.memory[device]
    unsure = 2 * max(0, after.estimated - before.estimated)
    shared = max(0, after.shared - before.shared) if device == HOST else 0
    return max(now.in_use - then.in_use + unsure, now.resident - then.resident) + shared


def _is_model(grower: Grower) -> bool:
    return any(holding.models for holding in grower.holdings)


def _in_use(device: str, observation: Observation) -> int | None:
    memory = observation.reading.memory.get(device)
    return memory.in_use if memory else None


def _resident(device: str, observation: Observation) -> int | None:
    memory = observation.reading.memory.get(device)
    return memory.resident if memory else None


def _slack(device: str, observation: Observation) -> int | None:
    memory = observation.reading.memory.get(device)
    return memory.resident - memory.in_use if memory else None
