"""Which holders grow: the deepest routes that explain it, grouped by shared cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from memguard.analysis.thresholds import SUSPICION, Thresholds
from memguard.analysis.trend import Point, rising
from memguard.observations import Census, Holding, Observation
from memguard.paths import Route, covers, spell
from memguard.records import Phase

Walked = Sequence[tuple[Observation, Census]]


@dataclass(frozen=True)
class Grower:
    """Holders that grow for one reason, and their joint history."""

    holdings: tuple[Holding, ...]
    sizes: tuple[Point, ...]
    units: tuple[Point, ...]
    entries: tuple[Point, ...]

    @property
    def sized(self) -> bool:
        return all(holding.sized for holding in self.holdings)


def find_growers(walked: Walked, rules: Thresholds, phases: Mapping[Route, Phase]) -> list[Grower]:
    if len(walked) < 2:
        return []
    latest = walked[-1][1].holdings
    earlier = [walked[0][1].holdings, walked[-2][1].holdings]
    changed = [h for route, h in latest.items() if any(old.get(route) != h for old in earlier)]
    rises = {h.route: windows for h in changed if (windows := _rises(walked, h, rules))}
    groups: dict[Hashable, list[Holding]] = defaultdict(list)
    gatherers = {
        r for r, n in rises.items() if latest[r].entries and _gathers(walked, latest[r], n)
    }
    for route in deepest(rises, gatherers):
        ignored = covers(rules.ignore, spell([route]))
        groups[ignored, _kinship(latest[route], walked, phases.get(route))].append(latest[route])
    return [
        Grower(
            tuple(group),
            _joint(walked, group, _size),
            _joint(walked, group, _units),
            _joint(walked, group, _entries),
        )
        for group in _join_namesakes(list(groups.values()))
    ]


def _size(then: Holding, now: Holding) -> float:
    if now.sampled and now.entries:  # each sample weighs differently, but the count is exact
        return then.entries * now.size / now.entries
    return then.size


def _units(then: Holding, _now: Holding) -> float:
    return then.units


def _entries(then: Holding, _now: Holding) -> float:
    return then.entries


def _joint(
    walked: Walked, group: Sequence[Holding], measure: Callable[[Holding, Holding], float]
) -> tuple[Point, ...]:
    return tuple(
        Point(
            seen.index,
            seen.position,
            sum(measure(then, now) for now in group if (then := census.holdings.get(now.route))),
        )
        for seen, census in walked
    )


def _rises(walked: Walked, holding: Holding, rules: Thresholds) -> int:
    by_size = rising(_joint(walked, [holding], _size), rules.part_floor).windows
    if not holding.units:
        return by_size
    return max(by_size, rising(_joint(walked, [holding], _units), 0.1).windows)


def _gathers(walked: Walked, holding: Holding, rises: int) -> bool:
    entries = rising(_joint(walked, [holding], _entries), 0.1)
    return entries.windows >= min(rises, SUSPICION)


def deepest(rises: Mapping[Route, int], gatherers: set[Route]) -> list[Route]:
    """The holders among rising routes: a container that gains entries, or else the tip."""
    outside = [r for r in rises if not any(r[:depth] in gatherers for depth in range(1, len(r)))]
    # A route's own rise may be older than that of a chance riser below it.
    explained = {
        route[:depth]
        for route in outside
        for depth in range(1, len(route))
        if min(rises.get(route[:depth], 0), SUSPICION) <= rises[route]
    }
    return [route for route in outside if route not in explained]


def _kinship(holding: Holding, walked: Walked, phase: Phase | None) -> Hashable:
    """Equal for holders that one statement, or one graph, fills."""
    if len(holding.route) == 1:
        return holding.route
    if holding.graph_size and not holding.entries:
        return "graph", holding.owner, holding.buffer
    gained = rising(_joint(walked, [holding], _entries), 0.1).per_window
    if gained and not holding.bounded:
        return "lockstep", holding.route[:-1], gained, phase, bool(holding.graph_size)
    return holding.route


def _join_namesakes(groups: list[list[Holding]]) -> list[list[Holding]]:
    """The same attributes in several instances of a class have one cause."""
    joined: dict[Hashable, list[Holding]] = defaultdict(list)
    for number, group in enumerate(groups):
        attributes = frozenset((holding.owner, holding.route[-1]) for holding in group)
        is_attribute = all(owner and step.startswith(".") for owner, step in attributes)
        joined[attributes if is_attribute else number] += group
    return list(joined.values())
