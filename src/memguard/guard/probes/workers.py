"""The private memory of child processes, which takes ten milliseconds each to read."""

from __future__ import annotations

from dataclasses import replace

from memguard.analysis.requests import ReadWorkers, Request
from memguard.analysis.thresholds import KEEPS_PACE, RECENT, Rules, explains
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.counters.reader import Counters
from memguard.measure.workers.visits import Visit, loader_workers
from memguard.records import HOST, Worker
from memguard.records.observations import Clues
from memguard.records.surveys import Variable


class Workers(Probe):
    """Once they hold much of the total, each is also asked for its largest variable."""

    part = "reading the workers"
    answers = ReadWorkers

    def __init__(self, timeline: Timeline, clues: Clues, counters: Counters, rules: Rules) -> None:
        self._timeline, self._clues, self._counters, self._rules = timeline, clues, counters, rules
        self._visits: dict[int, Visit] | None = None  # by pid. None: they have not been asked
        self._largest: dict[int, Variable] = {}

    def answer(self, request: Request, fit: Fit) -> bool:
        if (private := self._counters.read_workers()) is None:
            return False
        reading, sizes = self._timeline.observations[-1].reading, self._counters.by_worker
        self._timeline.amend(reading=replace(reading, workers=private))
        is_much = explains(private, private + reading.charged(HOST))
        large = {pid for pid, size in sizes.items() if size >= self._rules.large}
        if self._visits is None and is_much and large and reading.headroom > self._rules.large:
            workers = [each for each in loader_workers(whole_teams=True) if each.pid in large]
            self._visits = {each.pid: Visit(each) for each in workers[:RECENT]}
        # Those of a new epoch replace the ones that were looked into only if they hold more.
        known = [each for each in self._clues.workers if each.pid not in sizes]
        if sizes and KEEPS_PACE * sum(sizes.values()) >= sum(each.bytes for each in known):
            self._clues.workers = tuple(Worker(pid, size) for pid, size in sizes.items())
        self.end_fit()
        return True

    def end_fit(self) -> None:
        for pid, visit in list((self._visits or {}).items()):
            if self._visits and (survey := visit.survey()):
                del self._visits[pid]
                self._counters.discount_worker(pid, survey.cost)
                self._largest |= {pid: survey.largest} if survey.largest else {}
        named = (
            replace(each, holder=found.path, holder_bytes=found.size) if found else each
            for each in self._clues.workers
            for found in [self._largest.get(each.pid)]
        )
        self._clues.workers = tuple(sorted(named, key=lambda each: -each.bytes))
