"""Which batches need attention. For all the others, a batch hook is one comparison."""

from __future__ import annotations

import sys

from memguard.guard.diagnoser import Diagnoser
from memguard.guard.fit import Fit
from memguard.guard.pacing.batches import Lane
from memguard.guard.state.history import History
from memguard.records import Phase

NEVER = sys.maxsize
_WHEN_TRAINING_ENDS = NEVER - 1


class Agenda:
    """The walks inside an epoch, and the batches that are watched while they run."""

    def __init__(self, history: History, fit: Fit, diagnoser: Diagnoser) -> None:
        self.begin_due = self.end_due = NEVER  # batch indices
        self._history = history
        self._fit = fit
        self._diagnoser = diagnoser
        self._early_look = self._late_look = NEVER
        self._watching = False

    def begin_epoch(self, lane: Lane) -> None:
        self._early_look = 1 if self._diagnoser.wants_early_look() else NEVER
        if not self._diagnoser.wants_late_look():
            self._late_look = NEVER
        elif lane.length and lane.length > self._fit.batches_per_hook:
            self._late_look = lane.length - self._fit.batches_per_hook
        else:
            self._late_look = _WHEN_TRAINING_ENDS

    def look(self, index: int) -> bool:
        """Make the walks that are due before this training batch. Returns whether one was."""
        early, late = index >= self._early_look, index >= self._late_look
        if early or late:
            self._history.take_reading(Phase.TRAIN)
        if late:
            self._early_look = self._late_look = NEVER
            self._diagnoser.look_late()
        elif early:
            self._early_look = NEVER
            self._diagnoser.look_early()
        return late

    @property
    def awaits_end_of_training(self) -> bool:
        return self._late_look == _WHEN_TRAINING_ENDS

    def leave_training(self) -> bool:
        """With no batch hooks, or no known length, this is the late look's only chance."""
        self._early_look = NEVER
        return self.awaits_end_of_training and self.look(_WHEN_TRAINING_ENDS)

    def watch_batch(self, lane: Lane, batch: object) -> None:
        history = self._history
        if lane.length and self._first_surveyed(lane) <= lane.index < lane.length:
            self._watching = True
            with history.faults.contain("the batch survey"):
                is_last = lane.index + self._fit.batches_per_hook >= lane.length
                heap = history.counters.is_heap_quick
                history.surveys[lane.phase].start(batch, last=is_last, heap=heap)
        if history.inspection.wants_inputs:
            self._watching = True
            with history.faults.contain("layer inspection"):
                history.inspection.record_batch(self._fit.subject().model)

    def stop_watching(self) -> None:
        if self._watching:
            self._watching = False
            self._history.stop_watching_batches()

    def plan(self, lane: Lane) -> None:
        dues = [lane.due]
        if lane.index < (lane.length or 0):
            dues.append(self._first_surveyed(lane))
        last = NEVER
        if lane.phase is Phase.TRAIN:
            dues += [self._early_look, self._late_look]
            last = lane.length - 1 if lane.length else NEVER
        is_eager = self._watching or self._history.inspection.wants_inputs
        self.begin_due = 0 if is_eager else min(dues)
        self.end_due = 0 if self._watching else last

    def await_next_batch(self) -> None:
        """A phase with no batches has begun. If training resumes, its next batch says so."""
        self.begin_due, self.end_due = 0, NEVER

    def clear(self) -> None:
        self.begin_due = self.end_due = NEVER

    def _first_surveyed(self, lane: Lane) -> int:
        survey = self._history.surveys[lane.phase]
        first = survey.first_batch(lane.length, self._fit.batches_per_hook)
        return NEVER if first is None else first
