"""The small files under /proc and /sys."""

from __future__ import annotations

import os
import re

from memguard.records.units import KIB


def read_kernel_file(path: str) -> str:
    """In half the system calls that ``open`` would make."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16).decode("latin-1")
    finally:
        os.close(descriptor)


def process_counters(*names: str) -> list[int] | None:
    """Fields of Linux's ``/proc/self/status`` in bytes, or None unless all are there."""
    try:
        status = read_kernel_file("/proc/self/status")
    except OSError:
        return None
    matches = [match for name in names if (match := re.search(rf"\n{name}:\s*(\d+) kB", status))]
    return [int(match[1]) * KIB for match in matches] if len(matches) == len(names) else None
