"""A bounded memory of windows of one length."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from memguard.observations import Census, Observation, Pass, Series
from memguard.records import Unit

_FEWEST_KEPT = 64
_HEAP_WALKS_KEPT = 3


class Timeline:
    def __init__(self, unit: Unit, patience: int) -> None:
        self.unit = unit
        self.windows = 0  # observations ever added
        self.turns = 0  # how often the counters have started or stopped rising
        self.rising = False
        self._observations: deque[Observation] = deque(maxlen=max(_FEWEST_KEPT, 2 * patience))

    @property
    def last(self) -> Observation | None:
        return self._observations[-1] if self._observations else None

    def series(self, within: Pass | None = None) -> Series:
        return Series(self.unit, tuple(self._observations), within)

    def add(self, observation: Observation) -> None:
        self._observations.append(replace(observation, index=self.windows))
        self.windows += 1

    def note_rising(self, rising: bool) -> None:
        self.turns += rising != self.rising
        self.rising = rising

    def attach_census(self, census: Census) -> None:
        self._observations[-1] = replace(self._observations[-1], census=census)

    def attach_heap(self, heap: Census) -> None:
        self._observations[-1] = replace(self._observations[-1], heap=heap)
        with_heap = [n for n, observation in enumerate(self._observations) if observation.heap]
        for number in with_heap[:-_HEAP_WALKS_KEPT]:
            self._observations[number] = replace(self._observations[number], heap=None)
