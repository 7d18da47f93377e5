"""The scalars for a framework's loggers."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.records import HOST
from memguard.records.observations import Reading
from memguard.records.units import MIB


def metrics_of(reading: Reading, leaks: Sequence[int]) -> dict[str, float]:
    """The same keys in every epoch, since some loggers fix their columns at the first.

    ``leaks`` has the bytes that each confirmed finding holds.
    """
    host = reading.memory[HOST]
    return {
        "memguard/host_in_use_mib": host.in_use / MIB,
        "memguard/host_resident_mib": host.resident / MIB,
        "memguard/device_in_use_mib": (reading.in_use - host.in_use) / MIB,
        "memguard/leaks": float(len(leaks)),
        "memguard/leaked_mib": sum(leaks) / MIB,
    }
