"""Whether the evidence for a growing cause is enough."""

from __future__ import annotations

from itertools import pairwise, takewhile
from statistics import median_low

from memguard.analysis.evidence import Cause, Source
from memguard.analysis.limit_risk import level
from memguard.analysis.thresholds import SUSPICION, Thresholds
from memguard.observations import Observation, Series
from memguard.records import Forecast, Phase

_THREAT = 20  # times ``patience``: the windows within which a limit makes slack a danger


def is_suspect(cause: Cause, rules: Thresholds, forecast: Forecast | None) -> bool:
    """Two growing windows, or one on top of a warm-up that grew as well, with the limit near."""
    if cause.trend.windows >= SUSPICION:
        return True
    grew_before = cause.retained >= 1.5 * cause.trend.rise
    return (
        cause.source is Source.HOLDER
        and cause.unit != "step"
        and grew_before
        and _is_urgent(cause, rules, forecast)
    )


def is_due(
    cause: Cause, series: Series, rules: Thresholds, forecast: Forecast | None, early: int = 0
) -> bool:
    """Whether a suspect has grown for long enough, or will have in ``early`` more windows."""
    patient = cause.trend.windows + early >= rules.patience
    urgent = _is_urgent(cause, rules, forecast)
    if cause.source is Source.SLACK:
        near = _windows_left(cause, forecast) < _THREAT * rules.patience
        return (
            near
            and (patient or urgent)
            and forecast is not None
            and forecast.before_end is not False
        )
    if not _may_be_filling(cause, series):
        return patient or urgent
    assert series.within is not None
    if series.within.steps_left is None or forecast is None:
        return urgent
    return (patient or urgent) and forecast.left < series.within.steps_left


def is_flat(cause: Cause, series: Series, tolerance: float) -> int:
    """For how many of the latest windows the cause's memory has been measured not to rise."""
    walked = [o for o in series.observations if o.census]
    by_walk = _flat_windows([(o, _held(cause, o)) for o in walked], tolerance, series)
    if cause.holdings and not cause.charged:
        return by_walk
    if cause.source is Source.WORKERS:
        levels = [
            (o, o.reading.workers) for o in series.observations if o.reading.workers is not None
        ]
    else:
        memories = [
            (o, m) for o in series.observations if (m := o.reading.memory.get(cause.device))
        ]
        is_slack = cause.source is Source.SLACK
        levels = [(o, m.resident if is_slack else m.in_use) for o, m in memories]
    by_counters = _flat_windows(levels, tolerance, series)
    # Another leak keeps the counters rising, but a holder's own count still tells.
    counts = [(o, _held(cause, o, "units")) for o in walked]
    is_walked = bool(counts and counts[-1][1])
    return max(by_counters, min(by_walk, _flat_windows(counts, 0.1, series)) if is_walked else 0)


def windows_kept_down(cause: Cause, series: Series) -> int:
    """For how many windows a holder has had about one window's growth, and so no more piles up.

    A fix that also runs inside a window leaves a different part of it each time.
    """
    if not cause.holdings or cause.charged:
        return 0
    most = 1.5 * cause.trend.per_window
    recent = reversed(series.observations)
    return len(list(takewhile(lambda o: o.census and _held(cause, o) < most, recent)))


def process_keeps_rising(cause: Cause, series: Series, windows: int, others: float) -> bool:
    """Whether the last ``windows`` windows added much of what they would have without the fix.

    ``others`` is what other causes add in each. Spilled pages return when they are edited, and
    only resident memory shows that.
    """
    levels = [
        level(o.reading, cause.device)
        for o in series.observations[-windows:]
        if cause.device in o.reading.memory
    ]
    rises = [after - before - others for before, after in pairwise(levels)]
    return cause.grows and bool(rises) and median_low(rises) > cause.trend.per_window / 2


def _held(cause: Cause, observation: Observation, measure: str = "size") -> int:
    assert observation.census is not None
    holdings = observation.census.holdings
    return sum(getattr(holdings[route], measure) for route in cause.routes if route in holdings)


def _flat_windows(levels: list[tuple[Observation, int]], tolerance: float, series: Series) -> int:
    if not levels or levels[-1][0] is not series.last:
        return 0
    windows = 0
    for (then, before), (now, after) in reversed(list(pairwise(levels))):
        if after - before >= tolerance * (now.index - then.index):
            break
        windows += now.index - then.index
    return windows


def _windows_left(cause: Cause, forecast: Forecast | None) -> float:
    return forecast.limit.headroom / cause.trend.per_window if forecast else float("inf")


def _is_urgent(cause: Cause, rules: Thresholds, forecast: Forecast | None) -> bool:
    return _windows_left(cause, forecast) < rules.patience


def _may_be_filling(cause: Cause, series: Series) -> bool:
    """Within one pass over finite data, a leak looks like a cache or a list that the end clears."""
    if series.within is None or series.within.endless:
        return False
    if cause.phase is not Phase.TRAIN and series.within.training:
        # Stored by whole validation passes or saves, so no cache. But the epoch's end may clear
        # it, unless it holds more than these windows account for.
        is_older = cause.retained > cause.trend.per_window * (series.last.index + 4)
        if series.within.only or is_older:
            return False
    # What goes on growing well into the next pass was neither.
    grown = [o for o in series.observations if o.index >= cause.trend.start]
    this_pass = sum(o.epoch == series.last.epoch for o in grown)
    return this_pass == len(grown) or this_pass <= SUSPICION
