"""When to look harder: a time budget, and on top of it a fixed number of walks for each reason.

The fixed numbers are what let a short run get a diagnosis, whatever the machine's load.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_MOST_REASONS = 512
_SHARE_WHEN_CALM = 0.15  # of ``overhead``, which leaves room for the fixed walks
_SHARE_WHEN_BUSY = 0.5


class Budget:
    def __init__(self, overhead: float) -> None:
        self.seconds = 0.0  # all time spent in memguard
        self._overhead = overhead
        self._started = time.perf_counter()
        self._free_seconds = 0.0  # the part of ``seconds`` that fixed allowances paid for
        self._costs: dict[str, float] = {}  # of the latest run of each task
        self._granted: OrderedDict[Hashable, int] = OrderedDict()

    def allows(self, reason: Hashable, times: int) -> bool:
        """True the first ``times`` times that it is asked with this reason."""
        used = self._granted.pop(reason, 0)
        self._granted[reason] = used + (used < times)
        if len(self._granted) > _MOST_REASONS:
            self._granted.popitem(last=False)
        return used < times

    def affords(self, task: str, *, busy: bool) -> bool:
        """Whether the budget has room for the task. ``busy`` means that a leak is known."""
        share = self._overhead * (_SHARE_WHEN_BUSY if busy else _SHARE_WHEN_CALM)
        spent = self.seconds - self._free_seconds + self._costs.get(task, 0.0)
        return spent <= share * (time.perf_counter() - self._started)

    @contextmanager
    def doing(self, task: str, *, free: bool) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._costs[task] = time.perf_counter() - started
            if free:
                self._free_seconds += self._costs[task]
