"""The one series, seen step by step, epoch by epoch and fit by fit.

Memory differs widely within an epoch, so small growth shows only between like moments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from memguard.analysis.trend import Point, Trend, climbing, rising
from memguard.observations import Census, Mark, Moment, Observation, Reading
from memguard.records import Unit

Series = Sequence[Observation]
Walked = Sequence[tuple[Observation, Census]]


@dataclass(frozen=True)
class View:
    unit: Unit
    observations: Series

    @property
    def last(self) -> Observation:
        return self.observations[-1]

    @cached_property
    def walked(self) -> Walked:
        return [(o, o.census) for o in self.observations if o.census]

    def point(self, observation: Observation, level: float) -> Point:
        at = observation.at
        in_validation = self.unit == "step" and self.last.at.validating
        return Point(at.step if in_validation else position(self.unit, at), level, at)

    def trend(self, points: Sequence[Point], floor: float, *, steady: bool = False) -> Trend:
        if self.unit == "step":
            return climbing(points, floor)
        return rising(points, floor, steady=steady)

    def counted(self, level: Callable[[Observation], float | None], floor: float) -> Trend:
        """The trend of a counter, which not every observation need have."""
        if level(self.last) is None:
            return Trend()
        levels = ((o, level(o)) for o in self.in_fit(self.observations))
        known = [(o, value) for o, value in levels if value is not None]
        if known[-1][1] - min(value for _, value in known) < floor:  # by far the usual case
            return Trend()
        return self.trend([self.point(*each) for each in known], floor, steady=True)

    def of_device(self, device: str, level: Callable[[Reading, str], int], floor: float) -> Trend:
        def known(o: Observation) -> int | None:
            is_known = device in o.reading.memory and self.is_comparable(o.at)
            return level(o.reading, device) if is_known else None

        return self.counted(known, floor)

    def is_comparable(self, at: Moment, to: Moment | None = None) -> bool:
        """Of the counters, to now by default. Only step by step must a rise pass every high."""
        return self.unit != "step" or at.cleanups == (to or self.last.at).cleanups

    def in_fit(self, observations: Iterable[Observation]) -> list[Observation]:
        """Unnamed memory compares within one fit, or between the ends of fits."""
        return [o for o in observations if self.unit == "fit" or o.at.fit == self.last.at.fit]


def position(unit: Unit, at: Moment) -> int:
    return at.trained if unit == "step" else at.epoch if unit == "epoch" else at.fit


def ends_a(unit: Unit, at: Moment) -> bool:
    return unit == "step" or (Mark.EPOCH if unit == "epoch" else Mark.FIT) in at.marks


def views_of(series: Series) -> list[View]:
    """Those in which the latest observation has something to say."""
    last = series[-1]
    views = [View("step", series)] if last.census or last.reading.workers is not None else []
    if Mark.EPOCH in last.at.marks:
        ends = [o for o in series if o.at.fit == last.at.fit and Mark.EPOCH in o.at.marks]
        views.append(View("epoch", ends))
    if Mark.FIT in last.at.marks:
        views.append(View("fit", [o for o in series if Mark.FIT in o.at.marks]))
    return views
