"""Dividing what a walk found among variables, so that each byte is listed once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from memguard.analysis.thresholds import NOTABLE, SMALLEST_HOLDER
from memguard.records import Holder
from memguard.records.observations import Holding
from memguard.records.paths import ANY_ITEM, Route, spell

_WEIGHTS = ("Parameter", "Variable")

Part = tuple[Holding, int]  # a holder, and the bytes that are its alone


def holders_of(
    holdings: Mapping[Route, Holding], less: Mapping[Route, Holding] | None = None
) -> list[Holder]:
    """Largest first. With ``less``, by how much each exceeds what the same route holds there."""
    sizes = Counter[tuple[str, str]]()  # several hidden names have one spelling
    for holding, size in _Tree(holdings, less or {}).parts():
        sizes[spell([holding.route]), holding.device] += size
    found = (Holder(path, size, device) for (path, device), size in sizes.items())
    return sorted(found, key=lambda holder: (-holder.bytes, holder.path))


def parts_of(holdings: Mapping[Route, Holding]) -> list[Part]:
    """Largest first."""
    return sorted(_Tree(holdings, {}).parts(), key=lambda part: -part[1])


class _Tree:
    """A container is one holder, and so is a model. Other objects only lead to their attributes."""

    def __init__(self, holdings: Mapping[Route, Holding], less: Mapping[Route, Holding]) -> None:
        self._less = less
        self._below: dict[Route, list[Holding]] = defaultdict(list)
        for route, holding in holdings.items():
            above = (route[:n] for n in range(len(route) - 1, 0, -1) if route[:n] in holdings)
            self._below[next(above, ())].append(holding)

    def parts(self) -> Iterator[Part]:
        for top in self._below[()]:
            yield from self._divide(top, in_model=False)

    def _divide(self, holding: Holding, *, in_model: bool) -> list[Part]:
        """What is not listed under a longer name is left for the route above."""
        below = self._below[holding.route]
        is_model = holding.models > sum(each.models for each in below)
        is_bookkeeping = holding.models > 0 and holding.route[-1].startswith("._")
        is_layer = in_model and (is_model or is_bookkeeping or holding.type_name in _WEIGHTS)
        is_whole = holding.entries and not (is_model or is_layer)
        parts = [
            part
            for each in (() if is_whole else below)
            for part in self._divide(each, in_model=in_model or is_model)
        ]
        before = self._less.get(holding.route)
        rest = holding.size - (before.size if before else 0) - sum(size for _, size in parts)
        is_item = holding.route[-1] == ANY_ITEM
        if is_layer or is_item or rest < SMALLEST_HOLDER * (NOTABLE if in_model else 1):
            return parts
        return [*parts, (holding, rest)]
