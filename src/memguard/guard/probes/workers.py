"""The private memory of child processes, which takes ten milliseconds each to read."""

from __future__ import annotations

from dataclasses import replace

from memguard.analysis.requests import ReadWorkers, Request
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.counters.reader import Counters


class Workers(Probe):
    part = "reading the workers"
    answers = ReadWorkers

    def __init__(self, timeline: Timeline, counters: Counters) -> None:
        self._timeline, self._counters = timeline, counters

    def answer(self, request: Request, fit: Fit) -> bool:
        if (private := self._counters.read_workers()) is not None:
            reading = self._timeline.observations[-1].reading
            self._timeline.amend(reading=replace(reading, workers=private))
        return private is not None
