"""Following the routes that rose in a walk: each is resolved again at every reading.

That gives its exact count, and so its size without a walk, and the phase in which it gains.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.analysis.thresholds import KEPT, RECENT
from memguard.records import Phase
from memguard.records.observations import Census, Holding
from memguard.records.paths import Route

# The entries at each route, or a bare tensor's bytes and the age of its graph.
Count = Callable[[Sequence[Route]], list[int]]


_MEASURES = ("size", "graph_size", "entries", "tensors", "units")


@dataclass
class _Trail:
    holding: Holding  # as of the latest walk
    walked: int  # the count then
    each: dict[str, float]  # by measure: what one more adds
    count: int  # as of the latest reading
    tells: bool  # the count is known to rise with the size
    gains: dict[int, Counter[Phase]] = field(default_factory=dict)  # in the last epochs with any

    def estimate(self) -> Holding:
        more, sizes = self.count - self.walked, dict[str, Any]()
        for measure, each in self.each.items():
            then = getattr(self.holding, measure)
            sizes[measure] = round(
                then + each * more if more >= 0 else then * self.count / self.walked
            )
        return replace(self.holding, **sizes)

    def walked_again(self, holding: Holding, count: int) -> _Trail:
        """What was added since the last walk says more than the average, unless sampled."""
        more, gained = count - self.walked, holding.size - self.holding.size
        if more > 0 < self.walked and gained >= 0 and not holding.sampled:
            each = {m: (getattr(holding, m) - getattr(self.holding, m)) / more for m in _MEASURES}
        else:  # a bare tensor is one tensor whatever its size, and a deep graph is cut off
            measures = _MEASURES if holding.entries else _MEASURES[: 2 * holding.sized]
            each = {measure: getattr(holding, measure) / max(1, count) for measure in measures}
        return _Trail(
            holding, count, each, count, self.tells and bool(more or gained <= 0), self.gains
        )


class Routes:
    def __init__(self, phases: dict[Route, Phase]) -> None:
        self._phases = phases
        self._trails: dict[Route, _Trail] = {}

    @property
    def followed(self) -> list[Route]:
        return list(self._trails)

    def follow(
        self, leads: Sequence[Sequence[Route]], walks: Sequence[Census], count: Count
    ) -> None:
        """These and no others, from the last of the walks on."""
        routes = [route for lead in leads for route in lead[:RECENT]][:KEPT]
        trails, self._trails = self._trails, {}
        for route, now in zip(routes, count(routes) if routes else (), strict=True):
            holding = walks[-1].holdings[route]
            before = walks[0].holdings.get(route, Holding(route, 0))
            is_counted = holding.entries > 0
            first = _Trail(before, now - holding.entries + before.entries, {}, now, is_counted)
            self._trails[route] = trails.get(route, first).walked_again(holding, now)

    def has_yet_to_show_its_phase(self, routes: Sequence[Route]) -> bool:
        trails = [self._trails[route] for route in routes if route in self._trails]
        return any(trail.tells for trail in trails) and not any(trail.gains for trail in trails)

    def keep_only(self, leads: Sequence[Sequence[Route]]) -> None:
        wanted = {route for lead in leads for route in lead}
        self._trails = {route: trail for route, trail in self._trails.items() if route in wanted}

    def look(self, phase: Phase | None, epoch: int, count: Count) -> Mapping[Route, Holding]:
        """``phase`` is the one since the last look, if it was just one."""
        if not self._trails:
            return {}
        for (route, trail), now in zip(self._trails.items(), count(self.followed), strict=True):
            if phase is not None and now > trail.count:
                trail.gains.setdefault(epoch, Counter())[phase] += now - trail.count
                trail.gains = dict(list(trail.gains.items())[-2:])
                self._phases[route] = sum(trail.gains.values(), Counter()).most_common(1)[0][0]
            trail.count, trail.tells = now, trail.tells or now != trail.count
        return {route: trail.estimate() for route, trail in self._trails.items() if trail.tells}
