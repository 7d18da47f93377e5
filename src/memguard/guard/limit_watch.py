"""One fit against its limits: what to ask the model, and what a death comes down to."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from memguard.analysis.limit_risk import Outlook, Standing
from memguard.analysis.save_size import save_size
from memguard.analysis.thresholds import WARM_UP_STEPS, explains
from memguard.deaths import Death
from memguard.guard.fit import Fit
from memguard.guard.pacing.batches import Batches
from memguard.guard.state.history import History
from memguard.observations import Mark, Progress
from memguard.records import HOST, Status
from memguard.reporting.limits import cause_of_death

_LIBRARIES_SHARE = 0.1  # of a card: what the handles and workspaces of cuDNN and cuBLAS may need


class LimitWatch:
    def __init__(self, history: History, fit: Fit, training: Batches, validation: Batches) -> None:
        self._history, self._fit = history, fit
        self._training, self._validation = training, validation
        self._epochs_before = history.epochs
        history.limits.begin_fit()

    def note(self) -> None:
        steps = self._training.done + self._validation.done
        if self._history.epochs > self._epochs_before:  # in a loop with no steps, it counts as one
            steps += WARM_UP_STEPS
        self._history.limits.note(self._history.readings.latest, steps)

    def danger(self, progress: Progress) -> Standing | None:
        return self._history.limits.danger(self._outlook(progress))

    def danger_in_next_epoch(self, progress: Progress) -> Standing | None:
        self._history.limits.risk.end_epoch()
        return self._history.limits.danger(replace(self._outlook(progress), whole_epoch=True))

    def ends_this_validation(self, *, is_saved: bool) -> bool:
        """Whether the rest of the pass would not fit, with the save that is to follow it."""
        save = {} if is_saved else self._save_size()
        outlook = Outlook(self._validation.left, self._leaking(), save, saves_at_the_end=True)
        return self._history.limits.risk.danger(outlook) is not None

    @property
    def is_a_device_nearly_full(self) -> bool:
        limits = (g.limit for g in self._history.readings.latest.gauges if g.device != HOST)
        return any(limit.headroom < _LIBRARIES_SHARE * limit.total for limit in limits)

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

    def _outlook(self, progress: Progress) -> Outlook:
        left, trained, validation = progress.steps_left, self._training.done, self._validation
        if left is not None and trained:
            left = left * (trained + validation.done) // trained  # validation counts as well
        bounded, per_fit = Counter[str](), Counter[str]()
        for entry in self._history.tracker.entries:
            cause = entry.cause
            if cause.bound and cause.grows:
                bounded[cause.device] += cause.retained
            elif entry.status is Status.CONFIRMED and cause.unit == "fit":
                per_fit[cause.device] += round(cause.trend.rate)
        return Outlook(
            left,
            self._leaking(),
            self._save_size(),
            self._fit.batches_to_halt,
            validation.left_behind,
            bounded,
            per_fit,
        )

    def _save_size(self) -> dict[str, int]:
        walk = self._history.series.latest_walk
        if self._history.config.on_limit == "warn" or walk is None:
            return {}
        return save_size(walk[1], self._fit.saving, has_stepped=Mark.START not in walk[0].at.marks)

    def _leaking(self) -> set[str]:
        entries = self._history.tracker.entries  # an ignored leak kills as surely
        return {e.cause.device for e in entries if e.status is Status.CONFIRMED and e.cause.grows}
