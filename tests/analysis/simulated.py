"""Runs the analysis over made-up measurements, one epoch at a time."""

from memguard.analysis.attribution import diagnose
from memguard.analysis.thresholds import Thresholds
from memguard.analysis.tracker import Tracker
from memguard.observations import Census, Holding, Observation, Progress, Reading, Series
from memguard.records import Limit, Memory
from memguard.units import GIB, MIB

BASE = 500 * MIB
OUTPUTS = ("model", ".outputs")


def kept(size, route=OUTPUTS, **facts):
    """A list of tensors, 64 KiB each."""
    count = size // 2**16
    return Holding(route, size, **{"entries": count, "tensors": count, "type_name": "list"} | facts)


class Run:
    def __init__(self, *, unit="epoch", limit=64 * GIB, within=None, planned=None, **rules):
        self.tracker = Tracker(Thresholds(**rules))
        self.phases = {}
        self.ever_confirmed = False
        self._unit, self._limit, self._within, self._planned = unit, limit, within, planned
        self._observations = []

    def window(self, *holdings, native=0, slack=0, workers=None):
        """End a window with these holders, and ``native`` bytes that no walk finds."""
        index, held = len(self._observations), sum(holding.size for holding in holdings)
        in_use = BASE + held + round(native)
        limit = Limit("cgroup", self._limit, in_use + slack)
        memory = {"cpu": Memory(in_use, in_use + slack, limit=limit)}
        census = Census(
            {h.route: h for h in holdings}, {"cpu": held}, objects=1000, has_libraries=True
        )
        reading = Reading(60.0 * index, memory, workers=workers)
        heap = None if slack else census  # a heap walk leaves slack of its own
        self._observations.append(Observation(index, index, reading, census, heap))
        series = Series(self._unit, tuple(self._observations[-64:]), self._within)
        causes = diagnose(series, self.tracker.rules, self.phases)
        self.tracker.note_growth(causes, series, Progress(index + 1, self._planned))
        self.ever_confirmed |= any(entry.is_leak for entry in self.tracker.entries)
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
        return [entry.finding() for entry in self.tracker.entries]

    @property
    def finding(self):
        (only,) = self.findings
        return only


def ramp(windows, rate=4 * MIB):
    return [rate * (number + 1) for number in range(windows)]
