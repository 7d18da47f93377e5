"""This process's own memory, as the operating system counts it."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass

import psutil

from memguard.measure.counters.kernel import process_counters


@dataclass(frozen=True)
class OwnUse:
    resident: int  # anonymous pages
    shared: int = 0  # which psutil lumps with mapped files
    peak: int = 0  # of all resident pages
    below_peak: int = 0
    # Only Linux has these:
    data: int | None = None  # private mappings, touched or not
    size: int = 0  # the whole address space
    peak_size: int = 0


def own_use(process: psutil.Process) -> OwnUse:
    names = "RssAnon", "RssShmem", "VmHWM", "VmRSS", "VmData", "VmSize", "VmPeak"
    if sys.platform == "linux" and (found := process_counters(*names)):
        resident, shared, peak, whole, data, size, peak_size = found
        return OwnUse(resident, shared, peak, peak - whole, data, size, peak_size)
    peak = _peak_rss(process)
    return OwnUse(anonymous_rss(process), 0, peak, peak - process.memory_info().rss)


def anonymous_rss(process: psutil.Process) -> int:
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def anonymous_rss_of(pid: int | None) -> int:
    """Of another process, and 0 if that has ended or cannot be read."""
    with suppress(psutil.Error):
        return anonymous_rss(psutil.Process(pid))
    return 0


def _peak_rss(process: psutil.Process) -> int:
    if sys.platform == "win32":
        return int(process.memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
