"""Loader workers' private memory grows."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Source
from memguard.analysis.kinds import phrases
from memguard.records import Kind

KIND = Kind.WORKER_GROWTH


def fits(cause: Cause) -> bool:
    return cause.source is Source.WORKERS


def evidence(cause: Cause) -> str:
    return phrases.with_duration("in the private memory of child processes", cause)


def remedy(cause: Cause) -> str:
    return (
        "bound any cache in the dataset, and keep large lists of Python objects as arrays, since "
        "reading them copies their pages; persistent_workers=False frees both after each epoch"
    )
