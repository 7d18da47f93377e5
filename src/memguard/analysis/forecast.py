"""When growth reaches the limit that comes first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from memguard.analysis.evidence import Cause
from memguard.analysis.ledger import Ledger
from memguard.analysis.timeline import Series
from memguard.analysis.trend import Point, slope
from memguard.records import HOST, Forecast, Limit
from memguard.records.observations import Progress, Reading


def forecast(
    cause: Cause, ledger: Ledger, progress: Progress, transients: Mapping[str, int]
) -> Forecast | None:
    now, window = ledger.last.reading, cause.trend.window
    highs = cause.trend.highs[-ledger.rules.patience - 1 :]
    serials = {high.at.serial for high in highs}
    recent = [o for o in ledger.series if o.at.serial in serials]
    if cause.trend.rate <= 0 or not (ends := list(_ends(cause, now, recent, transients))):
        return None
    left, limit = min(ends, key=lambda end: end[0])
    span = max(1, highs[-1].position - highs[0].position)
    seconds = left * (recent[-1].reading.time - recent[0].reading.time) / span
    if per_epoch := window.per_epoch(progress):
        epoch, planned = progress.epochs_done + left / per_epoch, progress.planned_epochs
        before_end = None if planned is None else epoch < planned
        return Forecast(limit, left, seconds, now.time, epoch, planned, before_end)
    in_fit = cause.trend.left_in_fit(ledger.last.at, progress)
    before_end = None if in_fit is None else left < in_fit
    return Forecast(limit, left, seconds, now.time, before_end=before_end)


def _ends(
    cause: Cause, now: Reading, recent: Series, transients: Mapping[str, int]
) -> Iterator[tuple[float, Limit]]:
    """For each limit that it counts towards, the windows until a step no longer fits."""
    device = cause.device if cause.device in now.memory else HOST
    for gauge in (g for g in now.gauges if g.device == device and cause.counts_towards(g.limit)):
        levels = [
            Point(cause.trend.window.position(o.at), then.limit.used, o.at)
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
