"""When growth reaches the tightest limit."""

from __future__ import annotations

from itertools import pairwise

from memguard.analysis.evidence import Cause
from memguard.analysis.limit_risk import level
from memguard.observations import Progress, Series
from memguard.records import HOST, Forecast

_RECENT = 5


def forecast(cause: Cause, series: Series, progress: Progress) -> Forecast | None:
    now = series.last
    memory = now.reading.memory.get(cause.device) or now.reading.memory[HOST]
    then = series.observations[max(0, len(series.observations) - _RECENT - 1)]
    if memory.limit is None or cause.trend.rate <= 0 or then.position == now.position:
        return None
    left = memory.limit.headroom / max(cause.trend.rate, _steady_rate(series, cause.device))
    pace = (now.reading.time - then.reading.time) / (now.position - then.position)
    epoch = planned = before_end = None
    if series.unit == "epoch":
        epoch = progress.epochs_done + left
    elif series.unit == "step" and progress.steps_per_epoch:
        epoch = progress.epochs_done + left / progress.steps_per_epoch
    if series.unit == "step" and progress.steps_left is not None:
        before_end = left < progress.steps_left
    elif epoch is not None and progress.planned_epochs is not None:
        before_end = epoch < progress.planned_epochs
    if epoch is not None:
        planned = progress.planned_epochs
    return Forecast(memory.limit, left, left * pace, now.reading.time, epoch, planned, before_end)


def _steady_rate(series: Series, device: str) -> float:
    """The least that all causes together, and the allocator's slack, have lately added."""
    recent = [
        (o.position, level(o.reading, device))
        for o in series.observations[-_RECENT - 1 :]
        if device in o.reading.memory
    ]
    return min(((b[1] - a[1]) / max(1, b[0] - a[0]) for a, b in pairwise(recent)), default=0.0)
