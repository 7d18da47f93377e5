"""Resident or reserved memory grows while bytes in use do not."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind

KIND = Kind.FRAGMENTATION


def fits(cause: Cause) -> bool:
    return cause.row is Row.SLACK


def evidence(cause: Cause) -> str:
    return phrases.with_duration("that is free but not given back", cause)


def remedy(cause: Cause) -> str:
    if cause.device == "cpu":
        return (
            "small kept objects split large freed blocks: write results into one preallocated "
            "tensor, or set MALLOC_MMAP_THRESHOLD_=65536"
        )
    return "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
