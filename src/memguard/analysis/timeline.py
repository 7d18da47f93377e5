"""The one series of observations, and the windows in which its levels are compared.

Memory differs widely within an epoch, so small growth shows only between like moments. Each row
gets the window that shows it best. All that depends on which one that is, but for the wording, is
answered here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memguard.analysis.thresholds import KEPT, LOOKS_PER_SECOND, RECENT, SUSPICION, TRUST
from memguard.analysis.trend import Point, Trend, level_at, rising
from memguard.records import Phase, Unit
from memguard.records.observations import Census, Mark, Moment, Observation, Progress

Series = Sequence[Observation]
Levels = Sequence[tuple[Moment, float]]  # of one row


@dataclass(frozen=True)
class Window:
    unit: Unit
    position: Callable[[Moment], int]
    ends_at: Callable[[Moment], bool]
    per_epoch: Callable[[Progress], int | None] = lambda _: None  # positions, where that is known
    is_in_pass: bool = False  # the data may run out before the next one
    per_unit: int = 1  # positions
    phase: Phase | None = None  # that of all growth which it shows


FITS = Window("fit", lambda at: at.fit, lambda at: Mark.FIT in at.marks, phase=Phase.BETWEEN_FITS)
EPOCHS = Window("epoch", lambda at: at.epochs_ended, lambda at: Mark.EPOCH in at.marks, lambda _: 1)
STEPS = Window(
    "step", lambda at: at.trained, lambda at: not at.validating, lambda p: p.steps_per_epoch, True
)
PAUSES = replace(STEPS, ends_at=lambda at: at.is_boundary, is_in_pass=False)  # to validate or save
VALIDATION_STEPS = Window(
    "step", lambda at: at.step - at.trained, lambda at: at.validating, is_in_pass=True
)
SECONDS = replace(STEPS, unit="second", per_unit=LOOKS_PER_SECOND, phase=Phase.OUTSIDE)


@dataclass(frozen=True)
class Growth(Trend):
    """A row's trend in its window."""

    window: Window = EPOCHS

    @property
    def is_step_by_step(self) -> bool:
        return self.window.unit == "step"

    def is_comparable_at(self, now: Moment) -> bool:
        return self.window.ends_at(now) or (self.window.is_in_pass and now.is_boundary)

    def goes_on(self, now: Moment) -> bool:
        """Whether the next rise is not overdue."""
        return self.window.position(now) - self.highs[-1].position <= self.span

    def has_levelled_off(self, now: Moment, progress: Progress) -> bool:
        """A pass may gain in bursts, and an epoch in one phase, so a whole one must be level."""
        waited, enough = self.window.position(now) - self.highs[-1].position, TRUST * self.span
        if self.window is SECONDS:  # a pause to save or to wait is no end
            enough = max(enough, self.length)
        elif self.window.is_in_pass and not progress.endless:
            enough = 0
        has_come_round = progress.endless or now.epochs_ended > self.end.epoch
        return self.is_comparable_at(now) and has_come_round and waited >= enough

    def left_in_pass(self, progress: Progress) -> int | None:
        """Positions until the data runs out, if that is known and could end this growth."""
        return progress.left_in_pass if self.window.is_in_pass else None

    def left_in_fit(self, now: Moment, progress: Progress) -> int | None:
        """The same until the plan ends, for a fit whose epochs have no known length."""
        return progress.steps_left if self.window.is_in_pass and not now.validating else None

    def gain_left_in_pass(self, progress: Progress) -> float:
        """Infinite while the length of a pass is unknown."""
        left = progress.left_in_pass if self.window.is_in_pass else 0
        return math.inf if left is None else self.rate * left

    def may_last(self, positions: float, progress: Progress) -> bool:
        """Growth that has yet to outlast a pass says nothing about the time after this one."""
        if progress.endless or not self.window.is_in_pass or self.start.epoch != self.end.epoch:
            return True
        return progress.left_in_pass is not None and positions <= progress.left_in_pass

    def per_epoch(self, progress: Progress) -> float | None:
        """What it gained in an epoch, if it has lasted one. A burst's pace would overstate that."""
        if self.window is EPOCHS:
            return self.rate
        # The first rise may have begun anywhere in its window, unless that was the fit's first.
        highs, length = self.highs[self.start.is_warm :], self.window.per_epoch(progress)
        if not length or progress.endless or highs[-1].position - highs[0].position < length:
            return None
        return highs[-1].level - level_at(highs, highs[-1].position - length)


def growth_of(levels: Levels, floor: float, noise: float = 0) -> Growth:
    """``noise`` is the floor inside an epoch, for a row that needs a higher one there."""
    if not levels or levels[-1][1] < min(level for _, level in levels) + floor:
        return Growth()
    now = levels[-1][0]
    in_fit = [each for each in levels if each[0].fit == now.fit]

    def growth_in(window: Window) -> Growth:
        starts = window is not FITS and window is not VALIDATION_STEPS
        points = [
            Point(window.position(at), level, at)
            for at, level in (levels if window is FITS else in_fit)
            if window.ends_at(at) or (starts and Mark.START in at.marks)
        ]
        least = max(floor, noise) if window not in (EPOCHS, FITS) else floor
        return Growth(**vars(rising(points, least)), window=window)

    if now.is_outside:
        return growth_in(SECONDS)
    best = growth_in(EPOCHS)
    if Mark.FIT in now.marks:
        best = max(growth_in(FITS), best, key=lambda growth: growth.rises)
    # Like moments give the truer rate, so a finer window must have more to show.
    for window in (PAUSES, VALIDATION_STEPS if now.validating else STEPS):
        if best.rises < SUSPICION and (finer := growth_in(window)).rises > best.rises:
            best = finer
    return best


class Timeline:
    """Every observation of one call site, thinned to a bounded number."""

    def __init__(self, patience: int) -> None:
        self.observations: list[Observation] = []
        self._most = max(KEPT, SUSPICION * patience)
        self._thin_at = KEPT
        self._before = Moment(serial=-1)

    @property
    def now(self) -> Moment:
        return self.observations[-1].at if self.observations else self._before

    @property
    def latest_walk(self) -> tuple[Observation, Census] | None:
        return next(((o, o.census) for o in reversed(self.observations) if o.census), None)

    def add(self, observation: Observation) -> None:
        self.observations.append(observation)
        if len(self.observations) > self._thin_at:
            self.observations = self._thinned()
            self._thin_at = len(self.observations) + KEPT // 2

    def retract(self) -> None:
        """Take the latest observation back."""
        self.observations.pop()

    def forget(self) -> None:
        """What follows is not to be compared with what came before. The counts run on."""
        self._before, self.observations = self.now, []

    def amend(self, **fields: Any) -> None:
        """Add what a probe found to the latest observation."""
        self.observations[-1] = replace(self.observations[-1], **fields)
        if "heap" in fields:
            whole = [n for n, o in enumerate(self.observations) if o.heap and o.heap.has_libraries]
            for number in whole[:-2]:  # each takes a megabyte, and two are compared
                self.observations[number] = replace(self.observations[number], heap=None)

    def _thinned(self) -> list[Observation]:
        series, most, fit = self.observations, self._most, self.now.fit
        ends = [o for o in series if o.at.is_boundary]
        in_fit = [o for o in series if o.at.fit == fit]
        kept = [
            *series[:2],  # the levels from which gains are counted
            *ends[:1],
            *in_fit[:2],
            *[o for o in in_fit if o.at.is_boundary][-most:],
            *[o for o in in_fit if Mark.EPOCH in o.at.marks][-most:],
            *[o for o in ends if Mark.FIT in o.at.marks][-most:],
            *[o for o in series if o.census][-most:],
            *[o for o in series if o.heap or o.reading.workers][-RECENT:],
            *_corners([o for o in in_fit if not o.at.is_boundary]),
            *series[-RECENT:],
        ]
        serials = {o.at.serial for o in kept}
        return [o for o in series if o.at.serial in serials]


def _corners(series: Series) -> list[Observation]:
    """Those furthest above or below both neighbours: without its teeth a saw would look new."""
    levels = [o.reading.total for o in series]
    heights = (
        (max(level - max(before, after), min(before, after) - level), number)
        for number, (before, level, after) in enumerate(
            zip(levels, levels[1:], levels[2:], strict=False), start=1
        )
    )
    return [series[number] for _, number in sorted(heights)[-RECENT:]]
