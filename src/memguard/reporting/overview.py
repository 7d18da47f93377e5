"""Where memory is, leak or no leak."""

from __future__ import annotations

from dataclasses import replace

from memguard.records import Breakdown, Holder
from memguard.records.observations import Census, Observation, Reading
from memguard.reporting.holders import holders_of

MOST_HOLDERS = 20


class Overview:
    """As of the latest walk. Every write of the log asks for it, so it is worked out once."""

    def __init__(self) -> None:
        self.breakdown: dict[str, Breakdown] = {}
        self.holders: tuple[Holder, ...] = ()
        self._census: Census | None = None

    def update(self, walk: tuple[Observation, Census] | None) -> None:
        if walk and walk[1] is not self._census:
            self._census = walk[1]
            self.breakdown = _breakdown(walk[1], walk[0].reading)
            self.holders = tuple(holders_of(walk[1].holdings)[:MOST_HOLDERS])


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
