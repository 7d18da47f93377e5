"""Finding the phase in which a holder is stored into, by looking at it as each phase ends."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from memguard.analysis import thresholds
from memguard.analysis.requests import FindPhase, Request
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.walk.resolve import resolving
from memguard.observations import Clues
from memguard.paths import Route
from memguard.records import Phase


@dataclass
class _Record:
    level: int | None = None
    gains: Counter[Phase] = field(default_factory=Counter)
    rises: int = 0
    looks: int = 0


class Phases(Probe):
    part = "the walk"
    answers = FindPhase

    def __init__(self, clues: Clues) -> None:
        self._phases = clues.phases
        self._open: dict[Route, _Record] = {}
        self._done: set[Route] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, FindPhase)
        new = [r for r in request.routes if r not in self._open and r not in self._done]
        has_room = len(self._open) < thresholds.MOST_FINDINGS
        if new and has_room and len(self._done) < thresholds.MOST_CLUES:
            self._open |= {route: _Record() for route in new}
            self._look(new, None, fit)
        return False

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        if self._open:
            self._look(list(self._open), ended, fit)

    def _look(self, routes: list[Route], ended: Phase | None, fit: Fit) -> None:
        with resolving(fit.subject(), fit.thread) as resolver:
            levels = list(map(resolver.level, routes))
        for route, level in zip(routes, levels, strict=True):
            record = self._open[route]
            if ended is not None and record.level is not None and level > record.level:
                record.gains[ended] += level - record.level
                record.rises += 1
                self._phases[route] = record.gains.most_common(1)[0][0]
            record.level, record.looks = level, record.looks + 1
            if record.rises >= thresholds.RISES_TO_BE_SURE:
                self._done.add(route)
            if route in self._done or record.looks >= thresholds.MOST_LOOKS:
                del self._open[route]
