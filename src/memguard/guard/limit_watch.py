"""One fit against its limits: what to ask the model of them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import replace

from memguard.analysis.evidence import Row
from memguard.analysis.limit_risk import Outlook
from memguard.analysis.save_size import save_size
from memguard.analysis.thresholds import SUSPICION
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.notifier import Notifier
from memguard.guard.position import Position
from memguard.records import Status
from memguard.records.observations import Mark, Reading


class LimitWatch:
    def __init__(self, history: History, fit: Fit, position: Position, notifier: Notifier) -> None:
        self._history, self._fit, self._position, self._notifier = history, fit, position, notifier
        self._validation = position.validation
        self._epochs_before = history.epochs
        self._before_validation: Reading | None = None
        self._kept: deque[dict[str, int]] = deque(maxlen=SUSPICION)  # by the latest validations
        history.limits.begin_fit()

    def note(self) -> None:
        steps = self._position.steps
        if self._history.epochs > self._epochs_before:  # in a loop with no steps, it counts as one
            steps += SUSPICION
        self._history.limits.note(self._history.readings.latest, steps)

    def check(self, *, for_next_epoch: bool = False) -> None:
        """Tell the user if the latest reading is near a limit, or over it."""
        limits = self._history.limits
        self.note()
        if for_next_epoch:
            limits.risk.end_epoch()
        may_be_near = limits.risk.rises or self._leaking()
        if may_be_near and (danger := limits.danger(self._outlook(for_next_epoch))):
            self._notifier.tell_of_limit(danger)
            return
        for gauge in self._history.readings.latest.gauges:
            if gauge.limit.source == "memory_limit" and gauge.limit.used > gauge.limit.total:
                self._notifier.tell_of_excess(gauge)

    def begin_validation(self) -> None:
        self._before_validation = self._history.readings.latest

    def end_validation(self) -> None:
        before, self._before_validation = self._before_validation, None
        if before is not None:
            now = self._history.readings.latest
            self._kept.append({d: now.allocated(d) - before.allocated(d) for d in now.memory})
        self.check()

    def ends_this_pass(self, *, is_saved: bool) -> bool:
        """Whether the rest of it would not fit, with the save that is to follow it."""
        left, save = self._position.batches.left, {} if is_saved else self._save_size()
        outlook = Outlook(left, self._leaking(), save, saves_at_the_end=True)
        return self._history.limits.risk.danger(outlook) is not None

    def _outlook(self, whole_epoch: bool) -> Outlook:
        left, trained = self._position.progress().steps_left, self._position.training.done
        if left is not None and trained:
            left = left * self._position.steps // trained  # validation counts as well
        if self._before_validation and self._validation.left is not None and not self._leaking():
            left = self._validation.left  # what it gathers may go as it ends, or as the next begins
        bounded, per_fit, to_come = Counter[str](), Counter[str](), defaultdict[str, float](float)
        for entry in self._history.tracker.entries:
            cause = entry.cause
            if cause.bound and cause.row is not Row.GARBAGE:
                bounded[cause.device] += cause.retained
            elif entry.status is Status.CONFIRMED and cause.spans_fits:
                per_fit[cause.device] += round(cause.trend.rate)
            if entry.is_open:
                to_come[cause.device] += cause.to_come
        # One pass may have filled a list that the next empties first. A lone rank can wait and see.
        is_first = len(self._kept) == 1 and self._fit.ranks == 1 and not self._leaking()
        for device, size in self._kept[0].items() if is_first else ():
            if size > bounded[device] and not self._before_validation:
                bounded[device], to_come[device] = size, 0
        validation = {
            device: min(kept.get(device, size) for kept in self._kept) - bounded[device]
            for device, size in (self._kept[-1] if self._kept else {}).items()
        }
        leaking, save, steps_to_halt = self._leaking(), self._save_size(), self._fit.batches_to_halt
        outlook = Outlook(left, leaking, save, steps_to_halt, validation, bounded, per_fit, to_come)
        return replace(outlook, whole_epoch=whole_epoch, leaks=self._leaks())

    def _leaks(self) -> dict[str, tuple[float, float]]:
        leaks: dict[str, tuple[float, float]] = {}
        for entry in self._history.tracker.entries:
            cause, is_leak = entry.cause, entry.status is Status.CONFIRMED and entry.is_open
            if is_leak and not cause.spans_fits and cause.trend.goes_on(self._history.timeline.now):
                leap, per_step = leaks.get(cause.device, (0, 0))
                leaks[cause.device] = leap + cause.leap, per_step + cause.trend.per_step
        return leaks

    def _save_size(self) -> dict[str, int]:
        walk = self._history.timeline.latest_walk
        if self._history.config.on_limit == "warn" or walk is None:
            return {}
        return save_size(walk[1], self._fit.saving, has_stepped=Mark.START not in walk[0].at.marks)

    def _leaking(self) -> set[str]:
        entries = self._history.tracker.entries  # an ignored leak kills as surely
        return {e.cause.device for e in entries if e.status is Status.CONFIRMED and e.cause.grows}
