"""What the program's source does with a holder: where it stores, and whether it lets go."""

from __future__ import annotations

from memguard.analysis import thresholds
from memguard.analysis.requests import ReadSource, Request
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.source.locate import usage_search
from memguard.measure.walk.resolve import resolving
from memguard.records.observations import Clues, Usage


class SourceReader(Probe):
    part = "the search for the line"
    answers = ReadSource

    def __init__(self, clues: Clues) -> None:
        self._usages = clues.usages

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, ReadSource)
        key = request.route, request.phase
        if key in self._usages or len(self._usages) >= thresholds.KEPT * thresholds.RECENT:
            return False
        self._usages[key] = Usage()  # stands if the search fails, which is then not repeated
        with resolving(fit.subject(), fit.thread, "source") as resolver:
            search = usage_search(resolver, *key)
        self._usages[key] = search()
        return True
