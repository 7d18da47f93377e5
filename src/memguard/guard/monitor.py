"""The monitor of one fit: an adapter's events in; measure, analyse, fix, report."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Concatenate, ParamSpec

from memguard import signals
from memguard.analysis.limit_risk import LimitRisk, Stopping
from memguard.guard.diagnoser import Diagnoser
from memguard.guard.faults import is_out_of_memory
from memguard.guard.fit import Fit, Halt
from memguard.guard.notifier import Notifier
from memguard.guard.pacing.agenda import Agenda
from memguard.guard.pacing.batches import Lane
from memguard.guard.repairs import Repairs
from memguard.guard.state.history import History
from memguard.guard.state.timeline import Timeline
from memguard.observations import Pass, Progress
from memguard.records import Outcome, Phase, Unit
from memguard.reporting import console, text

_Arguments = ParamSpec("_Arguments")


def _event(
    handle: Callable[Concatenate[Monitor, _Arguments], None],
) -> Callable[Concatenate[Monitor, _Arguments], None]:
    """Serialise, time and contain an event. After an error here the fit goes on unwatched."""

    @wraps(handle)
    def contained(self: Monitor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        started, history = time.perf_counter(), self.history
        with signals.deferred():
            with self._lock:
                if history.owner is not self._token:  # ended, failed, or a second guard took over
                    self._agenda.clear()
                    return
                try:
                    handle(self, *args, **kwargs)
                except Exception as error:
                    history.abandon(error)
                history.budget.seconds += time.perf_counter() - started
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
        self._token = history.begin_fit(fit.subject().model)
        self._diagnoser = Diagnoser(history, fit)
        self._agenda = Agenda(history, fit, self._diagnoser)
        self._repairs = Repairs(history, fit, self._diagnoser)
        self._notifier = Notifier(history, fit)
        self._limit_risk = LimitRisk()
        self._epoch_ends = Timeline("epoch", history.config.patience)
        self._training = Lane(Phase.TRAIN, history.config.patience)
        self._validation = Lane(Phase.VALIDATION, history.config.patience)
        self._lane = self._training
        self._in_epoch = self._has_saved = self._has_validated = False

    @property
    def halt(self) -> Halt | None:
        return self._notifier.halt

    @property
    def steps(self) -> int:
        return self._training.steps

    def resume_at(self, index: int) -> None:
        """The fit's first batch is not the epoch's first."""
        self._training.skip(index)

    def begin_batch(self, index: int, batch: object = None) -> None:
        self._lane.index = index
        if index >= self._agenda.begin_due:
            self._attend_to_batch(batch)

    def end_batch(self, index: int, phase: Phase) -> None:
        if index >= self._agenda.end_due:
            self._finish_batch(index, phase)

    def between_batches(self, done: int, phase: Phase) -> None:
        """For a loop that only says when a batch is over, and not whether another follows."""
        self.end_batch(done - 1, phase)
        if done != self._lane.length:
            self.begin_batch(done)

    @_event
    def begin_epoch(self, epoch: int, batches: int | None = None, *, endless: bool = False) -> None:
        if self._in_epoch:
            self._close_epoch(Phase.TRAIN)
        else:
            self._enter(Phase.TRAIN)
        self.history.passes += 1
        self.epoch, self._in_epoch, self._has_validated = epoch, True, False
        self._lane = self._training
        self._training.begin_pass(self.history.reading, batches, endless=endless)
        self._agenda.begin_epoch(self._training)
        self._agenda.plan(self._training)

    @_event
    def begin_validation(self, batches: int | None = None, *, endless: bool = False) -> None:
        self._enter(Phase.VALIDATION)
        self.history.passes += not self._fit.training
        self._lane, self._has_validated = self._validation, True
        self._validation.begin_pass(self.history.reading, batches, endless=endless)
        self._agenda.plan(self._validation)

    @_event
    def end_validation(self) -> None:
        self._end_pass(self._validation)
        self._lane = self._training
        self._enter(Phase.EPOCH_END)
        self._validation.end_pass(self.history.reading)
        self._agenda.await_next_batch()
        if self._fit.training:
            self._check_limit()

    @_event
    def enter(self, phase: Phase) -> None:
        """For a phase with no batches, or for training after one."""
        self._has_saved = self._has_saved or phase is Phase.CHECKPOINT
        if phase is not self.history.phase:
            self._enter(phase)
            self._agenda.await_next_batch()

    @property
    def wants_a_look_in_training(self) -> bool:
        """Whether a saved state dict is about, which only a training step can show to be stale."""
        walk = self.history.walk
        return bool(walk and walk[0].state_dicts) and self._agenda.awaits_end_of_training

    @_event
    def look_in_training(self) -> None:
        """For a loop that marks neither its steps nor the end of its training."""
        if self._agenda.leave_training():
            self._act(None, None)

    @_event
    def end_fit(self, *, stopped: bool = False) -> None:
        history = self.history
        if self._in_epoch:
            self._close_epoch(Phase.BETWEEN_FITS, reason="last epoch")
        else:
            self._enter(Phase.BETWEEN_FITS, closing=True)
        self._close(history.fit_ends, history.fits)
        for entry in history.tracker.entries:
            self._diagnoser.locate(entry)
        history.end_fit(Outcome.STOPPED if stopped else Outcome.FINISHED)
        self._notifier.close()

    @_event
    def fail(self, error: BaseException) -> None:
        history = self.history
        if not is_out_of_memory(error):
            history.end_fit(Outcome.FAILED)
            return
        history.take_reading(history.phase)
        self._diagnoser.walk(free=True)
        history.end_fit(Outcome.OUT_OF_MEMORY)
        console.say(text.format_out_of_memory(history.summary()))

    @_event
    def _attend_to_batch(self, batch: object) -> None:
        lane = self._lane
        self._agenda.stop_watching()
        resumed = self.history.phase is not lane.phase
        if resumed:
            self._enter(lane.phase)
        if lane is self._training and self._agenda.look(lane.index):
            self._act(None, batch)
        if resumed or lane.index >= lane.due:
            self._tick(batch)
        self._agenda.watch_batch(lane, batch)
        self._agenda.plan(lane)

    @_event
    def _finish_batch(self, index: int, phase: Phase) -> None:
        lane = self._lane
        if phase is not self.history.phase or index < lane.index:
            return  # reported late, by Keras' thread pool
        self._agenda.stop_watching()
        if lane is self._training and index + 1 == lane.length:
            self._enter(Phase.EPOCH_END)
            self._agenda.await_next_batch()
        else:
            self._agenda.plan(lane)

    def _tick(self, batch: object) -> None:
        history, lane = self.history, self._lane
        started = time.thread_time()
        history.take_reading(lane.phase)
        cost = time.thread_time() - started
        # A validation pass in the middle of an epoch is as good a boundary as any.
        validated = lane is self._training and self._has_validated
        if validated or lane.is_slice_over(history.reading):
            self._has_validated = self._has_validated and not validated
            self._enter(lane.phase, closing=True)
            self._close(lane.slices, lane.steps, lane.within(self._is_only_epoch()), batch=batch)
            lane.start_slice(history.reading)
        elif not history.run_log.written:
            history.flush()
        self._check_limit()
        lane.pace(history.reading, cost)

    def _enter(self, phase: Phase, *, closing: bool = False) -> None:
        """Read the counters and look at the suspects as one phase gives way to the next."""
        history = self.history
        ended = history.phase
        self._agenda.stop_watching()
        if ended is Phase.TRAIN and phase is not ended and self._agenda.leave_training():
            self._act(None, None)
        history.take_reading(ended, thorough=closing)
        history.record(ended, self.epoch, self.steps)
        history.phase = phase
        self._diagnoser.probe(ended)
        if not closing:
            history.flush()

    def _end_pass(self, lane: Lane) -> None:
        self._agenda.stop_watching()
        pairs = self.history.surveys[lane.phase].end_pass(first_of_fit=lane.passes == 1)
        self._diagnoser.compare_batches(pairs, hash((self.history.fits, lane.passes)))

    def _close_epoch(self, then: Phase, reason: Hashable = None) -> None:
        self._end_pass(self._training)
        self._enter(then, closing=True)
        self.history.epochs += 1
        self._in_epoch, self.epoch = False, self.epoch + 1
        reason = reason or ("saved" if self._has_saved else None)
        self._close(self._epoch_ends, self._epoch_ends.windows, reason=reason)
        if then is not Phase.BETWEEN_FITS:
            self._check_limit()

    def _close(
        self,
        timeline: Timeline,
        position: int,
        within: Pass | None = None,
        *,
        reason: Hashable = None,
        batch: object = None,
    ) -> None:
        self._diagnoser.close_window(timeline, position, self._progress(), within, reason)
        self._act(timeline.unit, batch)

    def _act(self, unit: Unit | None, batch: object) -> None:
        history, news = self.history, self._diagnoser.take_news()
        if self._repairs.run(unit, batch):
            history.take_reading(None, thorough=True)
            self._diagnoser.probe(None)
        with history.faults.contain("reporting"):
            self._notifier.tell(news)
        history.flush()

    def _check_limit(self) -> None:
        history, steps = self.history, self.steps + self._validation.steps
        left = self._progress().steps_left
        if left is not None and self.steps:
            left = left * steps // self.steps  # validation batches count as well
        save_size = self._diagnoser.checkpoint_size() if history.config.on_limit == "stop" else 0
        stopping = Stopping(save_size, self._fit.batches_to_halt, self._validation.left_behind)
        if danger := self._limit_risk.check(history.reading, steps, left, stopping):
            self._notifier.tell_of_limit(*danger)

    def _is_only_epoch(self) -> bool:
        planned = self._progress().planned_epochs
        return self._training.passes == 1 and planned is not None and planned <= self.epoch + 1

    def _progress(self) -> Progress:
        if not self._fit.training:
            return Progress(steps_left=self._validation.within().steps_left)
        return self._training.progress(
            self.epoch, self.planned_epochs, self._fit.steps, in_epoch=self._in_epoch
        )
