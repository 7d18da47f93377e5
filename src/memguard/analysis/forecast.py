"""When growth reaches the tightest limit."""

from __future__ import annotations

from itertools import pairwise

from memguard.analysis.evidence import Cause
from memguard.analysis.trend import slope
from memguard.analysis.views import View
from memguard.observations import Progress
from memguard.records import HOST, Forecast


def forecast(cause: Cause, view: View, progress: Progress, patience: int) -> Forecast | None:
    now, highs = view.last, cause.trend.highs[-patience - 1 :]
    memory = now.reading.memory.get(cause.device) or now.reading.memory[HOST]
    recent = [o for o in view.observations if any(o.at is high.at for high in highs)]
    levels = [view.point(o, o.reading.occupied(cause.device)) for o in recent]
    if memory.limit is None or cause.trend.rate <= 0 or len(levels) < 2:
        return None
    # The least that all causes together, and the allocator's slack, have lately added.
    steady = min(slope(a, b) for a, b in pairwise(levels))
    left = memory.limit.headroom / max(cause.trend.rate, steady)
    elapsed = recent[-1].reading.time - recent[0].reading.time
    seconds = left * elapsed / max(1, levels[-1].position - levels[0].position)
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
    return Forecast(memory.limit, left, seconds, now.reading.time, epoch, planned, before_end)
