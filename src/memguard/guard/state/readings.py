"""The latest reading of the counters, and how much each phase has added to them."""

from __future__ import annotations

from collections import Counter

from memguard.guard.state.phase_peaks import PhasePeaks
from memguard.measure.counters.reader import Counters
from memguard.records import Phase


class Readings:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.latest = counters.read(thorough=True)
        self.phase = Phase.BETWEEN_FITS  # the one that the program is in
        self.by_phase: Counter[Phase] = Counter()
        self.peaks = PhasePeaks()

    def take(self, *, thorough: bool = False, insist: bool = False, is_ours: bool = False) -> None:
        """Put the change since the last one down to the phase, unless memguard made it."""
        before = self.latest
        self.latest = self.counters.read(thorough=thorough, insist=insist)
        if not is_ours:
            self.by_phase[self.phase] += self.latest.in_use - before.in_use
            self.peaks.note(self.phase, before, self.latest)
