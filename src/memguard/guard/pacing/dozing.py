"""Letting boundaries pass unread, where epochs are too short to pay for a reading each."""

from __future__ import annotations

from memguard.analysis import thresholds
from memguard.analysis.thresholds import Thresholds
from memguard.guard.pacing.budget import Budget
from memguard.observations import Reading


class Doze:
    """Only after a flat stretch, for a second at most, and never while the room could be gone."""

    def __init__(self, budget: Budget, rules: Thresholds) -> None:
        self.is_on = False
        self._budget, self._rules = budget, rules
        self._high = self._flat_epochs = self._epochs_left = 0
        self._until = 0.0

    def note_epoch(self, reading: Reading, *, has_leads: bool) -> None:
        """One that was read."""
        has_risen = reading.total >= self._high + self._rules.named_floor / 2
        if has_risen:
            self._high = reading.total
        self._flat_epochs = 0 if has_leads or has_risen else self._flat_epochs + 1
        is_calm = self._flat_epochs > self._rules.patience
        most = min(reading.headroom / thresholds.SUDDEN_LEAK, thresholds.LONGEST_DOZE)
        self._epochs_left = int(most) if is_calm else 0
        self._until = self._budget.clock() + thresholds.CALM_SECONDS

    def begin_epoch(self, ended: int) -> None:
        """Epochs that are powers of two are always walked."""
        self._epochs_left -= 1
        self.is_on = (
            self._epochs_left >= 0
            and ended.bit_count() > 1
            and self._budget.clock() < self._until
            and not self._budget.affords(Doze, thresholds.OPTIONAL_SHARE)
        )
