"""Where memory is, leak or no leak."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from memguard.analysis.account import breakdown_of
from memguard.analysis.holders import holders_of
from memguard.records import Breakdown, Holder, Neighbour
from memguard.records.observations import Census, Observation, Reading

MOST_HOLDERS = 20


@dataclass(frozen=True)
class Overview:
    """As of one walk."""

    breakdown: Mapping[str, Breakdown] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    time: float = 0.0
    named: int = 0  # bytes
    has_model: bool = False


class Overviews:
    """Every write of the log asks for one, so each is worked out once."""

    def __init__(self) -> None:
        self.latest = self.fullest = Overview()
        self._census: Census | None = None

    def update(self, walk: tuple[Observation, Census] | None, workers: int) -> None:
        if walk is None or walk[1] is self._census:
            return
        self._census, new = walk[1], _overview_of(walk[1], walk[0].reading, workers)
        # An unedited fit is seen to be over only once its function has returned.
        if new.has_model or not self.latest.has_model:
            self.latest = new
        self.fullest = max(new, self.fullest, key=lambda each: each.named)


def _overview_of(census: Census, reading: Reading, workers: int) -> Overview:
    cards = reading.cards
    others = (Neighbour(*each, name) for name in cards for each in cards[name].others)
    return Overview(
        breakdown_of(census, reading, workers),
        tuple(holders_of(census.holdings)[:MOST_HOLDERS]),
        tuple(sorted(others, key=lambda each: -each.bytes)[:MOST_HOLDERS]),
        reading.time,
        sum(census.totals.values()),
        census.model_size > 0,
    )
