"""Where memory is, leak or no leak."""

from __future__ import annotations

from memguard.analysis.account import breakdown_of
from memguard.analysis.holders import holders_of
from memguard.records import Breakdown, Holder, Neighbour
from memguard.records.observations import Census, Observation

MOST_HOLDERS = 20


class Overview:
    """As of the latest walk. Every write of the log asks for it, so it is worked out once."""

    def __init__(self) -> None:
        self.breakdown: dict[str, Breakdown] = {}
        self.holders: tuple[Holder, ...] = ()
        self.neighbours: tuple[Neighbour, ...] = ()
        self.time = 0.0
        self._census: Census | None = None

    def update(self, walk: tuple[Observation, Census] | None, workers: int) -> None:
        if walk and walk[1] is not self._census:
            self._census, self.time = walk[1], walk[0].reading.time
            self.breakdown = breakdown_of(walk[1], walk[0].reading, workers)
            self.holders = tuple(holders_of(walk[1].holdings)[:MOST_HOLDERS])
            cards = walk[0].reading.cards
            others = (Neighbour(*each, name) for name in cards for each in cards[name].others)
            self.neighbours = tuple(sorted(others, key=lambda each: -each.bytes)[:MOST_HOLDERS])
