"""Whether a run is about to hit its limit."""

from __future__ import annotations

from collections import defaultdict, deque
from itertools import pairwise

from memguard.observations import Reading
from memguard.records import HOST, Limit
from memguard.units import MIB

_WARM_UP_STEPS = 2
_SMALLEST_RISE = MIB
_RISES_TO_BELIEVE = 2
_SPARE = 16 * MIB


class Brink:
    """Follows each device's high-water mark. A run that is full but flat is in no danger."""

    def __init__(self) -> None:
        self._highs: dict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=6))

    def check(
        self, reading: Reading, step: int, steps_left: int | None, save_size: int
    ) -> tuple[str, Limit] | None:
        """The device that may not last until the next chance to stop, with room left to save."""
        for device, memory in reading.memory.items():
            level = max(memory.in_use, memory.resident) if device == HOST else memory.in_use
            highs = self._highs[device]
            if step <= _WARM_UP_STEPS or (highs and level < highs[-1][1] + _SMALLEST_RISE):
                continue
            highs.append((step, level))
            if memory.limit is None or len(highs) <= _RISES_TO_BELIEVE:
                continue
            levels = [high for _, high in highs]
            leap = max(after - before for before, after in pairwise(levels))
            reserve = 2 * leap + _SPARE + (save_size if device == HOST else 0)
            per_step = (level - levels[0]) / max(1, step - highs[0][0])
            outlasts = (
                steps_left is not None and per_step * steps_left + leap < memory.limit.headroom
            )
            if memory.limit.headroom < reserve and not outlasts:
                return device, memory.limit
        return None
