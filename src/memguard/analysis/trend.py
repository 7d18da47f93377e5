"""Whether a series of levels is rising, as opposed to noisy, stepping or sawing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from memguard.analysis import thresholds
from memguard.observations import Moment


class Point(NamedTuple):
    position: int  # in steps, epochs or fits
    level: float
    at: Moment


@dataclass(frozen=True)
class Trend:
    """The unbroken rise at the end of a series."""

    highs: tuple[Point, ...] = ()  # where it started, and where each rise ended
    windows: int = 0  # rises
    rate: float = 0.0  # per unit of position
    per_window: float = 0.0
    span: float = 1.0  # positions from one rise to the next

    @property
    def rise(self) -> float:
        return self.highs[-1].level - self.highs[0].level if self.highs else 0.0

    @property
    def start(self) -> Moment:
        return self.highs[0].at


def climbing(points: Sequence[Point], floor: float) -> Trend:
    """For points at uneven steps: the new highs, each by ``floor``, since the level last fell."""
    highs, peak = list(points[:1]), float("-inf")
    for point in points[1:]:
        top, gained = highs[-1], highs[-1].level - highs[0].level
        if point.level >= top.level + floor:
            highs.append(point)
        elif (fall := top.level - point.level) >= 0 and not gained:
            highs = [point]
        elif fall >= floor and thresholds.explains(fall, gained):
            highs, peak = [point], max(peak, top.level)
        if point.at.fit != top.at.fit:
            peak = float("-inf")
    if len(highs) < 2 or highs[-1].level < peak + floor:  # it has been let go from there before
        return Trend()
    # The first stretch may have begun long before the rise did.
    recent = highs[max(min(1, len(highs) - 2), len(highs) // 3, len(highs) - thresholds.RECENT) :]
    span = max(b.position - a.position for a, b in pairwise(highs[-len(recent) - 1 :]))
    if points[-1].position - highs[-1].position > span:
        return Trend()
    per_window = (recent[-1].level - recent[0].level) / (len(recent) - 1)
    rate = slope(recent[0], recent[-1])
    return Trend(tuple(highs), len(highs) - 1, rate, per_window, max(1, span))


def rising(points: Sequence[Point], floor: float, *, steady: bool = False) -> Trend:
    """For the ends of epochs or fits: the longest rise, of ``floor`` in each, up to the last.

    A leak that strikes every third epoch, or lies under noise, shows in the lows of longer
    periods. ``steady`` also wants the rises to be alike, which those of a filling cache are not.
    """
    if len(points) < 2 or points[-1].level <= min(point.level for point in points):
        return Trend()
    best = _rise(points, 1, floor, steady)
    if not best.windows and _has_stalled(points, floor):
        return best
    for period in range(2, thresholds.LONGEST_PERIOD + 1):
        if len(points) // period - 1 <= max(best.windows, thresholds.PERIODS_TO_TRUST - 1):
            break
        trend = _rise(points, period, floor, steady)
        if trend.windows > best.windows and trend.windows >= thresholds.PERIODS_TO_TRUST:
            best = trend
    return best


def _rise(points: Sequence[Point], period: int, floor: float, steady: bool) -> Trend:
    lows = points if period == 1 else _lows(points, period)
    steps: list[tuple[Point, Point]] = []
    for earlier, later in reversed(list(pairwise(lows))):
        if slope(earlier, later) < floor:
            break
        steps.append((earlier, later))
    if steady and steps:
        least = median(slope(*step) for step in steps) / thresholds.UNEVENNESS
        uneven = (n for n, step in enumerate(steps) if slope(*step) < least)
        del steps[next(uneven, len(steps)) :]
    if not steps:
        return Trend()
    first, last = steps[-1][0], steps[0][1]
    if not _stands_out(points, first, last):
        return Trend()
    rate = median(slope(*step) for step in steps[: thresholds.RECENT])
    highs = (first, *(later for _, later in reversed(steps)))
    return Trend(highs, len(steps), rate, rate, period)


def _has_stalled(points: Sequence[Point], floor: float) -> bool:
    """Whether the wait for a new high is the longest yet. Long periods would be slow to tell."""
    high, wait, longest = points[0].level, 0, 0
    for point in points[1:]:
        if point.level >= high + floor:
            high, wait, longest = point.level, 0, max(longest, wait)
        else:
            wait += 1
    return wait > longest


def slope(earlier: Point, later: Point) -> float:
    return (later.level - earlier.level) / max(1, later.position - earlier.position)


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
    return len(drops) < 2 or last.level - first.level > thresholds.STANDS_OUT * drops[1]
