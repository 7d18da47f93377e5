"""Whether a series of levels is rising, as opposed to noisy, stepping or sawing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_LONGEST_PERIOD = 10
_PERIODS_TO_TRUST = 3
_UNEVENNESS = 5  # how far below the typical rise a steady one may fall


class Point(NamedTuple):
    window: int
    position: int  # in epochs, fits or steps
    level: float


@dataclass(frozen=True)
class Trend:
    """The unbroken rise at the end of a series."""

    windows: int = 0  # rises, each over ``period`` points
    rate: float = 0.0  # per unit of position
    per_window: float = 0.0
    start: int = 0  # the window that it rose from
    rise: float = 0.0
    period: int = 1


def rising(points: Sequence[Point], floor: float, *, steady: bool = False) -> Trend:
    """The longest rise of at least ``floor`` per window that ends with the last point.

    A leak that strikes every third epoch, or lies under noise, shows in the lows of longer
    periods. ``steady`` also wants the rises to be alike, which those of a filling cache are not.
    """
    if len(points) < 2 or points[-1].level <= min(point.level for point in points):
        return Trend()
    best = _rise(points, 1, floor, steady)
    if not best.windows and _has_stalled(points, floor):
        return best
    for period in range(2, _LONGEST_PERIOD + 1):
        if len(points) // period - 1 <= max(best.windows, _PERIODS_TO_TRUST - 1):
            break
        trend = _rise(points, period, floor, steady)
        if trend.windows > best.windows and trend.windows >= _PERIODS_TO_TRUST:
            best = trend
    return best


def _rise(points: Sequence[Point], period: int, floor: float, steady: bool) -> Trend:
    lows = points if period == 1 else _lows(points, period)
    steps: list[tuple[Point, Point]] = []
    for earlier, later in reversed(list(pairwise(lows))):
        if _slope(earlier, later) < floor:
            break
        steps.append((earlier, later))
    if steady and steps:
        least = median(_slope(*step) for step in steps) / _UNEVENNESS
        uneven = (n for n, step in enumerate(steps) if _slope(*step) < least)
        del steps[next(uneven, len(steps)) :]
    if not steps:
        return Trend()
    first, last = steps[-1][0], steps[0][1]
    if not _stands_out(points, first, last):
        return Trend()
    recent = steps[:10]
    return Trend(
        windows=len(steps),
        rate=median((b.level - a.level) / max(1, b.position - a.position) for a, b in recent),
        per_window=median(_slope(*step) for step in recent),
        start=first.window,
        rise=last.level - first.level,
        period=period,
    )


def _has_stalled(points: Sequence[Point], floor: float) -> bool:
    """Whether the wait for a new high is the longest yet. Long periods would be slow to tell."""
    high, wait, longest = points[0].level, 0, 0
    for point in points[1:]:
        if point.level >= high + floor:
            high, wait, longest = point.level, 0, max(longest, wait)
        else:
            wait += 1
    return wait > longest


def _slope(earlier: Point, later: Point) -> float:
    return (later.level - earlier.level) / (later.window - earlier.window)


def _lows(points: Sequence[Point], period: int) -> list[Point]:
    starts = range(len(points) % period, len(points), period)
    return [
        points[start]._replace(level=min(point.level for point in points[start : start + period]))
        for start in starts
    ]


def _stands_out(points: Sequence[Point], first: Point, last: Point) -> bool:
    """Whether a rise is more than the series has shown that it can take back."""
    drops = sorted(
        (a.level - b.level for a, b in pairwise(points) if b.level < a.level), reverse=True
    )
    # One drop is a clean-up. Several are the series' noise, or the teeth of a saw.
    return len(drops) < 2 or last.level - first.level > 2 * drops[1]
