"""When the scalars go out inside a long epoch."""

from __future__ import annotations

from memguard.guard.monitor import Monitor

_STEPS_APART = 50  # the loggers' own usual interval
_SECONDS_APART = 30  # for slow steps


class MetricsFeed:
    """One fit's scalars. It takes no reading of its own."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._step = 0
        self._time: float | None = None

    def is_due(self) -> bool:
        """Whether there is a new reading, far enough from the last that went out."""
        read_at = self._monitor.read_at
        if self._time is None:
            self._time = read_at
        return (waited := read_at - self._time) > 0 and (
            waited >= _SECONDS_APART or self._monitor.steps - self._step >= _STEPS_APART
        )

    def take(self) -> dict[str, float]:
        self._step, self._time = self._monitor.steps, self._monitor.read_at
        return self._monitor.metrics()
