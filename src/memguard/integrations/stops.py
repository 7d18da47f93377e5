"""Whether a fit that is stopped at the limit had room to begin with."""

from __future__ import annotations

from memguard.analysis.limit_risk import Standing, level_of
from memguard.analysis.thresholds import KEEPS_PACE
from memguard.guard.call_sites import program_key
from memguard.guard.monitor import Monitor

# By program and gauge: how it stood at the last stop, and what was allocated then.
_latest: dict[object, tuple[Standing, int]] = {}


def follows_an_earlier_stop(danger: Standing, monitor: Monitor) -> bool:
    """Notes this stop. False if the program has since let go of what had piled up."""
    program, device = (program_key(), danger.gauge.name), danger.gauge.device
    first, last = (reading.allocated(device) for reading in monitor.first_and_latest)
    before, _latest[program] = _latest.get(program), (danger, last)
    if before is None:
        return False
    earlier, allocated = before
    given_back = level_of(earlier.gauge) - (level_of(danger.gauge) - danger.gained)
    # What malloc keeps for reuse is room too, although the limit counts it.
    freed = max(given_back, allocated - first)
    return freed < max(monitor.rules.large, KEEPS_PACE * earlier.gained)
