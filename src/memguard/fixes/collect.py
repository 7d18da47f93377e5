"""Running the cyclic collector now, rather than when Python gets round to it."""

from __future__ import annotations

import gc

from memguard.fixes.base import Attempt
from memguard.records.units import counted


def collect() -> Attempt:
    return Attempt(True, f"collected {counted(gc.collect(), 'unreachable object')}")
