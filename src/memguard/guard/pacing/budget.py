"""The time that memguard has spent, and whether work that no verdict needs may have more."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, overhead: float, clock: Callable[[], float]) -> None:
        self.seconds = 0.0  # all time spent in memguard
        self.clock = clock
        self._overhead = overhead
        self._started = clock()
        self._needed_seconds = 0.0  # the part of ``seconds`` that verdicts needed
        self._costs: dict[object, float] = {}  # of the latest run of each task

    def affords(self, task: object, share: float) -> bool:
        spent = self.seconds - self._needed_seconds + self._costs.get(task, 0.0)
        return spent <= share * self._overhead * (self.clock() - self._started)

    @contextmanager
    def doing(self, task: object, *, optional: bool) -> Iterator[None]:
        started = self.clock()
        try:
            yield
        finally:
            self._costs[task] = self.clock() - started
            self._needed_seconds += 0.0 if optional else self._costs[task]
