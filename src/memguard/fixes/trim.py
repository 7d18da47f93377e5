"""Giving the allocators' free memory back to the system."""

from __future__ import annotations

import psutil

from memguard import runtimes
from memguard.fixes.base import Attempt


def trim_heap() -> None:
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def trim() -> Attempt:
    trim_heap()
    for runtime in runtimes.loaded():
        runtime.release_cache()
    return Attempt(True, "gave free heap pages and cached device blocks back")
