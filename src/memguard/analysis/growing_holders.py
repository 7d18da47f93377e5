"""Which holders grow: the deepest routes that explain it, grouped by shared cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from memguard.analysis.ledger import Ledger, Measure
from memguard.analysis.thresholds import LEEWAY, SUSPICION, TRUST
from memguard.analysis.timeline import Growth, growth_of
from memguard.records.observations import Clues, Holding, Usage
from memguard.records.paths import covers_routes

Group = tuple[Holding, ...]  # holders that grow for one reason


def size(then: Holding, now: Holding) -> float:
    return then.entries * now.size / now.entries if _goes_by_count(now) else then.size


def written(then: Holding, _now: Holding) -> float:
    return then.size - then.unwritten


def units(then: Holding, now: Holding) -> float:
    return then.entries * now.units / now.entries if _goes_by_count(now) else then.units


def entries(then: Holding, _now: Holding) -> float:
    return then.entries


def _goes_by_count(holding: Holding) -> bool:
    """Each sample weighs differently, but the count of entries is exact."""
    return holding.sampled and holding.entries > 0


def counted(ledger: Ledger, group: Sequence[Holding], measure: Measure) -> Growth:
    """Any rise of a count is one."""
    return growth_of(ledger.held(group, measure), LEEWAY)


def growing_holders(ledger: Ledger) -> list[Holding]:
    """As of the latest observation, which has a walk."""
    walked = [o for o in ledger.series if o.census]
    if len(walked) < 2:
        return []
    ledger, latest = Ledger(walked, ledger.rules), ledger.last.holdings
    earlier = [o.holdings for o in walked[:-1]]
    changed = (h for route, h in latest.items() if any(e.get(route) != h for e in earlier))
    rising = [holding for holding in changed if _growth(ledger, holding).rises]
    return deepest(rising, partial(_gathers, ledger), partial(_has_own_rise, ledger))


def by_cause(holdings: Sequence[Holding], ledger: Ledger, clues: Clues) -> list[Group]:
    groups: dict[Hashable, list[Holding]] = defaultdict(list)
    walks = [o.holdings for o in ledger.series[:-1] if o.census][-SUSPICION:]
    for holding in holdings:
        route, phase = holding.route, clues.phases.get(holding.route)
        gains = tuple(holding.entries - (w[route].entries if route in w else 0) for w in walks)
        usage = next((u for (each, _), u in clues.usages.items() if each == route), Usage())
        restraints = tuple((each.release, each.entries) for each in usage.restraints)
        kinship = _kinship(holding, gains, (phase, restraints))
        groups[covers_routes(ledger.rules.ignore, [route]), kinship].append(holding)
    return list(map(tuple, _join_namesakes(list(groups.values()))))


def deepest(
    rising: Sequence[Holding],
    gathers: Callable[[Holding], bool],
    has_own_rise: Callable[[Holding, Sequence[Holding]], bool] = lambda _, below: not below,
) -> list[Holding]:
    """The holders among rising routes: a container that gains entries, or else the tip."""
    found: list[Holding] = []
    for holding in sorted(rising, key=lambda each: -len(each.route)):
        depth = len(holding.route)
        below = [each for each in found if each.route[:depth] == holding.route]
        if gathers(holding) or has_own_rise(holding, below):
            found = [*(each for each in found if each.route[:depth] != holding.route), holding]
    return found


def _growth(ledger: Ledger, holding: Holding) -> Growth:
    floor = ledger.rules.part_floor
    growths = [growth_of(ledger.held([holding], size), floor)]
    if holding.units:
        growths.append(counted(ledger, [holding], units))
    if ledger.series[-2].holdings.get(holding.route, holding).unwritten:
        growths.append(growth_of(ledger.held([holding], written), floor))
    return max(growths, key=lambda growth: growth.rises)


def _gathers(ledger: Ledger, holding: Holding) -> bool:
    rises = counted(ledger, [holding], entries).rises if holding.entries else 0
    return rises > 0 and rises >= min(_growth(ledger, holding).rises, SUSPICION)


def _has_own_rise(ledger: Ledger, holding: Holding, below: Sequence[Holding]) -> bool:
    """Beyond that of its parts. An attribute or two that it gets late are no rise of its own."""
    parts = [h for route, h in ledger.last.holdings.items() if route[:-1] == holding.route]
    if not parts:
        return not below

    def own_rises(measure: Measure, floor: float) -> int:
        pairs = zip(ledger.held([holding], measure), ledger.held(parts, measure), strict=True)
        return growth_of([(at, whole - part) for (at, whole), (_, part) in pairs], floor).rises

    if holding.entries and holding.cut and len(below) > 1:
        return True  # which of its branches were read, and how far, is chance
    if counted(ledger, parts, lambda _then, _now: 1).rises >= TRUST:
        return True  # it gathers attributes, or numbered layers, as a container does entries
    rises = max(own_rises(size, ledger.rules.part_floor), own_rises(units, LEEWAY))
    most_below = max((_growth(ledger, each).rises for each in below), default=0)
    return min(rises, SUSPICION) > min(most_below, SUSPICION)


def _kinship(holding: Holding, gains: tuple[int, ...], in_source: Hashable) -> Hashable:
    """Equal for holders that one graph fills, or that gain alike and are treated alike."""
    if len(holding.route) == 1:
        return holding.route
    if holding.graph_size and not holding.entries:
        return "graph", holding.owner, holding.buffer
    if any(gains) and holding.capacity is None:
        return "lockstep", holding.route[:-1], gains, in_source, bool(holding.graph_size)
    return holding.route


def _join_namesakes(groups: list[list[Holding]]) -> list[list[Holding]]:
    """The same attributes in several instances of a class have one cause."""
    joined: dict[Hashable, list[Holding]] = defaultdict(list)
    for number, group in enumerate(groups):
        attributes = frozenset((holding.owner, holding.route[-1]) for holding in group)
        is_attribute = all(owner and step.startswith(".") for owner, step in attributes)
        joined[attributes if is_attribute else number] += group
    return [part for group in joined.values() for part in _with_one_spelling(group)]


def _with_one_spelling(group: list[Holding]) -> list[list[Holding]]:
    """No path stands for routes that differ both in their roots and in their lengths."""
    if len({len(holding.route) for holding in group}) == 1:
        return [group]
    roots = dict.fromkeys(holding.route[0] for holding in group)
    return [[holding for holding in group if holding.route[0] == root] for root in roots]
