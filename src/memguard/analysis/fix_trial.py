"""Whether the rounds of a fix have shown that it works."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Row
from memguard.analysis.thresholds import FIX_RESIDUE, SUSPICION, TRUST, Rules
from memguard.records import Status
from memguard.records.observations import Moment


def status_under_fix(entry: Entry, entries: Sequence[Entry], rules: Rules) -> Status:
    """Fixed means that the whole process is flat, but for what other findings add."""
    cause, levels = entry.cause, _left_by_rounds(entry)
    (then, first), (now, last) = levels[-rules.patience - 1 :][0], levels[-1]
    allocated = {each.at: each.allocated for each in entry.rounds}
    gained = allocated[now] - allocated[then]
    others = _growth_of([e for e in entries if e.serial != entry.serial], then, now, gained)
    unfixed = cause.growth_between(then, now)
    # Only the next round shows whether what this one took has stayed away.
    untried = cause.growth_between(levels[-2][0], now) if levels[1:] else 0
    residue = FIX_RESIDUE * (unfixed - max(0, untried - entry.per_window))
    if gained - others <= residue and cause.row is Row.HOLDER:
        residue = max(residue, rules.resident_floor)  # the rest may be creep
    if last - first - others <= residue:
        return Status.FIXED if len(levels) > SUSPICION else entry.status
    has_lapsed = unfixed >= TRUST * cause.trend.per_rise
    return Status.CONFIRMED if has_lapsed and entry.is_leak else entry.status


def _left_by_rounds(entry: Entry) -> list[tuple[Moment, float]]:
    """What comes back whole between two rounds has not left."""
    cause, levels = entry.cause, [(entry.rounds[0].at, float(entry.rounds[0].after))]
    for before, this in pairwise(entry.rounds):
        if cause.trend.window.ends_at(this.at):
            pile = max(entry.per_window, cause.growth_between(before.at, this.at))
            levels.append((this.at, max(this.after, this.before - (1 + FIX_RESIDUE) * pile)))
    return levels


def _growth_of(entries: Sequence[Entry], then: Moment, now: Moment, allocated: float) -> float:
    """Unexplained pages that no allocator gained may be spilled ones that have come back."""
    unfixed = (e.cause for e in entries if e.status not in (Status.FIXED, Status.SETTLED))
    growing = [cause for cause in unfixed if cause.grows and cause.row is not Row.SLACK]
    named = sum(cause.growth_between(then, now) for cause in growing if not cause.is_native)
    native = sum(cause.growth_between(then, now) for cause in growing if cause.is_native)
    return named + min(native, max(0, allocated))
