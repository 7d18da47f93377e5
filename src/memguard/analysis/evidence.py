"""The evidence for one cause, before it is given a kind and a status."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from memguard import paths
from memguard.analysis.trend import Point, Trend, slope
from memguard.analysis.views import position
from memguard.observations import BatchPair, Garbage, Holding, Mark, Moment, Orphans, Pointer, Usage
from memguard.paths import Route
from memguard.records import HOST, Phase, Unit


class Source(Enum):
    """Where the memory is."""

    HOLDER = auto()
    GARBAGE = auto()
    ORPHANS = auto()  # tensors that only native code refers to
    WORKERS = auto()
    SPIKE = auto()
    NATIVE = auto()
    SLACK = auto()  # the allocator's


@dataclass(frozen=True)
class Bound:
    """What will end a growth."""

    words: str
    size: float | None = None  # at the end, if that is known
    within_pass: bool = False  # it is let go as the pass ends


@dataclass(frozen=True)
class Cause:
    source: Source
    retained: int
    phase: Phase = Phase.TRAIN
    device: str = HOST
    unit: Unit = "epoch"
    trend: Trend = field(default_factory=Trend)  # no windows: waste that does not grow
    sightings_needed: int = 2  # for such waste
    holdings: tuple[Holding, ...] = ()
    levels: tuple[Point, ...] = ()  # the holder's, at each walk
    entry_rate: float = 0.0  # entries gained per ``unit``
    gains_parts: bool = True  # False: only the same few tensors get larger
    usage: Usage = field(default_factory=Usage)
    bound: Bound | None = None
    charged: bool = False  # sized by the counters, for want of a walk that can
    searched: int = 0  # objects that a heap walk looked through
    gaps: tuple[str, ...] = ()  # where it had to sample or stop
    layer: str | None = None  # what layer inspection named
    layer_note: str = ""
    pointer: Pointer | None = None  # for growth in workers or in native code
    garbage: Garbage | None = None
    orphans: Orphans | None = None
    batches: BatchPair | None = None

    @property
    def grows(self) -> bool:
        return self.trend.windows > 0

    @property
    def is_unsearched(self) -> bool:
        return self.source is Source.NATIVE and not self.searched

    @property
    def is_beyond_walks(self) -> bool:
        """It rests on a search of the heap, so only the counters can follow it."""
        return self.searched > 0 or (self.charged and not self.levels)

    @property
    def routes(self) -> tuple[Route, ...]:
        return tuple(holding.route for holding in self.holdings)

    @property
    def largest(self) -> Holding:
        return max(self.holdings, key=lambda holding: holding.size)

    @property
    def holder(self) -> str | None:
        if not self.holdings:
            return self.layer or (self.pointer.holder if self.pointer else None)
        return paths.spell(self._shown_routes)

    @property
    def _shown_routes(self) -> list[Route]:
        return list(dict.fromkeys(map(_shown, self.holdings)))

    def is_covered_by(self, patterns: tuple[str, ...]) -> bool:
        if self.holdings:
            return paths.covers_routes(patterns, self._shown_routes)
        return self.holder is not None and paths.covers(patterns, self.holder)

    @property
    def has_capacity(self) -> bool:
        """Whether its containers take only so many entries, whatever the program does."""
        return bool(self.holdings) and all(h.capacity is not None for h in self.holdings)

    @property
    def to_come(self) -> float:
        """What it will still add before its bound."""
        size = self.bound.size if self.bound else None
        return math.inf if size is None else max(0.0, size - self.retained)

    @property
    def has_graph(self) -> bool:
        """Whether autograd graphs are most of what it holds."""
        graphs = self.total("graph_size")
        return graphs > 0 and (self.charged or 2 * graphs >= self.total("size"))

    @property
    def gains(self) -> list[tuple[Point, Point, float]]:
        """The holder's, per ``unit``, from each end of an epoch or fit to the next one walked."""
        levels = [point for point in self.levels if point.at.serial >= self.trend.start.serial]
        ends = [p for p in levels if (Mark.EPOCH | Mark.FIT) & p.at.marks or not p.at.serial]
        return [(a, b, slope(a, b)) for a, b in pairwise(ends)]

    def total(self, measure: str) -> int:
        return sum(getattr(holding, measure) for holding in self.holdings)

    def growth_between(self, then: Moment, now: Moment) -> float:
        """What it would add. Waste is taken to come back whole each time."""
        rate = self.trend.rate if self.grows else self.retained
        return rate * (position(self.unit, now) - position(self.unit, then))

    def is_same_as(self, other: Cause) -> bool:
        if self.source is not other.source:
            return False
        if self.source is Source.HOLDER:
            return any(a[: len(b)] == b[: len(a)] for a in self.routes for b in other.routes)
        return self.device == other.device and (
            self.source is not Source.SPIKE or self.phase is other.phase
        )


def _shown(holding: Holding) -> Route:
    """The part of a route that the user thinks of as the variable."""
    route = holding.route
    if holding.stale:
        return paths.variable(route)
    if holding.traces and route[0] == "model":  # Keras wraps its step functions in closures
        wrapped = (n for n, step in enumerate(route) if step.startswith(paths.CLOSURE))
        return route[: next(wrapped, len(route))]
    return route
