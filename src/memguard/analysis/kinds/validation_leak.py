"""A holder grows during validation."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind, Phase

KIND = Kind.VALIDATION_LEAK


def fits(cause: Cause) -> bool:
    return cause.row is Row.HOLDER and cause.phase is Phase.VALIDATION


def evidence(cause: Cause) -> str:
    return phrases.contents(cause)


def remedy(cause: Cause) -> str:
    return phrases.holder_remedy(cause, "at the end of each pass")
