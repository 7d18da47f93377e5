"""Two routes to the same growing objects are one cause.

A walk charges each object to one route. Where it reads only samples of two large containers, it
meets other objects in each, and both seem to grow by the whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Cause
from memguard.analysis.requests import CompareEntries
from memguard.analysis.thresholds import TRUST, explains
from memguard.analysis.verdict import Verdict
from memguard.records.observations import Clues


def comparisons(verdicts: Sequence[Verdict]) -> Iterator[CompareEntries]:
    causes = [each.cause for each in verdicts if each.status and each.cause.total("entries")]
    largest = sorted(causes, key=lambda cause: -cause.retained)[: TRUST + 1]
    for one, other in permutations((cause.largest for cause in largest), 2):
        if one.sampled or other.sampled:
            yield CompareEntries(one.route, other.route)


def marked(verdicts: Sequence[Verdict], clues: Clues, entries: Sequence[Entry]) -> list[Verdict]:
    """Of two that hold the same, the one that the user has heard of stays, or else the larger."""

    def seniority(cause: Cause) -> tuple[bool, int]:
        is_known = any(e.cause.is_same_as(cause) and not e.cause.is_second for e in entries)
        return is_known, cause.retained

    def lies_in(cause: Cause, other: Cause) -> bool:
        """One that is emptied or capped does not stand for one that is not."""
        own = clues.own_shares.get((cause.largest.route, other.largest.route), 1)
        return not explains(own, 1) and (other.bound is None or cause.bound is not None)

    first = [each.cause for each in verdicts if each.status and each.cause.holdings]
    seconds: list[Cause] = []
    for cause in sorted(first, key=seniority):
        others = (o for o in first if o is not cause and all(o is not s for s in seconds))
        if any(lies_in(cause, other) for other in others):
            seconds.append(cause)
    return [
        replace(each, cause=replace(each.cause, is_second=True))
        if any(each.cause is second for second in seconds)
        else each
        for each in verdicts
    ]
