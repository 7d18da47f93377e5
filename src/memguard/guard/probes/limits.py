"""Feeding the model of the limit: every reading, and a polled batch now and then during a climb."""

from __future__ import annotations

from memguard.analysis import thresholds
from memguard.analysis.limit_risk import LimitRisk, Outlook, Standing
from memguard.guard.budget import Budget
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.guard.probes.base import Probe
from memguard.measure.counters.peaks import PeakWatch
from memguard.measure.counters.reader import Counters
from memguard.records import Phase
from memguard.records.observations import Clues, Reading


class Limits(Probe):
    part = "following the limits"

    def __init__(self, clues: Clues, counters: Counters, budget: Budget) -> None:
        self.risk = LimitRisk()
        self._clues, self._counters, self._budget = clues, counters, budget
        self._watch: PeakWatch | None = None
        self._polls = 0

    def begin_fit(self) -> None:
        self.risk, self._polls = LimitRisk(), 0
        self._clues.running_out.clear()

    def note(self, reading: Reading, step: int) -> None:
        self.risk.note(reading, step)
        self._clues.transients = self.risk.transients

    def danger(self, outlook: Outlook) -> Standing | None:
        if near := self.risk.danger(outlook):
            self._clues.running_out[near.gauge.device] = near.gained
        return near

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        """Twice as a climb begins, since a size counts once it is matched, and then ever rarer."""
        rises, is_training = self.risk.rises, batches.phase is Phase.TRAIN
        is_due = rises >= thresholds.SUSPICION and self._polls < rises.bit_length()
        return batches.index if is_due and is_training and self.risk.may_hide_a_transient else None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        self._polls += 1
        self._watch = PeakWatch((), heap=self._counters.is_heap_quick)

    def end_batch(self) -> None:
        if self._watch is not None:
            watch, self._watch = self._watch, None
            self.risk.note_poll({device: b.rise - b.kept for device, b in watch.stop().items()})
            self._budget.spend(watch.seconds)
