"""Where memory is, leak or no leak."""

from __future__ import annotations

import heapq
from dataclasses import replace

from memguard.observations import Census, Observation, Reading
from memguard.paths import spell
from memguard.records import Breakdown

_LARGEST = 5


class Overview:
    """As of the latest walk. Every write of the log asks for it, so it is worked out once."""

    def __init__(self) -> None:
        self.breakdown: dict[str, Breakdown] = {}
        self.largest: tuple[tuple[str, int], ...] = ()
        self._census: Census | None = None

    def update(self, walk: tuple[Observation, Census] | None) -> None:
        if walk and walk[1] is not self._census:
            self._census = walk[1]
            self.breakdown, self.largest = _breakdown(walk[1], walk[0].reading), _largest(walk[1])


def _breakdown(census: Census, reading: Reading) -> dict[str, Breakdown]:
    """Complete a walk's tensors with what only the counters know."""
    parts = {}
    for device, memory in reading.memory.items():
        tensors = census.breakdown.get(device, Breakdown())
        parts[device] = replace(
            tensors,
            baseline=max(0, memory.in_use - tensors.total),
            allocator_cache=max(0, memory.resident - max(memory.in_use, tensors.total)),
        )
    return parts


def _largest(census: Census) -> tuple[tuple[str, int], ...]:
    """The variables that hold most, rather than the objects that merely lead to them."""
    holdings = census.holdings
    parents = {route[:-1] for route in holdings}
    variables = [
        holding
        for route, holding in holdings.items()
        if (holding.entries or route not in parents)
        and not any(
            above.entries for n in range(1, len(route)) if (above := holdings.get(route[:n]))
        )
    ]
    largest = heapq.nlargest(_LARGEST, variables, key=lambda holding: holding.size)
    return tuple((spell([holding.route]), holding.size) for holding in largest)
