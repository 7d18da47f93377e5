"""The real clocks. A program may replace those of ``time``, and count or script the calls."""

from __future__ import annotations

from time import monotonic, perf_counter, sleep, thread_time, time

__all__ = ["monotonic", "perf_counter", "sleep", "thread_time", "time"]
