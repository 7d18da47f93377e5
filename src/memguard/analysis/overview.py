"""Where memory is, leak or no leak."""

from __future__ import annotations

import heapq
from dataclasses import replace

from memguard.observations import Census, Reading
from memguard.paths import spell
from memguard.records import Breakdown

_LARGEST = 5


def breakdown(census: Census, reading: Reading) -> dict[str, Breakdown]:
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


def largest_holders(census: Census) -> tuple[tuple[str, int], ...]:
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
