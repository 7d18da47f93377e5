"""Which ceiling on host memory the process will reach first."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator

import psutil

from memguard.measure.counters.cgroup import find_groups
from memguard.measure.counters.kernel import process_counters
from memguard.records import Limit
from memguard.units import GIB

_LONGEST_REUSE = 10.0  # seconds
_FASTEST_GROWTH = 2 * GIB  # per second, of the other processes under a limit
_HEADROOM_PER_MOVE = 256


class HostLimits:
    """The cgroups, rlimits and machine that bound this process, and the user's own limit."""

    def __init__(self, memory_limit: int | None) -> None:
        self._memory_limit = memory_limit
        self._groups = find_groups()
        self._common: list[Limit] = []
        self._read_at = -math.inf
        self._own_use_then = 0

    def tightest(self, anonymous_rss: int, shared: int = 0) -> Limit:
        """The limit with the least headroom. Each counts what is used in its own way."""
        own_use = anonymous_rss + shared
        if not self._may_reuse_common(own_use):
            self._common = list(self._read_common())
            self._read_at, self._own_use_then = time.monotonic(), own_use
        limits = [*_rlimits(), *self._common]
        if self._memory_limit is not None:
            limits.insert(0, Limit("memory_limit", self._memory_limit, anonymous_rss))
        return min(limits, key=lambda limit: limit.headroom)

    def _may_reuse_common(self, own_use: int) -> bool:
        """These are the dearest counters to read, and matter little while they are far off."""
        age, moved = time.monotonic() - self._read_at, abs(own_use - self._own_use_then)
        margin = max(_HEADROOM_PER_MOVE * moved, _FASTEST_GROWTH * age)
        return age < _LONGEST_REUSE and all(
            limit.headroom > max(limit.used, margin) for limit in self._common
        )

    def _read_common(self) -> Iterator[Limit]:
        """The limits that other processes use up as well."""
        yield from filter(None, (group.limit() for group in self._groups))
        machine = psutil.virtual_memory()
        yield Limit("machine", machine.total, machine.total - machine.available)


def _rlimits() -> list[Limit]:
    """Read on every call, because programs set them mid-run.

    Windows has none, and macOS has no counter to hold against them.
    """
    found: list[Limit] = []
    if sys.platform == "linux":
        import resource

        for which, counter in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
            soft, _ = resource.getrlimit(which)
            if soft > 0 and (used := process_counters(counter)):  # -1 is unlimited
                found.append(Limit("rlimit", soft, used[0]))
    return found
