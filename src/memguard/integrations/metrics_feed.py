"""When the scalars go out inside a long epoch."""

from __future__ import annotations

from memguard.guard.monitor import Monitor
from memguard.observations import Reading

_STEPS_APART = 50  # the loggers' own usual interval
_SECONDS_APART = 30  # for slow steps


class MetricsFeed:
    """One fit's scalars. It takes no reading of its own."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._readings = monitor.history.readings
        self._too_near: Reading | None = None  # asked of every batch, so it must be quick
        self._step = 0
        self._time: float | None = None

    def is_due(self) -> bool:
        """Whether there is a new reading, far enough from the last that went out."""
        if (reading := self._readings.latest) is self._too_near:
            return False
        if self._time is None:
            self._time = reading.time
        waited = reading.time - self._time
        is_far = self._monitor.steps - self._step >= _STEPS_APART or waited >= _SECONDS_APART
        if waited > 0 and is_far:
            return True
        self._too_near = reading
        return False

    def take(self) -> dict[str, float]:
        history = self._monitor.history
        self._step, self._time = self._monitor.steps, history.readings.latest.time
        return history.metrics()
