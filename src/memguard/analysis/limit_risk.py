"""Whether a run is about to hit its limit."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from memguard.analysis import thresholds
from memguard.observations import Census, Reading
from memguard.records import HOST, Limit


@dataclass(frozen=True)
class Stopping:
    """What lies between deciding to stop and being done."""

    save_size: int = 0  # host memory
    steps: int = 1  # until every rank has heard of it
    # By device, what a validation pass leaves behind. One may come before the next chance to stop,
    # and the frameworks run another after it.
    validation: Mapping[str, int] = field(default_factory=dict)


class LimitRisk:
    """Follows each device's high-water mark. A run that is full but flat is in no danger."""

    def __init__(self) -> None:
        self._climbs: dict[str, _Climb] = defaultdict(_Climb)

    def check(
        self, reading: Reading, step: int, steps_left: int | None, stopping: Stopping
    ) -> tuple[str, Limit] | None:
        """The device that may not last until the next chance to stop, with room left to save."""
        for device, memory in reading.memory.items():
            climb = self._climbs[device]
            if step <= thresholds.WARM_UP_STEPS or not climb.goes_on(
                step, reading.occupied(device)
            ):
                continue
            leap, per_step = climb.leap, climb.per_step
            reserve = 2 * max(leap, stopping.validation.get(device, 0)) + per_step * stopping.steps
            reserve += thresholds.SPARE + (stopping.save_size if device == HOST else 0)
            if memory.limit is None or memory.limit.headroom >= reserve:
                continue
            if steps_left is None or per_step * steps_left + leap >= memory.limit.headroom:
                return device, memory.limit
        return None


def save_size(census: Census) -> int:
    """Host memory that a checkpoint may take."""
    return thresholds.COPIES_PER_SAVE * sum(
        p.parameters
        + p.buffers
        + (p.optimizer_state or thresholds.STATE_PER_PARAMETER * p.parameters)
        for p in census.breakdown.values()
    )


class _Climb:
    """A rise counts once it has been matched: a single one may be late optimizer state."""

    def __init__(self) -> None:
        self._highs: deque[tuple[int, int]] = deque(maxlen=thresholds.HIGHS_FOLLOWED)  # step, level
        self._largest_rises: list[int] = []

    def goes_on(self, step: int, level: int) -> bool:
        """Note a level, and say whether it is a new high after at least one other rise."""
        if self._highs:
            rise = level - self._highs[-1][1]
            if rise < thresholds.SMALLEST_RISE:
                return False
            self._largest_rises = heapq.nlargest(2, [*self._largest_rises, rise])
        self._highs.append((step, level))
        return len(self._largest_rises) == 2

    @property
    def leap(self) -> int:
        return self._largest_rises[1]

    @property
    def per_step(self) -> float:
        rises = [(b[0] - a[0], min(self.leap, b[1] - a[1])) for a, b in pairwise(self._highs)]
        typical = median_low(rise / max(1, steps) for steps, rise in rises)
        return max(typical, sum(rise for _, rise in rises) / max(1, sum(n for n, _ in rises)))
