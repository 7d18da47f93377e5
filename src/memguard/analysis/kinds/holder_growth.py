"""Any other holder grows."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind

KIND = Kind.HOLDER_GROWTH


def fits(cause: Cause) -> bool:
    return cause.row is Row.HOLDER


def evidence(cause: Cause) -> str:
    return phrases.contents(cause)


def remedy(cause: Cause) -> str:
    when = {"epoch": "at the end of each epoch", "fit": "after each fit"}
    has_epochs = cause.trend.is_step_by_step and cause.trend.end.epoch > cause.trend.start.epoch
    unit = "epoch" if has_epochs else cause.trend.window.unit
    return phrases.holder_remedy(cause, when.get(unit, "now and then"))
