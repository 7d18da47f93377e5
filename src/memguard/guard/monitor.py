"""One fit's events in: they move its position, and decide when the observer looks."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec

from memguard import signals
from memguard.analysis import thresholds
from memguard.deaths import card_of, death_of
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit, Halt
from memguard.guard.notifier import Notifier
from memguard.guard.observer import Observer
from memguard.guard.pacing.batches import Batches
from memguard.guard.pacing.position import Position
from memguard.guard.state.history import History
from memguard.measure.user_code import adopt
from memguard.observations import Mark
from memguard.records import Outcome, Phase
from memguard.reporting import console, text

_Arguments = ParamSpec("_Arguments")
_NEVER = sys.maxsize
_NO_MARK = Mark.NONE  # looking a member up takes as long as a call


def _event(
    handle: Callable[Concatenate[Monitor, _Arguments], None],
) -> Callable[Concatenate[Monitor, _Arguments], None]:
    """Serialise, time and contain an event. After an error here the fit goes on unwatched."""

    @wraps(handle)
    def contained(self: Monitor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        history = self.history
        self._event_began = started = history.budget.clock()
        with signals.deferred():
            with self._lock:
                if history.owner is not self._token:  # ended, failed, or a second guard took over
                    self._begin_due = self._end_due = _NEVER
                    return
                history.doze.wake()
                try:
                    handle(self, *args, **kwargs)
                except Exception as error:
                    history.faults.note("watching", error)
                    with history.faults.contain("watching"):
                        self._end(Outcome.FINISHED)
                history.budget.seconds += history.budget.clock() - started
            self._notifier.speak()

    return contained


class Monitor:
    """Hooks are not always paired, so every event copes with those that went missing before it.

    During a doze, a public method only counts. That touches nothing of the program's, and so does
    without the protection of ``_event``, which would be most of its cost.
    """

    def __init__(self, history: History, fit: Fit) -> None:
        self.history = history
        self.position = position = Position(fit)
        self._fit = fit
        self._lock = threading.RLock()  # Keras may end a batch on another thread
        self._notifier = Notifier(history, fit)
        self._observer = Observer(history, fit, position, self._notifier)
        self._looks: list[int] = []  # the training batches before which to observe
        self._wants_end_of_pass = self._is_watching = self._is_warm = False
        self._begin_due = self._end_due = _NEVER  # for any earlier batch, a hook is one comparison
        self._event_began = 0.0
        # Of two guards in one fit, the later does the work.
        if history.owner is None or history.series.has_begun:
            history.series.count("fit")
        self._token = history.owner = object()
        history.outcome, history.readings.phase = Outcome.RUNNING, Phase.BETWEEN_FITS
        history.doze.begin_fit()
        history.tell_probes(lambda probe: probe.end_batch())
        adopt(type(fit.subject().model))

    @property
    def halt(self) -> Halt | None:
        return self._notifier.halt

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def steps(self) -> int:
        return self.position.training.done

    @property
    def fit(self) -> Fit:
        return self._fit

    @property
    def faults(self) -> Faults:
        return self.history.faults

    @property
    def log_folder(self) -> Path | None:
        return self.history.run_log.folder

    @property
    def read_at(self) -> float:
        """When the counters were last read."""
        return self.history.readings.latest.time

    @property
    def headroom(self) -> float:
        """What was left below the tightest limit when the counters were last read."""
        return self.history.readings.latest.headroom

    def metrics(self) -> dict[str, float]:
        return self.history.metrics()

    def remark(self, words: str) -> None:
        self.history.remark(words)

    def doubt(self, words: str) -> None:
        """Something went unwatched, so the run gets no all-clear."""
        self.history.doubt(words)

    def note_resumed(self) -> None:
        """This process has taken up a run that was restarted."""
        self.history.resumed_at = time.time()

    @property
    def wants_a_look_in_training(self) -> bool:
        """Whether a saved state dict is about, which only a training step can show to be stale."""
        walk = self._wants_end_of_pass and self.history.series.latest_walk
        return bool(walk and walk[1].state_dicts)

    def must_cut_validation(self, *, is_saved: bool) -> bool:
        """Whether a run that is out of room would not live to the end of this pass."""
        is_out_of_room = self.halt is not None and self.halt.save
        return is_out_of_room and self._observer.limit.ends_this_validation(is_saved=is_saved)

    def resume_at(self, index: int) -> None:
        """The fit's first batch is not the epoch's first."""
        self.position.training.skip(index)

    def begin_batch(self, index: int, batch: object = None) -> None:
        batches = self.position.batches
        batches.index, batches.is_running = index, True
        if index >= self._begin_due:
            self._attend_to_batch(batch)

    def end_batch(self, index: int, phase: Phase) -> None:
        if index >= self._end_due:
            self._finish_batch(index, phase)

    def between_batches(self, done: int, phase: Phase) -> None:
        """For a loop that only says when a batch is over, and not whether another follows."""
        self.end_batch(done - 1, phase)
        batches = self.position.batches
        batches.index, batches.is_running = done, False
        if done >= self._begin_due and done != batches.length:
            self._attend_to_batch(None)

    def begin_epoch(self, epoch: int, batches: int | None = None, *, endless: bool = False) -> None:
        history, position = self.history, self.position
        if history.owner is not self._token or not history.doze.outlasts_the_epoch(count=True):
            self._begin_epoch(epoch, batches, endless)
            return
        # Written out, since each call adds a thirtieth of a percent to an epoch of 10 ms.
        training, readings = position.training, history.readings
        training.repeat(readings.latest, batches)
        history.series.count("epoch")
        history.epochs += 1
        position.epoch, position.batches, position.ended = epoch, training, _NO_MARK
        readings.phase, readings.is_of_one_phase = training.phase, False
        self._begin_due, self._end_due = training.due, _NEVER

    def retract_epoch(self) -> None:
        """The one that has just begun will not be run."""
        self.position.in_epoch = False

    def begin_validation(self, batches: int | None = None) -> None:
        if self._is_dozing and self.history.series.validations >= thresholds.OPENING:
            self._begin_pass(self.position.validation, batches, endless=False)
            self._doze_into(Phase.VALIDATION)
        else:
            self._begin_validation(batches)

    def end_validation(self) -> None:
        if self._is_dozing:
            self.position.validation.end_pass()
            self._count_validation()
            self._doze_into(Phase.EPOCH_END)
        else:
            self._end_validation()

    def enter(self, phase: Phase) -> None:
        """For a phase with no batches, or for training after one."""
        if phase is Phase.CHECKPOINT:
            self.position.ended |= Mark.SAVE
        if self._is_dozing:
            self._doze_into(phase)
        elif phase is not self.history.readings.phase:
            self._enter_phase(phase)

    @_event
    def look_in_training(self) -> None:
        """For a loop that marks neither its steps nor the end of its training."""
        self._observe_end_of_pass()

    def look_ahead(self) -> None:
        """As an epoch ends: ask for a halt now, if the next one would not end."""
        if not self.history.doze.outlasts_the_epoch():
            self._look_ahead()

    @_event
    def end_fit(self, outcome: Outcome = Outcome.FINISHED) -> None:
        if self.position.in_epoch:
            self._close_epoch(Phase.BETWEEN_FITS, Mark.FIT)
        else:
            self._enter(Phase.BETWEEN_FITS, thorough=True)
            self._observer.observe(Mark.FIT)
        self._end(outcome)
        self._notifier.close()

    @_event
    def leave(self, *, quietly: bool = False) -> None:
        """End a fit that is found to be over, too late for a last look at what it held."""
        self.history.epochs += self.position.in_epoch
        self._end(Outcome.FINISHED)
        if not quietly:
            self._notifier.close()

    @_event
    def fail(self, error: BaseException) -> None:
        death = death_of(error)
        if not (cause := death and self._observer.observe_death(death, card_of(error))):
            self._end(Outcome.FAILED)
            return
        self._end(Outcome.OUT_OF_MEMORY)
        console.say(text.format_out_of_memory(self.history.summary(), cause))

    @_event
    def _begin_epoch(self, epoch: int, batches: int | None, endless: bool) -> None:
        history, position = self.history, self.position
        if position.in_epoch:
            self._close_epoch(Phase.TRAIN)
            self._observer.check_limit()
        else:
            self._enter(Phase.TRAIN, thorough=True)
        position.epoch, position.in_epoch = epoch, True
        self._begin_pass(position.training, batches, endless)
        self._observe_start(position.training)
        self._wants_end_of_pass = self._observer.policy.wants_end_of_pass(history.series.now.epoch)
        self._plan(anew=True)
        if self._try_to_doze():
            history.doze.rest_after(history.budget.clock() - self._event_began)
            position.training.rest(history.readings.latest.headroom)
            position.validation.keep_within(history.readings.latest.headroom)
            self._plan()

    @_event
    def _begin_validation(self, batches: int | None) -> None:
        self._enter(Phase.VALIDATION, thorough=not self._fit.training)
        if Mark.VALIDATION in self.position.ended:  # no training batch has come between the two
            self._observer.observe()
        self._begin_pass(self.position.validation, batches, endless=False)
        self._observe_start(self.position.validation)
        self._plan()

    @_event
    def _end_validation(self) -> None:
        validation = self.position.validation
        self._end_pass(validation)
        self._enter(Phase.EPOCH_END)
        validation.note_kept(self.history.readings.latest)
        self._count_validation()
        if self._fit.training:
            self._observer.check_limit()

    @_event
    def _enter_phase(self, phase: Phase) -> None:
        self._enter(phase)

    @_event
    def _look_ahead(self) -> None:
        if not self.history.readings.is_of_one_phase:
            self.history.readings.take()
        self._observer.check_limit(for_next_epoch=True)

    def _attend_to_batch(self, batch: object) -> None:
        batches, history = self.position.batches, self.history
        may_wait = self._is_dozing and self._is_warm and batches.is_due_only_in_case
        if may_wait and batches.index >= batches.due and history.doze.outlasts_a_stride():
            batches.note_glimpse(history.readings.latest)
        if self._is_dozing and batches.index < batches.due:
            self._doze_into(batches.phase)
        else:
            self._look_at_batch(batch)

    @_event
    def _look_at_batch(self, batch: object) -> None:
        batches, history = self.position.batches, self.history
        self._stop_watching()
        is_resumed = history.readings.phase is not batches.phase
        is_look = self.position.is_training and batches.index >= min(self._looks, default=_NEVER)
        is_read = is_resumed or is_look or batches.index >= batches.due
        if is_resumed:
            self._enter(batches.phase, thorough=True)
        elif is_read:
            history.readings.take(thorough=is_look, insist=is_look)
        if is_read:
            self._observe_batch(batch)
        for probe in history.probes:
            first = probe.first_batch(batches, self._fit)
            if first is not None and first <= batches.index:
                self._is_watching = True
                with history.faults.contain(probe.part):
                    probe.begin_batch(batches, batch, self._fit)
        self._plan(anew=is_look or is_resumed)
        if is_read and self._try_to_doze():
            self._plan()

    def _observe_batch(self, batch: object) -> None:
        history, position = self.history, self.position
        batches, marks = position.batches, Mark.NONE
        reading_cost = history.budget.clock() - self._event_began
        if batches is position.main and batches.done and not self._is_warm:
            self._is_warm, marks = True, Mark.WARM
        if position.is_training and batches.index >= self._last_look:
            self._wants_end_of_pass, marks = False, marks | Mark.PASS
        self._observer.observe(marks, batch)
        self._observer.check_limit()
        rest = history.budget.time_to_earn(reading_cost, thresholds.READING_SHARE)
        rise = history.rules.rise_per_reading
        batches.pace(history.readings.latest, history.clues.transients, rest, rise)
        if any(e.rounds and e.rounds[-1].unfinished for e in history.entries):
            batches.due = batches.index + 1

    @_event
    def _finish_batch(self, index: int, phase: Phase) -> None:
        batches = self.position.batches
        if phase is not self.history.readings.phase or index < batches.index:
            return  # reported late, by Keras' thread pool
        self._stop_watching()
        if self.position.is_training and index + 1 == batches.length:
            self._enter(Phase.EPOCH_END)
        else:
            self._plan()

    @property
    def _is_dozing(self) -> bool:
        return self.history.doze.is_on and self.history.owner is self._token

    def _try_to_doze(self) -> bool:
        history = self.history
        is_awaited = self._wants_end_of_pass or self._looks or self._is_watching or self.halt
        if self._fit.training and not is_awaited and history.is_idle:
            history.doze.begin_if_calm(history.readings.latest.headroom)
        return history.doze.is_on

    def _doze_into(self, phase: Phase) -> None:
        self.history.readings.skip_to(phase)
        if phase is Phase.TRAIN:  # a reading from here on is no level at a boundary
            self.position.ended = Mark.NONE
        batches = self.position.batches
        self._begin_due, self._end_due = batches.due if phase is batches.phase else 0, _NEVER

    @property
    def _last_look(self) -> int:
        """The batch before which the pass's end is observed, if that is wanted and known."""
        length, hook = self.position.training.length or 0, self._fit.batches_per_hook
        return length - hook if self._wants_end_of_pass and length > hook else _NEVER

    def _plan(self, *, anew: bool = False) -> None:
        batches, is_training = self.position.batches, self.position.is_training
        if self._is_dozing:
            self._begin_due, self._end_due = batches.due, _NEVER
            return
        if anew and is_training:
            looks = (*self._observer.policy.looks(self.history.series.now.epoch), self._last_look)
            self._looks = [look for look in looks if batches.index < look < _NEVER]
        wanted = (probe.first_batch(batches, self._fit) for probe in self.history.probes)
        dues = [batches.due, *(first for first in wanted if first is not None)]
        self._begin_due = 0 if self._is_watching else min(dues + self._looks * is_training)
        last = batches.length - 1 if is_training and batches.length else _NEVER
        self._end_due = 0 if self._is_watching else last

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._is_watching = False
            self.history.tell_probes(lambda probe: probe.end_batch())

    def _enter(self, phase: Phase, *, thorough: bool = False) -> None:
        self._stop_watching()
        self._begin_due, self._end_due = 0, _NEVER  # if training resumes, its next batch says so
        is_leaving_training = self.history.readings.phase is Phase.TRAIN is not phase
        # With no batch hooks, or no known length, this is the only chance.
        if is_leaving_training and self._last_look == _NEVER:
            self._observe_end_of_pass()
        self._observer.change_phase(phase, thorough=thorough)

    def _begin_pass(self, batches: Batches, length: int | None, endless: bool) -> None:
        self.position.batches = batches
        batches.begin_pass(self.history.readings.latest, length, endless=endless)
        if batches is self.position.main:
            self.history.series.count("epoch")

    def _observe_start(self, batches: Batches) -> None:
        if batches is self.position.main and batches.passes == 1:
            self._observer.observe(Mark.START)
            if self.history.doze.is_calm:
                batches.start_calmly()

    def _end_pass(self, batches: Batches) -> None:
        self._stop_watching()
        batches.end_pass()
        self.position.batches = self.position.main
        self.history.tell_probes(lambda probe: probe.end_pass(batches))

    def _count_validation(self) -> None:
        self.position.batches = self.position.main
        self.position.ended |= Mark.VALIDATION
        self.history.series.count("validations")

    def _close_epoch(self, then: Phase, also: Mark = Mark.NONE) -> None:
        history, position = self.history, self.position
        self._end_pass(position.training)
        if self._wants_end_of_pass and history.readings.phase is Phase.TRAIN:
            also |= Mark.PASS
        self._wants_end_of_pass = False
        self._enter(then, thorough=True)
        history.epochs += 1
        position.in_epoch, position.epoch = False, position.epoch + 1
        self._observer.observe(Mark.EPOCH | also)
        history.doze.note_epoch(history.series.observations, history.tracker)

    def _observe_end_of_pass(self) -> None:
        if self._wants_end_of_pass:
            self._wants_end_of_pass = False
            self.history.readings.take(thorough=True)
            self._observer.observe(Mark.PASS)

    def _end(self, outcome: Outcome) -> None:
        history = self.history
        history.outcome, history.owner = outcome, None
        self._stop_watching()
        history.tell_probes(lambda probe: probe.end_fit())
        history.flush()
        with history.faults.contain("writing the log"):
            history.run_log.close(history.summary)
