"""What the evidence for a growing cause amounts to. It asks steps, bytes and marks, never time."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise, takewhile
from statistics import median

from memguard.analysis import thresholds
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.thresholds import SUSPICION, Thresholds
from memguard.analysis.trend import Trend
from memguard.observations import Mark, Moment, Progress
from memguard.records import Forecast, Phase, Status


class Verdict:
    def __init__(
        self,
        cause: Cause,
        now: Moment,
        progress: Progress,
        forecast: Forecast | None,
        rules: Thresholds,
    ) -> None:
        self.cause, self.forecast = cause, forecast
        self._trend, self._now = _at_its_present_pace(cause), now
        self._progress, self._rules = progress, rules
        self._room = forecast.limit.headroom if forecast else math.inf

    @property
    def status(self) -> Status | None:
        """None: it is too early to say anything."""
        if not self._is_suspect():
            return None
        if self._limit_comes_first():
            return Status.CONFIRMED
        if self.cause.bound:
            return Status.BOUNDED
        return Status.CONFIRMED if self.is_complete() else Status.SUSPECTED

    @property
    def is_urgent(self) -> bool:
        return self._room < self._rules.patience * self._trend.per_window

    def is_complete(self, lead: int = 0) -> bool:
        """Whether the evidence is enough, or may be after ``lead`` more rises."""
        cause, patience = self.cause, self._rules.patience
        is_patient = self._trend.windows + lead >= patience
        if cause.source is Source.SLACK:
            is_near = self._room < thresholds.SLACK_THREAT * patience * self._trend.per_window
            return is_patient and is_near and self._may_reach_limit()
        if self._is_kept_by_each_validation():
            return True
        if cause.unit != "step":
            return is_patient
        return (
            self._gains_on_in_the_next_pass()
            or self._gains_at_each_boundary()
            or (is_patient and self._has_piled_up(lead))
        )

    def _is_suspect(self) -> bool:
        cause, trend, rules = self.cause, self.cause.trend, self._rules
        if trend.windows >= SUSPICION:
            epochs = self._now.epoch - trend.highs[1].at.epoch + 1
            is_slow = cause.unit == "step" and trend.rise < epochs * rules.named_floor
            return not is_slow or trend.rise >= rules.notable
        # One rise must do if there will be no second.
        if self.is_urgent and cause.unit != "step":
            return bool(cause.holdings) and cause.retained >= trend.rise + trend.per_window / 2
        is_last = Mark.FIT in self._now.marks and cause.unit == "step"
        is_recent = trend.highs[-1].at.epoch == self._now.epoch
        return is_last and is_recent and cause.entry_rate > 0 and trend.rise >= rules.substantial

    def _limit_comes_first(self) -> bool:
        """Before the bound, or before the end of the pass that would tell a leak from a cache."""
        bound, left = self.cause.bound, self._progress.left_in_pass
        if not self._may_reach_limit():
            return False
        if bound and bound.size is not None:
            return bound.size - self.cause.retained > self._room
        if self.cause.unit != "step" or left is None or (bound and not bound.within_pass):
            return self.is_urgent
        is_sure = self.is_urgent or self._trend.windows >= self._rules.patience
        return is_sure and self.forecast is not None and self.forecast.left < left

    def _may_reach_limit(self) -> bool:
        return self.forecast is not None and self.forecast.before_end is not False

    def _gains_on_in_the_next_pass(self) -> bool:
        """Batch after batch, and at the pace of the pass before, which is not a cache's tail."""
        now, start = self._now, self._trend.start
        levels = [point for point in self.cause.levels if point.at.serial >= start.serial]
        earlier = [point for point in levels if point.at.epoch < now.epoch]
        inside = [p for p in levels[len(earlier) :] if not p.at.is_boundary and p.at.index]
        if len(earlier) < 2 or len(inside) < SUSPICION or start != self.cause.trend.start:
            return False
        end = earlier[-1]
        begin = [earlier[0], *(p for p in earlier if p.at.epoch < end.at.epoch)][-1]
        if begin.at.epoch < end.at.epoch - 1:  # it may have been flat for most of the time since
            begin = next((p for p in earlier[:-1] if p.at.epoch == end.at.epoch), begin)
        pace = (end.level - begin.level) / max(1, end.at.trained - begin.at.trained)
        paces = [
            (b.level - a.level) / (b.at.trained - a.at.trained)
            for a, b in pairwise([end, *inside])
            if b.at.trained > a.at.trained
        ]
        overall = (inside[-1].level - end.level) / max(1, inside[-1].at.trained - end.at.trained)
        return (
            len(paces) >= SUSPICION
            and pace * end.at.index >= self._rules.named_floor
            and overall >= thresholds.KEEPS_PACE * pace
            and all(1 / thresholds.PACE_SPREAD <= p / pace <= thresholds.PACE_SPREAD for p in paces)
        )

    def _is_kept_by_each_validation(self) -> bool:
        cause, highs = self.cause, self._trend.highs
        if not cause.holdings or cause.phase is not Phase.VALIDATION:
            return False
        passes = highs[-1].at.validations - highs[0].at.validations
        gaining = sum(b.at.validations > a.at.validations for a, b in pairwise(highs))
        entries = cause.entry_rate * (highs[-1].position - highs[0].position)
        is_once_a_pass = 0 < round(entries / max(1, passes) / len(cause.holdings)) <= 1
        return (
            gaining >= SUSPICION
            and highs[-1].at.validations >= thresholds.VALIDATIONS_TO_CONFIRM
            and self._trend.rise >= passes * self._rules.named_floor
            and not is_once_a_pass
        )

    def _gains_at_each_boundary(self) -> bool:
        """With each save or validation inside an epoch. The first of them is warm-up."""
        highs = self._trend.highs
        gaining = sum(b.at.boundaries > a.at.boundaries for a, b in pairwise(highs))
        boundaries = highs[-1].at.boundaries - highs[0].at.boundaries
        return (
            self.cause.phase is not Phase.TRAIN
            and gaining > self._rules.patience
            and self._trend.rise >= boundaries * self._rules.named_floor
        )

    def _has_piled_up(self, lead: int) -> bool:
        """However slowly or unevenly, and beyond the first pass, in which any cache fills."""
        highs, rules = self._trend.highs, self._rules
        total = self._trend.rise + lead * self._trend.per_window
        if self._progress.endless and self.cause.phase is Phase.TRAIN:
            return total >= rules.patience * rules.substantial
        later = {high.at.epoch for high in highs[2:] if high.at.epoch != highs[1].at.epoch}
        is_long = len(later) + lead >= (rules.patience if self.cause.holdings else SUSPICION) - 1
        return total >= rules.substantial and bool(later) and is_long


def _at_its_present_pace(cause: Cause) -> Trend:
    """The steep start of a filling cache is no evidence for its tail."""
    trend, gains = cause.trend, cause.gains
    pace = median([gain for _, _, gain in gains[-thresholds.PERIODS_TO_TRUST :]] or [0])
    steep = list(takewhile(lambda each: each[2] > thresholds.UNEVENNESS * pace, gains))
    past = sum(high.at.serial <= steep[-1][1].at.serial for high in trend.highs[1:]) if steep else 0
    highs = trend.highs[past:]
    return replace(trend, highs=highs, windows=len(highs) - 1) if past else trend
