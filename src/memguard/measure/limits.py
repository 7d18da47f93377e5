"""Which ceiling on host memory the process will reach first."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator

import psutil

from memguard.measure.cgroup import find_groups, read_kernel_file
from memguard.records import Limit
from memguard.units import KIB

_FRESH_FOR = 10.0  # seconds
_HEADROOM_PER_MOVE = 256


class HostLimits:
    """The cgroups, rlimits and machine that bound this process, and the user's own limit."""

    def __init__(self, memory_limit: int | None) -> None:
        self._memory_limit = memory_limit
        self._groups = find_groups()
        self._shared: list[Limit] = []
        self._stale_at = 0.0
        self._resident_then = 0

    def tightest(self, anonymous_rss: int) -> Limit:
        """The limit with the least headroom. Each counts what is used in its own way."""
        return min(self._limits(anonymous_rss), key=lambda limit: limit.headroom)

    def _limits(self, anonymous_rss: int) -> Iterator[Limit]:
        if self._memory_limit is not None:
            yield Limit("memory_limit", self._memory_limit, anonymous_rss)
        yield from _rlimits()
        if not self._may_reuse_shared(anonymous_rss):
            self._shared = list(self._read_shared())
            self._stale_at, self._resident_then = time.monotonic() + _FRESH_FOR, anonymous_rss
        yield from self._shared

    def _may_reuse_shared(self, anonymous_rss: int) -> bool:
        """These are the dearest counters to read, and matter little while they are far off."""
        moved = abs(anonymous_rss - self._resident_then)
        return time.monotonic() < self._stale_at and all(
            limit.headroom > max(limit.used, _HEADROOM_PER_MOVE * moved) for limit in self._shared
        )

    def _read_shared(self) -> Iterator[Limit]:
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
            if soft > 0 and (used := _process_counter(counter)) is not None:  # -1 is unlimited
                found.append(Limit("rlimit", soft, used))
    return found


def _process_counter(name: str) -> int | None:
    try:
        status = read_kernel_file("/proc/self/status")
    except OSError:
        return None
    match = re.search(rf"\n{name}:\s*(\d+) kB", status)
    return int(match[1]) * KIB if match else None
