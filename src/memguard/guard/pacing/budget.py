"""The time that memguard has spent, and whether work that no verdict needs may have more."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Budget:
    """Work that a verdict needs is never refused, but all else waits until it is paid for."""

    def __init__(self, overhead: float, clock: Callable[[], float]) -> None:
        self.seconds = 0.0  # all time spent in memguard
        self.clock = clock
        self._overhead = overhead
        self._started = clock()
        self._costs: dict[object, float] = {}  # of the latest run of each task

    def affords(self, task: object, share: float) -> bool:
        spent = self.seconds + self._costs.get(task, 0.0)
        return spent <= share * self._overhead * (self.clock() - self._started)

    def time_to_earn(self, seconds: float, share: float) -> float:
        return seconds / (share * self._overhead)

    @contextmanager
    def doing(self, task: object) -> Iterator[None]:
        started = self.clock()
        try:
            yield
        finally:
            self._costs[task] = self.clock() - started
