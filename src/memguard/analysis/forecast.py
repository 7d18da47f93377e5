"""When growth reaches the limit that comes first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from memguard.analysis.evidence import Cause
from memguard.analysis.trend import slope
from memguard.analysis.views import Series, View
from memguard.observations import Progress
from memguard.records import HOST, Forecast, Limit


def forecast(
    cause: Cause, view: View, progress: Progress, transients: Mapping[str, int], patience: int
) -> Forecast | None:
    now, highs = view.last, cause.trend.highs[-patience - 1 :]
    recent = [o for o in view.observations if any(o.at is high.at for high in highs)]
    if cause.trend.rate <= 0 or len(recent) < 2:
        return None
    if not (ends := list(_ends(cause, view, recent, transients))):
        return None
    left, limit = min(ends, key=lambda end: end[0])
    span = view.point(recent[-1], 0).position - view.point(recent[0], 0).position
    seconds = left * (recent[-1].reading.time - recent[0].reading.time) / max(1, span)
    epoch = before_end = None
    is_training = view.unit == "step" and not now.at.validating
    if view.unit == "epoch":
        epoch = progress.epochs_done + left
    elif is_training and progress.steps_per_epoch:
        epoch = progress.epochs_done + left / progress.steps_per_epoch
    elif is_training and progress.steps_left is not None:
        before_end = left < progress.steps_left
    planned = None if epoch is None else progress.planned_epochs
    if epoch is not None and planned is not None:
        before_end = epoch < planned
    return Forecast(limit, left, seconds, now.reading.time, epoch, planned, before_end)


def _ends(
    cause: Cause, view: View, recent: Series, transients: Mapping[str, int]
) -> Iterator[tuple[float, Limit]]:
    """For each limit that it counts towards, the windows until a step no longer fits."""
    reading = view.last.reading
    device = cause.device if cause.device in reading.memory else HOST
    for gauge in (gauge for gauge in reading.gauges if gauge.device == device):
        levels = [
            view.point(o, then.limit.used)
            for o in recent
            for then in o.reading.gauges
            if then.name == gauge.name
        ]
        # The least that all causes, in all processes under this limit, have lately added.
        steady = min((slope(a, b) for a, b in pairwise(levels)), default=0)
        is_filling = len(levels) > 2 and recent[-1].reading.shared > recent[0].reading.shared
        if gauge.is_general or (is_filling and steady > 0):
            limit = replace(gauge.limit, used=gauge.limit.used + transients.get(gauge.name, 0))
            rate = max(cause.trend.rate, steady) if gauge.is_general else steady
            yield limit.headroom / rate, limit
