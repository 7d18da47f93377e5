"""Letting phases and epochs pass unread, where they are too short to pay for a reading each."""

from __future__ import annotations

from collections.abc import Callable

from memguard.analysis import thresholds
from memguard.analysis.thresholds import Thresholds, explains
from memguard.analysis.tracker import Tracker
from memguard.analysis.views import Series
from memguard.guard.pacing.budget import Budget
from memguard.observations import Observation


class Doze:
    """Only while no verdict is in the making, and there is ample room.

    At first just the inside of an epoch goes unread. After a long calm whole epochs do. Either way
    a glimpse now and then must show no rise.
    """

    def __init__(self, budget: Budget, rules: Thresholds, glimpse: Callable[[], int]) -> None:
        self.is_on = False
        self._budget, self._rules, self._glimpse = budget, rules, glimpse
        self._clock = budget.clock
        self._last: Observation | None = None  # the end of an epoch in this fit
        self._calm = self._calm_in_fit = 0  # epochs in a row
        self._calm_needed = thresholds.OPENING
        self._granted = self._unread_epochs = 0  # since the last reading, and yet to follow
        self._glimpse_every = 1  # epochs
        self._until = 0.0
        self._high = 0  # of the glimpses after a reading
        self._began = 0.0, 0  # when, and the glimpse then
        self._has_workers = False  # whose memory no glimpse shows
        self._expected = 0.0  # the gain per epoch that findings account for

    @property
    def is_calm(self) -> bool:
        return self._calm >= self._calm_needed

    def begin_fit(self) -> None:
        self.is_on, self._last = False, None
        self._calm_in_fit = self._unread_epochs = self._high = 0

    def note_epoch(self, series: Series, tracker: Tracker) -> None:
        """The latest observation is of its end."""
        before, end = self._last, series[-1]
        self._last, self._unread_epochs = end, 0
        self._has_workers = any(o.reading.workers is not None for o in series)
        if before is None:  # a fit's first epoch is warm-up
            return
        epochs = max(1, end.at.epoch - before.at.epoch)
        gain = (end.reading.total - before.reading.total) / epochs
        fastest = max(thresholds.SUDDEN_LEAK, thresholds.READINGS_BEFORE_LIMIT * gain)
        safe = min(end.reading.headroom / fastest, thresholds.LONGEST_DOZE)
        self._expected = sum(entry.growth_per_epoch for entry in tracker.entries)
        if not (tracker.is_decided and safe >= 1 and self._is_as_expected(gain, tracker)):
            self._stir()
            return
        self._calm, self._calm_in_fit = self._calm + epochs, self._calm_in_fit + epochs
        is_leaking = any(entry.is_leak for entry in tracker.entries)  # no glimpse shows it stop
        least = thresholds.WINDOWS_KEPT if is_leaking else thresholds.EPOCHS_ALWAYS_READ
        is_long = self._calm_in_fit > max(self._rules.patience, least)
        if is_long and not self._has_workers:
            self._unread_epochs = int(min(safe, thresholds.DOZE_PER_CALM * self._calm_in_fit))
            every = min(safe / thresholds.READINGS_BEFORE_LIMIT, thresholds.MOST_UNGLIMPSED)
            self._glimpse_every = max(1, int(every))

    def begin_if_calm(self, headroom: float) -> None:
        self.is_on = (
            self.is_calm
            and headroom >= thresholds.CALM_STRIDE * thresholds.SUDDEN_LEAK
            and not self._budget.affords(Doze, thresholds.CALM_SHARE)
        )
        if self.is_on:
            self._began = self._clock(), self._glimpse()

    def rest_after(self, cost: float) -> None:
        """The end of an epoch has taken this many seconds to read and judge."""
        if self._unread_epochs:
            rest = self._budget.time_to_earn(cost, thresholds.CALM_SHARE)
            self._until = self._clock() + min(rest, thresholds.LONGEST_REST)
            self._high = max(self._high, self._began[1])
            self._granted = self._unread_epochs

    def wake(self) -> None:
        self.is_on = False

    def outlasts_a_stride(self) -> bool:
        """Whether a glimpse can stand in for a reading inside a pass."""
        time, level = self._began
        if self._has_workers or self._clock() >= time + thresholds.LONGEST_REST:
            return False
        return self._glimpse() < level + self._rules.rise_per_reading

    def outlasts_the_epoch(self, *, count: bool = False) -> bool:
        """With ``count``, an epoch for which it does is used up."""
        left = self._unread_epochs
        if not (self.is_on and left > 0 and self._clock() < self._until):
            return False
        if not left % self._glimpse_every:
            expected = self._expected * (self._granted - left + 1)
            if self._glimpse() >= self._high + self._rules.unnamed_floor + expected:
                return False
        self._unread_epochs = left - count
        return True

    def _is_as_expected(self, gain: float, tracker: Tracker) -> bool:
        leaking = sum(entry.growth_per_epoch for entry in tracker.entries if entry.is_leak)
        has_slowed = leaking > 0 and not explains(gain, leaking)
        leeway = max(self._rules.named_floor, self._expected) / 2
        return not has_slowed and gain - self._expected < leeway

    def _stir(self) -> None:
        """What has struck once may strike again, and its phase can only be seen awake."""
        if self.is_calm:
            self._calm_needed = thresholds.LONGEST_PERIOD + 1
        self._calm = self._calm_in_fit = 0
