"""One fit's events in; steps and marks into the series, and from there verdicts and fixes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate, ParamSpec

from memguard import signals
from memguard.analysis.requests import WalkOwners
from memguard.deaths import death_of
from memguard.guard.diagnoser import Diagnoser
from memguard.guard.fit import Fit, Halt
from memguard.guard.limit_watch import LimitWatch
from memguard.guard.notifier import Notifier
from memguard.guard.pacing.batches import Batches
from memguard.guard.pacing.dozing import Doze
from memguard.guard.state.history import History
from memguard.measure.user_code import adopt
from memguard.observations import Mark, Progress
from memguard.records import Outcome, Phase
from memguard.reporting import console, text

_Arguments = ParamSpec("_Arguments")
_NEVER = sys.maxsize


def _event(
    handle: Callable[Concatenate[Monitor, _Arguments], None],
) -> Callable[Concatenate[Monitor, _Arguments], None]:
    """Serialise, time and contain an event. After an error here the fit goes on unwatched."""

    @wraps(handle)
    def contained(self: Monitor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        history = self.history
        started = history.budget.clock()
        with signals.deferred():
            with self._lock:
                if history.owner is not self._token:  # ended, failed, or a second guard took over
                    self._begin_due = self._end_due = _NEVER
                    return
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
    """Hooks are not always paired, so every event copes with those that went missing before it."""

    def __init__(self, history: History, fit: Fit) -> None:
        self.history = history
        self.epoch = 0
        self.planned_epochs = fit.epochs
        self._fit = fit
        self._lock = threading.RLock()  # Keras may end a batch on another thread
        self._diagnoser = Diagnoser(history, fit)
        self._notifier = Notifier(history, fit)
        self._training = self._batches = Batches(Phase.TRAIN, fit)
        self._validation = Batches(Phase.VALIDATION, fit)
        self._main = self._training if fit.training else self._validation
        self._limit = LimitWatch(history, fit, self._training, self._validation)
        self._doze = Doze(history.budget, history.rules)
        self._ended = Mark.NONE  # since the last observation
        self._looks: list[int] = []  # the training batches before which to observe
        self._wants_end_of_pass = self._in_epoch = self._is_watching = False
        self._begin_due = self._end_due = _NEVER  # for any earlier batch, a hook is one comparison
        # Of two guards in one fit, the later does the work.
        if history.owner is None or history.series.has_begun:
            history.series.count("fit")
        self._token = history.owner = object()
        history.outcome, history.readings.phase = Outcome.RUNNING, Phase.BETWEEN_FITS
        self._diagnoser.tell_probes(lambda probe: probe.end_batch())
        adopt(type(fit.subject().model))

    @property
    def halt(self) -> Halt | None:
        return self._notifier.halt

    @property
    def steps(self) -> int:
        return self._training.done

    @property
    def wants_a_look_in_training(self) -> bool:
        """Whether a saved state dict is about, which only a training step can show to be stale."""
        walk = self.history.series.latest_walk
        return bool(walk and walk[1].state_dicts) and self._wants_end_of_pass

    def must_cut_validation(self, *, is_saved: bool) -> bool:
        """Whether a run that is out of room would not live to the end of this pass."""
        is_out_of_room = self.halt is not None and self.halt.save
        return is_out_of_room and self._limit.ends_this_validation(is_saved=is_saved)

    def resume_at(self, index: int) -> None:
        """The fit's first batch is not the epoch's first."""
        self._training.skip(index)

    def begin_batch(self, index: int, batch: object = None) -> None:
        batches = self._batches
        batches.index, batches.is_running = index, True
        if index >= self._begin_due:
            self._attend_to_batch(batch)

    def end_batch(self, index: int, phase: Phase) -> None:
        if index >= self._end_due:
            self._finish_batch(index, phase)

    def between_batches(self, done: int, phase: Phase) -> None:
        """For a loop that only says when a batch is over, and not whether another follows."""
        self.end_batch(done - 1, phase)
        batches = self._batches
        batches.index, batches.is_running = done, False
        if done >= self._begin_due and done != batches.length:
            self._attend_to_batch(None)

    @_event
    def begin_epoch(self, epoch: int, batches: int | None = None, *, endless: bool = False) -> None:
        history = self.history
        self._doze.begin_epoch(history.series.now.epoch)
        if self._in_epoch:
            self._close_epoch(Phase.TRAIN)
            self._check_limit()
            if not self._doze.is_on:
                has_leads = bool(history.tracker.leads or history.tracker.entries)
                self._doze.note_epoch(history.readings.latest, has_leads=has_leads)
        else:
            self._enter(Phase.TRAIN, thorough=True)
        self.epoch, self._in_epoch = epoch, True
        self._begin_pass(self._training, batches, endless)
        if not self._doze.is_on:
            policy = self._diagnoser.policy(self._progress())
            self._wants_end_of_pass = policy.wants_end_of_pass(history.series.now.epoch)
        self._plan(anew=not self._doze.is_on)

    @_event
    def begin_validation(self, batches: int | None = None) -> None:
        self._enter(Phase.VALIDATION, thorough=not self._fit.training)
        if Mark.VALIDATION in self._ended:  # no training batch has come between the two
            self._observe()
        self._begin_pass(self._validation, batches, endless=False)
        self._plan()

    @_event
    def end_validation(self) -> None:
        self._end_pass(self._validation)
        self._batches = self._main
        self._enter(Phase.EPOCH_END)
        self._validation.note_kept(self.history.readings.latest)
        self.history.series.count("validations")
        self._ended |= Mark.VALIDATION
        if self._fit.training:
            self._check_limit()

    @_event
    def enter(self, phase: Phase) -> None:
        """For a phase with no batches, or for training after one."""
        self._ended |= Mark.SAVE if phase is Phase.CHECKPOINT else Mark.NONE
        if phase is not self.history.readings.phase:
            self._enter(phase)

    @_event
    def look_in_training(self) -> None:
        """For a loop that marks neither its steps nor the end of its training."""
        self._observe_end_of_pass()

    @_event
    def look_ahead(self) -> None:
        """As an epoch ends: ask for a halt now, if the next one would not end."""
        self._limit.note()
        if danger := self._limit.danger_in_next_epoch(self._progress()):
            self._notifier.tell_of_limit(danger)

    @_event
    def end_fit(self, outcome: Outcome = Outcome.FINISHED) -> None:
        self._doze.is_on = False
        if self._in_epoch:
            self._close_epoch(Phase.BETWEEN_FITS, Mark.FIT)
        else:
            self._enter(Phase.BETWEEN_FITS, thorough=True)
            self._observe(Mark.FIT)
        self._end(outcome)
        self._notifier.close()

    @_event
    def leave(self, *, quietly: bool = False) -> None:
        """End a fit that is found to be over, too late for a last look at what it held."""
        self.history.epochs += self._in_epoch
        self._end(Outcome.FINISHED)
        if not quietly:
            self._notifier.close()

    @_event
    def fail(self, error: BaseException) -> None:
        if not (death := death_of(error)):
            self._end(Outcome.FAILED)
            return
        self.history.remark(cause := self._limit.explain(death))
        self.history.readings.take()
        self._add_observation(Mark.NONE)
        self._diagnoser.grant([WalkOwners(garbage=False)])
        self._end(Outcome.OUT_OF_MEMORY)
        console.say(text.format_out_of_memory(self.history.summary(), cause))

    @_event
    def _attend_to_batch(self, batch: object) -> None:
        batches, history = self._batches, self.history
        self._stop_watching()
        is_resumed = history.readings.phase is not batches.phase
        is_look = batches is self._training and batches.index >= min(self._looks, default=_NEVER)
        self._doze.is_on &= not is_look and batches.index < batches.due
        if self._doze.is_on:
            history.readings.phase = batches.phase
        elif is_resumed or is_look or batches.index >= batches.due:
            started = history.budget.clock()
            if is_resumed:
                self._enter(batches.phase, thorough=True)
            else:
                history.readings.take(thorough=is_look, insist=is_look)
            cost = history.budget.clock() - started
            is_last = batches is self._training and batches.index >= self._last_look
            self._wants_end_of_pass &= not is_last
            self._observe(Mark.PASS if is_last else Mark.NONE, batch)
            self._check_limit()
            transients, rise = history.clues.transients, history.rules.substantial // 2
            batches.pace(history.readings.latest, transients, cost, rise)
            if any(e.rounds and e.rounds[-1].unfinished for e in history.entries):
                batches.due = batches.index + 1
        for probe in history.probes:
            first = probe.first_batch(batches, self._fit)
            if first is not None and first <= batches.index:
                self._is_watching = True
                with history.faults.contain(probe.part):
                    probe.begin_batch(batches, batch, self._fit)
        self._plan(anew=is_look or is_resumed)

    @_event
    def _finish_batch(self, index: int, phase: Phase) -> None:
        batches = self._batches
        if phase is not self.history.readings.phase or index < batches.index:
            return  # reported late, by Keras' thread pool
        self._stop_watching()
        if batches is self._training and index + 1 == batches.length:
            self._enter(Phase.EPOCH_END)
        else:
            self._plan()

    @property
    def _last_look(self) -> int:
        """The batch before which the pass's end is observed, if that is wanted and known."""
        length, hook = self._training.length or 0, self._fit.batches_per_hook
        return length - hook if self._wants_end_of_pass and length > hook else _NEVER

    def _plan(self, *, anew: bool = False) -> None:
        batches = self._batches
        is_training = batches is self._training
        if anew and is_training:
            looks = self._diagnoser.policy(self._progress()).looks(self.history.series.now.epoch)
            self._looks = [look for look in (*looks, self._last_look) if look > batches.index]
        wanted = (probe.first_batch(batches, self._fit) for probe in self.history.probes)
        dues = [batches.due, *(first for first in wanted if first is not None)]
        self._begin_due = 0 if self._is_watching else min(dues + self._looks * is_training)
        last = batches.length - 1 if is_training and batches.length else _NEVER
        self._end_due = 0 if self._is_watching else last

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._is_watching = False
            self._diagnoser.tell_probes(lambda probe: probe.end_batch())

    def _enter(self, phase: Phase, *, thorough: bool = False) -> None:
        """Read the counters and look at the suspects as one phase gives way to the next."""
        history = self.history
        ended = history.readings.phase
        self._stop_watching()
        self._begin_due, self._end_due = 0, _NEVER  # if training resumes, its next batch says so
        if self._doze.is_on:
            history.readings.phase = phase
            return
        # With no batch hooks, or no known length, this is the only chance.
        if ended is Phase.TRAIN and phase is not ended and self._last_look == _NEVER:
            self._observe_end_of_pass()
        is_early = history.series.now.boundaries <= 2 * history.rules.patience
        insist = thorough and (is_early or bool(history.tracker.leads))
        history.readings.take(thorough=thorough, insist=insist)
        self._record()
        history.readings.phase = phase
        self._diagnoser.tell_probes(lambda probe: probe.end_phase(ended, self._fit))
        self._diagnoser.tell_probes(lambda probe: probe.begin_phase(phase, self._fit))
        if not thorough:
            history.flush()

    def _begin_pass(self, batches: Batches, length: int | None, endless: bool) -> None:
        self._batches = batches
        batches.begin_pass(self.history.readings.latest, length, endless=endless)
        if batches is self._main:
            self.history.series.count("epoch")
            if batches.passes == 1:
                self._observe(Mark.START)

    def _end_pass(self, batches: Batches) -> None:
        self._stop_watching()
        batches.end_pass()
        self._diagnoser.tell_probes(lambda probe: probe.end_pass(batches))

    def _close_epoch(self, then: Phase, also: Mark = Mark.NONE) -> None:
        self._end_pass(self._training)
        if self._wants_end_of_pass and self.history.readings.phase is Phase.TRAIN:
            also |= Mark.PASS
        self._wants_end_of_pass, self._batches = False, self._training
        self._enter(then, thorough=True)
        self.history.epochs += 1
        self._in_epoch, self.epoch = False, self.epoch + 1
        self._observe(Mark.EPOCH | also)

    def _observe_end_of_pass(self) -> None:
        if self._wants_end_of_pass:
            self._wants_end_of_pass = False
            self.history.readings.take(thorough=True)
            self._observe(Mark.PASS)

    def _observe(self, marks: Mark = Mark.NONE, batch: object = None) -> None:
        """Enter the latest reading in the series, and do all that follows from it."""
        if self._doze.is_on:
            return
        history = self.history
        self._add_observation(marks)
        self._limit.note()
        news = self._diagnoser.examine(self._progress(), batch)
        with history.faults.contain("reporting"):
            self._notifier.tell(news)
        last = history.series.observations[-1]
        is_news = bool(last.at.marks or last.census)
        if history.run_log.amend(last.reading, is_news=is_news):
            self._record()
            is_news = True
        if is_news or news or not history.run_log.written:
            history.flush()

    def _add_observation(self, marks: Mark) -> None:
        series, readings, main = self.history.series, self.history.readings, self._main
        marks, self._ended = marks | self._ended, Mark.NONE
        validated = self._validation.done if self._fit.training else 0
        is_apart = self._batches is not main
        at = series.moment(marks, main.done, validated, main.index, validating=is_apart)
        series.add(at, readings.latest, readings.by_phase)

    def _record(self) -> None:
        history = self.history
        fit, phase = history.series.now.fit - 1, history.readings.phase
        history.run_log.add(history.readings.latest, phase, fit, self.epoch, self.steps)

    def _end(self, outcome: Outcome) -> None:
        history = self.history
        history.outcome, history.owner = outcome, None
        self._stop_watching()
        self._diagnoser.tell_probes(lambda probe: probe.end_fit())
        history.flush()
        with history.faults.contain("writing the log"):
            history.run_log.close(history.summary)

    def _check_limit(self) -> None:
        if self._doze.is_on:
            return
        self._limit.note()
        if danger := self._limit.danger(self._progress()):
            self._notifier.tell_of_limit(danger)

    def _progress(self) -> Progress:
        if not self._fit.training:
            return Progress(steps_left=self._validation.left, left_in_pass=self._validation.left)
        progress = self._training.progress(self.epoch, self.planned_epochs, in_pass=self._in_epoch)
        if self._batches is self._training:
            return progress
        return replace(progress, left_in_pass=self._validation.left, endless=False)
