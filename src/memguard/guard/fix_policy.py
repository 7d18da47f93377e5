"""When the fixes of a finding have their turn."""

from __future__ import annotations

from memguard.analysis.entry import Entry
from memguard.analysis.thresholds import SUSPICION, Rules, is_room_short
from memguard.guard.schedule import Need
from memguard.records import Status
from memguard.records.observations import Mark, Observation


def turn_for(entry: Entry, last: Observation, rules: Rules) -> Need:
    """At once, and then at each boundary and whenever much has piled up: an epoch may be long."""
    if entry.ignored or entry.status is Status.SETTLED:
        return Need.NONE
    if not entry.rounds:
        return Need.NEEDED
    latest, is_end = entry.rounds[-1], Mark.FIT in last.at.marks
    piled_up = last.reading.total - latest.allocated
    is_turn = last.at.is_boundary or latest.unfinished or piled_up >= rules.substantial
    if not (is_end if entry.cause.spans_fits else is_turn):
        return Need.NONE
    is_needed = (
        latest.unfinished
        or is_end  # the last word on whether it is fixed
        or is_on_trial(entry, rules)
        or piled_up >= rules.large
        or is_room_short(last.reading.headroom, piled_up)
    )
    return Need.NEEDED if is_needed else Need.WELCOME


def is_on_trial(entry: Entry, rules: Rules) -> bool:
    """Whether its fixes have yet to show what they are worth."""
    return 0 < entry.turns < SUSPICION * rules.patience
