"""Which holders grow: the deepest routes that explain it, grouped by shared cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from memguard.analysis.thresholds import COUNT, SUSPICION, Thresholds
from memguard.analysis.trend import Point
from memguard.analysis.views import View, Walked
from memguard.observations import Holding
from memguard.paths import Route, covers_routes
from memguard.records import Phase

_Measure = Callable[[Holding, Holding], float]  # of the holding then, given the one now


@dataclass(frozen=True)
class Grower:
    """Holders that grow for one reason, and their joint history."""

    holdings: tuple[Holding, ...]
    sizes: tuple[Point, ...]
    units: tuple[Point, ...]
    entries: tuple[Point, ...]
    tensors: tuple[Point, ...]

    @property
    def sized(self) -> bool:
        return all(holding.sized for holding in self.holdings)

    @property
    def gain(self) -> float:
        return self.sizes[-1].level - self.sizes[0].level


def find_growers(
    view: View, walked: Walked, rules: Thresholds, phases: Mapping[Route, Phase]
) -> list[Grower]:
    if len(walked) < 2:
        return []

    def joint(group: Sequence[Holding], measure: _Measure) -> tuple[Point, ...]:
        return tuple(
            view.point(o, sum(measure(t, now) for now in group if (t := c.holdings.get(now.route))))
            for o, c in walked
        )

    def rises_of(holding: Holding, measure: _Measure, floor: float) -> int:
        return view.trend(joint([holding], measure), floor).windows

    latest = walked[-1][1].holdings
    earlier = [walked[0][1].holdings, walked[-2][1].holdings]
    rises = {}
    for route, holding in latest.items():
        if any(old.get(route) != holding for old in earlier):
            by_units = rises_of(holding, _units, COUNT) if holding.units else 0
            rises[route] = max(rises_of(holding, _size, rules.part_floor), by_units)
    rises = {route: windows for route, windows in rises.items() if windows}
    gatherers = {
        route
        for route, windows in rises.items()
        if latest[route].entries
        and rises_of(latest[route], _entries, COUNT) >= min(windows, SUSPICION)
    }
    groups: dict[Hashable, list[Holding]] = defaultdict(list)
    # Step by step, each attribute that an object gets late is another rise of that object.
    for route in deepest(rises, gatherers, 1 if view.unit == "step" else SUSPICION):
        gained = view.trend(joint([latest[route]], _entries), COUNT).per_window
        kinship = _kinship(latest[route], gained, phases.get(route))
        groups[covers_routes(rules.ignore, [route]), kinship].append(latest[route])
    return [
        Grower(tuple(group), *(joint(group, each) for each in (_size, _units, _entries, _tensors)))
        for group in _join_namesakes(list(groups.values()))
    ]


def _size(then: Holding, now: Holding) -> float:
    return then.entries * now.size / now.entries if _goes_by_count(now) else then.size


def _units(then: Holding, now: Holding) -> float:
    return then.entries * now.units / now.entries if _goes_by_count(now) else then.units


def _goes_by_count(holding: Holding) -> bool:
    """Each sample weighs differently, but the count of entries is exact."""
    return holding.sampled and holding.entries > 0


def _entries(then: Holding, _now: Holding) -> float:
    return then.entries


def _tensors(then: Holding, _now: Holding) -> float:
    return then.tensors


def deepest(rises: Mapping[Route, int], gatherers: set[Route], enough: int = 1) -> list[Route]:
    """The holders among rising routes: a container that gains entries, or else the tip.

    A route's own rise may be older than that of a chance riser below it, so a tip takes its place
    only with as many rises, or ``enough``.
    """
    outside = [r for r in rises if not any(r[:depth] in gatherers for depth in range(1, len(r)))]
    explained = {
        route[:depth]
        for route in outside
        for depth in range(1, len(route))
        if min(rises.get(route[:depth], 0), enough) <= rises[route]
    }
    return [route for route in outside if route not in explained]


def _kinship(holding: Holding, entries_gained: float, phase: Phase | None) -> Hashable:
    """Equal for holders that one statement, or one graph, fills."""
    if len(holding.route) == 1:
        return holding.route
    if holding.graph_size and not holding.entries:
        return "graph", holding.owner, holding.buffer
    if entries_gained and holding.capacity is None:
        return "lockstep", holding.route[:-1], entries_gained, phase, bool(holding.graph_size)
    return holding.route


def _join_namesakes(groups: list[list[Holding]]) -> list[list[Holding]]:
    """The same attributes in several instances of a class have one cause."""
    joined: dict[Hashable, list[Holding]] = defaultdict(list)
    for number, group in enumerate(groups):
        attributes = frozenset((holding.owner, holding.route[-1]) for holding in group)
        is_attribute = all(owner and step.startswith(".") for owner, step in attributes)
        joined[attributes if is_attribute else number] += group
    return list(joined.values())
