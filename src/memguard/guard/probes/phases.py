"""Finding the phase in which a holder is stored into, by looking at it as each phase ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from memguard.measure.walk.resolve import Resolver
from memguard.paths import Route
from memguard.records import Phase

_MOST_ROUTES = 32
_MOST_KNOWN = 1024
_RISES_TO_BE_SURE = 3
_MOST_LOOKS = 60


class PhaseProbe:
    def __init__(self) -> None:
        self.phases: dict[Route, Phase] = {}
        self._open: dict[Route, _Record] = {}
        self._done: set[Route] = set()

    @property
    def is_watching(self) -> bool:
        return bool(self._open)

    def watch(self, routes: Iterable[Route]) -> bool:
        """Returns whether any is new, and so needs a first look."""
        new = [route for route in routes if route not in self._open and route not in self._done]
        room = _MOST_ROUTES - len(self._open) if len(self._done) < _MOST_KNOWN else 0
        self._open |= {route: _Record() for route in new[:room]}
        return bool(new[:room])

    def look(self, resolver: Resolver, ended: Phase | None) -> None:
        """Credit each holder's rise to the phase that just ``ended``, or to none."""
        for route, record in list(self._open.items()):
            level = resolver.level(route)
            if ended is not None and record.level is not None and level > record.level:
                record.gains[ended] += level - record.level
                record.rises += 1
                self.phases[route] = record.gains.most_common(1)[0][0]
            record.level = level
            record.looks += 1
            if record.rises >= _RISES_TO_BE_SURE or record.looks >= _MOST_LOOKS:
                del self._open[route]
                self._done.add(route)


class _Record:
    def __init__(self) -> None:
        self.level: int | None = None
        self.gains: Counter[Phase] = Counter()
        self.rises = self.looks = 0
