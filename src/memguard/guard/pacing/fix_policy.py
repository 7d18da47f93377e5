"""When the fixes of a finding have their turn."""

from __future__ import annotations

from memguard.analysis import thresholds
from memguard.analysis.requests import Request
from memguard.analysis.thresholds import Thresholds, is_room_short
from memguard.analysis.tracker import Entry
from memguard.observations import Mark, Observation
from memguard.records import Status


def turn_for(entry: Entry, last: Observation, rules: Thresholds) -> Request | None:
    """At once, and then at each boundary and whenever much has piled up: an epoch may be long."""
    if entry.ignored or entry.status is Status.SETTLED:
        return None
    if not entry.rounds:
        return Request()
    latest, marks = entry.rounds[-1], last.at.marks
    piled_up = last.reading.total - latest.allocated
    if entry.cause.unit == "fit":
        if Mark.FIT not in marks:
            return None
    elif not (last.at.is_boundary or latest.unfinished or piled_up >= rules.substantial):
        return None
    is_needed = (
        latest.unfinished
        or Mark.FIT in marks  # the last word on whether it is fixed
        or entry.turns < 2 * rules.patience
        or piled_up >= thresholds.WORTH_ANY_PAUSE
        or is_room_short(last.reading.headroom, piled_up)
    )
    return Request(optional=not is_needed)
