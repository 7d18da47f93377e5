"""One fit's events in: they move its position, and start a cycle where one is due."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import ClassVar, Concatenate, ParamSpec

from memguard.analysis.thresholds import RISE_PER_WALK, SUSPICION, TICK
from memguard.guard.cycle import Cycle
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit, Halt
from memguard.guard.history import History
from memguard.guard.looks import Looks
from memguard.guard.notifier import Notifier
from memguard.guard.position import Batches, Position
from memguard.guard.post_mortem import withdraw_deaths
from memguard.guard.schedule import Due, Pace
from memguard.interpreter import clocks, signals
from memguard.interpreter.memory_errors import failure_of
from memguard.measure.batches import OF_THIS_PROCESS as BATCHES
from memguard.measure.counters import reserve
from memguard.measure.user_code import adopt
from memguard.records import Death, Outcome, Phase
from memguard.records.observations import Mark, Reading

_Arguments = ParamSpec("_Arguments")
_NEVER = math.inf


def _event(
    handle: Callable[Concatenate[Monitor, _Arguments], None],
) -> Callable[Concatenate[Monitor, _Arguments], None]:
    """Serialise, time and contain an event. After an error here the fit goes on unwatched."""

    @wraps(handle)
    def contained(self: Monitor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        history = self._history
        with history.budget.doing(contained), signals.deferred():
            with self._lock:
                if not self._is_on:
                    self._begin_due = self._end_due = self._due_at = _NEVER
                    return
                try:
                    handle(self, *args, **kwargs)
                    self._plan()
                except Exception as error:
                    history.faults.note("watching", error)
                    with history.faults.contain("watching"):
                        self._end(Outcome.FINISHED)
            self._notifier.speak()

    return contained


class Monitor:
    """Hooks are not always paired, so every event copes with those that went missing before it.

    A public method first only counts. That touches nothing of the program's, and so does without
    the protection of ``_event``, which would be most of its cost.
    """

    begun = 0  # in this process
    _known: ClassVar[weakref.WeakValueDictionary[int, Monitor]] = weakref.WeakValueDictionary()

    def __init__(self, history: History, fit: Fit) -> None:
        self.fit, self.rules = fit, history.rules
        self.position = Position(fit, history.timeline.now)
        self._history, self._budget, self._clock = history, history.budget, history.budget.clock
        self._lock = threading.RLock()  # Keras may end a batch on another thread
        self._notifier = Notifier(history, fit)
        self._cycle = Cycle(history, fit, self.position, self._notifier)
        self._pace = Pace(history.rules, halts=self._notifier.halts_at_limit)
        self._observed, self._epochs_observed = history.timeline.now, history.epochs
        self._first = history.readings.latest
        self._looks = Looks(self.position.training)
        self._is_watching = self._is_warm = self._is_busy = False
        # For any earlier batch, and until that time, a hook is two comparisons.
        self._begin_due = self._end_due = self._due_at = _NEVER
        self._token = history.begin_fit()  # of two guards in one fit, the later does the work
        adopt(type(fit.subject().model))
        withdraw_deaths()
        BATCHES.forget()
        reserve.set_aside(self.headroom)
        Monitor.begun += 1
        Monitor._known[Monitor.begun] = self

    @classmethod
    def running(cls) -> list[Monitor]:
        """Oldest first. Any thread may ask."""
        return [
            monitor for each in cls._known.valuerefs() if (monitor := each()) and monitor._is_on
        ]

    @property
    def phase(self) -> Phase:
        return self._history.readings.phase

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
    def faults(self) -> Faults:
        return self._history.faults

    @property
    def log_folder(self) -> Path | None:
        return self._history.run_log.folder

    @property
    def read_at(self) -> float:
        """When the counters were last read."""
        return self._history.readings.latest.time

    @property
    def headroom(self) -> float:
        """What was left below the tightest limit when the counters were last read."""
        return self._history.readings.latest.headroom

    @property
    def first_and_latest(self) -> tuple[Reading, Reading]:
        return self._first, self._history.readings.latest

    @property
    def has_findings(self) -> bool:
        return bool(self._history.entries)

    @property
    def has_risen_lately(self) -> bool:
        """By much, since any boundary."""
        history = self._history
        ends = [o.reading.total for o in history.timeline.observations if o.at.is_boundary]
        rise = history.readings.latest.total - max(ends, default=_NEVER)
        return rise >= history.rules.substantial

    @property
    def wants_a_look_in_training(self) -> bool:
        """Whether a saved state dict is about, which only a training step can show to be stale."""
        walk = self._looks.wants_the_end and self._history.timeline.latest_walk
        return bool(walk and walk[1].state_dicts)

    def metrics(self) -> dict[str, float]:
        return self._history.metrics()

    def remark(self, words: str) -> None:
        self._history.remark(words)

    def doubt(self, words: str) -> None:
        """Something went unwatched, so the run gets no all-clear."""
        self._history.doubt(words)

    def note_resumed(self) -> None:
        """This process has taken up a run that was restarted."""
        self._history.resumed_at = clocks.time()

    def must_cut_validation(self, *, is_saved: bool) -> bool:
        """Whether a run that is out of room would not live to the end of this pass."""
        is_out_of_room = self.halt is not None and self.halt.save
        return is_out_of_room and self._cycle.limit.ends_this_pass(is_saved=is_saved)

    @property
    def can_end_the_pass(self) -> bool:
        """Whether a run that is out of room is known to live that long, and to a save after it."""
        is_counted = self.position.batches.left is not None
        return is_counted and not self._cycle.limit.ends_this_pass(is_saved=False)

    def resume_at(self, index: int) -> None:
        """The fit's first batch is not the epoch's first."""
        self.position.training.skip(index)

    def begin_batch(self, index: int, batch: object = None) -> None:
        batches = self.position.batches
        batches.index, batches.is_running = index, True
        self._budget.unpaid_batches += 1
        if batch is not None:
            BATCHES.note(batch, batches.phase)
        if index >= self._begin_due or self._clock() >= self._due_at:
            self._attend_to_batch(batch)

    def end_batch(self, index: int, phase: Phase) -> None:
        batches = self.position.batches
        # Keras' thread pool may report it late.
        if index >= self._end_due and index >= batches.index and phase is self.phase:
            if self._is_watching:
                self._end_watched_batch()
            if self.position.is_training and index + 1 == batches.length:
                self.enter(Phase.EPOCH_END)

    def between_batches(self, done: int, phase: Phase) -> None:
        """For a loop that only says when a batch is over, and not whether another follows."""
        self.end_batch(done - 1, phase)
        batches = self.position.batches
        batches.index, batches.is_running = done, False
        self._budget.unpaid_batches += 1
        if done != batches.length and (done >= self._begin_due or self._clock() >= self._due_at):
            self._attend_to_batch(None)

    def begin_epoch(self, epoch: int, batches: int | None = None, *, endless: bool = False) -> None:
        position = self.position
        if position.in_epoch:
            self._count_epoch()
        # However short the epochs are, a change is seen in proportion to the run.
        is_due = self._history.epochs >= (1 + RISE_PER_WALK) * self._epochs_observed
        if is_due or position.training.passes <= SUSPICION or self._may(Monitor._begin_epoch):
            self._begin_epoch(epoch, batches, endless)
        else:
            position.pass_boundary()
            position.epoch, position.in_epoch = epoch, True
            position.training.begin_pass(batches, endless=endless)
            self._skip_to(Phase.TRAIN)

    def retract_epoch(self) -> None:
        """The one that has begun will not be run, or will be finished by another process."""
        self.position.in_epoch = False

    def begin_validation(self, batches: int | None = None) -> None:
        position = self.position
        if position.validations < SUSPICION or self._may(Monitor._begin_validation):
            self._begin_validation(batches)
        else:
            position.batches = position.validation
            position.validation.begin_pass(batches, endless=False)
            self._skip_to(Phase.VALIDATION)

    def end_validation(self) -> None:
        position = self.position
        position.validation.end_pass()
        position.batches, position.validations = position.main, position.validations + 1
        position.ended |= Mark.VALIDATION
        if position.validations <= SUSPICION or self._may(Monitor._end_validation):
            self._end_validation()
        else:
            self._skip_to(Phase.EPOCH_END)

    def enter(self, phase: Phase) -> None:
        """For a phase with no batches, or for training after one."""
        if phase is Phase.CHECKPOINT:
            self.position.ended |= Mark.SAVE
        if phase is not self.phase:
            if self._may(Monitor._enter_phase):
                self._enter_phase(phase)
            else:
                self._skip_to(phase)

    @_event
    def look_in_training(self) -> None:
        """For a loop that marks neither its steps nor the end of its training."""
        self._observe_end_of_pass()

    @_event
    def look_ahead(self) -> None:
        """As an epoch ends: ask for a halt now, if the next one would not end."""
        self._cycle.read()
        self._cycle.limit.check(for_next_epoch=True)

    @_event
    def end_fit(self, outcome: Outcome = Outcome.FINISHED) -> None:
        position = self.position
        if position.in_epoch:
            self._count_epoch()
            if position.is_cut_short:
                position.ended &= ~Mark.EPOCH
        position.ended |= Mark.FIT
        self._pass_boundary(Phase.BETWEEN_FITS)
        self._end(outcome)
        self._notifier.close()

    @_event
    def leave(self, *, quietly: bool = False) -> None:
        """End a fit that is found to be over, too late for a last look at what it held."""
        self._history.epochs += self.position.in_epoch
        self._end(Outcome.FINISHED)
        if not quietly:
            self._notifier.close()

    def fail(self, error: BaseException) -> None:
        self._fail(error, reserve.release())

    def foresee(self, reading: Reading) -> Death | None:
        """For another thread, which does not wait for a hook to end."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self._cycle.post_mortem.foresee(reading)
        finally:
            self._lock.release()

    @_event
    def _fail(self, error: BaseException, reserved: int) -> None:
        is_a_death = bool(failure_of(error)) and self._cycle.observe_death(error, reserved)
        self._end(Outcome.OUT_OF_MEMORY if is_a_death else Outcome.FAILED)

    @property
    def _is_on(self) -> bool:
        """False once it has ended or failed, or a second guard has taken over."""
        return self._history.owner is self._token

    def _may(self, event: object) -> bool:
        """Whether to read the counters for this event."""
        is_needed = self._pace.needed.has_come(self.position.steps, self._clock())
        return is_needed or self._is_busy or self._budget.allows(event)

    def _skip_to(self, phase: Phase) -> None:
        if self._is_on:
            self._history.readings.skip_to(phase)
            self._looks.give_up()
            self._set_dues()

    def _count_epoch(self) -> None:
        position = self.position
        position.training.end_pass()
        position.batches, position.in_epoch = position.main, False
        position.epoch += 1
        position.ended |= Mark.EPOCH
        self._history.epochs += self._is_on

    def _attend_to_batch(self, batch: object) -> None:
        position, pace, now = self.position, self._pace, self._clock()
        is_resumed = self.phase is not position.batches.phase
        is_look = position.batches.index >= self._next_look
        is_wanted = is_resumed or is_look or pace.wanted.has_come(position.steps, now)
        event = Monitor._resume_pass if is_resumed else Monitor._look_at_batch
        if is_wanted and (not self._is_warm or self._may(event)):
            event(self, batch)
        elif pace.needed.has_come(position.steps, now):
            self._look_at_limits(batch)
        elif self._is_busy:
            self._watch_batch(batch)
        else:
            if position.batches is position.main:
                position.pass_boundary()
            if not is_resumed or pace.wanted.has_come(position.steps, now):
                pace.put_off(now + TICK)
            self._skip_to(position.batches.phase)

    @_event
    def _begin_epoch(self, epoch: int, batches: int | None, endless: bool) -> None:
        position, self._epochs_observed = self.position, self._history.epochs
        if Mark.EPOCH in position.ended:
            self._pass_boundary(Phase.TRAIN)
            self._cycle.limit.check()
        else:
            self._enter(Phase.TRAIN, thorough=True)
        position.epoch, position.in_epoch = epoch, True
        self._begin_pass(position.training, batches, endless)
        self._cycle.begin_epoch()
        self._looks.plan(
            is_opening=self._history.epochs < SUSPICION,
            awaits_waste=self._cycle.awaits_waste,
            is_following=bool(self._history.routes.followed),
        )

    @_event
    def _begin_validation(self, batches: int | None) -> None:
        self._enter(Phase.VALIDATION, thorough=not self.fit.training)
        if Mark.VALIDATION in self.position.ended:  # no training batch has come between the two
            self._cycle.run()
        self._cycle.limit.begin_validation()
        self._begin_pass(self.position.validation, batches, endless=False)

    @_event
    def _end_validation(self) -> None:
        self._end_pass(self.position.validation)
        self._enter(Phase.EPOCH_END)
        if self.fit.training:
            self._cycle.limit.end_validation()

    @_event
    def _enter_phase(self, phase: Phase) -> None:
        self._enter(phase)

    @_event
    def _resume_pass(self, batch: object) -> None:
        self._enter(self.position.batches.phase, thorough=True)
        self._observe_batch(batch)

    @_event
    def _look_at_batch(self, batch: object) -> None:
        self._stop_watching()
        self._cycle.read(thorough=self.position.batches.index >= self._next_look)
        self._observe_batch(batch)

    @_event
    def _look_at_limits(self, batch: object) -> None:
        self._stop_watching()
        self._history.readings.take()
        self._cycle.limit.check()
        self._tell_probes_of(batch)

    @_event
    def _watch_batch(self, batch: object) -> None:
        self._stop_watching()
        self._tell_probes_of(batch)

    @_event
    def _end_watched_batch(self) -> None:
        self._stop_watching()

    def _observe_batch(self, batch: object) -> None:
        position, marks = self.position, Mark.NONE
        batches = position.batches
        if batches is position.main and batches.done and not self._is_warm:
            self._is_warm, marks = True, Mark.WARM
        if position.is_training and self._looks.take():
            marks |= Mark.PASS
        self._cycle.run(marks, batch)
        self._cycle.limit.check()
        self._tell_probes_of(batch)

    def _tell_probes_of(self, batch: object) -> None:
        batches = self.position.batches
        for probe in self._history.probes:
            first = probe.first_batch(batches, self.fit)
            if first is not None and first <= batches.index:
                self._is_watching = True
                with self._history.faults.contain(probe.part):
                    probe.begin_batch(batches, batch, self.fit)

    @property
    def _next_look(self) -> float:
        return self._looks.next if self.position.is_training else _NEVER

    def _plan(self) -> None:
        """After any event: what the next one is."""
        history, position = self._history, self.position
        now, steps = self._clock(), position.steps
        pace, reading = self._pace, history.readings.latest
        pace.note_reading(reading, steps, now, history.clues.transients)
        if history.timeline.now is not self._observed:
            self._observed = history.timeline.now
            pace.note_cycle(reading, steps, now)
        if any(entry.rounds and entry.rounds[-1].unfinished for entry in history.entries):
            pace.wanted = Due()
        wanted = (probe.first_batch(position.batches, self.fit) for probe in history.probes)
        firsts = [first for first in wanted if first is not None]
        is_awaited = self._looks.wants_the_end or self._is_watching or self.halt is not None
        self._is_busy = bool(firsts) or is_awaited or any(p.is_busy for p in history.probes)
        self._set_dues(min(firsts, default=_NEVER))

    def _set_dues(self, first_watched: float = _NEVER) -> None:
        position, (needed, wanted) = self.position, (self._pace.needed, self._pace.wanted)
        batches = position.batches
        step = min(needed.step, wanted.step) - (position.steps - batches.index)
        is_paused = self.phase is not batches.phase  # its next batch says so
        due = min(step, first_watched, self._next_look)
        self._begin_due = 0 if is_paused or self._is_watching else due
        self._due_at = min(needed.time, wanted.time)
        last = batches.length - 1 if position.is_training and batches.length else _NEVER
        self._end_due = 0 if self._is_watching else last

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._is_watching = False
            self._history.tell_probes(lambda probe: probe.end_batch())

    def _enter(self, phase: Phase, *, thorough: bool = False) -> None:
        self._stop_watching()
        is_leaving_training = self.phase is Phase.TRAIN is not phase
        # With no batch hooks, or no known length, this is the only chance.
        if is_leaving_training and self._looks.last == _NEVER:
            self._observe_end_of_pass()
        self._cycle.change_phase(phase, thorough=thorough)

    def _begin_pass(self, batches: Batches, length: int | None, endless: bool) -> None:
        self.position.batches = batches
        batches.begin_pass(length, endless=endless)
        if batches is self.position.main and batches.passes == 1:
            self._first = self._history.readings.latest
            self._cycle.run(Mark.START)

    def _end_pass(self, batches: Batches) -> None:
        self._stop_watching()
        self._history.tell_probes(lambda probe: probe.end_pass(batches))

    def _pass_boundary(self, then: Phase) -> None:
        """That of an epoch or a fit."""
        self._end_pass(self.position.training)
        is_unobserved = self._looks.take_the_end() and self.phase is Phase.TRAIN
        self._enter(then, thorough=True)
        self._cycle.run(Mark.PASS if is_unobserved else Mark.NONE)

    def _observe_end_of_pass(self) -> None:
        if self._looks.take_the_end():
            ended, self.position.ended = self.position.ended, Mark.NONE  # which has yet to happen
            self._cycle.read(thorough=True)
            self._cycle.run(Mark.PASS)
            self.position.ended = ended

    def _end(self, outcome: Outcome) -> None:
        self._stop_watching()
        self._history.end_fit(outcome)
