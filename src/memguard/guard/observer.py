"""From a reading of the counters to all that follows: the series, verdicts, the limit, the log."""

from __future__ import annotations

from memguard.analysis.requests import WalkOwners
from memguard.deaths import Death
from memguard.guard.diagnoser import Diagnoser
from memguard.guard.fit import Fit
from memguard.guard.limit_watch import LimitWatch
from memguard.guard.notifier import Notifier
from memguard.guard.pacing.position import Position
from memguard.guard.pacing.walk_policy import WalkPolicy
from memguard.guard.state.cleanups import Cleanups
from memguard.guard.state.history import History
from memguard.observations import Mark
from memguard.records import Phase


class Observer:
    def __init__(self, history: History, fit: Fit, position: Position, notifier: Notifier) -> None:
        self.limit = LimitWatch(history, fit, position.training, position.validation)
        self._history, self._fit, self._position, self._notifier = history, fit, position, notifier
        self._diagnoser = Diagnoser(history, fit)
        self._cleanups = Cleanups(history.rules.substantial)

    @property
    def policy(self) -> WalkPolicy:
        return self._diagnoser.policy(self._position.progress())

    def change_phase(self, phase: Phase, *, thorough: bool) -> None:
        """Read the counters and look at the suspects as one phase gives way to the next."""
        history, readings = self._history, self._history.readings
        ended = readings.phase if readings.is_of_one_phase else None
        readings.take(thorough=thorough, insist=thorough and self._needs_exact_readings)
        self._record()
        readings.phase = phase
        history.tell_probes(lambda probe: probe.end_phase(ended, self._fit))
        history.tell_probes(lambda probe: probe.begin_phase(phase, self._fit))
        if not thorough:
            history.flush()

    def observe(self, marks: Mark = Mark.NONE, batch: object = None) -> None:
        """Enter the latest reading in the series, and judge it."""
        history = self._history
        self._add_observation(marks)
        self.limit.note()
        news = self._diagnoser.examine(self._position.progress(), batch)
        with history.faults.contain("reporting"):
            self._notifier.tell(news)
        last = history.series.observations[-1]
        is_news = bool(last.at.marks or last.census)
        if history.run_log.amend(last.reading, is_news=is_news):
            self._record()
            is_news = True
        if is_news or news or not history.run_log.written:
            history.flush()

    def observe_death(self, death: Death, card: int | None) -> str | None:
        """Returns its cause, or None if an ambiguous error came with room to spare."""
        self._history.readings.take()
        if death is Death.AMBIGUOUS and not self.limit.is_a_device_nearly_full:
            return None
        self._history.remark(cause := self.limit.explain(death, card))
        self._add_observation(Mark.NONE)
        self._diagnoser.grant([WalkOwners(garbage=False)])
        return cause

    def check_limit(self, *, for_next_epoch: bool = False) -> None:
        self.limit.note()
        ask = self.limit.danger_in_next_epoch if for_next_epoch else self.limit.danger
        if danger := ask(self._position.progress()):
            self._notifier.tell_of_limit(danger)

    @property
    def _needs_exact_readings(self) -> bool:
        history = self._history
        is_early = history.series.now.boundaries <= 2 * history.rules.patience
        return is_early or bool(history.tracker.leads)

    def _add_observation(self, marks: Mark) -> None:
        series, readings, position = self._history.series, self._history.readings, self._position
        marks, position.ended = marks | position.ended, Mark.NONE
        main = position.main
        is_apart = position.batches is not main
        at = series.moment(marks, main.done, position.validated, main.index, validating=is_apart)
        if self._cleanups.note(readings.latest.in_use, (at.is_boundary, at.validating)):
            at = series.mark_cleanup()
        series.add(at, readings.latest, readings.by_phase)

    def _record(self) -> None:
        history, position = self._history, self._position
        fit, phase = history.series.now.fit - 1, history.readings.phase
        history.run_log.add(
            history.readings.latest, phase, fit, position.epoch, position.training.done
        )
