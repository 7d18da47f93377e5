"""The ceilings on memory, each with what is used by its own way of counting."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil

from memguard.measure.counters.cgroup import find_groups
from memguard.measure.counters.process import OwnUse
from memguard.records import HOST, Limit
from memguard.records.observations import SHARED_MEMORY, Gauge


class HostLimits:
    """The cgroups, rlimits and machine that bound this process, and the user's own limit."""

    def __init__(self, memory_limit: int | None) -> None:
        self.memory_limit = memory_limit
        self._groups = find_groups()

    def read(self, own: OwnUse, workers: int = 0) -> list[Gauge]:
        limits = {group.folder: limit for group in self._groups if (limit := group.limit())}
        machine = psutil.virtual_memory()
        limits["machine"] = Limit("machine", machine.total, machine.total - machine.available)
        if self.memory_limit is not None:
            used = own.resident + own.shared + workers
            limits["memory_limit"] = Limit("memory_limit", self.memory_limit, used)
        gauges = [Gauge(name, HOST, now, own.peak, own.below_peak) for name, now in limits.items()]
        return [*gauges, *_rlimits(own), *_shared_memory()]


def _rlimits(own: OwnUse) -> Iterator[Gauge]:
    """Read on every call, because programs set them mid-run.

    Windows has none, and macOS has no counter to hold against them.
    """
    if sys.platform == "linux" and own.data is not None:
        import resource

        for name, used in (("RLIMIT_DATA", own.data), ("RLIMIT_AS", own.size)):
            soft, _ = resource.getrlimit(getattr(resource, name))
            if soft > 0:  # -1 is unlimited
                limit = Limit("rlimit", soft, used)
                yield Gauge(name, HOST, limit, own.peak_size, own.peak_size - own.size)


def _shared_memory() -> Iterator[Gauge]:
    """Where loader workers put their batches. A container's may be as small as 64 MiB."""
    if sys.platform == "linux":
        with suppress(OSError):
            total, _, free = shutil.disk_usage(SHARED_MEMORY)
            if total:  # 0 is unlimited
                yield Gauge(SHARED_MEMORY, HOST, Limit(SHARED_MEMORY, total, total - free))


def tightest(gauges: list[Gauge]) -> Limit | None:
    limits = (gauge.limit for gauge in gauges if gauge.is_general)
    return min(limits, key=lambda limit: limit.headroom, default=None)
