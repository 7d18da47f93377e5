"""Loader workers' private memory grows."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind

KIND = Kind.WORKER_GROWTH


def fits(cause: Cause) -> bool:
    return cause.row is Row.WORKERS


def evidence(cause: Cause) -> str:
    found = cause.pointer.evidence if cause.pointer else ""
    return phrases.with_duration(found or "in the private memory of child processes", cause)


def remedy(cause: Cause) -> str:
    return (cause.pointer.remedy if cause.pointer else "") or (
        "memguard has not seen inside them: load the data in the training process for a few "
        "epochs, as num_workers=0 does, and it can name what grows"
    )
