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
        self.is_of_one_phase = True  # no other has come and gone since the latest reading
        self.by_phase: Counter[Phase] = Counter()
        self.peaks = PhasePeaks()

    def skip_to(self, phase: Phase) -> None:
        if phase is not self.phase:
            self.phase, self.is_of_one_phase = phase, False

    def take(self, *, thorough: bool = False, insist: bool = False, is_ours: bool = False) -> None:
        """Put the change since the last one down to the phase, unless memguard made it."""
        before = self.latest
        self.latest = self.counters.read(thorough=thorough, insist=insist)
        if self.is_of_one_phase and not is_ours:
            self.by_phase[self.phase] += self.latest.in_use - before.in_use
            self.peaks.note(self.phase, before, self.latest)
        self.is_of_one_phase = True
