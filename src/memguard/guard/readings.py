"""The latest reading of the counters, and how much each phase has added to them."""

from __future__ import annotations

from collections import Counter

from memguard.guard.phase_peaks import PhasePeaks
from memguard.measure.counters.reader import Counters
from memguard.records import Phase


class Readings:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.latest = counters.read(thorough=True)
        self.phase = Phase.BETWEEN_FITS  # the one that the program is in
        self.by_phase: Counter[Phase] = Counter()
        self.peaks = PhasePeaks()
        self._is_of_one_phase = True  # no other has come and gone since the latest reading
        self.changes = 0  # of phase, that no reading has seen

    def skip_to(self, phase: Phase) -> None:
        if phase is not self.phase:
            self.phase, self._is_of_one_phase, self.changes = phase, False, self.changes + 1

    def take(
        self, *, thorough: bool = False, insist: bool = False, is_ours: bool = False
    ) -> Phase | None:
        """Returns the phase that made the change: None if several did, or memguard itself."""
        before, phase = self.latest, self.phase if self._is_of_one_phase and not is_ours else None
        self.latest = self.counters.read(thorough=thorough, insist=insist)
        self._is_of_one_phase = True
        if phase is not None:
            self.by_phase[phase] += self.latest.total - before.total
        if not is_ours:
            self.peaks.note(phase, before, self.latest)
        return phase
