"""A made-up process, whose counters, walks and clock give what a test has put there."""

from dataclasses import replace

from memguard.records import Limit, Memory
from memguard.records.observations import Census, Gauge, Holding, Reading
from memguard.records.units import GIB, KIB, MIB

BASE = 500 * MIB
OUTPUTS = ("model", ".outputs")
ENTRY = 64 * KIB


def kept(size, route=OUTPUTS, **facts):
    """A list of tensors, 64 KiB each."""
    count = size // ENTRY
    return Holding(route, size, **{"entries": count, "tensors": count, "type_name": "list"} | facts)


def ramp(windows, rate=4 * MIB):
    return [rate * (number + 1) for number in range(windows)]


class Process:
    """It stands in for ``Counters`` too."""

    remarks = frozenset()

    def __init__(self, limit=64 * GIB):
        self.limit, self.seconds = limit, 0.0
        self.holdings = {}
        self.in_libraries = {}  # which only a heap walk finds
        self.native = self.slack = self.siblings = 0
        self.foreign = 0  # resident, and from an allocator that has no counter
        self.source = "cgroup"  # of the limit
        self.transient = self._peak = 0  # what each step needs for a moment
        self.workers = None

    def add(self, size, route=OUTPUTS, entries=1, **facts):
        old = self.holdings.get(route) or kept(0, route, **facts)
        count = old.entries + entries
        self.holdings[route] = replace(old, size=old.size + size, entries=count, tensors=count)

    def read(self, **_):
        in_use = BASE + _total(self.holdings) + _total(self.in_libraries) + round(self.native)
        resident = in_use + self.slack + self.foreign
        limit = Limit(self.source, self.limit, resident + self.siblings)
        self._peak = max(self._peak, limit.used + self.transient)
        gauge = Gauge(self.source, "cpu", limit, self._peak, self._peak - limit.used)
        memory = Memory(in_use, resident, limit=limit)
        return Reading(self.seconds, {"cpu": memory}, gauges=(gauge,), slack={"cpu": self.slack})

    def read_workers(self):
        return self.workers

    def walk(self):
        return Census(dict(self.holdings), {"cpu": _total(self.holdings)}, objects=1000)

    def search(self):
        return Census(self.holdings | self.in_libraries, objects=90_000, has_libraries=True)


def _total(holdings):
    return sum(holding.size for holding in holdings.values())
