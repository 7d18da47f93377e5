"""Host memory that a library takes in bulk, from malloc or past it, and hands out by itself."""

from __future__ import annotations

from memguard import runtimes
from memguard.records.units import MIB
from memguard.runtimes.base import Pool

_SMALLEST_REGION = MIB
_MOST_PER_PEAK = 4  # a new region may be twice the request, and comes on top of the earlier ones


class Pools:
    """Corrects malloc's count, to which a pool is in use however empty it is.

    No library says how large its pool is. But one grows only by doubling, and as a rule when its
    contents reach a new peak, so a leap of the heap at such a moment is taken for the pool's.
    """

    def __init__(self) -> None:
        self._heap: int | None = None
        self._peak = self._size = 0

    def correct(self, heap: int) -> int:
        """The heap's bytes in use, with the pools' contents in place of the pools."""
        in_use, peak = _read()
        if self._heap is None:
            self._size = peak
        elif peak != self._peak and heap - self._heap >= max(_SMALLEST_REGION, self._size / 2):
            most = max(self._size, _MOST_PER_PEAK * peak)
            self._size = min(self._size + heap - self._heap, most)
        self._heap, self._peak = heap, peak
        return heap - self._size + in_use + sum(each.outside_malloc() for each in runtimes.loaded())


def _read() -> Pool:
    pools = [runtime.pool() for runtime in runtimes.loaded()]
    return Pool(sum(pool.in_use for pool in pools), sum(pool.peak for pool in pools))
