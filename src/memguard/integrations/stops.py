"""Whether a fit that is stopped at the limit had room to begin with."""

from __future__ import annotations

from memguard.analysis.limit_risk import Standing, level_of
from memguard.analysis.thresholds import KEEPS_PACE, Rules
from memguard.guard.call_sites import program_key

_latest: dict[object, Standing] = {}  # by program and gauge: how it stood at the last stop


def follows_an_earlier_stop(danger: Standing, rules: Rules) -> bool:
    """Notes this stop. False if the program has since let go of what had piled up."""
    program = program_key(), danger.gauge.name
    earlier, _latest[program] = _latest.get(program), danger
    if earlier is None:
        return False
    given_back = level_of(earlier.gauge) - (level_of(danger.gauge) - danger.gained)
    return given_back < max(rules.large, KEEPS_PACE * earlier.gained)
