"""Growth of the model in training itself: parts that are added, and never removed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memguard.analysis.growing_holders import Group, by_cause, growing_holders, size
from memguard.analysis.ledger import Ledger
from memguard.analysis.timeline import Levels
from memguard.records.observations import Census, Clues


def growing_parts(ledger: Ledger, clues: Clues) -> Iterator[tuple[Ledger, Group, Levels]]:
    """Each with its share of the optimizer's new state. That alone is only unfreezing."""
    latest = ledger.last.census
    if not (latest and latest.model_parts):
        return
    walks = [(o, c) for o in ledger.series if (c := o.census) and c.model == latest.model]
    walks = [(o, census) for o, census in walks if census.model_parts]
    series = [replace(o, census=replace(c, holdings=c.model_parts)) for o, c in walks]
    parts = Ledger(series, ledger.rules)
    gains = [max(0, _state(census) - _state(walks[0][1])) for _, census in walks]
    for group in (groups := by_cause(growing_holders(parts), parts, clues)):
        own = zip(parts.held(group, size), gains, strict=True)
        yield parts, group, [(at, level + gain / len(groups)) for (at, level), gain in own]


def _state(census: Census) -> int:
    return sum(parts.optimizer_state for parts in census.breakdown.values())
