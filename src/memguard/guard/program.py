"""The program outside its fits. Time is the axis there, and the cycle is the same."""

from __future__ import annotations

import psutil

from memguard.analysis.thresholds import LOOKS_PER_SECOND, SHORT_ROOM, TICK
from memguard.config import Config
from memguard.errors import LeakWarning
from memguard.guard.cycle import Cycle
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.monitor import Monitor
from memguard.guard.notifier import Notifier
from memguard.guard.position import Position
from memguard.guard.post_mortem import is_unexplained, settle_the_doubt, withdraw_deaths
from memguard.interpreter.memory_errors import failure_of
from memguard.measure.counters import reserve
from memguard.measure.counters.process import anonymous_rss
from memguard.measure.walk.roots import Subject
from memguard.records import Outcome, Phase
from memguard.records.observations import Mark
from memguard.reporting import console


class _Silence:
    """Whether the fits have fallen silent: none is on, or one has paused for longer than ever."""

    def __init__(self) -> None:
        self._activity: tuple[object, ...] = (0,)
        self._since, self._longest = -TICK, 0.0

    def holds(self, now: float) -> bool:
        running = Monitor.running()
        activity = (Monitor.begun, *((each.position.steps, each.phase) for each in running))
        if activity != self._activity:
            is_the_same_fit = bool(running) and activity[0] == self._activity[0]
            self._longest = max(self._longest, now - self._since) if is_the_same_fit else 0
            self._activity, self._since = activity, now
        return now - self._since >= max(TICK, SHORT_ROOM * self._longest)


class Program:
    """It watches in stretches: each lasts from one fit to the next, and has a series of its own."""

    def __init__(self, config: Config, rank: int, ranks: int, thread: int) -> None:
        self._fit = Fit(
            lambda: Subject(None),
            rank=rank,
            ranks=ranks,
            can_halt=False,
            is_outside=True,
            thread=thread,
        )
        self._history = History(config, self._fit)
        self._history.readings.phase = Phase.OUTSIDE
        self._notifier, self._silence = Notifier(self._history, self._fit), _Silence()
        self._process, self._clock = psutil.Process(), self._history.budget.clock
        self._began_at: float | None = None  # this stretch
        self._looked_at = self._resident = self._highest = 0.0
        self._new_cycle()
        self._cycle.record()

    def look(self, *, is_importing: bool) -> None:
        """Called ten times a second. Most calls read one counter."""
        history, now = self._history, self._clock()
        with history.budget.doing(Program), history.faults.contain("watching"):
            is_silent, resident = self._silence.holds(now), anonymous_rss(self._process)
            # A library's own memory is no growth, and its objects are only half made.
            if not is_silent or (is_importing and not history.entries):
                self._end_stretch()
            if is_importing:
                return
            floor = history.rules.resident_floor
            has_moved = abs(resident - self._resident) >= floor
            if is_silent and (has_moved or now - self._looked_at >= TICK):
                is_record = resident >= (1 + 1 / SHORT_ROOM) * self._highest
                if is_record or history.budget.allows(Program.look):
                    self._highest = resident if is_record else self._highest
                    self._observe(now, resident, is_news=has_moved)
            elif resident >= self._highest + floor and (monitors := Monitor.running()):
                self._highest = resident
                self._look_inside_a_step(monitors[-1])
        try:
            self._notifier.speak()
        except LeakWarning as warning:  # a filter has made it an error, which would reach nobody
            console.say(str(warning))

    def end(self, error: BaseException | None) -> None:
        """``error`` is the one that the program ends with."""
        reserved, history = reserve.release(), self._history
        with history.faults.contain("watching"):
            if error and failure_of(error):
                for monitor in Monitor.running():
                    monitor.fail(error)
                if is_unexplained(error):
                    withdraw_deaths()
                    self._cycle.observe_death(error, reserved)
                settle_the_doubt(error)
            elif self._began_at is not None and self._silence.holds(now := self._clock()):
                # A function's variables are gone by now, which would read as growth that ended.
                resident = anonymous_rss(self._process)
                if resident > self._resident + history.rules.resident_floor:
                    self._observe(now, resident, is_news=True)
                self._cycle.close_the_account()
        failed = Outcome.OUT_OF_MEMORY if history.death else Outcome.FAILED
        history.end_fit(failed if error else Outcome.FINISHED)

    def _observe(self, now: float, resident: int, *, is_news: bool) -> None:
        history, marks = self._history, Mark.NONE
        with history.budget.doing(Program.look):
            if self._began_at is None:
                self._new_cycle()
                self._began_at, self._looked_at, marks = now, now, Mark.START
            elif not history.timeline.now.is_warm:
                marks = Mark.WARM
            ticks = self._position.training
            ticks.index = max(ticks.index + 1, round((now - self._began_at) * LOOKS_PER_SECOND))
            history.seconds += now - self._looked_at
            self._cycle.read(thorough=bool(marks), is_ours=marks is Mark.START)
            self._cycle.run(marks)
            if is_news:
                self._cycle.record()
            # The second look follows at once, since growth counts from there.
            self._looked_at, self._resident = now, 0 if marks is Mark.START else resident

    def _look_inside_a_step(self, monitor: Monitor) -> None:
        """A fit's hooks come too late for a step that is killed."""
        readings = self._history.readings
        if death := monitor.foresee(reading := readings.counters.read()):
            readings.latest, self._history.if_killed = reading, death
            self._cycle.record()

    def _end_stretch(self) -> None:
        history = self._history
        if self._began_at is not None:
            self._began_at, history.gains = None, ()
            history.readings.take()  # for a peak since the last look
            history.tracker.settle()
            history.routes.keep_only([])
            history.flush()
            history.timeline.forget()

    def _new_cycle(self) -> None:
        self._position = Position(self._fit, self._history.timeline.now)
        self._position.training.begin_pass(None, endless=True)
        self._cycle = Cycle(self._history, self._fit, self._position, self._notifier)
