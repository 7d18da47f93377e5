"""Which ceiling on host memory the process will reach first."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

import psutil

from memguard.measure.cgroup import find_groups, read_kernel_file
from memguard.records import Limit
from memguard.units import KIB


class HostLimits:
    """The cgroups, rlimits and machine that bound this process, and the user's own limit."""

    def __init__(self, memory_limit: int | None) -> None:
        self._memory_limit = memory_limit
        self._groups = find_groups()

    def tightest(self, anonymous_rss: int) -> Limit:
        """The limit with the least headroom. Each counts what is used in its own way."""
        return min(self._limits(anonymous_rss), key=lambda limit: limit.headroom)

    def _limits(self, anonymous_rss: int) -> Iterator[Limit]:
        if self._memory_limit is not None:
            yield Limit("memory_limit", self._memory_limit, anonymous_rss)
        yield from _rlimits()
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
