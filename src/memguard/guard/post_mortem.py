"""Explaining a death by memory as it happens, or ahead of a kill that would leave no time."""

from __future__ import annotations

import atexit
import math
import sys
from dataclasses import replace
from functools import partial

from memguard.analysis.death.advice import death_of
from memguard.analysis.death.cause import is_a_death
from memguard.analysis.death.rows import Past, Rows, gauge_of
from memguard.analysis.thresholds import KEEPS_PACE, explains
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.position import Position
from memguard.interpreter.memory_errors import failure_of
from memguard.measure import batches
from memguard.measure.counters import reserve
from memguard.measure.scene.stack import calls_of, calls_on, may_be_caught, statement_of
from memguard.records import HOST, Death
from memguard.records.observations import Gauge, Reading
from memguard.records.scene import Failure, Scene, Shortage
from memguard.records.units import MINUTE
from memguard.reporting import console, text

_PART = "explaining the lack of memory"
_KILL = Failure(Shortage.HOST)

_in_doubt: list[Death] = []  # their errors may yet be caught
_explained: list[object] = []  # the latest error's mark, which may pass through several guards
_last_look = [math.inf, 0.0]  # ahead of a kill, by anyone in this process: the room, and the time


class PostMortem:
    def __init__(self, history: History, fit: Fit, position: Position) -> None:
        self._history, self._fit, self._position = history, fit, position

    def explain(self, error: BaseException, reading: Reading, reserved: int) -> Scene | None:
        """Record and tell of it, if it is a death. ``reserved`` has only just been given back."""
        history, found = self._history, failure_of(error)
        if found is None or not is_a_death(found[0], reading):
            return None
        (failure, link), reading = found, _with_less_room(reading, reserved)
        scene, is_in_doubt = Scene(), False
        with reserve.limits_lifted():
            with history.faults.contain(_PART, then="the error goes on"):
                scene = Scene(statement_of(calls_of(link)))
                is_in_doubt = error is not _uncaught() and may_be_caught(error)
                reading = replace(reading, workers=history.readings.counters.read_workers())
                scene = history.examine(self._fit, partial(calls_of, link))
            with history.faults.contain(_PART, then="the error goes on"):
                history.death = self._death(failure, scene, reading)
                if is_unexplained(error):
                    (_in_doubt.append if is_in_doubt else _tell)(history.death)
        _explained[:] = [_mark_of(link)]
        return scene

    def foresee(self, reading: Reading) -> Death | None:
        """What to say of a kill, once a quarter of the room has gone or the last look is old."""
        gauge = gauge_of(_KILL, replace(reading, gauges=_killing(reading)))
        if gauge is None or gauge.limit.used < gauge.limit.headroom:
            return None
        (room, then), limit = _last_look, gauge.limit
        is_closer = limit.headroom < KEEPS_PACE * room - self._history.rules.notable
        is_ours = limit.source != "machine" or explains(reading.charged(HOST), limit.used)
        if not (is_ours and (is_closer or reading.time - then >= MINUTE)):
            return None
        _last_look[:] = limit.headroom, reading.time
        reading = replace(
            reading, gauges=(gauge,), workers=self._history.readings.counters.read_workers()
        )
        scene = self._history.examine(self._fit, partial(calls_on, self._fit.thread))
        return replace(self._death(_KILL, scene, reading), is_certain=False)

    def _death(self, failure: Failure, scene: Scene, reading: Reading) -> Death:
        history, gauge = self._history, gauge_of(failure, reading)
        standings = () if self._fit.is_outside else history.limits.risk.standings()
        observations = history.timeline.observations
        walks = [(o.reading, o.census) for o in observations if o.census]
        past = Past(
            [entry for each in History.alive() for entry in each.tracker.entries],
            0 if self._fit.is_outside else self._position.batches.done,
            {s.gauge.device: s.gained for s in standings if gauge and s.gauge.name == gauge.name},
            batches.OF_THIS_PROCESS.histories,
            history.clues.workers,
            {
                device: min(
                    r.charged(device) - c.totals.get(device, 0)
                    for r, c in walks
                    if device in r.memory
                )
                for device in (walks[-1][0].memory if walks else ())
            },
            observations[-1].reading if observations and failure is not _KILL else None,
        )
        rows = Rows(failure, scene, reading, past)
        return history.with_task(death_of(rows, history.readings.phase, history.rank))


def is_unexplained(error: BaseException | None) -> bool:
    found = failure_of(error)
    return found is not None and _mark_of(found[1]) not in _explained


def _mark_of(error: BaseException) -> object:
    """To keep the error would keep its frames, and a later one may well get its address."""
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    return id(error), origin and (origin.tb_frame.f_code, origin.tb_lasti)


def withdraw_deaths() -> None:
    """The program has caught their errors and gone on."""
    _in_doubt.clear()
    _explained.clear()
    for history in History.alive():
        if history.death is not None:
            history.death = None
            history.flush()


def _tell(death: Death) -> None:
    console.say(text.format_death(death))


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _killing(reading: Reading) -> tuple[Gauge, ...]:
    return tuple(gauge for gauge in reading.gauges if gauge.limit.source != "rlimit")


def _with_less_room(reading: Reading, size: int) -> Reading:
    gauges = (
        g
        if g in _killing(reading)
        else replace(g, limit=replace(g.limit, used=g.limit.used + size))
        for g in reading.gauges
    )
    return replace(reading, gauges=tuple(gauges))


def settle_the_doubt(fatal: BaseException | None) -> None:
    """``fatal`` is the error that the program ends with."""
    if _in_doubt and failure_of(fatal):
        _tell(_in_doubt[-1])
        _in_doubt.clear()
    elif _in_doubt:
        withdraw_deaths()


atexit.register(lambda: settle_the_doubt(_uncaught()))
