"""Whether a series of levels is rising, as opposed to noisy, stepping or sawing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median, median_low
from typing import NamedTuple

from memguard.analysis.thresholds import LEEWAY, RECENT, STANDS_OUT, TRUST, UNEVENNESS, explains
from memguard.records.observations import Moment


class Point(NamedTuple):
    position: int  # in steps, epochs or fits
    level: float
    at: Moment


@dataclass(frozen=True)
class Trend:
    """The unbroken rise at the end of a series."""

    highs: tuple[Point, ...] = ()  # where it started, and where each rise ended
    floor: float = 0.0  # that each of them cleared
    rate: float = 0.0  # per unit of position
    per_rise: float = 0.0
    span: int = 1  # the most positions from one rise to the next, of late

    @property
    def rises(self) -> int:
        return max(0, len(self.highs) - 1)

    @property
    def gain(self) -> float:
        return self.highs[-1].level - self.highs[0].level if self.highs else 0.0

    @property
    def last_rise(self) -> float:
        return self.highs[-1].level - self.highs[-2].level

    @property
    def length(self) -> int:
        """In positions."""
        return self.highs[-1].position - self.highs[0].position

    @property
    def per_step(self) -> float:
        return self.gain / max(1, self.end.step - self.start.step)

    @property
    def start(self) -> Moment:
        return self.highs[0].at

    @property
    def end(self) -> Moment:
        return self.highs[-1].at


def rising(points: Sequence[Point], floor: float) -> Trend:
    """The rises of what was kept for good, as far back as they have had their present pace."""
    if len(highs := kept_highs(points, floor)) < 2:
        return Trend()
    falls = list(_falls(points))
    for fall in falls:  # one that takes back much of the rise breaks it
        if explains(fall.depth, highs[-1].level - highs[0].level):
            later = [high for high in highs if high.at.serial > fall.bottom.at.serial]
            highs = highs if fall.top.at.serial < highs[0].at.serial else [fall.bottom, *later]
    if len(highs) < 2:
        return Trend()
    slopes = [slope(*pair) for pair in pairwise(highs)]
    pace = median(slopes[-TRUST:])
    # A filling cache's steep start is no evidence for its tail, nor a creep for a leak after it.
    first = next((n for n, s in enumerate(slopes) if _is_like(s, pace)), len(slopes) - 1)
    highs = highs[first:]
    recent = list(pairwise(highs))[-RECENT:]
    span = max(1, *(later.position - earlier.position for earlier, later in recent))
    if points[-1].position - highs[-1].position > span or not _stands_out(highs, falls):
        return Trend()
    # The first rise may have begun anywhere in its window.
    whole = recent[1:] or recent
    typical = median_low(slope(*pair) for pair in whole)
    usual = [pair for pair in whole if _is_like(slope(*pair), typical, STANDS_OUT)]
    gain = sum(later.level - earlier.level for earlier, later in usual)
    rate = gain / sum(max(1, later.position - earlier.position) for earlier, later in usual)
    return Trend(tuple(highs), floor, rate, gain / len(usual), span)


def kept_highs(points: Sequence[Point], floor: float) -> list[Point]:
    """Each point from which the series stays a floor above the one before: no tooth is one."""
    lows = list(accumulate((point.level for point in reversed(points)), min))[::-1]
    if not lows or lows[-1] < lows[0] + floor:  # by far the usual case
        return []
    highs: list[Point] = []
    for point, low in zip(points, lows, strict=True):
        if low <= lows[0]:
            highs = [point._replace(level=low)]
        elif low >= highs[-1].level + floor:
            highs.append(point._replace(level=low))
    return highs


def slope(earlier: Point, later: Point) -> float:
    return (later.level - earlier.level) / max(1, later.position - earlier.position)


def level_at(points: Sequence[Point], position: float) -> float:
    """Between the two points around it, or that of the nearest."""
    for earlier, later in pairwise(points):
        if later.position > position:
            return earlier.level + slope(earlier, later) * max(0, position - earlier.position)
    return points[-1].level


def _is_like(one: float, other: float, within: float = UNEVENNESS) -> bool:
    return max(one, other) <= within * min(one, other)


class _Fall(NamedTuple):
    foot: Point  # from which the series had climbed to it
    top: Point
    bottom: Point

    @property
    def depth(self) -> float:
        return self.top.level - self.bottom.level


def _falls(points: Sequence[Point]) -> Iterator[_Fall]:
    foot = top = points[0]
    for point, following in zip(points, [*points[1:], None], strict=True):
        if point.level >= top.level:
            foot, top = point if point.level <= foot.level else foot, point
        elif following is None or following.level >= point.level:
            yield _Fall(foot, top, point)
            is_back = explains(top.level - point.level, top.level - foot.level)
            foot, top = point if is_back else foot, point


def _stands_out(highs: Sequence[Point], falls: Sequence[_Fall]) -> bool:
    """Whether a rise is more than the series has shown that it can take back.

    Several falls are its noise, or a saw. One alone is a clean-up if most of it had never been
    gained. Otherwise it is a tooth, which the rise must outgrow or outlast.
    """
    gain, lasted = highs[-1].level - highs[0].level, highs[-1].position - highs[0].position
    deepest = sorted(falls, key=lambda fall: -fall.depth)[:2]
    if deepest[1:] and gain <= STANDS_OUT * deepest[1].depth:
        return False
    return all(
        top.level - foot.level < foot.level - bottom.level
        or gain > (1 + LEEWAY) * (top.level - max(foot.level, bottom.level))
        or lasted > STANDS_OUT * (bottom.position - foot.position)
        for foot, top, bottom in deepest
    )
