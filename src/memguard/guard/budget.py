"""What memguard may spend: a second for each process, and ``overhead`` of the time since."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from memguard.analysis.thresholds import (
    CREDIT_SECONDS,
    HOOK_SECONDS,
    OPENING_SECONDS,
    SHARE_OF_A_TASK,
    SHARE_ON_CREDIT,
    SHARE_SAVED,
)
from memguard.interpreter import clocks


@dataclass
class Bucket:
    """Seconds of the processor that are saved up. Work that a verdict needs may overdraw it."""

    seconds: float = OPENING_SECONDS
    filled_at: float | None = None
    owed: float = 0  # paid from what is yet to be saved, so that no short run goes without

    def reset(self) -> None:
        self.seconds, self.filled_at, self.owed = OPENING_SECONDS, None, 0


OF_THIS_PROCESS = Bucket()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=OF_THIS_PROCESS.reset)


class Budget:
    """One call site's account of what it has taken from the bucket."""

    def __init__(
        self,
        overhead: float,
        bucket: Bucket = OF_THIS_PROCESS,
        clock: Callable[[], float] = clocks.monotonic,
        processor: Callable[[], float] = clocks.thread_time,
    ) -> None:
        self.seconds = 0.0
        self.clock = clock
        self.has_credit = False  # a verdict is in the making
        self.unpaid_batches = 0
        self._overhead, self._bucket, self._processor = overhead, bucket, processor
        self._in_tasks = 0.0
        self._runs: dict[object, tuple[float, float]] = {}  # by task: the last one's end and cost

    def allows(self, task: object) -> bool:
        """The one limiter: while anything is saved up, or else once the task has rested."""
        now = self.clock()
        if self._saved(now) + CREDIT_SECONDS * self.has_credit > 0:
            return True
        ended, cost = self._runs.get(task, (now, 0))
        share = SHARE_ON_CREDIT if self.has_credit else SHARE_OF_A_TASK
        return cost <= share * self._overhead * (now - ended)

    @property
    def has_plenty(self) -> bool:
        """For work that only brings a verdict sooner. It leaves half for the readings."""
        return self._saved(self.clock()) + CREDIT_SECONDS * self.has_credit > OPENING_SECONDS / 2

    def spend(self, seconds: float) -> None:
        self.seconds += seconds
        self._bucket.seconds -= seconds

    def owe(self, seconds: float) -> None:
        self._bucket.owed += seconds

    @contextmanager
    def doing(self, task: object) -> Iterator[None]:
        """A task inside another pays for itself."""
        started, inside = self._processor(), self._in_tasks
        try:
            yield
        finally:
            cost = self._processor() - started - (self._in_tasks - inside)
            self._in_tasks += cost
            self.spend(cost)
            self._runs[task] = self.clock(), cost

    def _saved(self, now: float) -> float:
        bucket = self._bucket
        waited = 0 if bucket.filled_at is None else now - bucket.filled_at
        earned = SHARE_SAVED * self._overhead * waited
        saved = bucket.seconds + max(0, earned - bucket.owed)
        bucket.owed = max(0, bucket.owed - earned)
        # The hooks run up no debt, which in a long run of quick steps would use up the credit.
        saved -= min(HOOK_SECONDS * self.unpaid_batches, max(0, saved))
        bucket.seconds, bucket.filled_at, self.unpaid_batches = min(OPENING_SECONDS, saved), now, 0
        return bucket.seconds
