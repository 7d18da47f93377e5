"""Resident or reserved memory grows while bytes in use do not."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import HOST, Kind

KIND = Kind.FRAGMENTATION
MALLOC_SETTING = "MALLOC_MMAP_THRESHOLD_=65536"  # glibc then maps each large block by itself


def fits(cause: Cause) -> bool:
    return cause.row is Row.SLACK


def evidence(cause: Cause) -> str:
    what = "in pinned blocks that are free" if cause.is_pinned else "that is free"
    return phrases.with_duration(f"{what} but not given back", cause)


def remedy(cause: Cause) -> str:
    if cause.is_pinned:
        return (
            "torch keeps every pinned block for reuse: pad batches to a few sizes, copy through "
            "one pinned buffer, or set pin_memory=False"
        )
    if cause.card and cause.card.setting:
        return f"set {cause.card.setting}"
    advice = "small results sit between large freed blocks: write them into one preallocated tensor"
    return advice + (f", or set {MALLOC_SETTING}" if cause.device == HOST else "")
