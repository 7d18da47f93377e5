"""One fit against its limits: what to ask the model, and what a death comes down to."""

from __future__ import annotations

from collections import Counter, defaultdict, deque

from memguard.analysis.evidence import Row
from memguard.analysis.limit_risk import Outlook
from memguard.analysis.save_size import save_size
from memguard.analysis.thresholds import LEEWAY, SUSPICION, explains
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.notifier import Notifier
from memguard.guard.position import Position
from memguard.interpreter.deaths import Death
from memguard.records import HOST, Status
from memguard.records.observations import Mark, Reading
from memguard.reporting.limits import cause_of_death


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

    def ends_this_validation(self, *, is_saved: bool) -> bool:
        """Whether the rest of the pass would not fit, with the save that is to follow it."""
        save = {} if is_saved else self._save_size()
        outlook = Outlook(self._validation.left, self._leaking(), save, saves_at_the_end=True)
        return self._history.limits.risk.danger(outlook) is not None

    @property
    def is_a_device_nearly_full(self) -> bool:
        """Too full for the handles and workspaces that cuDNN and cuBLAS may need."""
        limits = (g.limit for g in self._history.readings.latest.gauges if g.device != HOST)
        return any(limit.headroom < LEEWAY * limit.total for limit in limits)

    def explain(self, death: Death, card: int | None) -> str:
        """From the readings between steps: a failed one's memory lives on in its traceback."""
        standings = list(self._history.limits.risk.standings())
        on_host = [s for s in standings if s.gauge.device == HOST]
        concerned = [s for s in on_host if s.gauge.is_general != (death is Death.SHARED)]
        if death in (Death.DEVICE, Death.AMBIGUOUS):
            on_devices = [s for s in standings if s not in on_host]
            named = [s for s in on_devices if s.gauge.device.endswith(f":{card}")]
            if on_devices or card is not None or death is Death.AMBIGUOUS:
                concerned = named or on_devices
            else:  # XLA words a failure on the CPU as it does on a card
                death = Death.HOST
        last = min(concerned, key=lambda standing: standing.room, default=None)
        is_kept = last and last.gained > 0 and explains(last.gained, last.gained + last.room)
        if last is None or (death is Death.WORKER and not is_kept):
            return cause_of_death(death, None, None)  # anyone may have killed it
        return cause_of_death(death, last.gauge, last.gained if is_kept else None)

    def _outlook(self, whole_epoch: bool) -> Outlook:
        left, trained = self._position.progress().steps_left, self._position.training.done
        if left is not None and trained:
            left = left * self._position.steps // trained  # validation counts as well
        bounded, per_fit, to_come = Counter[str](), Counter[str](), defaultdict[str, float](float)
        for entry in self._history.tracker.entries:
            cause = entry.cause
            if cause.bound and cause.row is not Row.GARBAGE:
                bounded[cause.device] += cause.retained
            elif entry.status is Status.CONFIRMED and cause.trend.is_between_fits:
                per_fit[cause.device] += round(cause.trend.rate)
            if entry.is_open:
                to_come[cause.device] += cause.to_come
        # One pass may have filled a list that the next empties first.
        validation = {
            device: min(kept.get(device, size) for kept in self._kept) - bounded[device]
            for device, size in (self._kept[-1] if self._kept else {}).items()
        }
        leaking, save, steps_to_halt = self._leaking(), self._save_size(), self._fit.batches_to_halt
        return Outlook(
            left, leaking, save, steps_to_halt, validation, bounded, per_fit, to_come, whole_epoch
        )

    def _save_size(self) -> dict[str, int]:
        walk = self._history.timeline.latest_walk
        if self._history.config.on_limit == "warn" or walk is None:
            return {}
        return save_size(walk[1], self._fit.saving, has_stepped=Mark.START not in walk[0].at.marks)

    def _leaking(self) -> set[str]:
        entries = self._history.tracker.entries  # an ignored leak kills as surely
        return {e.cause.device for e in entries if e.status is Status.CONFIRMED and e.cause.grows}
