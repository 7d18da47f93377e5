"""Noticing that a fit has let go of memory that it did not gain, such as its raw data."""

from __future__ import annotations

import math
from collections.abc import Hashable


class Cleanups:
    """A leak may grow for long in what was freed, without ever setting a new high.

    A saw falls by what it has gained, to where it has been before. A clean-up ends at a new low,
    and further below the first level than the highest lay above it.
    """

    def __init__(self, least: int) -> None:
        self._least = least
        self._start: int | None = None
        self._lowest = math.inf  # after the start, which lacks what the first step allocates
        self._ranges: dict[Hashable, tuple[int, int]] = {}  # the first level, and the highest

    def note(self, level: int, kind: Hashable) -> bool:
        """Returns whether there has been one. Only moments of a ``kind`` have like levels."""
        if self._start is None:
            self._start = level
            return False
        first, highest = self._ranges.get(kind, (max(self._start, level), level))
        is_low, self._lowest = level < self._lowest, min(level, self._lowest)
        if is_low and first - level >= max(self._least, highest - first):
            self._start, self._ranges = level, {kind: (level, level)}
            return True
        self._ranges[kind] = first, max(highest, level)
        return False
