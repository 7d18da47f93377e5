"""Whether a fit that is stopped at the limit had room to begin with."""

from __future__ import annotations

import os

from memguard.analysis.limit_risk import Standing, level_of
from memguard.analysis.thresholds import KEEPS_PACE, Rules

_latest: dict[object, Standing] = {}  # by process, test and gauge: how it stood at the last stop


def follows_an_earlier_stop(danger: Standing, rules: Rules) -> bool:
    """Notes this stop. False if the program has since let go of what had piled up."""
    program = os.getpid(), os.environ.get("PYTEST_CURRENT_TEST"), danger.gauge.name
    earlier, _latest[program] = _latest.get(program), danger
    if earlier is None:
        return False
    given_back = level_of(earlier.gauge) - (level_of(danger.gauge) - danger.gained)
    return given_back < max(rules.large, KEEPS_PACE * earlier.gained)
