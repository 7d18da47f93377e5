"""Runs the analysis alone, on a series with a walk at the end of each epoch or fit."""

from dataclasses import replace

from memguard.analysis.assessment import assess
from memguard.analysis.findings import finding_of
from memguard.analysis.ledger import Ledger
from memguard.analysis.thresholds import Rules
from memguard.analysis.tracker import Tracker
from memguard.records.observations import Clues, Mark, Moment, Observation, Progress
from memguard.records.units import GIB
from tests.simulated import Process, kept


class Run:
    def __init__(self, *, unit="epoch", limit=64 * GIB, planned=None, **rules):
        self.rules, self.clues, self.series = Rules(**rules), Clues(), []
        self.tracker = Tracker(self.rules)
        self.ever_confirmed = False
        self._unit, self._process, self._planned = unit, Process(limit), planned

    def window(self, *holdings, native=0, slack=0, workers=None, libraries=(), batches=(), **found):
        """End a window with these holders, and ``native`` bytes that no walk finds."""
        process, count = self._process, len(self.series) + 1
        process.holdings = {holding.route: holding for holding in holdings}
        process.in_libraries = {holding.route: holding for holding in libraries}
        process.native, process.slack, process.seconds = native, slack, 60.0 * count
        marks, fit = (Mark.FIT, count) if self._unit == "fit" else (Mark.EPOCH, 1)
        at = Moment(count - 1, marks, count, count, 1, count, fit, boundaries=count)
        reading = replace(process.read(), workers=workers)
        census = replace(process.walk(), **found)
        heap = replace(process.search(), garbage=census.garbage)
        self.series.append(Observation(at, reading, census, heap, batches=batches))
        progress = Progress(count, self._planned, steps_per_epoch=1)
        judged = assess(Ledger(self.series, self.rules), progress, self.clues, self.tracker)
        self.tracker.note(judged.groups, judged.verdicts, judged.waste, self.series[-1], progress)
        self.ever_confirmed |= any(e.is_leak and not e.ignored for e in self.tracker.entries)
        return self

    def counters(self, levels):
        for level in levels:
            self.window(native=level)
        return self

    def holder(self, sizes, **facts):
        for size in sizes:
            self.window(kept(size, **facts))
        return self

    @property
    def findings(self):
        return [finding_of(entry) for entry in self.tracker.entries if not entry.ignored]

    @property
    def finding(self):
        (only,) = self.findings
        return only
