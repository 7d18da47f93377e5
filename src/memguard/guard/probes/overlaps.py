"""Whether two growing containers hold the same objects."""

from __future__ import annotations

from memguard.analysis.requests import CompareEntries, Request
from memguard.analysis.thresholds import KEPT
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.walk.overlap import own_share
from memguard.measure.walk.resolve import resolving
from memguard.records.observations import Clues


class Overlaps(Probe):
    part = "comparing two holders"
    answers = CompareEntries

    def __init__(self, clues: Clues) -> None:
        self._shares = clues.own_shares

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, CompareEntries)
        pair = request.route, request.other
        if pair in self._shares or len(self._shares) >= KEPT:
            return False
        self._shares[pair] = 1  # stands if the comparison fails, which is then not repeated
        with resolving(fit.subject(), fit.thread) as resolver:
            self._shares[pair] = own_share(resolver, *pair)
        return self._shares[pair] < 1
