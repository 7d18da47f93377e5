"""A leak fills neither the epoch in which it begins, nor one in which the run is stopped."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from statistics import median_low

from memguard.analysis import thresholds
from memguard.analysis.evidence import Cause
from memguard.analysis.trend import Trend, slope
from memguard.records import Phase


def per_whole_epoch(cause: Cause, by_step: Iterable[Cause], steps: int | None) -> Cause:
    """With the rate that its steps show, where a few partial epochs understate it."""
    if cause.unit != "epoch" or cause.phase is not Phase.TRAIN or not steps:
        return cause
    trend = cause.trend
    paces = (_pace(each.trend, trend) for each in by_step if each.is_same_as(cause))
    rate = max(paces, default=0) * steps
    if not 0 < trend.rate < thresholds.KEEPS_PACE * rate:
        return cause
    entry_rate = cause.entry_rate * rate / trend.rate
    return replace(cause, trend=replace(trend, rate=rate), entry_rate=entry_rate)


def _pace(by_step: Trend, by_epoch: Trend) -> float:
    """Per step, if it has not fallen in those epochs and still rises. One burst is no pace."""
    highs = by_step.highs
    is_unbroken = highs[0].at.serial < by_epoch.highs[1].at.serial
    is_current = highs[-1].at.serial >= by_epoch.highs[-1].at.serial
    if not (is_unbroken and is_current and by_step.windows >= thresholds.SUSPICION):
        return 0
    stretches = pairwise(highs[1:])  # the first may have begun long before the leak did
    recent = [slope(*stretch) for stretch in stretches][-thresholds.PERIODS_TO_TRUST :]
    return min(by_step.rate, median_low(recent))
