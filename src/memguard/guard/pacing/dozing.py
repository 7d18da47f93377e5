"""Letting phases and epochs pass unread, where they are too short to pay for a reading each."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.analysis import thresholds
from memguard.analysis.thresholds import Thresholds, explains
from memguard.analysis.tracker import Entry
from memguard.guard.pacing.budget import Budget
from memguard.observations import Observation


class Doze:
    """Only while no verdict is in the making, and never for so long that the room could be gone.

    At first just the phases inside an epoch go unread. After a long calm, whole epochs do.
    """

    def __init__(self, budget: Budget, rules: Thresholds) -> None:
        self.is_on = False
        self._budget, self._rules = budget, rules
        self._last: Observation | None = None  # the end of an epoch in this fit
        self._calm = self._calm_in_fit = 0  # epochs in a row
        self._calm_needed = thresholds.OPENING
        self._unread_epochs = 0  # that may yet follow
        self._until = 0.0

    def begin_fit(self) -> None:
        self.is_on, self._last = False, None
        self._calm_in_fit = self._unread_epochs = 0

    def note_epoch(self, end: Observation, entries: Sequence[Entry], *, is_decided: bool) -> None:
        """One that was read."""
        before, self._last = self._last, end
        if before is None:  # a fit's first epoch is warm-up
            return
        epochs = max(1, end.at.epoch - before.at.epoch)
        gain = (end.reading.total - before.reading.total) / epochs
        fastest = max(thresholds.SUDDEN_LEAK, thresholds.READINGS_BEFORE_LIMIT * gain)
        safe = min(end.reading.headroom / fastest, thresholds.LONGEST_DOZE)
        if not (is_decided and safe >= 1 and self._is_as_expected(gain, entries)):
            self._stir()
            return
        self._calm, self._calm_in_fit = self._calm + epochs, self._calm_in_fit + epochs
        if self._calm_in_fit > max(self._rules.patience, thresholds.EPOCHS_ALWAYS_READ):
            self._unread_epochs = int(min(safe, thresholds.DOZE_PER_CALM * self._calm_in_fit))

    def _is_as_expected(self, gain: float, entries: Sequence[Entry]) -> bool:
        most = sum(entry.growth_per_epoch for entry in entries)
        leaking = sum(entry.growth_per_epoch for entry in entries if entry.is_leak)
        has_slowed = leaking > 0 and not explains(gain, leaking)
        return not has_slowed and gain - most < max(self._rules.named_floor, most) / 2

    @property
    def is_calm(self) -> bool:
        return self._calm >= self._calm_needed

    def _stir(self) -> None:
        """What has struck once may strike again, and its phase can only be seen awake."""
        if self.is_calm:
            self._calm_needed = thresholds.LONGEST_PERIOD + 1
        self._calm = self._calm_in_fit = self._unread_epochs = 0

    def settle(self, headroom: float) -> None:
        self.is_on = (
            self.is_calm
            and headroom >= thresholds.CALM_STRIDE * thresholds.SUDDEN_LEAK
            and not self._budget.affords(Doze, thresholds.CALM_SHARE)
        )

    def rest_after(self, cost: float) -> None:
        """The end of an epoch has taken this many seconds to read and judge."""
        rest = self._budget.time_to_earn(cost, thresholds.CALM_SHARE)
        self._until = self._budget.clock() + min(rest, thresholds.LONGEST_REST)

    def wake(self) -> None:
        self.is_on = False

    @property
    def outlasts_the_epoch(self) -> bool:
        return self.is_on and self._unread_epochs > 0 and self._budget.clock() < self._until

    def end_epoch(self) -> None:
        self.is_on = self.outlasts_the_epoch
        self._unread_epochs -= 1
